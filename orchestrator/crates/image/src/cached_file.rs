//! A handle to a kernel or a disk in the cache.

use std::path::PathBuf;

use anyhow::Result;
use flashpan_host::store::cache::{self, CacheEntry};
use sha2::{Digest, Sha256};

/// A `CachedFile` is a file that any uid may read once it is linked into a jail. It is kept from removal while this
/// value lives.
#[derive(Debug)]
pub struct CachedFile {
    pub path: PathBuf,
    identity: Option<String>,
    _guard: Box<dyn std::fmt::Debug + Send + Sync>,
}

impl CachedFile {
    /// Returns the file `name` in a cache entry.
    pub(crate) fn new(entry: CacheEntry, name: &str) -> CachedFile {
        CachedFile::with_guard(entry.dir.join(name), entry)
    }

    /// Returns the file at `path`, which exists for as long as `guard` lives.
    pub(crate) fn with_guard(
        path: PathBuf,
        guard: impl std::fmt::Debug + Send + Sync + 'static,
    ) -> CachedFile {
        CachedFile { identity: cache::file_identity(&path).ok(), path, _guard: Box::new(guard) }
    }

    /// Returns whether the file has been neither replaced nor written to since it was opened.
    pub fn is_unchanged(&self) -> bool {
        cache::file_identity(&self.path).ok() == self.identity
    }

    /// Returns the file's SHA-256, which is worked out once and then kept beside the file.
    pub fn digest(&self) -> Result<String> {
        let digest_file = self.path.with_extension("sha256");
        if let Some(known) = std::fs::read_to_string(&digest_file).ok().filter(|known| known.len() == 64) {
            return Ok(format!("sha256:{known}"));
        }
        let digest = hex::encode(Sha256::digest(std::fs::read(&self.path)?));
        // The cache may be another user's.
        let _ = std::fs::write(digest_file, &digest);
        Ok(format!("sha256:{digest}"))
    }
}
