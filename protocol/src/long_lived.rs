//! These are the requests that only a long-lived sandbox takes, and its replies to them.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::exit::ExitReason;
use crate::policy::{GuestLimits, Restrictions};

/// A sandbox runs at most this many commands at once.
pub const MAX_COMMANDS: usize = 256;

/// A sandbox has at most this many files, watches and connections open for the host.
pub const MAX_OPEN_STREAMS: usize = 512;

/// A directory listing has at most this many entries.
pub const MAX_LISTED_ENTRIES: usize = 100_000;

/// A command's label, and one file's metadata, each take at most this many bytes.
pub const MAX_LABEL_BYTES: usize = 8 << 10;

/// A `LongLivedRequest` opens a channel to a long-lived sandbox.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LongLivedRequest {
    /// Restores a checkpoint's files, and must come before `Configure`. The tar that `Save` produced and an end
    /// frame follow. The reply is `Done`.
    Restore { disk_bytes: u64 },
    /// Turns a fresh sandbox into a long-lived one. The reply is `Done`.
    #[serde(rename = "settle")]
    Configure(Box<LongLivedConfig>),
    /// Starts a command. The replies are `Spawned`, then output and `InterpreterMessage`, then `Ended`. Output is
    /// discarded while no channel follows the command.
    Spawn(Box<SpawnRequest>),
    /// Follows the output of a running command. The replies are the same as for `Spawn`.
    Follow { pid: u32 },
    /// Lists the running commands. The replies are `Running` for each command, then `Done`.
    #[serde(rename = "commands")]
    ListCommands,
    /// Writes to a command's standard input. The data and an end frame follow, and the input stays open. The reply
    /// is `Done`.
    #[serde(rename = "feed")]
    WriteInput { pid: u32 },
    /// Closes a command's standard input. The reply is `Done`.
    CloseInput { pid: u32 },
    /// Sends a signal to a command. The reply is `Done`.
    Signal { pid: u32, signal: CommandSignal },
    /// Resizes a command's terminal. The reply is `Done`.
    Resize { pid: u32, size: TerminalSize },
    /// Carries out an operation on `path`, as `user`. [`FileOperation`] lists the replies.
    File {
        user: Option<String>,
        path: String,
        #[serde(rename = "task")]
        operation: FileOperation,
    },
    /// Connects to a TCP port on the sandbox's loopback interface. The replies are `Started` once the port has
    /// accepted, then the connection's data, then `Done`.
    #[serde(rename = "dial")]
    Connect { port: u16 },
    /// Asks what the sandbox is using. The reply is `Usage`.
    Usage,
    /// Asks which names the sandbox looked up in the past `within`, while it had no network to find them on. The
    /// reply is `Lookups`.
    Lookups { within: Duration },
    /// Stops the clocks of the commands' lifetimes. The reply is `Done`.
    Freeze {
        /// The commands' processes are stopped as well.
        stop: bool,
    },
    /// Undoes `Freeze`. The reply is `Done`.
    Thaw,
    /// Fetches every file that differs from the image. The replies are a layer's tar as data, then `Done`.
    Save,
    /// Prepares a microVM for a snapshot. The host sends no frame after this request, and the reply `Done` is the
    /// last frame on this connection. A new connection to [`crate::RECONNECT_PORT`] continues every channel.
    #[serde(rename = "park")]
    PrepareSnapshot,
    /// Sets the clock and reseeds the kernel after a snapshot, then lets the processes continue. The reply is `Done`.
    #[serde(rename = "renew")]
    ResumeAfterSnapshot { entropy: [u8; 32], since_epoch: Duration },
}

/// A `LongLivedConfig` holds what applies to every command in a long-lived sandbox.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LongLivedConfig {
    pub limits: GuestLimits,
    pub restrictions: Restrictions,
    /// Commands may run as any user, and may gain privileges through `sudo`.
    pub root: bool,
    /// The sandbox's files were saved by an earlier instance, under the same limits.
    pub is_restored: bool,
    pub boot_id: String,
    /// The agent installs these executable files of Flashpan's own. Each has its path, then its content.
    #[serde(rename = "support")]
    pub support_files: Vec<(String, String)>,
}

/// A `SpawnRequest` describes a command to start in a long-lived sandbox.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SpawnRequest {
    pub argv: Vec<String>,
    /// These variables are added to the image's environment, and override it.
    pub env: BTreeMap<String, String>,
    pub user: Option<String>,
    pub cwd: Option<String>,
    #[serde(rename = "wiring")]
    pub stdio: StdioMode,
    /// The command is killed after this long.
    pub lifetime: Option<Duration>,
    /// The agent keeps this text for the host, and returns it in `Running`.
    pub label: String,
}

/// A `StdioMode` says what a command's standard streams are connected to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StdioMode {
    /// Output goes to pipes. With `input`, standard input is a pipe too.
    Pipes { input: bool },
    /// All three streams are a pseudo-terminal.
    Terminal(TerminalSize),
    /// Standard input is a socket, and what the process writes to it comes back as `InterpreterMessage`.
    Interpreter,
}

/// A `TerminalSize` is a terminal's width and height in characters.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct TerminalSize {
    pub cols: u16,
    pub rows: u16,
}

/// A `CommandSignal` is a signal that the host can send to a command.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CommandSignal {
    /// Sends `SIGINT` to the command's process group, as Ctrl-C does.
    Interrupt,
    /// Sends `SIGTERM` to every process that the command has started.
    Terminate,
    /// Sends `SIGKILL` to every process that the command has started.
    Kill,
}

/// A `FileOperation` is what a `File` request does to its path. The last reply to every operation is `Done`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FileOperation {
    /// Describes the path. The reply is an `Entry`.
    Stat,
    /// Creates a directory. The reply is an `Entry`.
    MakeDir,
    /// Renames the path. The reply is an `Entry`.
    Move { to: String },
    /// Lists a directory, depth first. The replies are an `Entry` for each file.
    List { depth: u32 },
    /// Removes the path.
    Remove,
    /// Reads a file. The replies are an `Entry`, then the content.
    Read,
    /// Writes a file. The content and an end frame follow. The reply is an `Entry`.
    Write { metadata: BTreeMap<String, String> },
    /// Watches a directory. The replies are `Started`, then a `Change` for each event. A byte that the host sends
    /// comes back in `CaughtUp`.
    Watch {
        recursive: bool,
        /// Each `Change` describes the file that changed.
        entries: bool,
    },
}

/// A `LongLivedReply` is a message that only a long-lived sandbox sends.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LongLivedReply {
    /// The command has started.
    Spawned { pid: u32, is_terminal: bool },
    /// An interpreter wrote this to its socket. The message follows all output that was written before it.
    #[serde(rename = "said")]
    InterpreterMessage(String),
    /// The command has ended.
    Ended {
        #[serde(rename = "ending")]
        reason: ExitReason,
        timed_out: bool,
    },
    /// Describes one running command.
    Running { pid: u32, label: String },
    /// Describes one file.
    Entry(Box<FileInfo>),
    /// Reports an event in a watched directory.
    Change { name: String, kind: FileChangeKind, entry: Option<Box<FileInfo>> },
    /// Returns a byte that the host sent on a watch, after the events that came before it.
    CaughtUp(u8),
    /// Reports what the sandbox is using.
    Usage(GuestUsage),
    /// Lists the names that the sandbox looked up.
    Lookups(Vec<String>),
}

/// A `FileInfo` describes a file, directory or symbolic link in the sandbox.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FileInfo {
    pub path: String,
    /// For a link, this describes its target, and is `None` if the target does not exist.
    pub is_dir: Option<bool>,
    pub size: u64,
    /// The mode includes the bits for the file's type.
    pub mode: u32,
    pub owner: String,
    pub group: String,
    /// The file was last modified this long after the Unix epoch.
    pub modified: Duration,
    /// A link points to this path.
    pub target: Option<String>,
    pub metadata: BTreeMap<String, String>,
}

/// A `FileChangeKind` says what happened to a file in a watched directory.
///
/// The server derives the event types of its API from the names of these variants.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FileChangeKind {
    Create,
    Write,
    Remove,
    Rename,
    Chmod,
}

/// A `GuestUsage` is the agent's own measurement of what the sandbox is using.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct GuestUsage {
    /// The sandbox has used this much CPU time in all.
    pub cpu: Duration,
    pub memory_bytes: u64,
    /// The page cache takes this many bytes.
    pub cache_bytes: u64,
    pub disk_bytes: u64,
}
