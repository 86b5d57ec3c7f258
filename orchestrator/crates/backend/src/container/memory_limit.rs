//! Keeps a container's files from counting as its memory.
//!
//! Scratch space is a tmpfs, the only file system that an unprivileged user can size, and the kernel charges
//! its pages to the writer's cgroup. So the cgroup's limit follows the files up and down. It never passes
//! the memory and disk limits together by more than the files' inodes.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use anyhow::Result;
use flashpan_confine::cgroup::ControlGroup;

const INTERVAL: Duration = Duration::from_millis(4);

/// While files grow, the limit runs ahead of them by this many intervals' growth, in case the next look
/// comes late.
const LEAD_INTERVALS: u64 = 64;

/// What the kernel keeps for a file with a long name, besides its content. The overlay's copy is counted,
/// since a busy host is slow to free it.
const INODE_BYTES: u64 = 3072;

/// `FileUsage` is the memory that a container's files take, in bytes.
struct FileUsage {
    content: u64,
    inodes: u64,
}

fn file_usage(scratch: BorrowedFd<'_>) -> Result<FileUsage> {
    let space = rustix::fs::fstatvfs(scratch)?;
    Ok(FileUsage {
        content: (space.f_blocks - space.f_bfree) * space.f_frsize,
        inodes: (space.f_files - space.f_ffree) * INODE_BYTES,
    })
}

/// Returns how many bytes the cgroup is charged for the files in `scratch`, while nothing writes.
pub fn charged_for_files(group: &ControlGroup, scratch: BorrowedFd<'_>) -> Result<u64> {
    let FileUsage { content, inodes } = file_usage(scratch)?;
    Ok(content.min(group.open_counters()?.shared_bytes()?) + inodes)
}

/// Keeps the cgroup's limit at `memory` plus the size of the files, up to `disk`. It returns when the program holds
/// more than it may, for which cgroup v1 does not kill it.
pub async fn follow_files(
    group: &ControlGroup,
    scratch: BorrowedFd<'_>,
    memory: u64,
    disk: u64,
) -> Result<()> {
    let initial = file_usage(scratch)?;
    let mut before = initial.content + initial.inodes;
    let mut lead = 0;
    let mut counters = None;
    loop {
        tokio::time::sleep(INTERVAL).await;
        let FileUsage { mut content, inodes } = file_usage(scratch)?;
        if content + inodes == before && lead == 0 {
            continue;
        }
        lead = next_lead(lead, (content + inodes).saturating_sub(before));
        before = content + inodes;
        if lead == 0 {
            // The caller's own files were written by the agent, and are not charged here.
            let counters = match &mut counters {
                Some(counters) => counters,
                empty => empty.insert(group.open_counters()?),
            };
            content = content.min(counters.shared_bytes()?);
        }
        match group.set_memory(memory + inodes + disk.min(content + lead)) {
            Err(error) if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::ResourceBusy) => {
                return Ok(());
            }
            other => other?,
        }
    }
}

/// Returns how far the limit runs ahead of the files next. The lead fades once the writing stops.
fn next_lead(lead: u64, growth: u64) -> u64 {
    (growth * LEAD_INTERVALS).max(lead - lead.min(lead / 8 + 4096))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lead_is_gone_within_half_a_second_of_the_last_write() {
        let lead = next_lead(0, 16 << 20);
        assert_eq!(lead, 1 << 30);
        assert_eq!((0..125).fold(lead, |lead, _| next_lead(lead, 0)), 0);
    }
}
