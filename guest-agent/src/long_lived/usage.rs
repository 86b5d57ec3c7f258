//! These functions measure what a long-lived sandbox is using, and hold a container to its memory limit.

use std::fs;

use anyhow::Result;
use flashpan_protocol::long_lived::GuestUsage;
use rustix::process::Signal;

use crate::cell::KILL_FIRST_OOM_SCORE;
use crate::guest::Guest;
use crate::sys::procfs::ProcessStat;
use crate::sys::signal;

/// Returns the sandbox's usage: from its cgroup, or without a cgroup from `/proc`.
pub fn measure(guest: &Guest) -> Result<GuestUsage> {
    let disk_bytes = guest.scratch()?.used_bytes()?;
    if let Some(cgroup) = &guest.cgroup {
        return Ok(GuestUsage {
            cpu: cgroup.gauges.cpu()?,
            cache_bytes: cgroup.gauges.cache_bytes()?,
            memory_bytes: cgroup.gauges.anonymous_bytes()?,
            disk_bytes,
        });
    }
    let processes = guest.processes()?;
    Ok(GuestUsage {
        cpu: processes.iter().map(|process| process.cpu).sum(),
        memory_bytes: processes.iter().map(ProcessStat::pss_bytes).sum(),
        cache_bytes: 0,
        disk_bytes,
    })
}

/// If the processes together are over the limit, kills the largest as the kernel would, preferring those of
/// nested cells. A container's cgroup cannot do this, because it has extra room for the container's files.
pub fn enforce_memory_limit(guest: &Guest, limit_bytes: u64) -> Result<()> {
    let cheap_upper_bound = match &guest.cgroup {
        Some(cgroup) => cgroup.gauges.anonymous_bytes()?,
        None => guest.processes()?.iter().map(|process| process.rss_bytes).sum(),
    };
    if cheap_upper_bound <= limit_bytes || measure(guest)?.memory_bytes <= limit_bytes {
        return Ok(());
    }
    let living = guest.processes()?.into_iter().filter(|process| process.rss_bytes > 0);
    if let Some(victim) = living.max_by_key(|process| (is_killed_first(process.pid), process.rss_bytes)) {
        signal::send(victim.pid, Signal::KILL);
    }
    Ok(())
}

fn is_killed_first(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/oom_score_adj"))
        .is_ok_and(|score| score.trim() == KILL_FIRST_OOM_SCORE)
}
