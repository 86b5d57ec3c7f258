//! Caches the stream `FLASHPAN_SHARED` in memory. A key that has been removed stays there with the value null.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::Result;
use flashpan_host::lock;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::watch;

use crate::kv::{KvEntry, KvStream};

/// `SharedEntries` are entries of the shared state, by key.
pub type SharedEntries = BTreeMap<String, KvEntry<Value>>;

/// The `SharedState` is what every node knows: the API keys, the named images, the nodes and the running jobs.
#[derive(Debug)]
pub struct SharedState {
    /// This is the stream that is cached.
    pub kv: KvStream,
    entries: Mutex<SharedEntries>,
    /// This lock is held while the stream is read.
    cursor: tokio::sync::Mutex<ReadCursor>,
    /// This is a copy of the cursor's time that can be read without waiting for NATS.
    current_at: Mutex<Instant>,
    changes: watch::Sender<()>,
}

#[derive(Debug)]
struct ReadCursor {
    last_revision: u64,
    /// The last read that found nothing new began at this time.
    current_at: Instant,
}

/// A `PrefixVersion` changes whenever an entry under some prefix does.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct PrefixVersion {
    entries: usize,
    last_revision: u64,
}

impl SharedState {
    /// Creates an empty cache of `kv`.
    pub fn new(kv: KvStream) -> SharedState {
        let now = Instant::now();
        SharedState {
            kv,
            entries: Mutex::default(),
            cursor: ReadCursor { last_revision: 0, current_at: now }.into(),
            current_at: now.into(),
            changes: watch::Sender::new(()),
        }
    }

    /// Reads until the cache has everything that was stored before the call. Concurrent callers share a read.
    pub async fn catch_up(&self) -> Result<()> {
        let called_at = Instant::now();
        let mut cursor = self.cursor.lock().await;
        while cursor.current_at < called_at {
            let read_began = Instant::now();
            match self.kv.next::<Value>(&mut cursor.last_revision).await? {
                Some(entry) => {
                    lock(&self.entries).insert(entry.key.clone(), entry);
                    self.changes.send_replace(());
                }
                None => {
                    cursor.current_at = read_began;
                    *lock(&self.current_at) = read_began;
                }
            }
        }
        Ok(())
    }

    /// Replaces the cache with what the stream holds now, which drops any entry that NATS has lost.
    pub async fn reload(&self) -> Result<()> {
        let mut cursor = self.cursor.lock().await;
        let mut revision = 0;
        let mut entries = BTreeMap::new();
        while let Some(entry) = self.kv.next::<Value>(&mut revision).await? {
            entries.insert(entry.key.clone(), entry);
        }
        cursor.last_revision = revision;
        *lock(&self.entries) = entries;
        self.changes.send_replace(());
        Ok(())
    }

    /// Returns how long ago the cache was last known to be current.
    pub fn staleness(&self) -> Duration {
        lock(&self.current_at).elapsed()
    }

    /// Returns a receiver that is notified whenever the cache takes in a change.
    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    /// Returns the cached value of `key`, or `None` if there is none or it is not a `T`.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        self.get_with_revision(key).map(|(value, _)| value)
    }

    /// Returns what [`SharedState::get`] does, and the revision at which the value was stored.
    pub fn get_with_revision<T: DeserializeOwned>(&self, key: &str) -> Option<(T, u64)> {
        let entries = lock(&self.entries);
        let entry = entries.get(key)?;
        Some((T::deserialize(&entry.value).ok()?, entry.revision))
    }

    /// Returns the entries whose keys start with `prefix`, by the rest of their keys.
    pub fn with_prefix(&self, prefix: &str) -> SharedEntries {
        lock(&self.entries)
            .range(prefix.to_owned()..)
            .map_while(|(key, entry)| Some((key.strip_prefix(prefix)?.to_owned(), entry.clone())))
            .collect()
    }

    /// Returns the version of the entries whose keys start with `prefix`.
    pub fn prefix_version(&self, prefix: &str) -> PrefixVersion {
        let entries = lock(&self.entries);
        let mut version = PrefixVersion::default();
        for (_, entry) in entries.range(prefix.to_owned()..).take_while(|(key, _)| key.starts_with(prefix)) {
            version.entries += 1;
            version.last_revision = version.last_revision.max(entry.revision);
        }
        version
    }

    /// Removes `key` from this node's cache, and leaves the stream as it is.
    pub fn evict(&self, key: &str) {
        lock(&self.entries).remove(key);
    }
}
