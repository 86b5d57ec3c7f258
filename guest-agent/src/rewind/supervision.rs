//! A traced process runs until it ends or reaches a checkpoint. Meanwhile the agent moves its input and output, decides
//! on its system calls, and holds it to its limits.
//!
//! The process cannot sleep, so whatever of its wall time is not CPU time is a wait for which a fresh cell would excuse
//! it. Its CPU time therefore stands for both.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use flashpan_confine::process::Reaper;
use flashpan_confine::trace::Stop;
use rustix::event::{PollFd, PollFlags};
use rustix::process::Signal;

use super::calls::{CallRules, Decision, TracedProcess};
use super::host::HostLine;
use super::streams::Streams;
use super::tests_process::{TestsEnding, TestsProcess};
use crate::run::handler::OUTPUT_GRACE;
use crate::run::link::CALL_ALLOWANCE;
use crate::run::meter::SAMPLE_INTERVAL;
use crate::sys::{procfs, signal};

/// After a read that has found less than this, output is left to gather for a while.
const MUCH_OUTPUT_BYTES: usize = 16 << 10;

/// A `Budget` is what a process may use. Only running out of CPU time gives a verdict here. At the others, the case needs
/// a fresh cell, which knows the exact limits.
#[derive(Debug, Clone, Copy)]
pub struct Budget {
    pub cpu_time: Duration,
    pub wall_time: Duration,
    pub memory_bytes: u64,
    pub output_bytes: usize,
    /// Output is left to gather for this long, so that a short case wakes the agent only by ending.
    pub output_delay: Duration,
}

/// An `Ending` says why a supervised process is no longer being run.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// The process has stopped as it was about to exit.
    Exited(u8),
    /// The process has stopped for this signal.
    Signalled(i32),
    /// The process is still running.
    OutOfTime,
    /// The process is still running.
    TestsFinished(TestsEnding),
}

/// A `Surroundings` is what every supervision in one request has in common.
#[derive(Debug)]
pub struct Surroundings<'a, 'host> {
    pub reaper: &'a Reaper,
    pub host: &'a mut HostLine<'host>,
    pub budget: Budget,
}

/// A `Supervision` runs a traced process, and any tests that call it.
#[derive(Debug)]
pub struct Supervision<'a, 'b, 'host> {
    around: &'a mut Surroundings<'b, 'host>,
    process: &'a mut TracedProcess,
    streams: &'a mut Streams,
    tests: Option<&'a mut TestsProcess>,
    rules: CallRules<'a>,
    /// The process had used this much CPU time when it was resumed, and is charged for `start_up` besides.
    cpu_time_before: Duration,
    start_up: Duration,
    started_at: Instant,
    checked_at: Instant,
    output_read_from: Instant,
    /// This is the CPU time of both processes at the last check, unless bytes have moved since.
    cpu_time_at_check: Option<Duration>,
}

impl<'a, 'b, 'host> Supervision<'a, 'b, 'host> {
    /// Prepares to run a process whose start-up has taken this much CPU time.
    pub fn new(
        around: &'a mut Surroundings<'b, 'host>,
        process: &'a mut TracedProcess,
        streams: &'a mut Streams,
        tests: Option<&'a mut TestsProcess>,
        rules: CallRules<'a>,
        start_up: Duration,
    ) -> Result<Supervision<'a, 'b, 'host>> {
        let now = Instant::now();
        Ok(Supervision {
            cpu_time_before: process.tracee.cpu_time()?,
            start_up,
            started_at: now,
            checked_at: now,
            output_read_from: now + around.budget.output_delay,
            cpu_time_at_check: None,
            around,
            process,
            streams,
            tests,
            rules,
        })
    }

    /// Returns the CPU time that the process is charged for so far.
    pub fn cpu_time(&self) -> Result<Duration> {
        Ok(self.start_up + (self.process.tracee.cpu_time()? - self.cpu_time_before))
    }

    /// Returns the wall time that the process is charged for so far.
    pub fn wall_time(&self) -> Duration {
        self.start_up + self.started_at.elapsed()
    }

    /// Lets the stopped process run, and does as [`Supervision::wait`].
    pub fn run(&mut self) -> Result<Ending> {
        self.around.reaper.clear();
        self.process.tracee.resume()?;
        self.wait()
    }

    /// Supervises the running process until it ends in some way, and then gathers its output.
    pub fn wait(&mut self) -> Result<Ending> {
        let ending = loop {
            if let Some(ending) = self.turn()? {
                break ending;
            }
            if self.checked_at.elapsed() >= SAMPLE_INTERVAL {
                if self.is_out_of_time()? {
                    break Ending::OutOfTime;
                }
                self.check_progress()?;
            }
        };
        self.move_output()?;
        self.check_memory()?;
        Ok(ending)
    }

    /// Says whether the process has used more than its time, which it can do between two checks.
    pub fn is_out_of_time(&self) -> Result<bool> {
        let (used, limit) = (self.cpu_time()?, self.around.budget.cpu_time);
        match &self.tests {
            Some(tests) if used > limit => Ok(used > limit + CALL_ALLOWANCE * tests.calls()?),
            _ => Ok(used > limit),
        }
    }

    /// Gives a Python that is out of time a moment to print what it has buffered, as a fresh cell does.
    pub fn flush_python(&mut self) -> Result<()> {
        let asked_at = Instant::now();
        signal::send(self.process.tracee.pid(), Signal::POWER);
        while asked_at.elapsed() < OUTPUT_GRACE {
            match self.turn() {
                Ok(None) => {}
                Ok(Some(Ending::Signalled(signal))) if signal == Signal::POWER.as_raw() => {
                    self.process.tracee.deliver(Signal::POWER)?;
                }
                // Having flushed, Python makes a call to kill itself.
                Ok(Some(_)) | Err(_) => break,
            }
            self.checked_at = Instant::now();
        }
        self.move_output()
    }

    /// Waits until something happens or the next check is due, and deals with it.
    fn turn(&mut self) -> Result<Option<Ending>> {
        let now = Instant::now();
        let is_output_read = now >= self.output_read_from;
        let mut polled = vec![PollFd::new(self.around.reaper, PollFlags::IN)];
        polled.extend(self.streams.input_poll_fd());
        polled.extend(is_output_read.then(|| self.streams.output_poll_fds()).into_iter().flatten());
        let tests_start = polled.len();
        if let Some(tests) = &self.tests {
            polled.extend(tests.streams.input_poll_fd().into_iter().chain(tests.streams.output_poll_fds()));
        }
        let next_check = self.checked_at + SAMPLE_INTERVAL;
        let due = if is_output_read { next_check } else { next_check.min(self.output_read_from) };
        let timeout = due.saturating_duration_since(now).try_into()?;
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut polled, Some(&timeout)))?;
        let [has_child_changed, are_streams_ready, are_tests_ready] =
            [0..1, 1..tests_start, tests_start..polled.len()]
                .map(|range| polled[range].iter().any(|source| !source.revents().is_empty()));

        if are_streams_ready {
            self.cpu_time_at_check = None;
            self.streams.write_input()?;
            self.move_output()?;
        }
        if are_tests_ready && let Some(tests) = &mut self.tests {
            self.cpu_time_at_check = None;
            tests.streams.write_input()?;
            tests.streams.read_output()?;
            ensure!(
                tests.streams.output.bytes() <= self.around.budget.output_bytes,
                "its tests print too much"
            );
            if tests.take_offer() {
                return Ok(Some(Ending::TestsFinished(TestsEnding::Waiting)));
            }
        }
        if has_child_changed { self.attend_to_children() } else { Ok(None) }
    }

    fn attend_to_children(&mut self) -> Result<Option<Ending>> {
        self.around.reaper.clear();
        if let Some(tests) = &mut self.tests
            && let Some(code) = tests.try_wait()?
        {
            return Ok(Some(Ending::TestsFinished(TestsEnding::Exited(code))));
        }
        match self.process.tracee.try_wait()? {
            None => return Ok(None),
            Some(Stop::Call) => match self.process.decide(self.rules)? {
                Decision::Resume => {}
                Decision::Exited(code) => return Ok(Some(Ending::Exited(code))),
                Decision::Signalled(signal) => return Ok(Some(Ending::Signalled(signal))),
            },
            Some(Stop::Signal(signal)) => return Ok(Some(Ending::Signalled(signal))),
            // The interruption that ended the last case can arrive late.
            Some(Stop::Interrupted) => {}
            Some(stop) => bail!("it has stopped unexpectedly: {stop:?}"),
        }
        self.process.tracee.resume()?;
        Ok(None)
    }

    fn move_output(&mut self) -> Result<()> {
        if self.streams.read_output()? < MUCH_OUTPUT_BYTES {
            self.output_read_from = Instant::now() + self.around.budget.output_delay;
        }
        ensure!(self.streams.output.bytes() <= self.around.budget.output_bytes, "it prints too much");
        Ok(())
    }

    /// The worker and its tests share the limit of one cgroup, so the tests get only half of what the worker does.
    fn check_memory(&mut self) -> Result<()> {
        let budget = self.around.budget.memory_bytes;
        ensure!(self.process.sample_memory()?.resident_bytes() <= budget, "it uses much of its memory");
        // Tests that have exited have no figures.
        if let Some(Ok(usage)) = self.tests.as_ref().map(|tests| tests.memory.usage()) {
            ensure!(usage.resident_bytes() <= budget / 2, "its tests use much of their memory");
        }
        Ok(())
    }

    /// Fails if the host has moved on, or if the case is near a limit or will never end.
    fn check_progress(&mut self) -> Result<()> {
        self.checked_at = Instant::now();
        self.check_memory()?;
        ensure!(self.around.host.is_wanted(), "the host wants no more");
        ensure!(self.wall_time() < self.around.budget.wall_time, "it has waited too long for a CPU");
        let total_cpu_time = |this: &Self| {
            let of_tests = this.tests.as_ref().map_or(Ok(Duration::ZERO), |tests| tests.cpu_time())?;
            ensure!(of_tests < this.around.budget.cpu_time / 2, "its tests use much of their time");
            Ok(this.cpu_time()? + of_tests)
        };
        let total = Some(total_cpu_time(self)?);
        if self.cpu_time_at_check == total && self.streams.read_output()? == 0 {
            let pids = [Some(self.process.tracee.pid()), self.tests.as_ref().map(|tests| tests.pid())];
            let are_asleep = pids.into_iter().flatten().all(procfs::is_sleeping);
            // One of them may have run and woken the other between the two looks.
            ensure!(!are_asleep || Some(total_cpu_time(self)?) != total, "it waits for nothing");
        }
        self.cpu_time_at_check = total;
        Ok(())
    }
}
