//! What one running Flashpan owns: a directory for its jails, and its cgroup.
//!
//! The directory is locked for as long as its owner lives, so the next to start can clear up after one
//! that was killed. It lies in the cache because jails hard-link to the files there.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::Result;
use flashpan_confine::cgroup::ControlGroup;

use super::cache::Cache;
use super::dirs::{make_private_dir, remove_tree};
use crate::cgroups::Cgroups;
use crate::error::HostError;
use crate::file_lock::FileLock;
use crate::random::random;

/// This file says where the owner's cgroup is, so that another process can remove it.
const CGROUP_RECORD: &str = "cgroup.json";

/// A `ProcessDir` is this process's directory in the cache, with its cgroups. Dropping it removes both.
#[derive(Debug)]
pub struct ProcessDir {
    pub dir: PathBuf,
    /// This holds the reason if the process can make no cgroups.
    pub cgroups: Result<Cgroups, HostError>,
    _lock: FileLock,
}

impl ProcessDir {
    /// Clears up after processes that were killed, and then makes this process's directory and cgroup.
    pub fn create(cache: &Cache) -> Result<ProcessDir> {
        let parent = cache.kind_dir("running")?;
        // This is held so that nobody takes a new directory, not yet locked, for an abandoned one.
        let parent_lock = FileLock::wait(&parent, File::try_lock)?;
        for other in fs::read_dir(&parent)?.flatten() {
            if let Err(error) = clear_if_abandoned(&other.path()) {
                tracing::warn!("clearing up after an earlier Flashpan: {error:#}");
            }
        }
        let name = format!("flashpan-{}", hex::encode(random::<6>()));
        let dir = parent.join(&name);
        make_private_dir(&dir)?;
        let lock = FileLock::at(&dir, File::lock)?;
        drop(parent_lock);

        let cgroups = Cgroups::claim(&name);
        if let Ok(cgroups) = &cgroups {
            fs::write(dir.join(CGROUP_RECORD), serde_json::to_vec(&cgroups.top)?)?;
        }
        Ok(ProcessDir { dir, cgroups, _lock: lock })
    }
}

fn clear_if_abandoned(dir: &Path) -> Result<()> {
    if FileLock::at(dir, File::try_lock).is_err() {
        return Ok(());
    }
    let record = fs::read(dir.join(CGROUP_RECORD)).unwrap_or_default();
    if let Ok(group) = serde_json::from_slice::<ControlGroup>(&record) {
        group.remove()?;
    }
    remove_tree(dir)
}

impl Drop for ProcessDir {
    fn drop(&mut self) {
        if let Err(error) = remove_tree(&self.dir) {
            tracing::warn!("{error:#}");
        }
    }
}
