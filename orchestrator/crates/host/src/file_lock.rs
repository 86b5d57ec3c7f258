//! Advisory locks (`flock`) on files and directories, which other processes see.
//!
//! Nothing here waits for a lock without a deadline, since the process that holds it may have been stopped.

use std::borrow::Borrow;
use std::fs::{File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::sync::Semaphore;

use crate::threads::run_blocking;
use crate::time::scaled_timeout;

/// The longest honest hold is that of a process which removes many images, or clears up after a killed server.
const LOCK_TIMEOUT_SECONDS: u32 = 60;

/// Each waiter takes one of the async runtime's 512 spare threads, and the runtime stalls if it has none left.
static WAITERS: Semaphore = Semaphore::const_new(256);

/// `LockHeld` says that another process did not release a lock in time.
#[derive(Debug, thiserror::Error)]
#[error(
    "another process has held the lock on {} for {} s; find it with `lslocks`, and continue it or end it",
    path.display(),
    waited.as_secs()
)]
pub struct LockHeld {
    path: PathBuf,
    waited: Duration,
}

/// Repeats `attempt` for as long as it fails with `WouldBlock`, but not past `timeout` after `since`. It fails sooner if
/// too many threads are waiting already. The async runtime's other tasks go on meanwhile.
pub fn retry_while_locked<T>(
    path: &Path,
    since: Instant,
    timeout: Duration,
    mut attempt: impl FnMut() -> io::Result<T>,
) -> Result<T> {
    let mut retry_until = |deadline: Instant, pause: Duration| loop {
        match attempt() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            result => return Some(result),
        }
        if Instant::now() >= deadline {
            return None;
        }
        std::thread::sleep(pause);
    };
    let deadline = since + timeout;
    // Most holds are shorter than it takes to hand this thread's tasks to another.
    let brief = deadline.min(Instant::now() + Duration::from_micros(500));
    let mut result = retry_until(brief, Duration::from_micros(50));
    if result.is_none()
        && Instant::now() < deadline
        && let Ok(_waiter) = WAITERS.try_acquire()
    {
        result = run_blocking(|| retry_until(deadline, Duration::from_millis(5)));
    }
    let result = result.ok_or_else(|| LockHeld { path: path.into(), waited: since.elapsed() })?;
    result.with_context(|| format!("locking {}", path.display()))
}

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

    /// Locks the file or directory at `path` with one of the `try_` methods, waiting for up to a minute.
    pub fn wait(path: &Path, try_lock: fn(&File) -> Result<(), TryLockError>) -> Result<FileLock> {
        let timeout = scaled_timeout(LOCK_TIMEOUT_SECONDS);
        retry_while_locked(path, Instant::now(), timeout, || FileLock::at(path, try_lock))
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
    fn a_wait_for_a_held_lock_ends_and_names_it() {
        let dir = tempfile::tempdir().unwrap();
        let take = || FileLock::at(dir.path(), File::try_lock);
        let _held = take().unwrap();
        let error =
            retry_while_locked(dir.path(), Instant::now(), Duration::from_millis(10), take).unwrap_err();
        assert_eq!(error.downcast::<LockHeld>().unwrap().path, dir.path());
    }

    #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
    async fn other_tasks_run_while_one_waits_for_a_lock() {
        let dir = tempfile::tempdir().unwrap();
        let held = FileLock::at(dir.path(), File::try_lock).unwrap();
        let waiter = tokio::spawn(async move {
            tokio::spawn(async move { drop(held) });
            FileLock::wait(dir.path(), File::try_lock).map(drop)
        });
        waiter.await.unwrap().unwrap();
    }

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
