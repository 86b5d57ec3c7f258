//! Decides in which direction each key or image must be copied.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::sync_state::Digests;
use crate::kv::NEW_KEY;
use crate::shared_state::SharedEntries;

/// A `SyncAction` is what one item needs for the home and the cluster to agree on it.
#[derive(Debug, PartialEq)]
pub enum SyncAction {
    /// The home's value replaces the cluster's, if that still has this revision.
    Push(u64),
    /// The cluster's value replaces the home's.
    Pull,
    /// Both sides have the same value already, and only `cluster.json` lacks it.
    MarkSynced,
}

/// Returns the digest by which values are compared, and which `cluster.json` stores.
pub fn digest(value: &Value) -> String {
    flashpan_audit::sha256_hex(value.to_string())
}

/// Returns an action for each item that needs one, by name.
///
/// Null stands for an item that is absent. If both sides have changed an item, the cluster's value wins.
pub fn plan_sync(
    local: &BTreeMap<String, Value>,
    shared: &SharedEntries,
    synced: &Digests,
) -> Vec<(String, SyncAction)> {
    let names: BTreeSet<_> = local.keys().chain(shared.keys()).collect();
    let absent = digest(&Value::Null);
    let action_for = |name: &String| {
        let Some(entry) = shared.get(name) else { return Some(SyncAction::Push(NEW_KEY)) };
        let local_digest = local.get(name).map_or(absent.clone(), digest);
        let shared_digest = digest(&entry.value);
        let synced_digest = synced.get(name).unwrap_or(&absent);
        if shared_digest == local_digest {
            (local_digest != *synced_digest).then_some(SyncAction::MarkSynced)
        } else if shared_digest == *synced_digest {
            Some(SyncAction::Push(entry.revision))
        } else {
            Some(SyncAction::Pull)
        }
    };
    names.into_iter().filter_map(|name| Some((name.clone(), action_for(name)?))).collect()
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use serde_json::json;

    use super::*;
    use crate::kv::KvEntry;

    fn action(local: Option<u8>, shared: Option<Value>, synced: Option<u8>) -> Option<SyncAction> {
        let entry =
            |value| ("a".into(), KvEntry { key: String::new(), revision: 7, stored_at: UNIX_EPOCH, value });
        let local = local.map(|value| ("a".into(), json!(value))).into_iter().collect();
        let shared = shared.map(entry).into_iter().collect();
        let synced = synced.map(|value| ("a".into(), digest(&json!(value)))).into_iter().collect();
        plan_sync(&local, &shared, &synced).pop().map(|(_, action)| action)
    }

    #[test]
    fn the_side_that_changed_wins_and_else_the_cluster() {
        assert_eq!(action(Some(1), Some(json!(1)), Some(1)), None);
        assert_eq!(action(Some(1), Some(json!(1)), None), Some(SyncAction::MarkSynced));
        assert_eq!(action(Some(2), Some(json!(1)), Some(1)), Some(SyncAction::Push(7)));
        assert_eq!(action(None, Some(json!(1)), Some(1)), Some(SyncAction::Push(7)));
        assert_eq!(action(Some(1), None, Some(1)), Some(SyncAction::Push(0)));
        assert_eq!(action(None, Some(json!(1)), None), Some(SyncAction::Pull));
        assert_eq!(action(Some(1), Some(Value::Null), Some(1)), Some(SyncAction::Pull));
        assert_eq!(action(Some(2), Some(json!(3)), Some(1)), Some(SyncAction::Pull));
        assert_eq!(action(None, Some(Value::Null), None), None);
    }
}
