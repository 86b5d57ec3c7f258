//! Python tests that only compute run in the worker's cell, and are linked to it by two pipes with no relay.
//!
//! The worker's filter keeps it from every other process and from `/proc`, and the tests' text is in no file. So the
//! link is still all that the two share.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use flashpan_confine::clock::cpu_time_of;
use flashpan_protocol::{RunRequest, User};
use rustix::process::{Pid, Signal, WaitOptions};

use super::memory::MemoryFiles;
use super::streams::{AfterInput, Output, Pipe, Streams};
use super::template::start_python;
use crate::guest::Guest;
use crate::sys::{procfs, signal};

/// A `DirectLink` is the two pipes between a worker and its tests. Both processes can be replaced while it lasts.
#[derive(Debug)]
pub struct DirectLink {
    pipes: [Pipe; 2],
    tests_ends: [OwnedFd; 2],
}

impl DirectLink {
    /// Makes the pipes, and also returns the ends that the worker reads and writes.
    pub fn open(owner: Option<User>) -> Result<(DirectLink, [OwnedFd; 2])> {
        let (to_worker, worker_reader, tests_writer) = Pipe::open(owner)?;
        let (to_tests, tests_reader, worker_writer) = Pipe::open(owner)?;
        let link = DirectLink { pipes: [to_worker, to_tests], tests_ends: [tests_reader, tests_writer] };
        Ok((link, [worker_reader, worker_writer]))
    }

    /// Discards what the last program and its tests have left unread.
    pub fn clear(&self) -> Result<()> {
        self.pipes.iter().try_for_each(Pipe::clear)
    }
}

/// A `TestsProcess` tests one program after another. Dropping it kills it.
#[derive(Debug)]
pub struct TestsProcess {
    pid: Pid,
    pub streams: Streams,
    pub memory: MemoryFiles,
    io_counters: File,
    /// The tests offer to stay with a line that starts with this.
    offer: Vec<u8>,
    /// This is the process's CPU time when it was given its latest request, and the next is its count of writes.
    cpu_time_before: Duration,
    writes_before: u64,
    has_exited: bool,
}

/// A `TestsEnding` says how the tests finished with a program.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TestsEnding {
    Waiting,
    Exited(u8),
}

impl TestsProcess {
    /// Starts the tests, which wait for a request.
    pub fn start(guest: &Guest, run: &RunRequest, link: &DirectLink) -> Result<TestsProcess> {
        let (streams, stdio) = Streams::open(guest.program_user())?;
        let (pid, _) = start_python(guest, run, stdio, &link.tests_ends, false)?;
        Ok(TestsProcess {
            pid: signal::to_pid(pid).context("the tests have no pid")?,
            streams,
            memory: MemoryFiles::open(pid)?,
            io_counters: File::open(format!("/proc/{pid}/io"))?,
            offer: Vec::new(),
            cpu_time_before: Duration::ZERO,
            writes_before: 0,
            has_exited: false,
        })
    }

    /// Returns the process's pid.
    pub fn pid(&self) -> u32 {
        self.pid.as_raw_pid().unsigned_abs()
    }

    /// Has the tests start on a program.
    pub fn send(&mut self, request: &[u8], offer: &str) -> Result<()> {
        self.offer = offer.into();
        self.cpu_time_before = cpu_time_of(self.pid())?;
        self.writes_before = self.writes()?;
        self.streams.start(request, AfterInput::Wait, &Output::default())
    }

    /// Returns the CPU time that the tests have spent on this program.
    pub fn cpu_time(&self) -> Result<Duration> {
        Ok(cpu_time_of(self.pid())? - self.cpu_time_before)
    }

    /// Returns how many calls the tests have made to this program.
    pub fn calls(&self) -> Result<u32> {
        Ok(u32::try_from(self.writes()? - self.writes_before)?)
    }

    fn writes(&self) -> Result<u64> {
        procfs::io_counter(&self.io_counters, "syscw").context("the kernel does not count writes")
    }

    /// Returns whether the tests have offered to stay, and removes the offer from their output.
    pub fn take_offer(&mut self) -> bool {
        let stderr = &mut self.streams.output.stderr;
        let Some(lines) = stderr.strip_suffix(b"\n") else { return false };
        let last_line = lines.iter().rposition(|byte| *byte == b'\n').map_or(0, |newline| newline + 1);
        let is_offer = lines[last_line..].starts_with(&self.offer);
        if is_offer {
            stderr.truncate(last_line);
        }
        is_offer
    }

    /// Returns the tests' exit code if they have exited. Fails unless it is one with which they report on a program.
    pub fn try_wait(&mut self) -> Result<Option<u8>> {
        let Some((_, status)) = rustix::process::waitpid(Some(self.pid), WaitOptions::NOHANG)? else {
            return Ok(None);
        };
        self.has_exited = true;
        self.streams.read_output()?;
        match status.exit_status() {
            Some(0) => Ok(Some(0)),
            Some(1) => Ok(Some(1)),
            _ => bail!("its tests need a cell of their own"),
        }
    }
}

impl Drop for TestsProcess {
    fn drop(&mut self) {
        if !self.has_exited && rustix::process::kill_process(self.pid, Signal::KILL).is_ok() {
            let _ = rustix::process::waitpid(Some(self.pid), WaitOptions::empty());
        }
    }
}
