//! These types read what `/proc` says about the memory of a traced process.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};

pub const PAGE_BYTES: usize = 4096;
pub const PAGE: u64 = PAGE_BYTES as u64;

// These are bits of a page's entry in `/proc/PID/pagemap`.
const IS_EXCLUSIVE: u64 = 1 << 56;
const IS_FILE_PAGE: u64 = 1 << 61;
const IS_SWAPPED: u64 = 1 << 62;

/// A `MemoryMap` lists a process's mappings in the order of their addresses.
#[derive(Debug, Default)]
pub struct MemoryMap(Vec<Mapping>);

#[derive(Debug)]
struct Mapping {
    range: Range<u64>,
    is_writable: bool,
    is_vdso: bool,
    /// A fork gets zeroes here. The C library keeps its random generator in such a mapping.
    is_wiped_on_fork: bool,
    may_get_huge_pages: bool,
}

impl MemoryMap {
    /// Reads a process's mappings, without their flags.
    pub fn read(pid: u32) -> Result<MemoryMap> {
        MemoryMap::parse(&String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/maps"))?))
    }

    /// Reads a process's mappings with their flags, which is slow.
    pub fn read_with_flags(pid: u32) -> Result<MemoryMap> {
        MemoryMap::parse(&String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/smaps"))?))
    }

    /// Fails if the process has memory in which a write could go unseen, or reach another process.
    fn parse(text: &str) -> Result<MemoryMap> {
        let mut mappings: Vec<Mapping> = Vec::new();
        for line in text.lines() {
            if let (Some(flags), Some(mapping)) = (line.strip_prefix("VmFlags:"), mappings.last_mut()) {
                // A written page that the kernel has merged with another looks unwritten.
                ensure!(!flags.contains(" mg"), "the host merges equal pages");
                mapping.is_wiped_on_fork = flags.contains(" wf");
            } else if let (Some(value), Some(mapping)) =
                (line.strip_prefix("THPeligible:"), mappings.last_mut())
            {
                mapping.may_get_huge_pages = value.trim() != "0";
            } else if !line.starts_with(|first: char| first.is_ascii_uppercase()) {
                mappings.push(Mapping::parse(line)?);
            }
        }
        Ok(MemoryMap(mappings))
    }

    /// Gives each mapping the flags that it had in an `earlier` map of the same process.
    pub fn with_flags_of(mut self, earlier: &MemoryMap) -> MemoryMap {
        let may_get_huge_pages = earlier.may_get_huge_pages();
        for mapping in &mut self.0 {
            mapping.is_wiped_on_fork = earlier.is_wiped_on_fork(mapping.range.start);
            mapping.may_get_huge_pages = may_get_huge_pages;
        }
        self
    }

    /// Says whether the kernel may join any of the writable pages into a huge page.
    pub fn may_get_huge_pages(&self) -> bool {
        self.0.iter().any(|mapping| mapping.is_writable && mapping.may_get_huge_pages)
    }

    /// Returns the range of the vDSO.
    pub fn vdso(&self) -> Result<&Range<u64>> {
        Ok(&self.0.iter().find(|mapping| mapping.is_vdso).context("there is no vDSO")?.range)
    }

    /// Returns the ranges that the process can write to.
    pub fn writable(&self) -> impl Iterator<Item = &Range<u64>> {
        self.0.iter().filter(|mapping| mapping.is_writable).map(|mapping| &mapping.range)
    }

    /// Says whether any part of `range` is mapped.
    pub fn overlaps(&self, range: &Range<u64>) -> bool {
        self.first_ending_after(range.start).is_some_and(|mapping| mapping.range.start < range.end)
    }

    /// Says whether a fork gets zeroes at `address`.
    pub fn is_wiped_on_fork(&self, address: u64) -> bool {
        self.first_ending_after(address)
            .is_some_and(|mapping| mapping.is_wiped_on_fork && mapping.range.contains(&address))
    }

    fn first_ending_after(&self, address: u64) -> Option<&Mapping> {
        self.0.get(self.0.partition_point(|mapping| mapping.range.end <= address))
    }

    /// Returns the fewest ranges that hold all that `later` maps beyond this map, and nothing that this map has.
    pub fn additions_in(&self, later: &MemoryMap) -> Vec<Range<u64>> {
        let gap_starts = [0].into_iter().chain(self.0.iter().map(|mapping| mapping.range.end));
        let gap_ends = self.0.iter().map(|mapping| mapping.range.start).chain([u64::MAX]);
        let used_part = |(start, end): (u64, u64)| {
            let mut inside =
                later.0.iter().filter(|added| added.range.start < end && start < added.range.end);
            let first = inside.next()?;
            let last = inside.next_back().unwrap_or(first);
            Some(first.range.start.max(start)..last.range.end.min(end))
        };
        gap_starts.zip(gap_ends).filter(|(start, end)| start < end).filter_map(used_part).collect()
    }
}

impl Mapping {
    fn parse(line: &str) -> Result<Mapping> {
        let mut fields = line.split_ascii_whitespace();
        let (start, end) =
            fields.next().and_then(|range| range.split_once('-')).context("a mapping has no range")?;
        let permissions = fields.next().unwrap_or_default();
        let path = fields.nth(3).unwrap_or_default();
        // The C library maps its caches of locales in this way, from files that are open only for reading.
        ensure!(permissions.ends_with('p') || path.starts_with("/usr/"), "it has shared memory");
        Ok(Mapping {
            range: u64::from_str_radix(start, 16)?..u64::from_str_radix(end, 16)?,
            is_writable: permissions.contains('w'),
            is_vdso: path == "[vdso]",
            is_wiped_on_fork: false,
            may_get_huge_pages: false,
        })
    }
}

/// Returns the address of each page in `range`.
fn pages_of(range: &Range<u64>) -> impl Iterator<Item = u64> + use<> {
    range.clone().step_by(PAGE_BYTES)
}

/// `MemoryFiles` holds the open files of `/proc` that are read for each case.
#[derive(Debug)]
pub struct MemoryFiles {
    stat: File,
    statm: File,
    pagemap: File,
    /// This is kept between scans, to save allocating it.
    entries: Vec<u8>,
}

/// A `MemoryUse` counts a process's pages.
#[derive(Debug, Clone, Copy, Default)]
pub struct MemoryUse {
    pub mapped: u64,
    anonymous: u64,
    from_files: u64,
}

impl MemoryUse {
    /// Returns the larger of each count.
    pub fn max(self, other: MemoryUse) -> MemoryUse {
        MemoryUse {
            mapped: self.mapped.max(other.mapped),
            anonymous: self.anonymous.max(other.anonymous),
            from_files: self.from_files.max(other.from_files),
        }
    }

    /// Returns the resident set size.
    pub fn resident_bytes(self) -> u64 {
        (self.anonymous + self.from_files) * PAGE
    }
}

impl MemoryFiles {
    /// Opens a process's files.
    pub fn open(pid: u32) -> Result<MemoryFiles> {
        let open = |name| File::open(format!("/proc/{pid}/{name}"));
        Ok(MemoryFiles {
            stat: open("stat")?,
            statm: open("statm")?,
            pagemap: open("pagemap")?,
            entries: Vec::new(),
        })
    }

    /// Returns how much memory the process has now.
    pub fn usage(&self) -> Result<MemoryUse> {
        let mut text = [0; 128];
        let length = self.statm.read_at(&mut text, 0)?;
        let mut counts = str::from_utf8(&text[..length])?.split(' ').map(str::parse::<u64>);
        let mut next = || anyhow::Ok(counts.next().context("statm is cut short")??);
        let (mapped, resident, from_files) = (next()?, next()?, next()?);
        Ok(MemoryUse { mapped, anonymous: resident.saturating_sub(from_files), from_files })
    }

    /// Returns how many page faults the process has taken.
    pub fn faults(&self) -> Result<u64> {
        let mut text = [0; 512];
        let length = self.stat.read_at(&mut text, 0)?;
        let text = String::from_utf8_lossy(&text[..length]);
        // The fields after the name start with the third. The tenth and the twelfth count minor and major faults.
        let mut counts = text.rsplit_once(") ").context("stat has no name")?.1.split(' ').skip(7).step_by(2);
        let mut next = || anyhow::Ok(counts.next().context("stat is cut short")?.parse::<u64>()?);
        Ok(next()? + next()?)
    }

    /// Returns the writable pages of `map` that a fork may have changed, in order. The pages in `suspect` always count.
    ///
    /// A fork shares each page with its parent until it writes to it, and from then on has the page to itself.
    pub fn written_pages(&mut self, map: &MemoryMap, suspect: &Range<u64>) -> Result<Vec<u64>> {
        let mut written = Vec::new();
        for range in map.writable() {
            self.entries.resize(usize::try_from((range.end - range.start) / PAGE * 8)?, 0);
            self.pagemap.read_exact_at(&mut self.entries, range.start / PAGE * 8)?;
            for (page, entry) in pages_of(range).zip(self.entries.as_chunks().0) {
                let entry = u64::from_ne_bytes(*entry);
                let is_own = entry & (IS_EXCLUSIVE | IS_FILE_PAGE) == IS_EXCLUSIVE;
                if is_own || entry & IS_SWAPPED != 0 || suspect.contains(&page) {
                    written.push(page);
                }
            }
        }
        Ok(written)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn map(ranges: &[(u64, u64)]) -> MemoryMap {
        let lines: Vec<_> =
            ranges.iter().map(|(start, end)| format!("{start:x}-{end:x} rw-p 0 00:00 0")).collect();
        MemoryMap::parse(&lines.join("\n")).expect("the lines are well formed")
    }

    #[test]
    fn additions_leave_out_what_was_there_even_if_they_have_merged_with_it() {
        let before = map(&[(10, 20), (20, 30), (50, 60)]);
        let after = map(&[(5, 35), (40, 42), (50, 60), (70, 80)]);
        assert_eq!(before.additions_in(&after), [5..10, 30..42, 70..80]);
        assert_eq!(before.additions_in(&before), []);
    }

    #[test]
    fn a_range_overlaps_if_one_byte_does() {
        let mapped = map(&[(10, 20), (50, 60)]);
        for (range, overlaps) in
            [(0..10, false), (0..11, true), (20..50, false), (19..20, true), (0..u64::MAX, true)]
        {
            assert_eq!(mapped.overlaps(&range), overlaps, "{range:?}");
        }
    }

    #[test]
    fn shared_or_merged_memory_is_refused() {
        let cache = "1000-2000 r--s 0 00:1f 7 /usr/lib/gconv/gconv-modules.cache\nSize: 4 kB\nVmFlags: rd wf";
        assert!(MemoryMap::parse(cache).is_ok_and(|map| map.is_wiped_on_fork(0x1000)));
        for text in
            ["1000-2000 ---s 0 00:01 7 /dev/zero (deleted)", "1000-2000 rw-p 0 00:00 0\nVmFlags: rd wr mg"]
        {
            MemoryMap::parse(text).expect_err(text);
        }
    }
}
