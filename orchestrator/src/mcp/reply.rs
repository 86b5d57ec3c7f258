//! A tool's result, of bounded size whatever the guest prints.

use std::collections::VecDeque;
use std::sync::LazyLock;

use base64::prelude::*;
use flashpan_server::text::whole_characters;
use regex::Regex;
use serde_json::{Value, json};

const MAX_IMAGES: usize = 8;

/// 5 MB in base64, above which models' APIs refuse an image.
pub const MAX_IMAGE: usize = 3_750_000;

/// Keeps the start and the end of its text, since an error usually comes last.
#[derive(Debug, Default)]
pub struct Reply {
    max_text: usize,
    head: Vec<u8>,
    tail: VecDeque<u8>,
    left_out: u64,
    images: Vec<Value>,
    images_left_out: u64,
    /// Flashpan's own words, which are never cut.
    notes: Vec<String>,
    pub is_error: bool,
}

impl Reply {
    pub fn new(max_text: usize) -> Reply {
        Reply { max_text, ..Reply::default() }
    }

    pub fn write(&mut self, bytes: &[u8]) {
        let (first, rest) = bytes.split_at(bytes.len().min(self.max_text / 2 - self.head.len()));
        self.head.extend(first);
        self.tail.extend(rest);
        let excess = (self.head.len() + self.tail.len()).saturating_sub(self.max_text);
        self.tail.drain(..excess);
        self.left_out += excess as u64;
    }

    /// On a line of its own, and without the colours that interpreters give tracebacks.
    pub fn write_line(&mut self, text: &str) {
        static COLOUR: LazyLock<Regex> =
            LazyLock::new(|| Regex::new("\x1b\\[[0-9;]*m").expect("it is valid"));
        if self.tail.back().or(self.head.last()).is_some_and(|&last| last != b'\n') {
            self.write(b"\n");
        }
        self.write(COLOUR.replace_all(text.trim_end(), "").as_bytes());
        self.write(b"\n");
    }

    /// Its type is read from its bytes, because a model's API refuses the whole conversation for a wrong one.
    pub fn add_image(&mut self, bytes: &[u8]) {
        match image_type(bytes).filter(|_| bytes.len() <= MAX_IMAGE && self.images.len() < MAX_IMAGES) {
            Some(kind) => {
                self.images
                    .push(json!({"type": "image", "mimeType": kind, "data": BASE64_STANDARD.encode(bytes)}));
            }
            None => self.images_left_out += 1,
        }
    }

    pub fn note(&mut self, text: impl Into<String>) {
        self.notes.push(text.into());
    }

    pub fn fail(&mut self, text: impl Into<String>) {
        self.note(text);
        self.is_error = true;
    }

    pub fn into_result(mut self) -> Value {
        if self.left_out > 0 {
            let (whole, length) = (whole_characters(&self.head), self.head.len());
            let unstarted = self.tail.iter().take(3).take_while(|&&byte| byte & 0xc0 == 0x80).count();
            self.head.truncate(whole);
            self.tail.drain(..unstarted);
            let count = self.left_out + (length - whole + unstarted) as u64;
            self.head.extend(format!("\n[{count} bytes left out]\n").bytes());
        }
        if self.images_left_out > 0 {
            self.note(format!(
                "Images left out: {}. A result holds {MAX_IMAGES} valid ones of up to {MAX_IMAGE} bytes each.",
                self.images_left_out
            ));
        }
        self.head.extend(self.tail);
        let output = (!self.head.is_empty()).then(|| String::from_utf8_lossy(&self.head).into_owned());
        if output.is_none() && self.notes.is_empty() && self.images.is_empty() {
            self.notes.push("No output.".into());
        }
        let text = |text| json!({"type": "text", "text": text});
        let content: Vec<_> =
            output.map(text).into_iter().chain(self.images).chain(self.notes.into_iter().map(text)).collect();
        json!({"content": content, "isError": self.is_error})
    }
}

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
    use super::*;

    fn text_of(text: &str, max_text: usize, step: usize) -> Value {
        let mut reply = Reply::new(max_text);
        text.as_bytes().chunks(step).for_each(|piece| reply.write(piece));
        reply.into_result()["content"][0]["text"].take()
    }

    #[test]
    fn only_the_middle_is_lost_and_no_character_is_split() {
        for step in 1..=15 {
            assert_eq!(text_of("あいうえお", 15, step), "あいうえお");
            assert_eq!(text_of("あいうえお", 8, step), "あ\n[9 bytes left out]\nお");
        }
    }
}
