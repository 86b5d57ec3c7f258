//! One request's access to a running sandbox.

use std::sync::Arc;

use axum::extract::Request;
use flashpan_runtime::long_lived::{LongLivedSandbox, SandboxConnection};
use flashpan_runtime::{Permit, Principal};

use crate::body::{BodyBudget, BufferedBody, StreamPermit};
use crate::error::ApiError;

/// A `SandboxSession` is what an authorized request uses to talk to its sandbox.
#[derive(Debug, Clone)]
pub struct SandboxSession {
    /// The sandbox's owner pays for the request, whoever holds the token.
    pub owner: Arc<Principal>,
    pub sandbox: Arc<LongLivedSandbox>,
    /// This is the connection to the sandbox's agent. It ends when the sandbox is paused or killed.
    pub agent: SandboxConnection,
    pub bodies: BodyBudget,
    /// This counts the request's fixed buffers. Whatever outlasts the response must hold a clone.
    pub stream_permit: StreamPermit,
}

impl SandboxSession {
    /// Opens an empty permit for a buffer that grows, at the owner's expense.
    pub fn open_permit(&self) -> Permit {
        self.bodies.open_permit(&self.owner)
    }

    /// Reads the request's body into memory, at the owner's expense.
    pub async fn read_body(&self, request: Request) -> Result<BufferedBody, ApiError> {
        self.bodies.read_control(&self.owner, request).await
    }
}
