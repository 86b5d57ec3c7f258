//! What a long-lived sandbox is using.

use std::time::Duration;

use anyhow::Result;
use flashpan_protocol::resident::Usage;
use rustix::process::Signal;

use super::{cell, shepherd};
use crate::census::{Process, census};
use crate::guest::Guest;

pub const INTERVAL: Duration = Duration::from_millis(100);

pub fn measure(guest: &Guest) -> Result<Usage> {
    let disk_bytes = guest.scratch()?.used_bytes()?;
    if let Some(cgroup) = &guest.cgroup {
        let (cpu, cache_bytes) = (cgroup.gauges.cpu()?, cgroup.gauges.cache_bytes()?);
        return Ok(Usage { cpu, memory_bytes: cgroup.gauges.anonymous_bytes()?, cache_bytes, disk_bytes });
    }
    let processes = census(guest)?;
    let (cpu, memory_bytes) =
        (processes.iter().map(|one| one.cpu).sum(), processes.iter().map(Process::own_share).sum());
    Ok(Usage { cpu, memory_bytes, cache_bytes: 0, disk_bytes })
}

/// Kills the largest process, a cell's first, if all together are over the limit, as the kernel would. A container's cgroup has room
/// for its files on top, and so cannot.
pub fn hold_memory(guest: &Guest, limit: u64) -> Result<()> {
    let at_most = match &guest.cgroup {
        Some(cgroup) => cgroup.gauges.anonymous_bytes()?,
        None => census(guest)?.iter().map(|process| process.resident).sum(),
    };
    if at_most > limit && measure(guest)?.memory_bytes > limit {
        let is_cells = |pid| {
            std::fs::read_to_string(format!("/proc/{pid}/oom_score_adj"))
                .is_ok_and(|text| text.trim() == cell::FIRST_TO_GO)
        };
        let living = census(guest)?.into_iter().filter(|process| process.resident > 0);
        let largest = living.max_by_key(|process| (is_cells(process.pid), process.resident));
        largest.inspect(|process| shepherd::send(process.pid, Signal::KILL));
    }
    Ok(())
}
