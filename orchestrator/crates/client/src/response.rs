//! Reading the body of a response, whole or in pieces, within a bound.

use hyper::body::Bytes;
use serde::de::DeserializeOwned;

use crate::error::{ClientError, Result};

/// One JSON response, frame or line about a sandbox may have this many bytes.
pub(crate) const MAX_MESSAGE_BYTES: usize = 32 << 20;

/// One line about a run or a job may have this many bytes, and so may all the lines of a run together. The
/// largest output, escaped as JSON in both the stream and the result, is smaller.
pub(crate) const MAX_RESULT_BYTES: usize = 2 << 30;

/// A `ResponseBody` is a response that is still arriving. Dropping it hangs up.
#[derive(Debug)]
pub struct ResponseBody(pub(crate) reqwest::Response);

impl ResponseBody {
    /// Returns a header's value, if it is there and is text.
    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        self.0.headers().get(name)?.to_str().ok()
    }

    /// Returns the next piece of the body, or `None` at its end.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>> {
        self.0.chunk().await.map_err(|_| ClientError::CutShort)
    }

    /// Reads the whole body, and fails if it has more than `max_bytes`.
    pub(crate) async fn read_to_end(mut self, max_bytes: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        while let Some(chunk) = self.chunk().await? {
            if bytes.len() + chunk.len() > max_bytes {
                return Err(ClientError::ResponseTooLarge);
            }
            bytes.extend_from_slice(&chunk);
        }
        Ok(bytes)
    }

    /// Reads the whole body as JSON.
    pub(crate) async fn json<T: DeserializeOwned>(self) -> Result<T> {
        parse_json(&self.read_to_end(MAX_MESSAGE_BYTES).await?)
    }
}

/// Parses JSON that a guest may have written.
pub(crate) fn parse_json<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes).map_err(|_| ClientError::Malformed)
}

/// A `BodyLine` is one line of a response.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum BodyLine {
    /// A line with its newline.
    Complete(Vec<u8>),
    /// What followed the last newline when the body ended.
    Unterminated(Vec<u8>),
    /// A line that exceeds the limit. The next read skips the rest of it.
    TooLong,
}

/// `BodyLines` splits a response into lines, and holds no more than one of them.
#[derive(Debug)]
pub(crate) struct BodyLines {
    body: ResponseBody,
    unread: Bytes,
    max_line_bytes: usize,
    is_skipping_line: bool,
}

impl BodyLines {
    /// Starts to read `body` in lines of up to `max_line_bytes`.
    pub(crate) fn new(body: ResponseBody, max_line_bytes: usize) -> BodyLines {
        BodyLines { body, unread: Bytes::new(), max_line_bytes, is_skipping_line: false }
    }

    /// Returns the next line, or `None` at the end of the body.
    pub(crate) async fn next(&mut self) -> Result<Option<BodyLine>> {
        let mut line = Vec::new();
        loop {
            if self.unread.is_empty() {
                match self.body.chunk().await? {
                    Some(chunk) => self.unread = chunk,
                    None if line.is_empty() => return Ok(None),
                    None => return Ok(Some(BodyLine::Unterminated(line))),
                }
            }
            let newline = memchr::memchr(b'\n', &self.unread);
            let piece = self.unread.split_to(newline.map_or(self.unread.len(), |index| index + 1));
            if self.is_skipping_line {
                self.is_skipping_line = newline.is_none();
            } else if line.len() + piece.len() > self.max_line_bytes {
                self.is_skipping_line = newline.is_none();
                return Ok(Some(BodyLine::TooLong));
            } else {
                line.extend_from_slice(&piece);
                if newline.is_some() {
                    return Ok(Some(BodyLine::Complete(line)));
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::client::streamed_body;

    fn body_in_pieces(text: &str, piece_bytes: usize) -> ResponseBody {
        let pieces: Vec<_> = text.as_bytes().chunks(piece_bytes).map(|piece| Ok(piece.to_vec())).collect();
        ResponseBody(hyper::Response::new(streamed_body(futures_util::stream::iter(pieces))).into())
    }

    #[tokio::test]
    async fn a_line_over_the_limit_is_skipped_however_the_body_is_cut() {
        let text = "one\nmuch too long\ntwo\nend";
        for piece_bytes in 1..=text.len() {
            let mut lines = BodyLines::new(body_in_pieces(text, piece_bytes), 4);
            assert_eq!(lines.next().await.unwrap(), Some(BodyLine::Complete("one\n".into())));
            assert_eq!(lines.next().await.unwrap(), Some(BodyLine::TooLong));
            assert_eq!(lines.next().await.unwrap(), Some(BodyLine::Complete("two\n".into())));
            assert_eq!(lines.next().await.unwrap(), Some(BodyLine::Unterminated("end".into())));
            assert_eq!(lines.next().await.unwrap(), None);
        }
    }

    #[tokio::test]
    async fn a_body_over_the_limit_is_refused() {
        assert_eq!(body_in_pieces("four", 3).read_to_end(4).await.unwrap(), b"four");
        assert!(matches!(body_in_pieces("four", 3).read_to_end(3).await, Err(ClientError::ResponseTooLarge)));
    }
}
