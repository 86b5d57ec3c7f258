//! What every node knows: a copy in memory of `FLASHPAN_SHARED`. What has been removed stays there as null.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use flashpan_host::lock;
use futures_util::StreamExt;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::watch;

use super::table::{Entry, Table};
use super::{BEAT, Cluster, Complaint};

/// It only hastens the next look, so nothing is lost with it.
const NUDGE: &str = "flashpan.nudge";

#[derive(Debug)]
pub struct Board {
    pub(super) table: Table,
    entries: Mutex<BTreeMap<String, Entry<Value>>>,
    /// The last revision that was read, and when the look that found no more began.
    reading: tokio::sync::Mutex<(u64, Instant)>,
    current: Mutex<Instant>,
    changes: watch::Sender<()>,
}

impl Board {
    pub(super) fn new(table: Table) -> Board {
        let (entries, now) = (Mutex::default(), Instant::now());
        Board {
            table,
            entries,
            reading: (0, now).into(),
            current: now.into(),
            changes: watch::Sender::new(()),
        }
    }

    /// Afterwards it has all that was stored before the call. Callers who come together share a look.
    pub async fn catch_up(&self) -> Result<()> {
        let (asked, mut reading) = (Instant::now(), self.reading.lock().await);
        while reading.1 < asked {
            let began = Instant::now();
            match self.table.next::<Value>(&mut reading.0).await? {
                Some(entry) => {
                    lock(&self.entries).insert(entry.key.clone(), entry);
                    self.changes.send_replace(());
                }
                None => (reading.1, *lock(&self.current)) = (began, began),
            }
        }
        Ok(())
    }

    /// How long ago it was last known to be current.
    pub fn age(&self) -> Duration {
        lock(&self.current).elapsed()
    }

    pub(super) fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    pub(super) fn get<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        self.get_revised(key).map(|(value, _)| value)
    }

    /// With the revision at which it was stored.
    pub(super) fn get_revised<T: DeserializeOwned>(&self, key: &str) -> Option<(T, u64)> {
        let entries = lock(&self.entries);
        let entry = entries.get(key)?;
        Some((T::deserialize(&entry.value).ok()?, entry.revision))
    }

    /// By the rest of their keys.
    pub(super) fn below(&self, prefix: &str) -> BTreeMap<String, Entry<Value>> {
        let entries = lock(&self.entries);
        let from = entries.range(prefix.to_owned()..);
        from.map_while(|(key, entry)| Some((key.strip_prefix(prefix)?.to_owned(), entry.clone()))).collect()
    }

    /// They change when anything below the prefix does.
    pub(super) fn revisions(&self, prefix: &str) -> (usize, u64) {
        let entries = lock(&self.entries);
        let below = entries.range(prefix.to_owned()..).take_while(|(key, _)| key.starts_with(prefix));
        below.fold((0, 0), |(count, last), (_, entry)| (count + 1, entry.revision.max(last)))
    }

    /// From this node's memory alone.
    pub(super) fn forget(&self, key: &str) {
        lock(&self.entries).remove(key);
    }
}

impl Cluster {
    /// As [`Table::put`].
    pub(super) async fn post(
        &self,
        key: &str,
        value: &impl Serialize,
        revision: Option<u64>,
    ) -> Result<bool> {
        let is_stored = self.board.table.put(key, value, revision).await?;
        self.client.publish(NUDGE, Default::default()).await?;
        self.board.catch_up().await.map(|()| is_stored)
    }

    pub(super) async fn follow_board(self: Arc<Self>) -> Result<()> {
        let (mut nudges, mut complaint) = (self.client.subscribe(NUDGE).await?, Complaint::default());
        let (mut connections, mut is_doubtful) = (1, false);
        loop {
            drop(tokio::time::timeout(BEAT, nudges.next()).await);
            let now = self.connections();
            is_doubtful |= std::mem::replace(&mut connections, now) != now;
            let look = async {
                if is_doubtful {
                    self.read_afresh().await?;
                }
                self.board.catch_up().await
            };
            is_doubtful = complaint.about("reading from NATS", look.await).is_none();
        }
    }

    /// NATS may have come back empty, and the nodes must then see that their keys and images are to be put back.
    async fn read_afresh(&self) -> Result<()> {
        self.found().await?;
        let (mut reading, mut revision, mut entries) = (self.board.reading.lock().await, 0, BTreeMap::new());
        while let Some(entry) = self.board.table.next::<Value>(&mut revision).await? {
            entries.insert(entry.key.clone(), entry);
        }
        (reading.0, *lock(&self.board.entries)) = (revision, entries);
        self.board.changes.send_replace(());
        Ok(())
    }
}
