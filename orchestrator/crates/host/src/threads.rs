//! Locking a mutex, and moving blocking work off the async runtime's threads.

use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use tokio::runtime::{Handle, RuntimeFlavor};

/// Locks a mutex even if it is poisoned, since a panic elsewhere is no reason to stop serving.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `work`, which may block, after moving this thread's other tasks to another thread.
///
/// Unlike [`tokio::task::block_in_place`], it also works on a single-threaded runtime, which tests need for paused time.
pub fn run_blocking<T>(work: impl FnOnce() -> T) -> T {
    match Handle::try_current().map(|runtime| runtime.runtime_flavor()) {
        Ok(RuntimeFlavor::MultiThread) => tokio::task::block_in_place(work),
        _ => work(),
    }
}

/// Runs `work` on `bytes` bytes of data. Large work leaves the runtime's threads, where it would delay other runs' timers.
pub fn block_in_place_if_large<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    if bytes > flashpan_protocol::CHUNK_BYTES { tokio::task::block_in_place(work) } else { work() }
}

/// Starts `work` at once on a plain thread, and returns a future of its result.
///
/// An interrupted process need not wait for that thread, as it would for one of `spawn_blocking`'s.
pub fn spawn_detached<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> impl Future<Output = Result<T>> {
    let (sender, receiver) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || {
        // The caller may have stopped waiting.
        let _ = sender.send(work());
    });
    async { receiver.await? }
}
