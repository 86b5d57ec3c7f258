//! A write-back that is owed, from the moment that a run's program starts. It is made however the run ends.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;

use anyhow::{Context, Result};
use flashpan_backend::agent::AgentHandle;
use flashpan_host::scaled_timeout;
use flashpan_protocol::{GuestPath, Reply, Request};
use flashpan_types::policy::{Denial, RunSpec};
use tokio::sync::{RwLock, RwLockReadGuard, Semaphore};
use tokio::time::timeout;

use super::{Shares, copy_timeout};

/// Each pending write-back of this process holds this for reading.
static PENDING: RwLock<()> = RwLock::const_new(());
/// This is closed when the process is about to exit.
static EXITING: Semaphore = Semaphore::const_new(0);

/// A `PendingWriteBack` holds a run's writable shares until their changes have been written back.
pub struct PendingWriteBack {
    agent: AgentHandle,
    /// This is kept here, so that a write-back which a cancelled run had begun is continued.
    writing: Pin<Box<dyn Future<Output = Result<Vec<Denial>>> + Send>>,
    _pending: Option<RwLockReadGuard<'static, ()>>,
}

impl fmt::Debug for PendingWriteBack {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("PendingWriteBack").finish_non_exhaustive()
    }
}

impl PendingWriteBack {
    /// Returns the write-back of a run whose program is about to start, or `None` if it has nothing to write to.
    pub fn new(shares: Shares, agent: AgentHandle, spec: Arc<RunSpec>) -> Option<PendingWriteBack> {
        shares.writable().next()?;
        let source = agent.clone();
        let writing = Box::pin(async move {
            let request_files: Vec<_> = spec.files().keys().map(GuestPath::from).collect();
            let writing = shares.write_back(source, &spec.limits, &spec.policy, request_files.into_iter());
            timeout(copy_timeout(&spec.limits), writing).await.context("writing the shares back")?
        });
        Some(PendingWriteBack { agent, writing, _pending: PENDING.try_read().ok() })
    }

    /// Writes the changes of a program that has ended. If this is cancelled it can be called again, but not once it
    /// has returned.
    pub async fn write(&mut self) -> Result<Vec<Denial>> {
        self.writing.as_mut().await
    }

    /// Kills a program that may still be running, and writes what it has changed.
    pub async fn kill_and_write(&mut self) -> Result<Vec<Denial>> {
        let mut killing = self.agent.open(Request::Kill);
        timeout(scaled_timeout(10), killing.expect(&Reply::Done)).await.context("killing the program")??;
        self.write().await
    }

    /// Completes when the process is about to exit, and waits only for the write-backs.
    pub async fn exit_is_waiting() {
        // There is never a permit, so this returns when the semaphore is closed.
        let _ = EXITING.acquire().await;
    }

    /// Tells every run that owes a write-back to end, and waits until they all have made it.
    pub async fn finish_all() {
        EXITING.close();
        drop(PENDING.write().await);
    }
}
