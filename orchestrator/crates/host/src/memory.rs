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
    /// This file has the sockets' buffers, if `usage` leaves them out.
    sockets_apart: Option<&'static str>,
}

const V1_FILES: CgroupFiles = CgroupFiles {
    limit: "memory.limit_in_bytes",
    usage: "memory.usage_in_bytes",
    total_prefix: "total_",
    sockets_apart: Some("memory.kmem.tcp.usage_in_bytes"),
};
const V2_FILES: CgroupFiles =
    CgroupFiles { limit: "memory.max", usage: "memory.current", total_prefix: "", sockets_apart: None };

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

/// `HeldMemory` is what a cgroup holds that the kernel cannot take back.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct HeldMemory {
    /// This includes the kernel's own memory for the group: pipes, sockets, page tables, inodes and so on.
    pub total_bytes: u64,
    /// This is the part that is in tmpfs files and shared mappings.
    pub shared_bytes: u64,
}

/// Returns what `group` and the groups below it hold, which is all that they are charged for but the cache of files.
pub fn held_by(group: &ControlGroup) -> Option<HeldMemory> {
    match group {
        ControlGroup::V1 { memory, .. } => V1_FILES.read_held(memory),
        ControlGroup::V2 { dir, .. } => V2_FILES.read_held(dir),
    }
}

/// Has the kernel count the buffers of the TCP and UDP sockets that `group` opens from now on. Cgroup v2 always does, and
/// v1 only once a limit on them has been written.
pub fn count_sockets(group: &ControlGroup) {
    if let ControlGroup::V1 { memory, .. } = group {
        // A kernel that lacks the file cannot count them.
        let _ = fs::write(memory.join("memory.kmem.tcp.limit_in_bytes"), "-1");
    }
}

impl CgroupFiles {
    fn read_held(&self, dir: &Path) -> Option<HeldMemory> {
        let stat = fs::read_to_string(dir.join("memory.stat")).ok()?;
        let sum = |name| field(&stat, &format!("{}{name}", self.total_prefix));
        let used = read_number(dir, self.usage)?.saturating_sub(sum("active_file")? + sum("inactive_file")?);
        let sockets = self.sockets_apart.and_then(|name| read_number(dir, name)).unwrap_or(0);
        Some(HeldMemory { total_bytes: used + sockets, shared_bytes: sum("shmem").unwrap_or(0) })
    }
}

fn read_number(dir: &Path, name: &str) -> Option<u64> {
    fs::read_to_string(dir.join(name)).ok()?.trim().parse().ok()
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
        let CgroupFiles { limit, usage, total_prefix: prefix, .. } = self.files;
        let number = |name| read_number(dir, name);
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
    fn a_group_holds_its_kernel_memory_and_sockets_but_not_its_cache_of_files() {
        let dir = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| fs::write(dir.path().join(name), text).unwrap();
        write("memory.current", "1000");
        write("memory.stat", "anon 10\nshmem 5\nactive_file 20\ninactive_file 80\n");
        assert_eq!(V2_FILES.read_held(dir.path()), Some(HeldMemory { total_bytes: 900, shared_bytes: 5 }));
        write("memory.usage_in_bytes", "700");
        write("memory.kmem.tcp.usage_in_bytes", "300");
        write("memory.stat", "shmem 0\ntotal_shmem 5\ntotal_active_file 20\ntotal_inactive_file 80\n");
        assert_eq!(V1_FILES.read_held(dir.path()), Some(HeldMemory { total_bytes: 900, shared_bytes: 5 }));
    }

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
