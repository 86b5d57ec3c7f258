//! A tool's result, of bounded size whatever the guest prints.

use std::collections::VecDeque;
use std::sync::LazyLock;

use base64::prelude::*;
use flashpan_server::text::complete_utf8_len;
use regex::Regex;
use rmcp::model::{CallToolResult, ContentBlock};

const MAX_IMAGES: usize = 8;

/// An image may have this many bytes. That is 5 MB in base64, above which models' APIs refuse an image.
pub const MAX_IMAGE_BYTES: usize = 3_750_000;

/// A `ToolOutput` collects a tool's result. Of text that is too long it keeps the start and the end, since an
/// error usually comes last.
#[derive(Debug, Default)]
pub struct ToolOutput {
    max_text: usize,
    head: Vec<u8>,
    tail: VecDeque<u8>,
    /// This many bytes were dropped between `head` and `tail`.
    omitted_bytes: u64,
    images: Vec<ContentBlock>,
    omitted_images: u64,
    /// Flashpan's own words, which are never cut.
    notes: Vec<String>,
    pub is_error: bool,
}

impl ToolOutput {
    /// Starts an empty result that keeps up to `max_text` bytes of a guest's text.
    pub fn new(max_text: usize) -> ToolOutput {
        ToolOutput { max_text, ..ToolOutput::default() }
    }

    /// Appends a guest's output.
    pub fn write(&mut self, bytes: &[u8]) {
        let (first, rest) = bytes.split_at(bytes.len().min(self.max_text / 2 - self.head.len()));
        self.head.extend(first);
        self.tail.extend(rest);
        let excess = (self.head.len() + self.tail.len()).saturating_sub(self.max_text);
        self.tail.drain(..excess);
        self.omitted_bytes += excess as u64;
    }

    /// Appends a guest's text on a line of its own, without the colours that interpreters give tracebacks.
    pub fn write_line(&mut self, text: &str) {
        static COLOUR: LazyLock<Regex> =
            LazyLock::new(|| Regex::new("\x1b\\[[0-9;]*m").expect("the pattern is valid"));
        if self.tail.back().or(self.head.last()).is_some_and(|&last| last != b'\n') {
            self.write(b"\n");
        }
        self.write(COLOUR.replace_all(text.trim_end(), "").as_bytes());
        self.write(b"\n");
    }

    /// Adds an image, or counts it as left out. Its type is read from its bytes, because a model's API refuses the
    /// whole conversation for a wrong type.
    pub fn add_image(&mut self, bytes: &[u8]) {
        match image_type(bytes) {
            Some(media_type) if bytes.len() <= MAX_IMAGE_BYTES && self.images.len() < MAX_IMAGES => {
                self.images.push(ContentBlock::image(BASE64_STANDARD.encode(bytes), media_type));
            }
            _ => self.omitted_images += 1,
        }
    }

    /// Adds a remark of Flashpan's own, which comes after the guest's output.
    pub fn add_note(&mut self, text: impl Into<String>) {
        self.notes.push(text.into());
    }

    /// Marks the result as an error, with `text` as the reason.
    pub fn fail(&mut self, text: impl Into<String>) {
        self.add_note(text);
        self.is_error = true;
    }

    /// Returns the text, the images and the notes, in that order.
    pub fn into_result(mut self) -> CallToolResult {
        if self.omitted_bytes > 0 {
            self.mark_omitted_text();
        }
        if self.omitted_images > 0 {
            self.add_note(format!(
                "Images left out: {}. A result holds {MAX_IMAGES} valid ones of up to {MAX_IMAGE_BYTES} bytes each.",
                self.omitted_images
            ));
        }
        let mut text = self.head;
        text.extend(self.tail);
        let mut content = Vec::new();
        if !text.is_empty() {
            content.push(ContentBlock::text(String::from_utf8_lossy(&text)));
        }
        content.extend(self.images);
        content.extend(self.notes.into_iter().map(ContentBlock::text));
        if content.is_empty() {
            content.push(ContentBlock::text("No output."));
        }
        if self.is_error { CallToolResult::error(content) } else { CallToolResult::success(content) }
    }

    /// Widens the gap in the text so that it splits no character, and says in it how much is missing.
    fn mark_omitted_text(&mut self) {
        let is_continuation = |byte: &&u8| **byte & 0xc0 == 0x80;
        let cut_from_head = self.head.len() - complete_utf8_len(&self.head);
        let cut_from_tail = self.tail.iter().take(3).take_while(is_continuation).count();
        self.head.truncate(self.head.len() - cut_from_head);
        self.tail.drain(..cut_from_tail);
        let count = self.omitted_bytes + (cut_from_head + cut_from_tail) as u64;
        self.head.extend(format!("\n[{count} bytes left out]\n").bytes());
    }
}

/// Returns the media type of the image that `bytes` starts, if it is one that models accept.
pub fn image_type(bytes: &[u8]) -> Option<&'static str> {
    match bytes {
        [0x89, b'P', b'N', b'G', b'\r', b'\n', 0x1a, b'\n', ..] => Some("image/png"),
        [0xff, 0xd8, 0xff, ..] => Some("image/jpeg"),
        [b'G', b'I', b'F', b'8', b'7' | b'9', b'a', ..] => Some("image/gif"),
        [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => Some("image/webp"),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn text_of(text: &str, max_text: usize, step: usize) -> Value {
        let mut output = ToolOutput::new(max_text);
        for piece in text.as_bytes().chunks(step) {
            output.write(piece);
        }
        json!(output.into_result())["content"][0]["text"].take()
    }

    #[test]
    fn only_the_middle_is_lost_and_no_character_is_split() {
        for step in 1..=15 {
            assert_eq!(text_of("あいうえお", 15, step), "あいうえお");
            assert_eq!(text_of("あいうえお", 8, step), "あ\n[9 bytes left out]\nお");
        }
    }
}
