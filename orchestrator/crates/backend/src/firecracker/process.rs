//! What the host's `/proc` says about one running Firecracker.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use rustix::io::Errno;
use rustix::process::Pid;

/// A `FirecrackerProcess` names a Firecracker that has started. It does not keep that process alive.
#[derive(Debug, Clone, Copy)]
pub struct FirecrackerProcess {
    id: u32,
}

/// A `FileMapping` is a part of a file in a process's address space.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FileMapping {
    pub addresses: Range<usize>,
    /// The place in the file of the first address.
    pub offset: usize,
    pub is_writable: bool,
}

/// `Activity` is what all of a process's threads have done since it started.
#[derive(Debug, Clone, Copy)]
pub struct Activity {
    pub cpu_time: Duration,
    /// How often it has waited for a page to be read from a disk.
    pub major_faults: u64,
}

impl FirecrackerProcess {
    /// Finds Firecracker from its jail's first process. Without root, it is the only child of that process.
    pub fn in_jail(first_pid: u32) -> FirecrackerProcess {
        let children = fs::read_to_string(format!("/proc/{first_pid}/task/{first_pid}/children"));
        FirecrackerProcess { id: children.unwrap_or_default().trim().parse().unwrap_or(first_pid) }
    }

    /// Returns the process's id, in the form that system calls take.
    pub fn pid(self) -> io::Result<Pid> {
        Ok(self.id.try_into().ok().and_then(Pid::from_raw).ok_or(Errno::SRCH)?)
    }

    /// Opens one of the process's files in `/proc`.
    pub fn open(self, name: &str) -> io::Result<File> {
        File::open(format!("/proc/{}/{name}", self.id))
    }

    fn read(self, name: &str) -> io::Result<String> {
        io::read_to_string(self.open(name)?)
    }

    /// Returns where the process has mapped `file`.
    pub fn mappings_of(self, file: &fs::Metadata) -> io::Result<Vec<FileMapping>> {
        Ok(self.read("maps")?.lines().filter_map(|line| parse_mapping(line, file.ino())).collect())
    }

    /// Returns the size of the process's resident anonymous pages, which include all that its guest has written.
    pub fn anonymous_bytes(self) -> Option<usize> {
        let status = self.read("status").ok()?;
        let kib = status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.strip_suffix("kB"))?;
        Some(kib.trim().parse::<usize>().ok()? << 10)
    }

    /// Returns how much the process has read from the host's disks or dirtied on them. What the host's cache serves
    /// costs others nothing, and is not counted.
    pub fn storage_bytes(self) -> Option<u64> {
        let counters = self.read("io").ok()?;
        let counter = |name| counters.lines().find_map(|line| line.strip_prefix(name)?.parse::<u64>().ok());
        Some(counter("read_bytes: ")? + counter("write_bytes: ")?)
    }

    /// Returns what the process has done so far, its guest included.
    pub fn activity(self) -> Option<Activity> {
        let stat = self.read("stat").ok()?;
        let fields: Vec<_> = stat.rsplit_once(") ")?.1.split(' ').collect();
        // proc(5) numbers the fields from 1, and the first after the name is the third.
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        let millis = (field(14)? + field(15)?) * 1000 / rustix::param::clock_ticks_per_second();
        Some(Activity { cpu_time: Duration::from_millis(millis), major_faults: field(12)? })
    }
}

/// Parses a line of `maps` if it is of the file with this inode. The device is not compared, since Btrfs gives another
/// there than `stat` does.
fn parse_mapping(line: &str, inode: u64) -> Option<FileMapping> {
    let fields: Vec<_> = line.splitn(6, ' ').collect();
    let [addresses, permissions, offset, _device, mapped_inode, _path] = fields[..] else { return None };
    if mapped_inode.parse() != Ok(inode) {
        return None;
    }
    let hex = |text| usize::from_str_radix(text, 16).ok();
    let (start, end) = addresses.split_once('-')?;
    Some(FileMapping {
        addresses: hex(start)?..hex(end)?,
        offset: hex(offset)?,
        is_writable: permissions.contains('w'),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_mappings_of_the_named_file_are_read() {
        let line = "7f0000000000-7f0010000000 rw-p c0000000 fe:10 131                /memory (deleted)";
        let addresses = 0x7f00_0000_0000..0x7f00_1000_0000;
        assert_eq!(
            parse_mapping(line, 131),
            Some(FileMapping { addresses, offset: 3 << 30, is_writable: true })
        );
        assert_eq!(parse_mapping(line, 13), None);
    }
}
