//! A bounded number of runs, within the host's memory, and a bounded queue before them that is fair between keys.

mod queue;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use flashpan_host::lock;
use tokio::sync::oneshot;

pub use self::queue::{Bounds, Load};
use self::queue::{Claim, Kind, Queue};
use crate::error::Error;
use crate::principal::Principal;

const MAX_WAIT: Duration = Duration::from_secs(300);

/// A waiter whose sender is dropped has lost its place.
#[derive(Debug, Clone)]
pub struct Admission(Arc<Mutex<Queue<oneshot::Sender<Slot>>>>);

/// Held by a caller from arrival to answer. A slot, by contrast, is held until the sandbox has gone, so a
/// caller who comes straight back waits for that teardown instead of being refused.
#[derive(Debug)]
pub struct Place {
    admission: Admission,
    key: String,
}

/// Leave to run, and the memory that is set aside for it.
pub struct Slot {
    admission: Admission,
    claim: Claim,
}

/// How a caller waits.
#[derive(Debug, Clone, Copy)]
pub enum Wait {
    /// The caller holds a [`Place`].
    InPlace,
    /// The caller bounds the wait, and the number of those waiting.
    Patiently,
    AsBatch,
}

/// Takes a caller who hangs up out of the queue.
struct Waiting<'a>(&'a Admission, &'a str, u64);

impl Admission {
    pub fn new(bounds: Bounds) -> Admission {
        Admission(Arc::new(Mutex::new(Queue::new(bounds))))
    }

    pub fn load(&self) -> Load {
        lock(&self.0).load
    }

    pub fn has_place_for(&self, caller: &Principal) -> bool {
        lock(&self.0).has_place_for(caller.id().as_str())
    }

    pub fn has_memory_for(&self, memory_mib: u64) -> bool {
        lock(&self.0).has_memory_for(memory_mib)
    }

    pub fn set_free(&self, memory_mib: u64) {
        lock(&self.0).free_mib = memory_mib;
        self.dispatch();
    }

    pub fn enqueue(&self, caller: &Principal) -> Result<Place, Error> {
        let key = caller.id().as_str();
        lock(&self.0).take_place(key).ok_or(Error::QueueFull)?;
        Ok(Place { admission: self.clone(), key: key.into() })
    }

    pub async fn admit(&self, caller: &Principal, memory_mib: u64, wait: Wait) -> Result<Slot, Error> {
        let (kind, limit) = match wait {
            Wait::InPlace => (Kind::Placed, MAX_WAIT),
            Wait::Patiently => (Kind::Patient, Duration::MAX),
            Wait::AsBatch => (Kind::Batch, Duration::MAX),
        };
        let (claim, (sender, slot)) = (
            Claim { key: caller.id().to_string(), kind, memory_mib, most: caller.max_running() },
            oneshot::channel(),
        );
        let _waiting = Waiting(self, caller.id().as_str(), lock(&self.0).join(claim, sender));
        self.dispatch();
        let answer = tokio::time::timeout(limit, slot).await.map_err(|_| Error::QueueTimeout(MAX_WAIT))?;
        answer.map_err(|_| Error::QueueFull)
    }

    fn dispatch(&self) {
        // A slot that nobody takes is dropped, which needs the lock.
        let next = || lock(&self.0).grant();
        while let Some((claim, waiter)) = next() {
            drop(waiter.send(Slot { admission: self.clone(), claim }));
        }
    }
}

impl Slot {
    pub fn memory_mib(&self) -> u64 {
        self.claim.memory_mib
    }
}

impl std::fmt::Debug for Slot {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.claim.fmt(out)
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        let was_waiting = lock(&self.0.0).leave(self.1, self.2).is_some();
        // It may have held up its key's smaller runs.
        was_waiting.then(|| self.0.dispatch());
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        lock(&self.admission.0).free_place(&self.key);
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        lock(&self.admission.0).release(&self.claim);
        self.admission.dispatch();
    }
}
