//! Measures the memory left to this process and its sandboxes: the least that the host and any cgroup above leave.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use flashpan_confine::cgroup::ControlGroup;

/// A server's `MemoryMonitor` sets this while less memory is left than the server keeps spare.
pub static IS_SHORT: AtomicBool = AtomicBool::new(false);

/// Returns whether less memory is left than the server keeps spare.
pub fn is_short() -> bool {
    IS_SHORT.load(Ordering::Relaxed)
}

/// A `MemoryReading` says how much memory this process and its sandboxes may have, and how much of it is left.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct MemoryReading {
    pub total_mib: u64,
    /// This much is free, or holds only cached files.
    pub available_mib: u64,
}

/// A `MemoryMeter` reads the host's memory and the limits of the cgroups around this process.
#[derive(Debug)]
pub struct MemoryMeter {
    /// These are the directories of this process's cgroup and its ancestors.
    groups: Vec<PathBuf>,
    files: CgroupFiles,
}

/// A `CgroupFiles` holds the names that differ between the two versions of the memory controller.
#[derive(Debug)]
struct CgroupFiles {
    limit: &'static str,
    usage: &'static str,
    /// In `memory.stat`, this starts the name of a sum over the cgroup and all below it.
    total_prefix: &'static str,
}

const V1_FILES: CgroupFiles =
    CgroupFiles { limit: "memory.limit_in_bytes", usage: "memory.usage_in_bytes", total_prefix: "total_" };
const V2_FILES: CgroupFiles = CgroupFiles { limit: "memory.max", usage: "memory.current", total_prefix: "" };

/// Returns the number after `name` in the text of `/proc/meminfo` or `memory.stat`.
fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        if words.next()?.trim_end_matches(':') != name {
            return None;
        }
        words.next()?.parse().ok()
    })
}

impl MemoryMeter {
    /// Finds the cgroups that may limit this process's memory.
    pub fn of_this_process() -> MemoryMeter {
        let (own, files) = match ControlGroup::current() {
            Ok(ControlGroup::V1 { memory, .. }) => (memory, V1_FILES),
            Ok(ControlGroup::V2 { dir, .. }) => (dir, V2_FILES),
            Err(_) => return MemoryMeter { groups: Vec::new(), files: V2_FILES },
        };
        let groups = own.ancestors().filter(|dir| dir.join(files.limit).exists()).map(Into::into).collect();
        MemoryMeter { groups, files }
    }

    /// Returns the smallest total and the smallest available amount among the host and those cgroups.
    pub fn read(&self) -> Result<MemoryReading> {
        let text = fs::read_to_string("/proc/meminfo").context("reading /proc/meminfo")?;
        let mib = |name| field(&text, name).map(|kib| kib >> 10).context("/proc/meminfo lacks a figure");
        let mut memory = MemoryReading { total_mib: mib("MemTotal")?, available_mib: mib("MemAvailable")? };
        let host_mib = memory.total_mib;
        for group in self.groups.iter().filter_map(|dir| self.read_cgroup(dir, host_mib)) {
            memory.total_mib = memory.total_mib.min(group.total_mib);
            memory.available_mib = memory.available_mib.min(group.available_mib);
        }
        Ok(memory)
    }

    /// Returns the memory of one cgroup, or `None` if it has no limit below the host's total.
    fn read_cgroup(&self, dir: &Path, host_mib: u64) -> Option<MemoryReading> {
        let CgroupFiles { limit, usage, total_prefix: prefix } = self.files;
        let number = |name| fs::read_to_string(dir.join(name)).ok()?.trim().parse::<u64>().ok();
        let limit = number(limit).filter(|bytes| bytes >> 20 < host_mib)?;
        let stat = fs::read_to_string(dir.join("memory.stat")).ok()?;
        let cache =
            field(&stat, &format!("{prefix}active_file"))? + field(&stat, &format!("{prefix}inactive_file"))?;
        let used = number(usage)?.saturating_sub(cache);
        Some(MemoryReading { total_mib: limit >> 20, available_mib: limit.saturating_sub(used) >> 20 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_groups_limit_counts_and_its_cache_of_files_does_not() {
        let dir = tempfile::tempdir().unwrap();
        let write = |name: &str, text: String| fs::write(dir.path().join(name), text).unwrap();
        let meter = MemoryMeter { groups: vec![dir.path().into()], files: V2_FILES };
        write("memory.current", format!("{}\n", 50 << 20));
        write("memory.stat", format!("shmem 9\ninactive_file {}\nactive_file {}\n", 10 << 20, 20 << 20));
        write("memory.max", format!("{}\n", 64 << 20));
        assert_eq!(meter.read().unwrap(), MemoryReading { total_mib: 64, available_mib: 44 });
        write("memory.max", "max\n".into());
        assert!(meter.read().unwrap().total_mib > 64);
    }
}
