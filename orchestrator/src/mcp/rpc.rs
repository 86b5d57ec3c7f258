//! MCP's JSON-RPC, a message a line.
//!
//! The `rmcp` crate would add 21 crates to the build for these five methods, so they are written out.

use std::collections::HashMap;
use std::io::{self, BufRead, Read};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use flashpan_protocol::Stream;
use flashpan_server::text::json_line;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinSet};

use super::tools::{DESCRIPTIONS, Tools};
use crate::printer::{self, BoundedPrinter, Neutralise};
use crate::run::printing_failed;

/// Agreed by `initialize`; the newest comes first.
const HANDSHAKE_VERSIONS: [&str; 4] = ["2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05"];
/// Named by each request instead.
const STATELESS_VERSION: &str = "2026-07-28";

const MAX_LINE: usize = 16 << 20;
const MAX_CALLS: usize = 16;

/// Some clients give up on a call that has been silent for a minute.
const PROGRESS: Duration = Duration::from_secs(5);

const PARSE_ERROR: i32 = -32700;
const INVALID_REQUEST: i32 = -32600;
const UNKNOWN_METHOD: i32 = -32601;
const INVALID_PARAMS: i32 = -32602;
const INTERNAL_ERROR: i32 = -32603;
const UNSUPPORTED_VERSION: i32 = -32022;

const INSTRUCTIONS: &str = "These tools share one isolated Linux sandbox, whose files, variables and processes \
    last until it is reset or this connection ends. It has only the network access and the user's files that \
    the user granted when starting this server.";

struct Server {
    tools: Arc<Tools>,
    output: BoundedPrinter,
    tasks: JoinSet<()>,
    /// By the JSON of their ids.
    calls: HashMap<String, AbortHandle>,
}

/// Until the client closes either stream. Calls in progress are then dropped.
pub async fn serve(tools: Arc<Tools>) -> Result<()> {
    let (output, mut printed) = printer::start_bounded(Neutralise::Never);
    let mut server = Server { tools, output, tasks: JoinSet::new(), calls: HashMap::new() };
    let mut lines = read_lines();
    loop {
        let line = tokio::select! {
            line = lines.recv() => line,
            failure = &mut printed => return printing_failed(failure?).map(drop),
        };
        let answer = match line.transpose().context("reading the input")? {
            Some(Some(line)) => server.receive(&line),
            Some(None) => {
                Some(error(&Value::Null, INVALID_REQUEST, "the message exceeds 16 MiB; send less at once"))
            }
            None => break,
        };
        if let Some(answer) = answer {
            send(&server.output, &answer).await;
        }
    }
    drop(server);
    // A client that has stopped reading must not keep the sandbox alive.
    let _ = tokio::time::timeout(Duration::from_secs(1), printed).await;
    Ok(())
}

impl Server {
    /// The answer, if one is due at once.
    fn receive(&mut self, line: &[u8]) -> Option<Value> {
        while self.tasks.try_join_next().is_some() {}
        self.calls.retain(|_, call| !call.is_finished());
        let mut message = match serde_json::from_slice(line) {
            Ok(message @ Value::Object(_)) => message,
            Ok(_) => return Some(error(&Value::Null, INVALID_REQUEST, "send one JSON object a line")),
            Err(_) if line.trim_ascii().is_empty() => return None,
            Err(why) => return Some(error(&Value::Null, PARSE_ERROR, &format!("this is not JSON: {why}"))),
        };
        let (id, params) = (message["id"].take(), message["params"].take());
        match (message["method"].as_str(), &id) {
            (Some("notifications/cancelled"), Value::Null) => {
                self.calls.remove(&params["requestId"].to_string())?.abort();
                None
            }
            (Some(_), Value::Null) => None,
            (Some(method), Value::String(_) | Value::Number(_)) => self.request(method, id, params),
            _ if message.get("result").or(message.get("error")).is_some() => None,
            _ => Some(error(
                &id,
                INVALID_REQUEST,
                "a request needs a method, and a string or a number as its id",
            )),
        }
    }

    fn request(&mut self, method: &str, id: Value, params: Value) -> Option<Value> {
        let version = &params["_meta"]["io.modelcontextprotocol/protocolVersion"];
        let is_stateless = version == STATELESS_VERSION || method == "server/discover";
        let versions = [&[STATELESS_VERSION], &HANDSHAKE_VERSIONS[..]].concat();
        if version.as_str().is_some_and(|version| !versions.contains(&version)) {
            let mut refusal = error(&id, UNSUPPORTED_VERSION, "use one of the supported protocol versions");
            refusal["error"]["data"] = json!({"requested": version, "supported": versions});
            return Some(refusal);
        }
        let mut result = match method {
            "initialize" => {
                let agreed = HANDSHAKE_VERSIONS.into_iter().find(|known| params["protocolVersion"] == *known);
                json!({
                    "protocolVersion": agreed.unwrap_or(HANDSHAKE_VERSIONS[0]),
                    "serverInfo": identity(),
                    "capabilities": {"tools": {}},
                    "instructions": INSTRUCTIONS,
                })
            }
            "server/discover" => {
                json!({"supportedVersions": versions, "capabilities": {"tools": {}}, "instructions": INSTRUCTIONS})
            }
            "ping" => json!({}),
            "tools/list" => json!({"tools": *DESCRIPTIONS}),
            "tools/call" => return self.start_call(id, params, is_stateless),
            _ => {
                return Some(error(
                    &id,
                    UNKNOWN_METHOD,
                    "there is no such method; this server has only tools",
                ));
            }
        };
        if is_stateless {
            (result["ttlMs"], result["cacheScope"]) = (0.into(), "private".into());
        }
        Some(success(&id, result, is_stateless))
    }

    fn start_call(&mut self, id: Value, mut params: Value, is_stateless: bool) -> Option<Value> {
        let mut names = DESCRIPTIONS.iter().filter_map(|tool| tool["name"].as_str());
        let Some(name) = names.find(|name| params["name"] == *name) else {
            return Some(error(&id, INVALID_PARAMS, "there is no such tool; tools/list names them"));
        };
        let key = id.to_string();
        if self.calls.contains_key(&key) {
            return Some(error(&id, INVALID_REQUEST, "a call with this id is in progress; use a new id"));
        } else if self.calls.len() >= MAX_CALLS {
            return Some(error(&id, INTERNAL_ERROR, "16 calls are in progress; wait for one, or cancel it"));
        }
        let arguments =
            Some(params["arguments"].take()).filter(|given| !given.is_null()).unwrap_or(json!({}));
        let (tools, output) = (Arc::clone(&self.tools), self.output.clone());
        let call = self.tasks.spawn(async move {
            let token = &params["_meta"]["progressToken"];
            let result = tokio::select! {
                result = tools.call(name, arguments) => result,
                never = report_progress(&output, token), if !token.is_null() => match never {},
            };
            send(&output, &success(&id, result, is_stateless)).await;
        });
        self.calls.insert(key, call);
        None
    }
}

/// In seconds waited.
async fn report_progress(output: &BoundedPrinter, token: &Value) -> std::convert::Infallible {
    let mut waited = 0;
    loop {
        tokio::time::sleep(PROGRESS).await;
        waited += PROGRESS.as_secs();
        let params = json!({"progressToken": token, "progress": waited});
        send(output, &json!({"jsonrpc": "2.0", "method": "notifications/progress", "params": params})).await;
    }
}

fn identity() -> Value {
    json!({"name": "flashpan", "version": env!("CARGO_PKG_VERSION")})
}

fn success(id: &Value, mut result: Value, is_stateless: bool) -> Value {
    if is_stateless {
        result["resultType"] = "complete".into();
        result["_meta"] = json!({"io.modelcontextprotocol/serverInfo": identity()});
    }
    json!({"jsonrpc": "2.0", "id": id, "result": result})
}

fn error(id: &Value, code: i32, message: &str) -> Value {
    json!({"jsonrpc": "2.0", "id": id, "error": {"code": code, "message": message}})
}

/// A printer that has stopped ends `serve`.
async fn send(output: &BoundedPrinter, message: &Value) {
    let _ = output.send((Stream::Main, json_line(message).into_bytes())).await;
}

/// `None` stands for a line that is too long. The thread is a plain one, which the runtime need not wait for.
fn read_lines() -> mpsc::Receiver<io::Result<Option<Vec<u8>>>> {
    let (sender, lines) = mpsc::channel(1);
    std::thread::spawn(move || {
        let mut stdin = io::stdin().lock();
        loop {
            let mut line = Vec::new();
            let read = match stdin.by_ref().take(MAX_LINE as u64).read_until(b'\n', &mut line) {
                Ok(0) => return,
                Ok(MAX_LINE) if !line.ends_with(b"\n") => stdin.skip_until(b'\n').map(|_| None),
                read => read.map(|_| Some(line)),
            };
            if sender.blocking_send(read).is_err() {
                return;
            }
        }
    });
    lines
}
