//! One build's log, within bounds.

use std::collections::VecDeque;
use std::time::SystemTime;

use serde::Serialize;

use super::timestamp;

const MAX_LINE: usize = 2048;
/// Counting each entry's own fields too. Flashpan's own lines have as much again.
const MAX_BYTES: usize = 1 << 20;
const TAIL: usize = 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Info,
    Warn,
    Error,
}

#[derive(Debug, Clone, Serialize)]
pub struct Entry {
    pub timestamp: String,
    pub level: Level,
    pub message: String,
}

#[derive(Debug, Default)]
pub struct Journal {
    pub entries: Vec<Entry>,
    bytes: usize,
    is_cut: bool,
    /// What standard output and standard error have of a line.
    partial: [Vec<u8>; 2],
    /// The step's last lines, which a full log would lose.
    tail: VecDeque<String>,
}

/// Clients print it on a terminal.
fn printable(text: &str) -> String {
    let mut text: String =
        text.chars().take(MAX_LINE).map(|c| if c.is_control() && c != '\t' { ' ' } else { c }).collect();
    text.truncate(text.trim_end().len());
    text
}

impl Journal {
    fn push(&mut self, level: Level, message: String) {
        if self.bytes < 2 * MAX_BYTES || level == Level::Error {
            self.bytes += message.len() + 100;
            self.entries.push(Entry { timestamp: timestamp(SystemTime::now()), level, message });
        }
    }

    /// A line of Flashpan's own.
    pub fn say(&mut self, level: Level, text: &str) {
        (0..2).for_each(|stream| self.end_line(stream));
        self.push(level, printable(text));
    }

    pub fn begin_step(&mut self, text: &str) {
        self.say(Level::Info, text);
        self.tail.clear();
    }

    pub fn print(&mut self, stream: usize, bytes: &[u8]) {
        for &byte in bytes {
            // A progress bar redraws itself after a carriage return.
            let is_end = byte == b'\n' || byte == b'\r';
            self.partial[stream].extend((!is_end).then_some(byte));
            if is_end || self.partial[stream].len() >= MAX_LINE {
                self.end_line(stream);
            }
        }
    }

    fn end_line(&mut self, stream: usize) {
        let line = printable(&String::from_utf8_lossy(&self.partial[stream]));
        self.partial[stream].clear();
        if line.is_empty() {
            return;
        }
        self.tail.truncate(TAIL - 1);
        self.tail.push_front(line.clone());
        if self.bytes < MAX_BYTES {
            self.push(Level::Info, format!("  {line}"));
        } else if !std::mem::replace(&mut self.is_cut, true) {
            self.push(Level::Warn, "the log is full, so the steps' output is left out from here on".into());
        }
    }

    /// Oldest first.
    pub fn last_lines(&mut self) -> Vec<String> {
        (0..2).for_each(|stream| self.end_line(stream));
        self.tail.iter().rev().cloned().collect()
    }
}
