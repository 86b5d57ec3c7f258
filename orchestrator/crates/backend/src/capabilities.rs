//! What each backend can do.

use flashpan_host::HostError;
use flashpan_protocol::ShareAccess;
use flashpan_types::policy::Share;

/// `Capabilities` describes a backend to the code above it, which never asks for the backend's tier.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Capabilities {
    /// Programs are isolated at all, and so have no network unless they are given one.
    pub isolates: bool,
    /// Programs run on a guest kernel. That kernel enforces most controls and the memory limit, not the host's.
    pub has_guest_kernel: bool,
    /// Sandboxes start from an image.
    pub uses_images: bool,
    /// Programs see the host's own file system, in which nothing can be mounted or hidden.
    pub uses_host_files: bool,
    /// A sandbox's disk is a file in the cache, so starting one needs free space there.
    pub has_disk_in_cache: bool,
    /// One sandbox can run many programs, each in a fresh cell.
    pub has_cells: bool,
    /// A sandbox's user can be allowed to become root in it.
    pub has_root: bool,
    /// A sandbox can be long-lived.
    pub has_long_lived: bool,
    /// The changes that a build step made can be exported as a layer.
    pub exports_layers: bool,
    /// The agent can read from the host's scheduler how long a program has waited for a CPU.
    pub sees_cpu_waits: bool,
    /// What a checkpoint can keep.
    pub checkpoints: CheckpointSupport,
}

/// `CheckpointSupport` says how much of a sandbox a backend can write to a checkpoint.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CheckpointSupport {
    Unsupported,
    /// Only the files can be written. Processes survive a pause only while the sandbox stays frozen in memory.
    Files,
    FilesAndMemory,
}

impl Capabilities {
    /// The capabilities of tier `none`, which each other backend adds to.
    pub(crate) const NO_ISOLATION: Capabilities = Capabilities {
        isolates: false,
        has_guest_kernel: false,
        uses_images: false,
        uses_host_files: true,
        has_disk_in_cache: false,
        has_cells: false,
        has_root: false,
        has_long_lived: false,
        exports_layers: false,
        sees_cpu_waits: true,
        checkpoints: CheckpointSupport::Unsupported,
    };

    /// The capabilities of tier `process`.
    pub(crate) const PROCESS: Capabilities = Capabilities { isolates: true, ..Capabilities::NO_ISOLATION };

    /// The capabilities of tier `container` under an OCI runtime, which keeps a sandbox's changes out of the agent's
    /// reach.
    pub(crate) const OCI: Capabilities = Capabilities {
        uses_images: true,
        uses_host_files: false,
        has_long_lived: true,
        sees_cpu_waits: false,
        ..Capabilities::PROCESS
    };

    /// The capabilities of tier `container`, on a host that has subordinate uids.
    pub(crate) const CONTAINER: Capabilities = Capabilities {
        has_cells: true,
        has_root: true,
        exports_layers: true,
        sees_cpu_waits: true,
        checkpoints: CheckpointSupport::Files,
        ..Capabilities::OCI
    };

    /// The capabilities of tier `vm`.
    pub(crate) const MICROVM: Capabilities = Capabilities {
        has_guest_kernel: true,
        has_disk_in_cache: true,
        sees_cpu_waits: false,
        checkpoints: CheckpointSupport::FilesAndMemory,
        ..Capabilities::CONTAINER
    };

    /// Returns whether a program uses `share` where it lies on the host, rather than a copy. A writable share in the
    /// workspace is copied on every backend.
    pub fn uses_in_place(self, share: &Share) -> bool {
        self.uses_host_files && (share.access == ShareAccess::ReadOnly || !share.is_in_workspace())
    }
}

/// Returns the error for a request whose `field` the named `isolation` cannot enforce, but `alternative` can.
pub(crate) fn cannot_enforce(isolation: &str, field: &str, alternative: &str) -> HostError {
    HostError::new(
        format!("{isolation} cannot enforce `{field}`"),
        format!("leave that out, or use {alternative}"),
    )
}
