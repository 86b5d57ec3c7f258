//! An image as a disk, for microVMs.

use std::path::{Path, PathBuf};

use anyhow::Result;
use flashpan_host::store::cache::{self, Cache, Claim, Entry};
use flashpan_host::tools;
use sha2::{Digest, Sha256};

use super::script::{self, Script};
use super::{DISKS, Image, tree};

const PACK: &str = include_str!("../../../../images/disk.sh");
const NAME: &str = "root.ext4";

impl Image {
    pub async fn disk(&self, cache: &Cache) -> Result<CachedFile> {
        if let Some(beside) = self.tree.ancestors().nth(2).filter(|_| self.guest.is_build) {
            let dir = tempfile::tempdir_in(beside)?;
            self.pack(dir.path()).await?;
            return Ok(CachedFile::kept_by(dir.path().join(NAME), dir));
        }
        let key = format!("{}-{}", self.digest.short(), cache::key(&[PACK, &tree::key(&self.digest)]));
        let entry = match cache.claim(DISKS, &key).await? {
            Claim::Ready(entry) => entry,
            Claim::Vacant(staging) => {
                self.pack(&staging.dir).await?;
                staging.commit().await?
            }
        };
        Ok(CachedFile::new(entry, NAME))
    }

    async fn pack(&self, dir: &Path) -> Result<()> {
        script::create_output(dir, NAME)?;
        let what = format!("the disk of {}", self.name);
        Script { what: &what, takes: "a few seconds", needs: tools::FOR_DISKS, text: PACK }
            .run(dir, &[self.tree().into()])
            .await
    }
}

/// A file that any uid may read once it is linked into a jail, kept from removal while this lives.
#[derive(Debug)]
pub struct CachedFile {
    pub path: PathBuf,
    identity: Option<String>,
    _keeper: Box<dyn std::fmt::Debug + Send + Sync>,
}

impl CachedFile {
    pub(super) fn new(entry: Entry, name: &str) -> CachedFile {
        CachedFile::kept_by(entry.dir.join(name), entry)
    }

    fn kept_by(path: PathBuf, keeper: impl std::fmt::Debug + Send + Sync + 'static) -> CachedFile {
        CachedFile { identity: cache::identity(&path).ok(), path, _keeper: Box::new(keeper) }
    }

    pub fn is_unchanged(&self) -> bool {
        cache::identity(&self.path).ok() == self.identity
    }

    /// Worked out once, and kept beside the file.
    pub fn digest(&self) -> Result<String> {
        let memo = self.path.with_extension("sha256");
        if let Some(known) = std::fs::read_to_string(&memo).ok().filter(|known| known.len() == 64) {
            return Ok(format!("sha256:{known}"));
        }
        let digest = hex::encode(Sha256::digest(std::fs::read(&self.path)?));
        // The cache may be another user's.
        let _ = std::fs::write(memo, &digest);
        Ok(format!("sha256:{digest}"))
    }
}
