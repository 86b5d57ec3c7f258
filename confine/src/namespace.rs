//! This module creates and enters namespaces, and forks processes into them.

use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags};
use rustix::process::{Gid, Pid, PidfdFlags, Signal, Uid, WaitOptions};
pub use rustix::thread::UnshareFlags as Namespaces;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::errno::check;
use crate::ipc::IpcSocket;

/// A container has all of these namespaces to itself.
pub const CONTAINER: Namespaces = Namespaces::NEWUSER
    .union(Namespaces::NEWNS)
    .union(Namespaces::NEWPID)
    .union(Namespaces::NEWNET)
    .union(Namespaces::NEWIPC)
    .union(Namespaces::NEWUTS)
    .union(Namespaces::NEWCGROUP);

/// A cell has these namespaces to itself, and shares the rest with its sandbox.
pub const CELL: Namespaces = Namespaces::NEWNS.union(Namespaces::NEWPID).union(Namespaces::NEWIPC);

/// Moves the caller into new namespaces of these kinds.
pub fn unshare(namespaces: Namespaces) -> io::Result<()> {
    // SAFETY: only `FILES`, masked off here, could invalidate descriptors that another thread owns.
    Ok(unsafe { rustix::thread::unshare_unsafe(namespaces & CONTAINER) }?)
}

/// Forks into new namespaces. Returns the child's pid in the parent and `None` in the child, and fails if the caller
/// has other threads.
pub fn fork_into(namespaces: Namespaces) -> io::Result<Option<Pid>> {
    // SAFETY: this changes nothing; the kernel refuses it exactly when the process has other threads.
    check(unsafe { libc::unshare(libc::CLONE_THREAD) })?;
    let flags = libc::c_long::from((namespaces & CONTAINER).bits()) | libc::c_long::from(libc::SIGCHLD);
    // SAFETY: no thread exists that could hold a lock, and with no stack and no shared memory `clone`
    // behaves as `fork` does. The C library's `fork` cannot make namespaces.
    let pid = check(unsafe { libc::syscall(libc::SYS_clone, flags, 0usize, 0usize, 0usize, 0usize) })?;
    Ok(Pid::from_raw(i32::try_from(pid).map_err(io::Error::other)?))
}

/// Enters a new user namespace and new `others`, then waits until the parent has written the id maps.
pub fn enter_mapped(parent: &IpcSocket, others: Namespaces) -> Result<()> {
    let entered = unshare(Namespaces::NEWUSER | others);
    parent.send(&entered.as_ref().map_err(io::Error::to_string), &[])?;
    entered.context("making a user namespace")?;
    parent.receive::<()>().context("waiting for the id maps")?;
    Ok(())
}

/// Enters a network namespace, with every capability over it. The caller must be root or own it.
pub fn enter_network(namespace: &OwnedFd) -> Result<()> {
    const NS_GET_USERNS: libc::Ioctl = 0xb701;
    if !rustix::process::geteuid().is_root() {
        // SAFETY: the request takes no argument, and returns a new descriptor that nothing else owns.
        let owner =
            unsafe { OwnedFd::from_raw_fd(check(libc::ioctl(namespace.as_raw_fd(), NS_GET_USERNS))?) };
        move_into_link_name_space(owner.as_fd(), Some(LinkNameSpaceType::User))
            .context("entering the user namespace")?;
    }
    move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))
        .context("entering the network namespace")
}

/// Sets every uid and gid of the caller to `id`, and drops its supplementary groups where that is allowed.
pub fn set_ids(id: u32) -> Result<()> {
    // A namespace with a single id forbids this, and then the groups are not ours to drop.
    if std::fs::read("/proc/self/setgroups").is_ok_and(|rule| rule.starts_with(b"allow")) {
        rustix::thread::set_thread_groups(&[]).context("dropping groups")?;
    }
    let uid = Uid::from_raw(id);
    let gid = Gid::from_raw(id);
    rustix::thread::set_thread_res_gid(gid, gid, gid).context("changing gid")?;
    rustix::thread::set_thread_res_uid(uid, uid, uid).context("changing uid")
}

/// A `ForkSide` tells the two processes that return from [`fork_init`] apart.
#[derive(Debug)]
pub enum ForkSide {
    /// This process is PID 1 of the new namespace.
    Init,
    /// This is the original process, and the whole namespace has ended with this exit code.
    Outside(u8),
}

/// Forks the init of a new PID namespace, which is killed with all its descendants when `parent` hangs up.
pub fn fork_init(parent: &IpcSocket) -> Result<ForkSide> {
    let Some(pid) = fork_into(Namespaces::NEWPID).context("making a PID namespace")? else {
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
        return Ok(ForkSide::Init);
    };
    let init: OwnedFd = rustix::process::pidfd_open(pid, PidfdFlags::empty())?;
    let mut watched = [PollFd::new(&init, PollFlags::IN), PollFd::new(parent, PollFlags::RDHUP)];
    rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, None))?;
    rustix::process::kill_process(pid, Signal::KILL)?;
    let (_, status) = rustix::process::waitpid(Some(pid), WaitOptions::empty())?.context("no status")?;
    let code = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
    Ok(ForkSide::Outside(code.and_then(|code| u8::try_from(code).ok()).unwrap_or(u8::MAX)))
}
