//! The guest agent's executable, which the `flashpan` binary embeds and registers here when it starts.
//!
//! The binary holds the bytes, and not this crate, so that a change to the agent rebuilds no library.

use std::sync::OnceLock;

use anyhow::{Context, Result};

/// An `AgentExecutable` is the statically linked guest agent.
#[derive(Debug, Clone, Copy)]
pub struct AgentExecutable {
    pub bytes: &'static [u8],
    /// This is the SHA-256 of the bytes, in hexadecimal.
    pub digest: &'static str,
}

static REGISTERED: OnceLock<AgentExecutable> = OnceLock::new();

impl AgentExecutable {
    /// Makes this the agent of every sandbox that the process starts. Later calls have no effect.
    pub fn register(self) {
        REGISTERED.get_or_init(|| self);
    }

    /// Returns the agent that was registered.
    pub fn get() -> Result<AgentExecutable> {
        REGISTERED.get().copied().context("this program has registered no guest agent")
    }
}
