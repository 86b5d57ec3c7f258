//! Slow work that many callers wait for, each for only so long.

use std::sync::Arc;
use std::time::Duration;

use flashpan_backend::flatten_error;
use flashpan_host::shortage::FlatError;
use tokio::sync::watch;
use tokio::task::AbortHandle;
use tokio::time::Instant;

/// A `SharedTask` is a spawned task whose result any number of callers can read. The task is aborted when the last clone
/// is dropped.
#[derive(Debug, Clone)]
pub struct SharedTask<T> {
    result: watch::Receiver<Option<Result<T, TaskFailure>>>,
    _task: Option<Arc<AbortOnDrop>>,
}

/// A `TaskFailure` says why and when a [`SharedTask`] failed.
#[derive(Debug, Clone)]
pub struct TaskFailure {
    pub cause: FlatError,
    pub at: Instant,
}

#[derive(Debug)]
struct AbortOnDrop(AbortHandle);

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl<T: Clone + Send + Sync + 'static> SharedTask<T> {
    /// Spawns `work`.
    pub fn start(work: impl Future<Output = anyhow::Result<T>> + Send + 'static) -> SharedTask<T> {
        let (sender, result) = watch::channel(None);
        let task = tokio::spawn(async move {
            let failure = |error| TaskFailure { cause: flatten_error(&error), at: Instant::now() };
            sender.send_replace(Some(work.await.map_err(failure)));
        });
        SharedTask { result, _task: Some(Arc::new(AbortOnDrop(task.abort_handle()))) }
    }

    /// Returns a task that has finished already with `value`.
    pub fn done(value: T) -> SharedTask<T> {
        let (_, result) = watch::channel(Some(Ok(value)));
        SharedTask { result, _task: None }
    }

    /// Returns the result, if the task has finished.
    pub fn peek(&self) -> Option<Result<T, TaskFailure>> {
        self.result.borrow().clone()
    }

    /// Returns the result, if the task finishes within `timeout`.
    pub async fn wait(&self, timeout: Duration) -> Option<Result<T, TaskFailure>> {
        if let Some(result) = self.peek() {
            return Some(result);
        }
        let _ = tokio::time::timeout(timeout, self.result.clone().wait_for(Option::is_some)).await;
        self.peek()
    }
}
