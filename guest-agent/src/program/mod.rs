//! One run: starting the program, holding it to its limits, and reporting how it ended.

mod caller;
pub mod commands;
mod guard;
mod meter;
pub mod mounts;
mod pipes;
pub mod python;
mod seal;
pub mod spawn;
mod watch;

use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use anyhow::Result;
use flashpan_confine::namespace::CELL;
use flashpan_confine::process::{Reaped, Reaper};
use flashpan_protocol::{Ending, Exit, Reply, Run, Stop};
use rustix::event::PollFd;
use rustix::process::{DumpableBehavior, PidfdFlags, set_dumpable_behavior};

use self::meter::Meter;
use self::pipes::Pipes;
pub use self::pipes::pipe;
use self::python::Worker;
pub use self::seal::{Seal, label_on_exec};
pub use self::spawn::settle_command;
use self::watch::Watch;
use crate::guest::Guest;
use crate::link::Link;

/// How long output that is already on its way is waited for: in Python's buffer at a timeout, or in a
/// filter such as `tee` that outlives the first process.
const GRACE: Duration = Duration::from_millis(100);
const GRACE_STEP: Duration = Duration::from_millis(2);

const ABORTED: Ending = Ending::Signal(6);
const FILE_TOO_LARGE: Ending = Ending::Signal(25);

#[derive(Debug)]
pub struct Program {
    pub pipes: Pipes,
    run: Run,
    pid: u32,
    preloaded: bool,
    started: Instant,
    checked: Instant,
    excused: Duration,
    meter: Meter,
    watch: Option<Watch>,
    stop: Option<Stop>,
    state: State,
}

#[derive(Debug)]
enum State {
    Running,
    /// It has met a limit, and is killed at this moment.
    Condemned(Instant),
    Killed,
    /// The first process has ended; others may not have.
    Ended(Ending, Instant),
    /// Nothing is left but output to send.
    Finished(Exit),
}

impl Program {
    pub fn start(guest: &mut Guest, reaper: &Reaper, run: Run, mut seal: Seal) -> Result<Program> {
        let is_servable = Worker::can_serve(&guest.config, &run);
        if guest.worker.take_if(|worker| !is_servable || worker.is_frozen()).is_some() {
            // It would take up one of the program's processes.
            guest.clear(reaper, drop)?;
        }
        let sent = guest.cells_python().filter(|_| is_servable).map(|python| python.send_worker(CELL, guest));
        let worker = sent.transpose()?.or(guest.worker.take());
        if guest.cell.is_some() {
            // Not sooner, since a worker can enter only a process that it could trace.
            set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        }
        let meter = Meter::start(guest, &run)?;
        let (pipes, streams) = Pipes::new(guest)?;
        let (started, preloaded) = (Instant::now(), worker.is_some());
        let (pid, listener) = match worker {
            Some(worker) => worker.serve(guest, &run, &seal, streams)?,
            None => spawn::cold(guest, &run, &mut seal, streams)?,
        };
        let watch = listener
            .map(|listener| Watch::new(listener, seal, started, (!preloaded).then(|| run.argv.join(" "))));
        Ok(Program {
            pipes,
            run,
            pid,
            preloaded,
            started,
            checked: started,
            excused: Duration::ZERO,
            meter,
            watch,
            stop: None,
            state: State::Running,
        })
    }

    pub fn interest(&self, has_room: bool) -> impl Iterator<Item = PollFd<'_>> {
        self.pipes.interest(has_room).chain(self.watch.iter().filter_map(Watch::interest))
    }

    /// How long the event loop may sleep.
    pub fn next_check(&self) -> Option<Duration> {
        let until = |moment: Instant| moment.saturating_duration_since(Instant::now());
        match self.state {
            State::Running => {
                Some(until(self.checked + meter::INTERVAL).min(until(self.started + self.run.timeout)))
            }
            State::Condemned(moment) => Some(until(moment)),
            State::Ended(..) => Some(GRACE_STEP),
            State::Killed | State::Finished(_) => None,
        }
    }

    pub fn reaped(&mut self, child: Reaped) {
        self.meter.add(&child);
        if child.pid == self.pid && !matches!(self.state, State::Ended(..) | State::Finished(_)) {
            self.state = State::Ended(ending(child.status), Instant::now());
        }
    }

    /// Adds what other work on the host has taken from it since this was last done. That cannot be left to the
    /// deadline: the program may end just after it, and its count is gone once it is reaped.
    fn excuse_waiting(&mut self) {
        if !self.run.excused.is_zero() {
            let waited = meter::waited(self.pid).min(self.run.excused);
            self.run.timeout += waited.saturating_sub(self.excused);
            self.excused = self.excused.max(waited);
        }
    }

    /// Checks the limits when that is due, and clears up once the first process has ended.
    pub fn supervise(&mut self, guest: &Guest, reaper: &Reaper) -> Result<()> {
        self.watch.as_mut().map(Watch::attend).transpose()?;
        match self.state {
            State::Ended(ending, moment) => {
                self.meter.sample(guest, &self.run.limits, true)?;
                if self.stop.is_none() && moment.elapsed() < GRACE && self.pipes.have_writers()? {
                    return Ok(());
                }
                guest.clear(reaper, |child| self.meter.add(&child))?;
                self.state =
                    State::Finished(self.meter.conclude(&self.run, ending, moment - self.started, self.stop));
            }
            State::Running if self.next_check() == Some(Duration::ZERO) => {
                self.meter.sample(guest, &self.run.limits, false)?;
                self.checked = Instant::now();
                self.excuse_waiting();
                self.stop = self.meter.overrun(&self.run, self.checked - self.started);
                if let Some(stop) = self.stop {
                    let is_warned = stop == Stop::Time && self.preloaded && python::last_call(self.pid);
                    self.state =
                        State::Condemned(self.checked + if is_warned { GRACE } else { Duration::ZERO });
                }
            }
            State::Condemned(moment) if moment <= Instant::now() => {
                guest.kill_all()?;
                self.state = State::Killed;
            }
            _ => {}
        }
        Ok(())
    }

    /// Moves input and output. Returns true once the exit has been reported, after the last output.
    pub fn pump(&mut self, guest: &Guest, link: &mut Link, channel: u32) -> Result<bool> {
        let finished = matches!(self.state, State::Finished(_));
        let reported = self.watch.as_mut().is_none_or(|watch| watch.pump(link, channel));
        let drained = self.pipes.pump(link, channel, finished)?;
        let (State::Finished(exit), true) = (&self.state, reported && drained) else { return Ok(false) };
        let mut exit = Exit { unreported: self.watch.as_ref().map_or(0, Watch::unreported), ..exit.clone() };
        // Some limits pass unseen: a temporary file fills the disk and vanishes between two samples, and V8
        // gives up short of the memory limit. The program's word for it counts only with evidence.
        let limits = &self.run.limits;
        let is_too_large = exit.ending == FILE_TOO_LARGE || self.pipes.complained_of("file too large");
        exit.met_disk_limit |= (is_too_large || self.pipes.complained_of("no space left on device"))
            && guest.bytes_written().is_some_and(|written| written >= limits.disk_bytes / 2);
        let v8_gave_up = exit.ending == ABORTED
            && self.pipes.complained_of("javascript heap out of memory")
            && exit.peak_memory_bytes >= guest.memory_limit(limits) / 2;
        // One array that is too large is refused before any memory is touched, so this has no evidence.
        let heap_is_full = exit.ending != Ending::Code(0)
            && self.run.memory_error.as_ref().is_some_and(|text| self.pipes.complained_of(text));
        if v8_gave_up || heap_is_full {
            exit.stop.get_or_insert(Stop::Memory);
        }
        link.reply(channel, Reply::Exited(exit));
        Ok(true)
    }
}

pub fn ending(status: ExitStatus) -> Ending {
    let byte = |number: Option<i32>| number.and_then(|number| u8::try_from(number).ok());
    byte(status.code()).map_or(Ending::Signal(byte(status.signal()).unwrap_or_default()), Ending::Code)
}

pub fn own_pidfd() -> Result<OwnedFd> {
    Ok(rustix::process::pidfd_open(rustix::process::getpid(), PidfdFlags::empty())?)
}
