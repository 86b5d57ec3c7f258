//! Scrubbing all that leaves a sandbox. Secrets are always masked. If the policy has `scrub`, control characters and
//! matches of the operator's patterns are taken out too.

use std::borrow::Cow;
use std::sync::LazyLock;

use flashpan_types::policy::{Policy, secret, validate};
use regex::bytes::{NoExpand, Regex};

const REDACTED: &[u8] = b"[redacted]";

/// It matches whole terminal sequences, so that their parameters are not left behind as text.
static ESCAPES: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(\x07|\x1b\\))").expect("the pattern is fixed")
});

/// A `Scrubber` cleans output, files and messages as one policy says.
#[derive(Debug, Clone, Copy)]
pub struct Scrubber<'a>(pub &'a Policy);

/// A `LineBuffer` passes one stream on a whole line at a time. Holding back only what looks like the start of a secret
/// would let a caller spell the secret out from the delays.
#[derive(Debug, Default)]
pub struct LineBuffer(Vec<u8>);

impl Scrubber<'_> {
    fn is_idle(self) -> bool {
        !self.0.scrub && self.0.network.secrets.is_empty()
    }

    /// Returns `bytes` scrubbed. They must be whole lines, or all of a stream.
    pub fn clean(self, mut bytes: Vec<u8>) -> Vec<u8> {
        if self.0.scrub {
            // Control characters go first, so that none can split what is looked for next.
            let mut text =
                String::from_utf8_lossy(&ESCAPES.replace_all(&bytes, NoExpand(b""))).replace("\r\n", "\n");
            text.retain(|c| c != '\r' && !validate::is_hidden(c));
            bytes = text.into_bytes();
        }
        self.redact(bytes)
    }

    fn redact(self, mut bytes: Vec<u8>) -> Vec<u8> {
        secret::mask(&self.0.network.secrets, &mut bytes);
        for pattern in &self.0.scrub_patterns {
            let mut redacted = Vec::with_capacity(bytes.len() + 1);
            for line in bytes.split(|&byte| byte == b'\n') {
                redacted.extend_from_slice(&pattern.replace_all(line, NoExpand(REDACTED)));
                redacted.push(b'\n');
            }
            redacted.pop();
            bytes = redacted;
        }
        bytes
    }

    /// Returns a file's content scrubbed. A file that is not UTF-8 keeps its control characters, which may be data.
    pub fn clean_file(self, content: Vec<u8>) -> Vec<u8> {
        if self.0.scrub && str::from_utf8(&content).is_ok() {
            self.clean(content)
        } else {
            self.redact(content)
        }
    }

    /// Scrubs `text` in place.
    pub fn clean_text(self, text: &mut String) {
        if !self.is_idle() {
            *text = Cow::into_owned(String::from_utf8_lossy(&self.clean(std::mem::take(text).into_bytes())));
        }
    }
}

impl LineBuffer {
    /// Adds the stream's next bytes, and returns the lines that they complete, scrubbed.
    pub fn push(&mut self, scrubber: Scrubber<'_>, mut bytes: Vec<u8>) -> Vec<u8> {
        if scrubber.is_idle() {
            return bytes;
        }
        let Some(end) = memchr::memrchr(b'\n', &bytes) else {
            self.0.extend(bytes);
            return Vec::new();
        };
        let mut lines = std::mem::replace(&mut self.0, bytes.split_off(end + 1));
        lines.extend(bytes);
        scrubber.clean(lines)
    }

    /// Returns the stream's unfinished last line, scrubbed.
    pub fn finish(self, scrubber: Scrubber<'_>) -> Vec<u8> {
        if self.0.is_empty() { self.0 } else { scrubber.clean(self.0) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_result_is_the_same_wherever_the_stream_is_cut() {
        let mut policy = Policy {
            scrub: true,
            scrub_patterns: vec![Regex::new(r"key-\d+").unwrap()],
            ..Policy::default()
        };
        policy.network.secrets.push(
            flashpan_types::policy::Secret::new(
                &flashpan_types::policy::RequestedSecret {
                    host: "a.test".into(),
                    header: "Authorization".into(),
                    value: "abcdefghij".into(),
                    plain_http: None,
                },
                "",
            )
            .unwrap(),
        );
        let text = "\x1b[31mé key-1\x1b[0m2\r\n\x1b]0;title\x07abcde\x08fghij \u{202e}\u{9b}key-3".as_bytes();
        for step in 1..text.len() {
            let mut lines = LineBuffer::default();
            let mut passed: Vec<u8> =
                text.chunks(step).flat_map(|piece| lines.push(Scrubber(&policy), piece.into())).collect();
            passed.extend(lines.finish(Scrubber(&policy)));
            assert_eq!(String::from_utf8(passed).unwrap(), "é [redacted]\n********** [redacted]");
        }
    }
}
