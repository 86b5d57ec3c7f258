//! The Connect protocol with its JSON codec, in which E2B's clients call envd.

use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use flashpan_host::block_in_place_if_large;
use flashpan_runtime::Permit;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::mpsc;

use super::error::GatewayError;
use super::session::SandboxSession;
use crate::body::{self, BodyStream, BufferedBody, ParseCost};
use crate::headers::header_text;

/// A frame starts with a byte of flags and four bytes of length.
const FRAME_HEADER_BYTES: usize = 5;
/// These are the flags of a frame that holds an uncompressed message.
pub const MESSAGE_FLAGS: u8 = 0;
/// These are the flags of a stream's last frame, which says whether the call failed.
pub const END_OF_STREAM_FLAGS: u8 = 2;
const MAX_MESSAGE_BYTES: usize = 4 << 20;
const MAX_KEEPALIVE_INTERVAL: Duration = Duration::from_secs(90);

/// An `RpcCall` is one call to envd, with the options in its headers.
#[derive(Debug)]
pub struct RpcCall {
    pub session: SandboxSession,
    /// The call acts as this user of the sandbox, or as the default user.
    pub user: Option<String>,
    pub timeout: Option<Duration>,
    pub keepalive_interval: Duration,
}

/// A `BodyPiece` is the next thing that happens to a streamed response.
#[derive(Debug)]
pub enum BodyPiece {
    Bytes(Vec<u8>),
    /// The connection is cut, so that the client cannot take the response for complete.
    Abort,
}

/// A `MessageSender` writes the messages of a streamed response.
#[derive(Debug)]
pub struct MessageSender(pub mpsc::Sender<BodyPiece>);

/// A `MessageReader` cuts a streamed request into messages.
#[derive(Debug)]
pub struct MessageReader {
    body: BodyStream,
    buffer: Vec<u8>,
    /// This covers the buffer, or the last message and whatever has been made from it.
    permit: Permit,
}

impl RpcCall {
    /// Reads a call's options from its headers.
    pub fn new(session: SandboxSession, headers: &HeaderMap) -> RpcCall {
        let number = |name| {
            header_text(headers, name)?.parse::<u64>().ok().filter(|number| (1..1 << 40).contains(number))
        };
        let keepalive_interval =
            number("keepalive-ping-interval").map_or(MAX_KEEPALIVE_INTERVAL, Duration::from_secs);
        RpcCall {
            session,
            user: basic_auth_user(headers),
            timeout: number("connect-timeout-ms").map(Duration::from_millis),
            keepalive_interval: keepalive_interval.min(MAX_KEEPALIVE_INTERVAL),
        }
    }
}

fn basic_auth_user(headers: &HeaderMap) -> Option<String> {
    let encoded = header_text(headers, "authorization")?.strip_prefix("Basic ")?;
    let user_and_password = String::from_utf8(STANDARD.decode(encoded).ok()?).ok()?;
    user_and_password.split(':').next().filter(|user| !user.is_empty()).map(String::from)
}

/// Returns `message` as a frame of a stream.
pub fn frame(flags: u8, message: &Value) -> Vec<u8> {
    let message = message.to_string();
    let length = u32::try_from(message.len()).unwrap_or(u32::MAX);
    [&[flags][..], &length.to_be_bytes(), message.as_bytes()].concat()
}

/// Parses a JSON message.
pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, GatewayError> {
    Ok(block_in_place_if_large(bytes.len(), || body::parse(bytes))?)
}

/// Returns the error for a method that does not exist, or that was called in the wrong way.
pub fn unimplemented() -> GatewayError {
    GatewayError::new(StatusCode::NOT_IMPLEMENTED, "there is no such method, or not with that content type")
}

/// Returns the error for a call or a command that has run out of time.
pub fn deadline_exceeded() -> GatewayError {
    GatewayError::new(
        StatusCode::GATEWAY_TIMEOUT,
        "it ran past its `timeout`; raise that, or pass 0 for none",
    )
}

/// Returns a body made of `pieces`, with `keepalive` whenever none has come for `interval`.
pub fn body_with_keepalives(
    pieces: mpsc::Receiver<BodyPiece>,
    interval: Duration,
    keepalive: Vec<u8>,
) -> Body {
    Body::from_stream(futures_util::stream::unfold(
        (pieces, keepalive),
        move |(mut pieces, keepalive)| async move {
            let next = match tokio::time::timeout(interval, pieces.recv()).await {
                Ok(Some(BodyPiece::Bytes(bytes))) => Ok(bytes),
                Ok(Some(BodyPiece::Abort)) => Err("the sandbox has gone"),
                Ok(None) => return None,
                Err(_) => Ok(keepalive.clone()),
            };
            Some((next, (pieces, keepalive)))
        },
    ))
}

impl MessageSender {
    /// Sends a message. A failure is ignored, because the stream's task ends by itself once the caller has gone.
    pub async fn send(&self, message: Value) {
        let _ = self.0.send(BodyPiece::Bytes(frame(MESSAGE_FLAGS, &message))).await;
    }
}

/// Removes the first message from `buffer` and returns it, if all of it has arrived.
pub fn pop_message(buffer: &mut Vec<u8>) -> Result<Option<Vec<u8>>, GatewayError> {
    let Some(&[flags, length @ ..]) = buffer.first_chunk::<FRAME_HEADER_BYTES>() else { return Ok(None) };
    let length = u32::from_be_bytes(length) as usize;
    if flags != MESSAGE_FLAGS || length > MAX_MESSAGE_BYTES {
        return Err(GatewayError::invalid("a message must be uncompressed, and at most 4 MiB"));
    }
    if buffer.len() < FRAME_HEADER_BYTES + length {
        return Ok(None);
    }
    Ok(Some(buffer.drain(..FRAME_HEADER_BYTES + length).skip(FRAME_HEADER_BYTES).collect()))
}

impl MessageReader {
    /// Takes the request's body. Its messages count against `permit`.
    pub fn new(request: Request, permit: Permit) -> MessageReader {
        MessageReader { body: BodyStream::new(request), buffer: Vec::new(), permit }
    }

    /// Returns the next message, or `None` at the end of the request. It is counted until the next call.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>, GatewayError> {
        self.permit.resize(self.buffer.len());
        loop {
            if let Some(message) = pop_message(&mut self.buffer)? {
                self.buffer.shrink_to_fit();
                let mut cost = ParseCost::default();
                cost.add(&message);
                body::reserve_json(&mut self.permit, self.buffer.len() + message.len(), &cost)?;
                return Ok(Some(message));
            }
            match self.body.next().await? {
                Some(bytes) => {
                    body::reserve(&mut self.permit, self.buffer.len() + bytes.len())?;
                    self.buffer.extend_from_slice(&bytes);
                }
                None if self.buffer.is_empty() => return Ok(None),
                None => return Err(GatewayError::invalid("the last message is cut short")),
            }
        }
    }

    /// Returns the message of a request that has only one.
    pub async fn single(mut self) -> Result<BufferedBody, GatewayError> {
        let first = self.next().await?.ok_or_else(|| GatewayError::invalid("the request has no message"))?;
        let permit = self.permit.split_off();
        // The server hears of a hang-up only once the body has been read to its end.
        self.next().await?;
        Ok(BufferedBody { bytes: first, permit })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn messages_are_taken_whole_and_an_oversized_one_is_refused_by_its_header() {
        let bytes = [frame(MESSAGE_FLAGS, &json!({"a": 1})), frame(MESSAGE_FLAGS, &json!({}))].concat();
        let mut buffer = bytes[..bytes.len() - 1].to_vec();
        assert_eq!(pop_message(&mut buffer).expect("a message").as_deref(), Some(&br#"{"a":1}"#[..]));
        assert_eq!(pop_message(&mut buffer).expect("a start"), None);
        pop_message(&mut vec![0, 1, 0, 0, 0]).expect_err("16 MiB is let in");
    }
}
