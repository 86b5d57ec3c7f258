//! Cells for a sandbox's stateful interpreters.

use anyhow::Result;
use axum::body::Bytes;
use hyper::Method;
use serde::Deserialize;
use serde_json::json;

use super::{Answer, MAX_MESSAGE, Sandbox, cut_short, parse};

const PORT: u16 = 49999;

#[derive(Debug, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Output {
    Stdout {
        text: String,
    },
    Stderr {
        text: String,
    },
    Result {
        text: Option<String>,
        markdown: Option<String>,
        png: Option<String>,
        jpeg: Option<String>,
    },
    Error {
        name: String,
        value: String,
        traceback: String,
    },
    EndOfExecution,
    /// In place of a line that was too long to hold.
    #[serde(skip)]
    TooLarge,
    #[serde(other)]
    Other,
}

/// Dropping it interrupts the cell, and leaves the interpreter's state.
pub struct Cell {
    answer: Answer,
    unread: Bytes,
}

impl Sandbox {
    pub async fn run_code(&self, code: &str, language: &str) -> Result<Cell> {
        let request = self.request(Method::POST, PORT, "/execute");
        let answer = self.client.send_json(request, &json!({"code": code, "language": language})).await?;
        Ok(Cell { answer, unread: Bytes::new() })
    }
}

impl Cell {
    pub async fn next(&mut self) -> Result<Output> {
        let mut line = Some(Vec::new());
        loop {
            let end = memchr::memchr(b'\n', &self.unread);
            let piece = self.unread.split_to(end.map_or(self.unread.len(), |end| end + 1));
            line = line.filter(|line| line.len() + piece.len() <= MAX_MESSAGE);
            line.iter_mut().for_each(|line| line.extend_from_slice(&piece));
            if end.is_some() {
                return line.map_or(Ok(Output::TooLarge), |line| parse(&line));
            }
            self.unread = self.answer.chunk().await?.ok_or_else(cut_short)?;
        }
    }
}
