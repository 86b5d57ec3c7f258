//! The error for a request that fails validation.

use std::fmt::Display;

use crate::language::UnknownLanguage;

/// An `InvalidRequest` says why a request can never be served as it is written.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct InvalidRequest {
    /// This is the error code that the API returns.
    pub code: &'static str,
    /// This names the cause, and says what to do about it.
    pub message: String,
}

impl InvalidRequest {
    /// This is the code of a request that is well formed, but asks for more than the operator allows.
    pub const CEILING_EXCEEDED: &str = "ceiling_exceeded";

    /// Returns an error with the given code and message.
    pub fn new(code: &'static str, message: impl Into<String>) -> InvalidRequest {
        InvalidRequest { code, message: message.into() }
    }

    /// Returns an error with the code `invalid_policy`.
    pub fn policy(message: impl Into<String>) -> InvalidRequest {
        InvalidRequest::new("invalid_policy", message)
    }

    /// Returns the error for `what` being above the ceiling on `field`.
    pub(super) fn above_ceiling(what: impl Display, field: &str, advice: impl Display) -> InvalidRequest {
        let message = format!("{what} exceeds the ceiling `ceilings.{field}`; {advice}");
        InvalidRequest::new(InvalidRequest::CEILING_EXCEEDED, message)
    }

    /// Returns the same error with `location`, such as "line 3", and a colon before its message.
    pub fn prefixed(self, location: impl Display) -> InvalidRequest {
        InvalidRequest::new(self.code, format!("{location}: {}", self.message))
    }
}

impl From<UnknownLanguage> for InvalidRequest {
    fn from(unknown: UnknownLanguage) -> InvalidRequest {
        InvalidRequest::new(
            "unknown_language",
            format!("unknown language {}; use one of {}", quote(&unknown.name), unknown.known),
        )
    }
}

/// Returns a caller's text in a form that is safe in a message: quoted, escaped and cut short.
pub fn quote(text: &str) -> String {
    let short: String = text.chars().take(80).collect();
    format!("{short:?}{}", if short.len() < text.len() { "…" } else { "" })
}
