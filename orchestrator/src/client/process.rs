//! Commands in a sandbox, over envd's Connect protocol.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::*;
use flashpan_host::scaled_timeout;
use flashpan_protocol::Stream;
use hyper::{Method, StatusCode};
use serde_json::{Value, json};

use super::{Answer, ENVD_PORT, MAX_MESSAGE, Refused, Sandbox, cut_short, parse};

const HEADER: usize = 5;
const LAST_FRAME: u8 = 2;

#[derive(Debug, Default)]
pub struct Launch {
    pub argv: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub cwd: Option<String>,
    pub timeout: Option<Duration>,
    pub has_stdin: bool,
    pub terminal: Option<Size>,
}

#[derive(Debug, Clone, Copy, serde::Serialize)]
pub struct Size {
    pub cols: u16,
    pub rows: u16,
}

#[derive(Debug)]
pub enum Event {
    Output(Stream, Vec<u8>),
    Ended(Ending),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// As a shell would report it.
    Code(u8),
    TimedOut,
}

/// Dropping one that still runs kills it, provided that the runtime goes on.
pub struct Process {
    pub control: Control,
    frames: Frames,
    is_over: bool,
}

#[derive(Clone)]
pub struct Control {
    sandbox: Sandbox,
    pid: u64,
    has_terminal: bool,
}

impl Sandbox {
    /// On a task of its own, so that a caller who gives up leaves no process whose pid nobody knows.
    pub async fn start(&self, launch: Launch) -> Result<Process> {
        tokio::spawn(start(self.clone(), launch)).await?
    }
}

async fn start(sandbox: Sandbox, launch: Launch) -> Result<Process> {
    let (cmd, args) = launch.argv.split_first().context("there is no command; give one")?;
    let message = json!({
        "process": {"cmd": cmd, "args": args, "envs": launch.env, "cwd": launch.cwd},
        "pty": launch.terminal.map(|size| json!({"size": size})),
        "stdin": launch.has_stdin,
    })
    .to_string();
    let frame = [&[0], &u32::try_from(message.len())?.to_be_bytes()[..], message.as_bytes()].concat();
    let mut request = sandbox
        .request(Method::POST, ENVD_PORT, "/process.Process/Start")
        .header("content-type", "application/connect+json")
        .header("keepalive-ping-interval", 30);
    if let Some(timeout) = launch.timeout {
        request = request.header("connect-timeout-ms", timeout.as_millis().max(1).to_string());
    }
    let mut frames = Frames { answer: sandbox.client.send(request, frame.into()).await?, held: Vec::new() };
    let pid =
        frames.next().await?["start"]["pid"].as_u64().context("the server did not start the command")?;
    let control = Control { sandbox, pid, has_terminal: launch.terminal.is_some() };
    Ok(Process { control, frames, is_over: false })
}

impl Process {
    pub async fn next(&mut self) -> Result<Event> {
        let ending = loop {
            let event = match self.frames.next().await {
                Err(error)
                    if error.downcast_ref().is_some_and(|it: &Refused| it.code == "deadline_exceeded") =>
                {
                    break Ending::TimedOut;
                }
                event => event?,
            };
            if let Some(end) = event.get("end") {
                break Ending::Code(exit_code(end));
            }
            for (name, stream) in
                [("stdout", Stream::Main), ("stderr", Stream::Stderr), ("pty", Stream::Main)]
            {
                if let Some(text) = event["data"][name].as_str() {
                    return Ok(Event::Output(stream, BASE64_STANDARD.decode(text)?));
                }
            }
        };
        self.is_over = true;
        Ok(Event::Ended(ending))
    }

    /// Unless it has ended.
    pub async fn kill(mut self) {
        let (control, was_over) = (self.control.clone(), std::mem::replace(&mut self.is_over, true));
        // First, so that output which nobody reads holds nothing up.
        drop(self);
        if !was_over {
            control.kill().await;
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if let (false, Ok(runtime)) = (self.is_over, tokio::runtime::Handle::try_current()) {
            runtime.spawn(self.control.clone().kill());
        }
    }
}

impl Control {
    async fn call(&self, method: &str, mut body: Value) -> Result<()> {
        body["process"] = json!({"pid": self.pid});
        self.sandbox.call::<Value>(&format!("/process.Process/{method}"), body).await.map(drop)
    }

    /// False once the process takes no more.
    pub async fn write(&self, bytes: &[u8]) -> Result<bool> {
        let name = if self.has_terminal { "pty" } else { "stdin" };
        was_taken(self.call("SendInput", json!({"input": {name: BASE64_STANDARD.encode(bytes)}})).await)
    }

    pub async fn close_stdin(&self) -> Result<()> {
        was_taken(self.call("CloseStdin", json!({})).await).map(drop)
    }

    pub async fn resize(&self, size: Size) -> Result<()> {
        was_taken(self.call("Update", json!({"pty": {"size": size}})).await).map(drop)
    }

    /// It may have ended meanwhile, and so may its sandbox.
    async fn kill(self) {
        let kill = self.call("SendSignal", json!({"signal": "SIGNAL_SIGKILL"}));
        let _ = tokio::time::timeout(scaled_timeout(5), kill).await;
    }
}

/// The server refuses input for a process that has ended or closed it; its events tell the rest.
fn was_taken(outcome: Result<()>) -> Result<bool> {
    match outcome {
        Err(error) if error.downcast_ref().is_some_and(|it: &Refused| !it.code.is_empty()) => Ok(false),
        outcome => outcome.map(|()| true),
    }
}

/// A signal comes as -1, with a status of `signal: N` or `signal: killed`.
fn exit_code(end: &Value) -> u8 {
    u8::try_from(end["exitCode"].as_i64().unwrap_or(0)).unwrap_or_else(|_| {
        let signal = end["status"].as_str().and_then(|status| status.strip_prefix("signal: ")?.parse().ok());
        signal.unwrap_or(9u8).saturating_add(128)
    })
}

struct Frames {
    answer: Answer,
    held: Vec<u8>,
}

impl Frames {
    /// The next event. The last frame is an error, since a reader stops at the process's end.
    async fn next(&mut self) -> Result<Value> {
        loop {
            if let Some((&[flags, length @ ..], rest)) = self.held.split_first_chunk::<HEADER>() {
                let length = usize::try_from(u32::from_be_bytes(length))?;
                ensure!(length <= MAX_MESSAGE, "a frame exceeds 32 MiB; check that the server is Flashpan's");
                if let Some(message) = rest.get(..length) {
                    let mut message: serde_json::Map<_, _> = parse(message)?;
                    self.held.drain(..HEADER + length);
                    match message.get("error") {
                        _ if flags & LAST_FRAME == 0 => {
                            return Ok(message.remove("event").unwrap_or_default());
                        }
                        Some(error) => bail!(Refused::new(StatusCode::OK, error)),
                        None => bail!(cut_short()),
                    }
                }
            }
            let chunk = self.answer.chunk().await?.ok_or_else(cut_short)?;
            self.held.extend_from_slice(&chunk);
        }
    }
}
