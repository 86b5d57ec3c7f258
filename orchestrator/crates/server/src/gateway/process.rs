//! envd's `process.Process` service: commands and terminals.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use flashpan_backend::agent::{Channel, ChannelEvent};
use flashpan_host::scaled_timeout;
use flashpan_protocol::long_lived::{
    CommandSignal, LongLivedReply, LongLivedRequest, MAX_LABEL_BYTES, SpawnRequest, StdioMode, TerminalSize,
};
use flashpan_protocol::{ExitReason, Reply, Stream};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::connect::{self, MessageReader, MessageSender, RpcCall, parse};
use super::endpoint::ProcessMethod;
use super::error::GatewayError;

/// A `StartRequest` is the message of `Start`.
#[derive(Debug, Deserialize)]
pub struct StartRequest {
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

/// A `CommandLabel` is what `List` reports about a command. The agent stores it, so it lasts as long as the command.
#[derive(Debug, Serialize, Deserialize)]
struct CommandLabel {
    config: Config,
    #[serde(skip_serializing_if = "Option::is_none")]
    tag: Option<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Pty {
    size: BTreeMap<String, u16>,
}

/// A `ProcessRequest` is the message of every other method. Each method reads the fields that concern it.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct ProcessRequest {
    process: Selector,
    input: Input,
    signal: Value,
    pty: Option<Pty>,
}

/// A `Selector` names a running command.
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
    fn size(&self) -> TerminalSize {
        let side = |name| self.size.get(name).copied().unwrap_or(0);
        TerminalSize { cols: side("cols"), rows: side("rows") }
    }
}

impl CommandLabel {
    /// Returns the label as JSON that fits the agent's limit. To fit, it loses its variables, and then parts of its words.
    fn encode(mut self) -> Result<String, GatewayError> {
        for max_word_length in [None, Some(2048), Some(64)] {
            if let Some(length) = max_word_length {
                self.config.envs.clear();
                self.config.args.truncate(length / 8);
                for word in self.config.args.iter_mut().chain(&mut self.config.cwd) {
                    *word = word.chars().take(length).collect();
                }
            }
            let text = json!(self).to_string();
            if text.len() <= MAX_LABEL_BYTES {
                return Ok(text);
            }
        }
        Err(GatewayError::invalid("`cmd` and `tag` must be under 4 KiB"))
    }
}

impl Selector {
    async fn pid(&self, call: &RpcCall) -> Result<u32, GatewayError> {
        if let Some(pid) = self.pid {
            return Ok(pid);
        }
        if self.tag.is_none() {
            return Err(GatewayError::invalid("`process` needs a `pid` or a `tag`"));
        }
        match running_commands(call).await?.find(|(_, label)| label.tag == self.tag) {
            Some((pid, _)) => Ok(pid),
            None => Err(GatewayError::new(StatusCode::NOT_FOUND, "no running command has that tag")),
        }
    }
}

impl Input {
    async fn feed(self, call: &RpcCall, pid: u32) -> Result<(), GatewayError> {
        let bytes = STANDARD.decode(self.stdin.or(self.pty).unwrap_or_default());
        let bytes = bytes.map_err(|_| GatewayError::invalid("`input` must be standard, padded base64"))?;
        Ok(call.session.agent.write_stdin(pid, &bytes).await?)
    }
}

/// Returns the pid and the label of each running command that `Start` started.
async fn running_commands(call: &RpcCall) -> Result<impl Iterator<Item = (u32, CommandLabel)>, GatewayError> {
    let commands = call.session.agent.commands().await?.into_iter();
    Ok(commands.filter_map(|(pid, label)| Some((pid, serde_json::from_str(&label).ok()?))))
}

/// Serves a method that has one request and one response.
pub async fn call_unary(
    call: &RpcCall,
    method: ProcessMethod,
    request: ProcessRequest,
) -> Result<Response, GatewayError> {
    let ProcessRequest { process, input, signal, pty } = request;
    let agent = &call.session.agent;
    match method {
        ProcessMethod::List => {
            let describe =
                |(pid, CommandLabel { config, tag })| json!({"pid": pid, "config": config, "tag": tag});
            let processes: Vec<_> = running_commands(call).await?.map(describe).collect();
            return Ok(Json(json!({"processes": processes})).into_response());
        }
        ProcessMethod::SendInput => input.feed(call, process.pid(call).await?).await?,
        ProcessMethod::CloseStdin => {
            agent.request(LongLivedRequest::CloseInput { pid: process.pid(call).await? }).await?;
        }
        ProcessMethod::Update => {
            let pid = process.pid(call).await?;
            if let Some(pty) = pty {
                agent.request(LongLivedRequest::Resize { pid, size: pty.size() }).await?;
            }
        }
        ProcessMethod::SendSignal => {
            let signal = match (signal.as_str(), signal.as_u64()) {
                (Some("SIGNAL_SIGKILL"), _) | (_, Some(9)) => CommandSignal::Kill,
                (Some("SIGNAL_SIGTERM"), _) | (_, Some(15)) => CommandSignal::Terminate,
                _ => return Err(GatewayError::invalid("`signal` must be SIGNAL_SIGKILL or SIGNAL_SIGTERM")),
            };
            agent.request(LongLivedRequest::Signal { pid: process.pid(call).await?, signal }).await?;
        }
        _ => return Err(connect::unimplemented()),
    }
    Ok(Json(json!({})).into_response())
}

/// Serves `Start`: starts a command, and streams its events until it ends.
pub async fn start(
    call: &RpcCall,
    request: StartRequest,
    sender: &MessageSender,
) -> Result<(), GatewayError> {
    let StartRequest { process, pty, tag, stdin } = request;
    let label = CommandLabel { config: process.clone(), tag }.encode()?;
    let stdio = match pty {
        Some(pty) => StdioMode::Terminal(pty.size()),
        None => StdioMode::Pipes { input: stdin.unwrap_or(true) },
    };
    let spawn = SpawnRequest {
        argv: [vec![process.cmd], process.args].concat(),
        env: process.envs,
        user: call.user.clone(),
        cwd: process.cwd,
        stdio,
        lifetime: call.timeout,
        label,
    };
    let channel = call.session.sandbox.spawn(&call.session.agent, spawn)?;
    stream_events(call, channel, sender).await
}

/// Serves `Connect`: streams the events of a command that is already running.
pub async fn follow(
    call: &RpcCall,
    request: ProcessRequest,
    sender: &MessageSender,
) -> Result<(), GatewayError> {
    let pid = request.process.pid(call).await?;
    stream_events(call, call.session.agent.open(LongLivedRequest::Follow { pid }), sender).await
}

/// Serves `StreamInput`: feeds each message of the request to the command that its first message names.
pub async fn stream_input(call: &RpcCall, reader: &mut MessageReader) -> Result<(), GatewayError> {
    #[derive(Deserialize)]
    struct StreamInputMessage {
        start: Option<ProcessRequest>,
        data: Option<ProcessRequest>,
    }
    let mut pid = None;
    while let Some(message) = reader.next().await? {
        let StreamInputMessage { start, data } = parse(&message)?;
        if let Some(start) = start {
            pid = Some(start.process.pid(call).await?);
        } else if let Some(data) = data {
            let pid = pid.ok_or_else(|| GatewayError::invalid("`start` must come first"))?;
            data.input.feed(call, pid).await?;
        }
    }
    Ok(())
}

/// Sends a command's start, its output and its end. After a failure, what the policy denied is added to its output.
async fn stream_events(
    call: &RpcCall,
    mut channel: Channel,
    sender: &MessageSender,
) -> Result<(), GatewayError> {
    let started = Instant::now();
    let mut has_terminal = false;
    let reason = loop {
        // This deadline is for an agent that misses its own. Time spent waiting for a slow reader does not count.
        let time_left = call.timeout.unwrap_or(Duration::MAX).saturating_sub(started.elapsed());
        let event = tokio::time::timeout(time_left.saturating_add(scaled_timeout(5)), channel.next()).await;
        match event.map_err(|_| connect::deadline_exceeded())?? {
            ChannelEvent::Data(stream, bytes) => sender.send(data_event(stream, has_terminal, &bytes)).await,
            ChannelEvent::Reply(Reply::LongLived(LongLivedReply::Spawned { pid, is_terminal })) => {
                has_terminal |= is_terminal;
                sender.send(json!({"event": {"start": {"pid": pid}}})).await;
            }
            ChannelEvent::Reply(Reply::LongLived(LongLivedReply::Ended { timed_out: true, .. })) => {
                return Err(connect::deadline_exceeded());
            }
            ChannelEvent::Reply(Reply::LongLived(LongLivedReply::Ended { reason, .. })) => {
                break reason;
            }
            ChannelEvent::Reply(_) => {}
        }
    };
    let mut end = match reason {
        ExitReason::Code(code) => {
            json!({"exitCode": code, "exited": true, "status": format!("exit status {code}")})
        }
        ExitReason::Signal(9) => json!({"exitCode": -1, "exited": false, "status": "signal: killed"}),
        ExitReason::Signal(signal) => {
            json!({"exitCode": -1, "exited": false, "status": format!("signal: {signal}")})
        }
    };
    if reason != ExitReason::Code(0) {
        end["error"] = end["status"].clone();
        let denials = call.session.sandbox.explain_failure(started).await;
        if !denials.is_empty() {
            sender.send(data_event(Stream::Stderr, has_terminal, denials.as_bytes())).await;
        }
    }
    sender.send(json!({"event": {"end": end}})).await;
    Ok(())
}

fn data_event(stream: Stream, has_terminal: bool, bytes: &[u8]) -> Value {
    let field = match stream {
        _ if has_terminal => "pty",
        Stream::Main => "stdout",
        Stream::Stderr => "stderr",
    };
    json!({"event": {"data": {field: STANDARD.encode(bytes)}}})
}

/// Parses `message` as each kind of request, and checks that any label made from it fits and can be read back.
#[cfg(feature = "fuzz")]
pub fn fuzz(message: &[u8]) {
    let _ = crate::body::parse::<ProcessRequest>(message);
    let Ok(StartRequest { process: config, tag, pty, .. }) = crate::body::parse(message) else { return };
    if let Some(pty) = pty {
        pty.size();
    }
    if let Ok(text) = (CommandLabel { config, tag }).encode() {
        assert!(text.len() <= MAX_LABEL_BYTES && serde_json::from_str::<CommandLabel>(&text).is_ok());
    }
}
