//! The ways in which a call to the server can fail.

use std::error::Error;
use std::fmt;
use std::time::Duration;

use flashpan_host::last_lines;
use reqwest::StatusCode;
use serde_json::Value;

/// The result of a call to the server.
pub(crate) type Result<T, E = ClientError> = std::result::Result<T, E>;

/// This many lines of a server's message are shown.
const MESSAGE_LINES: usize = 20;

/// A `ClientError` says why a call failed. Its message is for the user of a command, and names the cure.
#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error("FLASHPAN_URL or --url must start with http:// or https://, as in http://127.0.0.1:8787")]
    UnsupportedScheme,
    #[error("FLASHPAN_URL or --url is no URL")]
    InvalidUrl,
    #[error("there is no key for that server; set FLASHPAN_API_KEY")]
    NoKey,
    /// The local server's key could not be read.
    #[error(transparent)]
    UnreadableKey(anyhow::Error),
    #[error("the HTTP client could not be set up")]
    Setup(#[source] TransportError),
    #[error("the key or the URL has a character that HTTP forbids")]
    ForbiddenCharacter(#[source] TransportError),
    #[error("{0:?} is no sandbox's id; `flashpan sandbox list` shows them")]
    InvalidSandboxId(String),
    #[error("there is no command; give one")]
    EmptyCommand,
    #[error("the command is too long; shorten it")]
    CommandTooLong,

    /// No connection could be made.
    #[error("no server answers at {url}; start `flashpan serve`, or correct --url or FLASHPAN_URL")]
    Unreachable { url: String, source: TransportError },
    /// The connection failed before a response began.
    #[error("the request got no answer")]
    NoResponse(#[source] TransportError),
    /// The request that starts a run or a job failed in either of those ways.
    #[error("no answer from {url}; {cure}")]
    NotSubmitted { url: String, cure: &'static str, source: TransportError },

    /// The server answered with an error.
    #[error(transparent)]
    Refused(#[from] RemoteError),
    /// The server could not make one of a sandbox's forks, for this reason.
    #[error("{0}")]
    ForkFailed(String),

    #[error("the answer was cut short: the sandbox ended or was paused, or the server went away")]
    CutShort,
    #[error("the server hung up before the result")]
    NoResult,
    #[error("the answer exceeds 32 MiB; ask for less")]
    ResponseTooLarge,
    #[error("a frame exceeds 32 MiB; check that the server is Flashpan's")]
    FrameTooLarge,
    #[error("the list has more than {0} pages; narrow it with a filter")]
    TooManyPages(usize),
    /// A sandbox's response could not be parsed. The parser's message is left out: it could quote the guest.
    #[error("the answer makes no sense; check that the server is Flashpan's")]
    Malformed,
    /// The response about a run or a job could not be parsed.
    #[error("{url} is no Flashpan server")]
    NotFlashpan { url: String, source: serde_json::Error },
    #[error("the server named no sandbox; check that it is Flashpan's")]
    NoSandboxId,
    #[error("the server did not start the command")]
    NotStarted,
}

impl ClientError {
    /// Returns whether the server answered with this `error_code`, or this code of the Connect protocol.
    pub(crate) fn has_code(&self, code: &str) -> bool {
        matches!(self, ClientError::Refused(response) if response.code == code)
    }

    /// Turns a failure of the connection into [`ClientError::NotSubmitted`], and leaves any other as it is.
    pub(crate) fn while_submitting(self, url: &str, cure: &'static str) -> ClientError {
        match self {
            ClientError::Unreachable { source, .. } | ClientError::NoResponse(source) => {
                ClientError::NotSubmitted { url: url.into(), cure, source }
            }
            other => other,
        }
    }
}

/// Turns a 404 into `None`.
pub(crate) fn none_if_not_found<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(ClientError::Refused(response)) if response.status == StatusCode::NOT_FOUND => Ok(None),
        Err(error) => Err(error),
    }
}

/// A `TransportError` is a failure below HTTP. It shows only its root cause, such as "Connection refused".
#[derive(Debug)]
pub struct TransportError(pub(crate) reqwest::Error);

impl Error for TransportError {}

impl fmt::Display for TransportError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut cause: &dyn Error = &self.0;
        while let Some(deeper) = cause.source() {
            cause = deeper;
        }
        write!(out, "{cause}")
    }
}

/// An `ApiFamily` is one of the server's two sets of routes, which take the key and word errors differently.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ApiFamily {
    /// Flashpan's own routes, for runs and jobs.
    Native,
    /// E2B's routes, for long-lived sandboxes.
    E2b,
}

/// A `RemoteError` is an error that the server sent, as a response or as the last frame of a stream.
#[derive(Debug)]
pub struct RemoteError {
    family: ApiFamily,
    pub(crate) status: StatusCode,
    /// Flashpan's `error_code`, or the Connect protocol's `code`. It is empty if the body had neither.
    pub(crate) code: String,
    /// The server's message, made safe for a terminal.
    message: String,
    pub(crate) retry_after: Option<Duration>,
}

impl RemoteError {
    /// Reads an error from its JSON body.
    pub(crate) fn new(family: ApiFamily, status: StatusCode, body: &Value) -> RemoteError {
        RemoteError {
            family,
            status,
            code: body["error_code"].as_str().or(body["code"].as_str()).unwrap_or_default().into(),
            message: printable(body["message"].as_str().unwrap_or_default()),
            retry_after: None,
        }
    }

    /// Returns whether the status is 4xx, so that sending the same request again cannot help.
    pub fn is_client_error(&self) -> bool {
        self.status.is_client_error()
    }

    /// Returns the line of a submitted job that the server refused, counting from 1, and what is wrong with it.
    /// The API gives the number only as the start of its message.
    pub fn refused_line(&self) -> Option<(u64, &str)> {
        let (number, fault) = self.message.strip_prefix("line ")?.split_once(": ")?;
        Some((number.parse().ok()?, fault))
    }

    /// E2B's API has no code for a sandbox that has gone: its clients, too, know it by these words.
    fn is_sandbox_gone(&self) -> bool {
        (self.status == StatusCode::BAD_GATEWAY || self.code == "unavailable")
            && self.message.contains("was not found")
    }

    /// E2B's API answers 401 for an unknown user too, and only the message differs.
    fn is_wrong_key(&self) -> bool {
        self.status == StatusCode::UNAUTHORIZED
            && (self.family == ApiFamily::Native || !self.message.contains("user"))
    }
}

impl Error for RemoteError {}

impl fmt::Display for RemoteError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let RemoteError { status, message, .. } = self;
        match self.family {
            ApiFamily::Native if self.is_wrong_key() => {
                write!(out, "the server answered {status}; set FLASHPAN_API_KEY to its key")
            }
            ApiFamily::Native => write!(out, "the server answered {status}: {message}"),
            ApiFamily::E2b if message.is_empty() => {
                write!(out, "the server answered {status}; check that it is Flashpan's")
            }
            ApiFamily::E2b if self.is_sandbox_gone() => out.write_str(
                "the sandbox has ended or is paused; see `flashpan sandbox list`, then `resume` or `create`",
            ),
            ApiFamily::E2b if self.is_wrong_key() => {
                out.write_str("the server refused the key; set FLASHPAN_API_KEY to its key")
            }
            ApiFamily::E2b => out.write_str(message),
        }
    }
}

/// Returns the end of a server's message, without anything that a terminal would obey.
pub(crate) fn printable(message: &str) -> String {
    last_lines(message.as_bytes(), MESSAGE_LINES)
}
