//! Starts replication, and syncs keys whenever either side has changed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use flashpan_host::lock;
use flashpan_host::store::disk_reserve::DiskReserve;
use flashpan_host::store::home::Home;
use flashpan_host::store::keys::KeyFile;
use flashpan_image::ImageCatalog;
use tokio::time::{sleep, timeout};

use super::keys::KEY_PREFIX;
use super::replicator::{Replicator, SideVersions};
use super::sync_state::SyncState;
use crate::cluster::Cluster;
use crate::heartbeat::HEARTBEAT_INTERVAL;
use crate::throttled_log::ThrottledLog;

/// The home's files are examined for changes this often.
pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(200);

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
            image_sync: Default::default(),
        });
        if SyncState::is_outdated(&replicator.home)? {
            replicator.migrate_sync_state().await?;
        }
        replicator.save_sync_state()?;
        let mut last_synced = None;
        replicator.sync_keys_until_done(&mut last_synced).await?;
        // Keys have a task of their own, so that a large image holds up no revocation.
        tokio::spawn(Arc::clone(&replicator).sync_keys_forever(last_synced));
        tokio::spawn(Arc::clone(&replicator).sync_images_forever());
        Ok(replicator)
    }

    async fn sync_keys_forever(self: Arc<Self>, mut last_synced: Option<SideVersions>) {
        let mut log = ThrottledLog::default();
        let mut changes = self.cluster.shared.subscribe();
        loop {
            let _ = timeout(POLL_INTERVAL, changes.changed()).await;
            if log.ok_or_warn("sharing keys", self.sync_keys_until_done(&mut last_synced).await).is_none() {
                sleep(HEARTBEAT_INTERVAL).await;
            }
        }
    }

    /// Syncs the keys again and again, until a pass has left both sides unchanged.
    ///
    /// `last_synced` keeps the versions that both sides had before the last pass that succeeded.
    async fn sync_keys_until_done(&self, last_synced: &mut Option<SideVersions>) -> Result<()> {
        loop {
            let current = Some(self.side_versions(&KeyFile::of(&self.home).0, KEY_PREFIX));
            if *last_synced == current {
                *lock(&self.keys_pulled_at) = Instant::now();
                return Ok(());
            }
            self.sync_keys(&self.cluster.shared.with_prefix(KEY_PREFIX)).await?;
            *last_synced = current;
        }
    }
}
