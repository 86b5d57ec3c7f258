//! Starting a command under a reaper of its own. Whatever it starts stays below that, however it detaches itself,
//! and so can be ended with it.

use std::ffi::CString;
use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use flashpan_confine::namespace::Namespaces;
use flashpan_confine::process::{Reaper, fork_apart};
use flashpan_confine::tube::Tube;
use flashpan_protocol::resident::{Size, Spawn, Wiring};
use flashpan_protocol::{Blame, Ending, Stream, User};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{DumpableBehavior, Pid, Signal};
use rustix::pty::OpenptFlags;
use rustix::termios::Winsize;
use serde::{Deserialize, Serialize};

use super::house::{House, KEPT_PATH};
use crate::census::census;
use crate::fault::Fault;
use crate::guest::Guest;
use crate::program::{self, pipe};
use crate::upload::give;

const KILLING: Duration = Duration::from_secs(2);

#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    Started(u32),
    Failed(Blame, String),
    Ended(Ending),
}

#[derive(Debug)]
pub struct Started {
    pub shepherd: u32,
    pub reports: Tube,
    pub input: Option<OwnedFd>,
    pub outputs: Vec<(Stream, OwnedFd)>,
}

pub fn start(guest: &Guest, house: &House, spawn: &Spawn) -> Result<Started> {
    let tenant = house.tenant(guest, spawn.user.as_deref())?;
    let (program, arguments) = spawn.argv.split_first().context("the command is empty")?;
    let dir = tenant.locate(spawn.cwd.as_deref().unwrap_or_default());
    ensure!(
        dir.is_dir(),
        Fault(Blame::Invalid, format!("the working directory {:.200} does not exist", dir.to_string_lossy()))
    );
    let mut command = Command::new(if program == "/bin/bash" { &house.shell } else { program });
    command.args(arguments).env_clear().envs(&tenant.env).envs(&spawn.env);
    if arguments.iter().take(2).any(|word| word == "-l") {
        command.envs(spawn.env.get("PATH").or(tenant.env.get("PATH")).map(|path| (KEPT_PATH, path)));
    }
    let mut confinement = house.confinement(guest, tenant.user)?;
    confinement.dir = Some(CString::new(dir.into_os_string().into_vec())?);
    confinement.has_terminal = matches!(spawn.wiring, Wiring::Terminal(_));
    let (input, outputs, streams) = wire(spawn.wiring, tenant.user)?;
    let (reports, theirs) = Tube::pair()?;
    let used = streams.iter().chain(&confinement.cgroup).chain(&confinement.landlock);
    let kept: Vec<_> = used.map(AsRawFd::as_raw_fd).chain([theirs.as_raw_fd()]).collect();
    let [stdin, stdout, stderr] = streams;
    confinement.apply_to(command.stdin(stdin).stdout(stdout).stderr(stderr));
    // The agent may have lost interest, which is no reason to stop reaping.
    let shepherd = fork_apart(Namespaces::empty(), &kept, || drop(tend(command, &theirs)))?;
    for ours in input.iter().chain(outputs.iter().map(|(_, output)| output)) {
        rustix::io::ioctl_fionbio(ours, true)?;
    }
    rustix::io::ioctl_fionbio(&reports, true)?;
    Ok(Started { shepherd, reports, input, outputs })
}

fn tend(mut command: Command, reports: &Tube) -> std::io::Result<()> {
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    // An older gVisor cannot, and there only its session marks what has been orphaned.
    let _ = rustix::process::set_child_subreaper(Some(rustix::process::getpid()));
    let (reaper, program) = (Reaper::new()?, command.get_program().to_string_lossy().into_owned());
    let leader = match command.spawn() {
        Ok(child) => child.id(),
        Err(error) => {
            let blame = if Errno::from_io_error(&error) == Some(Errno::NOENT) {
                Blame::Image
            } else {
                Blame::Invalid
            };
            return reports.send(
                &Report::Failed(blame, format!("{program:.200} cannot be started there: {error}")),
                &[],
            );
        }
    };
    drop(command);
    reports.send(&Report::Started(leader), &[])?;
    for child in std::iter::from_fn(|| reaper.next_to_end()).filter(|child| child.pid == leader) {
        let _ = reports.send(&Report::Ended(program::ending(child.status)), &[]);
    }
    Ok(())
}

/// The agent's end of the input and of the outputs, and the command's three streams.
type Wires = (Option<OwnedFd>, Vec<(Stream, OwnedFd)>, [OwnedFd; 3]);

fn wire(wiring: Wiring, user: User) -> Result<Wires> {
    let (stdin, input) = match wiring {
        Wiring::Terminal(size) => return terminal(size, user),
        Wiring::Pipes { input: false } => (File::open("/dev/null")?.into(), None),
        Wiring::Pipes { input: true } => pipe(Some(user)).map(|(theirs, ours)| (theirs, Some(ours)))?,
        Wiring::Interpreter => UnixStream::pair().map(|(theirs, ours)| (theirs.into(), Some(ours.into())))?,
    };
    let ((output, stdout), (errors, stderr)) = (pipe(Some(user))?, pipe(Some(user))?);
    Ok((input, vec![(Stream::Main, output), (Stream::Stderr, errors)], [stdin, stdout, stderr]))
}

fn terminal(size: Size, user: User) -> Result<Wires> {
    let ours = rustix::pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)
        .context(Fault(Blame::Busy, "the sandbox has no terminal left; close one".into()))?;
    rustix::pty::unlockpt(&ours)?;
    resize(&ours, size)?;
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let theirs = rustix::fs::open(rustix::pty::ptsname(&ours, Vec::new())?, flags, Mode::empty())?;
    give(Some(user), &theirs)?;
    Ok((
        Some(ours.try_clone()?),
        vec![(Stream::Main, ours)],
        [theirs.try_clone()?, theirs.try_clone()?, theirs],
    ))
}

pub fn resize(terminal: &OwnedFd, Size { cols, rows }: Size) -> rustix::io::Result<()> {
    rustix::termios::tcsetwinsize(
        terminal,
        Winsize { ws_col: cols, ws_row: rows, ws_xpixel: 0, ws_ypixel: 0 },
    )
}

/// It may have ended already.
pub fn send(pid: u32, signal: Signal) {
    let _ = Pid::from_raw(pid.cast_signed()).map(|pid| rustix::process::kill_process(pid, signal));
}

/// All that a command has started.
#[derive(Debug, Clone, Copy)]
pub struct Flock {
    /// Absent once it has gone, and its pid may be another's.
    pub shepherd: Option<u32>,
    pub session: u32,
}

impl Flock {
    /// Returns whether there was any.
    pub fn signal(self, guest: &Guest, signal: Signal) -> Result<bool> {
        let (mut found, mut others): (Vec<_>, Vec<_>) = census(guest)?
            .into_iter()
            .partition(|process| process.session == self.session || Some(process.parent) == self.shepherd);
        let mut next = 0;
        while let Some(parent) = found.get(next).map(|process| process.pid) {
            found.extend(others.extract_if(.., |process| process.parent == parent));
            next += 1;
        }
        found.iter().for_each(|process| send(process.pid, signal));
        // Only the agent can reap its own, and it is busy here.
        Ok(found.iter().any(|process| process.parent != 1))
    }

    /// Goes on until they have all been reaped, since one may fork between the look and the signal.
    pub fn kill(self, guest: &Guest) -> Result<()> {
        let started = Instant::now();
        while self.signal(guest, Signal::KILL)? && started.elapsed() < KILLING {
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }
}
