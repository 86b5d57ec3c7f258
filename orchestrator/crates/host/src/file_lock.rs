//! Advisory locks (`flock`) on files and directories, which other processes see.

use std::borrow::Borrow;
use std::fs::File;
use std::io;
use std::path::Path;

/// A `FileLock` holds a lock on an open file, owned or borrowed, and releases the lock when it is dropped.
#[derive(Debug)]
pub struct FileLock<F: Borrow<File> = File>(F);

impl<F: Borrow<File>> FileLock<F> {
    /// Locks `file` with one of `File`'s locking methods. The `try_` methods fail with `WouldBlock`.
    pub fn on<E: Into<io::Error>>(file: F, lock: fn(&File) -> Result<(), E>) -> io::Result<FileLock<F>> {
        lock(file.borrow()).map_err(Into::into)?;
        Ok(FileLock(file))
    }
}

impl FileLock {
    /// Opens the file or directory at `path`, and locks it as [`FileLock::on`] does.
    pub fn at<E: Into<io::Error>>(path: &Path, lock: fn(&File) -> Result<(), E>) -> io::Result<FileLock> {
        FileLock::on(File::open(path)?, lock)
    }
}

impl<F: Borrow<File>> std::ops::Deref for FileLock<F> {
    type Target = File;

    fn deref(&self) -> &File {
        self.0.borrow()
    }
}

impl<F: Borrow<File>> Drop for FileLock<F> {
    fn drop(&mut self) {
        // Closing is not enough: a child that any thread is starting shares the lock until its `exec`.
        let _ = self.unlock();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dropped_lock_is_free_though_its_descriptor_was_inherited() {
        let dir = tempfile::tempdir().unwrap();
        let take = || FileLock::at(dir.path(), File::try_lock);
        let held = take().unwrap();
        let _inherited = held.try_clone().unwrap();
        assert_eq!(take().unwrap_err().kind(), io::ErrorKind::WouldBlock);
        drop(held);
        take().unwrap();
    }

    #[test]
    fn a_lock_on_a_borrowed_file_is_released_while_the_file_stays_open() {
        let dir = tempfile::tempdir().unwrap();
        let file = File::open(dir.path()).unwrap();
        let held = FileLock::on(&file, File::lock).unwrap();
        FileLock::at(dir.path(), File::try_lock).unwrap_err();
        drop(held);
        FileLock::at(dir.path(), File::try_lock).unwrap();
    }
}
