//! A traced process keeps its pipes for all its cases, so the agent empties them between cases.

use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::Result;
use flashpan_protocol::User;
use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags};
use rustix::fs::{Mode, OFlags, Timespec, Timestamps, UTIME_NOW};
use rustix::io::Errno;

use crate::spawn::stdio::{ChildStdio, owned_pipe};

/// This is what a pipe holds.
const PIPE_BYTES: usize = 64 << 10;

/// An `Output` is what a process has written to its standard output and its standard error.
#[derive(Debug, Clone, Default)]
pub struct Output {
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
}

impl Output {
    /// Returns the size of both streams together.
    pub fn bytes(&self) -> usize {
        self.stdout.len() + self.stderr.len()
    }
}

/// A `Pipe` is the agent's own way into a pipe. It reads without blocking, whatever the process's ends do.
#[derive(Debug)]
pub struct Pipe(OwnedFd);

impl Pipe {
    /// Makes a pipe that belongs to `owner`, and also returns its reading and its writing end.
    pub fn open(owner: Option<User>) -> Result<(Pipe, OwnedFd, OwnedFd)> {
        let (reader, writer) = owned_pipe(owner)?;
        Ok((Pipe(reopen(&reader, OFlags::RDONLY)?), reader, writer))
    }

    /// Appends what the pipe holds to `bytes`.
    fn read(&self, bytes: &mut Vec<u8>) -> Result<()> {
        bytes.reserve(PIPE_BYTES);
        match rustix::io::read(&self.0, spare_capacity(bytes)) {
            Ok(_) | Err(Errno::AGAIN) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// Discards what the pipe holds, and the times at which it was last used.
    pub fn clear(&self) -> Result<()> {
        if rustix::io::ioctl_fionread(&self.0)? > 0 {
            self.read(&mut Vec::new())?;
        }
        let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
        Ok(rustix::fs::futimens(&self.0, &Timestamps { last_access: now, last_modification: now })?)
    }
}

/// Opens another end of a pipe. This works even after the pipe's last writer has closed it.
fn reopen(pipe: &OwnedFd, access: OFlags) -> Result<OwnedFd> {
    let flags = access | OFlags::NONBLOCK | OFlags::CLOEXEC;
    Ok(rustix::fs::open(format!("/proc/self/fd/{}", pipe.as_raw_fd()), flags, Mode::empty())?)
}

/// `Streams` holds the agent's side of a process's standard streams.
#[derive(Debug)]
pub struct Streams {
    stdin: Pipe,
    stdout: Pipe,
    stderr: Pipe,
    /// The process reads end-of-file while there is no writer.
    writer: Option<OwnedFd>,
    unwritten: std::collections::VecDeque<u8>,
    after_input: AfterInput,
    /// This is what the process has printed since the streams were last started.
    pub output: Output,
}

/// An `AfterInput` says what a process finds when it has read all its input.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AfterInput {
    End,
    Wait,
}

impl Streams {
    /// Makes the streams for a process that runs as `owner`, and also returns the process's ends.
    pub fn open(owner: Option<User>) -> Result<(Streams, ChildStdio)> {
        let (stdin, child_stdin, writer) = Pipe::open(owner)?;
        let (stdout, _, child_stdout) = Pipe::open(owner)?;
        let (stderr, _, child_stderr) = Pipe::open(owner)?;
        rustix::io::ioctl_fionbio(&writer, true)?;
        let streams = Streams {
            stdin,
            stdout,
            stderr,
            writer: Some(writer),
            unwritten: Default::default(),
            after_input: AfterInput::Wait,
            output: Output::default(),
        };
        Ok((streams, ChildStdio { stdin: child_stdin, stdout: child_stdout, stderr: child_stderr }))
    }

    /// Discards all that is left of the last case. The process must not be running.
    pub fn clear(&mut self) -> Result<()> {
        [&self.stdin, &self.stdout, &self.stderr].into_iter().try_for_each(Pipe::clear)
    }

    /// Starts to give the process its next input, and to gather its output after `earlier`.
    pub fn start(&mut self, input: &[u8], after_input: AfterInput, earlier: &Output) -> Result<()> {
        self.output.stdout.clone_from(&earlier.stdout);
        self.output.stderr.clone_from(&earlier.stderr);
        self.unwritten.clear();
        self.unwritten.extend(input);
        self.after_input = after_input;
        if self.writer.is_none() && !(input.is_empty() && after_input == AfterInput::End) {
            self.writer = Some(reopen(&self.stdin.0, OFlags::WRONLY)?);
        }
        self.write_input().map(drop)
    }

    /// Writes as much of the input as the pipe takes, and returns how much that was.
    pub fn write_input(&mut self) -> Result<usize> {
        let mut written = 0;
        if let (Some(writer), false) = (&self.writer, self.unwritten.is_empty()) {
            match rustix::io::write(writer, self.unwritten.as_slices().0) {
                Ok(count) => written = count,
                Err(Errno::AGAIN) => {}
                Err(error) => return Err(error.into()),
            }
            self.unwritten.drain(..written);
        }
        if self.unwritten.is_empty() && self.after_input == AfterInput::End {
            self.writer = None;
        }
        Ok(written)
    }

    /// Reads the output that is in the pipes, and returns how much that was.
    pub fn read_output(&mut self) -> Result<usize> {
        let before = self.output.bytes();
        self.stdout.read(&mut self.output.stdout)?;
        self.stderr.read(&mut self.output.stderr)?;
        Ok(self.output.bytes() - before)
    }

    /// Returns what to poll for while there is input to write.
    pub fn input_poll_fd(&self) -> Option<PollFd<'_>> {
        let writer = self.writer.as_ref().filter(|_| !self.unwritten.is_empty())?;
        Some(PollFd::new(writer, PollFlags::OUT))
    }

    /// Returns what to poll for to hear of output.
    pub fn output_poll_fds(&self) -> [PollFd<'_>; 2] {
        [&self.stdout, &self.stderr].map(|pipe| PollFd::new(&pipe.0, PollFlags::IN))
    }
}
