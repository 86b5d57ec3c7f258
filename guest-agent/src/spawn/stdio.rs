//! These functions make the standard streams of a new process: pipes, a socket or a terminal.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result};
use flashpan_protocol::long_lived::{StdioMode, TerminalSize};
use flashpan_protocol::{FailureKind, Stream, User};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::pipe::PipeFlags;
use rustix::process::Uid;
use rustix::pty::OpenptFlags;
use rustix::termios::Winsize;
use rustix::thread::set_thread_res_uid;

use crate::error::GuestError;
use crate::sys::files::set_owner;

/// A `ChildStdio` holds a process's own ends of its standard streams.
#[derive(Debug)]
pub struct ChildStdio {
    pub stdin: OwnedFd,
    pub stdout: OwnedFd,
    pub stderr: OwnedFd,
}

impl ChildStdio {
    /// Returns the streams in the order of their descriptor numbers.
    pub fn in_order(&self) -> [&OwnedFd; 3] {
        [&self.stdin, &self.stdout, &self.stderr]
    }
}

/// An `AgentStdio` holds the agent's ends of a process's standard streams. They do not block.
#[derive(Debug)]
pub struct AgentStdio {
    /// This is `None` if the process reads `/dev/null`.
    pub input: Option<OwnedFd>,
    pub outputs: Vec<OutputPipe>,
}

/// An `OutputPipe` is the reading end of a process's standard output, standard error or terminal.
#[derive(Debug)]
pub struct OutputPipe {
    pub stream: Stream,
    pub reader: OwnedFd,
}

/// Makes the standard streams for a process that runs as `owner`, or with `None` as the agent's own user.
pub fn open(mode: StdioMode, owner: Option<User>) -> Result<(AgentStdio, ChildStdio)> {
    let (agent, child) = match mode {
        StdioMode::Terminal(size) => terminal(size, owner)?,
        StdioMode::Pipes { input: false } => with_output_pipes(File::open("/dev/null")?.into(), None, owner)?,
        StdioMode::Pipes { input: true } => {
            let (stdin, input) = owned_pipe(owner)?;
            with_output_pipes(stdin, Some(input), owner)?
        }
        StdioMode::Interpreter => {
            let (stdin, input) = UnixStream::pair()?;
            with_output_pipes(stdin.into(), Some(input.into()), owner)?
        }
    };
    for end in agent.input.iter().chain(agent.outputs.iter().map(|output| &output.reader)) {
        rustix::io::ioctl_fionbio(end, true)?;
    }
    Ok((agent, child))
}

/// Makes the two pipes of a link, and also returns the ends that a program reads and writes.
pub fn open_link(owner: Option<User>) -> Result<(AgentStdio, [OwnedFd; 2])> {
    /// The program gets its ends as descriptors 3 and 4, so they must not be those already.
    const LOWEST_NUMBER: i32 = 5;
    let (program_reader, input) = owned_pipe(owner)?;
    let (reader, program_writer) = owned_pipe(owner)?;
    rustix::io::ioctl_fionbio(&input, true)?;
    rustix::io::ioctl_fionbio(&reader, true)?;
    let renumber = |end: &OwnedFd| rustix::io::fcntl_dupfd_cloexec(end, LOWEST_NUMBER);
    let agent = AgentStdio { input: Some(input), outputs: vec![OutputPipe { stream: Stream::Main, reader }] };
    Ok((agent, [renumber(&program_reader)?, renumber(&program_writer)?]))
}

/// Sets the window size of a terminal.
pub fn resize_terminal(terminal: &OwnedFd, size: TerminalSize) -> rustix::io::Result<()> {
    let size = Winsize { ws_col: size.cols, ws_row: size.rows, ws_xpixel: 0, ws_ypixel: 0 };
    rustix::termios::tcsetwinsize(terminal, size)
}

/// Adds pipes for standard output and standard error to the two ends of a standard input.
fn with_output_pipes(
    stdin: OwnedFd,
    input: Option<OwnedFd>,
    owner: Option<User>,
) -> Result<(AgentStdio, ChildStdio)> {
    let (stdout_reader, stdout) = owned_pipe(owner)?;
    let (stderr_reader, stderr) = owned_pipe(owner)?;
    let outputs = vec![
        OutputPipe { stream: Stream::Main, reader: stdout_reader },
        OutputPipe { stream: Stream::Stderr, reader: stderr_reader },
    ];
    Ok((AgentStdio { input, outputs }, ChildStdio { stdin, stdout, stderr }))
}

fn terminal(size: TerminalSize, owner: Option<User>) -> Result<(AgentStdio, ChildStdio)> {
    let master = rustix::pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)
        .context(GuestError::new(FailureKind::Busy, "the sandbox has no terminal left; close one"))?;
    rustix::pty::unlockpt(&master)?;
    resize_terminal(&master, size)?;
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let slave = rustix::fs::open(rustix::pty::ptsname(&master, Vec::new())?, flags, Mode::empty())?;
    set_owner(&slave, owner)?;
    let agent = AgentStdio {
        input: Some(master.try_clone()?),
        outputs: vec![OutputPipe { stream: Stream::Main, reader: master }],
    };
    Ok((agent, ChildStdio { stdin: slave.try_clone()?, stdout: slave.try_clone()?, stderr: slave }))
}

/// Returns the reading and the writing end of a pipe that belongs to `owner`. Only a pipe's owner can open
/// it again as `/dev/stdin` or `/dev/stdout`.
pub fn owned_pipe(owner: Option<User>) -> Result<(OwnedFd, OwnedFd)> {
    let (reader, writer) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
    match set_owner(&reader, owner) {
        Ok(()) => Ok((reader, writer)),
        // In gVisor a pipe's owner cannot be changed, so the pipe is made under the program's uid.
        Err(Errno::PERM) => {
            set_thread_res_uid(None, owner.map(|user| Uid::from_raw(user.uid)), None)?;
            let ends = rustix::pipe::pipe_with(PipeFlags::CLOEXEC);
            set_thread_res_uid(None, Uid::ROOT, None)?;
            Ok(ends?)
        }
        Err(error) => Err(error.into()),
    }
}
