//! A lock on a file or a directory, which other processes see.

use std::fs::File;
use std::io;
use std::path::Path;

#[derive(Debug)]
pub struct FileLock(File);

impl FileLock {
    /// `how` is one of `File`'s ways to lock. Those that only try fail with `WouldBlock`.
    pub fn on<E: Into<io::Error>>(file: File, how: fn(&File) -> Result<(), E>) -> io::Result<FileLock> {
        how(&file).map(|()| FileLock(file)).map_err(Into::into)
    }

    pub fn at<E: Into<io::Error>>(path: &Path, how: fn(&File) -> Result<(), E>) -> io::Result<FileLock> {
        FileLock::on(File::open(path)?, how)
    }
}

impl std::ops::Deref for FileLock {
    type Target = File;

    fn deref(&self) -> &File {
        &self.0
    }
}

impl Drop for FileLock {
    /// Closing is not enough: a child that any thread is starting shares the lock until its `exec`.
    fn drop(&mut self) {
        drop(self.0.unlock());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_free_at_once_though_its_descriptor_was_inherited() {
        let dir = tempfile::tempdir().unwrap();
        let take = || FileLock::at(dir.path(), File::try_lock);
        let held = take().unwrap();
        let _inherited = held.try_clone().unwrap();
        assert_eq!(take().unwrap_err().kind(), io::ErrorKind::WouldBlock);
        drop(held);
        take().unwrap();
    }
}
