//! Stores the archives that `COPY` steps read. They are kept as they came, and only a build opens them.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use flashpan_host::spawn_detached;
use flashpan_host::store::make_private_dir;
use flashpan_image::compression::copy_within;
use flashpan_runtime::{Principal, Quota};
use flashpan_types::OwnerId;
use flashpan_types::policy::InvalidRequest;
use tempfile::{NamedTempFile, TempPath};

use super::error::{MAX_UPLOAD_BYTES, TemplateError};

/// These bound each owner's uploads.
const MAX_BYTES: u64 = 4 << 30;
const MAX_COUNT: usize = 1024;
/// An upload expires this long after it was last asked for.
const MAX_AGE: Duration = Duration::from_secs(3600);
const MAX_CONCURRENT_UPLOADS: usize = 4;

/// An `Upload` is one stored archive. Its file lasts as long as any build that needs it.
#[derive(Debug)]
pub struct Upload {
    path: TempPath,
    bytes: u64,
}

/// An `UploadKey` identifies an upload. The hash is not verified, so the owner is part of the key: no owner is given
/// another's archive.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct UploadKey {
    owner: OwnerId,
    hash: String,
}

#[derive(Debug)]
struct StoredUpload {
    upload: Arc<Upload>,
    last_used: Instant,
}

impl StoredUpload {
    fn is_held_by_a_build(&self) -> bool {
        Arc::strong_count(&self.upload) > 1
    }
}

type UploadMap = HashMap<UploadKey, StoredUpload>;

/// An `UploadStore` holds the uploaded archives of all owners, until they expire or the server stops.
#[derive(Debug)]
pub struct UploadStore {
    dir: PathBuf,
    archives: Mutex<UploadMap>,
    receiving: Quota,
}

impl Upload {
    /// Opens the archive for reading.
    pub fn open(&self) -> std::io::Result<File> {
        File::open(&self.path)
    }
}

impl UploadStore {
    /// Returns an empty store that keeps its files in `dir`.
    pub(super) fn new(dir: PathBuf) -> UploadStore {
        UploadStore { dir, archives: Mutex::default(), receiving: Quota::new(MAX_CONCURRENT_UPLOADS) }
    }

    fn archives(&self) -> MutexGuard<'_, UploadMap> {
        self.archives.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the owner's archive that has this hash, and marks the archive as used.
    pub fn get(&self, owner: &OwnerId, hash: &str) -> Option<Arc<Upload>> {
        let mut archives = self.archives();
        let stored = archives.get_mut(&UploadKey { owner: owner.clone(), hash: hash.into() })?;
        stored.last_used = Instant::now();
        Some(Arc::clone(&stored.upload))
    }

    /// Stores `body` as the caller's archive with this hash, in place of any earlier archive.
    pub async fn put(
        &self,
        caller: &Principal,
        hash: &str,
        mut body: impl Read + Send + 'static,
    ) -> Result<(), TemplateError> {
        let owner = caller.id();
        let _permit = self.receiving.acquire(caller).await;
        make_private_dir(&self.dir)?;
        let staged = NamedTempFile::new_in(&self.dir).map_err(anyhow::Error::from)?;
        let received = spawn_detached(move || {
            let fits = copy_within(&mut body, staged.as_file(), MAX_UPLOAD_BYTES)?;
            Ok(fits.then_some(Upload {
                bytes: staged.as_file().metadata()?.len(),
                path: staged.into_temp_path(),
            }))
        });
        let failed = |error| {
            InvalidRequest::new(
                "invalid_body",
                format!("the archive was not stored ({error}); send it again"),
            )
        };
        let upload = received.await.map_err(failed)?.ok_or(TemplateError::UploadTooLarge)?;
        let key = UploadKey { owner: owner.clone(), hash: hash.into() };
        let mut archives = self.archives();
        // A replaced archive that a build still holds stays on the disk, so it is still counted, under its path.
        if let Some(old) = archives.remove(&key)
            && old.is_held_by_a_build()
        {
            archives
                .insert(UploadKey { owner: owner.clone(), hash: old.upload.path.display().to_string() }, old);
        }
        make_room(&mut archives, owner, upload.bytes)?;
        archives.insert(key, StoredUpload { upload: Arc::new(upload), last_used: Instant::now() });
        Ok(())
    }

    /// Removes the archives that no build holds and that have not been used lately.
    pub(super) fn expire(&self) {
        self.archives()
            .retain(|_, stored| stored.is_held_by_a_build() || stored.last_used.elapsed() < MAX_AGE);
    }
}

/// Drops the owner's least recently used archives that no build holds.
fn make_room(archives: &mut UploadMap, owner: &OwnerId, bytes: u64) -> Result<(), TemplateError> {
    loop {
        let own = || archives.iter().filter(|(key, _)| key.owner == *owner);
        if own().count() < MAX_COUNT
            && own().map(|(_, stored)| stored.upload.bytes).sum::<u64>() + bytes <= MAX_BYTES
        {
            return Ok(());
        }
        let idle = own().filter(|(_, stored)| !stored.is_held_by_a_build());
        let oldest = idle.min_by_key(|(_, stored)| stored.last_used).map(|(key, _)| key.clone());
        archives.remove(&oldest.ok_or_else(|| {
            TemplateError::Busy(
                "this key's builds hold all its room for uploads; retry when one has ended".into(),
            )
        })?);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_oldest_archive_that_no_build_holds_makes_room() {
        let dir = tempfile::tempdir().unwrap();
        let uploads = UploadStore::new(dir.path().into());
        let key = Principal::operator("key".into(), Arc::default());
        let put = async |hash: usize| uploads.put(&key, &hash.to_string(), &b"x"[..]).await.unwrap();
        put(0).await;
        let _held = uploads.get(&"key".into(), "0");
        for hash in 1..=MAX_COUNT {
            put(hash).await;
        }
        assert_eq!(
            ["0", "1", "2"].map(|hash| uploads.get(&"key".into(), hash).is_some()),
            [true, false, true]
        );
        assert_eq!(dir.path().read_dir().unwrap().count(), MAX_COUNT);
    }
}
