//! A worker is a fork of a template that runs case after case, and is rewound between them.

use std::collections::BTreeSet;
use std::mem::{replace, take};
use std::os::fd::RawFd;

use anyhow::{Result, ensure};
use flashpan_confine::seccomp::FIRST_SPARE_DESCRIPTOR;

use super::calls::{Changes, TracedProcess};
use super::checkpoint::{Checkpoint, MAX_SAVED_PAGES, StartUp};
use super::memory::{MemoryMap, PAGE, PAGE_BYTES, pages_of};
use super::template::{Template, open_descriptors};

/// A new fork, with the page faults that follow it, costs about as much as putting this many pages back.
const FORK_COST_IN_PAGES: usize = 3000;

/// Past this many writable pages, a new fork costs less than finding those that were written.
const MAX_SCANNED_PAGES: u64 = 16384;

/// A `Worker` is a traced fork of a [`Template`].
#[derive(Debug)]
pub struct Worker {
    pub process: TracedProcess,
    /// This is set while the worker has a program that it has prepared for its cases.
    pub prepared: Option<PreparedProgram>,
    /// The heap above this address has been given back at some time, and so has lost its content with no write.
    lowest_break: u64,
    /// A page that one case has written is put back after every later one too. This is how many a single case writes.
    pages_per_case: Option<usize>,
    /// This is how many more pages than that have been put back in all.
    surplus_pages: usize,
}

/// A `PreparedProgram` is a second checkpoint, whose saved pages are those that differ from the template's.
#[derive(Debug)]
pub struct PreparedProgram {
    pub checkpoint: Checkpoint,
    /// Preparing has replaced these of the template's descriptors.
    descriptors: BTreeSet<RawFd>,
}

impl Worker {
    /// Forks a worker, which is stopped at the template's checkpoint.
    pub fn fork(template: &mut Template) -> Result<Worker> {
        let process = TracedProcess::new(template.tracee.fork()?)?;
        process.tracee.set_processor_state(&mut template.checkpoint.processor)?;
        // These are read again as they are needed, so only those that this worker writes to take up memory.
        template.checkpoint.pages.clear();
        Ok(Worker {
            process,
            prepared: None,
            lowest_break: template.checkpoint.program_break,
            pages_per_case: None,
            surplus_pages: 0,
        })
    }

    /// Takes the second checkpoint, at which the worker has stopped after preparing a program.
    pub fn keep_prepared(&mut self, template: &Template, start_up: StartUp) -> Result<()> {
        let changes = take(&mut self.process.changes);
        let pid = self.process.tracee.pid();
        let has_only_own_descriptors =
            open_descriptors(pid)?.into_iter().eq((0..).take(template.descriptors.len()));
        ensure!(
            !changes.are_lasting && changes.signals.is_empty() && has_only_own_descriptors,
            "preparing it has changed more than memory"
        );
        self.note_break(&changes);
        let mut checkpoint = Checkpoint::take(&mut self.process, MemoryMap::read(pid)?, start_up)?;
        self.process.tracee.set_processor_state(&mut checkpoint.processor)?;

        let base = &template.checkpoint;
        let mut differing = self.written_pages(&checkpoint.map, base.program_break)?;
        let is_new = |page: &u64| !base.map.overlaps(&(*page..page + PAGE));
        differing
            .extend(checkpoint.map.writable().flat_map(pages_of).filter(is_new).take(MAX_SAVED_PAGES + 1));
        differing.retain(|page| !base.map.is_wiped_on_fork(*page));
        differing.sort_unstable();
        differing.dedup();
        checkpoint.pages.save(&self.process.tracee, differing.into_iter())?;

        let descriptors = changes
            .descriptors
            .into_iter()
            .filter(|descriptor| is_template_descriptor(template, *descriptor));
        self.prepared = Some(PreparedProgram { checkpoint, descriptors: descriptors.collect() });
        Ok(())
    }

    /// Has the next rewind go back to the template's checkpoint, because the prepared program is no longer wanted.
    pub fn forget_prepared(&mut self) {
        if let Some(PreparedProgram { checkpoint, descriptors }) = self.prepared.take() {
            self.process.changes.descriptors.extend(descriptors);
            self.process.changes.lowest_break.get_or_insert(checkpoint.program_break);
        }
    }

    /// Puts the stopped worker back to its latest checkpoint. After a failure the worker must not run again.
    pub fn rewind(&mut self, template: &mut Template) -> Result<()> {
        let changed = &self.process.changes.descriptors;
        if self.prepared.as_ref().is_some_and(|prepared| !prepared.descriptors.is_disjoint(changed)) {
            self.forget_prepared();
        }
        let changes = take(&mut self.process.changes);
        ensure!(!changes.are_lasting, "it has made a lasting change");
        self.note_break(&changes);
        // These calls write to the worker's stack, so they come before its memory is put back.
        self.restore_descriptors(template, &changes)?;
        for &signal in &changes.signals {
            self.process.tracee.set_signal_action(signal, &template.signal_action(signal)?)?;
        }
        let mut prepared = self.prepared.take();
        let own = prepared.as_mut().map(|prepared| &mut prepared.checkpoint);
        self.restore_mappings(own.as_deref().unwrap_or(&template.checkpoint), &changes)?;
        self.restore_pages(template, own.as_deref())?;
        self.process.tracee.set_processor_state(&mut own.unwrap_or(&mut template.checkpoint).processor)?;
        self.prepared = prepared;
        Ok(())
    }

    fn note_break(&mut self, changes: &Changes) {
        self.lowest_break = self.lowest_break.min(changes.lowest_break.unwrap_or(u64::MAX));
    }

    fn restore_descriptors(&mut self, template: &Template, changes: &Changes) -> Result<()> {
        let tracee = &mut self.process.tracee;
        let mut has_others = changes.new_descriptors > 0;
        for &descriptor in &changes.descriptors {
            match usize::try_from(descriptor).ok().and_then(|index| template.descriptors.get(index)) {
                Some(&closes_on_exec) => {
                    tracee.duplicate(FIRST_SPARE_DESCRIPTOR + descriptor, descriptor, closes_on_exec)?;
                }
                None => has_others = true,
            }
        }
        if has_others {
            tracee.close(RawFd::try_from(template.descriptors.len())?..FIRST_SPARE_DESCRIPTOR)?;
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

    fn restore_pages(&mut self, template: &mut Template, prepared: Option<&Checkpoint>) -> Result<()> {
        let target = prepared.unwrap_or(&template.checkpoint);
        let written = self.written_pages(&target.map, target.program_break)?;
        ensure!(self.is_cheaper_than_fork(template, written.len()), "it has written to many pages");
        let prepared_page = |page| prepared.and_then(|checkpoint| checkpoint.pages.get(page));
        let base = &mut template.checkpoint;
        base.pages
            .save(&template.tracee, written.iter().copied().filter(|page| prepared_page(*page).is_none()))?;
        let content = |page| match prepared_page(page) {
            Some(content) => Some(content),
            None if base.map.is_wiped_on_fork(page) => Some(&[0; PAGE_BYTES][..]),
            None => base.pages.get(page),
        };
        let pieces: Vec<_> = written.iter().filter_map(|&page| Some((page, content(page)?))).collect();
        Ok(self.process.tracee.write(&pieces)?)
    }

    /// Says whether to put this many pages back. A worker is replaced once its surplus has cost as much as that does.
    fn is_cheaper_than_fork(&mut self, template: &mut Template, pages: usize) -> bool {
        // A worker's first case may be an unusual one, so the last worker's counts too.
        let pages_per_case = *self
            .pages_per_case
            .get_or_insert_with(|| replace(&mut template.first_case_pages, pages).min(pages));
        self.surplus_pages += pages.saturating_sub(pages_per_case);
        pages.max(self.surplus_pages) < FORK_COST_IN_PAGES
    }

    /// Returns the pages of `map` that may differ from the template's, given the end of the heap that `map` has.
    fn written_pages(&mut self, map: &MemoryMap, program_break: u64) -> Result<Vec<u64>> {
        let writable_pages: u64 = map.writable().map(|range| (range.end - range.start) / PAGE).sum();
        ensure!(writable_pages <= MAX_SCANNED_PAGES, "it has many pages that it could have written to");
        self.process.memory.written_pages(map, &(self.lowest_break / PAGE * PAGE..program_break))
    }
}

fn is_template_descriptor(template: &Template, descriptor: RawFd) -> bool {
    usize::try_from(descriptor).is_ok_and(|index| index < template.descriptors.len())
}
