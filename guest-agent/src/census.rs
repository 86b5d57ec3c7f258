//! A sandbox's processes, as `/proc` shows them.

use std::fs;
use std::time::Duration;

use anyhow::Result;

use crate::guest::{Guest, Wall};
use crate::offspring;

#[derive(Debug, PartialEq)]
pub struct Process {
    pub pid: u32,
    pub parent: u32,
    pub session: u32,
    /// With that of the children it has waited for.
    pub cpu: Duration,
    pub threads: u64,
    pub resident: u64,
}

impl Process {
    fn parse(stat: &str) -> Option<Process> {
        // The name in parentheses is the program's to choose, spaces and parentheses included.
        let fields: Vec<_> = stat.rsplit_once(") ")?.1.split(' ').collect();
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        let ticks = field(14)? + field(15)? + field(16)? + field(17)?;
        Some(Process {
            pid: stat.split_once(' ')?.0.parse().ok()?,
            parent: field(4)?.try_into().ok()?,
            session: field(6)?.try_into().ok()?,
            cpu: Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second()),
            threads: field(20)?,
            resident: field(24)? * rustix::param::page_size() as u64,
        })
    }

    /// Resident memory with shared pages divided among their sharers. It is slow to read.
    pub fn own_share(&self) -> u64 {
        let summary = fs::read_to_string(format!("/proc/{}/smaps_rollup", self.pid)).unwrap_or_default();
        let kibibytes =
            |line: &str| line.strip_prefix("Pss:")?.trim_end_matches("kB").trim().parse::<u64>().ok();
        summary.lines().find_map(kibibytes).map_or(self.resident, |share| share << 10)
    }
}

/// The program's processes.
pub fn census(guest: &Guest) -> Result<Vec<Process>> {
    if let Wall::Host(_) = guest.wall {
        return Ok(offspring::descendants().into_iter().filter_map(inspect).collect());
    }
    let pids =
        fs::read_dir("/proc")?.flatten().filter_map(|entry| entry.file_name().to_str()?.parse::<u32>().ok());
    Ok(pids.filter(|&pid| pid != 1).filter_map(inspect).collect())
}

fn inspect(pid: u32) -> Option<Process> {
    let read = |path: String| Process::parse(&String::from_utf8_lossy(&fs::read(path).ok()?));
    let mut process = read(format!("/proc/{pid}/stat"))?;
    // Once its first thread has ended, a process shows its memory only through the others.
    if process.resident == 0 && process.threads > 1 {
        let threads = fs::read_dir(format!("/proc/{pid}/task")).ok()?.flatten();
        let mut threads = threads.filter_map(|thread| read(format!("{}/stat", thread.path().display())));
        process.resident = threads.find(|thread| thread.resident > 0).map_or(0, |thread| thread.resident);
    }
    Some(process)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_pose_as_the_fields_after_it() {
        let stat = "7 (a) R 1 (b) S 1 7 7 0 -1 0 0 0 0 0 100 50 25 25 20 0 3 0 1 1000 2 0";
        let resident = 2 * rustix::param::page_size() as u64;
        assert_eq!(
            Process::parse(stat),
            Some(Process {
                pid: 7,
                parent: 1,
                session: 7,
                cpu: Duration::from_secs(2),
                threads: 3,
                resident
            })
        );
    }
}
