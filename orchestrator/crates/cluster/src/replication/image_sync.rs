//! Runs a task for each key whose templates must be copied, so that one key's large template holds up no other's.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use flashpan_types::OwnerId;
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::images::{IMAGE_PREFIX, ImageOwner};
use super::replicator::Replicator;
use super::sync_loop::POLL_INTERVAL;
use crate::heartbeat::HEARTBEAT_INTERVAL;
use crate::throttled_log::ThrottledLog;

/// A sync that fails backs off this far, because each attempt may send gigabytes.
const MAX_BACKOFF: Duration = Duration::from_secs(300);

/// `ImageSync` connects the loop that syncs images with those who wait for it.
#[derive(Debug, Default)]
pub(super) struct ImageSync {
    /// This is `None` until both sides have been compared.
    status: watch::Sender<Option<SyncStatus>>,
    check_now: Notify,
}

#[derive(Debug)]
struct SyncStatus {
    /// Every change from before this time has been synced, unless its owner is in `unsynced`.
    checked_at: Instant,
    unsynced: HashSet<ImageOwner>,
}

impl Replicator {
    /// Starts an owner's sync whenever either side has changed one of its images, for as long as the process runs.
    pub(super) async fn sync_images_forever(self: Arc<Self>) {
        let mut log = ThrottledLog::default();
        let mut changes = self.cluster.shared.subscribe();
        let mut tasks = JoinSet::new();
        let mut owners_by_task = HashMap::new();
        let mut last_checked = None;
        loop {
            let checked_at = Instant::now();
            let current = Some(self.side_versions(&self.images.store.index_path(), IMAGE_PREFIX));
            if last_checked != current
                && let Some(changed) = log.ok_or_warn("sharing images", self.changed_images())
            {
                for image in changed {
                    if !owners_by_task.values().any(|owner| *owner == image.owner) {
                        let task = tasks.spawn(Arc::clone(&self).sync_until_done(image.owner.clone()));
                        owners_by_task.insert(task.id(), image.owner);
                    }
                }
                last_checked.clone_from(&current);
            }
            if last_checked == current {
                let unsynced = owners_by_task.values().cloned().collect();
                self.image_sync.status.send_replace(Some(SyncStatus { checked_at, unsynced }));
            }
            tokio::select! {
                Some(ended) = tasks.join_next_with_id() => {
                    owners_by_task.remove(&ended.map_or_else(|error| error.id(), |(id, ())| id));
                    last_checked = None;
                }
                _ = changes.changed() => {}
                () = self.image_sync.check_now.notified() => {}
                () = sleep(POLL_INTERVAL) => {}
            }
        }
    }

    /// Makes passes over one owner's images until a pass has had no error.
    async fn sync_until_done(self: Arc<Self>, owner: ImageOwner) {
        let mut log = ThrottledLog::default();
        let mut backoff = HEARTBEAT_INTERVAL;
        loop {
            let versions = || self.side_versions(&self.images.store.index_path(), IMAGE_PREFIX);
            let before = (versions(), self.cluster.connection_count());
            if log.ok_or_warn("sharing images", self.sync_images(&owner).await).is_some() {
                return;
            }
            // A new image, or a NATS that is back, need not wait for the backoff.
            let retry_at = Instant::now() + backoff;
            loop {
                sleep(HEARTBEAT_INTERVAL).await;
                if Instant::now() >= retry_at || before != (versions(), self.cluster.connection_count()) {
                    break;
                }
            }
            backoff = MAX_BACKOFF.min(2 * backoff);
        }
    }

    /// Waits until this node and the cluster agree on the owner's templates, and returns whether they did in time.
    pub async fn wait_for_templates(&self, owner: &OwnerId, time_limit: Duration) -> bool {
        self.wait_for_sync(&[owner.key_hash_prefix().map(String::from)], time_limit).await
    }

    /// Does the same for every image that the owner can use: its templates, and the operator's images.
    pub async fn wait_for_usable_images(&self, owner: &OwnerId, time_limit: Duration) -> bool {
        self.wait_for_sync(&[owner.key_hash_prefix().map(String::from), None], time_limit).await
    }

    async fn wait_for_sync(&self, owners: &[ImageOwner], time_limit: Duration) -> bool {
        let waiting = async {
            let is_connected = self.cluster.is_connected();
            if is_connected {
                // If this fails, the cached state decides.
                let _ = self.cluster.shared.catch_up().await;
            }
            let asked_at = Instant::now();
            self.image_sync.check_now.notify_one();
            let is_synced = |status: &SyncStatus| owners.iter().all(|owner| !status.unsynced.contains(owner));
            let is_final = |status: &Option<SyncStatus>| {
                status.as_ref().is_some_and(|status| {
                    status.checked_at >= asked_at && (is_synced(status) || !is_connected)
                })
            };
            let mut statuses = self.image_sync.status.subscribe();
            statuses.wait_for(is_final).await.is_ok_and(|status| status.as_ref().is_some_and(is_synced))
        };
        timeout(time_limit, waiting).await.unwrap_or(false)
    }
}
