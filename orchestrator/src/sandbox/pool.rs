//! Clean sandboxes, made ahead of their callers. None is ever put back.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::AbortHandle;

use super::run;
use super::tiers::Proven;
use crate::backend::{Backend, Order, Sandbox};

const FIRST_BACKOFF: Duration = Duration::from_millis(200);
const MAX_BACKOFF: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub struct Pool {
    /// From [`Backend::platform`].
    pub platform: Arc<[serde_json::Value; 2]>,
    shared: Arc<Shared>,
    size: usize,
    filler: AbortHandle,
}

#[derive(Debug)]
struct Shared {
    /// Each sandbox holds the vacancy that it filled; releasing that asks for another.
    ready: Mutex<VecDeque<(Sandbox, Option<OwnedSemaphorePermit>)>>,
    backend: Backend,
}

impl Pool {
    /// The first sandbox is kept even in a pool of none, where its caller is already waiting.
    pub async fn start(Proven { sandbox, backend, .. }: Proven, size: usize) -> Result<Pool> {
        let sandbox = if size == 0 { sandbox } else { rehearse(sandbox, &backend).await? };
        let vacancies = Arc::new(Semaphore::new(size));
        let first = (sandbox, Arc::clone(&vacancies).try_acquire_owned().ok());
        let shared = Arc::new(Shared { ready: Mutex::new([first].into()), backend });
        let filler = tokio::spawn(Arc::clone(&shared).fill(vacancies)).abort_handle();
        Ok(Pool { platform: Arc::new(shared.backend.platform()), shared, size, filler })
    }

    pub fn backend(&self) -> &Backend {
        &self.shared.backend
    }

    /// A ready sandbox if one fits, else a new one. `slot` is released when it has been destroyed.
    pub async fn take(&self, order: Order, slot: OwnedSemaphorePermit) -> Result<Sandbox> {
        if self.backend().default_fits(&order)
            && let Some(mut sandbox) = self.pop()
        {
            sandbox.hold_until_destroyed(slot);
            return Ok(sandbox);
        }
        // In a task of its own, so that a caller who hangs up does not waste a half-made snapshot.
        let shared = Arc::clone(&self.shared);
        tokio::spawn(async move {
            let mut sandbox = shared.backend.create(&order).await?;
            sandbox.hold_until_destroyed(slot);
            Ok(sandbox)
        })
        .await?
    }

    fn pop(&self) -> Option<Sandbox> {
        let mut ready = self.shared.ready();
        ready.retain(|(sandbox, _)| sandbox.agent.is_connected());
        let (mut sandbox, vacancy) = ready.pop_front()?;
        // While the pool is well stocked, the replacement is made after the run and does not compete with it.
        if let Some(vacancy) = vacancy.filter(|_| ready.len() * 2 >= self.size) {
            sandbox.hold_until_destroyed(vacancy);
        }
        Some(sandbox)
    }
}

async fn rehearse(sandbox: Sandbox, backend: &Backend) -> Result<Sandbox> {
    run::rehearse(sandbox, backend.image().is_some_and(|image| image.guest.python.is_some())).await
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.filler.abort();
    }
}

impl Shared {
    fn ready(&self) -> MutexGuard<'_, VecDeque<(Sandbox, Option<OwnedSemaphorePermit>)>> {
        self.ready.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn fill(self: Arc<Self>, vacancies: Arc<Semaphore>) {
        let mut backoff = FIRST_BACKOFF;
        while let Ok(vacancy) = Arc::clone(&vacancies).acquire_owned().await {
            match async { rehearse(self.backend.create(&Order::default()).await?, &self.backend).await }.await
            {
                Ok(sandbox) => {
                    self.ready().push_back((sandbox, Some(vacancy)));
                    backoff = FIRST_BACKOFF;
                }
                Err(error) => {
                    tracing::warn!("refilling the pool: {error:#}");
                    tokio::time::sleep(backoff).await;
                    backoff = MAX_BACKOFF.min(backoff * 2);
                }
            }
        }
    }
}
