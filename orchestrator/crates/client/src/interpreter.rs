//! Running code in a sandbox's stateful interpreters, as a notebook does.

use reqwest::Method;
use serde::Deserialize;
use serde_json::json;

use crate::error::{ClientError, Result};
use crate::response::{BodyLine, BodyLines, MAX_MESSAGE_BYTES, parse_json};
use crate::sandbox::RemoteSandbox;

/// E2B's code interpreter is addressed by this port.
const INTERPRETER_PORT: u16 = 49999;

/// A `CodeOutput` is one thing that running code produced.
#[derive(Debug, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum CodeOutput {
    Stdout {
        text: String,
    },
    Stderr {
        text: String,
    },
    /// A value or a display, in each form that it has. Images are in base64.
    Result {
        text: Option<String>,
        markdown: Option<String>,
        png: Option<String>,
        jpeg: Option<String>,
    },
    /// An exception that the code did not catch.
    Error {
        name: String,
        value: String,
        traceback: String,
    },
    EndOfExecution,
    /// This stands for an output that was too long to hold.
    #[serde(skip)]
    TooLarge,
    /// An output of a type that this client has no use for.
    #[serde(other)]
    Other,
}

/// A `CodeExecution` is code that is running. Dropping it interrupts the code, and keeps the interpreter's state.
#[derive(Debug)]
pub struct CodeExecution(BodyLines);

impl RemoteSandbox {
    /// Starts `code` in the sandbox's interpreter for `language`.
    pub async fn run_code(&self, code: &str, language: &str) -> Result<CodeExecution> {
        let request = self.service_request(Method::POST, INTERPRETER_PORT, "/execute");
        let body = request.json(&json!({"code": code, "language": language})).send().await?;
        Ok(CodeExecution(BodyLines::new(body, MAX_MESSAGE_BYTES)))
    }
}

impl CodeExecution {
    /// Returns the next output. The last is [`CodeOutput::EndOfExecution`].
    pub async fn next(&mut self) -> Result<CodeOutput> {
        match self.0.next().await? {
            Some(BodyLine::Complete(line)) => parse_json(&line),
            Some(BodyLine::TooLong) => Ok(CodeOutput::TooLarge),
            Some(BodyLine::Unterminated(_)) | None => Err(ClientError::CutShort),
        }
    }
}
