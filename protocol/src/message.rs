//! These are the messages that open and answer a channel.
//!
//! They are JSON. Unknown fields are ignored, so adding an optional field needs no new version.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::cases::CasesRequest;
use crate::exit::ExitReport;
use crate::long_lived::{LongLivedReply, LongLivedRequest};
use crate::path::{GuestPath, WorkspacePath};
use crate::policy::{GuestLimits, Observation, Restrictions, ShareEntry};

/// A `Request` is the host's first message on a channel. The agent may answer any request with [`Reply::Failed`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Asks for the agent's protocol version. The reply is [`Reply::Hello`].
    Hello,
    /// Reseeds a microVM that was restored from a shared snapshot and sets its clock, so that it differs from the
    /// snapshot's other clones. It also mounts the scratch disk, unless that is mounted. The reply is `Done`.
    #[serde(rename = "wake")]
    InitClone {
        entropy: [u8; 32],
        since_epoch: Duration,
        /// The agent serves from a cell from now on, as it does after `NextCell`.
        cells: bool,
    },
    /// Adds this much to a microVM's clock. Only an agent whose [`Reply::Hello`] has a time knows this request. The
    /// reply is `Done`.
    AdjustClock { micros: i64 },
    /// Ends this cell, and lets a fresh cell take over the connection. The reply is `Done`. Until then the host must
    /// send nothing, because whatever the old cell has read is lost.
    #[serde(rename = "leave")]
    NextCell,
    /// Makes a microVM fork a Python worker for the next run, if it has none. The reply is `Done`.
    Preload,
    /// Writes the scratch disk's dirty pages out, so that no clone of a snapshot has to. The reply is `Done`.
    Flush,
    /// Asks whether the workspace has an entry of any kind at `path`. The reply is `File` if so, and else `Done`.
    Find { path: WorkspacePath },
    /// Writes a file in the workspace. Its content and an end frame follow. The reply is `Done`.
    Write { path: WorkspacePath, executable: bool },
    /// Creates one entry of a share, in the same way as `Write`.
    #[serde(rename = "place")]
    WriteShareEntry {
        path: GuestPath,
        #[serde(rename = "node")]
        entry: ShareEntry,
    },
    /// Points the DNS resolver at the egress proxy. The reply is `Done`.
    UseProxy {
        /// Programs are to trust this CA certificate, which is in PEM.
        authority: Option<String>,
    },
    /// Opens a link for the next program, which joins it to a program in another sandbox. Data from the host is what
    /// the program reads from the link. What it writes there comes back as data, and then `Done`. The time from its
    /// last write until more data comes is added to its timeout, as waiting for a CPU is.
    Link(LinkPlacement),
    /// Runs a program. The replies are `Started`, then output and `Observed`, then `Exited`. Data from the host is
    /// standard input. The agent refuses this if a `Write` has failed, so the host need not wait for its writes
    /// before it sends this.
    Run(Box<RunRequest>),
    /// Runs a program on some of its cases, in a process that is rewound between them. Only a cell in which nothing else
    /// has run takes this, and after it nothing else can run there. The replies for each case are its output and
    /// `Exited`, and then the same for any tests. `NeedsCell` ends them early, and so does the host's next request.
    RunCases(Box<CasesRequest>),
    /// Gives the running program its whole timeout and CPU time again, for another piece of work. There is no reply.
    RenewTimeLimits,
    /// Kills the program and every process that it started. The reply is `Done`.
    Kill,
    /// Fetches files from the workspace. The replies are `File` and its content for each match, then `Collected`.
    Collect(CollectRequest),
    /// Fetches what the program changed in a writable share. The replies are `Changed` for each entry, then
    /// `Collected`. Removals come first, deepest first; after them a directory comes before its content.
    #[serde(rename = "changes")]
    CollectShareChanges {
        share: GuestPath,
        /// Every entry counts as changed, and none as removed. The agent of a restored sandbox cannot know what
        /// changed before it started, so the host compares.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        everything: bool,
    },
    /// Fetches all that a build step changed. The replies are a layer's tar as data, then `Collected`.
    #[serde(rename = "export")]
    ExportLayer,
    /// Carries a request to a long-lived sandbox.
    #[serde(rename = "resident")]
    LongLived(LongLivedRequest),
}

/// Says whether a program's file with this content is to be executable.
pub fn is_executable(content: &[u8]) -> bool {
    content.starts_with(b"#!") || content.starts_with(b"\x7fELF")
}

/// A `RunRequest` tells the agent which program to run, and under which limits and restrictions.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RunRequest {
    pub argv: Vec<String>,
    /// This program replaces `argv[0]` if the image lacks that one.
    #[serde(default)]
    pub fallback: Option<String>,
    /// The language's runtime prints this text on standard error when it runs out of memory before the limit kills
    /// it. The text is in lower case.
    #[serde(default)]
    pub memory_error: Option<String>,
    /// These variables are added to the image's environment, and override it.
    pub env: BTreeMap<String, String>,
    pub timeout: Duration,
    pub cpu_time: Duration,
    /// Time that the program spends waiting for a CPU is added to `timeout`, up to this much.
    #[serde(default, rename = "excused")]
    pub max_cpu_wait: Duration,
    pub limits: GuestLimits,
    #[serde(default)]
    pub restrictions: Restrictions,
}

/// A `LinkPlacement` says where a program finds its link.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LinkPlacement {
    /// The link is the program's standard input and output.
    Stdio,
    /// The program reads the link from descriptor 3, and writes to it on descriptor 4.
    Descriptors,
}

/// A `CollectRequest` selects the workspace's files by glob patterns, and bounds how much is sent back.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CollectRequest {
    pub patterns: Vec<String>,
    pub max_files: usize,
    pub max_bytes: u64,
}

/// A `Reply` is a message from the agent. Each [`Request`] says which replies it gets.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    /// Gives the agent's [`crate::VERSION`] and, in a microVM, its time.
    Hello {
        version: u32,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        since_epoch: Option<Duration>,
    },
    /// The request has succeeded.
    Done,
    /// The program, connection or watch has started.
    Started,
    /// The program tried something that the policy traces or refuses.
    Observed(Observation),
    /// The program has ended.
    Exited(ExitReport),
    /// The next case cannot run in a rewound process as it would in a fresh cell.
    NeedsCell { reason: String },
    /// Names a file that was found. In answer to `Collect`, its content follows.
    File { path: WorkspacePath },
    /// Ends a series of files.
    Collected { truncated: bool },
    /// Describes an entry of a share that the program changed.
    Changed {
        path: GuestPath,
        /// This is `None` if the entry was removed.
        #[serde(rename = "node")]
        entry: Option<ShareEntry>,
    },
    /// The request has failed.
    Failed {
        message: String,
        #[serde(rename = "blame")]
        kind: FailureKind,
    },
    /// Carries a reply from a long-lived sandbox.
    #[serde(rename = "resident")]
    LongLived(LongLivedReply),
}

/// A `FailureKind` says why the agent could not carry out a request.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FailureKind {
    /// The sandbox itself is at fault.
    Sandbox,
    /// The sandbox's disk is full.
    DiskFull,
    /// The policy does not fit what is in the sandbox.
    Policy,
    /// The image lacks the program, or the program cannot be started.
    Image,
    /// The file or command that the request names does not exist.
    NotFound,
    /// The file that the request would create already exists.
    Exists,
    /// The user has no permission for the file or command.
    Denied,
    /// The request makes no sense for the file or command that it names.
    Invalid,
    /// The user that the request names does not exist.
    NoUser,
    /// Too many files are open, or too many commands are running.
    Busy,
}
