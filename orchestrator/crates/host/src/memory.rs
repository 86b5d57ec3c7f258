//! How much memory this process and its sandboxes can still have: the least that the host and any cgroup above leave.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use flashpan_confine::cgroup::Group;

/// Set by a server's memory_monitor while less than its spare is left.
pub static IS_SHORT: AtomicBool = AtomicBool::new(false);

pub fn is_short() -> bool {
    IS_SHORT.load(Ordering::Relaxed)
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Memory {
    pub total_mib: u64,
    /// Free, or only a cache of files.
    pub available_mib: u64,
}

#[derive(Debug)]
pub struct Meter {
    groups: Vec<PathBuf>,
    /// The files with the limit and the use, and what `memory.stat` puts before a sum over all groups below.
    names: [&'static str; 3],
}

fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        words.next().filter(|word| word.trim_end_matches(':') == name).and(words.next())?.parse().ok()
    })
}

impl Meter {
    pub fn of_this_process() -> Meter {
        let (own, names) = match Group::own() {
            Ok(Group::V1 { memory, .. }) => {
                (memory, ["memory.limit_in_bytes", "memory.usage_in_bytes", "total_"])
            }
            Ok(Group::V2 { dir, .. }) => (dir, ["memory.max", "memory.current", ""]),
            Err(_) => return Meter { groups: Vec::new(), names: [""; 3] },
        };
        Meter {
            groups: own.ancestors().filter(|dir| dir.join(names[0]).exists()).map(Into::into).collect(),
            names,
        }
    }

    pub fn read(&self) -> Result<Memory> {
        let text = fs::read_to_string("/proc/meminfo").context("reading /proc/meminfo")?;
        let mib = |name| field(&text, name).map(|kib| kib >> 10).context("/proc/meminfo lacks a figure");
        let mut memory = Memory { total_mib: mib("MemTotal")?, available_mib: mib("MemAvailable")? };
        let host_mib = memory.total_mib;
        for group in self.groups.iter().filter_map(|dir| self.left_by(dir, host_mib)) {
            memory.total_mib = memory.total_mib.min(group.total_mib);
            memory.available_mib = memory.available_mib.min(group.available_mib);
        }
        Ok(memory)
    }

    /// `None` if it has no limit that could strike.
    fn left_by(&self, dir: &Path, host_mib: u64) -> Option<Memory> {
        let [limit, usage, prefix] = self.names;
        let number = |name| fs::read_to_string(dir.join(name)).ok()?.trim().parse::<u64>().ok();
        let limit = number(limit).filter(|bytes| bytes >> 20 < host_mib)?;
        let stat = fs::read_to_string(dir.join("memory.stat")).ok()?;
        let cache =
            field(&stat, &format!("{prefix}active_file"))? + field(&stat, &format!("{prefix}inactive_file"))?;
        let used = number(usage)?.saturating_sub(cache);
        Some(Memory { total_mib: limit >> 20, available_mib: limit.saturating_sub(used) >> 20 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_groups_limit_counts_and_its_cache_of_files_does_not() {
        let dir = tempfile::tempdir().unwrap();
        let write = |name: &str, text: String| fs::write(dir.path().join(name), text).unwrap();
        let meter = Meter { groups: vec![dir.path().into()], names: ["memory.max", "memory.current", ""] };
        write("memory.current", format!("{}\n", 50 << 20));
        write("memory.stat", format!("shmem 9\ninactive_file {}\nactive_file {}\n", 10 << 20, 20 << 20));
        write("memory.max", format!("{}\n", 64 << 20));
        assert_eq!(meter.read().unwrap(), Memory { total_mib: 64, available_mib: 44 });
        write("memory.max", "max\n".into());
        assert!(meter.read().unwrap().total_mib > 64);
    }
}
