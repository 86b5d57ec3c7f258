//! These functions signal processes that may have ended already.

use std::fs;
use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use rustix::process::{Pid, PidfdFlags, Signal};

/// Converts a process id to rustix's type, which has no value for zero.
pub fn to_pid(pid: u32) -> Option<Pid> {
    Pid::from_raw(pid.cast_signed())
}

/// Opens a pidfd of this process, through which another can signal it or enter its namespaces.
pub fn own_pidfd() -> Result<OwnedFd> {
    Ok(rustix::process::pidfd_open(rustix::process::getpid(), PidfdFlags::empty())?)
}

/// Signals a process, and returns whether the signal was sent.
pub fn send(pid: u32, signal: Signal) -> bool {
    to_pid(pid).is_some_and(|pid| rustix::process::kill_process(pid, signal).is_ok())
}

/// Signals a process group, which may be empty.
pub fn send_to_group(group: Pid, signal: Signal) {
    let _ = rustix::process::kill_process_group(group, signal);
}

/// Returns whether a process exists that the agent may signal.
pub fn is_alive(pid: u32) -> bool {
    to_pid(pid).is_some_and(|pid| rustix::process::test_kill_process(pid).is_ok())
}

/// Returns the process group of a process.
pub fn group_of(pid: u32) -> Option<Pid> {
    rustix::process::getpgid(Some(to_pid(pid)?)).ok()
}

/// Kills the agent's children and their process groups, and returns whether there were any.
///
/// Only a child is safe to kill by number: until it is reaped, neither its pid nor its group's can pass to
/// an unrelated process.
pub fn kill_children() -> Result<bool> {
    let agent = std::process::id();
    let children = fs::read_to_string(format!("/proc/{agent}/task/{agent}/children"))
        .context("listing the agent's children")?;
    for child in children.split_whitespace().filter_map(|child| child.parse::<u32>().ok()) {
        if let Some(group) = group_of(child)
            && group != rustix::process::getpgrp()
        {
            send_to_group(group, Signal::KILL);
        }
        send(child, Signal::KILL);
    }
    Ok(!children.is_empty())
}
