//! Keys, on every node. None is ever removed, and one that is revoked on either side stays so.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use flashpan_host::store::home::Home;
use flashpan_host::store::keys::{Key, KeyFile};
use flashpan_host::{lock, scaled_timeout};
use serde_json::{Value, json};
use tokio::task::block_in_place;

use super::mirror::{Agreed, Mirror, Step, digest, plan};
use super::table::Entry;

fn name_of(key: &Key) -> String {
    key.id().as_str().replace("sha256:", "")
}

/// `newer`, without undoing anything that `older` has ended.
fn merged(mut newer: Key, older: Option<&Key>) -> Key {
    if let Some(older) = older.filter(|older| !older.is_lost()) {
        newer.revoked = newer.revoked.or(older.revoked.clone());
        newer.is_purged |= older.is_purged;
    }
    newer
}

impl Mirror {
    pub(super) async fn settle_keys(&self, shared: &BTreeMap<String, Entry<Value>>) -> Result<()> {
        let keys = block_in_place(|| KeyFile::of(&self.home).read())?;
        let own: BTreeMap<_, _> =
            keys.iter().filter(|key| !key.is_lost()).map(|key| (name_of(key), json!(key))).collect();
        let (steps, mut pulled, mut agreed) =
            (plan(&own, shared, &lock(&self.agreed).keys), Vec::new(), Vec::new());
        let mut pushed = Vec::new();
        for (name, step) in steps {
            let [ours, theirs] = [own.get(&name), shared.get(&name).map(|entry| &entry.value)];
            let read = |value: Option<&Value>| value.cloned().map(serde_json::from_value::<Key>).transpose();
            match (step, read(ours)?, read(theirs)?) {
                (Step::Note, ..) => agreed.extend(ours.map(|value| (name, digest(value)))),
                (Step::Push(revision), Some(key), older)
                    if json!(merged(key.clone(), older.as_ref())) == json!(key) =>
                {
                    pushed.push((name, key, revision))
                }
                (.., key) => {
                    agreed.extend(theirs.map(|value| (name, digest(value))));
                    pulled.extend(key);
                }
            }
        }
        let take = |keys: &mut Vec<Key>| {
            for key in pulled.iter().cloned() {
                match keys.iter_mut().find(|own| own.id() == key.id()) {
                    Some(own) => *own = merged(key, Some(own)),
                    None => keys.push(key),
                }
            }
            keys.sort_by(|one, other| one.created.cmp(&other.created));
            Ok(())
        };
        (!pulled.is_empty()).then(|| block_in_place(|| KeyFile::edit(&self.home, take))).transpose()?;
        // Taking comes first, so that a NATS that is full keeps no revocation from this node.
        *lock(&self.keys_taken) = Instant::now();
        let mut outcome = Ok(());
        for (name, key, revision) in pushed {
            match self.cluster.post(&format!("key.{name}"), &key, Some(revision)).await {
                Ok(is_stored) => agreed.extend(is_stored.then(|| (name, digest(&json!(key))))),
                Err(error) => {
                    outcome = Err(error);
                    break;
                }
            }
        }
        if agreed.is_empty() {
            return outcome;
        }
        lock(&self.agreed).keys.extend(agreed);
        self.save().and(outcome)
    }
}

/// For a command that has changed a key. False if the home is a node's, and the cluster has not had the change in time.
pub fn await_spread(home: &Home, key: &Key) -> Result<bool> {
    let (deadline, wanted) = (Instant::now() + scaled_timeout(5), digest(&json!(key)));
    while let Some(agreed) = Agreed::read(home)? {
        if agreed.keys.get(&name_of(key)) == Some(&wanted) {
            break;
        } else if Instant::now() > deadline {
            return Ok(false);
        }
        std::thread::sleep(Duration::from_millis(50));
    }
    Ok(true)
}
