//! The log of one template build, which is bounded in size.

use std::collections::VecDeque;
use std::time::SystemTime;

use flashpan_protocol::Stream;
use serde::Serialize;

use super::format::timestamp;

const MAX_LINE: usize = 2048;
/// The steps' output is logged up to this size, which counts each entry's own fields too. Flashpan's own messages are
/// logged up to twice this size.
const MAX_BYTES: usize = 1 << 20;
const TAIL_LINES: usize = 10;

/// A `LogLevel` is the severity of a log entry.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum LogLevel {
    Info,
    Warn,
    Error,
}

/// A `LogEntry` is one line of the log, as E2B's clients read it.
#[derive(Debug, Clone, Serialize)]
pub struct LogEntry {
    pub timestamp: String,
    pub level: LogLevel,
    pub message: String,
}

/// A `BuildLog` holds Flashpan's messages about a build, and what the build's steps print.
#[derive(Debug, Default)]
pub struct BuildLog {
    pub entries: Vec<LogEntry>,
    bytes: usize,
    is_truncated: bool,
    /// These are the unfinished lines of standard output and standard error.
    partial_lines: [Vec<u8>; 2],
    /// These are the current step's last lines, newest first. They are kept even when the log is full.
    tail: VecDeque<String>,
}

/// Shortens a line and replaces its control characters, since clients print the log on a terminal.
fn printable(text: &str) -> String {
    let mut text: String =
        text.chars().take(MAX_LINE).map(|c| if c.is_control() && c != '\t' { ' ' } else { c }).collect();
    text.truncate(text.trim_end().len());
    text
}

impl BuildLog {
    fn push(&mut self, level: LogLevel, message: String) {
        if self.bytes < 2 * MAX_BYTES || level == LogLevel::Error {
            self.bytes += message.len() + 100;
            self.entries.push(LogEntry { timestamp: timestamp(SystemTime::now()), level, message });
        }
    }

    /// Logs a message of Flashpan's own.
    pub fn write_message(&mut self, level: LogLevel, text: &str) {
        self.end_partial_lines();
        self.push(level, printable(text));
    }

    /// Logs a step's heading, and forgets the last lines of the step before.
    pub fn begin_step(&mut self, text: &str) {
        self.write_message(LogLevel::Info, text);
        self.tail.clear();
    }

    /// Logs what a step has printed, line by line.
    pub fn write_output(&mut self, stream: Stream, bytes: &[u8]) {
        let stream = usize::from(stream == Stream::Stderr);
        for &byte in bytes {
            // A progress bar redraws itself after a carriage return.
            let is_end = byte == b'\n' || byte == b'\r';
            if !is_end {
                self.partial_lines[stream].push(byte);
            }
            if is_end || self.partial_lines[stream].len() >= MAX_LINE {
                self.end_line(stream);
            }
        }
    }

    fn end_partial_lines(&mut self) {
        for stream in 0..self.partial_lines.len() {
            self.end_line(stream);
        }
    }

    fn end_line(&mut self, stream: usize) {
        let line = printable(&String::from_utf8_lossy(&self.partial_lines[stream]));
        self.partial_lines[stream].clear();
        if line.is_empty() {
            return;
        }
        self.tail.truncate(TAIL_LINES - 1);
        self.tail.push_front(line.clone());
        if self.bytes < MAX_BYTES {
            self.push(LogLevel::Info, format!("  {line}"));
        } else if !self.is_truncated {
            self.is_truncated = true;
            self.push(
                LogLevel::Warn,
                "the log is full, so the steps' output is left out from here on".into(),
            );
        }
    }

    /// Returns the current step's last lines, oldest first.
    pub fn last_lines(&mut self) -> Vec<String> {
        self.end_partial_lines();
        self.tail.iter().rev().cloned().collect()
    }
}
