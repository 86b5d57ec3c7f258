//! The code interpreter's routes: contexts, and running a cell in one.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use axum::Json;
use axum::extract::Request;
use axum::http::{Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use flashpan_protocol::{CHUNK_BYTES, Stream};
use flashpan_runtime::Permit;
use flashpan_runtime::long_lived::interpreter::{
    CellOutput, CodeCell, InterpreterContext, InterpreterLanguage,
};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::sync::mpsc::error::SendError;

use super::connect::{BodyPiece, body_with_keepalives, parse};
use super::endpoint::InterpreterPath;
use super::error::GatewayError;
use super::filesystem::check_path;
use super::session::SandboxSession;
use crate::body::BufferedBody;
use crate::headers::NDJSON;
use crate::text::{complete_utf8_len, json_line};

/// Keepalives are frequent, because behind some proxies writing is the only way to notice a hang-up.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Debug, Deserialize)]
struct CellRequest {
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

/// Serves a request to the code interpreter.
pub async fn serve(
    session: &SandboxSession,
    path: InterpreterPath,
    request: Request,
) -> Result<Response, GatewayError> {
    let sandbox = &session.sandbox;
    let method = request.method().clone();
    let BufferedBody { bytes, permit } = session.read_body(request).await?;
    match (method, path) {
        (Method::POST, InterpreterPath::Execute) => run_cell(session.clone(), parse(&bytes)?, permit),
        (Method::GET, InterpreterPath::Contexts) => {
            let contexts: Vec<_> = sandbox.contexts().iter().map(describe_context).collect();
            Ok(Json(contexts).into_response())
        }
        (Method::POST, InterpreterPath::Contexts) => {
            let NewContext { language, cwd } = parse(&bytes)?;
            check_path(cwd.as_deref().unwrap_or_default())?;
            let context = sandbox.add_context(InterpreterLanguage::named(language.as_deref())?, cwd).await?;
            Ok(Json(describe_context(&context)).into_response())
        }
        (method @ Method::POST, InterpreterPath::RestartContext { id })
        | (method @ Method::DELETE, InterpreterPath::Context { id }) => {
            let context = sandbox.context(&id)?;
            let is_removed = method == Method::DELETE;
            sandbox.reset_context(&session.agent, &context.id, is_removed).await?;
            Ok(StatusCode::NO_CONTENT.into_response())
        }
        _ => Err(GatewayError::no_route()),
    }
}

fn describe_context(context: &InterpreterContext) -> Value {
    json!({"id": context.id, "language": context.language, "cwd": context.cwd.as_deref().unwrap_or("/home/user")})
}

/// Starts a cell, and returns the response that streams its output. `permit` counts the request's body until it ends.
fn run_cell(session: SandboxSession, request: CellRequest, permit: Permit) -> Result<Response, GatewayError> {
    let context = match (&request.context_id, request.language.as_deref()) {
        (Some(_), Some(_)) => {
            return Err(GatewayError::invalid("give either `context_id` or `language`, not both"));
        }
        (Some(id), None) => session.sandbox.context(id)?,
        (None, language) => session.sandbox.default_context(InterpreterLanguage::named(language)?),
    };
    let cell = CodeCell::new(context, request.code, request.env_vars.unwrap_or_default())?;

    let (output_sender, outputs) = mpsc::channel(1);
    tokio::spawn(async move {
        let output_permit = session.open_permit();
        // If the sandbox has gone, the output lacks its end, and that aborts the response.
        let _ = session.sandbox.run_cell(&session.agent, cell, &output_sender, output_permit).await;
        drop(permit);
    });
    let (piece_sender, pieces) = mpsc::channel(1);
    tokio::spawn(async move {
        tokio::select! {
            _ = render_outputs(outputs, &piece_sender) => {}
            () = piece_sender.closed() => {}
        }
    });
    let keepalive = json_line(&json!({"type": "keepalive"})).into_bytes();
    let body = body_with_keepalives(pieces, KEEPALIVE_INTERVAL, keepalive);
    Ok(([(header::CONTENT_TYPE, NDJSON)], body).into_response())
}

/// Writes a cell's outputs as JSON lines. The bytes of an incomplete character wait for the rest of it.
async fn render_outputs(
    mut outputs: mpsc::Receiver<CellOutput>,
    pieces: &mpsc::Sender<BodyPiece>,
) -> Result<(), SendError<BodyPiece>> {
    let mut stdout = Vec::new();
    let mut stderr = Vec::new();
    while let Some(output) = outputs.recv().await {
        match output {
            CellOutput::Data(stream, bytes) => {
                let pending = if stream == Stream::Stderr { &mut stderr } else { &mut stdout };
                pending.extend(bytes);
                let length = complete_utf8_len(pending);
                let line = output_line(stream, &pending[..length]);
                pending.drain(..length);
                pieces.send(BodyPiece::Bytes(line.into_bytes())).await?;
            }
            CellOutput::Json(line, _permit) => {
                // The line goes in pieces, so that its permit is held until nearly all of it has been sent.
                for piece in (line + "\n").as_bytes().chunks(CHUNK_BYTES) {
                    pieces.send(BodyPiece::Bytes(piece.to_vec())).await?;
                }
            }
            CellOutput::End => {
                let lines = output_line(Stream::Main, &stdout)
                    + &output_line(Stream::Stderr, &stderr)
                    + &json_line(&json!({"type": "end_of_execution"}));
                return pieces.send(BodyPiece::Bytes(lines.into_bytes())).await;
            }
        }
    }
    pieces.send(BodyPiece::Abort).await
}

/// Returns the line that carries a piece of output, or no line if the piece is empty.
fn output_line(stream: Stream, bytes: &[u8]) -> String {
    if bytes.is_empty() {
        return String::new();
    }
    let kind = if stream == Stream::Stderr { "stderr" } else { "stdout" };
    let timestamp = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
    json_line(&json!({"type": kind, "text": String::from_utf8_lossy(bytes), "timestamp": timestamp}))
}
