//! A cell is a set of fresh namespaces inside a sandbox, with its own processes, IPC objects and files.
//!
//! Every cell is built here. The cell spawner makes cells for the host's runs, and a long-lived sandbox makes
//! nested cells for its own code. They differ only in their [`CellSpec`].

use std::fs;
use std::os::fd::OwnedFd;

use anyhow::Result;
use flashpan_confine::mount;
use flashpan_confine::namespace::{self, Namespaces};
use flashpan_confine::net::route::Interface;
use flashpan_protocol::{GuestConfig, Restrictions};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};

use crate::guest::Guest;
use crate::restrictions::mounts;
use crate::rootfs::private;
use crate::rootfs::scratch::ScratchSpace;

/// A process with this `oom_score_adj` is the first to be killed when memory runs out. Any process may raise
/// its own score this far, but that only volunteers it.
pub const KILL_FIRST_OOM_SCORE: &str = "1000";

/// A `CellSpec` says how a cell is built.
///
/// The default suits a cell whose PID 1 is an agent. That agent stays out of the cgroup, and applies limits
/// and restrictions when a run brings them.
#[derive(Debug, Default)]
pub struct CellSpec<'a> {
    /// The cell's PID 1 joins a cgroup through these files, and from then on counts towards its limits.
    pub cgroup_procs: &'a [OwnedFd],
    /// The mount namespace to build from, if this process has left the shared root.
    pub shared_root_mounts: Option<&'a OwnedFd>,
    /// The size of the scratch space, if it is known before a run.
    pub disk_bytes: Option<u64>,
    /// Whether the cell's processes are the first to be killed when memory runs out.
    pub is_killed_first: bool,
    /// Whether the cell has a loopback interface of its own, and no other, in place of the sandbox's network.
    pub has_own_network: bool,
    /// The restrictions whose mounts hold for the whole life of the cell.
    pub restrictions: Option<Restrictions>,
}

impl CellSpec<'_> {
    /// Returns the namespaces that the cell's PID 1 must be forked into.
    pub fn namespaces(&self) -> Namespaces {
        if self.has_own_network { namespace::CELL | Namespaces::NEWNET } else { namespace::CELL }
    }

    /// Builds the cell around this process, which must be its PID 1, and returns the cell's scratch space.
    /// The process keeps its privileges.
    ///
    /// `config` names the user who gets the cell's workspace and home directory.
    pub fn build(&self, sandbox: &Guest, config: &GuestConfig) -> Result<ScratchSpace> {
        for procs_file in self.cgroup_procs {
            rustix::io::write(procs_file, b"0")?;
        }
        if let Some(shared_root) = self.shared_root_mounts {
            mount::enter_namespace(shared_root)?;
            namespace::unshare(Namespaces::NEWNS | Namespaces::NEWCGROUP)?;
        }
        let scratch = ScratchSpace::in_memory()?;
        if let Some(bytes) = self.disk_bytes {
            scratch.set_limit(bytes)?;
        }
        private::enter(sandbox.root_kind(), config)?;
        if self.is_killed_first {
            volunteer_for_oom_kill()?;
        }
        if self.has_own_network {
            Interface::LOOPBACK.up()?;
        }
        if let Some(restrictions) = &self.restrictions {
            mounts::apply(sandbox, restrictions, None)?;
        }
        Ok(scratch)
    }
}

fn volunteer_for_oom_kill() -> Result<()> {
    // The file is closed to a process that is not dumpable. While this one is dumpable, its capabilities
    // keep other processes from tracing it.
    set_dumpable_behavior(DumpableBehavior::Dumpable)?;
    fs::write("/proc/self/oom_score_adj", KILL_FIRST_OOM_SCORE)?;
    Ok(set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}
