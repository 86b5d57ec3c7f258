//! What may be asked of a sandbox, as types that hold only valid values.

mod job;
mod limits;
mod tier;

pub use job::{Job, MAX_COLLECTED_BYTES, MAX_COLLECTED_FILES};
pub use limits::{DEFAULT_STACK_MIB, Limits, RequestedLimits};
pub use tier::Tier;

/// A request that can never be served as it stands. The message names the cause and the cure.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Invalid {
    pub code: &'static str,
    pub message: String,
}

impl Invalid {
    pub fn new(code: &'static str, message: impl Into<String>) -> Invalid {
        Invalid { code, message: message.into() }
    }
}

/// A caller's text for use in a message: quoted, escaped and short.
pub fn quote(text: &str) -> String {
    let short: String = text.chars().take(80).collect();
    format!("{short:?}{}", if short.len() < text.len() { "…" } else { "" })
}
