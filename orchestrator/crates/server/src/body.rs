//! Reading a JSON request body within bounds of size, time and the server's memory.

use std::io;
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use flashpan_host::scaled_timeout;
use flashpan_runtime::Permit;
use flashpan_types::policy::InvalidRequest;
use http_body_util::BodyExt;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Caller;
use super::error::ApiError;

const MAX_BODY: usize = 64 << 20;
pub const BUDGET: usize = 16 * MAX_BODY;

/// How long the rest of a refused body is read for.
const LINGER: Duration = Duration::from_secs(10);

const WHOLE: &str = "expected a whole number, not negative and without a decimal point";

/// Serde describes what it expected in Rust's terms.
const PLAIN_WORDS: [(&str, &str); 15] = [
    ("expected f64", "expected a number"),
    ("expected u32", WHOLE),
    ("expected u64", WHOLE),
    ("expected usize", WHOLE),
    ("struct RequestedLimits", "an object"),
    ("struct RequestedPolicy", "an object"),
    ("struct RequestedNetwork", "an object"),
    ("struct RequestedCommands", "an object"),
    ("struct RequestedFilesystem", "an object"),
    ("struct File", "an object"),
    ("struct RequestedCase", "an object"),
    ("struct RequestedJudge", "an object"),
    ("struct RequestedChecker", "an object"),
    ("expected a map", "expected an object"),
    ("expected a sequence", "expected an array"),
];

/// For the bytes that the server holds on the caller's behalf.
pub fn budget(caller: &Caller) -> Permit {
    caller.bodies.open(&caller.key, caller.key.share_of(BUDGET).max(MAX_BODY))
}

/// The body, and its share of the budget, to be held for as long as what is made from it.
pub async fn read(request: Request, caller: &Caller) -> Result<(Vec<u8>, Permit), ApiError> {
    if request.body().size_hint().lower() > MAX_BODY as u64 {
        discard(request);
        return Err(too_large());
    }
    let mut body = request.into_body();
    let late = || {
        InvalidRequest::new("body_timeout", "the request body did not arrive in time; send it faster").into()
    };
    let outcome =
        tokio::time::timeout(scaled_timeout(60), gather(&mut body, budget(caller))).await.map_err(|_| late());
    outcome.and_then(|gathered| gathered.inspect_err(|_| drain(body)))
}

async fn gather(body: &mut Body, mut share: Permit) -> Result<(Vec<u8>, Permit), ApiError> {
    let mut bytes = Vec::new();
    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(|_| {
            InvalidRequest::new("invalid_body", "the request body was cut short; send it again")
        })?;
        let Some(data) = frame.data_ref() else { continue };
        if bytes.len() + data.len() > MAX_BODY {
            return Err(too_large());
        } else if !share.try_grow(data.len()) {
            let message = "the server is holding too many large requests and unread answers; retry shortly";
            return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, "overloaded", message));
        }
        bytes.extend_from_slice(data);
    }
    Ok((bytes, share))
}

/// An answer that counts against the budget until the caller has read it.
pub fn held(bytes: Vec<u8>, mut share: Permit) -> Bytes {
    struct Held(Vec<u8>, #[expect(dead_code, reason = "it is only dropped")] Permit);
    impl AsRef<[u8]> for Held {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    share.force_grow(bytes.len());
    Bytes::from_owner(Held(bytes, share))
}

pub fn answer(value: &impl Serialize, share: Permit) -> Response {
    let bytes = serde_json::to_vec(value).expect("an answer's keys are all strings");
    ([(header::CONTENT_TYPE, "application/json")], held(bytes, share)).into_response()
}

fn too_large() -> ApiError {
    let message = format!("the request body exceeds the limit of {} MiB; send less", MAX_BODY >> 20);
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", message)
}

/// Many clients read no answer until they have sent everything, and would see a reset instead of it.
pub fn discard(request: Request) {
    // A client that has asked first is spared the sending.
    if !request.headers().contains_key(header::EXPECT) {
        drain(request.into_body());
    }
}

fn drain(mut body: Body) {
    tokio::spawn(tokio::time::timeout(LINGER, async move { while let Some(Ok(_)) = body.frame().await {} }));
}

/// A body of any length. What is left unread is discarded.
#[derive(Debug)]
pub struct Incoming {
    body: Body,
    runtime: tokio::runtime::Handle,
}

impl Incoming {
    pub fn new(request: Request) -> Incoming {
        Incoming { body: request.into_body(), runtime: tokio::runtime::Handle::current() }
    }

    /// Never an empty piece.
    pub async fn next(&mut self) -> Result<Option<Bytes>, InvalidRequest> {
        loop {
            let next = tokio::time::timeout(scaled_timeout(60), self.body.frame()).await;
            let next = next.map_err(|_| InvalidRequest::new("body_timeout", "nothing came for a minute"))?;
            let frame =
                next.transpose().map_err(|_| InvalidRequest::new("invalid_body", "it was cut short"))?;
            match frame.map(|frame| frame.into_data().unwrap_or_default()) {
                Some(bytes) if bytes.is_empty() => {}
                piece => return Ok(piece),
            }
        }
    }
}

impl Drop for Incoming {
    fn drop(&mut self) {
        let _inside = self.runtime.enter();
        drain(std::mem::take(&mut self.body));
    }
}

/// The same, for a thread that may block.
#[derive(Debug)]
pub struct Blocking {
    body: Incoming,
    chunk: Bytes,
}

impl Blocking {
    pub fn new(request: Request) -> Blocking {
        Blocking { body: Incoming::new(request), chunk: Bytes::new() }
    }
}

impl io::Read for Blocking {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.chunk.is_empty() {
            let next = self.body.runtime.clone().block_on(self.body.next());
            self.chunk = next.map_err(io::Error::other)?.unwrap_or_default();
        }
        let length = buffer.len().min(self.chunk.len());
        buffer[..length].copy_from_slice(&self.chunk.split_to(length));
        Ok(length)
    }
}

/// Errors name the field.
pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, InvalidRequest> {
    let bytes = bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes);
    // Serde would take an array as the fields in order.
    if !bytes.trim_ascii_start().starts_with(b"{") {
        return Err(InvalidRequest::new(
            "invalid_json",
            r#"the body must be a JSON object in UTF-8, such as {"code": "print(1)"}"#,
        ));
    }
    let mut reader = serde_json::Deserializer::from_slice(bytes);
    let value = serde_path_to_error::deserialize(&mut reader)
        .map_err(|error| describe(&error.path().to_string(), error.inner()))?;
    reader.end().map(|()| value).map_err(|error| describe(".", &error))
}

fn describe(path: &str, error: &serde_json::Error) -> InvalidRequest {
    let text = error.to_string();
    let code = match text.split(" `").next() {
        _ if !error.is_data() => {
            return InvalidRequest::new("invalid_json", format!("the body is not valid JSON: {text}"));
        }
        Some("unknown field") => "unknown_field",
        Some("missing field") => "missing_field",
        _ => "invalid_field",
    };
    if path.starts_with("policy.network.secrets") && code == "invalid_field" {
        // Serde would quote the value.
        return InvalidRequest::new(
            code,
            "`policy.network.secrets` must be an array of objects with the strings `host`, `header` and `value`",
        );
    }
    let place = if path == "." { String::new() } else { format!("in `{}`: ", shorten(path)) };
    let plain = PLAIN_WORDS.iter().fold(shorten(&text), |text, (serdes, ours)| text.replace(serdes, ours));
    InvalidRequest::new(code, place + &plain)
}

/// Serde repeats the caller's text, however long, and ends with what it expected.
pub fn shorten(text: &str) -> String {
    const KEPT: usize = 200;
    let length = text.chars().count();
    let printable = |c: char| if c.is_control() { ' ' } else { c };
    if length <= 2 * KEPT {
        return text.chars().map(printable).collect();
    }
    text.chars().take(KEPT).chain(['…']).chain(text.chars().skip(length - KEPT)).map(printable).collect()
}
