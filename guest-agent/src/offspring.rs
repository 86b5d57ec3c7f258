//! Finding a program's processes among the host's. The agent is their reaper, so all stay below it.

use std::fs;

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal};

fn children_of(pid: u32) -> Vec<u32> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let lists: String =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok()).collect();
    lists.split_whitespace().filter_map(|child| child.parse().ok()).collect()
}

pub fn descendants() -> Vec<u32> {
    let (mut found, mut next) = (children_of(std::process::id()), 0);
    while let Some(&pid) = found.get(next) {
        found.extend(children_of(pid));
        next += 1;
    }
    found
}

/// Whether this process or thread is the program's.
pub fn is_descendant(thread: u32) -> bool {
    let parent = |pid: &u32| {
        let status = fs::read(format!("/proc/{pid}/status")).ok()?;
        String::from_utf8_lossy(&status)
            .lines()
            .find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok())
    };
    std::iter::successors(parent(&thread), parent).any(|ancestor| ancestor == std::process::id())
}

pub fn group_of(pid: u32) -> Option<Pid> {
    rustix::process::getpgid(Some(Pid::from_raw(pid.cast_signed())?)).ok()
}

/// Returns whether there were any. Only a child is safe to kill by number: until it is reaped, neither its
/// pid nor its group's can pass to a stranger.
pub fn kill_children() -> Result<bool> {
    let own = std::process::id();
    let list = fs::read_to_string(format!("/proc/{own}/task/{own}/children"))
        .context("listing the agent's children")?;
    for child in list.split_whitespace().filter_map(|child| child.parse::<u32>().ok()) {
        // Either may have ended already.
        if let Some(group) = group_of(child).filter(|group| *group != rustix::process::getpgrp()) {
            let _ = rustix::process::kill_process_group(group, Signal::KILL);
        }
        let _ = Pid::from_raw(child.cast_signed())
            .map(|child| rustix::process::kill_process(child, Signal::KILL));
    }
    Ok(!list.is_empty())
}
