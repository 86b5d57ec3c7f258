//! Admission: a bounded number of programs run, within the host's memory. The rest wait in a bounded queue that is fair
//! between keys.

mod queue;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use flashpan_host::lock;
use flashpan_types::OwnerId;
use tokio::sync::oneshot;

pub use self::queue::{AdmissionLimits, Load, Wait};
use self::queue::{FairQueue, PlaceTaken, SlotRequest};
use crate::error::RuntimeError;
use crate::principal::Principal;
use crate::quota::Quota;

const MAX_WAIT: Duration = Duration::from_secs(300);

/// `Admission` hands out slots. A waiter whose sender is dropped has lost its place to another key.
#[derive(Debug, Clone)]
pub struct Admission(Arc<Mutex<FairQueue<oneshot::Sender<Slot>>>>);

/// A `QueuePlace` in the bounded queue is held by a caller from its arrival to its answer. A slot, by contrast, is held
/// until the sandbox has gone, so a caller who comes straight back waits for that teardown instead of being refused.
#[derive(Debug)]
pub struct QueuePlace {
    admission: Admission,
    owner: OwnerId,
}

/// A `Slot` is the permission to run one program, and the memory that is reserved for it.
pub struct Slot {
    admission: Admission,
    request: SlotRequest,
}

/// A `WaitGuard` takes a caller out of the queue when it is dropped, as it is if the caller hangs up.
struct WaitGuard<'a> {
    admission: &'a Admission,
    owner: &'a OwnerId,
    ticket: u64,
}

impl Admission {
    /// Returns an admission with nobody running or waiting.
    pub fn new(limits: AdmissionLimits) -> Admission {
        Admission(Arc::new(Mutex::new(FairQueue::new(limits))))
    }

    /// Returns how many programs are running and waiting.
    pub fn load(&self) -> Load {
        lock(&self.0).load
    }

    /// Returns whether [`Admission::enqueue`] would succeed.
    pub fn has_queue_room_for(&self, caller: &Principal) -> bool {
        lock(&self.0).has_queue_room_for(caller.id())
    }

    /// Returns whether a long-lived sandbox of `owner` can have `memory_mib`.
    pub fn has_memory_for(&self, owner: &OwnerId, memory_mib: u64) -> bool {
        lock(&self.0).has_memory_for_sandbox(owner, memory_mib)
    }

    /// Returns how much memory must be free for the next waiter, if nothing else holds that waiter up.
    pub fn memory_wanted_mib(&self) -> Option<u64> {
        lock(&self.0).memory_wanted_mib()
    }

    /// Sets how much memory the host could give now, and admits those whom that allows.
    pub fn set_free(&self, memory_mib: u64) {
        lock(&self.0).free_mib = memory_mib;
        self.dispatch();
    }

    /// Returns how many slots the caller can count on now.
    pub fn fair_share(&self, caller: &Principal) -> usize {
        lock(&self.0).fair_share(caller.id())
    }

    /// Keeps an owner's requests waiting whenever it has overdrawn `quota`, for as long as the quota lives.
    pub fn hold_back_overdrawn(&self, quota: &Quota) {
        let admission = self.clone();
        let mut overdrawn = quota.watch_overdrawn();
        tokio::spawn(async move {
            while overdrawn.changed().await.is_ok() {
                let owners = overdrawn.borrow_and_update().clone();
                lock(&admission.0).held_back = owners;
                admission.dispatch();
            }
        });
    }

    /// Takes a place in the bounded queue.
    pub fn enqueue(&self, caller: &Principal) -> Result<QueuePlace, RuntimeError> {
        if let PlaceTaken::Refused = lock(&self.0).take_place(caller.id()) {
            return Err(RuntimeError::QueueFull);
        }
        Ok(QueuePlace { admission: self.clone(), owner: caller.id().clone() })
    }

    /// Waits for a slot with `memory_mib` reserved.
    pub async fn admit(&self, caller: &Principal, memory_mib: u64, wait: Wait) -> Result<Slot, RuntimeError> {
        let limit = if wait == Wait::Bounded { MAX_WAIT } else { Duration::MAX };
        let request =
            SlotRequest { owner: caller.id().clone(), wait, memory_mib, max_running: caller.max_running() };
        let (sender, slot) = oneshot::channel();
        let ticket = lock(&self.0).join(request, sender);
        let _guard = WaitGuard { admission: self, owner: caller.id(), ticket };
        self.dispatch();
        let answer =
            tokio::time::timeout(limit, slot).await.map_err(|_| RuntimeError::QueueTimeout(MAX_WAIT))?;
        answer.map_err(|_| RuntimeError::QueueFull)
    }

    /// Sends a slot to each waiter who may run.
    fn dispatch(&self) {
        // The lock is released before each send, since a slot that nobody takes is dropped, which needs the lock.
        let next = || lock(&self.0).grant();
        while let Some((request, waiter)) = next() {
            let _ = waiter.send(Slot { admission: self.clone(), request });
        }
    }
}

impl Slot {
    /// Returns how much memory is reserved.
    pub fn memory_mib(&self) -> u64 {
        self.request.memory_mib
    }
}

impl std::fmt::Debug for Slot {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.request.fmt(out)
    }
}

impl Drop for WaitGuard<'_> {
    fn drop(&mut self) {
        let was_waiting = lock(&self.admission.0).leave(self.owner, self.ticket).is_some();
        // This waiter may have held up smaller runs.
        if was_waiting {
            self.admission.dispatch();
        }
    }
}

impl Drop for QueuePlace {
    fn drop(&mut self) {
        lock(&self.admission.0).free_place(&self.owner);
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        lock(&self.admission.0).release(&self.request);
        self.admission.dispatch();
    }
}
