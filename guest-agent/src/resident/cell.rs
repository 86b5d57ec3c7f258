//! Cells that the sandbox's own code asks for: a fresh copy of the image, with none of the sandbox's files, variables,
//! processes or network. The request is read only once every privilege has been given up.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::fd::{AsRawFd, OwnedFd};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use flashpan_confine::mount;
use flashpan_confine::namespace::{self, CELL, Namespaces};
use flashpan_confine::net::route::Interface;
use flashpan_confine::process::{Confinement, Reaper, assume, fork_apart};
use flashpan_confine::tube::Tube;
use flashpan_protocol::{GuestConfig, Restrictions, User};
use rustix::event::{PollFd, PollFlags};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::{DumpableBehavior, Pid, Resource, set_dumpable_behavior};
use serde::{Deserialize, Serialize};

use super::house::House;
use crate::guest::{Guest, Wall};
use crate::program::{self, mounts};
use crate::root;
use crate::scratch::Scratch;

const MAX_CELLS: u32 = 16;
const DISK_BYTES: u64 = 64 << 20;
const PROCESSES: u64 = 64;
/// Each cell has the next lower uid, and so a limit on processes of its own.
const NOBODY: u32 = 65534;
/// A process may raise this for itself, and so only offer to go first.
pub const FIRST_TO_GO: &str = "1000";

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Order {
    argv: Vec<String>,
    #[serde(default)]
    env: BTreeMap<String, String>,
    timeout: f64,
}

#[derive(Debug, Serialize)]
struct Outcome {
    exit_code: Option<u8>,
    signal: Option<u8>,
    timed_out: bool,
}

#[derive(Debug)]
pub struct Cells {
    listener: OwnedFd,
    /// Each with its uid.
    running: Vec<(u32, u32)>,
}

impl Cells {
    /// An abstract name belongs to the network namespace, so no cell can ask for another.
    pub fn open() -> Result<Cells> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let listener = rustix::net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
        rustix::net::bind(&listener, &SocketAddrUnix::new_abstract_name(b"flashpan-cell")?)?;
        rustix::net::listen(&listener, 64)?;
        Ok(Cells { listener, running: Vec::new() })
    }

    pub fn interest(&self) -> PollFd<'_> {
        PollFd::new(&self.listener, PollFlags::IN)
    }

    pub fn admit(&mut self, guest: &Guest, house: &House) {
        let Ok(client) = rustix::net::accept_with(&self.listener, SocketFlags::CLOEXEC).map(Tube::from)
        else {
            return;
        };
        let is_alive = |pid: Pid| rustix::process::test_kill_process(pid).is_ok();
        self.running.retain(|(pid, _)| Pid::from_raw(pid.cast_signed()).is_some_and(is_alive));
        match self.start(guest, house, &client) {
            Ok(cell) => self.running.push(cell),
            Err(error) => answer(&client, Err(error)),
        }
    }

    fn start(&self, guest: &Guest, house: &House, client: &Tube) -> Result<(u32, u32)> {
        let uid = (0..MAX_CELLS)
            .map(|slot| NOBODY - slot)
            .find(|uid| self.running.iter().all(|(_, taken)| taken != uid));
        let uid = uid.with_context(|| format!("{MAX_CELLS} cells are running already; wait for one"))?;
        let pristine = guest.pristine.as_ref().context("this sandbox has no cells")?;
        let kept: Vec<_> = guest
            .entrances()
            .iter()
            .chain([pristine])
            .map(AsRawFd::as_raw_fd)
            .chain([client.as_raw_fd()])
            .collect();
        let pid = fork_apart(CELL | Namespaces::NEWNET, &kept, || {
            answer(
                client,
                build(guest, house, pristine, uid).and_then(|(config, seal)| run(client, &config, seal)),
            );
        })?;
        Ok((pid, uid))
    }
}

/// The client may have gone.
fn answer(client: &Tube, outcome: Result<Outcome>) {
    let _ = client.send(&outcome.map_err(|error| format!("{error:#}")), &[]);
}

fn build(guest: &Guest, house: &House, pristine: &OwnedFd, uid: u32) -> Result<(GuestConfig, Confinement)> {
    let shares_uid = matches!(guest.wall, Wall::Container { shares_uid: true, .. });
    let user = if shares_uid { guest.config.user } else { User::both(uid) };
    let config = GuestConfig { user, ..guest.config.clone() };
    let mut seal = house.confinement(guest, user)?;
    // From here on it takes from the sandbox's limits, and is the first to go when memory runs out.
    for entrance in std::mem::take(&mut seal.cgroup) {
        rustix::io::write(entrance, b"0")?;
    }
    mount::enter(pristine)?;
    namespace::unshare(Namespaces::NEWNS | Namespaces::NEWCGROUP)?;
    Scratch::in_memory()?.limit(DISK_BYTES)?;
    root::enter_private(
        if matches!(guest.wall, Wall::Vm(_)) { root::Wall::Vm } else { root::Wall::Container },
        &config,
    )?;
    // The file is closed to a process that cannot be dumped. Its capabilities keep others out meanwhile.
    set_dumpable_behavior(DumpableBehavior::Dumpable)?;
    fs::write("/proc/self/oom_score_adj", FIRST_TO_GO)?;
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    Interface::LOOPBACK.up()?;
    let Restrictions { blocked, read_only_root, .. } = house.settings.restrictions.clone();
    mounts::restrict(guest, &Restrictions { blocked, read_only_root, ..Restrictions::default() }, None)?;
    seal.rlimits.extend((!shares_uid).then_some((Resource::Nproc, PROCESSES, PROCESSES)));
    assume((user.uid, user.gid), false)?;
    Ok((config, Confinement { namespaces: None, user: None, may_gain: false, ..seal }))
}

fn run(client: &Tube, config: &GuestConfig, seal: Confinement) -> Result<Outcome> {
    let (order, descriptors) = client.receive::<Order>().context("reading the request")?;
    let [stdin, stdout, stderr, files] =
        descriptors.try_into().map_err(|_| anyhow!("send three streams and an archive with the request"))?;
    let time = Duration::try_from_secs_f64(order.timeout).ok().filter(|time| time.as_secs() <= 86400);
    let time = time.context("`timeout` must be from 0 to 86400 seconds")?;
    tar::Archive::new(File::from(files)).unpack(&config.workspace).context("unpacking the files")?;
    let (program, arguments) = order.argv.split_first().context("the command is empty")?;
    let mut command = program::spawn::command(config, program.as_ref());
    seal.apply_to(command.args(arguments).envs(&order.env).stdin(stdin).stdout(stdout).stderr(stderr));
    let (reaper, deadline) = (Reaper::new()?, Instant::now() + time);
    let leader = Command::spawn(&mut command).with_context(|| format!("starting {program:.200}"))?.id();
    drop(command);
    // This is the cell's init, so returning ends all that is in it.
    loop {
        if let Some(child) = reaper.ended().find(|child| child.pid == leader) {
            let (exit_code, signal) = program::ending(child.status).parts();
            return Ok(Outcome { exit_code, signal, timed_out: false });
        }
        let mut watched = [PollFd::new(client, PollFlags::RDHUP), PollFd::new(&reaper, PollFlags::IN)];
        let left = deadline.saturating_duration_since(Instant::now()).try_into()?;
        if rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, Some(&left)))? == 0 {
            return Ok(Outcome { exit_code: None, signal: Some(9), timed_out: true });
        }
        ensure!(watched[0].revents().is_empty(), "the caller has gone");
    }
}
