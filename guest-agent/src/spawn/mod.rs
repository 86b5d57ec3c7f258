//! Every program that the agent executes in a sandbox is described by a [`ProcessSpec`] and started by
//! [`ProcessSpec::spawn`]: a run's program, a long-lived sandbox's commands, the command of a nested cell,
//! and the preloaded Python.

pub mod output_batcher;
pub mod rlimits;
pub mod stdio;

use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

use flashpan_confine::process::Confinement;
use flashpan_confine::seccomp::SyscallFilter;
use flashpan_protocol::{ExitReason, GuestConfig};

use self::stdio::ChildStdio;

/// This variable makes Python write its output at once. What it holds in a buffer is lost when a limit kills it.
pub const PYTHON_UNBUFFERED: &str = "PYTHONUNBUFFERED";

/// A `ProcessSpec` is everything that is needed to start one confined process.
#[derive(Debug)]
pub struct ProcessSpec {
    /// The program, its arguments and its environment.
    pub command: Command,
    pub stdio: ChildStdio,
    /// What the child does to itself between `fork` and `exec`.
    pub confinement: Confinement,
}

/// A `SpawnedProcess` is a process that has just been started.
#[derive(Debug)]
pub struct SpawnedProcess {
    pub pid: u32,
    /// The descriptor on which its seccomp filter notifies the agent, if the filter does that.
    pub seccomp_listener: Option<OwnedFd>,
}

impl ProcessSpec {
    /// Forks, confines the child and executes the command. The caller's copies of the child's streams are
    /// closed, and the caller must reap the child.
    pub fn spawn(self) -> io::Result<SpawnedProcess> {
        let ProcessSpec { mut command, stdio, confinement } = self;
        command.stdin(stdio.stdin).stdout(stdio.stdout).stderr(stdio.stderr);
        if confinement.filter.as_ref().is_some_and(SyscallFilter::listens) {
            let (pid, listener) = confinement.spawn_with_listener(command)?;
            return Ok(SpawnedProcess { pid, seccomp_listener: Some(listener) });
        }
        confinement.apply_to(&mut command);
        Ok(SpawnedProcess { pid: command.spawn()?.id(), seccomp_listener: None })
    }

    /// Lists the descriptors that [`ProcessSpec::spawn`] uses, for a fork that closes all others first.
    pub fn descriptors(&self) -> Vec<RawFd> {
        let streams = self.stdio.in_order().into_iter();
        streams
            .chain(&self.confinement.cgroup)
            .chain(&self.confinement.landlock)
            .map(AsRawFd::as_raw_fd)
            .collect()
    }
}

/// Returns a command that has the image's environment and working directory, and nothing of the agent's.
pub fn image_command(config: &GuestConfig, program: &Path) -> Command {
    let mut command = Command::new(program);
    command.env_clear();
    if !config.is_build {
        command.env(PYTHON_UNBUFFERED, "1");
    }
    command.envs(&config.env).current_dir(&config.workspace);
    command
}

/// Finds a program on the image's `PATH`. A `PATH` that a request sets has no say.
pub fn find_on_image_path(config: &GuestConfig, program: &str) -> Option<PathBuf> {
    std::env::split_paths(config.env.get("PATH")?).map(|dir| dir.join(program)).find(|file| file.is_file())
}

/// Converts a wait status to the protocol's form: an exit code or a signal.
pub fn exit_reason_of(status: ExitStatus) -> ExitReason {
    let to_byte = |number: Option<i32>| number.and_then(|number| u8::try_from(number).ok());
    match to_byte(status.code()) {
        Some(code) => ExitReason::Code(code),
        None => ExitReason::Signal(to_byte(status.signal()).unwrap_or_default()),
    }
}
