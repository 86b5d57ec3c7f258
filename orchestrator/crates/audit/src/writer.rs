//! Takes turns at the chain with the other processes that share the home, without ever waiting long for one.
//!
//! A process may be stopped while it holds the log's lock. So no thread waits for that lock while it holds the mutex, and
//! the wait has one deadline for the whole process: once that has passed, every write fails at once until the lock is
//! free. Records of what has happened already are kept in a backlog meanwhile.

use std::collections::VecDeque;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use flashpan_host::file_lock::{FileLock, retry_while_locked};
use flashpan_host::lock;
use serde_json::Value;

use crate::chain::{Chain, RecordTooLarge};
use crate::journal::Slot;

/// Nothing new starts while there is a backlog, so it holds only the ends of the work that was in progress. Beyond this
/// number a record is dropped, and its work is later recorded as lost.
const MAX_BACKLOG: usize = 65_536;

/// A `PendingRecord` is a record that has yet to be signed and written.
#[derive(Debug)]
pub struct PendingRecord {
    pub kind: String,
    pub fields: Value,
    /// This is the journal's slot for the work that the record ends.
    pub slot: Option<Slot>,
}

/// A `Writer` is this process's access to the chain.
#[derive(Debug)]
pub struct Writer {
    dir: PathBuf,
    /// This is the open directory, which is locked for each change.
    dir_file: File,
    lock_timeout: Duration,
    state: Mutex<WriterState>,
}

#[derive(Debug)]
struct WriterState {
    chain: Chain,
    /// This is the time since which every attempt has found the lock held by another process.
    locked_out_since: Option<Instant>,
    backlog: VecDeque<PendingRecord>,
}

/// A `Turn` is one thread's sole right to write.
struct Turn<'a> {
    /// This is declared first so that it is released first: the next thread locks the same descriptor.
    _file_lock: FileLock<&'a File>,
    state: MutexGuard<'a, WriterState>,
}

impl Writer {
    /// Returns the writer of `chain`, which is in `dir`, after finding the chain's end.
    pub fn open(dir: &Path, chain: Chain, lock_timeout: Duration) -> Result<Writer> {
        let state = Mutex::new(WriterState { chain, locked_out_since: None, backlog: VecDeque::new() });
        let writer = Writer { dir: dir.into(), dir_file: File::open(dir)?, lock_timeout, state };
        writer.with_chain(Chain::find_end)?;
        Ok(writer)
    }

    /// Takes the lock, writes the backlog, and then runs `work`.
    pub fn with_chain<T>(&self, work: impl FnOnce(&mut Chain) -> Result<T>) -> Result<T> {
        let written = self.wait_for_turn().and_then(|mut turn| {
            turn.state.write_backlog()?;
            work(&mut turn.state.chain)
        });
        written.with_context(|| format!("writing the audit log in {}", self.dir.display()))
    }

    fn wait_for_turn(&self) -> Result<Turn<'_>> {
        let try_turn = || {
            let mut state = lock(&self.state);
            let file_lock = FileLock::on(&self.dir_file, File::try_lock);
            state.locked_out_since =
                file_lock.is_err().then(|| state.locked_out_since.unwrap_or_else(Instant::now));
            Ok(Turn { _file_lock: file_lock?, state })
        };
        let since = lock(&self.state).locked_out_since.unwrap_or_else(Instant::now);
        retry_while_locked(&self.dir, since, self.lock_timeout, try_turn)
    }

    /// Writes a record of something that has happened already. If that fails, the record joins the backlog.
    pub fn write_or_defer(&self, mut record: PendingRecord) -> Result<()> {
        let written = self.with_chain(|chain| record.write(chain));
        if written.is_err() {
            self.defer(record);
        }
        written
    }

    /// Adds a record to the backlog.
    pub fn defer(&self, record: PendingRecord) {
        let mut state = lock(&self.state);
        if state.backlog.len() < MAX_BACKLOG {
            state.backlog.push_back(record);
        }
    }

    /// Writes the backlog, if there is one, and finds out whether a lock that was held has been released.
    pub fn catch_up(&self) -> Result<()> {
        let state = lock(&self.state);
        let is_behind = state.locked_out_since.is_some() || !state.backlog.is_empty();
        drop(state);
        if is_behind { self.with_chain(|_| Ok(())) } else { Ok(()) }
    }

    /// Returns the newest file if it has records that are not flushed. The caller must then flush it.
    pub fn take_unsynced(&self) -> Option<Arc<File>> {
        lock(&self.state).chain.take_unsynced()
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        if let Err(error) = self.catch_up() {
            tracing::error!("{error:#}");
        }
    }
}

impl WriterState {
    fn write_backlog(&mut self) -> Result<()> {
        while let Some(record) = self.backlog.front_mut() {
            match record.write(&mut self.chain) {
                // It would hold up every other record for ever.
                Err(error) if error.is::<RecordTooLarge>() => tracing::error!("{error}"),
                written => written?,
            }
            self.backlog.pop_front();
        }
        Ok(())
    }
}

impl PendingRecord {
    fn write(&mut self, chain: &mut Chain) -> Result<()> {
        chain.append_and_announce(&self.kind, &mut self.fields, |place| {
            if let Some(slot) = &self.slot {
                slot.note_last_record(place);
            }
        })?;
        if let Some(slot) = self.slot.take() {
            slot.clear();
        }
        Ok(())
    }
}
