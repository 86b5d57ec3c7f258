//! A directory in the home that holds paused sandboxes or snapshots, with a subdirectory for each.
//!
//! An entry is filled under the name `ID.partial` and then renamed, so it is either whole or absent. Whoever changes an
//! entry holds a file lock on it, which lets servers share a home.
//!
//! To be replaced, an entry is renamed to `ID.old` until the new one has its name. A server that is killed between the
//! two renames leaves only `ID.old`, which the next one puts back. Exchanging the names in one step would be simpler, but
//! some file systems cannot do that.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use flashpan_audit::is_id;
use flashpan_backend::PinnedImage;
use flashpan_host::durable::{self, FileSync};
use flashpan_host::file_lock::FileLock;
use flashpan_host::store::{make_private_dir, remove_tree};
use serde::{Deserialize, Serialize};

use super::checkpoint::CheckpointManifest;
use super::clock::now_millis;
use super::record::SandboxRecord;
use crate::error::RuntimeError;

/// Version 2 adds copies that are suspended or in use. An entry of version 1 reads as one that is neither.
const FORMAT_VERSION: u32 = 2;
const RECORD_FILE: &str = "sandbox.json";
const PARTIAL: &str = "partial";
const OLD: &str = "old";

/// A `StoredSandbox` is the content of an entry's `sandbox.json`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StoredSandbox {
    pub record: SandboxRecord,
    #[serde(rename = "kept")]
    pub manifest: CheckpointManifest,
    pub image: PinnedImage,
    /// The name of a snapshot that was given one.
    pub name: Option<String>,
    /// When the checkpoint was stored.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stored_at: Option<u64>,
    /// It is present if the server stored the sandbox unasked, so that it is suspended and not paused.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time_left: Option<TimeLeft>,
    /// Whether a server has started the sandbox from this copy. That server holds the lock for as long as it lives.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_in_use: bool,
}

/// `TimeLeft` is how long a suspended sandbox has until its timeout, and until the end of its maximum lifetime.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct TimeLeft {
    pub timeout_ms: u64,
    pub lifetime_ms: u64,
}

impl StoredSandbox {
    /// Makes this copy the sandbox again, after the instance that was started from it has been lost. The retention
    /// starts afresh, since it does not count while a sandbox runs.
    pub fn roll_back(&mut self) {
        self.is_in_use = false;
        self.stored_at = self.stored_at.or(self.record.paused_at);
        self.record.rolled_back_to = self.stored_at;
        self.record.rolled_back_at = Some(now_millis());
        self.record.paused_at = self.record.paused_at.map(|_| now_millis());
    }
}

/// `Versioned` adds the format's version to what is stored.
#[derive(Serialize, Deserialize)]
pub struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    content: T,
}

/// A `RecordStamp` changes whenever an entry's record is replaced, and is cheaper to get than the record.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RecordStamp {
    inode: u64,
    size: u64,
    changed_at: (i64, i64),
}

/// A `SandboxStore` is one directory of stored sandboxes.
#[derive(Debug)]
pub struct SandboxStore {
    dir: PathBuf,
    max_entries: u32,
}

/// A `StoreLock` is the sole right to change one entry. Dropping it removes an entry that is partial.
#[derive(Debug)]
pub struct StoreLock {
    dir: PathBuf,
    _lock: FileLock,
}

impl SandboxStore {
    /// Opens the store in `dir`, and undoes whatever a killed server left half done there.
    pub fn open(dir: PathBuf, max_entries: u32) -> SandboxStore {
        let paths: Vec<_> =
            fs::read_dir(&dir).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
        // An entry that cannot be locked is being changed by another server.
        for path in paths.iter().filter(|path| has_extension(path, PARTIAL)) {
            let _ = StoreLock::acquire(path.clone());
        }
        for path in paths.iter().filter(|path| has_extension(path, OLD)) {
            let Ok(mut old) = StoreLock::acquire(path.clone()) else { continue };
            let whole = path.with_extension("");
            let recovered = if whole.exists() { remove_tree(path) } else { old.rename_to(whole) };
            if let Err(error) = recovered {
                tracing::error!("recovering {}: {error:#}", path.display());
            }
        }
        SandboxStore { dir, max_entries }
    }

    /// Returns the directory of the entry `id`.
    pub fn dir_of(&self, id: &str) -> PathBuf {
        self.dir.join(id)
    }

    /// Returns the ids of the whole entries, which sort from the oldest to the newest.
    pub fn ids(&self) -> BTreeSet<String> {
        self.try_ids().unwrap_or_default()
    }

    /// Does as [`SandboxStore::ids`], but fails if the directory cannot be read.
    pub fn try_ids(&self) -> std::io::Result<BTreeSet<String>> {
        let names =
            fs::read_dir(&self.dir)?.map(|entry| Ok(entry?.file_name().into_string().unwrap_or_default()));
        let mut ids = names.collect::<std::io::Result<BTreeSet<_>>>()?;
        ids.retain(|name| is_id(name));
        Ok(ids)
    }

    /// Returns when an entry was last added or removed, or `None` if none ever was.
    pub fn changed_at(&self) -> Option<SystemTime> {
        self.dir.metadata().and_then(|metadata| metadata.modified()).ok()
    }

    /// Returns whether there is a whole entry `id`.
    pub fn contains(&self, id: &str) -> bool {
        is_id(id) && self.dir_of(id).exists()
    }

    /// Returns the stamp of the entry `id`, if there is one.
    pub fn stamp(&self, id: &str) -> Option<RecordStamp> {
        let file = self.dir_of(id).join(RECORD_FILE).metadata().ok()?;
        Some(RecordStamp {
            inode: file.ino(),
            size: file.len(),
            changed_at: (file.ctime(), file.ctime_nsec()),
        })
    }

    /// Reads the entry `id`, if there is one.
    pub fn read(&self, id: &str) -> Result<Option<StoredSandbox>> {
        if !is_id(id) {
            return Ok(None);
        }
        let path = self.dir_of(id).join(RECORD_FILE);
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            result => result.with_context(|| format!("reading {}", path.display()))?,
        };
        let damaged = || format!("{} is damaged; restore it, or remove its directory", path.display());
        let Versioned { version, content: () } = serde_json::from_slice(&bytes).with_context(damaged)?;
        ensure!(version <= FORMAT_VERSION, "{} is from a newer Flashpan; upgrade this one", path.display());
        serde_json::from_slice(&bytes).with_context(damaged).map(Some)
    }

    /// Locks the entry `id`. It does not wait for another server that holds the lock.
    pub fn lock(&self, id: &str) -> Result<StoreLock, RuntimeError> {
        StoreLock::acquire(self.dir_of(id)).map_err(|error| match error.kind() {
            ErrorKind::NotFound => RuntimeError::NotFound("sandbox", id.into()),
            ErrorKind::WouldBlock => {
                RuntimeError::Conflict("in_use", "another server on this home holds it; ask that one".into())
            }
            _ => RuntimeError::SandboxFailed(error.into()),
        })
    }

    /// Refuses one more entry if the store has `allowance` more than its limit.
    pub fn check_room(&self, allowance: usize) -> Result<(), RuntimeError> {
        let limit = self.max_entries;
        if self.ids().len() >= limit as usize + allowance {
            let message = format!("{limit} are stored already; delete some, or raise `sandboxes.max_stored`");
            return Err(RuntimeError::Full(message));
        }
        Ok(())
    }

    /// Creates and locks an empty partial entry `id`.
    pub fn begin(&self, id: &str) -> Result<StoreLock, RuntimeError> {
        let dir = self.dir_of(id).with_extension(PARTIAL);
        // The files of an earlier attempt have the same names, and would pass for the new ones.
        remove_tree(&dir).and_then(|()| make_private_dir(&dir)).map_err(RuntimeError::SandboxFailed)?;
        StoreLock::acquire(dir).map_err(|error| RuntimeError::SandboxFailed(error.into()))
    }
}

fn has_extension(dir: &Path, extension: &str) -> bool {
    dir.extension().is_some_and(|own| own == extension)
}

impl StoreLock {
    fn acquire(dir: PathBuf) -> std::io::Result<StoreLock> {
        let lock = FileLock::at(&dir, File::try_lock)?;
        // Another server may have replaced the entry between the opening and the locking.
        if lock.metadata()?.ino() != dir.metadata()?.ino() {
            return Err(ErrorKind::WouldBlock.into());
        }
        Ok(StoreLock { dir, _lock: lock })
    }

    /// Returns the entry's directory.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Replaces the entry's record, and blocks until the new one is on the disk.
    pub fn write(&self, stored: &StoredSandbox) -> Result<()> {
        let json = serde_json::to_vec(&Versioned { version: FORMAT_VERSION, content: stored })?;
        Ok(durable::write_file(&self.dir.join(RECORD_FILE), &json, FileSync::ContentAndName)?)
    }

    /// Writes the record of a partial entry and makes the entry whole, in the place of `replaced`. It blocks until all
    /// of it is on the disk. After a failure this entry is still partial, and `replaced` is as it was.
    pub fn commit(&mut self, stored: &StoredSandbox, mut replaced: Option<&mut StoreLock>) -> Result<()> {
        durable::sync_files_in(&self.dir)?;
        self.write(stored)?;
        let [whole, old, partial] = ["", OLD, PARTIAL].map(|extension| self.dir.with_extension(extension));
        let made_way = match &mut replaced {
            Some(replaced) if replaced.dir != old => remove_tree(&old).and_then(|()| replaced.rename_to(old)),
            _ => Ok(()),
        };
        let committed = made_way.and_then(|()| self.rename_to(whole.clone()));
        if committed.is_err() {
            let _ = self.rename_to(partial.clone());
        }
        // Should this fail, the next start finishes it.
        let destination = if committed.is_ok() { partial } else { whole };
        if let Some(Err(error)) = replaced.map(|replaced| replaced.rename_to(destination)) {
            tracing::warn!("moving an older stored copy: {error:#}");
        }
        committed
    }

    /// Deletes the entry, which is removed from the disk when the lock is dropped. It first becomes partial, so a crash
    /// cannot leave a part of it that looks whole.
    pub fn delete(&mut self) -> Result<()> {
        let before = self.dir.clone();
        // What a failed replacement has left would come back at the next start, or is in the way.
        for leftover in ["", OLD, PARTIAL].map(|extension| before.with_extension(extension)) {
            if leftover != before {
                remove_tree(&leftover)?;
            }
        }
        self.rename_to(before.with_extension(PARTIAL)).inspect_err(|_| drop(self.rename_to(before)))
    }

    fn rename_to(&mut self, dir: PathBuf) -> Result<()> {
        let result = durable::rename(&self.dir, &dir);
        // The entry may have moved even if flushing its parent failed.
        if result.is_ok() || !self.dir.exists() {
            self.dir = dir;
        }
        Ok(result?)
    }
}

impl Drop for StoreLock {
    fn drop(&mut self) {
        if has_extension(&self.dir, PARTIAL)
            && let Err(error) = remove_tree(&self.dir)
        {
            tracing::warn!("{error:#}");
        }
    }
}
