//! A worker is a fork of a stopped process, and is rewound to that process's checkpoint after each piece of work.

use std::mem::{replace, take};
use std::os::fd::RawFd;

use anyhow::{Result, bail, ensure};
use flashpan_confine::seccomp::FIRST_SPARE_DESCRIPTOR;
use flashpan_confine::trace::Tracee;

use super::calls::{Changes, TracedProcess};
use super::checkpoint::{Checkpoint, SpareDescriptor, StartUp};
use super::memory::{MemoryMap, PAGE, PAGE_BYTES};
use super::template::open_descriptors;

/// A new fork, with the page faults that follow it, costs about as much as putting this many pages back.
const FORK_COST_IN_PAGES: usize = 3000;

/// Past this many writable pages, a new fork costs less than finding those that were written.
const MAX_SCANNED_PAGES: u64 = 16384;

/// A `Parent` is a process that is stopped at its checkpoint, and so holds the clean copy of every page.
#[derive(Debug)]
pub struct Parent<'a> {
    pub tracee: &'a mut Tracee,
    pub checkpoint: &'a mut Checkpoint,
}

/// A `Worker` is a traced fork of a [`Parent`].
#[derive(Debug)]
pub struct Worker {
    pub process: TracedProcess,
    /// These are all the pages that the worker has ever changed, in order. It has them to itself from then on, so later
    /// writes to them cannot be seen, and each is put back every time.
    written: Vec<u64>,
    /// The worker had taken this many page faults when `written` was last brought up to date.
    faults_at_scan: Option<u64>,
    /// This is how many pages a single piece of work writes.
    usual_pages: Option<usize>,
    /// This is how many more pages than that have been put back in all.
    surplus_pages: usize,
}

impl Worker {
    /// Forks a worker, which is stopped at its parent's checkpoint.
    pub fn fork(parent: Parent<'_>) -> Result<Worker> {
        let process = TracedProcess::new(parent.tracee.fork()?)?;
        process.tracee.set_processor_state(&mut parent.checkpoint.processor)?;
        // These are read again as they are needed, so only those that this worker writes to take up memory.
        parent.checkpoint.pages.clear();
        Ok(Worker { process, written: Vec::new(), faults_at_scan: None, usual_pages: None, surplus_pages: 0 })
    }

    /// Takes a checkpoint of this worker, which has run from `base` to prepare a program. It can then be the parent of
    /// that program's workers, until it is rewound.
    pub fn take_checkpoint(&mut self, base: &Checkpoint, start_up: StartUp) -> Result<Checkpoint> {
        // Once the worker has a fork, its pages no longer look written.
        self.find_written_pages(base)?;
        let changes = &self.process.changes;
        let pid = self.process.tracee.pid();
        let has_no_new_descriptor = open_descriptors(pid)?.into_iter().eq((0..).take(base.descriptors.len()));
        ensure!(
            !changes.are_lasting && has_no_new_descriptor,
            "preparing it has changed the process for good"
        );
        let still_spare = |(spare, number): (&SpareDescriptor, RawFd)| {
            if changes.descriptors.contains(&number) { SpareDescriptor::Outdated } else { *spare }
        };
        let descriptors = base.descriptors.iter().zip(0..).map(still_spare).collect();
        let map = MemoryMap::read(pid)?.with_flags_of(&base.map);
        let checkpoint = Checkpoint::take(&mut self.process, map, start_up)?;
        Ok(Checkpoint { descriptors, first_pages: usize::MAX, ..checkpoint })
    }

    /// Puts the stopped worker back to its parent's checkpoint. After a failure the worker must not run again.
    pub fn rewind(&mut self, Parent { tracee: parent, checkpoint }: Parent<'_>) -> Result<()> {
        ensure!(!self.process.changes.are_lasting, "it has made a lasting change");
        self.find_written_pages(checkpoint)?;
        ensure!(self.is_cheaper_than_fork(checkpoint), "it has written to many pages");
        let changes = take(&mut self.process.changes);
        self.restore_descriptors(checkpoint, &changes)?;
        for &signal in &changes.signals {
            self.process.tracee.set_signal_action(signal, &checkpoint.signal_action(parent, signal)?)?;
            // That has borrowed a page of the worker's choice, to which it can now write without a fault.
            self.faults_at_scan = None;
        }
        self.restore_mappings(checkpoint, &changes)?;
        self.restore_pages(parent, checkpoint)?;
        Ok(self.process.tracee.set_processor_state(&mut checkpoint.processor)?)
    }

    /// Adds to `written` the pages of the checkpoint that the worker has changed since the last call.
    fn find_written_pages(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let TracedProcess { memory, changes, .. } = &mut self.process;
        let map = &checkpoint.map;
        // A part of the heap that has been given back has lost its content with no write.
        let lost =
            changes.lowest_break.map_or(u64::MAX, |lowest| lowest / PAGE * PAGE)..checkpoint.program_break;
        // The first write to any other page faults, unless the kernel has copied it to make a huge page. It can do that in
        // a small mapping too, once that has grown.
        let has_same_mappings = !changes.has_remapped && memory.usage()?.mapped == checkpoint.mapped_pages;
        let faults = (has_same_mappings && !map.may_get_huge_pages()).then(|| memory.faults()).transpose()?;
        if replace(&mut self.faults_at_scan, faults) == faults && faults.is_some() {
            return Ok(());
        }
        let writable_pages: u64 = map.writable().map(|range| (range.end - range.start) / PAGE).sum();
        ensure!(writable_pages <= MAX_SCANNED_PAGES, "it has many pages that it could have written to");
        self.written.extend(memory.written_pages(map, &lost)?);
        self.written.sort();
        self.written.dedup();
        Ok(())
    }

    /// Says whether to put the written pages back. A worker is replaced once its surplus has cost as much as that does.
    fn is_cheaper_than_fork(&mut self, checkpoint: &mut Checkpoint) -> bool {
        let pages = self.written.len();
        // A worker's first piece of work may be an unusual one, so the last worker's counts too.
        let usual_pages =
            *self.usual_pages.get_or_insert_with(|| replace(&mut checkpoint.first_pages, pages).min(pages));
        self.surplus_pages += pages - usual_pages;
        pages.max(self.surplus_pages) < FORK_COST_IN_PAGES
    }

    fn restore_descriptors(&mut self, checkpoint: &Checkpoint, changes: &Changes) -> Result<()> {
        let tracee = &mut self.process.tracee;
        let mut has_others = changes.new_descriptors > 0;
        for &descriptor in &changes.descriptors {
            match usize::try_from(descriptor).ok().and_then(|index| checkpoint.descriptors.get(index)) {
                Some(&SpareDescriptor::Kept { closes_on_exec }) => {
                    tracee.duplicate(FIRST_SPARE_DESCRIPTOR + descriptor, descriptor, closes_on_exec)?;
                }
                Some(SpareDescriptor::Outdated) => bail!("it has changed a descriptor that has no spare"),
                None => has_others = true,
            }
        }
        if has_others {
            tracee.close(RawFd::try_from(checkpoint.descriptors.len())?..FIRST_SPARE_DESCRIPTOR)?;
        }
        Ok(())
    }

    /// Removes what the worker has mapped since the checkpoint. It has left the checkpoint's own mappings alone, apart
    /// from the heap's end, so the total size shows whether there is anything.
    fn restore_mappings(&mut self, checkpoint: &Checkpoint, changes: &Changes) -> Result<()> {
        let TracedProcess { tracee, memory, .. } = &mut self.process;
        if changes.lowest_break.is_some() {
            let program_break = checkpoint.program_break;
            ensure!(tracee.set_break(program_break)? == program_break, "its heap cannot be put back");
        }
        if memory.usage()?.mapped != checkpoint.mapped_pages {
            for range in checkpoint.map.additions_in(&MemoryMap::read(tracee.pid())?) {
                tracee.unmap(&range)?;
            }
            ensure!(memory.usage()?.mapped == checkpoint.mapped_pages, "its mappings cannot be put back");
        }
        Ok(())
    }

    fn restore_pages(&self, parent: &Tracee, Checkpoint { pages, map, .. }: &mut Checkpoint) -> Result<()> {
        pages.save(parent, &self.written)?;
        let piece = |&page: &u64| {
            let content = if map.is_wiped_on_fork(page) { &[0; PAGE_BYTES] } else { pages.get(page) };
            (page, content)
        };
        Ok(self.process.tracee.write(&self.written.iter().map(piece).collect::<Vec<_>>())?)
    }
}
