//! The launcher, which forks containers of one image.
//!
//! It is PID 1 of namespaces that hold only the image, and every container's namespaces nest inside
//! them, so all containers end when the orchestrator does. It never sees a caller's data.

use std::fs;
use std::io::{Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use anyhow::{Context, Result};
use flashpan_confine::cgroup::Gauges;
use flashpan_confine::namespace::{self, Namespaces, Side};
use flashpan_confine::net::route::Interface;
use flashpan_confine::process::{Reaper, exit_forked};
use flashpan_confine::seccomp::{self, Filter};
use flashpan_confine::tube::Tube;
use flashpan_confine::{idmap, mount};
use flashpan_protocol::{Launch, LaunchResult, LauncherConfig, User};
use rustix::event::{PollFd, PollFlags};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};

use crate::guest::{Cgroup, Guest, Wall};
use crate::program::python::Parent;
use crate::scratch::Scratch;
use crate::server::Server;
use crate::{cell, program, root};

pub fn launcher() -> Result<u8> {
    let host = Tube::from_stdin()?;
    let private = Namespaces::NEWNS | Namespaces::NEWNET | Namespaces::NEWIPC | Namespaces::NEWUTS;
    namespace::enter_mapped(&host, private)?;
    let (config, _) = host.receive::<LauncherConfig>()?;

    root::enter_image(&config.tree)?;
    if let Side::Outside(code) = namespace::fork_init(&host)? {
        return Ok(code);
    }

    root::furnish_image()?;
    mount::pivot(".")?;
    let mut python = None;
    if config.filtered {
        Filter::inherited()?.install().context("installing the seccomp filter")?;
        python = Parent::start(&config.guest, None)?;
    }
    let reaper = Reaper::new()?;
    // Nothing of the host's may pass to a container, not even a pipe to its log.
    let null = fs::File::options().write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdout(&null)?;
    rustix::stdio::dup2_stderr(null)?;
    host.send(&(), &[])?;

    loop {
        let mut watched = [PollFd::new(&host, PollFlags::IN), PollFd::new(&reaper, PollFlags::IN)];
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, None))?;
        reaper.ended().for_each(drop);
        if watched[0].revents().is_empty() {
            continue;
        }
        let (launch, descriptors) = host.receive::<Launch>()?;
        let mut descriptors = descriptors.into_iter();
        let reply = Tube::from(descriptors.next().context("a launch came without its socket")?);
        match fork_container(config.single_id.then_some(config.guest.user)) {
            Ok(false) => {}
            Ok(true) => {
                drop((host, reaper));
                exit_forked(u8::from(contain(&config, &launch, python, reply, descriptors).is_err()));
            }
            Err(error) => refuse(&reply, &error),
        }
    }
}

fn refuse(reply: &Tube, error: &anyhow::Error) {
    // A host that has stopped waiting needs no answer.
    let _ = reply.send(&LaunchResult::Err(format!("{error:#}")), &[]);
}

/// Returns true in the child, once it has its ids. Where there is `only` one, it is given that name.
fn fork_container(only: Option<User>) -> Result<bool> {
    let (mut mapped, mut announce) = std::io::pipe()?;
    let Some(pid) = namespace::fork_into(namespace::CONTAINER).context("making namespaces")? else {
        drop(announce);
        return mapped.read_exact(&mut [0]).map(|()| true).or_else(|_| exit_forked(1));
    };
    let map = |id: Option<u32>| id.map_or(format!("0 0 {}", idmap::RANGE), |id| format!("{id} 0 1"));
    let (uid, gid) = only.map(|user| (user.uid, user.gid)).unzip();
    idmap::write_maps(pid.as_raw_pid().unsigned_abs(), &map(uid), &map(gid))?;
    announce.write_all(&[0])?;
    Ok(false)
}

/// The life of a container's PID 1.
fn contain(
    config: &LauncherConfig,
    launch: &Launch,
    python: Option<Parent>,
    reply: Tube,
    mut descriptors: impl Iterator<Item = OwnedFd>,
) -> Result<()> {
    let socket = descriptors.next().context("a launch came without the agent's socket")?;
    let network = fs::File::open("/proc/self/ns/net")?;
    let (guest, python) =
        build(config, launch, python, descriptors).inspect_err(|error| refuse(&reply, error))?;
    let scratch = guest.scratch.as_ref().context("no scratch space")?;
    reply.send(&LaunchResult::Ok(()), &[program::own_pidfd()?.as_fd(), scratch.as_fd(), network.as_fd()])?;
    drop((reply, network));
    if launch.cells {
        return cell::keep(guest, python, socket);
    }
    Server::new(guest, Reaper::new()?).serve_one(socket).map(drop)
}

/// Also returns the Python that its cells will have.
fn build(
    config: &LauncherConfig,
    launch: &Launch,
    python: Option<Parent>,
    mut descriptors: impl Iterator<Item = OwnedFd>,
) -> Result<(Guest, Option<Parent>)> {
    let gauges = launch.cgroup.then(|| Gauges::take(&mut descriptors)).transpose()?;
    let entrances = descriptors.map(|entrance| if launch.reopen { reopen(&entrance) } else { Ok(entrance) });
    let entrances = entrances.collect::<Result<_>>()?;
    let cgroup = gauges.map(|gauges| Cgroup { gauges, entrances });
    // In a namespace of its own the program would hold capabilities, and reach far more of the kernel.
    fs::write("/proc/sys/user/max_user_namespaces", "0").context("forbidding user namespaces")?;
    rustix::system::sethostname(root::HOSTNAME.as_bytes())?;
    Interface::LOOPBACK.up().context("starting the loopback interface")?;
    let pristine = (!config.filtered).then(mount::keep_copy).transpose()?;
    let scratch = Scratch::in_memory()?;
    if !launch.cells {
        root::enter_private(root::Wall::Container, &config.guest)?;
    }
    if config.single_id && config.guest.is_build {
        seccomp::pretend_to_change_ids()?;
    }

    let wall = Wall::Container { shares_uid: config.single_id, filtered: config.filtered };
    let mut guest = Guest::new(config.guest.clone(), wall, cgroup);
    (guest.scratch, guest.pristine) = (Some(scratch), pristine);
    // Consuming the parent closes its socket before any request is read.
    if launch.cells {
        return python.map(Parent::send_heir).transpose().map(|heir| (guest, heir));
    }
    guest.worker = python.map(|python| python.send_worker(namespace::CONTAINER, &guest)).transpose()?;
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    Ok((guest, None))
}

fn reopen(entrance: &OwnedFd) -> Result<OwnedFd> {
    let file = fs::File::options().write(true).open(format!("/proc/self/fd/{}", entrance.as_raw_fd()));
    Ok(file.context("opening the cgroup")?.into())
}
