//! A checkpoint must not catch a file worker in the middle of a change, nor miss a change that is acknowledged.
//!
//! So a worker holds a shared lock while it changes files, and the agent holds the exclusive lock while the sandbox
//! is frozen. They are POSIX locks, which a fork does not inherit, and which end with their process.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::fs::{FlockOperation, MemfdFlags, fcntl_lock};

/// The sandbox's own code can stop a worker that holds the lock, so the agent waits no longer than this.
const MAX_WAIT: Duration = Duration::from_secs(10);

/// A `ChangeLock` is the file that the agent and its file workers lock.
#[derive(Debug)]
pub struct ChangeLock(OwnedFd);

impl ChangeLock {
    /// Makes a lock that nobody holds.
    pub fn new() -> io::Result<ChangeLock> {
        Ok(ChangeLock(rustix::fs::memfd_create("changes", MemfdFlags::CLOEXEC)?))
    }

    /// Runs `change` in a worker, as soon as the sandbox is not frozen. It must not wait for the agent.
    pub fn during<T>(&self, change: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<T> {
        rustix::io::retry_on_intr(|| fcntl_lock(&self.0, FlockOperation::LockShared))?;
        let changed = change();
        self.release();
        changed
    }

    /// Waits in the agent for the changes in progress, and holds off others until [`ChangeLock::release`].
    pub fn hold(&self) {
        let started = Instant::now();
        while fcntl_lock(&self.0, FlockOperation::NonBlockingLockExclusive).is_err()
            && started.elapsed() < MAX_WAIT
        {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// Gives up this process's lock.
    pub fn release(&self) {
        // Unlocking a whole file takes no resource, so it cannot fail.
        let _ = fcntl_lock(&self.0, FlockOperation::Unlock);
    }
}

impl AsFd for ChangeLock {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
