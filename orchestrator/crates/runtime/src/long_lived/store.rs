//! A directory in the home that holds paused sandboxes or snapshots, with a subdirectory for each.
//!
//! An entry is filled under the name `ID.partial` and then renamed, so it is either whole or absent. Whoever changes an
//! entry holds a file lock on it, which lets servers share a home.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use flashpan_audit::is_id;
use flashpan_backend::PinnedImage;
use flashpan_host::durable::{self, FileSync};
use flashpan_host::file_lock::FileLock;
use flashpan_host::store::{make_private_dir, remove_tree};
use serde::{Deserialize, Serialize};

use super::checkpoint::CheckpointManifest;
use super::record::SandboxRecord;
use crate::error::RuntimeError;

const FORMAT_VERSION: u32 = 1;
const RECORD_FILE: &str = "sandbox.json";
const PARTIAL: &str = "partial";

/// A `StoredSandbox` is the content of an entry's `sandbox.json`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StoredSandbox {
    pub record: SandboxRecord,
    #[serde(rename = "kept")]
    pub manifest: CheckpointManifest,
    pub image: PinnedImage,
    /// The name of a snapshot that was given one.
    pub name: Option<String>,
}

/// `Versioned` adds the format's version to what is stored.
#[derive(Serialize, Deserialize)]
pub struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    content: T,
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
    /// Opens the store in `dir`, and removes the partial entries that a killed server left there.
    pub fn open(dir: PathBuf, max_entries: u32) -> SandboxStore {
        for entry in fs::read_dir(&dir).into_iter().flatten().flatten() {
            if is_partial(&entry.path()) {
                // An entry that cannot be locked is being written by another server.
                let _ = StoreLock::acquire(entry.path());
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
        let entries = fs::read_dir(&self.dir).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok()).filter(|name| is_id(name)).collect()
    }

    /// Returns whether there is a whole entry `id`.
    pub fn contains(&self, id: &str) -> bool {
        is_id(id) && self.dir_of(id).exists()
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

    /// Creates and locks a partial entry `id`, unless the store is full.
    pub fn begin(&self, id: &str) -> Result<StoreLock, RuntimeError> {
        let limit = self.max_entries;
        if self.ids().len() >= limit as usize {
            let message = format!("{limit} are stored already; delete some, or raise `sandboxes.max_stored`");
            return Err(RuntimeError::Full(message));
        }
        let dir = self.dir_of(id).with_extension(PARTIAL);
        make_private_dir(&dir).map_err(RuntimeError::SandboxFailed)?;
        StoreLock::acquire(dir).map_err(|error| RuntimeError::SandboxFailed(error.into()))
    }
}

fn is_partial(dir: &Path) -> bool {
    dir.extension().is_some_and(|extension| extension == PARTIAL)
}

impl StoreLock {
    fn acquire(dir: PathBuf) -> std::io::Result<StoreLock> {
        let lock = FileLock::at(&dir, File::try_lock)?;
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

    /// Writes the record of a partial entry and makes the entry whole. It blocks until all of it is on the disk.
    pub fn commit(&mut self, stored: &StoredSandbox) -> Result<()> {
        durable::sync_files_in(&self.dir)?;
        self.write(stored)?;
        self.rename_to(self.dir.with_extension(""))
    }

    /// Deletes the entry. It first becomes partial, so a crash cannot leave a part of it that looks whole.
    pub fn delete(mut self) -> Result<()> {
        self.rename_to(self.dir.with_extension(PARTIAL))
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
        if is_partial(&self.dir)
            && let Err(error) = remove_tree(&self.dir)
        {
            tracing::warn!("{error:#}");
        }
    }
}
