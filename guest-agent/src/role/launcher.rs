//! The launcher forks one tenant's containers of one image.
//!
//! It is PID 1 of namespaces that hold only the image. Every container's namespaces nest inside those, so all
//! containers end when the orchestrator does. The launcher never sees a caller's data.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use anyhow::{Context, Result};
use flashpan_confine::cgroup::CgroupCounters;
use flashpan_confine::ipc::IpcSocket;
use flashpan_confine::namespace::{self, ForkSide};
use flashpan_confine::net::route::Interface;
use flashpan_confine::process::{Reaper, exit_forked};
use flashpan_confine::seccomp::{self, SyscallFilter};
use flashpan_confine::{idmap, mount};
use flashpan_protocol::{LaunchRequest, LaunchResult, LauncherConfig};
use rustix::event::{PollFd, PollFlags};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};

use super::{namespaces, tenant};
use crate::cell_spawner::CellSpawner;
use crate::guest::{Guest, GuestIsolation, ProgramCgroup};
use crate::python::zygote::{PythonZygote, WorkerPlacement};
use crate::rootfs::private::{self, RootKind};
use crate::rootfs::scratch::ScratchSpace;
use crate::rootfs::{etc, shared};
use crate::server;
use crate::sys::signal::own_pidfd;

/// Enters the image, then forks a container for each of the host's messages.
pub fn serve() -> Result<u8> {
    let host = IpcSocket::from_stdin()?;
    let image_mount = tenant::enter(&host)?;
    let (config, _) = host.receive::<LauncherConfig>()?;

    shared::enter_image(&config.tree, image_mount)?;
    if let ForkSide::Outside(code) = namespace::fork_init(&host)? {
        return Ok(code);
    }

    shared::mount_system_dirs()?;
    mount::pivot(".")?;
    let mut zygotes = Zygotes::default();
    if config.inherits_filter {
        SyscallFilter::inherited()?.install().context("installing the seccomp filter")?;
        zygotes.plain = PythonZygote::start_without_harness(&config.guest)?;
    }
    let reaper = Reaper::new()?;
    // Nothing of the host's may pass to a container, not even a pipe to its log.
    let null = File::options().write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdout(&null)?;
    rustix::stdio::dup2_stderr(null)?;
    host.send(&(), &[])?;

    loop {
        let mut polled = [PollFd::new(&host, PollFlags::IN), PollFd::new(&reaper, PollFlags::IN)];
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut polled, None))?;
        for _container in reaper.ended() {}
        if polled[0].revents().is_empty() {
            continue;
        }
        let (launch, descriptors) = host.receive::<LaunchRequest>()?;
        let mut descriptors = descriptors.into_iter();
        let reply = IpcSocket::from(descriptors.next().context("a launch came without its socket")?);
        match zygotes.prepare_for(&launch).and_then(|()| fork_container(&config)) {
            Ok(LaunchSide::Launcher) => {}
            Ok(LaunchSide::Container) => {
                drop(host);
                drop(reaper);
                let zygote = zygotes.into_zygote_for(&launch);
                let served = serve_container(&config, &launch, zygote, reply, descriptors);
                exit_forked(u8::from(served.is_err()));
            }
            Err(error) => report_failure(&reply, &error),
        }
    }
}

/// `Zygotes` are the launcher's preloaded interpreters, if the image has any.
#[derive(Default)]
struct Zygotes {
    plain: Option<PythonZygote>,
    /// Only cells need the harness, which would make every other fork dearer.
    with_harness: Option<PythonZygote>,
}

impl Zygotes {
    /// Forks the zygote that has the harness, if this is the first launch to need it.
    fn prepare_for(&mut self, launch: &LaunchRequest) -> Result<()> {
        if launch.cells && self.with_harness.is_none() {
            self.with_harness = self.plain.as_ref().map(PythonZygote::fork_with_harness).transpose()?;
        }
        Ok(())
    }

    /// Returns the zygote that serves this launch, and closes the other's socket.
    fn into_zygote_for(self, launch: &LaunchRequest) -> Option<PythonZygote> {
        if launch.cells { self.with_harness } else { self.plain }
    }
}

fn report_failure(reply: &IpcSocket, error: &anyhow::Error) {
    // A host that has stopped waiting needs no answer.
    let _ = reply.send(&LaunchResult::Err(format!("{error:#}")), &[]);
}

/// A `LaunchSide` says which process [`fork_container`] has returned in.
enum LaunchSide {
    Launcher,
    Container,
}

/// Forks into a container's namespaces. The child returns once its id maps have been written.
fn fork_container(config: &LauncherConfig) -> Result<LaunchSide> {
    let (mut mapped_reader, mut mapped_writer) = std::io::pipe()?;
    let Some(pid) = namespace::fork_into(namespace::CONTAINER).context("making namespaces")? else {
        drop(mapped_writer);
        if mapped_reader.read_exact(&mut [0]).is_err() {
            exit_forked(1);
        }
        return Ok(LaunchSide::Container);
    };
    // Where there is only one id, the container sees it as its user's.
    let id_map = |own_id: u32| {
        if config.single_id { format!("{own_id} 0 1") } else { format!("0 0 {}", idmap::RANGE_SIZE) }
    };
    let user = config.guest.user;
    idmap::write_maps(pid.as_raw_pid().unsigned_abs(), &id_map(user.uid), &id_map(user.gid))?;
    mapped_writer.write_all(&[0])?;
    Ok(LaunchSide::Launcher)
}

/// Runs as a container's PID 1: builds the container, reports that on `reply`, and serves the host.
fn serve_container(
    config: &LauncherConfig,
    launch: &LaunchRequest,
    zygote: Option<PythonZygote>,
    reply: IpcSocket,
    mut descriptors: impl Iterator<Item = OwnedFd>,
) -> Result<()> {
    let host_socket = descriptors.next().context("a launch came without the agent's socket")?;
    let network = File::open("/proc/self/ns/net")?;
    let BuiltContainer { guest, cell_zygote } = build_container(config, launch, zygote, descriptors)
        .inspect_err(|error| report_failure(&reply, error))?;
    let scratch = guest.scratch.as_ref().context("no scratch space")?;
    reply.send(&LaunchResult::Ok(()), &[own_pidfd()?.as_fd(), scratch.as_fd(), network.as_fd()])?;
    drop(reply);
    drop(network);
    if launch.cells {
        return CellSpawner { sandbox: guest, zygote: cell_zygote, host_socket }.run();
    }
    server::serve_socket(guest, host_socket)?;
    Ok(())
}

struct BuiltContainer {
    guest: Guest,
    /// The container's own zygote, if the container is made for cells.
    cell_zygote: Option<PythonZygote>,
}

fn build_container(
    config: &LauncherConfig,
    launch: &LaunchRequest,
    launcher_zygote: Option<PythonZygote>,
    cgroup_files: impl Iterator<Item = OwnedFd>,
) -> Result<BuiltContainer> {
    let cgroup = if launch.cgroup { Some(take_cgroup(launch, cgroup_files)?) } else { None };
    namespaces::forbid_user_namespaces()?;
    rustix::system::sethostname(etc::HOSTNAME.as_bytes())?;
    Interface::LOOPBACK.up().context("starting the loopback interface")?;
    // A container without the default filter may become a long-lived sandbox, which has nested cells.
    let shared_root_mounts = if config.inherits_filter { None } else { Some(mount::copy_namespace()?) };
    let scratch = ScratchSpace::in_memory()?;
    if !launch.cells {
        private::enter(RootKind::Container, &config.guest)?;
    }
    if config.single_id && config.guest.is_build {
        seccomp::pretend_to_change_ids()?;
    }

    let isolation = GuestIsolation::Container {
        shares_uid: config.single_id,
        has_default_filter: config.inherits_filter,
    };
    let mut guest = Guest::new(config.guest.clone(), isolation, cgroup);
    guest.scratch = Some(scratch);
    guest.shared_root_mounts = shared_root_mounts;
    // Either branch consumes the launcher's zygote, and so closes its socket before any request is read.
    if launch.cells {
        let cell_zygote = launcher_zygote.map(PythonZygote::fork_into_container).transpose()?;
        return Ok(BuiltContainer { guest, cell_zygote });
    }
    if let Some(zygote) = launcher_zygote {
        guest.idle_worker = Some(guest.fork_worker(&zygote, WorkerPlacement::Container)?);
    }
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    Ok(BuiltContainer { guest, cell_zygote: None })
}

fn take_cgroup(launch: &LaunchRequest, mut files: impl Iterator<Item = OwnedFd>) -> Result<ProgramCgroup> {
    let gauges = CgroupCounters::from_descriptors(&mut files)?;
    let procs_files = files.map(|file| if launch.reopen { reopen(&file) } else { Ok(file) });
    Ok(ProgramCgroup { gauges, procs_files: procs_files.collect::<Result<_>>()? })
}

/// Opens a cgroup's file anew, since on cgroup v1 it admits only the uid that opened it.
fn reopen(file: &OwnedFd) -> Result<OwnedFd> {
    let reopened = File::options().write(true).open(format!("/proc/self/fd/{}", file.as_raw_fd()));
    Ok(reopened.context("opening the cgroup")?.into())
}
