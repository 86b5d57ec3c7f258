//! A [`Guest`] is the sandbox as the agent sees it. Its methods cover what differs from one tier to another.

mod isolation;

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use flashpan_confine::process::{ReapedChild, Reaper};
use flashpan_protocol::{GuestConfig, GuestLimits, GuestPath, User};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::process::{Pid, Signal};

pub use self::isolation::{GuestIsolation, HostGuest, ProgramCgroup, VmGuest};
use crate::python::worker::PythonWorker;
use crate::python::zygote::{PythonZygote, WorkerPlacement};
use crate::rootfs::private::{self, RootKind};
use crate::rootfs::scratch::ScratchSpace;
use crate::sys::procfs::{self, ProcessStat};
use crate::sys::signal;

/// Signalling this process group is how rustix spells `kill(-1)`, which reaches every other process.
const EVERY_PROCESS: Pid = Pid::INIT;

/// A `Guest` is the sandbox, or the cell, that this agent serves.
#[derive(Debug)]
pub struct Guest {
    pub config: GuestConfig,
    pub isolation: GuestIsolation,
    /// Programs go in this cgroup. The agent stays out, so that it answers whatever they use up.
    pub cgroup: Option<ProgramCgroup>,
    /// This is `None` in a microVM until the host's first wake request.
    pub scratch: Option<ScratchSpace>,
    /// A Python worker that waits for the next run.
    pub idle_worker: Option<PythonWorker>,
    /// This is set if the agent is PID 1 of a cell rather than of a whole sandbox.
    pub cell: Option<CellState>,
    /// A mount namespace that still has the shared root, from which new cells can be built.
    pub shared_root_mounts: Option<OwnedFd>,
    /// The agent's `/proc/self/io`.
    io_counters: Option<File>,
}

/// A `CellState` holds what only the agent of a cell has.
#[derive(Debug)]
pub struct CellState {
    /// The sandbox's zygote, which forks a worker when a run wants one and stays that worker's parent.
    pub zygote: Option<PythonZygote>,
    /// An ordinary program has run in the cell, so nothing in it can be trusted to be fresh.
    pub has_run_program: bool,
}

impl Guest {
    /// Describes a sandbox that has no scratch space yet.
    pub fn new(config: GuestConfig, isolation: GuestIsolation, cgroup: Option<ProgramCgroup>) -> Guest {
        Guest {
            config,
            isolation,
            cgroup,
            scratch: None,
            idle_worker: None,
            cell: None,
            shared_root_mounts: None,
            // This is opened now because a process that is not dumpable cannot open it.
            io_counters: File::open("/proc/self/io").ok(),
        }
    }

    /// Returns the scratch space, or fails if it has not been mounted yet.
    pub fn scratch(&self) -> Result<&ScratchSpace> {
        self.scratch.as_ref().context("this microVM has not been woken")
    }

    /// Returns the kind of private root that this sandbox's cells get.
    pub fn root_kind(&self) -> RootKind {
        if matches!(self.isolation, GuestIsolation::Vm(_)) { RootKind::Vm } else { RootKind::Container }
    }

    /// Returns the zygote, if this is a cell that has one.
    pub fn cell_zygote(&self) -> Option<&PythonZygote> {
        self.cell.as_ref()?.zygote.as_ref()
    }

    /// Returns the files through which a process joins the programs' cgroup. Without a cgroup there are none.
    pub fn cgroup_procs(&self) -> &[OwnedFd] {
        self.cgroup.as_ref().map_or(&[], |cgroup| &cgroup.procs_files)
    }

    /// Returns the directory that guest paths start from.
    pub fn root(&self) -> &Path {
        match &self.isolation {
            GuestIsolation::Host(host) => &host.dir,
            _ => Path::new("/"),
        }
    }

    /// Returns a guest path relative to [`Guest::root`], with the image's working directory in place of
    /// `/workspace`.
    pub fn relative_path(&self, path: &GuestPath) -> PathBuf {
        let absolute = match path.relative_to(&GuestPath::workspace()) {
            Some(rest) => self.config.workspace.join(rest),
            None => path.as_str().into(),
        };
        absolute.components().skip(1).collect()
    }

    /// Returns where the agent finds a guest path.
    pub fn resolve(&self, path: &GuestPath) -> PathBuf {
        self.root().join(self.relative_path(path))
    }

    /// Returns where the agent finds the workspace.
    pub fn workspace(&self) -> PathBuf {
        self.resolve(&GuestPath::workspace())
    }

    /// Returns the user that programs run as, or `None` if they keep the agent's own.
    pub fn program_user(&self) -> Option<User> {
        match &self.isolation {
            GuestIsolation::Host(host) => host.uid.map(User::with_uid_and_gid),
            _ => Some(self.config.user),
        }
    }

    /// Returns whether this is a build whose steps may gain privileges through setuid programs. Any step
    /// could ask to be root, so `sudo` gives it nothing more.
    pub fn build_allows_setuid(&self) -> bool {
        self.config.is_build
            && matches!(
                self.isolation,
                GuestIsolation::Vm(_)
                    | GuestIsolation::Container { shares_uid: false, has_default_filter: false }
            )
    }

    /// Returns the memory limit in bytes, which is all that can be spared if `limits` names none.
    pub fn memory_limit(&self, limits: &GuestLimits) -> u64 {
        match &self.isolation {
            GuestIsolation::Vm(vm) => limits.memory_bytes.unwrap_or(vm.spare_memory_bytes),
            _ => limits.memory_bytes.unwrap_or(u64::MAX),
        }
    }

    /// Applies those limits that are the agent's to set on the sandbox as a whole.
    pub fn apply_limits(&self, limits: &GuestLimits) -> Result<()> {
        self.scratch()?.set_limit(limits.disk_bytes)?;
        match &self.isolation {
            GuestIsolation::Vm(vm) => vm.apply_limits(limits),
            GuestIsolation::Container { .. } | GuestIsolation::Oci { is_gvisor: false } => {
                private::set_online_cpus(limits.cpus)
            }
            GuestIsolation::Oci { is_gvisor: true } | GuestIsolation::Host(_) => Ok(()),
        }
    }

    /// Lists the sandbox's processes, without the agent.
    pub fn processes(&self) -> Result<Vec<ProcessStat>> {
        if let GuestIsolation::Host(_) = self.isolation {
            return Ok(procfs::descendants().into_iter().filter_map(ProcessStat::read).collect());
        }
        Ok(procfs::all_pids()?.filter(|&pid| pid != 1).filter_map(ProcessStat::read).collect())
    }

    /// Kills every process of the program at once, so that none can fork or move out of the way. On the
    /// host, where nothing can do that, it kills the first process at least.
    pub fn kill_all(&self) -> Result<()> {
        match &self.isolation {
            GuestIsolation::Vm(vm) => vm.cgroup.kill(),
            GuestIsolation::Host(_) => {
                signal::kill_children()?;
                Ok(())
            }
            GuestIsolation::Container { .. } | GuestIsolation::Oci { .. } => {
                ensure!(std::process::id() == 1, "only the init of a container may kill all processes");
                match rustix::process::kill_process_group(EVERY_PROCESS, Signal::KILL) {
                    // Finding no process is no failure.
                    Ok(()) | Err(Errno::SRCH) => Ok(()),
                    Err(error) => Err(error.into()),
                }
            }
        }
    }

    /// Kills every process of the program and waits until all have gone, passing each child to `on_reaped`.
    pub fn kill_and_reap_all(&self, reaper: &Reaper, mut on_reaped: impl FnMut(ReapedChild)) -> Result<()> {
        self.kill_all()?;
        if matches!(self.isolation, GuestIsolation::Container { .. } | GuestIsolation::Oci { .. }) {
            while let Some(child) = reaper.next_to_end() {
                on_reaped(child);
            }
            return Ok(());
        }
        let any_remain = || match &self.isolation {
            // In a microVM the zygote is a child too, and stays.
            GuestIsolation::Vm(vm) => Ok(vm.cgroup.processes()? > 0),
            // Each generation becomes the agent's children as its parents go.
            _ => signal::kill_children(),
        };
        while any_remain()? {
            let timeout = Duration::from_millis(1).try_into()?;
            rustix::event::poll(&mut [PollFd::new(reaper, PollFlags::IN)], Some(&timeout))?;
            for child in reaper.ended() {
                on_reaped(child);
            }
        }
        Ok(())
    }

    /// Stops every process of a microVM or a container, or lets them all continue.
    pub fn set_stopped(&self, is_stopped: bool) -> Result<()> {
        if let GuestIsolation::Vm(vm) = &self.isolation {
            return vm.cgroup.set_frozen(is_stopped);
        }
        ensure!(std::process::id() == 1, "only the init of a container may signal all processes");
        signal::send_to_group(EVERY_PROCESS, if is_stopped { Signal::STOP } else { Signal::CONT });
        Ok(())
    }

    /// Has `zygote` fork a worker into this sandbox, as the sandbox's user and in its cgroup.
    pub fn fork_worker(&self, zygote: &PythonZygote, placement: WorkerPlacement) -> Result<PythonWorker> {
        zygote.fork_worker(placement, self.config.user, self.cgroup_procs())
    }

    /// Makes sure that a worker is waiting, if this is a microVM that has a zygote.
    pub fn ensure_idle_worker(&mut self) -> Result<()> {
        if self.idle_worker.is_none()
            && let GuestIsolation::Vm(VmGuest { zygote: Some(zygote), .. }) = &self.isolation
        {
            self.idle_worker = Some(self.fork_worker(zygote, WorkerPlacement::Vm)?);
        }
        Ok(())
    }

    /// Returns the bytes written by the agent and every process that has ended, where the kernel counts them.
    pub fn bytes_written(&self) -> Option<u64> {
        procfs::io_counter(self.io_counters.as_ref()?, "wchar")
    }
}
