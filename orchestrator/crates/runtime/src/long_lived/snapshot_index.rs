//! The owner and the name of each stored snapshot, so that finding one reads no other.
//!
//! The store has the last word, since other servers on this home change it too. A snapshot's record never changes, so
//! each is read once, and the directory's modification time says whether any has come or gone.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use flashpan_host::lock;
use flashpan_types::OwnerId;

use super::store::SandboxStore;

/// Two changes may leave a directory the same time if they are closer together than this.
const TIMESTAMP_GRANULARITY: Duration = Duration::from_secs(2);

/// A `Snapshot` describes a stored snapshot to its owner.
#[derive(Debug, Clone)]
pub struct Snapshot {
    pub id: String,
    pub name: Option<String>,
    /// The id of the sandbox that it was taken of.
    pub sandbox: String,
}

/// A `SnapshotIndex` follows one store of snapshots.
#[derive(Debug, Default)]
pub struct SnapshotIndex(Mutex<Entries>);

#[derive(Debug, Default)]
struct Entries {
    by_id: BTreeMap<String, (OwnerId, Snapshot)>,
    /// The id of the newest snapshot of each name.
    by_name: HashMap<(OwnerId, String), String>,
    /// The entries are right for as long as the store has this modification time.
    valid_for: Option<SystemTime>,
}

impl SnapshotIndex {
    /// Returns `owner`'s snapshots, newest first.
    pub fn list(&self, store: &SandboxStore, owner: &OwnerId) -> Vec<Snapshot> {
        let entries = self.current(store);
        let owned = entries.by_id.values().rev().filter(|(own, _)| own == owner);
        owned.map(|(_, snapshot)| snapshot.clone()).collect()
    }

    /// Returns the id of `owner`'s snapshot with this id or name.
    pub fn find_id(&self, store: &SandboxStore, id_or_name: &str, owner: &OwnerId) -> Option<String> {
        let entries = self.current(store);
        match entries.by_id.get(id_or_name) {
            Some((own, snapshot)) => (own == owner).then(|| snapshot.id.clone()),
            None => entries.by_name.get(&(owner.clone(), id_or_name.into())).cloned(),
        }
    }

    fn current(&self, store: &SandboxStore) -> MutexGuard<'_, Entries> {
        let mut entries = lock(&self.0);
        let changed_at = store.changed_at();
        if changed_at.is_none() {
            *entries = Entries::default();
        } else if changed_at != entries.valid_for {
            let is_settled = changed_at.and_then(|at| at.elapsed().ok()) > Some(TIMESTAMP_GRANULARITY);
            let is_complete = entries.refresh(store);
            entries.valid_for = changed_at.filter(|_| is_settled && is_complete);
        }
        entries
    }
}

impl Entries {
    /// Drops the snapshots that have gone, and reads those that are new. Returns whether all could be read.
    fn refresh(&mut self, store: &SandboxStore) -> bool {
        let Ok(mut ids) = store.try_ids() else { return false };
        let count_before = self.by_id.len();
        self.by_id.retain(|id, _| ids.remove(id));
        if ids.is_empty() && self.by_id.len() == count_before {
            return true;
        }
        let mut is_complete = true;
        for id in ids {
            match store.read(&id) {
                Ok(Some(stored)) => {
                    let snapshot = Snapshot { id: id.clone(), name: stored.name, sandbox: stored.record.id };
                    self.by_id.insert(id, (stored.record.owner, snapshot));
                }
                Ok(None) => {}
                Err(error) => {
                    tracing::warn!("{error:#}");
                    is_complete = false;
                }
            }
        }
        let name_of = |(owner, snapshot): &(OwnerId, Snapshot)| {
            Some(((owner.clone(), snapshot.name.clone()?), snapshot.id.clone()))
        };
        self.by_name = self.by_id.values().filter_map(name_of).collect();
        is_complete
    }
}
