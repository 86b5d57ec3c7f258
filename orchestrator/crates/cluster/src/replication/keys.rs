//! Replicates API keys. No key is ever removed, and a key that is revoked on either side stays revoked.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use flashpan_host::store::home::Home;
use flashpan_host::store::keys::{ApiKey, KeyFile};
use flashpan_host::{lock, scaled_timeout};
use serde_json::{Value, json};
use tokio::task::block_in_place;

use super::plan::{SyncAction, digest, plan_sync};
use super::replicator::Replicator;
use super::sync_state::{Digests, SyncState};
use crate::shared_state::SharedEntries;

/// The shared state holds each API key under this prefix.
pub(super) const KEY_PREFIX: &str = "key.";

/// `KeyChanges` are what one sync of the keys has to do.
#[derive(Default)]
struct KeyChanges {
    to_pull: Vec<ApiKey>,
    to_push: Vec<KeyPush>,
    /// Both sides agree on these once the pulls are done.
    synced: Digests,
}

struct KeyPush {
    name: String,
    key: ApiKey,
    expected_revision: u64,
}

fn shared_name(key: &ApiKey) -> String {
    key.id().as_str().replace("sha256:", "")
}

/// Returns `newer`, with any revocation or purge that `older` records.
fn merge(mut newer: ApiKey, older: Option<&ApiKey>) -> ApiKey {
    if let Some(older) = older.filter(|older| !older.is_lost()) {
        newer.revoked = newer.revoked.or(older.revoked.clone());
        newer.is_purged |= older.is_purged;
    }
    newer
}

fn undoes_revocation(newer: &ApiKey, older: Option<&ApiKey>) -> bool {
    json!(merge(newer.clone(), older)) != json!(newer)
}

fn parse_key(value: Option<&Value>) -> serde_json::Result<Option<ApiKey>> {
    value.cloned().map(serde_json::from_value).transpose()
}

impl Replicator {
    /// Makes one pass that brings the home's keys and the cluster's `shared` keys into agreement.
    pub(super) async fn sync_keys(&self, shared: &SharedEntries) -> Result<()> {
        let KeyChanges { to_pull, to_push, mut synced } = self.plan_key_changes(shared)?;
        // Pulling comes first, so that a NATS that is full keeps no revocation from this node.
        if !to_pull.is_empty() {
            block_in_place(|| self.store_pulled_keys(&to_pull))?;
        }
        *lock(&self.keys_pulled_at) = Instant::now();
        let push_result = self.push_keys(to_push, &mut synced).await;
        if !synced.is_empty() {
            lock(&self.synced).keys.extend(synced);
            self.save_sync_state()?;
        }
        push_result
    }

    fn plan_key_changes(&self, shared: &SharedEntries) -> Result<KeyChanges> {
        let keys = block_in_place(|| KeyFile::of(&self.home).read())?;
        let local: BTreeMap<_, _> =
            keys.iter().filter(|key| !key.is_lost()).map(|key| (shared_name(key), json!(key))).collect();
        let actions = plan_sync(&local, shared, &lock(&self.synced).keys);
        let mut changes = KeyChanges::default();
        for (name, action) in actions {
            let local_value = local.get(&name);
            let shared_value = shared.get(&name).map(|entry| &entry.value);
            let local_key = parse_key(local_value)?;
            let shared_key = parse_key(shared_value)?;
            match (action, local_key) {
                (SyncAction::MarkSynced, _) => {
                    changes.synced.extend(local_value.map(|value| (name, digest(value))))
                }
                (SyncAction::Push(expected_revision), Some(key))
                    if !undoes_revocation(&key, shared_key.as_ref()) =>
                {
                    changes.to_push.push(KeyPush { name, key, expected_revision });
                }
                // A push that would remove a key or undo its revocation becomes a pull.
                _ => {
                    changes.synced.extend(shared_value.map(|value| (name, digest(value))));
                    changes.to_pull.extend(shared_key);
                }
            }
        }
        Ok(changes)
    }

    fn store_pulled_keys(&self, pulled: &[ApiKey]) -> Result<()> {
        KeyFile::edit(&self.home, |keys: &mut Vec<ApiKey>| {
            for key in pulled.iter().cloned() {
                match keys.iter_mut().find(|local| local.id() == key.id()) {
                    Some(local) => *local = merge(key, Some(local)),
                    None => keys.push(key),
                }
            }
            keys.sort_by(|one, other| one.created.cmp(&other.created));
            Ok(())
        })
    }

    /// Pushes keys until one fails, and adds each that the cluster has stored to `synced`.
    async fn push_keys(&self, pushes: Vec<KeyPush>, synced: &mut Digests) -> Result<()> {
        for KeyPush { name, key, expected_revision } in pushes {
            if self.cluster.put_shared(&format!("{KEY_PREFIX}{name}"), &key, Some(expected_revision)).await? {
                synced.insert(name, digest(&json!(key)));
            }
        }
        Ok(())
    }
}

/// Blocks a command that has changed `key` until the home's server has replicated the change.
///
/// Returns false if the home is a node's, and the cluster has not had the change in time.
pub fn wait_for_key_replication(home: &Home, key: &ApiKey) -> Result<bool> {
    let deadline = Instant::now() + scaled_timeout(5);
    let wanted = digest(&json!(key));
    while let Some(synced) = SyncState::read(home)? {
        if synced.keys.get(&shared_name(key)) == Some(&wanted) {
            break;
        }
        if Instant::now() > deadline {
            return Ok(false);
        }
        std::thread::sleep(Duration::from_millis(50));
    }
    Ok(true)
}
