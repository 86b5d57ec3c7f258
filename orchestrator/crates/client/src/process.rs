//! Running commands in a sandbox, over envd's Connect protocol.

use std::collections::BTreeMap;
use std::time::Duration;

use base64::prelude::*;
use flashpan_host::scaled_timeout;
use flashpan_protocol::Stream;
use reqwest::{Method, StatusCode};
use serde_json::{Value, json};

use crate::error::{ApiFamily, ClientError, RemoteError, Result};
use crate::response::{MAX_MESSAGE_BYTES, ResponseBody, parse_json};
use crate::sandbox::{ENVD_PORT, RemoteSandbox};

/// A Connect frame starts with a byte of flags and four bytes of length.
const FRAME_HEADER_BYTES: usize = 5;
const END_OF_STREAM_FLAG: u8 = 2;

/// Each field that can hold output is listed with the stream that the output belongs to.
const OUTPUT_FIELDS: [(&str, Stream); 3] =
    [("stdout", Stream::Main), ("stderr", Stream::Stderr), ("pty", Stream::Main)];

/// A `RemoteProcessSpec` describes a command to start in a sandbox.
#[derive(Debug, Default)]
pub struct RemoteProcessSpec {
    pub argv: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub cwd: Option<String>,
    /// The server kills the command after this long.
    pub timeout: Option<Duration>,
    pub has_stdin: bool,
    /// With a size, the command runs on a terminal of that size.
    pub terminal: Option<WindowSize>,
}

/// A `WindowSize` is the size of a terminal, in characters.
#[derive(Debug, Clone, Copy, serde::Serialize)]
pub struct WindowSize {
    pub cols: u16,
    pub rows: u16,
}

/// A `RemoteProcessEvent` is a piece of a command's output, or its end.
#[derive(Debug)]
pub enum RemoteProcessEvent {
    Output(Stream, Vec<u8>),
    Exited(RemoteExit),
}

/// A `RemoteExit` says how a command ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RemoteExit {
    /// The exit code, as a shell would report it.
    Code(u8),
    TimedOut,
}

/// A `RemoteProcess` is a command in a sandbox. Dropping it kills the command, provided that the runtime goes on.
#[derive(Debug)]
pub struct RemoteProcess {
    control: RemoteProcessControl,
    frames: ConnectFrames,
    needs_killing: bool,
}

/// A `RemoteProcessControl` sends input to a command while another task reads its output.
#[derive(Debug, Clone)]
pub struct RemoteProcessControl {
    sandbox: RemoteSandbox,
    pid: u64,
    has_terminal: bool,
}

impl RemoteSandbox {
    /// Starts a command. The request runs on a task of its own, so that a caller who gives up leaves no process
    /// whose pid nobody knows.
    pub async fn spawn(&self, spec: RemoteProcessSpec) -> Result<RemoteProcess> {
        let starting = tokio::spawn(RemoteProcess::start(self.clone(), spec));
        starting.await.map_err(|_| ClientError::NotStarted)?
    }
}

impl RemoteProcess {
    async fn start(sandbox: RemoteSandbox, spec: RemoteProcessSpec) -> Result<RemoteProcess> {
        let (program, args) = spec.argv.split_first().ok_or(ClientError::EmptyCommand)?;
        let message = json!({
            "process": {"cmd": program, "args": args, "envs": spec.env, "cwd": spec.cwd},
            "pty": spec.terminal.map(|size| json!({"size": size})),
            "stdin": spec.has_stdin,
        });
        let mut request = sandbox
            .service_request(Method::POST, ENVD_PORT, "/process.Process/Start")
            .header("keepalive-ping-interval", 30)
            .body("application/connect+json", encode_frame(&message)?);
        if let Some(timeout) = spec.timeout {
            request = request.header("connect-timeout-ms", timeout.as_millis().max(1));
        }
        let mut frames = ConnectFrames { body: request.send().await?, buffer: Vec::new() };
        let pid = frames.next_event().await?["start"]["pid"].as_u64().ok_or(ClientError::NotStarted)?;
        let control = RemoteProcessControl { sandbox, pid, has_terminal: spec.terminal.is_some() };
        Ok(RemoteProcess { control, frames, needs_killing: true })
    }

    /// Returns a handle for the command's input.
    pub fn control(&self) -> RemoteProcessControl {
        self.control.clone()
    }

    /// Returns the next event. The last is [`RemoteProcessEvent::Exited`].
    pub async fn next(&mut self) -> Result<RemoteProcessEvent> {
        let exit = loop {
            let event = match self.frames.next_event().await {
                Ok(event) => event,
                Err(error) if error.has_code("deadline_exceeded") => break RemoteExit::TimedOut,
                Err(error) => return Err(error),
            };
            if let Some(end) = event.get("end") {
                break RemoteExit::Code(exit_code(end));
            }
            for (field, stream) in OUTPUT_FIELDS {
                if let Some(base64) = event["data"][field].as_str() {
                    let bytes = BASE64_STANDARD.decode(base64).map_err(|_| ClientError::Malformed)?;
                    return Ok(RemoteProcessEvent::Output(stream, bytes));
                }
            }
        };
        self.needs_killing = false;
        Ok(RemoteProcessEvent::Exited(exit))
    }

    /// Kills the command, unless it has ended.
    pub async fn kill(mut self) {
        let control = self.control();
        let needs_killing = std::mem::take(&mut self.needs_killing);
        // Hanging up comes first, so that output which nobody reads holds nothing up.
        drop(self);
        if needs_killing {
            control.kill().await;
        }
    }
}

impl Drop for RemoteProcess {
    fn drop(&mut self) {
        if self.needs_killing
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(self.control().kill());
        }
    }
}

impl RemoteProcessControl {
    /// Sends input to the command, and returns false once the command takes no more.
    pub async fn write(&self, bytes: &[u8]) -> Result<bool> {
        let field = if self.has_terminal { "pty" } else { "stdin" };
        self.call("SendInput", json!({"input": {field: BASE64_STANDARD.encode(bytes)}})).await
    }

    /// Ends the command's input.
    pub async fn close_stdin(&self) -> Result<()> {
        self.call("CloseStdin", json!({})).await?;
        Ok(())
    }

    /// Changes the size of the command's terminal.
    pub async fn resize(&self, size: WindowSize) -> Result<()> {
        self.call("Update", json!({"pty": {"size": size}})).await?;
        Ok(())
    }

    /// Failure is ignored: the command may have ended meanwhile, and so may its sandbox.
    async fn kill(self) {
        let kill = self.call("SendSignal", json!({"signal": "SIGNAL_SIGKILL"}));
        let _ = tokio::time::timeout(scaled_timeout(5), kill).await;
    }

    /// Calls a method on the process, and returns false if the server refuses. It does so for a process that has
    /// ended or closed its input, and the process's events tell the rest.
    async fn call(&self, method: &str, mut body: Value) -> Result<bool> {
        body["process"] = json!({"pid": self.pid});
        match self.sandbox.call_envd::<Value>(&format!("/process.Process/{method}"), body).await {
            Ok(_) => Ok(true),
            Err(ClientError::Refused(response)) if !response.code.is_empty() => Ok(false),
            Err(error) => Err(error),
        }
    }
}

/// Reads the exit code from an `end` event. A signal comes as -1, with a status of `signal: N` or
/// `signal: killed`.
fn exit_code(end: &Value) -> u8 {
    const SIGKILL: u8 = 9;
    u8::try_from(end["exitCode"].as_i64().unwrap_or(0)).unwrap_or_else(|_| {
        let signal = end["status"].as_str().and_then(|status| status.strip_prefix("signal: ")?.parse().ok());
        signal.unwrap_or(SIGKILL).saturating_add(128)
    })
}

fn encode_frame(message: &Value) -> Result<Vec<u8>> {
    let message = message.to_string();
    let length = u32::try_from(message.len()).map_err(|_| ClientError::CommandTooLong)?;
    Ok([&[0], &length.to_be_bytes()[..], message.as_bytes()].concat())
}

/// `ConnectFrames` splits a streamed response of the Connect protocol into its messages.
#[derive(Debug)]
struct ConnectFrames {
    body: ResponseBody,
    buffer: Vec<u8>,
}

impl ConnectFrames {
    /// Returns the next event. The stream's last frame is an error, since a reader stops at the process's end.
    async fn next_event(&mut self) -> Result<Value> {
        loop {
            if let Some(event) = self.take_buffered_event()? {
                return Ok(event);
            }
            let chunk = self.body.chunk().await?.ok_or(ClientError::CutShort)?;
            self.buffer.extend_from_slice(&chunk);
        }
    }

    /// Takes one frame from the buffer, or returns `None` if it holds no whole frame.
    fn take_buffered_event(&mut self) -> Result<Option<Value>> {
        let Some((&[flags, length @ ..], rest)) = self.buffer.split_first_chunk::<FRAME_HEADER_BYTES>()
        else {
            return Ok(None);
        };
        let length = u32::from_be_bytes(length) as usize;
        if length > MAX_MESSAGE_BYTES {
            return Err(ClientError::FrameTooLarge);
        }
        let Some(message) = rest.get(..length) else { return Ok(None) };
        let mut message: serde_json::Map<_, _> = parse_json(message)?;
        self.buffer.drain(..FRAME_HEADER_BYTES + length);
        if flags & END_OF_STREAM_FLAG == 0 {
            return Ok(Some(message.remove("event").unwrap_or_default()));
        }
        match message.get("error") {
            Some(error) => Err(RemoteError::new(ApiFamily::E2b, StatusCode::OK, error).into()),
            None => Err(ClientError::CutShort),
        }
    }
}
