//! The messages, as JSON. Unknown fields are ignored, so adding an optional one needs no new version.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::resident::{Ask, Tell};
use crate::{GuestPath, Node, Observation, Restrictions, WorkspacePath};

/// Opens a channel. Any request may be answered by [`Reply::Failed`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Answered by [`Reply::Hello`].
    Hello,
    /// Makes a restored microVM unlike its siblings, and mounts its scratch disk if it has not. Answered by `Done`.
    /// With `cells` it serves in a cell from then on, as after `Leave`.
    Wake {
        entropy: [u8; 32],
        since_epoch: Duration,
        cells: bool,
    },
    /// Ends this cell, and a fresh one takes over the connection. Answered by `Done`, and until then the host
    /// must send nothing, since what the old cell has read is lost.
    Leave,
    /// Has a microVM fork a Python worker for the next run, if it has none. Answered by `Done`.
    Preload,
    /// Writes out the scratch disk, so that no clone of a snapshot has to. Answered by `Done`.
    Flush,
    /// Answered by `File` if the workspace has an entry of any kind there, and else by `Done`.
    Find {
        path: WorkspacePath,
    },
    /// Followed by data and an end frame. Answered by `Done`.
    Write {
        path: WorkspacePath,
        executable: bool,
    },
    /// Like `Write`, for an entry of a share.
    Place {
        path: GuestPath,
        node: Node,
    },
    /// Points the resolver at the proxy, and trusts its `authority`, in PEM. Answered by `Done`.
    UseProxy {
        authority: Option<String>,
    },
    /// Answered by `Started`, output and `Observed`, then `Exited`. Data from the host is standard input.
    /// Refused if a `Write` has failed, so the host need not wait for its writes before it asks.
    Run(Box<Run>),
    /// Kills the program and all that it started. Answered by `Done`.
    Kill,
    /// Answered by `File` and its data for each match, then `Collected`.
    Collect(Collect),
    /// Answered by `Changed` for each entry of this writable share that the program changed, then `Collected`.
    /// Removals come first and deepest first; otherwise a directory comes before its content.
    Changes {
        share: GuestPath,
    },
    /// Answered by all that a build step changed, as a layer's tar, then `Collected`.
    Export,
    Resident(Ask),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub argv: Vec<String>,
    /// Takes the place of the first word if the image lacks that.
    #[serde(default)]
    pub fallback: Option<String>,
    /// What a runtime says on standard error, in lower case, as it gives up short of the memory limit.
    #[serde(default)]
    pub memory_error: Option<String>,
    /// Laid over the image's environment.
    pub env: BTreeMap<String, String>,
    pub timeout: Duration,
    pub cpu_time: Duration,
    /// How much of the time that it spends waiting for a CPU is added to `timeout`.
    #[serde(default)]
    pub excused: Duration,
    pub limits: GuestLimits,
    #[serde(default)]
    pub restrictions: Restrictions,
}

/// The agent enforces those of these that the host has not set on a cgroup of its own.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct GuestLimits {
    pub cpus: f64,
    /// `None` is all that the guest can spare.
    pub memory_bytes: Option<u64>,
    pub disk_bytes: u64,
    pub processes: u32,
    pub stack_bytes: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Collect {
    pub patterns: Vec<String>,
    pub max_files: usize,
    pub max_bytes: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Hello {
        version: u32,
    },
    Done,
    Started,
    Observed(Observation),
    Exited(Exit),
    File {
        path: WorkspacePath,
    },
    Collected {
        truncated: bool,
    },
    /// `None` says that it is gone.
    Changed {
        path: GuestPath,
        node: Option<Node>,
    },
    Failed {
        message: String,
        blame: Blame,
    },
    Resident(Tell),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Blame {
    Sandbox,
    DiskFull,
    /// The policy does not fit what is in the sandbox.
    Policy,
    /// The image lacks the program, or it cannot be started.
    Image,
    /// The rest are about the file, command or user that a request names.
    NotFound,
    Exists,
    Denied,
    Invalid,
    NoUser,
    /// Too many are open or running.
    Busy,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Exit {
    pub ending: Ending,
    /// The limit that the program was killed for, or overran before it could be.
    pub stop: Option<Stop>,
    pub met_disk_limit: bool,
    pub met_process_limit: bool,
    pub wall: Duration,
    pub cpu: Duration,
    pub peak_memory_bytes: u64,
    /// Observations beyond the limit.
    #[serde(default)]
    pub unreported: u64,
}

impl Exit {
    /// For a program that was killed along with its agent, so that nothing was measured.
    pub fn killed(wall: Duration) -> Exit {
        let (cpu, peak_memory_bytes, unreported) = Default::default();
        Exit {
            ending: Ending::Signal(9),
            stop: None,
            met_disk_limit: false,
            met_process_limit: false,
            wall,
            cpu,
            peak_memory_bytes,
            unreported,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    Code(u8),
    Signal(u8),
}

impl Ending {
    /// The exit code and the signal, of which one is present.
    pub fn parts(self) -> (Option<u8>, Option<u8>) {
        match self {
            Ending::Code(code) => (Some(code), None),
            Ending::Signal(signal) => (None, Some(signal)),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stop {
    Time,
    Memory,
    /// These two only where the kernel does not hold the limit.
    Disk,
    Processes,
}
