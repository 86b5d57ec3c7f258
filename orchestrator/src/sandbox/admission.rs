//! A bounded number of runs, and a bounded first-come queue before them.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Error;

const MAX_WAIT: Duration = Duration::from_secs(300);

#[derive(Debug, Clone)]
pub struct Admission {
    places: Arc<Semaphore>,
    slots: Arc<Semaphore>,
}

/// Held by a caller from arrival to answer. A slot, by contrast, is held until the sandbox has gone, so a
/// caller who comes straight back waits for that teardown instead of being refused.
#[derive(Debug)]
pub struct Place {
    _permit: OwnedSemaphorePermit,
}

impl Admission {
    pub fn new(running: usize, queued: usize) -> Admission {
        Admission {
            places: Arc::new(Semaphore::new(running + queued)),
            slots: Arc::new(Semaphore::new(running)),
        }
    }

    pub fn enqueue(&self) -> Result<Place, Error> {
        Arc::clone(&self.places)
            .try_acquire_owned()
            .map(|_permit| Place { _permit })
            .map_err(|_| Error::QueueFull)
    }

    pub async fn admit(&self, _: &Place) -> Result<OwnedSemaphorePermit, Error> {
        let slot = tokio::time::timeout(MAX_WAIT, Arc::clone(&self.slots).acquire_owned()).await;
        slot.ok().and_then(Result::ok).ok_or(Error::QueueTimeout(MAX_WAIT))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_queue_refuses_until_someone_leaves() {
        let admission = Admission::new(1, 1);
        let (first, _second) = (admission.enqueue().unwrap(), admission.enqueue().unwrap());
        assert!(matches!(admission.enqueue(), Err(Error::QueueFull)));
        drop(first);
        admission.enqueue().unwrap();
    }

    #[tokio::test(start_paused = true)]
    async fn nobody_waits_for_ever() {
        let admission = Admission::new(1, 1);
        let (first, second) = (admission.enqueue().unwrap(), admission.enqueue().unwrap());
        let _running = admission.admit(&first).await.unwrap();
        assert!(matches!(admission.admit(&second).await, Err(Error::QueueTimeout(_))));
    }
}
