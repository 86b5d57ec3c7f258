//! Locks the directories that hold jobs, and removes the ones that were abandoned.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, anyhow};
use flashpan_host::file_lock::FileLock;
use flashpan_host::store::remove_tree;

/// A directory whose name starts with this is not a job: it is still being written, or is being deleted.
pub const PARTIAL_PREFIX: &str = ".partial-";

/// A partial directory is left alone for this long, because the process that made it may not have locked it yet.
const PARTIAL_GRACE: Duration = Duration::from_secs(60);

/// Locks a job's directory, so that only one process writes to the job. Fails at once if the lock is held.
pub fn lock_job_dir(dir: &Path) -> Result<FileLock> {
    FileLock::at(dir, File::try_lock).map_err(|error| match error.kind() {
        ErrorKind::WouldBlock => {
            anyhow!("another process is working on the same job, in {}; wait for it to end", dir.display())
        }
        _ => error.into(),
    })
}

/// Removes the unlocked directories in `root` that were left partial, or that have not changed for `max_age`.
pub fn remove_stale_job_dirs(root: &Path, max_age: Duration) {
    for entry in fs::read_dir(root).into_iter().flatten().flatten() {
        let is_partial = entry.file_name().to_string_lossy().starts_with(PARTIAL_PREFIX);
        let max_age = if is_partial { PARTIAL_GRACE } else { max_age };
        let modified = entry.metadata().and_then(|metadata| metadata.modified());
        let age = modified.ok().and_then(|time| time.elapsed().ok());
        if age.is_some_and(|age| age > max_age)
            && let Ok(_dir_lock) = lock_job_dir(&entry.path())
            && let Err(error) = remove_tree(&entry.path())
        {
            tracing::warn!("{error:#}");
        }
    }
}
