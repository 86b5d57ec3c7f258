//! Writing a JSON answer whose long strings are encoded only as the caller reads them.
//!
//! As JSON, a program's output can take seven times its size. So the answer is rendered with a placeholder for each
//! long string, and what waits for a slow reader is the bytes themselves.

use std::cell::OnceCell;
use std::collections::VecDeque;
use std::convert::Infallible;

use axum::Extension;
use axum::body::{Body, Bytes};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use flashpan_host::random;
use flashpan_runtime::Permit;
use serde::Serialize;

use super::answers::Counted;
use super::budget::charged_bytes;
use crate::text::{JsonText, complete_utf8_len, escape_line};

/// Strings are rendered at once until they add up to this much, so that a usual answer is one piece of a known length.
const INLINE_BYTES: usize = 64 << 10;
/// This many bytes are encoded at a time. It is a multiple of three, so that no piece of base64 is padded.
const STEP_BYTES: usize = 24 << 10;

/// A `JsonAnswer` collects the long strings of an answer that is being built.
#[derive(Debug, Default)]
pub struct JsonAnswer {
    /// A placeholder is a string's index between two of these. It is random, so no program can write one.
    delimiter: OnceCell<String>,
    strings: Vec<Part>,
    inline_bytes: usize,
    /// Bytes that are shown twice are held only once.
    deferred_bytes: usize,
}

#[derive(Debug, Clone)]
enum Part {
    Json(Bytes),
    Text(Bytes),
    Base64(Bytes),
}

/// `AnswerPieces` yields a rendered answer piece by piece, and counts it against its caller until it is dropped.
#[derive(Debug)]
pub struct AnswerPieces {
    parts: VecDeque<Part>,
    is_line: bool,
    _permit: Permit,
}

impl JsonAnswer {
    /// Returns the string to put into the answer for `bytes` as text, with U+FFFD for whatever is not UTF-8.
    pub fn text(&mut self, bytes: Vec<u8>) -> String {
        if self.fits_inline(&bytes) {
            return String::from_utf8_lossy(&bytes).into_owned();
        }
        self.defer(Part::Text(bytes.into()))
    }

    /// Returns the string to put into the answer for `bytes` in base64.
    pub fn base64(&mut self, bytes: Bytes) -> String {
        if self.fits_inline(&bytes) {
            return STANDARD.encode(bytes);
        }
        self.defer(Part::Base64(bytes))
    }

    /// Returns the strings to put into the answer for `bytes` as text, and also in base64 if they are not UTF-8.
    pub(crate) fn exact_text(&mut self, bytes: Vec<u8>) -> JsonText {
        if self.fits_inline(&bytes) {
            return JsonText::new(bytes);
        }
        let bytes = Bytes::from(bytes);
        let exact_base64 = str::from_utf8(&bytes).is_err().then(|| self.defer(Part::Base64(bytes.clone())));
        JsonText { text: self.defer(Part::Text(bytes)), exact_base64 }
    }

    /// Returns the response that carries `value`, which is all that `permit` counts from now until it has been read.
    pub fn into_response(self, value: &impl Serialize, permit: Permit) -> Response {
        let body = if self.strings.is_empty() {
            Body::from(charged_bytes(to_json(value), permit))
        } else {
            self.into_pieces(&to_json(value), false, permit).into_body()
        };
        ([(header::CONTENT_TYPE, "application/json")], Extension(Counted), body).into_response()
    }

    /// Returns `value` as one line of JSON, escaped as [`escape_line`] does.
    pub fn into_line(self, value: &impl Serialize, permit: Permit) -> AnswerPieces {
        self.into_pieces(&escape_line(&to_json(value)), true, permit)
    }

    fn fits_inline(&mut self, bytes: &[u8]) -> bool {
        let fits = self.inline_bytes + bytes.len() <= INLINE_BYTES;
        let total = if fits { &mut self.inline_bytes } else { &mut self.deferred_bytes };
        *total += bytes.len();
        fits
    }

    fn defer(&mut self, part: Part) -> String {
        let delimiter = self.delimiter.get_or_init(|| hex::encode(random::<16>()));
        self.strings.push(part);
        format!("{delimiter}{}{delimiter}", self.strings.len() - 1)
    }

    fn into_pieces(self, json: &str, is_line: bool, mut permit: Permit) -> AnswerPieces {
        permit.resize(json.len() + self.deferred_bytes);
        let literal = |text: &str| Part::Json(Bytes::copy_from_slice(text.as_bytes()));
        let part = |(position, text): (usize, &str)| match text.parse::<usize>() {
            Ok(index) if position % 2 == 1 => self.strings[index].clone(),
            _ => literal(text),
        };
        let parts = match self.delimiter.get() {
            Some(delimiter) => json.split(delimiter).enumerate().map(part).collect(),
            None => VecDeque::from([literal(json)]),
        };
        AnswerPieces { parts, is_line, _permit: permit }
    }
}

fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("an answer's keys are all strings")
}

impl AnswerPieces {
    /// Returns the body that sends the pieces.
    pub fn into_body(self) -> Body {
        Body::from_stream(futures_util::stream::iter(self.map(Ok::<_, Infallible>)))
    }
}

impl Iterator for AnswerPieces {
    type Item = Bytes;

    fn next(&mut self) -> Option<Bytes> {
        let part = self.parts.front_mut()?;
        let piece = match part {
            Part::Json(bytes) => bytes.split_to(bytes.len().min(STEP_BYTES)),
            Part::Base64(bytes) => STANDARD.encode(bytes.split_to(bytes.len().min(STEP_BYTES))).into(),
            Part::Text(bytes) => {
                let length = if bytes.len() <= STEP_BYTES {
                    bytes.len()
                } else {
                    complete_utf8_len(&bytes[..STEP_BYTES])
                };
                let mut quoted = to_json(&String::from_utf8_lossy(&bytes.split_to(length)));
                if self.is_line {
                    quoted = escape_line(&quoted);
                    quoted.pop();
                }
                let end = quoted.len() - 1;
                Bytes::from(quoted).slice(1..end)
            }
        };
        let (Part::Json(rest) | Part::Text(rest) | Part::Base64(rest)) = part;
        if rest.is_empty() {
            self.parts.pop_front();
        }
        Some(piece)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use flashpan_runtime::{Principal, Quota};

    use super::*;
    use crate::text::json_line;

    #[test]
    fn a_deferred_answer_is_the_same_json_and_holds_only_its_bytes() {
        // The length is odd, so the steps fall at every place in it.
        let output = ["\0\"é\u{2028}😀".as_bytes(), b"\xff\xe2\x82\n77"].concat().repeat(30_000);
        let whole = JsonText::new(output.clone());
        let expected = json_line(&(whole.text, whole.exact_base64, "1", "AQ=="));

        let quota = Quota::new(usize::MAX / 100);
        let permit = quota.open_share(&Principal::operator("a".into(), Arc::default()), 1);
        let mut answer = JsonAnswer::default();
        let JsonText { text, exact_base64 } = answer.exact_text(output.clone());
        let value = (text, exact_base64, answer.text(b"1".into()), answer.base64(vec![1].into()));
        let pieces = answer.into_line(&value, permit);
        assert_eq!(quota.in_use() / 1000, output.len() / 1000);
        assert!(pieces.flatten().eq(expected.bytes()));
        assert_eq!(quota.in_use(), 0);
    }
}
