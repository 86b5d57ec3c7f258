//! The long-lived sandboxes that have a state driver in this process.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use flashpan_host::lock;
use flashpan_types::OwnerId;

use super::handle::LongLivedSandbox;
use crate::memory_monitor::{Evictable, Residence};

/// A `SandboxRegistry` finds a sandbox's handle by its id.
#[derive(Debug, Default)]
pub struct SandboxRegistry(Mutex<HashMap<String, Arc<LongLivedSandbox>>>);

impl SandboxRegistry {
    /// Returns the sandbox with this id.
    pub fn get(&self, id: &str) -> Option<Arc<LongLivedSandbox>> {
        lock(&self.0).get(id).cloned()
    }

    /// Returns all the sandboxes, in no order.
    pub fn all(&self) -> Vec<Arc<LongLivedSandbox>> {
        lock(&self.0).values().cloned().collect()
    }

    /// Returns the sandboxes of one owner, in no order.
    pub fn owned_by(&self, owner: &OwnerId) -> Vec<Arc<LongLivedSandbox>> {
        let mut sandboxes = self.all();
        sandboxes.retain(|sandbox| sandbox.record().owner == *owner);
        sandboxes
    }

    /// Returns how many sandboxes are frozen, other than those of `owner`.
    pub fn frozen_except(&self, owner: &OwnerId) -> usize {
        let is_frozen = |sandbox: &LongLivedSandbox| matches!(sandbox.residence(), Residence::Frozen { .. });
        self.all().iter().filter(|sandbox| is_frozen(sandbox) && sandbox.record().owner != *owner).count()
    }

    /// Has one frozen sandbox give up its instance, and returns false if there is none. It is the one that was paused
    /// first, of the owner with the highest `rank`. An owner without a rank is left alone.
    pub fn unload_one_frozen(&self, rank: impl Fn(&OwnerId) -> Option<usize>) -> bool {
        let rank_frozen = |sandbox: Arc<LongLivedSandbox>| {
            let Residence::Frozen { since } = sandbox.residence() else { return None };
            Some(((Reverse(rank(&sandbox.record().owner)?), since), sandbox))
        };
        let mut frozen: Vec<_> = self.all().into_iter().filter_map(rank_frozen).collect();
        frozen.sort_unstable_by_key(|(order, _)| *order);
        frozen.iter().any(|(_, sandbox)| sandbox.unload())
    }

    /// Adds `sandbox` unless its id is taken. Returns the handle that has the id afterwards.
    pub fn insert(&self, sandbox: &Arc<LongLivedSandbox>) -> Arc<LongLivedSandbox> {
        Arc::clone(lock(&self.0).entry(sandbox.id.clone()).or_insert_with(|| Arc::clone(sandbox)))
    }

    /// Removes this very handle. A newer one with the same id stays.
    pub fn remove(&self, sandbox: &Arc<LongLivedSandbox>) {
        let mut sandboxes = lock(&self.0);
        if sandboxes.get(&sandbox.id).is_some_and(|registered| Arc::ptr_eq(registered, sandbox)) {
            sandboxes.remove(&sandbox.id);
        }
    }
}
