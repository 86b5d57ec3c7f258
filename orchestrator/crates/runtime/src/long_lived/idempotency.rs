//! Locks that make requests with the same idempotency key take turns.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use flashpan_types::OwnerId;
use tokio::sync::{Mutex, OwnedMutexGuard};

const LOCK_COUNT: u64 = 1024;

/// `IdempotencyLocks` is a fixed set of locks, among which keys are spread by a hash that callers cannot predict.
#[derive(Debug)]
pub struct IdempotencyLocks {
    hasher: RandomState,
    locks: Vec<Arc<Mutex<()>>>,
}

impl Default for IdempotencyLocks {
    fn default() -> IdempotencyLocks {
        IdempotencyLocks {
            hasher: RandomState::new(),
            locks: (0..LOCK_COUNT).map(|_| Arc::default()).collect(),
        }
    }
}

impl IdempotencyLocks {
    /// Waits until no other request of `owner` with this key is under way.
    pub async fn lock(&self, owner: &OwnerId, key: &str) -> OwnedMutexGuard<()> {
        let index = usize::try_from(self.hasher.hash_one((owner, key)) % LOCK_COUNT).unwrap_or(0);
        Arc::clone(&self.locks[index]).lock_owned().await
    }
}
