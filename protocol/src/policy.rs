//! These types hold the limits and the part of a policy that the agent enforces, and what it reports about them.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::path::GuestPath;

/// The agent sends at most this many observations for one program.
pub const MAX_OBSERVATIONS: usize = 10_000;

/// An observation holds at most this many bytes of text.
pub const MAX_OBSERVATION_BYTES: usize = 1024;

/// A share holds at most this many files, directories and links.
pub const MAX_SHARED_ENTRIES: usize = 100_000;

/// Returns how many files a scratch file system of this size may hold.
pub fn inode_limit(disk_bytes: u64) -> u64 {
    (disk_bytes / (16 << 10)).max(131_072)
}

/// `GuestLimits` are a program's resource limits. The agent enforces those that the host has not set on a cgroup of
/// its own.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct GuestLimits {
    pub cpus: f64,
    /// With `None`, the program may use all the memory that the guest can spare.
    pub memory_bytes: Option<u64>,
    pub disk_bytes: u64,
    pub processes: u32,
    pub stack_bytes: u64,
}

/// `Restrictions` are the part of a policy that the agent enforces inside the sandbox.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Restrictions {
    /// These shares have been copied into the sandbox. The host can ask for a writable share's changes afterwards.
    #[serde(rename = "copied")]
    pub copied_shares: Vec<(GuestPath, ShareAccess)>,
    /// The program uses these shares in place, on tiers where it has the host's file system. Each has its path on
    /// the host, then its path in the sandbox.
    #[serde(rename = "lent")]
    pub in_place_shares: Vec<(PathBuf, GuestPath, ShareAccess)>,
    /// The program can neither read nor write these paths.
    pub blocked: Vec<GuestPath>,
    pub read_only_root: bool,
    /// Only these commands may run, and `None` allows every command. The run's own command is always allowed.
    pub commands: Option<Vec<String>>,
    /// The program may not start processes.
    pub no_spawn: bool,
    /// The program gets the strict seccomp filter.
    pub strict_filter: bool,
    /// The agent reports what the program does as [`Observation`]s.
    pub trace: bool,
    /// For a compiler, which runs without the restrictions that will bind the program, these are the caller's files
    /// and shares. None of them may replace a part of the compiler.
    #[serde(rename = "suspects")]
    pub untrusted_paths: Vec<GuestPath>,
}

/// A `ShareAccess` says whether a program may write to a share.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ShareAccess {
    ReadOnly,
    ReadWrite,
}

/// A `ShareEntry` describes one directory, file or symbolic link in a share. A file's content follows as data.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ShareEntry {
    Dir { mode: u32 },
    File { mode: u32, modified: Duration },
    Link { target: String },
}

/// An `Observation` records one system call that the program tried to make.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Observation {
    /// The call came this long after the program's start.
    pub at: Duration,
    #[serde(rename = "act")]
    pub kind: ObservationKind,
    /// This is the name of the system call.
    pub call: String,
    /// This is the command line, path or address that the call was for.
    pub target: String,
    pub refused: bool,
}

/// An `ObservationKind` says what an observed system call was meant to do.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ObservationKind {
    /// The call runs another program.
    Exec,
    /// The call creates a process.
    Spawn,
    /// The call changes the file system.
    Write,
    /// The call opens a connection.
    Connect,
    /// The call is of any other kind.
    Syscall,
}
