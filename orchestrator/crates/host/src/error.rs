//! Errors that the operator can cure, each shown with its cure.

use crate::shortage::Shortage;

/// A `HostError` says why something cannot work on this host, and what to do about it.
#[derive(Debug, Clone, serde::Serialize, thiserror::Error)]
#[error("{cause}. To fix it, {cure}")]
pub struct HostError {
    pub cause: String,
    pub cure: String,
}

impl HostError {
    /// Creates an error from its cause, and a cure that completes the sentence "To fix it, ...".
    pub fn new(cause: impl Into<String>, cure: impl Into<String>) -> HostError {
        HostError { cause: cause.into(), cure: cure.into() }
    }

    /// Adds the cure for a shortage, if a shortage is behind `source`, the error that the cause quotes.
    pub fn caused_by(mut self, source: &(dyn std::error::Error + 'static)) -> HostError {
        if let Some(shortage) = Shortage::of(source) {
            self.cure = format!("{}; {}", self.cure, shortage.cure());
        }
        self
    }
}

/// Returns the cure for whatever `flashpan setup --host` can change.
pub fn setup_host_cure() -> String {
    let program = std::env::current_exe().map_or("flashpan".into(), |path| path.display().to_string());
    format!("run `sudo {program} setup --host`")
}

/// Returns the error's whole message, followed by a cure if the host has run out of something.
pub fn with_cure(error: &anyhow::Error) -> String {
    match Shortage::of(error.as_ref()) {
        Some(shortage) => format!("{error:#}; {}", shortage.cure()),
        None => format!("{error:#}"),
    }
}
