//! The code interpreter's routes.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use axum::Json;
use axum::extract::Request;
use axum::http::{Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use flashpan_protocol::Stream;
use flashpan_runtime::Permit;
use flashpan_runtime::long_lived::interpreter::{Cell, Context, Language, Output};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::connect::{kept_alive, parse};
use super::{Failure, Visit};
use crate::body;
use crate::execute::NDJSON;
use crate::text::{json_line, whole_characters};

/// Writing is also how a hang-up is noticed behind some proxies.
const IDLE: Duration = Duration::from_secs(5);

#[derive(Debug, Deserialize)]
struct Execute {
    code: String,
    context_id: Option<String>,
    language: Option<String>,
    env_vars: Option<BTreeMap<String, String>>,
}

#[derive(Debug, Deserialize)]
struct NewContext {
    language: Option<String>,
    cwd: Option<String>,
}

fn describe(context: &Context) -> Value {
    json!({"id": context.id, "language": context.language, "cwd": context.cwd.as_deref().unwrap_or("/home/user")})
}

pub async fn serve(visit: &Visit, request: Request) -> Result<Response, Failure> {
    let (method, path, resident) =
        (request.method().clone(), request.uri().path().to_owned(), &visit.resident);
    let (bytes, share) = body::read(request, &visit.caller).await?;
    let (id, removed) = match (method, &path.split('/').collect::<Vec<_>>()[1..]) {
        (Method::POST, ["execute"]) => return execute(visit.clone(), parse(&bytes)?, share),
        (Method::GET, ["contexts"]) => {
            return Ok(Json(resident.contexts().iter().map(describe).collect::<Vec<_>>()).into_response());
        }
        (Method::POST, ["contexts"]) => {
            let NewContext { language, cwd } = parse(&bytes)?;
            super::filesystem::ask(
                None,
                cwd.as_deref().unwrap_or_default(),
                flashpan_protocol::resident::FileTask::Stat,
            )?;
            let context = resident.add_context(Language::named(language.as_deref())?, cwd).await?;
            return Ok(Json(describe(&context)).into_response());
        }
        (Method::POST, ["contexts", id, "restart"]) => (resident.context(id)?.id, false),
        (Method::DELETE, ["contexts", id]) => (resident.context(id)?.id, true),
        _ => return Err(Failure::no_route()),
    };
    resident.reset_context(&visit.line, &id, removed).await?;
    Ok(StatusCode::NO_CONTENT.into_response())
}

fn execute(visit: Visit, asked: Execute, share: Permit) -> Result<Response, Failure> {
    let context = match (&asked.context_id, asked.language.as_deref()) {
        (Some(_), Some(_)) => {
            return Err(Failure::invalid("give either `context_id` or `language`, not both"));
        }
        (Some(id), None) => visit.resident.context(id)?,
        (None, language) => visit.resident.default_context(Language::named(language)?),
    };
    let cell = Cell::new(context, asked.code, asked.env_vars.unwrap_or_default())?;
    let ((outputs, made), (lines, pieces)) = (mpsc::channel(1), mpsc::channel(1));
    tokio::spawn(async move {
        // A sandbox that has gone shows as a stream with no end.
        drop(visit.resident.run_cell(&visit.line, cell, &outputs, body::budget(&visit.caller)).await);
        drop(share);
    });
    tokio::spawn(async move {
        tokio::select! { _ = render(made, &lines) => {}, () = lines.closed() => {} }
    });
    let keepalive = json_line(&json!({"type": "keepalive"})).into_bytes();
    Ok(([(header::CONTENT_TYPE, NDJSON)], kept_alive(pieces, IDLE, keepalive)).into_response())
}

async fn render(mut made: mpsc::Receiver<Output>, lines: &mpsc::Sender<Option<Vec<u8>>>) -> Option<()> {
    let (send, mut held) =
        (async |line: String| lines.send(Some(line.into_bytes())).await.ok(), [Vec::new(), Vec::new()]);
    let text = |index: usize, bytes: Vec<u8>| {
        let timestamp = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
        let event = json!({"type": (["stdout", "stderr"][index]), "text": String::from_utf8_lossy(&bytes), "timestamp": timestamp});
        if bytes.is_empty() { String::new() } else { json_line(&event) }
    };
    loop {
        match made.recv().await {
            Some(Output::Data(stream, bytes)) => {
                let index = usize::from(stream == Stream::Stderr);
                held[index].extend(bytes);
                let length = whole_characters(&held[index]);
                send(text(index, held[index].drain(..length).collect())).await?;
            }
            Some(Output::Json(line, _share)) => {
                // In pieces, so that its share is held until nearly all of it has gone.
                for piece in (line + "\n").as_bytes().chunks(flashpan_protocol::CHUNK) {
                    lines.send(Some(piece.to_vec())).await.ok()?;
                }
            }
            Some(Output::End) => {
                let [stdout, stderr] = held;
                return send(
                    text(0, stdout) + &text(1, stderr) + &json_line(&json!({"type": "end_of_execution"})),
                )
                .await;
            }
            None => return lines.send(None).await.ok(),
        }
    }
}
