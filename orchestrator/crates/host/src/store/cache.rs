//! The cache, `FLASHPAN_CACHE`, holds what can be made again. Processes share it safely.
//!
//! An entry is the directory `KIND/KEY`. It is built in `KEY.partial` and renamed, so it is complete or absent. Its
//! builder holds `KEY.lock`, and its users hold a shared lock on its directory, which keeps it from being removed.

use std::fs::{self, File, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

use super::dirs::{locate, make_private_dir, remove_tree};
use super::seal;
use crate::durable::{self, DirSync};
use crate::file_lock::FileLock;
use crate::progress::ProgressStep;

/// This names the directory for the present layout. A new layout gets a new directory.
const LAYOUT: &str = "v1";

/// A `Cache` is a handle to the cache directory.
#[derive(Debug, Clone)]
pub struct Cache {
    root: PathBuf,
}

/// A `CacheClaim` is either an existing entry or the sole right to build it.
#[derive(Debug)]
pub enum CacheClaim {
    Ready(CacheEntry),
    Vacant(StagedEntry),
}

/// A `CacheEntry` is a complete entry, which is kept from removal while this value lives.
#[derive(Debug)]
pub struct CacheEntry {
    pub dir: PathBuf,
    lock: FileLock,
}

/// A `StagedEntry` is an entry that is being built. Dropping it discards the work.
#[derive(Debug)]
pub struct StagedEntry {
    pub dir: PathBuf,
    _lock: FileLock,
}

/// Returns the key for whatever is made from exactly these inputs.
pub fn key(inputs: &[&str]) -> String {
    let mut digest = Sha256::new();
    for input in inputs {
        digest.update(input.len().to_le_bytes());
        digest.update(input);
    }
    hex::encode(&digest.finalize()[..10])
}

/// Returns a string that changes when the file is replaced or altered. It is far cheaper than a digest.
pub fn file_identity(path: &Path) -> Result<String> {
    let file = fs::metadata(path).with_context(|| format!("reading {}", path.display()))?;
    Ok(format!("{} {} {} {}.{}", path.display(), file.ino(), file.len(), file.mtime(), file.mtime_nsec()))
}

impl Cache {
    /// Opens the cache that the environment names, or the default cache.
    pub fn open() -> Result<Cache> {
        Cache::at(&locate("FLASHPAN_CACHE", "XDG_CACHE_HOME", ".cache")?)
            .context("the cache cannot be used; set FLASHPAN_CACHE to a directory that you can write to")
    }

    /// Opens the cache in `dir`, making it if it is missing.
    pub fn at(dir: &Path) -> Result<Cache> {
        // Private, because images hold setuid programs.
        let root = dir.join(LAYOUT);
        make_private_dir(&root)?;
        if fs::metadata(&root)?.mode() & 0o077 != 0 {
            fs::set_permissions(&root, Permissions::from_mode(0o700))
                .with_context(|| format!("closing {} to other users", root.display()))?;
        }
        Ok(Cache { root })
    }

    /// Returns the directory that holds a subdirectory for each kind of entry.
    pub fn dir(&self) -> &Path {
        &self.root
    }

    /// Returns the directory for one kind of entry, making it if it is missing.
    pub fn kind_dir(&self, kind: &str) -> Result<PathBuf> {
        let dir = self.root.join(kind);
        make_private_dir(&dir)?;
        Ok(dir)
    }

    /// Returns the entry if it exists. It does not look for damage.
    pub fn get(&self, kind: &str, key: &str) -> Option<CacheEntry> {
        CacheEntry::open(self.root.join(kind).join(key))
    }

    /// Returns the entry, or the sole right to build it if it is missing or damaged. It waits while another builds it.
    pub async fn claim(&self, kind: &str, key: &str) -> Result<CacheClaim> {
        let started = Instant::now();
        let mut waiting = None;
        loop {
            if let Some(entry) =
                self.get(kind, key).filter(|entry| seal::find_damaged_file(&entry.dir).is_none())
            {
                return Ok(CacheClaim::Ready(entry));
            }
            let dir = self.kind_dir(kind)?.join(key);
            if let Some(staged) = StagedEntry::reserve(&dir)? {
                // A damaged entry is removed even while it is in use, since its users cannot rely on it.
                if let Some(file) = seal::find_damaged_file(&dir) {
                    tracing::warn!("{} is damaged, and is being made again", dir.join(file).display());
                    fs::rename(&dir, &staged.dir)?;
                    remove_tree(&staged.dir)?;
                }
                if !dir.exists() {
                    fs::create_dir(&staged.dir)?;
                    return Ok(CacheClaim::Vacant(staged));
                }
            }
            if waiting.is_none() && started.elapsed() > Duration::from_secs(5) {
                waiting =
                    Some(ProgressStep::start(&format!("waiting for another build of {}", dir.display())));
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    /// Removes an entry unless it is in use. Returns whether it is gone.
    pub fn remove(&self, kind: &str, key: &str) -> Result<bool> {
        let dir = self.kind_dir(kind)?.join(key);
        let Some(staged) = StagedEntry::reserve(&dir)? else { return Ok(false) };
        let entry = match File::open(&dir) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(true),
            entry => entry?,
        };
        let Ok(_unused) = FileLock::on(entry, File::try_lock) else { return Ok(false) };
        // Dropping `staged` deletes the files.
        fs::rename(&dir, &staged.dir)?;
        Ok(true)
    }

    /// Removes the entries whose keys are unwanted, and returns how many of those remain because they are in use.
    pub fn remove_where(&self, kind: &str, is_unwanted: impl Fn(&str) -> bool) -> Result<usize> {
        let mut busy = 0;
        for key in self.keys(kind)?.iter().filter(|key| is_unwanted(key)) {
            if !self.remove(kind, key)? {
                busy += 1;
            }
        }
        Ok(busy)
    }

    /// Returns the keys of one kind, of complete entries and of unfinished ones, most recently used first.
    pub fn keys(&self, kind: &str) -> Result<Vec<String>> {
        let mut found = Vec::new();
        for entry in fs::read_dir(self.kind_dir(kind)?)?.flatten() {
            if let Ok(metadata) = entry.metadata()
                && metadata.is_dir()
                && let Some(key) = entry.path().file_stem()
            {
                found.push((metadata.modified()?, key.to_string_lossy().into_owned()));
            }
        }
        found.sort_by(|a, b| b.cmp(a));
        Ok(found.into_iter().map(|(_, key)| key).collect())
    }
}

impl CacheEntry {
    fn open(dir: PathBuf) -> Option<CacheEntry> {
        let lock = FileLock::at(&dir, File::try_lock_shared).ok()?;
        // The entry may have been removed between the opening and the locking.
        (fs::metadata(&dir).ok()?.ino() == lock.metadata().ok()?.ino()).then_some(CacheEntry { dir, lock })
    }

    /// Has the next [`Cache::claim`] make this entry again, even while it is in use. An entry that has taken its place
    /// is left alone.
    pub fn mark_damaged(&self) -> Result<()> {
        seal::void(&self.lock)
    }

    /// Marks the entry as just used, so that [`Cache::keys`] lists it first.
    pub fn touch(&self) -> Result<()> {
        Ok(self.lock.set_modified(SystemTime::now())?)
    }
}

impl StagedEntry {
    /// Takes the builder's lock, if it is free, and clears what a killed builder left.
    fn reserve(entry: &Path) -> Result<Option<StagedEntry>> {
        let path = entry.with_extension("lock");
        let file = File::create(&path).with_context(|| format!("making {}", path.display()))?;
        let lock = match FileLock::on(file, File::try_lock) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
            lock => lock?,
        };
        let dir = entry.with_extension("partial");
        remove_tree(&dir)?;
        Ok(Some(StagedEntry { dir, _lock: lock }))
    }

    /// Moves in, as the content of this entry, a directory that was filled elsewhere in the cache.
    pub fn adopt(self, filled: &Path) -> Result<StagedEntry> {
        fs::rename(filled, &self.dir)?;
        Ok(self)
    }

    /// Seals the entry, flushes its files to the disk and gives it its final name. Whoever filled a subdirectory has
    /// flushed it, since flushing the whole file system would wait for all that any sandbox has written.
    pub async fn commit(self) -> Result<CacheEntry> {
        tokio::task::spawn_blocking(move || {
            let lock = FileLock::at(&self.dir, File::lock_shared)?;
            seal::write(&self.dir)?;
            let dir = self.dir.with_extension("");
            durable::commit_dir(&self.dir, &dir, DirSync::FilesEntriesAndName)?;
            Ok(CacheEntry { dir, lock })
        })
        .await?
    }
}

impl Drop for StagedEntry {
    fn drop(&mut self) {
        if let Err(error) = remove_tree(&self.dir) {
            tracing::warn!("{error:#}");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn vacant(cache: &Cache, key: &str) -> StagedEntry {
        match cache.claim("things", key).await.unwrap() {
            CacheClaim::Vacant(staged) => staged,
            CacheClaim::Ready(entry) => panic!("{entry:?} exists"),
        }
    }

    #[tokio::test]
    async fn an_abandoned_build_leaves_no_entry() {
        let dir = tempfile::tempdir().unwrap();
        let cache = Cache::at(dir.path()).unwrap();
        let staged = vacant(&cache, "a").await;
        fs::write(staged.dir.join("half"), "").unwrap();
        drop(staged);
        assert_eq!(cache.keys("things").unwrap(), [""; 0]);
    }

    #[tokio::test]
    async fn a_killed_builders_files_do_not_reach_the_next_build() {
        let dir = tempfile::tempdir().unwrap();
        let cache = Cache::at(dir.path()).unwrap();
        fs::create_dir_all(cache.kind_dir("things").unwrap().join("a.partial/half")).unwrap();
        let entry = vacant(&cache, "a").await.commit().await.unwrap();
        assert!(!entry.dir.join("half").exists());
    }

    #[tokio::test]
    async fn a_second_claim_waits_for_the_first_build() {
        let dir = tempfile::tempdir().unwrap();
        let cache = Cache::at(dir.path()).unwrap();
        let first = vacant(&cache, "a").await;
        let (second, _) = tokio::join!(cache.claim("things", "a"), first.commit());
        assert!(matches!(second.unwrap(), CacheClaim::Ready(_)));
    }

    #[tokio::test]
    async fn a_damaged_entry_is_built_again_though_it_is_in_use() {
        let dir = tempfile::tempdir().unwrap();
        let cache = Cache::at(dir.path()).unwrap();
        let staged = vacant(&cache, "a").await;
        fs::write(staged.dir.join("file"), "whole").unwrap();
        let held = staged.commit().await.unwrap();
        assert!(matches!(cache.claim("things", "a").await.unwrap(), CacheClaim::Ready(_)));
        fs::write(held.dir.join("file"), "cut").unwrap();
        vacant(&cache, "a").await;
    }

    #[tokio::test]
    async fn marking_an_entry_as_damaged_replaces_it_and_never_its_successor() {
        let dir = tempfile::tempdir().unwrap();
        let cache = Cache::at(dir.path()).unwrap();
        let old = vacant(&cache, "a").await.commit().await.unwrap();
        old.mark_damaged().unwrap();
        vacant(&cache, "a").await.commit().await.unwrap();
        old.mark_damaged().unwrap();
        assert!(matches!(cache.claim("things", "a").await.unwrap(), CacheClaim::Ready(_)));
    }

    #[tokio::test]
    async fn removal_spares_an_entry_in_use() {
        let dir = tempfile::tempdir().unwrap();
        let cache = Cache::at(dir.path()).unwrap();
        let _held = vacant(&cache, "held").await.commit().await.unwrap();
        vacant(&cache, "idle").await.commit().await.unwrap();
        assert_eq!(cache.remove_where("things", |_| true).unwrap(), 1);
        assert_eq!(cache.keys("things").unwrap(), ["held"]);
    }
}
