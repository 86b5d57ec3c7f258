//! The part of a policy that the agent enforces, and what it reports of it.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::GuestPath;

/// The most observations that the agent sends for one program.
pub const MAX_OBSERVATIONS: usize = 10_000;

/// The most bytes of text in one.
pub const MAX_OBSERVED: usize = 1024;

/// The most files, directories and links in one share.
pub const MAX_SHARED_ENTRIES: usize = 100_000;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Restrictions {
    /// Shares that have been copied in. The changes to a writable one can be asked for afterwards.
    pub copied: Vec<(GuestPath, Access)>,
    /// Shares that the program uses in place, where it has the host's file system.
    pub lent: Vec<(PathBuf, GuestPath, Access)>,
    pub blocked: Vec<GuestPath>,
    pub read_only_root: bool,
    /// `None` allows every command. The one that the run starts is always allowed.
    pub commands: Option<Vec<String>>,
    pub no_spawn: bool,
    pub strict_filter: bool,
    pub trace: bool,
    /// The caller's files and shares, if this is a compiler that is freed of what will bind the program. None may
    /// stand in for part of it.
    pub suspects: Vec<GuestPath>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Access {
    ReadOnly,
    ReadWrite,
}

/// One entry of a share. A file's content follows it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Node {
    Dir { mode: u32 },
    File { mode: u32, modified: Duration },
    Link { target: String },
}

/// Something that the program tried to do.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Observation {
    /// From the program's start.
    pub at: Duration,
    pub act: Act,
    pub call: String,
    /// The command line, path or address.
    pub target: String,
    pub refused: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Act {
    Exec,
    Spawn,
    Write,
    Connect,
    Syscall,
}
