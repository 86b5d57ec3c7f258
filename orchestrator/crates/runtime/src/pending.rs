//! Slow work that many callers wait for, each for only so long.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio::task::AbortHandle;

/// A failure comes with its time.
pub type Finished<T> = Result<T, (String, Instant)>;

/// The work stops when the last clone is dropped.
#[derive(Debug, Clone)]
pub struct Pending<T> {
    outcome: watch::Receiver<Option<Finished<T>>>,
    _task: Option<Arc<Task>>,
}

#[derive(Debug)]
struct Task(AbortHandle);

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl<T: Clone + Send + Sync + 'static> Pending<T> {
    pub fn start(work: impl Future<Output = anyhow::Result<T>> + Send + 'static) -> Pending<T> {
        let (finish, outcome) = watch::channel(None);
        let task = tokio::spawn(async move {
            finish.send_replace(Some(work.await.map_err(|error| (format!("{error:#}"), Instant::now()))));
        });
        Pending { outcome, _task: Some(Arc::new(Task(task.abort_handle()))) }
    }

    pub fn done(value: T) -> Pending<T> {
        Pending { outcome: watch::channel(Some(Ok(value))).1, _task: None }
    }

    pub fn peek(&self) -> Option<Finished<T>> {
        self.outcome.borrow().clone()
    }

    pub async fn wait(&self, patience: Duration) -> Option<Finished<T>> {
        if let finished @ Some(_) = self.peek() {
            return finished;
        }
        drop(tokio::time::timeout(patience, self.outcome.clone().wait_for(Option::is_some)).await);
        self.peek()
    }
}
