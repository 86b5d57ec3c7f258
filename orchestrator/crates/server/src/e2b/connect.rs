//! The Connect protocol with its JSON codec, in which commands and files are called.

use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use flashpan_host::sized;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::{Failure, Visit, filesystem, process, text};
use crate::body::{self, Incoming};

const STREAM: &str = "application/connect+json";
const HEADER: usize = 5;
const LAST: u8 = 2;
const MAX_MESSAGE: usize = 4 << 20;
const PATIENCE: Duration = Duration::from_secs(90);

/// What the headers say.
#[derive(Debug)]
pub struct Call {
    pub visit: Visit,
    pub user: Option<String>,
    pub time: Option<Duration>,
}

/// A stream's messages go out through it.
#[derive(Debug)]
pub struct Events(mpsc::Sender<Option<Vec<u8>>>);

/// Cuts a request into messages.
#[derive(Debug)]
pub struct Messages {
    body: Incoming,
    buffer: Vec<u8>,
}

pub fn is_call(path: &str) -> bool {
    path.starts_with("/process.Process/") || path.starts_with("/filesystem.Filesystem/")
}

fn user_in(headers: &HeaderMap) -> Option<String> {
    let pair =
        String::from_utf8(STANDARD.decode(text(headers, "authorization")?.strip_prefix("Basic ")?).ok()?)
            .ok()?;
    pair.split(':').next().filter(|user| !user.is_empty()).map(String::from)
}

fn frame(flag: u8, message: &Value) -> Vec<u8> {
    let message = message.to_string();
    [&[flag][..], &u32::try_from(message.len()).unwrap_or(u32::MAX).to_be_bytes(), message.as_bytes()]
        .concat()
}

pub async fn serve(visit: Visit, request: Request) -> Response {
    let (headers, path) = (request.headers(), request.uri().path().to_owned());
    let number =
        |name| text(headers, name)?.parse::<u64>().ok().filter(|number| (1..1 << 40).contains(number));
    let call =
        Call { visit, user: user_in(headers), time: number("connect-timeout-ms").map(Duration::from_millis) };
    let idle = number("keepalive-ping-interval").map_or(PATIENCE, Duration::from_secs).min(PATIENCE);
    let kind = text(headers, "content-type").unwrap_or_default();
    if kind.starts_with(STREAM) {
        let mut messages = Messages { body: Incoming::new(request), buffer: Vec::new() };
        // Some clients stop sending once the answer has begun.
        let request = match path.as_str() {
            "/process.Process/StreamInput" => {
                process::stream_input(&call, &mut messages).await.map(|()| Vec::new())
            }
            _ => messages.only().await,
        };
        return stream(call, path, request, idle);
    }
    let is_json = kind.starts_with("application/json");
    let answer = async {
        let (bytes, _share) = body::read(request, &call.visit.caller).await?;
        match path.strip_prefix("/process.Process/") {
            _ if !is_json => Err(Failure::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "send application/json")),
            Some(method) => process::call(&call, method, &bytes).await,
            None => filesystem::call(&call, path.rsplit('/').next().unwrap_or_default(), &bytes).await,
        }
    };
    match answer.await.map_err(|failure| failure.unless_gone(&call.visit)) {
        Ok(answer) => answer,
        Err(failure) if failure.status == StatusCode::BAD_GATEWAY => failure.into_response(),
        Err(failure) => (failure.status, Json(failure.for_call())).into_response(),
    }
}

pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Failure> {
    Ok(sized(bytes.len(), || body::parse(bytes))?)
}

pub fn unimplemented() -> Failure {
    Failure::new(StatusCode::NOT_IMPLEMENTED, "there is no such method, or not with that content type")
}

fn stream(call: Call, path: String, request: Result<Vec<u8>, Failure>, idle: Duration) -> Response {
    let ((sender, receiver), is_watch) = (mpsc::channel(2), path.ends_with("/WatchDir"));
    tokio::spawn(async move {
        let events = Events(sender);
        let work = async {
            match path.as_str() {
                "/process.Process/Start" => process::start(&call, parse(&request?)?, &events).await,
                "/process.Process/Connect" => process::follow(&call, parse(&request?)?, &events).await,
                "/process.Process/StreamInput" => {
                    request?;
                    events.send(json!({})).await;
                    Ok(())
                }
                "/filesystem.Filesystem/WatchDir" => {
                    filesystem::watch(&call, parse(&request?)?, &events).await
                }
                _ => Err(unimplemented()),
            }
        };
        let outcome = tokio::select! {
            outcome = work => outcome,
            () = events.0.closed() => return,
            () = tokio::time::sleep(call.time.unwrap_or(Duration::MAX)) => Err(too_late()),
        };
        let failed = |failure: Failure| json!({"error": failure.unless_gone(&call.visit).for_call()});
        let last = Some(frame(LAST, &outcome.map_or_else(failed, |()| json!({}))));
        drop(events.0.send(last).await);
    });
    let keepalive =
        frame(0, &if is_watch { json!({"keepalive": {}}) } else { json!({"event": {"keepalive": {}}}) });
    ([(header::CONTENT_TYPE, STREAM)], kept_alive(receiver, idle, keepalive)).into_response()
}

pub fn too_late() -> Failure {
    Failure::new(StatusCode::GATEWAY_TIMEOUT, "it ran past its `timeout`; raise that, or pass 0 for none")
}

/// `None` cuts the connection.
pub fn kept_alive(pieces: mpsc::Receiver<Option<Vec<u8>>>, idle: Duration, keepalive: Vec<u8>) -> Body {
    Body::from_stream(futures_util::stream::unfold(
        (pieces, keepalive),
        move |(mut pieces, keepalive)| async move {
            let piece = tokio::time::timeout(idle, pieces.recv())
                .await
                .unwrap_or_else(|_| Some(Some(keepalive.clone())))?;
            Some((piece.ok_or("the sandbox has gone"), (pieces, keepalive)))
        },
    ))
}

impl Events {
    /// If the caller has gone, the stream's task is about to end.
    pub async fn send(&self, message: Value) {
        drop(self.0.send(Some(frame(0, &message))).await);
    }
}

/// The first whole message, if there is one.
fn pop(buffer: &mut Vec<u8>) -> Result<Option<Vec<u8>>, Failure> {
    let Some(&[flag, a, b, c, d]) = buffer.first_chunk() else { return Ok(None) };
    let length = u32::from_be_bytes([a, b, c, d]) as usize;
    if flag != 0 || length > MAX_MESSAGE {
        return Err(Failure::invalid("a message must be uncompressed, and at most 4 MiB"));
    }
    Ok((buffer.len() >= HEADER + length).then(|| buffer.drain(..HEADER + length).skip(HEADER).collect()))
}

impl Messages {
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>, Failure> {
        loop {
            if let Some(message) = pop(&mut self.buffer)? {
                return Ok(Some(message));
            }
            match self.body.next().await? {
                Some(bytes) => self.buffer.extend(bytes),
                None if self.buffer.is_empty() => return Ok(None),
                None => return Err(Failure::invalid("the last message is cut short")),
            }
        }
    }

    async fn only(&mut self) -> Result<Vec<u8>, Failure> {
        let first = self.next().await?.ok_or_else(|| Failure::invalid("the request has no message"))?;
        // The server hears of a hang-up only once the body has been read to its end.
        self.next().await.map(|_| first)
    }
}

#[cfg(feature = "fuzz")]
pub fn fuzz(bytes: &[u8]) {
    let read = |step| {
        let (mut buffer, mut messages) = (Vec::new(), Vec::new());
        for piece in bytes.chunks(step) {
            buffer.extend(piece);
            while let Some(message) = pop(&mut buffer).transpose() {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_are_taken_whole_and_an_oversized_one_is_refused_by_its_header() {
        let bytes = [frame(0, &json!({"a": 1})), frame(0, &json!({}))].concat();
        let mut buffer = bytes[..bytes.len() - 1].to_vec();
        assert_eq!(pop(&mut buffer).expect("a message").as_deref(), Some(&br#"{"a":1}"#[..]));
        assert_eq!(pop(&mut buffer).expect("a start"), None);
        pop(&mut vec![0, 1, 0, 0, 0]).expect_err("16 MiB is let in");
    }
}
