//! Moving checkpoints between the cache, where backends use them, and the home, where they are durable.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use flashpan_backend::{SandboxImage, run_blocking};
use flashpan_host::store::disk_reserve::DiskReserve;
use tempfile::TempDir;

use super::checkpoint::Checkpoint;
use super::clock::now_millis;
use super::record::SandboxRecord;
use super::snapshot_index::SnapshotIndex;
use super::store::{SandboxStore, StoreLock, StoredSandbox, TimeLeft};
use crate::error::RuntimeError;
use crate::principal::Principal;
use crate::principals::Principals;
use crate::scheduler::Scheduler;

/// A `NewEntry` is what is stored with a checkpoint. Its fields are those of [`StoredSandbox`].
#[derive(Debug)]
pub struct NewEntry {
    pub record: SandboxRecord,
    pub name: Option<String>,
    pub time_left: Option<TimeLeft>,
}

/// `CheckpointStorage` holds the home's stored copies of sandboxes, and its snapshots.
#[derive(Debug)]
pub struct CheckpointStorage {
    pub paused: SandboxStore,
    pub snapshots: SandboxStore,
    pub snapshot_index: SnapshotIndex,
    scheduler: Arc<Scheduler>,
    principals: Arc<Principals>,
    /// The most entries in each of the two stores.
    max_stored: u32,
}

impl CheckpointStorage {
    /// Opens the two stores in `home`.
    pub fn open(
        home: &Path,
        max_stored: u32,
        scheduler: Arc<Scheduler>,
        principals: Arc<Principals>,
    ) -> CheckpointStorage {
        CheckpointStorage {
            paused: SandboxStore::open(home.join("sandboxes"), max_stored),
            snapshots: SandboxStore::open(home.join("snapshots"), max_stored),
            snapshot_index: SnapshotIndex::default(),
            scheduler,
            principals,
            max_stored,
        }
    }

    /// Refuses one more entry if `owner` has used up its share of a store. `count_owned` counts its entries there, of
    /// `total` in all.
    pub fn check_quota(
        &self,
        owner: &Principal,
        total: usize,
        count_owned: impl FnOnce() -> usize,
    ) -> Result<(), RuntimeError> {
        let server_limit = self.max_stored as usize;
        if owner.share_of(server_limit) >= server_limit {
            return Ok(());
        }
        let owned = count_owned();
        // A store that is full says so itself.
        if owned >= owner.share_beside(server_limit, total.saturating_sub(owned)).max(1) {
            let message =
                format!("this key has {owned} stored already; delete some, or have its `--share` raised");
            return Err(RuntimeError::Full(message));
        }
        Ok(())
    }

    /// Fails if the home or the cache is itself in memory, so that storing a sandbox there would free none.
    pub fn check_on_disk(&self) -> Result<(), RuntimeError> {
        const TMPFS_MAGIC: rustix::fs::FsWord = 0x0102_1994;
        let DiskReserve { home, cache, .. } = &self.scheduler.resources.disk;
        if [home, cache]
            .into_iter()
            .any(|dir| rustix::fs::statfs(dir).is_ok_and(|space| space.f_type == TMPFS_MAGIC))
        {
            let message = "FLASHPAN_HOME or FLASHPAN_CACHE is in memory, so storing would free none; put both on a disk";
            return Err(RuntimeError::Full(message.into()));
        }
        Ok(())
    }

    /// Makes the directory for a checkpoint of at least `size_mib`. It is called before the sandbox is suspended, so that
    /// a full disk is found while the sandbox still runs.
    pub fn make_checkpoint_dir(&self, size_mib: u32, may_use_spare: bool) -> Result<TempDir, RuntimeError> {
        let disk = &self.scheduler.resources.disk;
        let spare_mib = if may_use_spare { 0 } else { disk.spare_mib };
        DiskReserve { spare_mib, ..disk.clone() }.check_home_and_cache(size_mib.into())?;
        tempfile::tempdir_in(self.scheduler.backends().scratch_dir())
            .map_err(|error| RuntimeError::SandboxFailed(error.into()))
    }

    /// Fills the partial entry that `lock` holds with the checkpoint, its image and `entry`, and makes it durable in the
    /// place of `replaced`.
    pub async fn store(
        &self,
        checkpoint: &Checkpoint,
        entry: NewEntry,
        lock: &mut StoreLock,
        replaced: Option<&mut StoreLock>,
    ) -> Result<()> {
        let image =
            self.scheduler.backends().pin_image(&checkpoint.image, lock.dir(), || self.entry_dirs()).await?;
        let NewEntry { record, name, time_left } = entry;
        let manifest = checkpoint.manifest.clone();
        let stored_at = Some(now_millis());
        let stored = StoredSandbox { record, manifest, image, name, stored_at, time_left, is_in_use: false };
        run_blocking(|| {
            checkpoint.manifest.copy_files(checkpoint.dir.path(), lock.dir())?;
            lock.commit(&stored, replaced)
        })
    }

    fn entry_dirs(&self) -> Vec<PathBuf> {
        let stores = [&self.paused, &self.snapshots];
        stores.iter().flat_map(|store| store.ids().into_iter().map(|id| store.dir_of(&id))).collect()
    }

    /// Brings the checkpoint of the entry in `entry_dir` into the cache. The entry can then be deleted.
    pub async fn load(&self, stored: &StoredSandbox, entry_dir: &Path) -> Result<Checkpoint> {
        let backends = self.scheduler.backends();
        let dir = tempfile::tempdir_in(backends.scratch_dir())?;
        run_blocking(|| stored.manifest.copy_files(entry_dir, dir.path()))?;
        let image = match self.current_image(stored).await? {
            Some(image) => image,
            None => backends.open_pinned_image(&stored.image, entry_dir)?,
        };
        Ok(Checkpoint { dir, manifest: stored.manifest.clone(), image })
    }

    /// Returns the image of a pool, if the stored sandbox's image still has its name and a pool's copy will do.
    async fn current_image(&self, stored: &StoredSandbox) -> Result<Option<SandboxImage>> {
        let source = &stored.image.source;
        let Some(tier) = stored.record.requested.tier else { return Ok(None) };
        let pools = &self.scheduler.pools;
        if !stored.image.is_interchangeable() || !pools.is_current(source) {
            return Ok(None);
        }
        let Ok(owner) = self.principals.resolve(&stored.record.owner) else { return Ok(None) };
        let Ok(pool) = pools.get(&pools.key_if_built(owner.tenant(), tier, &source.name)?).await else {
            return Ok(None);
        };
        if pool.backend().image().is_none_or(|image| image.digest != source.digest) {
            return Ok(None);
        }
        Ok(SandboxImage::of(pool.backend(), Some(source.clone())))
    }
}
