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
    let at_most = |resource, wanted: u64| {
        let value = rustix::process::getrlimit(resource).maximum.map_or(wanted, |hard| hard.min(wanted));
        (resource, value, value)
    };
    // A core limit of exactly 1 also keeps the kernel from piping a dump to the host's crash handler.
    vec![
        at_most(Resource::Core, 1),
        at_most(Resource::Nofile, OPEN_FILES),
        (Resource::Stack, stack_bytes, stack_bytes),
    ]
}

/// The process limit, where there is no cgroup to hold it.
pub fn process_rlimit(guest: &Guest, run: &Run) -> Option<u64> {
    guest.cgroup.is_none().then(|| u64::from(run.limits.processes) + u64::from(guest.shares_uid))
}
