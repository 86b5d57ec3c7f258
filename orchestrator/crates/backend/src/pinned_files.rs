//! The files of pinned images that sandboxes are running on.
//!
//! A jail can link only to files on the cache's file system, and a stored checkpoint may be deleted while its sandbox
//! runs. So the files are linked into the cache, for as long as a sandbox uses them.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use flashpan_host::lock;
use flashpan_host::store::copy::link_or_copy;
use flashpan_host::store::make_private_dir;

/// `PinnedFiles` counts the users of each file, by its name.
#[derive(Debug, Default)]
pub(crate) struct PinnedFiles(Mutex<HashMap<PathBuf, usize>>);

/// A `PinnedFileGuard` keeps one file in the cache. Dropping the last removes the file.
#[derive(Debug)]
pub(crate) struct PinnedFileGuard {
    files: Arc<PinnedFiles>,
    path: PathBuf,
}

impl PinnedFiles {
    /// Links or copies the file `name` from one directory to the other, unless it is there. It may block for a long time.
    pub fn hold(self: &Arc<Self>, name: &str, from: &Path, to: &Path) -> Result<PinnedFileGuard> {
        let path = to.join(name);
        *lock(&self.0).entry(path.clone()).or_default() += 1;
        let guard = PinnedFileGuard { files: Arc::clone(self), path };
        make_private_dir(to)?;
        link_or_copy(&from.join(name), &guard.path)?;
        Ok(guard)
    }
}

impl Drop for PinnedFileGuard {
    fn drop(&mut self) {
        let mut users = lock(&self.files.0);
        if let Some(count @ 2..) = users.get_mut(&self.path) {
            *count -= 1;
            return;
        }
        users.remove(&self.path);
        // Freeing a large file's blocks is slow, so that is left to the closing of this descriptor.
        let file = File::open(&self.path);
        // The file is missing if it could not be copied.
        let _ = fs::remove_file(&self.path);
        drop(users);
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn_blocking(move || drop(file));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_outlives_its_checkpoint_and_goes_with_its_last_user() {
        let dir = tempfile::tempdir().unwrap();
        let pins = dir.path().join("pins");
        fs::write(dir.path().join("disk"), "content").unwrap();
        let files = Arc::new(PinnedFiles::default());
        let first = files.hold("disk", dir.path(), &pins).unwrap();
        let second = files.hold("disk", dir.path(), &pins).unwrap();
        fs::remove_file(dir.path().join("disk")).unwrap();

        drop(first);
        assert_eq!(fs::read_to_string(pins.join("disk")).unwrap(), "content");
        drop(second);
        assert!(!pins.join("disk").exists());
    }
}
