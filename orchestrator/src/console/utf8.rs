//! Decoding UTF-8 that arrives in pieces.

use flashpan_server::text::complete_utf8_len;

/// A `Utf8Decoder` turns pieces of bytes into text, wherever the pieces were cut. Invalid bytes become U+FFFD.
#[derive(Debug, Default)]
pub struct Utf8Decoder {
    /// The start of a character that the next piece may complete.
    incomplete: Vec<u8>,
}

impl Utf8Decoder {
    /// Returns the characters that `bytes` completes.
    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.incomplete.extend_from_slice(bytes);
        let length = complete_utf8_len(&self.incomplete);
        let text = String::from_utf8_lossy(&self.incomplete[..length]).into_owned();
        self.incomplete.drain(..length);
        text
    }

    /// Returns U+FFFD if the input ended within a character, and otherwise nothing.
    pub fn finish(self) -> String {
        String::from_utf8_lossy(&self.incomplete).into_owned()
    }
}
