//! A checkpoint is the state of a process where the program's own code begins.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Result, ensure};
use flashpan_confine::trace::{ProcessorState, Tracee};

use super::calls::TracedProcess;
use super::memory::{MemoryMap, MemoryUse, PAGE, PAGE_BYTES};
use super::streams::Output;

/// A checkpoint keeps copies of at most this many pages.
pub const MAX_SAVED_PAGES: usize = 4096;

/// A `Checkpoint` holds what a rewind puts back, and what it took to get there.
#[derive(Debug)]
pub struct Checkpoint {
    pub processor: ProcessorState,
    pub map: MemoryMap,
    pub mapped_pages: u64,
    pub program_break: u64,
    pub pages: SavedPages,
    pub start_up: StartUp,
}

/// A `StartUp` is what a process had used and printed by a checkpoint. Each case is charged for it, as it would be in a
/// fresh cell.
#[derive(Debug, Clone, Default)]
pub struct StartUp {
    pub cpu_time: Duration,
    pub memory: MemoryUse,
    pub output: Output,
}

impl Checkpoint {
    /// Takes a checkpoint of a stopped process that has this `map`, without any of its pages. This changes the process's
    /// registers.
    pub fn take(process: &mut TracedProcess, map: MemoryMap, start_up: StartUp) -> Result<Checkpoint> {
        Ok(Checkpoint {
            processor: process.tracee.processor_state()?,
            map,
            mapped_pages: process.memory.usage()?.mapped,
            program_break: process.tracee.set_break(0)?,
            pages: SavedPages::default(),
            start_up,
        })
    }
}

/// `SavedPages` holds copies of pages by their addresses.
#[derive(Debug, Default)]
pub struct SavedPages {
    offsets: HashMap<u64, usize, std::hash::BuildHasherDefault<PageHasher>>,
    content: Vec<u8>,
}

impl SavedPages {
    /// Returns the copy of a page.
    pub fn get(&self, page: u64) -> Option<&[u8]> {
        self.offsets.get(&page).map(|&offset| &self.content[offset..][..PAGE_BYTES])
    }

    /// Copies those of the `pages` from `source` that have no copy yet. They must be in order.
    pub fn save(&mut self, source: &Tracee, pages: impl Iterator<Item = u64>) -> Result<()> {
        let missing: Vec<_> = pages.filter(|page| !self.offsets.contains_key(page)).collect();
        ensure!(self.offsets.len() + missing.len() <= MAX_SAVED_PAGES, "it has written to too many pages");
        for run in missing.chunk_by(|page, next| page + PAGE == *next) {
            let start = self.content.len();
            self.content.resize(start + run.len() * PAGE_BYTES, 0);
            source.read(run[0], &mut self.content[start..])?;
            self.offsets.extend(run.iter().copied().zip((start..).step_by(PAGE_BYTES)));
        }
        Ok(())
    }

    /// Forgets every copy, and keeps the memory for later ones.
    pub fn clear(&mut self) {
        self.offsets.clear();
        self.content.clear();
    }
}

/// A `PageHasher` hashes a page's address with one multiplication. Every rewind looks up hundreds of pages, and there are
/// too few for collisions to matter.
#[derive(Debug, Default)]
struct PageHasher(u64);

impl std::hash::Hasher for PageHasher {
    fn write(&mut self, _: &[u8]) {
        unreachable!("only addresses are hashed");
    }

    fn write_u64(&mut self, page: u64) {
        self.0 = (page / PAGE).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    }

    fn finish(&self) -> u64 {
        self.0
    }
}
