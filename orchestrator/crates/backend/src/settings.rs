//! The operator's configuration of the backends.

use std::num::NonZeroU32;
use std::path::PathBuf;

use flashpan_protocol::SecurityLabel;

/// `BackendSettings` holds what the operator has configured about isolation.
#[derive(Debug, Clone, Default)]
pub struct BackendSettings {
    /// The OCI runtime that starts containers in place of Flashpan's own launcher.
    pub runtime: Option<OciRuntime>,
    /// The AppArmor or SELinux label, for the tiers that run programs on the host's kernel.
    pub label: Option<SecurityLabel>,
    /// Flashpan's own files, which a program on the host must not read.
    pub private: Vec<PathBuf>,
    /// The disk bandwidth that microVMs divide while those of several keys are at work.
    pub vm_disk_mib_per_second: Option<NonZeroU32>,
}

/// An `OciRuntime` is the command line of a runtime such as runc or gVisor.
#[derive(Debug, Clone)]
pub struct OciRuntime {
    pub program: String,
    pub flags: Vec<String>,
}
