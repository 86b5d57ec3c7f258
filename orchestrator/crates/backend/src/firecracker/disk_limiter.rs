//! Measuring one microVM's disk I/O, and holding it to its part of the budget.

use std::fs;
use std::time::Duration;

use tokio::time::sleep;

use super::api::FirecrackerApi;
use super::disk_budget::{DiskUser, MAX_BYTES_PER_SECOND};

const INTERVAL: Duration = Duration::from_secs(1);

/// Keeps the drives' limit up to date, for ever. `pid` is the jail's first process, and the drives must be at
/// [`MAX_BYTES_PER_SECOND`].
pub async fn run(api: FirecrackerApi, pid: u32, mut user: DiskUser) {
    let mut applied = Some(MAX_BYTES_PER_SECOND);
    let mut counted = storage_bytes(pid).unwrap_or(0);
    loop {
        sleep(INTERVAL).await;
        let Some(total) = storage_bytes(pid) else { continue };
        let limit = user.report(total.saturating_sub(counted));
        counted = total;
        if applied != Some(limit) {
            // After a failure either drive may have either limit, so the next round sets both.
            applied = api.limit_drives(limit).await.ok().map(|()| limit);
        }
    }
}

/// Returns how much Firecracker has read from the host's disks or dirtied on them. What the host's cache serves costs
/// others nothing, and is not counted.
fn storage_bytes(pid: u32) -> Option<u64> {
    // Without root, Firecracker is the only child of the process that jailed it.
    let children = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap_or_default();
    let pid = children.trim().parse().unwrap_or(pid);
    let counters = fs::read_to_string(format!("/proc/{pid}/io")).ok()?;
    let counter = |name| counters.lines().find_map(|line| line.strip_prefix(name)?.parse::<u64>().ok());
    Some(counter("read_bytes: ")? + counter("write_bytes: ")?)
}
