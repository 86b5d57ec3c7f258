//! Reading a group's counters through open files, which work from inside a sandbox too.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use anyhow::{Context, Result};

#[derive(Debug)]
pub struct Gauges {
    cpu: File,
    memory: File,
    memory_events: File,
    pids_events: File,
}

impl Gauges {
    /// Takes the descriptors that [`Gauges::descriptors`] gave.
    pub fn take(descriptors: &mut impl Iterator<Item = OwnedFd>) -> Result<Gauges> {
        let mut next = || descriptors.next().map(File::from).context("a cgroup file is missing");
        Ok(Gauges { cpu: next()?, memory: next()?, memory_events: next()?, pids_events: next()? })
    }

    pub fn descriptors(&self) -> [BorrowedFd<'_>; 4] {
        [&self.cpu, &self.memory, &self.memory_events, &self.pids_events].map(AsFd::as_fd)
    }

    pub fn cpu(&self) -> Result<Duration> {
        let text = read(&self.cpu)?;
        // v1 has a bare count of nanoseconds.
        match text.trim().parse() {
            Ok(nanoseconds) => Ok(Duration::from_nanos(nanoseconds)),
            Err(_) => counter(&text, &["usage_usec"]).map(Duration::from_micros),
        }
    }

    /// Memory that is neither a file's cache nor shared.
    pub fn anonymous_bytes(&self) -> Result<u64> {
        counter(&read(&self.memory)?, &["anon", "rss"])
    }

    /// Memory in tmpfs files and shared mappings.
    pub fn shared_bytes(&self) -> Result<u64> {
        counter(&read(&self.memory)?, &["shmem"])
    }

    pub fn cache_bytes(&self) -> Result<u64> {
        counter(&read(&self.memory)?, &["file", "cache"])
    }

    pub fn memory_kills(&self) -> Result<u64> {
        counter(&read(&self.memory_events)?, &["oom_kill"])
    }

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

fn counter(text: &str, names: &[&str]) -> Result<u64> {
    text.lines()
        .filter_map(|line| line.split_once(' '))
        .find_map(|(name, value)| names.contains(&name).then(|| value.parse().ok())?)
        .with_context(|| format!("the cgroup has no counter {}", names[0]))
}
