//! What a wall hands to the server: all that differs between a microVM and a container.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use flashpan_confine::cgroup::Gauges;
use flashpan_confine::namespace::Namespaces;
use flashpan_confine::process::{Reaped, Reaper};
use flashpan_protocol::{GuestConfig, GuestLimits};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::process::{Pid, Signal};

use crate::program::python::Worker;
use crate::root;
use crate::scratch::Scratch;
use crate::wall::vm::Machine;

#[derive(Debug)]
pub struct Guest {
    pub config: GuestConfig,
    /// Programs go in it; the agent stays out, so that it answers whatever they use up.
    pub cgroup: Option<Cgroup>,
    /// Absent in a microVM that has not been woken.
    pub scratch: Option<Scratch>,
    pub machine: Option<Machine>,
    pub worker: Option<Worker>,
    /// The agent has the program's uid, and so counts towards its `RLIMIT_NPROC`.
    pub shares_uid: bool,
    io_counters: Option<File>,
}

#[derive(Debug)]
pub struct Cgroup {
    pub gauges: Gauges,
    pub entrances: Vec<OwnedFd>,
}

impl Guest {
    pub fn new(config: GuestConfig, cgroup: Option<Cgroup>) -> Guest {
        // Opened now because a process that cannot be dumped cannot open it.
        let io_counters = File::open("/proc/self/io").ok();
        Guest { config, cgroup, scratch: None, machine: None, worker: None, shares_uid: false, io_counters }
    }

    pub fn scratch(&self) -> Result<&Scratch> {
        self.scratch.as_ref().context("this microVM has not been woken")
    }

    pub fn entrances(&self) -> &[OwnedFd] {
        self.cgroup.as_ref().map_or(&[], |cgroup| &cgroup.entrances)
    }

    pub fn memory_limit(&self, limits: &GuestLimits) -> u64 {
        limits.memory_bytes.or(self.machine.as_ref().map(|machine| machine.spare_memory)).unwrap_or(u64::MAX)
    }

    pub fn limit(&self, limits: &GuestLimits) -> Result<()> {
        self.scratch()?.limit(limits.disk_bytes)?;
        match &self.machine {
            Some(machine) => machine.limit(limits),
            None => root::show_cpus(limits.cpus),
        }
    }

    /// Kills every process of the program at once, so that none can fork or move out of the way.
    pub fn kill_all(&self) -> Result<()> {
        if let Some(machine) = &self.machine {
            return machine.group.kill();
        }
        ensure!(std::process::id() == 1, "only the init of a container may kill all processes");
        // Group 1 is how `kill(-1)` is spelled here. Finding no process is no failure.
        match rustix::process::kill_process_group(Pid::INIT, Signal::KILL) {
            Ok(()) | Err(Errno::SRCH) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// Kills them, and waits until all have gone.
    pub fn clear(&self, reaper: &Reaper, mut reaped: impl FnMut(Reaped)) -> Result<()> {
        self.kill_all()?;
        let Some(machine) = &self.machine else {
            std::iter::from_fn(|| reaper.next_to_end()).for_each(reaped);
            return Ok(());
        };
        // In a microVM the loaded interpreter is a child too, and stays.
        while machine.group.processes()? > 0 {
            let moment = Duration::from_millis(1).try_into()?;
            rustix::event::poll(&mut [PollFd::new(reaper, PollFlags::IN)], Some(&moment))?;
            reaper.ended().for_each(&mut reaped);
        }
        Ok(())
    }

    /// Makes sure that a worker is waiting, where the loaded interpreter is the agent's own.
    pub fn preload(&mut self) -> Result<()> {
        if let (None, Some(Machine { python: Some(python), .. })) = (&self.worker, &self.machine) {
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
