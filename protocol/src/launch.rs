//! These types configure an agent before it serves. A microVM's agent reads a file, and the others get a message.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// A `GuestConfig` describes an image to the agent. It is the same for every sandbox of the image, and never holds
/// a caller's data.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct GuestConfig {
    pub env: BTreeMap<String, String>,
    pub python: Option<PreloadConfig>,
    #[serde(default)]
    pub label: Option<SecurityLabel>,
    /// Programs run as this user.
    pub user: User,
    /// [`crate::WORKSPACE`] stands for this directory. The path has no symbolic links.
    pub workspace: PathBuf,
    /// The agent makes the user the owner of this directory, as it does for the workspace.
    pub home: PathBuf,
    /// The sandbox runs a step of an image's build: its user may be root, and its changes can be exported.
    pub is_build: bool,
}

/// A `User` is a uid and a gid inside a sandbox.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
}

impl User {
    /// Returns the user whose uid and gid are both `id`.
    pub const fn with_uid_and_gid(id: u32) -> User {
        User { uid: id, gid: id }
    }
}

/// A `SecurityLabel` names the profile or context with which the host's security module confines programs.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum SecurityLabel {
    AppArmor(String),
    SeLinux(String),
}

/// A `PreloadConfig` describes a Python interpreter that the agent keeps loaded. A fork of that interpreter serves
/// any run whose command begins with `program` and `script`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PreloadConfig {
    pub program: String,
    pub script: String,
    /// This script of Flashpan's own is loaded too, and a command may name it in place of `script`.
    pub harness: String,
    /// The interpreter imports these modules ahead of time.
    pub modules: Vec<String>,
    pub stack_bytes: u64,
}

/// A `UserNamespaceConfig` asks a helper process for a user namespace, which the host then maps and keeps open.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct UserNamespaceConfig {
    /// The kernel charges the namespace's use of its per-user quotas to this uid. With `None` it charges the server's
    /// own, and the namespace is held to half of each quota.
    pub owner: Option<u32>,
}

/// A `TenantEntry` has a helper process make its namespaces inside its tenant's user namespace. It comes with these
/// descriptors: that namespace, then an id-mapped mount of the image if the tenant has ids of its own.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TenantEntry {
    /// The helper gets this many of the tenant's ids, from 0 upwards.
    pub id_count: u32,
    /// The tenant draws on the server's own per-user quotas, and is held to half of each.
    pub shares_quotas: bool,
}

/// A `LauncherConfig` follows the [`TenantEntry`] to a launcher, the process that forks an image's containers.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LauncherConfig {
    /// The image is unpacked in this directory.
    pub tree: PathBuf,
    /// The host maps one uid rather than a range, so the agent and the program share that uid.
    pub single_id: bool,
    /// Containers inherit the default seccomp filter from the launcher. An agent under that filter cannot be
    /// notified of the calls that the filter refuses.
    #[serde(rename = "filtered")]
    pub inherits_filter: bool,
    pub guest: GuestConfig,
}

/// A `LaunchRequest` asks the launcher for a container. It comes with these descriptors: the socket for the
/// [`LaunchResult`], the agent's socket, then the cgroup's files if the container has a cgroup.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LaunchRequest {
    /// The container has a cgroup.
    pub cgroup: bool,
    /// The files for joining the cgroup work only once the container has opened them again.
    pub reopen: bool,
    /// The container's agent serves from one cell after another.
    pub cells: bool,
}

/// A `LaunchResult` answers a [`LaunchRequest`]. On success it comes with a pidfd of the agent, and with
/// descriptors of the scratch file system and of the network namespace.
pub type LaunchResult = Result<(), String>;

/// A `ProcessConfig` is the first message to an agent that supervises a process on the host. It comes with these
/// descriptors: the agent's socket, then the cgroup's files if the sandbox has a cgroup.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ProcessConfig {
    /// This directory stands for `/`. The agent removes it when the agent ends.
    pub dir: PathBuf,
    /// This is false on the `none` tier.
    pub confined: bool,
    /// The program cannot reach these paths, even if they lie among the system's files.
    pub hidden: Vec<PathBuf>,
    /// The program runs as this uid. With `None` it keeps the agent's.
    pub user: Option<u32>,
    /// The sandbox has a cgroup.
    pub cgroup: bool,
    pub guest: GuestConfig,
}

/// An `OciConfig` follows the [`TenantEntry`] to the helper process that runs an OCI runtime. It comes with one
/// descriptor, the agent's socket.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct OciConfig {
    /// The image is unpacked in this directory.
    pub tree: PathBuf,
    /// These words are the runtime's program and its own flags.
    pub command: Vec<String>,
    /// This is the text of the bundle's `config.json`.
    pub spec: String,
    pub disk_bytes: u64,
}

/// An OCI bundle has the agent at this path. Its arguments are `oci` and an [`OciGuestConfig`] as JSON.
pub const OCI_AGENT: &str = "/.flashpan-agent";

/// An `OciGuestConfig` configures an agent that an OCI runtime starts.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct OciGuestConfig {
    /// The runtime is gVisor, whose kernel cannot pass a filtered call to the agent, and has a `/sys` of its own.
    pub is_gvisor: bool,
    pub guest: GuestConfig,
}

/// A `GatewayConfig` asks a helper process to redirect a network namespace's traffic to sockets, which the helper
/// sends back. It comes with one descriptor, that namespace.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct GatewayConfig {
    /// If the sandbox is a microVM, its Firecracker has this uid in the namespace, and must own the tap device.
    pub tap_owner: Option<u32>,
}
