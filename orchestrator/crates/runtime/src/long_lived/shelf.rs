//! Paused sandboxes and snapshots in the home, a directory for each.
//!
//! One is filled under another name and then renamed, so it is whole or absent. Whoever changes it holds a lock on it,
//! which lets servers share a home.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use flashpan_audit::is_id;
use flashpan_host::file_lock::FileLock;
use flashpan_host::store::{make_private_dir, remove_tree};
use serde::{Deserialize, Serialize};

use super::Record;
use super::base::Pinned;
use super::checkpoint::Kept;
use crate::Error;

const VERSION: u32 = 1;
const RECORD: &str = "sandbox.json";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Stored {
    pub record: Record,
    pub kept: Kept,
    pub image: Pinned,
    /// A snapshot's.
    pub name: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    content: T,
}

#[derive(Debug)]
pub struct Shelf {
    pub dir: PathBuf,
    most: u32,
}

/// The sole right to one directory. If that is unfinished, dropping this removes it.
#[derive(Debug)]
pub struct Claim {
    pub dir: PathBuf,
    lock: FileLock,
}

impl Shelf {
    /// Clears away what a killed server left unfinished.
    pub fn open(dir: PathBuf, most: u32) -> Shelf {
        let entries = fs::read_dir(&dir).into_iter().flatten().flatten().map(|entry| entry.path());
        entries.filter(|path| is_partial(path)).for_each(|path| drop(Claim::take(path)));
        Shelf { dir, most }
    }

    pub fn ids(&self) -> BTreeSet<String> {
        let entries = fs::read_dir(&self.dir).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok()).filter(|name| is_id(name)).collect()
    }

    pub fn has(&self, id: &str) -> bool {
        is_id(id) && self.dir.join(id).exists()
    }

    pub fn read(&self, id: &str) -> Result<Option<Stored>> {
        let path = self.dir.join(id).join(RECORD);
        let bytes = match is_id(id).then(|| fs::read(&path)) {
            Some(Err(error)) if error.kind() == ErrorKind::NotFound => return Ok(None),
            None => return Ok(None),
            Some(bytes) => bytes.with_context(|| format!("reading {}", path.display()))?,
        };
        let damaged = || format!("{} is damaged; restore it, or remove its directory", path.display());
        let Versioned { version, content: () } = serde_json::from_slice(&bytes).with_context(damaged)?;
        ensure!(version <= VERSION, "{} is from a newer Flashpan; upgrade this one", path.display());
        serde_json::from_slice(&bytes).with_context(damaged).map(Some)
    }

    pub fn claim(&self, id: &str) -> Result<Claim, Error> {
        Claim::take(self.dir.join(id)).map_err(|error| match error.kind() {
            ErrorKind::NotFound => Error::NotFound("sandbox", id.into()),
            ErrorKind::WouldBlock => {
                Error::Conflict("in_use", "another server on this home holds it; ask that one".into())
            }
            _ => Error::Broken(error.into()),
        })
    }

    pub fn begin(&self, id: &str) -> Result<Claim, Error> {
        if self.ids().len() >= self.most as usize {
            let message =
                format!("{} are stored already; delete some, or raise `sandboxes.max_stored`", self.most);
            return Err(Error::Full(message));
        }
        let dir = self.dir.join(format!("{id}.partial"));
        make_private_dir(&dir).and_then(|()| Ok(Claim::take(dir)?)).map_err(Error::Broken)
    }
}

fn is_partial(dir: &Path) -> bool {
    dir.extension().is_some_and(|ending| ending == "partial")
}

impl Claim {
    fn take(dir: PathBuf) -> std::io::Result<Claim> {
        let lock = FileLock::at(&dir, File::try_lock)?;
        Ok(Claim { dir, lock })
    }

    pub fn write(&self, stored: &Stored) -> Result<()> {
        let mut staged = tempfile::NamedTempFile::new_in(&self.dir)?;
        staged.write_all(&serde_json::to_vec(&Versioned { version: VERSION, content: stored })?)?;
        staged.as_file().sync_all()?;
        staged.persist(self.dir.join(RECORD))?;
        Ok(self.lock.sync_all()?)
    }

    /// Blocks until all of it is on the disk.
    pub fn commit(&mut self, stored: &Stored) -> Result<()> {
        for entry in fs::read_dir(&self.dir)? {
            File::open(entry?.path())?.sync_all()?;
        }
        self.write(stored)?;
        self.rename("")
    }

    pub fn remove(mut self) -> Result<()> {
        self.rename("partial")
    }

    fn rename(&mut self, ending: &str) -> Result<()> {
        let to = self.dir.with_extension(ending);
        fs::rename(&self.dir, &to)?;
        self.dir = to;
        Ok(File::open(self.dir.join(".."))?.sync_all()?)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let Some(Err(error)) = is_partial(&self.dir).then(|| remove_tree(&self.dir)) {
            tracing::warn!("{error:#}");
        }
    }
}
