//! What a backend records about a checkpoint. A checkpoint itself is a directory of files that never change.

use serde::{Deserialize, Serialize};

use crate::firecracker::MachineConfig;

/// `Keep` says how much of a sandbox is to survive a checkpoint or a restore.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Keep {
    Files,
    FilesAndMemory,
}

impl Keep {
    /// Returns the choice that a request's `memory` flag stands for.
    pub fn with_memory(memory: bool) -> Keep {
        if memory { Keep::FilesAndMemory } else { Keep::Files }
    }

    /// Returns whether memory, and with it the running processes, is kept.
    pub fn has_memory(self) -> bool {
        self == Keep::FilesAndMemory
    }
}

/// `CheckpointInfo` is what a backend needs, besides the directory, to restore a checkpoint. The caller stores it.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct CheckpointInfo {
    /// The virtual hardware, if the sandbox was a microVM.
    #[serde(rename = "shape")]
    pub(crate) machine: Option<MachineConfig>,
    /// If memory was saved, the key of the hosts on which that memory can be loaded.
    #[serde(rename = "lineage")]
    pub(crate) compatibility_key: Option<String>,
}
