//! Starting a program by `exec`.

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use flashpan_confine::namespace::Namespaces;
use flashpan_confine::process::Confinement;
use flashpan_protocol::{GuestConfig, Run, USER_ID, WORKSPACE};
use rustix::process::Resource;

use crate::guest::Guest;

const OPEN_FILES: u64 = 4096;

pub fn cold(guest: &Guest, run: &Run, [stdin, stdout, stderr]: [OwnedFd; 3]) -> Result<u32> {
    let (program, arguments) = run.argv.split_first().context("the command is empty")?;
    let mut command = command(&guest.config, program)?;
    command.args(arguments).envs(&run.env).stdin(stdin).stdout(stdout).stderr(stderr);

    let mut rlimits = rlimits(run.limits.stack_bytes);
    rlimits.extend(process_rlimit(guest, run).map(|count| (Resource::Nproc, count, count)));
    let cgroup = guest.entrances().iter().map(OwnedFd::try_clone).collect::<Result<_, _>>()?;
    Confinement { cgroup, namespaces: Some(Namespaces::NEWCGROUP), rlimits, user: Some(USER_ID) }
        .apply_to(&mut command);
    Ok(command.spawn().with_context(|| format!("starting {program}"))?.id())
}

/// A command with the image's environment. The image's `PATH` finds it, whatever a request sets.
pub fn command(config: &GuestConfig, program: &str) -> Result<Command> {
    let path = config.env.get("PATH").map_or("", String::as_str);
    let found: Option<PathBuf> =
        std::env::split_paths(path).map(|dir| dir.join(program)).find(|file| file.is_file());
    let mut command = Command::new(found.with_context(|| format!("the image has no {program}"))?);
    command.env_clear().envs(&config.env).current_dir(WORKSPACE);
    Ok(command)
}

pub fn rlimits(stack_bytes: u64) -> Vec<(Resource, u64, u64)> {
    let fixed =
        |resource, wanted: u64| (resource, wanted.min(ceiling(resource)), wanted.min(ceiling(resource)));
    vec![
        // A limit of exactly 1 also keeps the kernel from piping a dump to the host's crash handler.
        fixed(Resource::Core, 1),
        fixed(Resource::Nofile, OPEN_FILES),
        // Programs often raise this for themselves, and the memory limit bounds it anyway.
        (Resource::Stack, stack_bytes, ceiling(Resource::Stack)),
    ]
}

/// The process limit, where there is no cgroup to hold it.
pub fn process_rlimit(guest: &Guest, run: &Run) -> Option<u64> {
    let wanted = u64::from(run.limits.processes) + u64::from(guest.shares_uid);
    guest.cgroup.is_none().then(|| wanted.min(ceiling(Resource::Nproc)))
}

fn ceiling(resource: Resource) -> u64 {
    rustix::process::getrlimit(resource).maximum.unwrap_or(u64::MAX)
}
