//! A bounded number of runs, and a bounded first-come queue before them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Error;

const MAX_WAIT: Duration = Duration::from_secs(300);

#[derive(Debug, Clone)]
pub struct Admission {
    places: Arc<Semaphore>,
    slots: Arc<Semaphore>,
    /// How many of the slots batch jobs may hold.
    workers: Arc<Semaphore>,
    waiting: Arc<AtomicUsize>,
}

/// Counts one caller as waiting while it lives.
struct Waiting<'a>(&'a AtomicUsize);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Held by a caller from arrival to answer. A slot, by contrast, is held until the sandbox has gone, so a
/// caller who comes straight back waits for that teardown instead of being refused.
#[derive(Debug)]
pub struct Place {
    _permit: OwnedSemaphorePermit,
}

impl Admission {
    pub fn new(running: usize, queued: usize, workers: usize) -> Admission {
        Admission {
            places: Arc::new(Semaphore::new(running + queued)),
            slots: Arc::new(Semaphore::new(running)),
            workers: Arc::new(Semaphore::new(workers)),
            waiting: Arc::default(),
        }
    }

    pub fn enqueue(&self) -> Result<Place, Error> {
        Arc::clone(&self.places)
            .try_acquire_owned()
            .map(|_permit| Place { _permit })
            .map_err(|_| Error::QueueFull)
    }

    pub async fn admit(&self, _: &Place) -> Result<OwnedSemaphorePermit, Error> {
        tokio::time::timeout(MAX_WAIT, self.slot()).await.map_err(|_| Error::QueueTimeout(MAX_WAIT))
    }

    /// For a caller who bounds the wait, and the number of those waiting, itself.
    pub async fn slot(&self) -> OwnedSemaphorePermit {
        self.wait_for(&self.slots).await
    }

    pub async fn worker(&self) -> OwnedSemaphorePermit {
        self.wait_for(&self.workers).await
    }

    pub fn is_wanted(&self) -> bool {
        self.waiting.load(Ordering::Relaxed) > 0
    }

    async fn wait_for(&self, permits: &Arc<Semaphore>) -> OwnedSemaphorePermit {
        self.waiting.fetch_add(1, Ordering::Relaxed);
        let _waiting = Waiting(&self.waiting);
        Arc::clone(permits).acquire_owned().await.expect("it is never closed")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_queue_refuses_until_someone_leaves() {
        let admission = Admission::new(1, 1, 1);
        let (first, _second) = (admission.enqueue().unwrap(), admission.enqueue().unwrap());
        assert!(matches!(admission.enqueue(), Err(Error::QueueFull)));
        drop(first);
        admission.enqueue().unwrap();
    }

    #[tokio::test(start_paused = true)]
    async fn nobody_waits_for_ever() {
        let admission = Admission::new(1, 1, 1);
        let (first, second) = (admission.enqueue().unwrap(), admission.enqueue().unwrap());
        let _running = admission.admit(&first).await.unwrap();
        assert!(matches!(admission.admit(&second).await, Err(Error::QueueTimeout(_))));
    }
}
