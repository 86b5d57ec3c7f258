//! This module reads a control group's counters.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use anyhow::{Context, Result};

/// `CgroupCounters` holds the open files of a group's counters, which stay readable from inside a sandbox.
#[derive(Debug)]
pub struct CgroupCounters {
    cpu: File,
    memory: File,
    memory_events: File,
    pids_events: File,
}

impl CgroupCounters {
    /// Takes the next four descriptors, in the order of [`CgroupCounters::descriptors`].
    pub fn from_descriptors(descriptors: &mut impl Iterator<Item = OwnedFd>) -> Result<CgroupCounters> {
        let mut next = || descriptors.next().map(File::from).context("a cgroup file is missing");
        Ok(CgroupCounters { cpu: next()?, memory: next()?, memory_events: next()?, pids_events: next()? })
    }

    /// Returns the descriptors, to send them to another process.
    pub fn descriptors(&self) -> [BorrowedFd<'_>; 4] {
        [&self.cpu, &self.memory, &self.memory_events, &self.pids_events].map(AsFd::as_fd)
    }

    /// Returns the CPU time that the group has used.
    pub fn cpu(&self) -> Result<Duration> {
        let text = read(&self.cpu)?;
        // v1 has a bare count of nanoseconds.
        match text.trim().parse() {
            Ok(nanoseconds) => Ok(Duration::from_nanos(nanoseconds)),
            Err(_) => counter(&text, &["usage_usec"]).map(Duration::from_micros),
        }
    }

    /// Returns how much memory is neither a file's cache nor shared.
    pub fn anonymous_bytes(&self) -> Result<u64> {
        counter(&read(&self.memory)?, &["anon", "rss"])
    }

    /// Returns how much memory is in tmpfs files and shared mappings.
    pub fn shared_bytes(&self) -> Result<u64> {
        counter(&read(&self.memory)?, &["shmem"])
    }

    /// Returns how much memory is in the page cache.
    pub fn cache_bytes(&self) -> Result<u64> {
        counter(&read(&self.memory)?, &["file", "cache"])
    }

    /// Returns how many processes the OOM killer has killed.
    pub fn memory_kills(&self) -> Result<u64> {
        counter(&read(&self.memory_events)?, &["oom_kill"])
    }

    /// Returns how many forks the process limit has refused.
    pub fn refused_forks(&self) -> Result<u64> {
        counter(&read(&self.pids_events)?, &["max"])
    }
}

fn read(file: &File) -> Result<String> {
    // Every counter that matters is near the top of its file.
    let mut buffer = [0; 2048];
    let length = file.read_at(&mut buffer, 0).context("reading a cgroup's counters")?;
    Ok(String::from_utf8_lossy(&buffer[..length]).into_owned())
}

/// Returns the first counter that has one of these names. The names differ between v1 and v2.
fn counter(text: &str, names: &[&str]) -> Result<u64> {
    text.lines()
        .filter_map(|line| line.split_once(' '))
        .filter(|(name, _)| names.contains(name))
        .find_map(|(_, value)| value.parse().ok())
        .with_context(|| format!("the cgroup has no counter {}", names[0]))
}
