//! This crate defines the protocol between the orchestrator (the host) and the guest agent.
//!
//! One byte stream carries many channels. The host opens a channel by sending a [`Request`] on a fresh channel
//! number, and the agent answers on that channel with [`Reply`] messages and data. Each direction of each channel
//! has its own flow-control window of [`WINDOW_BYTES`], so a slow reader stalls only its own channel.
//!
//! A paused microVM keeps the agent of the release that started it, so the wire form never changes. That is why
//! some names in Rust differ from their names in JSON. `tests/golden.rs` pins the bytes.

#![forbid(unsafe_code)]

mod cases;
mod constants;
mod exit;
mod frame;
mod launch;
pub mod long_lived;
mod message;
pub mod network;
mod path;
mod policy;

pub use cases::{CasesRequest, LinkedTests};
pub use constants::{
    CHUNK_BYTES, CPU_COUNT_VARIABLES, HOST_SUPPORT_DIR, MAX_REQUEST_BYTES, RECONNECT_PORT, USER_ID, VERSION,
    VSOCK_PORT, WINDOW_BYTES, WORKSPACE,
};
pub use exit::{ExceededLimit, ExitReason, ExitReport};
pub use frame::{Frame, FrameDecoder, FrameError, Stream, window_cost};
pub use launch::{
    GatewayConfig, GuestConfig, LaunchRequest, LaunchResult, LauncherConfig, OCI_AGENT, OciConfig,
    OciGuestConfig, PreloadConfig, ProcessConfig, SecurityLabel, TenantEntry, User, UserNamespaceConfig,
};
pub use message::{CollectRequest, FailureKind, LinkPlacement, Reply, Request, RunRequest, is_executable};
pub use path::{GuestPath, MAX_PATH, PathError, WorkspacePath};
pub use policy::{
    GuestLimits, MAX_OBSERVATION_BYTES, MAX_OBSERVATIONS, MAX_SHARED_ENTRIES, Observation, ObservationKind,
    Restrictions, ShareAccess, ShareEntry, inode_limit,
};
