//! What is asked of a long-lived sandbox, and what it tells.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Ending, GuestLimits, Restrictions};

/// The most commands that run at once, and the most files, watches and connections that are open.
pub const MAX_COMMANDS: usize = 256;
pub const MAX_CONDUITS: usize = 512;
pub const MAX_LISTED: usize = 100_000;
/// The most bytes in a command's label, and in one file's metadata.
pub const MAX_LABEL: usize = 8 << 10;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ask {
    /// Followed by what `Save` gave, and an end frame. It comes before `Settle`. Answered by `Done`.
    Restore {
        disk_bytes: u64,
    },
    /// Makes the sandbox a long-lived one. Answered by `Done`.
    Settle(Box<Settings>),
    /// Answered by `Spawned`, output and `Said`, then `Ended`. Output that no channel follows is discarded.
    Spawn(Box<Spawn>),
    /// Answered as `Spawn` is.
    Follow {
        pid: u32,
    },
    /// Answered by `Running` for each command, then `Done`.
    Commands,
    /// Followed by a command's input, and an end frame that leaves the input open. Answered by `Done`.
    Feed {
        pid: u32,
    },
    /// These three are answered by `Done`.
    CloseInput {
        pid: u32,
    },
    Signal {
        pid: u32,
        signal: Signal,
    },
    Resize {
        pid: u32,
        size: Size,
    },
    File {
        user: Option<String>,
        path: String,
        task: FileTask,
    },
    /// Answered by `Started` once a port on loopback has accepted, then by its data, then `Done`.
    Dial {
        port: u16,
    },
    Usage,
    /// The names that were looked up in that time, with no network to find them on.
    Lookups {
        within: Duration,
    },
    /// Holds the commands' clocks, and with `stop` their processes too. Answered by `Done`, as `Thaw` is.
    Freeze {
        stop: bool,
    },
    Thaw,
    /// Answered by all that differs from the image, as a layer's tar, then `Done`.
    Save,
    /// Readies a microVM for a snapshot. `Done` is the last frame on this connection, and the host sends none after
    /// the request. A connection to [`crate::REJOIN_PORT`] carries on with every channel.
    Park,
    /// Sets the clock and reseeds the kernel after a snapshot, then lets the processes go on. Answered by `Done`.
    Renew {
        entropy: [u8; 32],
        since_epoch: Duration,
    },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub limits: GuestLimits,
    pub restrictions: Restrictions,
    /// Commands may run as any user, and gain privileges through `sudo`.
    pub root: bool,
    /// Its files were saved by an earlier sandbox, under the same limits.
    pub is_restored: bool,
    pub boot_id: String,
    /// Flashpan's own executable files, by path.
    pub support: Vec<(String, String)>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Spawn {
    pub argv: Vec<String>,
    /// Laid over the image's environment.
    pub env: BTreeMap<String, String>,
    pub user: Option<String>,
    pub cwd: Option<String>,
    pub wiring: Wiring,
    pub lifetime: Option<Duration>,
    /// Handed back in `Running`.
    pub label: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Wiring {
    Pipes {
        input: bool,
    },
    Terminal(Size),
    /// Standard input is a socket, and what the process writes to it comes back as `Said`.
    Interpreter,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Size {
    pub cols: u16,
    pub rows: u16,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Signal {
    /// To the process group, as Ctrl-C is. The others go to all that the command has started.
    Interrupt,
    Terminate,
    Kill,
}

/// Each ends with `Done`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FileTask {
    /// These three are answered by an `Entry`.
    Stat,
    MakeDir,
    Move {
        to: String,
    },
    /// Answered by an `Entry` for each, depth first.
    List {
        depth: u32,
    },
    Remove,
    /// Answered by an `Entry`, then the content.
    Read,
    /// Followed by the content and an end frame. Answered by an `Entry`.
    Write {
        metadata: BTreeMap<String, String>,
    },
    /// Answered by `Started`, then by each `Change`. A byte from the host comes back in `CaughtUp`.
    Watch {
        recursive: bool,
        entries: bool,
    },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Tell {
    Spawned {
        pid: u32,
        is_terminal: bool,
    },
    /// It follows all output that was written before it.
    Said(String),
    Ended {
        ending: Ending,
        timed_out: bool,
    },
    Running {
        pid: u32,
        label: String,
    },
    Entry(Box<Entry>),
    Change {
        name: String,
        kind: Change,
        entry: Option<Box<Entry>>,
    },
    CaughtUp(u8),
    Usage(Usage),
    Lookups(Vec<String>),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub path: String,
    /// For a link, its target's. Absent if the link leads nowhere.
    pub is_dir: Option<bool>,
    pub size: u64,
    /// With the bits for its type.
    pub mode: u32,
    pub owner: String,
    pub group: String,
    pub modified: Duration,
    pub target: Option<String>,
    pub metadata: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    Create,
    Write,
    Remove,
    Rename,
    Chmod,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub cpu: Duration,
    pub memory_bytes: u64,
    pub cache_bytes: u64,
    pub disk_bytes: u64,
}
