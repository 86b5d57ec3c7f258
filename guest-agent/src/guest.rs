//! What a wall hands to the server: all that differs from one tier to another.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use flashpan_confine::cgroup::Gauges;
use flashpan_confine::namespace::Namespaces;
use flashpan_confine::process::{Reaped, Reaper};
use flashpan_protocol::{GuestConfig, GuestLimits, GuestPath, User};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::process::{Pid, Signal};

use crate::cell::Cell;
use crate::program::python::{Parent, Worker};
use crate::scratch::Scratch;
use crate::wall::process::Host;
use crate::wall::vm::Machine;
use crate::{offspring, root};

#[derive(Debug)]
pub struct Guest {
    pub config: GuestConfig,
    pub wall: Wall,
    /// Programs go in it; the agent stays out, so that it answers whatever they use up.
    pub cgroup: Option<Cgroup>,
    /// Absent in a microVM that has not been woken.
    pub scratch: Option<Scratch>,
    pub worker: Option<Worker>,
    pub cell: Option<Cell>,
    /// The mounts as they were before any private root, from which code in a long-lived sandbox gets its cells.
    pub pristine: Option<OwnedFd>,
    io_counters: Option<File>,
}

#[derive(Debug)]
pub enum Wall {
    Container {
        /// The agent has the program's uid, and so counts towards its `RLIMIT_NPROC`.
        shares_uid: bool,
        /// The agent runs under the default filter, which programs inherit.
        filtered: bool,
    },
    Oci {
        is_gvisor: bool,
    },
    Vm(Machine),
    Host(Host),
}

#[derive(Debug)]
pub struct Cgroup {
    pub gauges: Gauges,
    pub entrances: Vec<OwnedFd>,
}

impl Guest {
    pub fn new(config: GuestConfig, wall: Wall, cgroup: Option<Cgroup>) -> Guest {
        // Opened now because a process that cannot be dumped cannot open it.
        let io_counters = File::open("/proc/self/io").ok();
        Guest { config, wall, cgroup, scratch: None, worker: None, cell: None, pristine: None, io_counters }
    }

    pub fn scratch(&self) -> Result<&Scratch> {
        self.scratch.as_ref().context("this microVM has not been woken")
    }

    pub fn cells_python(&self) -> Option<&Parent> {
        self.cell.as_ref()?.python.as_ref()
    }

    pub fn entrances(&self) -> &[OwnedFd] {
        self.cgroup.as_ref().map_or(&[], |cgroup| &cgroup.entrances)
    }

    /// The directory that guest paths start from.
    pub fn root(&self) -> &Path {
        match &self.wall {
            Wall::Host(host) => &host.dir,
            _ => Path::new("/"),
        }
    }

    /// The path from [`Guest::root`], with the image's working directory in place of the workspace.
    pub fn relative(&self, path: &GuestPath) -> PathBuf {
        let path = path
            .below(&GuestPath::workspace())
            .map_or(path.as_str().into(), |rest| self.config.workspace.join(rest));
        path.components().skip(1).collect()
    }

    pub fn locate(&self, path: &GuestPath) -> PathBuf {
        self.root().join(self.relative(path))
    }

    /// Who programs run as, unless that is the agent's own user.
    pub fn user(&self) -> Option<User> {
        match &self.wall {
            Wall::Host(host) => host.user.map(User::both),
            _ => Some(self.config.user),
        }
    }

    /// Any step of a build could ask to be root, so `sudo` gives it nothing more.
    pub fn lets_steps_gain(&self) -> bool {
        self.config.is_build
            && matches!(self.wall, Wall::Vm(_) | Wall::Container { shares_uid: false, filtered: false })
    }

    pub fn memory_limit(&self, limits: &GuestLimits) -> u64 {
        match &self.wall {
            Wall::Vm(machine) => limits.memory_bytes.unwrap_or(machine.spare_memory),
            _ => limits.memory_bytes.unwrap_or(u64::MAX),
        }
    }

    pub fn limit(&self, limits: &GuestLimits) -> Result<()> {
        self.scratch()?.limit(limits.disk_bytes)?;
        match &self.wall {
            Wall::Vm(machine) => machine.limit(limits),
            Wall::Container { .. } | Wall::Oci { is_gvisor: false } => root::show_cpus(limits.cpus),
            Wall::Oci { .. } | Wall::Host(_) => Ok(()),
        }
    }

    /// Kills every process of the program at once, so that none can fork or move out of the way. On the
    /// host, where nothing can do that, it kills the first process at least.
    pub fn kill_all(&self) -> Result<()> {
        match &self.wall {
            Wall::Vm(machine) => return machine.group.kill(),
            Wall::Host(_) => return offspring::kill_children().map(drop),
            _ => ensure!(std::process::id() == 1, "only the init of a container may kill all processes"),
        }
        // Group 1 is how `kill(-1)` is spelled here. Finding no process is no failure.
        match rustix::process::kill_process_group(Pid::INIT, Signal::KILL) {
            Ok(()) | Err(Errno::SRCH) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// Kills them, and waits until all have gone.
    pub fn clear(&self, reaper: &Reaper, mut reaped: impl FnMut(Reaped)) -> Result<()> {
        self.kill_all()?;
        let remain = || match &self.wall {
            // In a microVM the loaded interpreter is a child too, and stays.
            Wall::Vm(machine) => Ok(machine.group.processes()? > 0),
            // Each generation becomes the agent's children as its parents go.
            _ => offspring::kill_children(),
        };
        if matches!(self.wall, Wall::Container { .. } | Wall::Oci { .. }) {
            std::iter::from_fn(|| reaper.next_to_end()).for_each(reaped);
            return Ok(());
        }
        while remain()? {
            let moment = Duration::from_millis(1).try_into()?;
            rustix::event::poll(&mut [PollFd::new(reaper, PollFlags::IN)], Some(&moment))?;
            reaper.ended().for_each(&mut reaped);
        }
        Ok(())
    }

    /// Makes sure that a worker is waiting, where the loaded interpreter is the agent's own.
    pub fn preload(&mut self) -> Result<()> {
        if let (None, Wall::Vm(Machine { python: Some(python), .. })) = (&self.worker, &self.wall) {
            self.worker = Some(python.send_worker(Namespaces::empty(), self)?);
        }
        Ok(())
    }

    /// Bytes written by the agent and every process that has ended, where the kernel counts them.
    pub fn bytes_written(&self) -> Option<u64> {
        let mut text = [0; 256];
        let length = self.io_counters.as_ref()?.read_at(&mut text, 0).ok()?;
        str::from_utf8(&text[..length])
            .ok()?
            .lines()
            .find_map(|line| line.strip_prefix("wchar: ")?.parse().ok())
    }
}
