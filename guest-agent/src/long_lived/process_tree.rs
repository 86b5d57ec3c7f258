//! A command is signalled together with every process that it has started.

use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::process::Signal;

use crate::guest::Guest;
use crate::sys::signal;

const KILL_TIMEOUT: Duration = Duration::from_secs(2);

/// A `ProcessTree` is a command's processes: those in its session, those below its reaper, and their
/// descendants.
#[derive(Debug, Clone, Copy)]
pub struct ProcessTree {
    /// This is `None` once the reaper has gone, since its pid may then be another process's.
    pub reaper_pid: Option<u32>,
    pub session: u32,
}

impl ProcessTree {
    /// Signals every process, and returns whether any of them is worth waiting for.
    pub fn signal(self, guest: &Guest, signal: Signal) -> Result<bool> {
        let (mut members, mut others): (Vec<_>, Vec<_>) = guest
            .processes()?
            .into_iter()
            .partition(|process| process.session == self.session || Some(process.parent) == self.reaper_pid);
        let mut next = 0;
        while let Some(parent) = members.get(next).map(|process| process.pid) {
            members.extend(others.extract_if(.., |process| process.parent == parent));
            next += 1;
        }
        for process in &members {
            signal::send(process.pid, signal);
        }
        // The agent's own children stay until it reaps them, which it cannot do while it is busy here.
        Ok(members.iter().any(|process| process.parent != 1))
    }

    /// Kills the processes again and again until all have been reaped, since one may fork between being
    /// listed and being signalled.
    pub fn kill(self, guest: &Guest) -> Result<()> {
        let started = Instant::now();
        while self.signal(guest, Signal::KILL)? && started.elapsed() < KILL_TIMEOUT {
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }
}
