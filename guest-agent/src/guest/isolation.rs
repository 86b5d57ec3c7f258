//! These types hold what the agent knows, and controls, on each tier.

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use flashpan_confine::cgroup::{CgroupCounters, ControlGroup};
use flashpan_confine::entropy;
use flashpan_protocol::GuestLimits;

use crate::python::zygote::PythonZygote;
use crate::sys::clock;
use crate::sys::steal::StealCounters;

/// A `GuestIsolation` says what separates the sandbox from the host.
#[derive(Debug)]
pub enum GuestIsolation {
    /// The sandbox is a container that Flashpan's launcher forked.
    Container {
        /// The agent has the program's uid, and so counts towards the program's `RLIMIT_NPROC`.
        shares_uid: bool,
        /// The agent runs under the default seccomp filter, which programs inherit.
        has_default_filter: bool,
    },
    /// The sandbox is a container that an OCI runtime built.
    Oci { is_gvisor: bool },
    /// The sandbox is a microVM.
    Vm(VmGuest),
    /// The program runs on the host, on the `process` or the `none` tier.
    Host(HostGuest),
}

/// A `VmGuest` holds what the agent controls in a microVM. For a container, the host controls these things.
#[derive(Debug)]
pub struct VmGuest {
    /// The cgroup that programs run in.
    pub cgroup: ControlGroup,
    pub zygote: Option<PythonZygote>,
    /// How much of the VM's memory programs can have.
    pub spare_memory_bytes: u64,
    pub steal: StealCounters,
}

impl VmGuest {
    /// Sets the clock and reseeds the kernel, which must both differ between the clones of one snapshot.
    pub fn refresh_after_restore(&self, entropy: &[u8; 32], since_epoch: Duration) -> Result<()> {
        clock::catch_up_with(since_epoch)?;
        entropy::reseed(entropy).context("reseeding the kernel")
    }

    /// Sets the memory, process and CPU limits on the programs' cgroup.
    pub fn apply_limits(&self, limits: &GuestLimits) -> Result<()> {
        let spare = self.spare_memory_bytes;
        let memory = limits.memory_bytes.unwrap_or(spare);
        ensure!(memory <= spare, "this kernel leaves a program only {} MiB of the VM's memory", spare >> 20);
        self.cgroup.set_memory(memory)?;
        self.cgroup.set_processes(limits.processes)?;
        self.cgroup.set_cpus(limits.cpus)
    }
}

/// A `HostGuest` describes a sandbox whose program shares the host's namespaces.
#[derive(Debug)]
pub struct HostGuest {
    /// The directory that stands for `/` in the paths that requests name.
    pub dir: PathBuf,
    /// This is false on the `none` tier, where neither Landlock nor seccomp applies.
    pub is_confined: bool,
    /// The uid and gid that the program runs as. With `None` it keeps the agent's.
    pub uid: Option<u32>,
    /// The program may not reach these paths, even if they lie among the system's files.
    pub hidden_paths: Vec<PathBuf>,
}

impl HostGuest {
    /// These are the program's own directories besides the workspace, each after the variable that names it.
    pub const PRIVATE_DIRS: [(&str, &str); 2] = [("HOME", "home"), ("TMPDIR", "tmp")];

    /// Returns the directory that stands in for a private `/dev/shm`.
    pub fn shared_memory_dir(&self) -> PathBuf {
        self.dir.join("shm")
    }
}

/// A `ProgramCgroup` holds open files of the cgroup that programs run in.
#[derive(Debug)]
pub struct ProgramCgroup {
    /// The files that report usage.
    pub gauges: CgroupCounters,
    /// A process joins the cgroup by writing `0` to each of these.
    pub procs_files: Vec<OwnedFd>,
}
