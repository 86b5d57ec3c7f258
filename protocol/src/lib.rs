//! This crate defines the protocol between the orchestrator (the host) and the guest agent.
//!
//! One byte stream carries many channels. The host opens a channel by sending a [`Request`] on a fresh channel
//! number, and the agent answers on that channel with [`Reply`] messages and data. Each direction of each channel
//! has its own flow-control window of [`WINDOW_BYTES`], so a slow reader stalls only its own channel.
//!
//! A paused microVM keeps the agent of the release that started it, so the wire form never changes. That is why
//! some names in Rust differ from their names in JSON. `tests/golden.rs` pins the bytes.

#![forbid(unsafe_code)]

mod constants;
mod exit;
mod frame;
mod launch;
pub mod long_lived;
mod message;
pub mod network;
mod path;
mod policy;

pub use constants::{
    CHUNK, CPU_COUNTS, MAX_REQUEST, REJOIN_PORT, USER_ID, VERSION, VSOCK_PORT, WINDOW, WORKSPACE,
};
pub use exit::{Ending, Exit, Stop};
pub use frame::{Decoder, Frame, FrameError, Stream, cost};
pub use launch::{
    GatewayConfig, GuestConfig, Interpreter, Label, Launch, LaunchResult, LauncherConfig, OCI_AGENT,
    OciConfig, OciGuest, ProcessConfig, User,
};
pub use message::{Blame, Collect, Reply, Request, Run};
pub use path::{GuestPath, MAX_PATH, PathError, WorkspacePath};
pub use policy::{
    Access, Act, GuestLimits, MAX_OBSERVATIONS, MAX_OBSERVED, MAX_SHARED_ENTRIES, Node, Observation,
    Restrictions, inodes,
};
