//! Keeping some of the disk free, so that the audit log and what is under way can still be written.

use std::path::{Path, PathBuf};

/// The default checks nothing.
#[derive(Debug, Clone, Default)]
pub struct Room {
    pub home: PathBuf,
    pub cache: PathBuf,
    pub spare_mib: u64,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "the disk of the server's {place} has {free_mib} MiB free, and this needs {needed_mib}; delete jobs, paused \
     sandboxes or templates, or have the operator make room"
)]
pub struct DiskFull {
    place: &'static str,
    free_mib: u64,
    needed_mib: u64,
}

/// For a user other than root. A directory that is not there yet will be on its parent's disk.
pub fn free_bytes(dir: &Path) -> Option<u64> {
    let space = dir.ancestors().find_map(|dir| rustix::fs::statvfs(dir).ok())?;
    Some(space.f_bavail * space.f_frsize)
}

impl Room {
    pub fn in_home(&self, more_mib: u64) -> Result<(), DiskFull> {
        self.check("FLASHPAN_HOME", &self.home, more_mib)
    }

    pub fn in_cache(&self, more_mib: u64) -> Result<(), DiskFull> {
        self.check("FLASHPAN_CACHE", &self.cache, more_mib)
    }

    pub fn in_both(&self, more_mib: u64) -> Result<(), DiskFull> {
        self.in_home(more_mib).and_then(|()| self.in_cache(more_mib))
    }

    fn check(&self, place: &'static str, dir: &Path, more_mib: u64) -> Result<(), DiskFull> {
        let needed_mib = self.spare_mib + more_mib;
        if needed_mib == 0 {
            return Ok(());
        }
        let short = free_bytes(dir).map(|bytes| bytes >> 20).filter(|free_mib| *free_mib < needed_mib);
        short.map_or(Ok(()), |free_mib| Err(DiskFull { place, free_mib, needed_mib }))
    }
}
