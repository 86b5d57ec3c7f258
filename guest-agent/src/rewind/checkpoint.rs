//! A checkpoint is the state of a process where the program's own code begins.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::time::Duration;

use anyhow::Result;
use flashpan_confine::trace::{ProcessorState, SignalAction, Tracee};

use super::calls::TracedProcess;
use super::memory::{MemoryMap, MemoryUse, PAGE, PAGE_BYTES};
use super::streams::Output;

/// A `Checkpoint` holds what a rewind puts back, and what it took to get there.
#[derive(Debug)]
pub struct Checkpoint {
    pub processor: ProcessorState,
    pub map: MemoryMap,
    pub mapped_pages: u64,
    pub program_break: u64,
    pub pages: SavedPages,
    /// This has an entry for each descriptor, from 0 on.
    pub descriptors: Vec<SpareDescriptor>,
    pub signal_actions: HashMap<i32, SignalAction>,
    pub start_up: StartUp,
    /// This is how many pages the latest worker had written by its first rewind.
    pub first_pages: usize,
}

/// A `SpareDescriptor` says whether a worker can get back a descriptor that it has changed.
#[derive(Debug, Clone, Copy)]
pub enum SpareDescriptor {
    Kept {
        closes_on_exec: bool,
    },
    /// The descriptor had been replaced by the time of the checkpoint.
    Outdated,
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
    /// Takes a checkpoint of a stopped process that has this `map`, without its descriptors. This changes the process's
    /// registers.
    pub fn take(process: &mut TracedProcess, map: MemoryMap, start_up: StartUp) -> Result<Checkpoint> {
        Ok(Checkpoint {
            processor: process.tracee.processor_state()?,
            map,
            mapped_pages: process.memory.usage()?.mapped,
            program_break: process.tracee.set_break(0)?,
            pages: SavedPages::default(),
            descriptors: Vec::new(),
            signal_actions: HashMap::new(),
            start_up,
            first_pages: 0,
        })
    }

    /// Returns what `process`, which is stopped at this checkpoint, does on a signal.
    pub fn signal_action(&mut self, process: &mut Tracee, signal: i32) -> Result<SignalAction> {
        Ok(match self.signal_actions.entry(signal) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(unknown) => *unknown.insert(process.signal_action(signal)?),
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
    /// Returns the copy of a page that has been saved.
    pub fn get(&self, page: u64) -> &[u8] {
        &self.content[self.offsets[&page]..][..PAGE_BYTES]
    }

    /// Copies those of the `pages` from `source` that have no copy yet. They must be in order.
    pub fn save(&mut self, source: &Tracee, pages: &[u64]) -> Result<()> {
        let missing: Vec<_> = pages.iter().copied().filter(|page| !self.offsets.contains_key(page)).collect();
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
