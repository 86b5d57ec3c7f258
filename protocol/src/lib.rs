//! What the orchestrator and the guest agent say to each other.
//!
//! One byte stream carries many channels. The host opens a channel by sending a [`Request`] on a fresh
//! number, and the agent answers on it with [`Reply`] messages and data. Each direction of each channel
//! has its own [`WINDOW`], so a slow reader stalls only its own channel. A program outlives its channel
//! and its connection: [`Request::Attach`] picks it up again.

#![forbid(unsafe_code)]

mod frame;
mod launch;
mod message;
pub mod network;
mod path;
mod policy;
pub mod resident;

pub use frame::{Decoder, Frame, FrameError, Stream, cost};
pub use launch::{
    GatewayConfig, GuestConfig, Interpreter, Label, Launch, LaunchResult, LauncherConfig, OCI_AGENT,
    OciConfig, OciGuest, ProcessConfig, User,
};
pub use message::{Blame, Collect, Ending, Exit, GuestLimits, Reply, Request, Run, Stop};
pub use path::{GuestPath, MAX_PATH, PathError, WorkspacePath};
pub use policy::{
    Access, Act, MAX_OBSERVATIONS, MAX_OBSERVED, MAX_SHARED_ENTRIES, Node, Observation, Restrictions,
};

/// Raised when an agent of one version could not serve a host of another.
pub const VERSION: u32 = 1;

/// The vsock port that the agent listens on.
pub const VSOCK_PORT: u32 = 52;

/// Where it waits for the connection that a snapshot has cut.
pub const REJOIN_PORT: u32 = 53;

/// Where programs start. In an image with a working directory, it stands for that.
pub const WORKSPACE: &str = "/workspace";

/// The uid that programs run as, unless their image names another.
pub const USER_ID: u32 = 1000;

/// How many files a scratch space of this size holds.
pub fn inodes(disk_bytes: u64) -> u64 {
    (disk_bytes / (16 << 10)).max(131_072)
}

/// The variables that size pools of threads and processes, which would otherwise follow the host's CPUs.
pub const CPU_COUNTS: [&str; 4] =
    ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "PYTHON_CPU_COUNT"];

/// The most data in one frame, and the largest frame that the host accepts.
pub const CHUNK: usize = 64 << 10;

/// The largest frame that the agent accepts: a request's arguments and environment, escaped as JSON.
pub const MAX_REQUEST: usize = 4 << 20;

/// The credit that each direction of a channel starts with. A sender stops once it has none left, so it
/// overshoots by less than one frame.
pub const WINDOW: usize = 256 << 10;
