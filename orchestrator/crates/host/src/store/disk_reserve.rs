//! Keeps some of the disk free, so that the audit log and what is under way can still be written.

use std::path::{Path, PathBuf};

/// A `DiskReserve` refuses work that would leave too little free on the disk of the home or the cache. The default
/// refuses nothing.
#[derive(Debug, Clone, Default)]
pub struct DiskReserve {
    pub home: PathBuf,
    pub cache: PathBuf,
    /// This much must stay free on each disk.
    pub spare_mib: u64,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "the disk of the server's {variable} has {free_mib} MiB free, and this needs {needed_mib}; delete jobs, paused \
     sandboxes or templates, or have the operator make room"
)]
/// A `DiskFull` says that work was refused for want of disk space.
pub struct DiskFull {
    variable: &'static str,
    free_mib: u64,
    needed_mib: u64,
}

/// Returns the space that a user other than root can still use. A missing directory counts as on its parent's disk.
pub fn free_bytes(dir: &Path) -> Option<u64> {
    let space = dir.ancestors().find_map(|dir| rustix::fs::statvfs(dir).ok())?;
    Some(space.f_bavail * space.f_frsize)
}

impl DiskReserve {
    /// Fails unless the home's disk has `more_mib` free beyond the reserve.
    pub fn check_home(&self, more_mib: u64) -> Result<(), DiskFull> {
        self.check("FLASHPAN_HOME", &self.home, more_mib)
    }

    /// Fails unless the cache's disk has `more_mib` free beyond the reserve.
    pub fn check_cache(&self, more_mib: u64) -> Result<(), DiskFull> {
        self.check("FLASHPAN_CACHE", &self.cache, more_mib)
    }

    /// Fails unless each of the two disks has `more_mib` free beyond the reserve.
    pub fn check_home_and_cache(&self, more_mib: u64) -> Result<(), DiskFull> {
        self.check_home(more_mib)?;
        self.check_cache(more_mib)
    }

    fn check(&self, variable: &'static str, dir: &Path, more_mib: u64) -> Result<(), DiskFull> {
        let needed_mib = self.spare_mib + more_mib;
        if needed_mib == 0 {
            return Ok(());
        }
        match free_bytes(dir).map(|bytes| bytes >> 20) {
            Some(free_mib) if free_mib < needed_mib => Err(DiskFull { variable, free_mib, needed_mib }),
            _ => Ok(()),
        }
    }
}
