//! A nested cell is one that the sandbox's own code asks for. It is a fresh copy of the image, with none of
//! the sandbox's files, variables, processes or network, and it runs one command.
//!
//! The request is read only once every privilege has been given up.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use flashpan_confine::ipc::IpcSocket;
use flashpan_confine::process::{Confinement, Reaper, become_user, fork_with_descriptors};
use flashpan_protocol::{GuestConfig, Restrictions, User};
use rustix::event::{PollFd, PollFlags};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::Resource;
use serde::{Deserialize, Serialize};

use super::setup::LongLivedSetup;
use crate::cell::CellSpec;
use crate::guest::{Guest, GuestIsolation};
use crate::spawn::stdio::ChildStdio;
use crate::spawn::{self, ProcessSpec};
use crate::sys::signal;

const MAX_CELLS: u32 = 16;
const CELL_DISK_BYTES: u64 = 64 << 20;
const CELL_PROCESSES: u64 = 64;
const MAX_TIMEOUT_SECONDS: u64 = 86400;
/// The cells' uids count down from this one. With a uid of its own, each cell has its own limit on processes.
const FIRST_CELL_UID: u32 = 65534;

/// A `NestedCellRequest` is the client's message. Its descriptors are three streams and a tar of files.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct NestedCellRequest {
    argv: Vec<String>,
    #[serde(default)]
    env: BTreeMap<String, String>,
    /// The time limit in seconds.
    timeout: f64,
}

/// A `NestedCellExit` is the answer to the client.
#[derive(Debug, Serialize)]
struct NestedCellExit {
    exit_code: Option<u8>,
    signal: Option<u8>,
    timed_out: bool,
}

/// A `NestedCellListener` forks a nested cell for each connection to its socket.
#[derive(Debug)]
pub struct NestedCellListener {
    listener: OwnedFd,
    running: Vec<NestedCell>,
}

#[derive(Debug)]
struct NestedCell {
    pid: u32,
    uid: u32,
}

impl NestedCellListener {
    /// Listens on an abstract Unix address. Such an address belongs to the network namespace, so no cell can
    /// ask for another cell.
    pub fn open() -> Result<NestedCellListener> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let listener = rustix::net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
        rustix::net::bind(&listener, &SocketAddrUnix::new_abstract_name(b"flashpan-cell")?)?;
        rustix::net::listen(&listener, 64)?;
        Ok(NestedCellListener { listener, running: Vec::new() })
    }

    /// Returns what the event loop must poll for.
    pub fn poll_fd(&self) -> PollFd<'_> {
        PollFd::new(&self.listener, PollFlags::IN)
    }

    /// Starts a cell for one client, if one is waiting.
    pub fn accept_one(&mut self, guest: &Guest, setup: &LongLivedSetup) {
        let Ok(client) = rustix::net::accept_with(&self.listener, SocketFlags::CLOEXEC) else { return };
        let client = IpcSocket::from(client);
        self.running.retain(|cell| signal::is_alive(cell.pid));
        match self.fork_cell(guest, setup, &client) {
            Ok(cell) => self.running.push(cell),
            Err(error) => answer(&client, Err(error)),
        }
    }

    fn fork_cell(&self, guest: &Guest, setup: &LongLivedSetup, client: &IpcSocket) -> Result<NestedCell> {
        let uid = (0..MAX_CELLS)
            .map(|index| FIRST_CELL_UID - index)
            .find(|&uid| self.running.iter().all(|cell| cell.uid != uid))
            .with_context(|| format!("{MAX_CELLS} cells are running already; wait for one"))?;
        let shared_root = guest.shared_root_mounts.as_ref().context("this sandbox has no cells")?;
        let restrictions = &setup.settings.restrictions;
        let spec = CellSpec {
            cgroup_procs: guest.cgroup_procs(),
            shared_root_mounts: Some(shared_root),
            disk_bytes: Some(CELL_DISK_BYTES),
            is_killed_first: true,
            has_own_network: true,
            restrictions: Some(Restrictions {
                blocked: restrictions.blocked.clone(),
                read_only_root: restrictions.read_only_root,
                ..Restrictions::default()
            }),
        };
        let mut kept: Vec<_> = spec.cgroup_procs.iter().map(AsRawFd::as_raw_fd).collect();
        kept.extend([shared_root.as_raw_fd(), client.as_raw_fd()]);
        let pid = fork_with_descriptors(spec.namespaces(), &kept, || {
            answer(client, serve_as_cell(guest, setup, &spec, uid, client));
        })?;
        Ok(NestedCell { pid, uid })
    }
}

fn answer(client: &IpcSocket, outcome: Result<NestedCellExit>) {
    // The client may have gone.
    let _ = client.send(&outcome.map_err(|error| format!("{error:#}")), &[]);
}

/// Runs as the cell's PID 1: builds the cell, gives up every privilege, and runs the client's command.
fn serve_as_cell(
    guest: &Guest,
    setup: &LongLivedSetup,
    spec: &CellSpec<'_>,
    uid: u32,
    client: &IpcSocket,
) -> Result<NestedCellExit> {
    let shares_uid = matches!(guest.isolation, GuestIsolation::Container { shares_uid: true, .. });
    let user = if shares_uid { guest.config.user } else { User::with_uid_and_gid(uid) };
    let config = GuestConfig { user, ..guest.config.clone() };

    // This process joins the cgroup and becomes the user itself, so the command inherits both.
    let mut confinement = setup.confinement(guest, user)?;
    confinement.cgroup.clear();
    confinement.namespaces = None;
    confinement.user = None;
    confinement.allows_setuid = false;
    if !shares_uid {
        confinement.rlimits.push((Resource::Nproc, CELL_PROCESSES, CELL_PROCESSES));
    }

    // The scratch space's descriptors lead past the cell's root, so they are closed at once.
    drop(spec.build(guest, &config)?);
    become_user((user.uid, user.gid), false)?;
    run_request(client, &config, confinement)
}

fn run_request(client: &IpcSocket, config: &GuestConfig, confinement: Confinement) -> Result<NestedCellExit> {
    let (request, descriptors) = client.receive::<NestedCellRequest>().context("reading the request")?;
    let [stdin, stdout, stderr, files] =
        descriptors.try_into().map_err(|_| anyhow!("send three streams and an archive with the request"))?;
    let timeout = Duration::try_from_secs_f64(request.timeout)
        .ok()
        .filter(|timeout| timeout.as_secs() <= MAX_TIMEOUT_SECONDS)
        .with_context(|| format!("`timeout` must be from 0 to {MAX_TIMEOUT_SECONDS} seconds"))?;
    tar::Archive::new(File::from(files)).unpack(&config.workspace).context("unpacking the files")?;

    let (program, arguments) = request.argv.split_first().context("the command is empty")?;
    let mut command = spawn::image_command(config, program.as_ref());
    command.args(arguments).envs(&request.env);
    let reaper = Reaper::new()?;
    let deadline = Instant::now() + timeout;
    let process = ProcessSpec { command, stdio: ChildStdio { stdin, stdout, stderr }, confinement }
        .spawn()
        .with_context(|| format!("starting {program:.200}"))?;
    wait_for_exit(client, &reaper, process.pid, deadline)
}

/// Waits until the command ends, its time is up or the client hangs up. Nothing needs to be killed: this
/// process is the cell's PID 1, so its exit ends all that is in the cell.
fn wait_for_exit(client: &IpcSocket, reaper: &Reaper, pid: u32, deadline: Instant) -> Result<NestedCellExit> {
    loop {
        if let Some(child) = reaper.ended().find(|child| child.pid == pid) {
            let (exit_code, signal) = spawn::exit_reason_of(child.status).code_and_signal();
            return Ok(NestedCellExit { exit_code, signal, timed_out: false });
        }
        let mut polled = [PollFd::new(client, PollFlags::RDHUP), PollFd::new(reaper, PollFlags::IN)];
        let time_left = deadline.saturating_duration_since(Instant::now()).try_into()?;
        if rustix::io::retry_on_intr(|| rustix::event::poll(&mut polled, Some(&time_left)))? == 0 {
            return Ok(NestedCellExit { exit_code: None, signal: Some(9), timed_out: true });
        }
        ensure!(polled[0].revents().is_empty(), "the caller has gone");
    }
}
