//! These functions read what `/proc` says about processes.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use rustix::process::Signal;

/// A `ProcessStat` holds the fields of `/proc/PID/stat` that the agent uses.
#[derive(Debug, PartialEq)]
pub struct ProcessStat {
    pub pid: u32,
    pub parent: u32,
    pub session: u32,
    /// The CPU time of the process and of the children that it has waited for.
    pub cpu: Duration,
    pub threads: u64,
    /// The resident set size, in which shared pages count in full.
    pub rss_bytes: u64,
}

impl ProcessStat {
    /// Reads the figures of a process, or returns `None` if the process has gone.
    pub fn read(pid: u32) -> Option<ProcessStat> {
        let read_file = |path: String| ProcessStat::parse(&String::from_utf8_lossy(&fs::read(path).ok()?));
        let mut process = read_file(format!("/proc/{pid}/stat"))?;
        // Once its first thread has ended, a process shows its memory only through the others.
        if process.rss_bytes == 0 && process.threads > 1 {
            process.rss_bytes = fs::read_dir(format!("/proc/{pid}/task"))
                .ok()?
                .flatten()
                .filter_map(|thread| read_file(format!("{}/stat", thread.path().display())))
                .find(|thread| thread.rss_bytes > 0)
                .map_or(0, |thread| thread.rss_bytes);
        }
        Some(process)
    }

    fn parse(stat: &str) -> Option<ProcessStat> {
        // The program chooses the name in parentheses, which may itself hold spaces and parentheses.
        let fields: Vec<_> = stat.rsplit_once(") ")?.1.split(' ').collect();
        // The fields are numbered as in proc(5).
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        let ticks = field(14)? + field(15)? + field(16)? + field(17)?;
        Some(ProcessStat {
            pid: stat.split_once(' ')?.0.parse().ok()?,
            parent: field(4)?.try_into().ok()?,
            session: field(6)?.try_into().ok()?,
            cpu: Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second()),
            threads: field(20)?,
            rss_bytes: field(24)? * rustix::param::page_size() as u64,
        })
    }

    /// Reads the proportional set size, in which a shared page is divided among its users. This is slow.
    pub fn pss_bytes(&self) -> u64 {
        let summary = fs::read_to_string(format!("/proc/{}/smaps_rollup", self.pid)).unwrap_or_default();
        let parse_kib =
            |line: &str| line.strip_prefix("Pss:")?.trim_end_matches("kB").trim().parse::<u64>().ok();
        summary.lines().find_map(parse_kib).map_or(self.rss_bytes, |kib| kib << 10)
    }
}

/// Lists every process in the caller's PID namespace.
pub fn all_pids() -> io::Result<impl Iterator<Item = u32>> {
    Ok(fs::read_dir("/proc")?.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok()))
}

/// Lists the processes below the agent. On the host these are the program's: the agent is their subreaper,
/// so none can leave.
pub fn descendants() -> Vec<u32> {
    let mut found = children_of(std::process::id());
    let mut next = 0;
    while let Some(&pid) = found.get(next) {
        found.extend(children_of(pid));
        next += 1;
    }
    found
}

/// Returns whether a process or thread is below the agent.
pub fn is_descendant(thread: u32) -> bool {
    let parent_of = |pid: &u32| status_field(*pid, "PPid:")?.parse::<u32>().ok();
    std::iter::successors(parent_of(&thread), parent_of).any(|ancestor| ancestor == std::process::id())
}

/// Returns whether a process has a handler for `signal`.
pub fn catches_signal(pid: u32, signal: Signal) -> bool {
    let caught = status_field(pid, "SigCgt:").and_then(|mask| u64::from_str_radix(&mask, 16).ok());
    (caught.unwrap_or(0) >> (signal.as_raw() - 1)) & 1 == 1
}

/// Returns whether a process is waiting for something other than a CPU or a disk.
pub fn is_sleeping(pid: u32) -> bool {
    status_field(pid, "State:").is_some_and(|state| state.starts_with('S'))
}

/// Returns the counter with this name in an open `/proc/PID/io`.
pub fn io_counter(file: &File, name: &str) -> Option<u64> {
    let mut text = [0; 256];
    let length = file.read_at(&mut text, 0).ok()?;
    let mut lines = str::from_utf8(&text[..length]).ok()?.lines();
    lines.find_map(|line| line.strip_prefix(name)?.strip_prefix(": ")?.parse().ok())
}

/// Returns the longest total time that any thread of a process has waited for a CPU, or zero where the
/// kernel does not count that.
pub fn run_queue_wait(pid: u32) -> Duration {
    let nanoseconds_of = |thread: fs::DirEntry| {
        fs::read_to_string(thread.path().join("schedstat")).ok()?.split(' ').nth(1)?.parse().ok()
    };
    Duration::from_nanos(threads_of(pid).filter_map(nanoseconds_of).max().unwrap_or(0))
}

/// Returns how many processes and threads the whole machine has.
pub fn task_count() -> Option<u64> {
    fs::read_to_string("/proc/loadavg").ok()?.split(['/', ' ']).nth(4)?.parse().ok()
}

fn threads_of(pid: u32) -> impl Iterator<Item = fs::DirEntry> {
    fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten()
}

fn children_of(pid: u32) -> Vec<u32> {
    let lists: String = threads_of(pid)
        .filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok())
        .collect();
    lists.split_whitespace().filter_map(|child| child.parse().ok()).collect()
}

/// Returns the value on the line of `/proc/PID/status` that starts with `label`.
fn status_field(pid: u32, label: &str) -> Option<String> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    String::from_utf8_lossy(&status)
        .lines()
        .find_map(|line| Some(line.strip_prefix(label)?.trim().to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_pose_as_the_fields_after_it() {
        let stat = "7 (a) R 1 (b) S 1 7 7 0 -1 0 0 0 0 0 100 50 25 25 20 0 3 0 1 1000 2 0";
        let rss_bytes = 2 * rustix::param::page_size() as u64;
        assert_eq!(
            ProcessStat::parse(stat),
            Some(ProcessStat {
                pid: 7,
                parent: 1,
                session: 7,
                cpu: Duration::from_secs(2),
                threads: 3,
                rss_bytes
            })
        );
    }
}
