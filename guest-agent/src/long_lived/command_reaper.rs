//! Each command starts under a reaper of its own, which is a fork of the agent. Whatever the command starts
//! stays below that reaper, however it detaches itself, and so can be killed with the command.

use std::ffi::CString;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;
use std::process::Command;

use anyhow::{Context, Result, bail};
use flashpan_confine::ipc::IpcSocket;
use flashpan_confine::namespace::Namespaces;
use flashpan_confine::process::{Reaper, fork_with_descriptors};
use flashpan_protocol::long_lived::{SpawnRequest, StdioMode};
use flashpan_protocol::{ExitReason, FailureKind};
use rustix::io::Errno;
use rustix::process::DumpableBehavior;
use serde::{Deserialize, Serialize};

use super::acting_user::ActingUser;
use super::setup::{LOGIN_PATH_VARIABLE, LongLivedSetup};
use crate::error::GuestError;
use crate::guest::Guest;
use crate::spawn::stdio::{self, AgentStdio};
use crate::spawn::{self, ProcessSpec};

/// A `CommandReaper` is the agent's handle on the process that starts one command and reaps what it starts.
#[derive(Debug)]
pub struct CommandReaper {
    pub pid: u32,
    /// A [`ReaperReport`] arrives here for each event. It does not block, and it closes when the reaper
    /// exits, which is when no process of the command is left.
    pub reports: IpcSocket,
}

/// A `ReaperReport` is a message from a [`CommandReaper`] to the agent.
#[derive(Debug, Serialize, Deserialize)]
pub enum ReaperReport {
    Started {
        pid: u32,
    },
    FailedToStart {
        kind: FailureKind,
        message: String,
    },
    /// The command's first process has ended.
    Ended(ExitReason),
}

/// Forks a reaper, which starts the command. Also returns the agent's ends of the command's streams.
pub fn start(
    guest: &Guest,
    setup: &LongLivedSetup,
    request: &SpawnRequest,
) -> Result<(CommandReaper, AgentStdio)> {
    let user = ActingUser::find(&guest.config, &setup.settings, request.user.as_deref())?;
    let command = build_command(setup, &user, request)?;
    let dir = user.resolve(request.cwd.as_deref().unwrap_or_default());
    if !dir.is_dir() {
        let message = format!("the working directory {:.200} does not exist", dir.to_string_lossy());
        bail!(GuestError::new(FailureKind::Invalid, message));
    }
    let mut confinement = setup.confinement(guest, user.ids)?;
    confinement.dir = Some(CString::new(dir.into_os_string().into_vec())?);
    confinement.has_terminal = matches!(request.stdio, StdioMode::Terminal(_));
    let (agent_stdio, stdio) = stdio::open(request.stdio, Some(user.ids))?;
    let process = ProcessSpec { command, stdio, confinement };

    let (reports, reaper_end) = IpcSocket::pair()?;
    let mut kept = process.descriptors();
    kept.push(reaper_end.as_raw_fd());
    let pid = fork_with_descriptors(Namespaces::empty(), &kept, || {
        // The agent sees the socket close if the reaper fails.
        let _ = start_and_reap(process, &reaper_end);
    })?;
    rustix::io::ioctl_fionbio(&reports, true)?;
    Ok((CommandReaper { pid, reports }, agent_stdio))
}

fn build_command(setup: &LongLivedSetup, user: &ActingUser, request: &SpawnRequest) -> Result<Command> {
    let (program, arguments) = request.argv.split_first().context("the command is empty")?;
    let mut command = Command::new(if program == "/bin/bash" { &setup.shell } else { program });
    command.env_clear();
    // On a terminal Python writes each line at once, and an interpreter sets its streams up itself.
    if matches!(request.stdio, StdioMode::Pipes { .. }) {
        command.env(spawn::PYTHON_UNBUFFERED, "1");
    }
    command.args(arguments).envs(&user.env).envs(&request.env);
    let is_login_shell = arguments.iter().take(2).any(|word| word == "-l");
    if is_login_shell && let Some(path) = request.env.get("PATH").or(user.env.get("PATH")) {
        command.env(LOGIN_PATH_VARIABLE, path);
    }
    Ok(command)
}

/// Runs in the reaper, and returns when no process of the command is left.
fn start_and_reap(process: ProcessSpec, reports: &IpcSocket) -> io::Result<()> {
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    // An older gVisor has no subreapers. There only its session marks an orphan as the command's.
    let _ = rustix::process::set_child_subreaper(Some(rustix::process::getpid()));
    let reaper = Reaper::new()?;
    let program = process.command.get_program().to_string_lossy().into_owned();
    let pid = match process.spawn() {
        Ok(spawned) => spawned.pid,
        Err(error) => {
            let is_missing = Errno::from_io_error(&error) == Some(Errno::NOENT);
            let kind = if is_missing { FailureKind::Image } else { FailureKind::Invalid };
            let message = format!("{program:.200} cannot be started there: {error}");
            return reports.send(&ReaperReport::FailedToStart { kind, message }, &[]);
        }
    };
    reports.send(&ReaperReport::Started { pid }, &[])?;
    while let Some(child) = reaper.next_to_end() {
        if child.pid == pid {
            // The agent may have lost interest, which is no reason to stop reaping.
            let _ = reports.send(&ReaperReport::Ended(spawn::exit_reason_of(child.status)), &[]);
        }
    }
    Ok(())
}
