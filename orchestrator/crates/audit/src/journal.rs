//! The journal of work in progress, from which the next process learns what a killed one was doing.
//!
//! Each process has one file, which it keeps locked for as long as it lives. The file is an array of slots, one for each
//! run, sandbox or build in progress. A slot is overwritten in place and never crosses a page, so a write costs
//! microseconds, needs no new disk space and cannot be torn by a kill. It has two lines of JSON, padded with spaces:
//!
//! 1. The [`Entry`], which is the record to write if the work is lost.
//! 2. The [`RecordPlace`] of the work's last record, noted just before that record is written. A slot that outlives its
//!    process is therefore lost exactly if the log does not have that record in that place.

use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use flashpan_host::file_lock::FileLock;
use flashpan_host::lock;
use flashpan_host::store::make_private_dir;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::id::{is_id, new_id};
use crate::segments::RecordPlace;

const VERSION: u32 = 1;
const SLOT_BYTES: usize = 1024;
/// The entry has this much of a slot, and the place has the rest.
const ENTRY_BYTES: usize = 832;

/// An `Entry` is the record that stands for some work if the work is lost.
#[derive(Debug, Serialize, Deserialize)]
pub struct Entry {
    version: u32,
    pub kind: String,
    pub fields: Value,
}

/// A `Journal` is the directory of journal files, with this process's own file once it has one.
#[derive(Debug)]
pub struct Journal {
    dir: PathBuf,
    own: Mutex<Option<Arc<JournalFile>>>,
}

/// A `JournalFile` is a file that this process has locked. Dropping it removes the file if every slot is free.
#[derive(Debug)]
pub struct JournalFile {
    path: PathBuf,
    file: FileLock,
    slots: Mutex<SlotTable>,
    is_dirty: AtomicBool,
}

#[derive(Debug, Default)]
struct SlotTable {
    count: usize,
    free: Vec<usize>,
}

/// A `Slot` is one slot that is in use. If it is dropped without being cleared, a later process finds it.
#[derive(Debug)]
pub struct Slot {
    file: Arc<JournalFile>,
    index: usize,
}

/// An `AbandonedSlot` is a slot whose process has gone, with what it holds.
#[derive(Debug)]
pub struct AbandonedSlot {
    pub slot: Slot,
    pub entry: Entry,
    pub last_record: Option<RecordPlace>,
}

impl Entry {
    /// Returns the entry for a record of this `kind`.
    pub fn new(kind: &str, fields: Value) -> Entry {
        Entry { version: VERSION, kind: kind.into(), fields }
    }
}

impl Journal {
    /// Uses `dir`, which is made when the first work begins.
    pub fn new(dir: PathBuf) -> Journal {
        Journal { dir, own: Mutex::default() }
    }

    /// Writes `entry` to a free slot.
    pub fn add(&self, entry: &Entry) -> Result<Slot> {
        let mut bytes = padded_line(entry, ENTRY_BYTES)?;
        bytes.resize(SLOT_BYTES, b' ');
        let file = self.own_file()?;
        let index = lock(&file.slots).take();
        let slot = Slot { file, index };
        match slot.write(0, &bytes) {
            Ok(()) => Ok(slot),
            Err(error) => {
                slot.clear();
                Err(error)
            }
        }
    }

    fn own_file(&self) -> Result<Arc<JournalFile>> {
        let mut own = lock(&self.own);
        loop {
            if let Some(file) = &*own {
                return Ok(Arc::clone(file));
            }
            make_private_dir(&self.dir)?;
            let path = self.dir.join(new_id());
            let file = File::options().write(true).create_new(true).mode(0o600).open(&path);
            let file = file.with_context(|| format!("making {}", path.display()))?;
            // Until it is locked, another process may take the empty file for abandoned, and remove it.
            *own = lock_if_free(file)?.map(|file| JournalFile::new(path, file, 0));
        }
    }

    /// Returns this process's file if it has changes that are not flushed. The caller must then flush it.
    pub fn take_unsynced(&self) -> Option<Arc<JournalFile>> {
        lock(&self.own).clone().filter(|file| file.is_dirty.swap(false, Ordering::Relaxed))
    }

    /// Takes over the files whose processes have gone, and returns their slots that are in use.
    pub fn take_abandoned(&self) -> Vec<AbandonedSlot> {
        let mut found = Vec::new();
        for file in fs::read_dir(&self.dir).into_iter().flatten().flatten() {
            if file.file_name().to_str().is_some_and(is_id) {
                match read_if_abandoned(&file.path()) {
                    Ok(slots) => found.extend(slots),
                    Err(error) => tracing::warn!("reading {}: {error:#}", file.path().display()),
                }
            }
        }
        found
    }
}

/// Locks a journal file, unless another process has it locked or has removed it.
fn lock_if_free(file: File) -> Result<Option<FileLock>> {
    match FileLock::on(file, File::try_lock) {
        Ok(file) => Ok((file.metadata()?.nlink() > 0).then_some(file)),
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        Err(error) => Err(error.into()),
    }
}

fn read_if_abandoned(path: &Path) -> Result<Vec<AbandonedSlot>> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }

    let file = match File::options().read(true).write(true).open(path) {
        // Its process has just exited, or is another user's.
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) => None,
        file => lock_if_free(file?)?,
    };
    let Some(file) = file else { return Ok(Vec::new()) };
    let mut bytes = Vec::new();
    (&*file).read_to_end(&mut bytes)?;
    let file = JournalFile::new(path.into(), file, bytes.len() / SLOT_BYTES);

    let mut found = Vec::new();
    for (index, bytes) in bytes.chunks_exact(SLOT_BYTES).enumerate() {
        let (entry, place) = bytes.split_at(ENTRY_BYTES);
        // A newer Flashpan's slot is left for it.
        if serde_json::from_slice(entry).is_ok_and(|Versioned { version }| version > VERSION) {
            continue;
        }
        match serde_json::from_slice(entry).ok().filter(|entry: &Entry| entry.fields.is_object()) {
            Some(entry) => found.push(AbandonedSlot {
                slot: Slot { file: Arc::clone(&file), index },
                entry,
                last_record: serde_json::from_slice(place).ok(),
            }),
            None => lock(&file.slots).free.push(index),
        }
    }
    Ok(found)
}

fn padded_line(value: &impl Serialize, length: usize) -> Result<Vec<u8>> {
    let mut line = serde_json::to_vec(value)?;
    ensure!(line.len() < length, "its entry has more than {length} bytes");
    line.resize(length - 1, b' ');
    line.push(b'\n');
    Ok(line)
}

impl JournalFile {
    fn new(path: PathBuf, file: FileLock, count: usize) -> Arc<JournalFile> {
        let slots = Mutex::new(SlotTable { count, free: Vec::new() });
        Arc::new(JournalFile { path, file, slots, is_dirty: false.into() })
    }

    /// Flushes the file to the disk.
    pub fn sync(&self) -> std::io::Result<()> {
        self.file.sync_data()
    }
}

impl Drop for JournalFile {
    fn drop(&mut self) {
        let slots = lock(&self.slots);
        if slots.free.len() == slots.count {
            // Should this fail, the next process finds nothing in the file, and removes it.
            let _ = fs::remove_file(&self.path);
        }
    }
}

impl SlotTable {
    fn take(&mut self) -> usize {
        self.free.pop().unwrap_or_else(|| {
            self.count += 1;
            self.count - 1
        })
    }
}

impl Slot {
    fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let written = self.file.file.write_all_at(bytes, (self.index * SLOT_BYTES + offset) as u64);
        self.file.is_dirty.store(true, Ordering::Relaxed);
        written.with_context(|| format!("writing {}", self.file.path.display()))
    }

    /// Notes where the work's last record is about to be written. A failure is no reason to withhold that record.
    pub fn note_last_record(&self, place: &RecordPlace) {
        let line = padded_line(place, SLOT_BYTES - ENTRY_BYTES);
        if let Err(error) = line.and_then(|line| self.write(ENTRY_BYTES, &line)) {
            tracing::warn!("{error:#}");
        }
    }

    /// Frees the slot, once its work has been recorded.
    pub fn clear(self) {
        // Should this fail, the place that was noted still shows that the work was recorded.
        let _ = self.write(0, &[b' '; SLOT_BYTES]);
        lock(&self.file.slots).free.push(self.index);
    }
}
