//! Starting a program by `exec`.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, anyhow};
use flashpan_confine::namespace::Namespaces;
use flashpan_confine::process::Confinement;
use flashpan_confine::seccomp::Filter;
use flashpan_protocol::{GuestConfig, GuestLimits, GuestPath, Run};
use rustix::io::Errno;
use rustix::process::Resource;

use super::seal::{self, Seal};
use crate::fault::{lacking, misfit};
use crate::guest::{Guest, Wall};
use crate::wall::process::Host;

const OPEN_FILES: u64 = 4096;

/// Returns the program's pid, and its filter's listener if it has one.
pub fn cold(
    guest: &Guest,
    run: &Run,
    seal: &mut Seal,
    [stdin, stdout, stderr]: [OwnedFd; 3],
) -> Result<(u32, Option<OwnedFd>)> {
    let (program, arguments) = run.argv.split_first().context("the command is empty")?;
    let is_altered = !run.restrictions.blocked.is_empty() || !run.restrictions.copied.is_empty();
    let blame = |error: std::io::Error| match Errno::from_io_error(&error) {
        _ if is_altered => {
            anyhow!(misfit(format!(
                "starting {program}: {error}; a share or `blocked` may be hiding what it needs"
            )))
        }
        Some(Errno::NOENT | Errno::ACCESS | Errno::NOEXEC | Errno::NOTDIR | Errno::LOOP | Errno::LIBBAD) => {
            anyhow!(lacking(format!("{program} cannot be started ({error})")))
        }
        _ => anyhow!(error).context(format!("starting {program}")),
    };
    let mut command =
        command(&guest.config, &locate(guest, program).ok_or_else(|| blame(Errno::NOENT.into()))?);
    command.args(arguments).envs(&run.env).stdin(stdin).stdout(stdout).stderr(stderr);
    command.current_dir(guest.locate(&GuestPath::workspace()));

    let mut rlimits = rlimits(run.limits.stack_bytes);
    rlimits.extend(process_rlimit(guest, &run.limits).map(|count| (Resource::Nproc, count, count)));
    if let Wall::Host(_) = guest.wall {
        rlimits.push(fixed(Resource::Fsize, run.limits.disk_bytes));
    }
    let confinement = Confinement {
        cgroup: guest.entrances().iter().map(OwnedFd::try_clone).collect::<Result<_, _>>()?,
        namespaces: matches!(guest.wall, Wall::Container { .. } | Wall::Vm(_))
            .then_some(Namespaces::NEWCGROUP),
        rlimits,
        label: seal::label_on_exec(&guest.config),
        user: guest.user().map(|user| (user.uid, user.gid)),
        installs: guest.config.is_build && guest.config.user.uid == 0,
        may_gain: guest.lets_steps_gain(),
        landlock: seal.landlock.take(),
        filter: seal.filter(matches!(guest.wall, Wall::Container { filtered: true, .. }))?,
        ..Confinement::default()
    };
    let started = if confinement.filter.as_ref().is_some_and(Filter::listens) {
        confinement.spawn_watched(command).map(|(pid, listener)| (pid, Some(listener)))
    } else {
        confinement.apply_to(&mut command);
        command.spawn().map(|child| (child.id(), None))
    };
    started.map_err(blame)
}

/// Refuses a run whose program the image lacks, unless it has the fallback.
pub fn settle_command(guest: &Guest, run: &mut Run) -> Result<()> {
    let program = run.argv.first_mut().context("the command is empty")?;
    let is_loaded = (guest.worker.is_some() || guest.cells_python().is_some())
        && guest.config.python.as_ref().is_some_and(|python| python.program == *program);
    if is_loaded || locate(guest, program).is_some() {
        return Ok(());
    }
    let fallback = run.fallback.take().filter(|fallback| locate(guest, fallback).is_some());
    *program = fallback.with_context(|| lacking(format!("there is no {program}")))?;
    Ok(())
}

fn locate(guest: &Guest, program: &str) -> Option<PathBuf> {
    match program.contains('/') {
        true => Some(guest.locate(&GuestPath::workspace()).join(program).components().collect::<PathBuf>())
            .filter(|file| file.is_file()),
        false => find(&guest.config, program),
    }
}

/// The image's `PATH` finds it, whatever a request sets.
pub fn find(config: &GuestConfig, program: &str) -> Option<PathBuf> {
    std::env::split_paths(config.env.get("PATH")?).map(|dir| dir.join(program)).find(|file| file.is_file())
}

/// A command with the image's environment.
pub fn command(config: &GuestConfig, program: &Path) -> Command {
    let mut command = Command::new(program);
    command.env_clear().envs(&config.env).current_dir(&config.workspace);
    command
}

fn fixed(resource: Resource, wanted: u64) -> (Resource, u64, u64) {
    (resource, wanted.min(ceiling(resource)), wanted.min(ceiling(resource)))
}

pub fn rlimits(stack_bytes: u64) -> Vec<(Resource, u64, u64)> {
    vec![
        // A limit of exactly 1 also keeps the kernel from piping a dump to the host's crash handler.
        fixed(Resource::Core, 1),
        fixed(Resource::Nofile, OPEN_FILES),
        // Programs often raise this for themselves, and the memory limit bounds it anyway.
        (Resource::Stack, stack_bytes, ceiling(Resource::Stack)),
    ]
}

/// The process limit, where there is no cgroup to hold it.
pub fn process_rlimit(guest: &Guest, limits: &GuestLimits) -> Option<u64> {
    if guest.cgroup.is_some() {
        return None;
    }
    let others = match &guest.wall {
        Wall::Container { shares_uid, .. } => u64::from(*shares_uid),
        // The limit counts all of this user's tasks, so here it is only a bound, and the meter holds the rest.
        Wall::Host(Host { user: None, .. }) => tasks_on_host().unwrap_or(0),
        _ => 0,
    };
    Some((u64::from(limits.processes) + others).min(ceiling(Resource::Nproc)))
}

fn tasks_on_host() -> Option<u64> {
    std::fs::read_to_string("/proc/loadavg").ok()?.split(['/', ' ']).nth(4)?.parse().ok()
}

fn ceiling(resource: Resource) -> u64 {
    rustix::process::getrlimit(resource).maximum.unwrap_or(u64::MAX)
}
