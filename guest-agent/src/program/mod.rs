//! One run: starting the program, holding it to its limits, and reporting how it ended.

mod meter;
mod pipes;
pub mod python;
mod spawn;

use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::time::{Duration, Instant};

use anyhow::Result;
use flashpan_confine::process::{Reaped, Reaper};
use flashpan_protocol::{Ending, Exit, Reply, Run, Stop};
use rustix::process::PidfdFlags;

use self::meter::Meter;
use self::pipes::Pipes;
use crate::guest::Guest;
use crate::link::Link;

#[derive(Debug)]
pub struct Program {
    pub pipes: Pipes,
    run: Run,
    pid: u32,
    started: Instant,
    checked: Instant,
    meter: Meter,
    stop: Option<Stop>,
    state: State,
}

#[derive(Debug)]
enum State {
    Running,
    /// The first process has ended; others may not have.
    Ended(Ending, Duration),
    /// Nothing is left but output to send.
    Finished(Exit),
}

impl Program {
    pub fn start(guest: &mut Guest, reaper: &Reaper, run: Run) -> Result<Program> {
        guest.limit(&run.limits)?;
        let worker = guest.worker.take();
        let unwanted = worker.is_some();
        let worker = worker.filter(|worker| worker.can_serve(&run));
        if unwanted && worker.is_none() {
            // It would take up one of the program's processes.
            guest.clear(reaper, drop)?;
        }
        let meter = Meter::start(guest)?;
        let (pipes, streams) = Pipes::new()?;
        let started = Instant::now();
        let pid = match worker {
            Some(worker) => worker.serve(&run, spawn::process_rlimit(guest, &run), streams)?,
            None => spawn::cold(guest, &run, streams)?,
        };
        Ok(Program { pipes, run, pid, started, checked: started, meter, stop: None, state: State::Running })
    }

    /// How long the event loop may sleep.
    pub fn next_check(&self) -> Option<Duration> {
        let until = |moment: Instant| moment.saturating_duration_since(Instant::now());
        (matches!(self.state, State::Running) && self.stop.is_none())
            .then(|| until(self.checked + meter::INTERVAL).min(until(self.started + self.run.timeout)))
    }

    pub fn reaped(&mut self, child: Reaped) {
        self.meter.add(&child);
        if child.pid == self.pid && matches!(self.state, State::Running) {
            let byte = |number: Option<i32>| number.and_then(|number| u8::try_from(number).ok());
            let signal = Ending::Signal(byte(child.status.signal()).unwrap_or_default());
            self.state =
                State::Ended(byte(child.status.code()).map_or(signal, Ending::Code), self.started.elapsed());
        }
    }

    /// Checks the limits when that is due, and clears up once the first process has ended.
    pub fn supervise(&mut self, guest: &Guest, reaper: &Reaper) -> Result<()> {
        if let State::Ended(ending, wall) = self.state {
            self.meter.sample(guest, &self.run.limits, 1)?;
            guest.clear(reaper, |child| self.meter.add(&child))?;
            self.state = State::Finished(self.meter.conclude(&self.run, ending, wall, self.stop));
        } else if self.next_check() == Some(Duration::ZERO) {
            self.meter.sample(guest, &self.run.limits, 0)?;
            self.checked = Instant::now();
            self.stop = self.meter.overrun(&self.run, self.started.elapsed());
            if self.stop.is_some() {
                guest.kill_all()?;
            }
        }
        Ok(())
    }

    /// Moves input and output. Returns true once the exit has been reported, after the last output.
    pub fn pump(&mut self, guest: &Guest, link: &mut Link, channel: u32) -> Result<bool> {
        let finished = matches!(self.state, State::Finished(_));
        let drained = self.pipes.pump(link, channel, finished)?;
        let (State::Finished(exit), true) = (&self.state, drained) else { return Ok(false) };
        let mut exit = exit.clone();
        // A temporary file can fill the disk and vanish between two samples. The program's own word for
        // that counts only if it really wrote enough.
        exit.met_disk_limit |= self.pipes.complained_of_space()
            && guest.bytes_written().is_some_and(|written| written >= self.run.limits.disk_bytes / 2);
        link.reply(channel, Reply::Exited(exit));
        Ok(true)
    }
}

pub fn own_pidfd() -> Result<OwnedFd> {
    Ok(rustix::process::pidfd_open(rustix::process::getpid(), PidfdFlags::empty())?)
}
