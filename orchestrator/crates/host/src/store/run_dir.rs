//! What one running Flashpan owns: a directory for its jails, and its cgroup.
//!
//! The directory is locked for as long as its owner lives, so the next to start can clear up after one
//! that was killed. It lies in the cache because jails hard-link to the files there.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::Result;
use flashpan_confine::cgroup::Group;

use super::cache::Cache;
use super::{make_private_dir, remove_tree};
use crate::cgroups::{Cgroups, Lease};
use crate::file_lock::FileLock;
use crate::{HostError, random};

const CGROUP_RECORD: &str = "cgroup.json";

#[derive(Debug)]
pub struct RunDir {
    pub dir: PathBuf,
    pub cgroups: Result<Cgroups, HostError>,
    _lock: FileLock,
}

impl RunDir {
    pub fn create(cache: &Cache) -> Result<RunDir> {
        let shelf = cache.shelf("running")?;
        // Held so that nobody takes a new directory, not yet locked, for an abandoned one.
        let turn = FileLock::at(&shelf, File::lock)?;
        for other in fs::read_dir(&shelf)?.flatten() {
            if let Err(error) = clear_if_abandoned(&other.path()) {
                tracing::warn!("clearing up after an earlier Flashpan: {error:#}");
            }
        }
        let name = format!("flashpan-{}", hex::encode(random::<6>()));
        let dir = shelf.join(&name);
        make_private_dir(&dir)?;
        let lock = FileLock::at(&dir, File::lock)?;
        drop(turn);

        let cgroups = Cgroups::claim(&name);
        if let Ok(cgroups) = &cgroups {
            fs::write(dir.join(CGROUP_RECORD), serde_json::to_vec(&cgroups.top)?)?;
        }
        Ok(RunDir { dir, cgroups, _lock: lock })
    }

    /// A group for one sandbox, if this process has cgroups at all.
    pub fn lease_cgroup(&self, kind: &str) -> Result<Option<Lease>> {
        let lease = |cgroups: &Cgroups| cgroups.lease(&format!("{kind}-{}", hex::encode(random::<6>())));
        self.cgroups.as_ref().ok().map(lease).transpose()
    }
}

fn clear_if_abandoned(dir: &Path) -> Result<()> {
    if FileLock::at(dir, File::try_lock).is_err() {
        return Ok(());
    }
    let record = fs::read(dir.join(CGROUP_RECORD)).unwrap_or_default();
    if let Ok(group) = serde_json::from_slice::<Group>(&record) {
        group.remove()?;
    }
    remove_tree(dir)
}

impl Drop for RunDir {
    fn drop(&mut self) {
        if let Err(error) = remove_tree(&self.dir) {
            tracing::warn!("{error:#}");
        }
    }
}
