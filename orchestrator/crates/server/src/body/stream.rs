//! Reading a request body piece by piece, and discarding one that is not wanted.

use std::io;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::Request;
use axum::http::header;
use flashpan_host::scaled_timeout;
use flashpan_types::policy::InvalidRequest;
use http_body_util::BodyExt;

/// The rest of a refused body is read for this long.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);

/// Reads and drops a refused request's body in the background.
///
/// Many clients read no answer until they have sent everything, and would otherwise see a reset in its place.
pub fn discard(request: Request) {
    // A client that waits for `100 Continue` is spared the sending.
    if !request.headers().contains_key(header::EXPECT) {
        drain(request.into_body());
    }
}

/// Reads and drops what is left of `body` in the background.
pub(super) fn drain(mut body: Body) {
    tokio::spawn(tokio::time::timeout(DRAIN_TIMEOUT, async move {
        while let Some(Ok(_)) = body.frame().await {}
    }));
}

/// A `BodyStream` reads a request body of any length. What is left unread when it is dropped is discarded.
#[derive(Debug)]
pub struct BodyStream {
    body: Body,
    runtime: tokio::runtime::Handle,
}

impl BodyStream {
    /// Takes the request's body.
    pub fn new(request: Request) -> BodyStream {
        BodyStream { body: request.into_body(), runtime: tokio::runtime::Handle::current() }
    }

    /// Returns the next piece, which is never empty, or `None` at the end of the body.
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

impl Drop for BodyStream {
    fn drop(&mut self) {
        let _runtime_context = self.runtime.enter();
        drain(std::mem::take(&mut self.body));
    }
}

/// A `BodyReader` is a [`BodyStream`] for a thread that may block.
#[derive(Debug)]
pub struct BodyReader {
    body: BodyStream,
    chunk: Bytes,
}

impl BodyReader {
    /// Takes the request's body.
    pub fn new(request: Request) -> BodyReader {
        BodyReader { body: BodyStream::new(request), chunk: Bytes::new() }
    }
}

impl io::Read for BodyReader {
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
