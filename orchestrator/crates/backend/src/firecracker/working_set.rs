//! The pages that every run writes, which are copied for a new microVM before its guest traps on them.
//!
//! A clone's first write to a page of the snapshot traps to the host up to three times: to map the page, to copy it,
//! and once more because the copy has replaced the mapping. A page that was copied beforehand traps once. Clones of one
//! snapshot write much the same pages, so the first few runs show which.

use std::collections::{BTreeSet, VecDeque};
use std::fs::Metadata;
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::{Arc, Mutex};

use flashpan_confine::process::prefault_for_writing;
use flashpan_host::lock;
use rustix::param::page_size;

use super::process::FirecrackerProcess;

/// A page is in the working set if this many runs have all written it.
const SAMPLES: u32 = 2;

/// A run that took more memory than this says little about the next, and is no sample. So this also bounds what is
/// copied in vain.
const MAX_SAMPLE_BYTES: usize = 16 << 20;

/// A backend remembers the working sets of this many snapshots.
const MAX_SETS: usize = 16;

/// These are the bits of an entry in `pagemap` for a resident page, and for one that belongs to a file.
const PRESENT: u64 = 1 << 63;
const FILE_PAGE: u64 = 1 << 61;

/// `WorkingSets` holds the working sets of a backend's newest base snapshots.
#[derive(Debug, Default)]
pub struct WorkingSets(Mutex<VecDeque<Arc<WorkingSet>>>);

/// A `WorkingSet` is what is known about the pages that runs write in one snapshot's memory.
#[derive(Debug)]
pub struct WorkingSet {
    memory_file: Metadata,
    samples: Mutex<Samples>,
}

#[derive(Debug, Default)]
struct Samples {
    count: u32,
    /// The offsets in the memory file of the pages that all of the samples have.
    common: BTreeSet<usize>,
}

/// A `WorkingSetSampler` adds the pages that a guest has written to a working set when it is dropped, which blocks.
#[derive(Debug)]
pub struct WorkingSetSampler {
    set: Arc<WorkingSet>,
    process: FirecrackerProcess,
}

impl WorkingSets {
    /// Returns the working set of the snapshot that has this memory file. A new one is empty.
    pub fn of(&self, memory_file: Metadata) -> Arc<WorkingSet> {
        let identity = |file: &Metadata| (file.ino(), file.modified().ok());
        let mut sets = lock(&self.0);
        if let Some(set) = sets.iter().find(|set| identity(&set.memory_file) == identity(&memory_file)) {
            return Arc::clone(set);
        }
        let set = Arc::new(WorkingSet { memory_file, samples: Mutex::default() });
        sets.truncate(MAX_SETS - 1);
        sets.push_front(Arc::clone(&set));
        set
    }
}

impl WorkingSet {
    /// Starts copying the pages for a Firecracker that has loaded the snapshot, or returns a sampler for it if they are
    /// not known yet. A copied page looks like a written one, so no microVM gets both.
    pub fn prefault_or_sample(self: Arc<Self>, process: FirecrackerProcess) -> Option<WorkingSetSampler> {
        if lock(&self.samples).count < SAMPLES {
            return Some(WorkingSetSampler { set: self, process });
        }
        tokio::task::spawn_blocking(move || {
            // The guest then takes the faults itself.
            if let Err(error) = self.prefault(process) {
                tracing::debug!("prefaulting a microVM's memory: {error}");
            }
        });
        None
    }

    fn prefault(&self, process: FirecrackerProcess) -> io::Result<()> {
        for mapping in process.mappings_of(&self.memory_file)? {
            let offsets = mapping.offset..mapping.offset + mapping.addresses.len();
            let address_of = |offset| mapping.addresses.start + (offset - mapping.offset);
            let extents = lock(&self.samples).extents(offsets);
            for extent in extents {
                prefault_for_writing(process.pid()?, address_of(extent.start)..address_of(extent.end))?;
            }
        }
        Ok(())
    }

    /// Returns the offsets of the pages that `process` has its own copies of.
    fn written_by(&self, process: FirecrackerProcess) -> io::Result<BTreeSet<usize>> {
        const ENTRY: usize = size_of::<u64>();
        const BATCH: usize = 8192;
        let pagemap = process.open("pagemap")?;
        let mut written = BTreeSet::new();
        let mut buffer = vec![0; BATCH * ENTRY];
        for mapping in process.mappings_of(&self.memory_file)? {
            let first_page = mapping.addresses.start / page_size();
            let pages = mapping.addresses.len() / page_size();
            for start in (0..pages).step_by(BATCH) {
                let entries = &mut buffer[..BATCH.min(pages - start) * ENTRY];
                pagemap.read_exact_at(entries, ((first_page + start) * ENTRY) as u64)?;
                for (page, entry) in (start..).zip(entries.as_chunks().0) {
                    if u64::from_ne_bytes(*entry) & (PRESENT | FILE_PAGE) == PRESENT {
                        written.insert(mapping.offset + page * page_size());
                    }
                }
            }
        }
        Ok(written)
    }
}

impl Samples {
    fn add(&mut self, written: BTreeSet<usize>) {
        self.common = if self.count == 0 { written } else { &self.common & &written };
        self.count += 1;
    }

    /// Returns the common pages at these `offsets`, with neighbours joined.
    fn extents(&self, offsets: Range<usize>) -> Vec<Range<usize>> {
        let mut extents: Vec<Range<usize>> = Vec::new();
        for &offset in self.common.range(offsets) {
            match extents.last_mut() {
                Some(last) if last.end == offset => last.end += page_size(),
                _ => extents.push(offset..offset + page_size()),
            }
        }
        extents
    }
}

impl Drop for WorkingSetSampler {
    fn drop(&mut self) {
        // A Firecracker that has died shows no size.
        if self.process.anonymous_bytes().is_some_and(|bytes| bytes <= MAX_SAMPLE_BYTES)
            && let Ok(written) = self.set.written_by(self.process)
            && !written.is_empty()
        {
            lock(&self.set.samples).add(written);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_extents_hold_only_the_pages_that_every_sample_wrote() {
        let page = page_size();
        let mut samples = Samples::default();
        samples.add([1, 2, 3, 5, 7, 9].map(|index| index * page).into());
        samples.add([0, 2, 3, 4, 7, 9].map(|index| index * page).into());
        assert_eq!(samples.extents(0..9 * page), [2 * page..4 * page, 7 * page..8 * page]);
    }
}
