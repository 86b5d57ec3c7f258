//! `process.Process`: commands and terminals.

use std::collections::BTreeMap;
use std::time::Instant;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use flashpan_backend::agent::{Channel, Event};
use flashpan_protocol::resident::{Ask, MAX_LABEL, Signal, Size, Spawn, Tell, Wiring};
use flashpan_protocol::{Ending, Reply, Stream};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Failure;
use super::connect::{self, Call, Events, Messages, parse};

#[derive(Debug, Deserialize)]
pub struct Start {
    process: Config,
    pty: Option<Pty>,
    tag: Option<String>,
    stdin: Option<bool>,
}

#[derive(Debug, Default, Clone, Serialize, Deserialize)]
#[serde(default)]
struct Config {
    cmd: String,
    args: Vec<String>,
    envs: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cwd: Option<String>,
}

/// The agent keeps it with the command, so that it lasts as long as that does.
#[derive(Debug, Serialize, Deserialize)]
struct Label {
    config: Config,
    #[serde(skip_serializing_if = "Option::is_none")]
    tag: Option<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Pty {
    size: BTreeMap<String, u16>,
}

/// Every other request has some of these.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct About {
    process: Selector,
    input: Input,
    signal: Value,
    pty: Option<Pty>,
}

#[derive(Debug, Default, Deserialize)]
struct Selector {
    pid: Option<u32>,
    tag: Option<String>,
}

#[derive(Debug, Default, Deserialize)]
struct Input {
    stdin: Option<String>,
    pty: Option<String>,
}

impl Pty {
    fn size(&self) -> Size {
        let side = |name| self.size.get(name).copied().unwrap_or(0);
        Size { cols: side("cols"), rows: side("rows") }
    }
}

impl Label {
    /// What does not fit is left out: the variables first, then the ends of the words.
    fn write(mut self) -> Result<String, Failure> {
        for most in [usize::MAX, 2048, 64] {
            let shorten = |word: &mut String| *word = word.chars().take(most).collect();
            if most < usize::MAX {
                self.config.envs.clear();
                self.config.args.truncate(most / 8);
                self.config.args.iter_mut().chain(&mut self.config.cwd).for_each(shorten);
            }
            if let Some(text) = Some(json!(self).to_string()).filter(|text| text.len() <= MAX_LABEL) {
                return Ok(text);
            }
        }
        Err(Failure::invalid("`cmd` and `tag` must be under 4 KiB"))
    }
}

#[cfg(feature = "fuzz")]
pub fn fuzz(message: &[u8]) {
    drop(crate::body::parse::<About>(message));
    if let Ok(Start { process: config, tag, pty, .. }) = crate::body::parse(message) {
        pty.map(|pty| pty.size());
        let label = Label { config, tag }.write();
        assert!(
            label.iter().all(|text| text.len() <= MAX_LABEL && serde_json::from_str::<Label>(text).is_ok())
        );
    }
}

async fn running(call: &Call) -> Result<impl Iterator<Item = (u32, Label)>, Failure> {
    let commands = call.visit.line.commands().await?.into_iter();
    Ok(commands.filter_map(|(pid, label)| Some((pid, serde_json::from_str(&label).ok()?))))
}

impl Selector {
    async fn pid(&self, call: &Call) -> Result<u32, Failure> {
        match self {
            Selector { pid: Some(pid), .. } => Ok(*pid),
            Selector { tag: None, .. } => Err(Failure::invalid("`process` needs a `pid` or a `tag`")),
            Selector { tag, .. } => {
                let found = running(call).await?.find(|(_, label)| label.tag == *tag).map(|(pid, _)| pid);
                found.ok_or_else(|| Failure::new(StatusCode::NOT_FOUND, "no running command has that tag"))
            }
        }
    }
}

impl Input {
    async fn feed(self, call: &Call, pid: u32) -> Result<(), Failure> {
        let bytes = STANDARD.decode(self.stdin.or(self.pty).unwrap_or_default());
        let bytes = bytes.map_err(|_| Failure::invalid("`input` must be standard, padded base64"))?;
        Ok(call.visit.line.feed(pid, &bytes).await?)
    }
}

pub async fn call(call: &Call, method: &str, request: &[u8]) -> Result<Response, Failure> {
    let About { process, input, signal, pty } = parse(request)?;
    let ask = match method {
        "List" => {
            let describe = |(pid, Label { config, tag })| json!({"pid": pid, "config": config, "tag": tag});
            return Ok(Json(json!({"processes": running(call).await?.map(describe).collect::<Vec<_>>()}))
                .into_response());
        }
        "SendInput" => input.feed(call, process.pid(call).await?).await.map(|()| None)?,
        "CloseStdin" => Some(Ask::CloseInput { pid: process.pid(call).await? }),
        "Update" => {
            let pid = process.pid(call).await?;
            pty.map(|pty| Ask::Resize { pid, size: pty.size() })
        }
        "SendSignal" => {
            let signal = match (signal.as_str(), signal.as_u64()) {
                (Some("SIGNAL_SIGKILL"), _) | (_, Some(9)) => Signal::Kill,
                (Some("SIGNAL_SIGTERM"), _) | (_, Some(15)) => Signal::Terminate,
                _ => return Err(Failure::invalid("`signal` must be SIGNAL_SIGKILL or SIGNAL_SIGTERM")),
            };
            Some(Ask::Signal { pid: process.pid(call).await?, signal })
        }
        _ => return Err(connect::unimplemented()),
    };
    if let Some(ask) = ask {
        call.visit.line.ask(ask).await?;
    }
    Ok(Json(json!({})).into_response())
}

pub async fn start(
    call: &Call,
    Start { process, pty, tag, stdin }: Start,
    events: &Events,
) -> Result<(), Failure> {
    let label = Label { config: process.clone(), tag }.write()?;
    let wiring =
        pty.map_or(Wiring::Pipes { input: stdin.unwrap_or(true) }, |pty| Wiring::Terminal(pty.size()));
    let (argv, user) = ([vec![process.cmd], process.args].concat(), call.user.clone());
    let spawn = Spawn { argv, env: process.envs, user, cwd: process.cwd, wiring, lifetime: call.time, label };
    relay(call, call.visit.resident.spawn(&call.visit.line, spawn)?, events).await
}

pub async fn follow(call: &Call, About { process, .. }: About, events: &Events) -> Result<(), Failure> {
    relay(call, call.visit.line.open(Ask::Follow { pid: process.pid(call).await? }), events).await
}

pub async fn stream_input(call: &Call, messages: &mut Messages) -> Result<(), Failure> {
    #[derive(Deserialize)]
    struct Message {
        start: Option<About>,
        data: Option<About>,
    }
    let mut pid = None;
    while let Some(message) = messages.next().await? {
        let Message { start, data } = parse(&message)?;
        if let Some(About { process, .. }) = start {
            pid = Some(process.pid(call).await?);
        } else if let Some(About { input, .. }) = data {
            input.feed(call, pid.ok_or_else(|| Failure::invalid("`start` must come first"))?).await?;
        }
    }

    Ok(())
}

async fn relay(call: &Call, mut channel: Channel, events: &Events) -> Result<(), Failure> {
    let (started, mut names) = (Instant::now(), ["stdout", "stderr"]);
    let data = |name: &str, bytes: &[u8]| json!({"event": {"data": {name: STANDARD.encode(bytes)}}});
    let ending = loop {
        match channel.next().await? {
            Event::Data(stream, bytes) => {
                events.send(data(names[usize::from(stream == Stream::Stderr)], &bytes)).await
            }
            Event::Reply(Reply::Resident(Tell::Spawned { pid, is_terminal })) => {
                names = if is_terminal { ["pty"; 2] } else { names };
                events.send(json!({"event": {"start": {"pid": pid}}})).await;
            }
            Event::Reply(Reply::Resident(Tell::Ended { timed_out: true, .. })) => {
                return Err(connect::too_late());
            }
            Event::Reply(Reply::Resident(Tell::Ended { ending, .. })) => break ending,
            Event::Reply(_) => {}
        }
    };
    let mut end = match ending {
        Ending::Code(code) => {
            json!({"exitCode": code, "exited": true, "status": format!("exit status {code}")})
        }
        Ending::Signal(9) => json!({"exitCode": -1, "exited": false, "status": "signal: killed"}),
        Ending::Signal(signal) => {
            json!({"exitCode": -1, "exited": false, "status": format!("signal: {signal}")})
        }
    };
    if ending != Ending::Code(0) {
        end["error"] = end["status"].clone();
        let denials = call.visit.resident.explain_failure(started).await;
        if !denials.is_empty() {
            events.send(data(names[1], denials.as_bytes())).await;
        }
    }
    events.send(json!({"event": {"end": end}})).await;
    Ok(())
}
