//! This role supervises a program that runs on the host, for the `process` and `none` tiers.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use flashpan_confine::cgroup::CgroupCounters;
use flashpan_confine::ipc::IpcSocket;
use flashpan_protocol::{GuestPath, ProcessConfig, ShareEntry};
use rustix::process::DumpableBehavior;

use crate::guest::{Guest, GuestIsolation, HostGuest, ProgramCgroup};
use crate::rootfs::scratch::ScratchSpace;
use crate::server;
use crate::sys::files;
use crate::transfer::upload::FileUpload;

/// Sets up the sandbox's directory, serves the host until it hangs up, and removes the directory.
pub fn supervise() -> Result<u8> {
    let (config, descriptors) = IpcSocket::from_stdin()?.receive::<ProcessConfig>()?;
    let mut descriptors = descriptors.into_iter();
    let host_socket = descriptors.next().context("the agent's socket is missing")?;
    let mut cgroup = None;
    if config.cgroup {
        let gauges = CgroupCounters::from_descriptors(&mut descriptors)?;
        cgroup = Some(ProgramCgroup { gauges, procs_files: descriptors.collect() });
    }

    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    if config.user.is_some() {
        rustix::thread::set_thread_groups(&[]).context("dropping groups")?;
    }
    let dir = config.dir.clone();
    let guest = create_sandbox_dirs(config, cgroup)?;
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;

    let served = server::serve_socket(guest, host_socket);
    // The agent does this so that nothing is left even if the orchestrator was killed.
    remove_sandbox_dir(&dir)?;
    served?;
    Ok(0)
}

/// Creates the program's own directories, and returns the sandbox that they make up.
fn create_sandbox_dirs(config: ProcessConfig, cgroup: Option<ProgramCgroup>) -> Result<Guest> {
    let mut guest_config = config.guest;
    for (variable, name) in HostGuest::PRIVATE_DIRS {
        guest_config.env.insert(variable.into(), config.dir.join(name).display().to_string());
    }
    let host = HostGuest {
        dir: config.dir.clone(),
        is_confined: config.confined,
        uid: config.user,
        hidden_paths: config.hidden,
    };
    fs::create_dir(host.shared_memory_dir())?;
    fs::set_permissions(host.shared_memory_dir(), Permissions::from_mode(0o700))?;

    let mut guest = Guest::new(guest_config, GuestIsolation::Host(host), cgroup);
    for name in HostGuest::PRIVATE_DIRS.map(|(_, name)| name).into_iter().chain(["workspace"]) {
        FileUpload::create(&guest, &GuestPath::new(&format!("/{name}"))?, &ShareEntry::Dir { mode: 0o700 })?;
    }
    guest.scratch = Some(ScratchSpace::presized(&config.dir)?);
    Ok(guest)
}

fn remove_sandbox_dir(dir: &Path) -> Result<()> {
    // The program may have taken away the permissions of some directories. The removal reports what remains.
    let _ = files::walk(dir, usize::MAX, |path, metadata| {
        if metadata.is_dir() {
            let _ = fs::set_permissions(path, Permissions::from_mode(0o700));
        }
    });
    Ok(fs::remove_dir_all(dir)?)
}
