//! What may be asked of a sandbox, as types that hold only valid values.

pub mod address;
#[cfg(test)]
mod ceiling_tests;
mod compile;
mod constraints;
mod control;
mod denial;
mod expanded;
pub mod flags;
mod hosts;
mod limits;
mod narrow;
mod rate;
mod request;
mod run_spec;
pub mod secret;
mod share;
mod tier;
pub mod validate;

pub use compile::RequestedCompile;
pub use constraints::{Constraints, RunOptions};
pub use control::Control;
pub use denial::Denial;
pub use expanded::{Network, Policy};
pub use flags::Flag;
pub use hosts::{Host, Rule, plain_name};
pub use limits::{DEFAULT_MEMORY_MIB, DEFAULT_STACK_MIB, Limits, MEMORY_RANGE, RequestedLimits, within};
pub use rate::Rate;
pub use request::{
    Level, RequestedCommands, RequestedFilesystem, RequestedNetwork, RequestedPolicy, RequestedSecret,
    Syscalls, null_as_default,
};
pub use run_spec::{Command, MAX_COLLECTED_BYTES, MAX_COLLECTED_FILES, RunSpec, check_command};
pub use secret::Secret;
pub use share::Share;
pub use tier::Tier;

/// A request that can never be served as it stands. The message names the cause and the cure.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct InvalidRequest {
    pub code: &'static str,
    pub message: String,
}

impl InvalidRequest {
    /// The code of a request that is valid, but asks for more than the operator allows.
    pub const CEILING: &str = "ceiling_exceeded";

    pub fn policy(message: impl Into<String>) -> InvalidRequest {
        InvalidRequest::new("invalid_policy", message)
    }

    pub fn new(code: &'static str, message: impl Into<String>) -> InvalidRequest {
        InvalidRequest { code, message: message.into() }
    }
}

impl From<crate::language::Unknown> for InvalidRequest {
    fn from(unknown: crate::language::Unknown) -> InvalidRequest {
        InvalidRequest::new(
            "unknown_language",
            format!("unknown language {}; use one of {}", quote(&unknown.name), unknown.known),
        )
    }
}

/// A caller's text for use in a message: quoted, escaped and short.
pub fn quote(text: &str) -> String {
    let short: String = text.chars().take(80).collect();
    format!("{short:?}{}", if short.len() < text.len() { "…" } else { "" })
}
