//! What an agent is told before it serves: by a file in a microVM, by the launcher in a container.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// The same for every sandbox of an image. It never holds a caller's data.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct GuestConfig {
    pub env: BTreeMap<String, String>,
    pub python: Option<Interpreter>,
}

/// A Python to keep loaded. A run whose command begins `program script` is served by a fork of it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Interpreter {
    pub program: String,
    pub script: String,
    pub modules: Vec<String>,
    pub stack_bytes: u64,
}

/// The first message to a container launcher.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LauncherConfig {
    pub tree: PathBuf,
    /// The host lends one uid rather than a range, so the agent and the program share it.
    pub single_id: bool,
    pub guest: GuestConfig,
}

/// Asks the launcher for a container. Its descriptors are the socket for the [`LaunchResult`], the
/// agent's socket, then the cgroup's files if it has one.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Launch {
    pub cgroup: bool,
    /// The cgroup's entrances work only once the container has opened them anew.
    pub reopen: bool,
}

/// On success it comes with a pidfd of the agent and a descriptor of the scratch file system.
pub type LaunchResult = Result<(), String>;
