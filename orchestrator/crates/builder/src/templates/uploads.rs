//! The archives that `COPY` steps read. They are kept as they came, and only a build opens one.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use flashpan_host::detached;
use flashpan_host::store::make_private_dir;
use flashpan_image::compression::copy_within;
use flashpan_runtime::{Principal, Quota};
use flashpan_types::OwnerId;
use flashpan_types::policy::InvalidRequest;
use tempfile::{NamedTempFile, TempPath};

use super::Error;

pub const MAX_UPLOAD: u64 = 1 << 30;
/// For each key.
const MAX_BYTES: u64 = 4 << 30;
const MAX_COUNT: usize = 1024;
/// Since it was last asked for.
const MAX_AGE: Duration = Duration::from_secs(3600);
const AT_ONCE: usize = 4;

/// Its file lasts as long as any build that needs it.
#[derive(Debug)]
pub struct Upload {
    path: TempPath,
    bytes: u64,
}

/// By owner and hash, with the time of the last use. The hash is the caller's word, so no key is given another's.
type Kept = HashMap<(OwnerId, String), (Arc<Upload>, Instant)>;

#[derive(Debug)]
pub struct Uploads {
    dir: PathBuf,
    kept: Mutex<Kept>,
    arriving: Quota,
}

impl Upload {
    pub fn open(&self) -> std::io::Result<File> {
        File::open(&self.path)
    }
}

impl Uploads {
    pub(super) fn new(dir: PathBuf) -> Uploads {
        Uploads { dir, kept: Mutex::default(), arriving: Quota::new(AT_ONCE) }
    }

    fn kept(&self) -> MutexGuard<'_, Kept> {
        self.kept.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn get(&self, owner: &OwnerId, hash: &str) -> Option<Arc<Upload>> {
        let mut kept = self.kept();
        let (upload, used) = kept.get_mut(&(owner.clone(), hash.into()))?;
        *used = Instant::now();
        Some(Arc::clone(upload))
    }

    pub async fn put(
        &self,
        key: &Principal,
        hash: &str,
        mut body: impl Read + Send + 'static,
    ) -> Result<(), Error> {
        let (owner, _turn) = (key.id(), self.arriving.acquire(key).await);
        make_private_dir(&self.dir)?;
        let staged = NamedTempFile::new_in(&self.dir).map_err(anyhow::Error::from)?;
        let received = detached(move || {
            let fits = copy_within(&mut body, staged.as_file(), MAX_UPLOAD)?;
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
        let upload = received.await.map_err(failed)?.ok_or(Error::TooLarge)?;
        let (mut kept, key) = (self.kept(), (owner.clone(), hash.to_owned()));
        // One that a build still holds stays on the disk, so it stays in the count.
        if let Some(old) = kept.remove(&key).filter(|(old, _)| Arc::strong_count(old) > 1) {
            kept.insert((owner.clone(), old.0.path.display().to_string()), old);
        }
        make_room(&mut kept, owner, upload.bytes)?;
        kept.insert(key, (Arc::new(upload), Instant::now()));
        Ok(())
    }

    pub(super) fn expire(&self) {
        self.kept().retain(|_, (upload, used)| Arc::strong_count(upload) > 1 || used.elapsed() < MAX_AGE);
    }
}

/// Drops the owner's least recently used archives that no build holds.
fn make_room(kept: &mut Kept, owner: &OwnerId, bytes: u64) -> Result<(), Error> {
    loop {
        let own = || kept.iter().filter(|((whose, _), _)| whose == owner);
        if own().count() < MAX_COUNT
            && own().map(|(_, (upload, _))| upload.bytes).sum::<u64>() + bytes <= MAX_BYTES
        {
            return Ok(());
        }
        let idle = own().filter(|(_, (upload, _))| Arc::strong_count(upload) == 1);
        let oldest = idle.min_by_key(|(_, (_, used))| *used).map(|(key, _)| key.clone());
        kept.remove(&oldest.ok_or_else(|| {
            Error::Busy("this key's builds hold all its room for uploads; retry when one has ended".into())
        })?);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_oldest_archive_that_no_build_holds_makes_room() {
        let dir = tempfile::tempdir().unwrap();
        let uploads = Uploads::new(dir.path().into());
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
