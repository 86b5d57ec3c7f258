//! A directory that one holder has to itself.

use std::fs::File;
use std::io;
use std::path::Path;

#[derive(Debug)]
pub struct DirLock(File);

impl DirLock {
    /// Fails with `WouldBlock` if another has it.
    pub fn take(dir: &Path) -> io::Result<DirLock> {
        let file = File::open(dir)?;
        file.try_lock()?;
        Ok(DirLock(file))
    }

    pub fn sync_all(&self) -> io::Result<()> {
        self.0.sync_all()
    }
}

impl Drop for DirLock {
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
        let held = DirLock::take(dir.path()).unwrap();
        let _inherited = held.0.try_clone().unwrap();
        assert_eq!(DirLock::take(dir.path()).unwrap_err().kind(), io::ErrorKind::WouldBlock);
        drop(held);
        DirLock::take(dir.path()).unwrap();
    }
}
