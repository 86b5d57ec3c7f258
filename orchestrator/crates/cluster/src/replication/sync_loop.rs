//! Starts replication, and syncs keys and images whenever either side has changed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use flashpan_host::lock;
use flashpan_host::store::cache;
use flashpan_host::store::disk_reserve::DiskReserve;
use flashpan_host::store::home::Home;
use flashpan_host::store::keys::KeyFile;
use flashpan_image::ImageCatalog;
use tokio::time::{sleep, timeout};

use super::images::IMAGE_PREFIX;
use super::keys::KEY_PREFIX;
use super::replicator::{Replicator, SideVersions, SyncLock};
use super::sync_state::SyncState;
use crate::cluster::Cluster;
use crate::heartbeat::HEARTBEAT_INTERVAL;
use crate::throttled_log::ThrottledLog;

/// The home's files are examined for changes this often.
const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// Images back off this far, because each attempt may send gigabytes.
const MAX_IMAGE_BACKOFF: Duration = Duration::from_secs(300);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Collection {
    Keys,
    Images,
}

impl Replicator {
    /// Starts replication. The home has the cluster's keys when this returns, and its images follow in the background.
    pub async fn start(
        cluster: Arc<Cluster>,
        home: Home,
        images: Arc<ImageCatalog>,
        disk: DiskReserve,
    ) -> Result<Arc<Replicator>> {
        let replicator = Arc::new(Replicator {
            synced: SyncState::read_or_new(&home)?.into(),
            cluster,
            home,
            images,
            disk,
            keys_pulled_at: Instant::now().into(),
            key_sync: SyncLock::default(),
            image_sync: SyncLock::default(),
        });
        replicator.save_sync_state()?;
        replicator.sync(Collection::Keys).await?;
        for collection in [Collection::Keys, Collection::Images] {
            tokio::spawn(Arc::clone(&replicator).sync_forever(collection));
        }
        Ok(replicator)
    }

    async fn sync_forever(self: Arc<Self>, collection: Collection) {
        let activity = match collection {
            Collection::Keys => "sharing keys",
            Collection::Images => "sharing images",
        };
        let mut log = ThrottledLog::default();
        let mut changes = self.cluster.shared.subscribe();
        let mut backoff = HEARTBEAT_INTERVAL;
        loop {
            let _ = timeout(POLL_INTERVAL, changes.changed()).await;
            if log.ok_or_warn(activity, self.sync(collection).await).is_some() {
                backoff = HEARTBEAT_INTERVAL;
            } else {
                sleep(backoff).await;
                if collection == Collection::Images {
                    backoff = MAX_IMAGE_BACKOFF.min(2 * backoff);
                }
            }
        }
    }

    /// Syncs one collection again and again, until a pass has left both sides unchanged.
    async fn sync(&self, collection: Collection) -> Result<()> {
        let (sync_lock, file, prefix) = match collection {
            Collection::Keys => (&self.key_sync, KeyFile::of(&self.home).0, KEY_PREFIX),
            Collection::Images => (&self.image_sync, self.images.store.index_path(), IMAGE_PREFIX),
        };
        let mut last_synced = sync_lock.lock().await;
        loop {
            let current = SideVersions {
                local: cache::file_identity(&file).ok(),
                shared: self.cluster.shared.prefix_version(prefix),
            };
            if last_synced.as_ref() == Some(&current) {
                if collection == Collection::Keys {
                    *lock(&self.keys_pulled_at) = Instant::now();
                }
                return Ok(());
            }
            let shared = self.cluster.shared.with_prefix(prefix);
            match collection {
                Collection::Keys => self.sync_keys(&shared).await?,
                Collection::Images => self.sync_images(&shared).await?,
            }
            *last_synced = Some(current);
        }
    }

    /// Waits until this node has every image that the cluster had, and the cluster has this node's.
    ///
    /// Returns whether that happened within `time_limit`.
    pub async fn wait_for_all_images(self: &Arc<Self>, time_limit: Duration) -> bool {
        let replicator = Arc::clone(self);
        // A transfer goes on after the caller has stopped waiting.
        let syncing = tokio::spawn(async move {
            replicator.cluster.shared.catch_up().await?;
            replicator.sync(Collection::Images).await
        });
        self.cluster.is_connected() && matches!(timeout(time_limit, syncing).await, Ok(Ok(Ok(()))))
    }
}
