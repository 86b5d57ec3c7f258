//! What an agent is told before it serves: by a file in a microVM, by the launcher in a container.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// The same for every sandbox of an image. It never holds a caller's data.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct GuestConfig {
    pub env: BTreeMap<String, String>,
    pub python: Option<Interpreter>,
    #[serde(default)]
    pub label: Option<Label>,
    pub user: User,
    /// What [`crate::WORKSPACE`] stands for, without links.
    pub workspace: PathBuf,
    /// Made the user's, as the workspace is.
    pub home: PathBuf,
    /// It runs a step of an image's build: its user may be root, and its changes can be exported.
    pub is_build: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
}

impl User {
    pub const fn both(id: u32) -> User {
        User { uid: id, gid: id }
    }
}

/// What the host's security module is to confine programs with.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Label {
    AppArmor(String),
    SeLinux(String),
}

/// A Python to keep loaded. A run whose command begins `program script` is served by a fork of it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Interpreter {
    pub program: String,
    pub script: String,
    /// A script of Flashpan's own that is loaded too, and may stand in for `script`.
    pub harness: String,
    pub modules: Vec<String>,
    pub stack_bytes: u64,
}

/// The first message to a container launcher.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LauncherConfig {
    pub tree: PathBuf,
    /// The host lends one uid rather than a range, so the agent and the program share it.
    pub single_id: bool,
    /// Containers inherit the default filter. One that does could not hear of the calls that it refuses.
    pub filtered: bool,
    pub guest: GuestConfig,
}

/// Asks the launcher for a container. Its descriptors are the socket for the [`LaunchResult`], the
/// agent's socket, then the cgroup's files if it has one.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Launch {
    pub cgroup: bool,
    /// The cgroup's entrances work only once the container has opened them anew.
    pub reopen: bool,
    /// Its agent serves in one cell after another.
    pub cells: bool,
}

/// On success it comes with a pidfd of the agent, and descriptors of the scratch file system and of the
/// network namespace.
pub type LaunchResult = Result<(), String>;

/// The first message to an agent that supervises a process on the host. Its descriptors are the agent's
/// socket, then the cgroup's files if it has one.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ProcessConfig {
    /// It stands for `/`, and the agent removes it as it ends.
    pub dir: PathBuf,
    /// False on the `none` tier.
    pub confined: bool,
    /// Out of the program's reach even if they lie among the system's files.
    pub hidden: Vec<PathBuf>,
    /// `None` keeps the agent's own.
    pub user: Option<u32>,
    pub cgroup: bool,
    pub guest: GuestConfig,
}

/// The first message to the helper that runs an OCI runtime. Its descriptor is the agent's socket.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct OciConfig {
    pub tree: PathBuf,
    /// The runtime and its own flags.
    pub command: Vec<String>,
    /// The bundle's `config.json`.
    pub spec: String,
    pub disk_bytes: u64,
}

/// Where an OCI bundle has the agent, whose arguments are `oci` and an [`OciGuest`] as JSON.
pub const OCI_AGENT: &str = "/.flashpan-agent";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct OciGuest {
    /// Its kernel cannot hand a filtered call to the agent, and has a `/sys` of its own.
    pub is_gvisor: bool,
    pub guest: GuestConfig,
}

/// Asks a helper to lead a network namespace's traffic to sockets, which it answers with. Its descriptor
/// is that namespace.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct GatewayConfig {
    /// The sandbox is a microVM, whose Firecracker has this uid there.
    pub tap_owner: Option<u32>,
}
