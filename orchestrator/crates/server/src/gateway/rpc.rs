//! Dispatching a Connect call to the method of envd that it names.

use std::time::Duration;

use axum::Json;
use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::json;
use tokio::sync::mpsc;

use super::connect::{
    self, BodyPiece, END_OF_STREAM_FLAGS, MESSAGE_FLAGS, MessageReader, MessageSender, RpcCall, frame, parse,
};
use super::endpoint::{FilesystemMethod, ProcessMethod, RpcMethod};
use super::error::GatewayError;
use super::session::SandboxSession;
use super::watchers::Watchers;
use super::{filesystem, process};
use crate::body::BufferedBody;
use crate::headers::header_text;

const STREAM_CONTENT_TYPE: &str = "application/connect+json";

/// Serves a call. Its content type says whether it is unary or streaming.
pub async fn serve(
    session: SandboxSession,
    watchers: &Watchers,
    method: RpcMethod,
    request: Request,
) -> Response {
    let call = RpcCall::new(session, request.headers());
    let content_type = header_text(request.headers(), "content-type").unwrap_or_default();
    if content_type.starts_with(STREAM_CONTENT_TYPE) {
        return serve_streaming(call, method, request).await;
    }
    let result = call_unary(&call, watchers, method, request).await;
    match result.map_err(|error| error.or_disconnected(&call.session.agent)) {
        Ok(response) => response,
        Err(error) if error.status == StatusCode::BAD_GATEWAY => error.into_response(),
        Err(error) => (error.status, Json(error.to_connect_json())).into_response(),
    }
}

async fn call_unary(
    call: &RpcCall,
    watchers: &Watchers,
    method: RpcMethod,
    request: Request,
) -> Result<Response, GatewayError> {
    let content_type = header_text(request.headers(), "content-type").unwrap_or_default();
    let is_json = content_type.starts_with("application/json");
    let body = call.session.read_body(request).await?;
    if !is_json {
        return Err(GatewayError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "send application/json"));
    }
    match method {
        RpcMethod::Process(method) => process::call_unary(call, method, parse(&body.bytes)?).await,
        RpcMethod::Filesystem(method) => {
            filesystem::call_unary(call, watchers, method, parse(&body.bytes)?).await
        }
    }
}

async fn serve_streaming(call: RpcCall, method: RpcMethod, request: Request) -> Response {
    // The whole request is read first, because some clients stop sending once the answer has begun.
    let mut reader = MessageReader::new(request, call.session.open_permit());
    let message = if method == RpcMethod::Process(ProcessMethod::StreamInput) {
        let fed = process::stream_input(&call, &mut reader).await;
        fed.map(|()| BufferedBody { bytes: Vec::new(), permit: call.session.open_permit() })
    } else {
        reader.single().await
    };

    let keepalive = match method {
        RpcMethod::Filesystem(_) => json!({"keepalive": {}}),
        RpcMethod::Process(_) => json!({"event": {"keepalive": {}}}),
    };
    let (sender, pieces) = mpsc::channel(2);
    let body =
        connect::body_with_keepalives(pieces, call.keepalive_interval, frame(MESSAGE_FLAGS, &keepalive));
    tokio::spawn(async move {
        let sender = MessageSender(sender);
        // The agent times a command that this call starts, and says so only after the command's last output.
        let timeout = call.timeout.filter(|_| method != RpcMethod::Process(ProcessMethod::Start));
        let result = tokio::select! {
            result = call_streaming(&call, method, message, &sender) => result,
            () = sender.0.closed() => return,
            () = tokio::time::sleep(timeout.unwrap_or(Duration::MAX)) => Err(connect::deadline_exceeded()),
        };
        let end = match result {
            Ok(()) => json!({}),
            Err(error) => json!({"error": error.or_disconnected(&call.session.agent).to_connect_json()}),
        };
        let _ = sender.0.send(BodyPiece::Bytes(frame(END_OF_STREAM_FLAGS, &end))).await;
    });
    ([(header::CONTENT_TYPE, STREAM_CONTENT_TYPE)], body).into_response()
}

async fn call_streaming(
    call: &RpcCall,
    method: RpcMethod,
    message: Result<BufferedBody, GatewayError>,
    sender: &MessageSender,
) -> Result<(), GatewayError> {
    // The message stays counted until the call ends, for the sake of what is parsed from it.
    let (message, _permit) = match message {
        Ok(BufferedBody { bytes, permit }) => (Ok(bytes), Some(permit)),
        Err(error) => (Err(error), None),
    };
    match method {
        RpcMethod::Process(ProcessMethod::Start) => process::start(call, parse(&message?)?, sender).await,
        RpcMethod::Process(ProcessMethod::Connect) => process::follow(call, parse(&message?)?, sender).await,
        // The input was fed while the request was read, so only its result is left to report.
        RpcMethod::Process(ProcessMethod::StreamInput) => {
            message?;
            sender.send(json!({})).await;
            Ok(())
        }
        RpcMethod::Filesystem(FilesystemMethod::WatchDir) => {
            filesystem::watch(call, parse(&message?)?, sender).await
        }
        _ => Err(connect::unimplemented()),
    }
}

/// Checks that `bytes` gives the same messages however it is split, and that parsing them does not panic.
#[cfg(feature = "fuzz")]
pub fn fuzz(bytes: &[u8]) {
    let read = |step| {
        let mut buffer = Vec::new();
        let mut messages = Vec::new();
        for piece in bytes.chunks(step) {
            buffer.extend(piece);
            while let Some(message) = connect::pop_message(&mut buffer).transpose() {
                messages.push(message.ok()?);
            }
        }
        Some(messages)
    };
    let messages = read(usize::MAX);
    assert_eq!(messages, read(3), "the split changed the messages");
    for message in messages.iter().flatten() {
        process::fuzz(message);
    }
}
