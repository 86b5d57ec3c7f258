//! Blocking work inside an async task.

use tokio::runtime::{Handle, RuntimeFlavor};

/// Runs `work`, which may block, after moving this thread's other tasks to another thread.
///
/// Unlike [`tokio::task::block_in_place`], it also works on a single-threaded runtime, which tests need for paused time.
pub fn run_blocking<T>(work: impl FnOnce() -> T) -> T {
    match Handle::try_current().map(|runtime| runtime.runtime_flavor()) {
        Ok(RuntimeFlavor::MultiThread) => tokio::task::block_in_place(work),
        _ => work(),
    }
}
