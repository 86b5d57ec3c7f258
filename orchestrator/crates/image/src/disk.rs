//! Makes a microVM's root disk from an image.

use std::path::Path;

use anyhow::Result;
use flashpan_host::store::cache::{self, Cache, CacheClaim};
use flashpan_host::tools;

use crate::cache_kinds::DISKS;
use crate::cached_file::CachedFile;
use crate::image::Image;
use crate::script::{self, BuildScript};
use crate::tree;

const DISK_SCRIPT: &str = include_str!("../../../../images/disk.sh");
const DISK_FILE: &str = "root.ext4";

impl Image {
    /// Returns the image as an ext4 disk, making the disk if the cache lacks it.
    pub async fn disk(&self, cache: &Cache) -> Result<CachedFile> {
        // A build's tree changes at each step, so its disk is not cached, but made in the build's own directory.
        if self.guest.is_build
            && let Some(build_dir) = self.tree().ancestors().nth(2)
        {
            let dir = tempfile::tempdir_in(build_dir)?;
            self.write_disk(dir.path()).await?;
            return Ok(CachedFile::with_guard(dir.path().join(DISK_FILE), dir));
        }
        let key = format!("{}-{}", self.digest.short(), cache::key(&[DISK_SCRIPT, &tree::key(&self.digest)]));
        let entry = match cache.claim(DISKS, &key).await? {
            CacheClaim::Ready(entry) => entry,
            CacheClaim::Vacant(staging) => {
                self.write_disk(&staging.dir).await?;
                staging.commit().await?
            }
        };
        Ok(CachedFile::new(entry, DISK_FILE))
    }

    async fn write_disk(&self, dir: &Path) -> Result<()> {
        script::create_output(dir, DISK_FILE)?;
        let what = format!("the disk of {}", self.name);
        BuildScript { what: &what, takes: "a few seconds", needs: tools::FOR_DISKS, text: DISK_SCRIPT }
            .run(dir, &[self.tree().into()])
            .await
    }
}
