//! Cells: one after another in a sandbox, each with its own processes, IPC objects and files.
//!
//! The keeper only forks. Each fork is PID 1 of a cell, and serves the host's connection as the agent of a whole
//! sandbox would. So what a caller sends is never in a process that outlives its cell.

use std::fs;
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result};
use flashpan_confine::namespace::{self, CELL};
use flashpan_confine::process::{Reaper, exit_forked};
use rustix::process::{Pid, WaitOptions};

use crate::guest::{Guest, Wall};
use crate::program::python::Parent;
use crate::root;
use crate::scratch::Scratch;
use crate::server::{self, Server};

/// A cell's files count as memory until it has gone, so the next waits for one that had more than this.
const LIGHT_BYTES: u64 = 1 << 20;

/// Returns when the host has hung up. The caller's root is still the shared one.
///
/// Making and ending namespaces is mostly waiting on the kernel, so both overlap the cell that is serving.
pub fn keep(guest: Guest, python: Option<Parent>, socket: OwnedFd) -> Result<()> {
    // Cells share the loopback interface, where a closed connection would keep its port from the next.
    fs::write("/proc/sys/net/ipv4/tcp_max_tw_buckets", "0").context("readying the loopback interface")?;
    let (mut serving, mut ending) = (None::<(Pid, UnixStream)>, None);
    loop {
        let (mut cue, theirs) = UnixStream::pair()?;
        let Some(next) = namespace::fork_into(CELL).context("making a cell")? else {
            drop((cue, serving));
            exit_forked(u8::from(serve(guest, python, socket, theirs).is_err()));
        };
        drop(theirs);
        ending.take().map(reap).transpose()?;
        if let Some((cell, mut cue)) = serving {
            let mut is_light = [0];
            if cue.read(&mut is_light)? == 0 {
                return Ok(());
            }
            ending = Some(cell);
            ending.take_if(|_| is_light == [0]).map(reap).transpose()?;
        }
        cue.write_all(&[0])?;
        serving = Some((next, cue));
    }
}

fn reap(cell: Pid) -> Result<()> {
    Ok(rustix::process::waitpid(Some(cell), WaitOptions::empty()).map(drop)?)
}

/// Starts at a byte on `cue`. If the host wants another cell, it sends one back once no program is left.
fn serve(keeper: Guest, python: Option<Parent>, socket: OwnedFd, mut cue: UnixStream) -> Result<()> {
    let wall = if matches!(keeper.wall, Wall::Vm(_)) { root::Wall::Vm } else { root::Wall::Container };
    let built =
        Scratch::in_memory().and_then(|made| root::enter_private(wall, &keeper.config).map(|()| made));
    cue.read_exact(&mut [0])?;
    let scratch = match built {
        Ok(scratch) => scratch,
        Err(error) => return server::refuse(socket, &error.context("making a cell")),
    };
    let files = scratch.as_fd().try_clone_to_owned()?;
    let mut guest = Guest::new(keeper.config, keeper.wall, keeper.cgroup);
    (guest.scratch, guest.cell) = (Some(scratch), Some(Cell { python }));
    if Server::new(guest, Reaper::new()?).serve_one(socket)? {
        let space = rustix::fs::fstatvfs(files)?;
        cue.write_all(&[u8::from((space.f_blocks - space.f_bfree) * space.f_frsize <= LIGHT_BYTES)])?;
    }
    Ok(())
}

#[derive(Debug)]
pub struct Cell {
    /// It sends a worker when a run wants one, and stays that worker's parent.
    pub python: Option<Parent>,
}
