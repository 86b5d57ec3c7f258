//! Holds the state that the replication of keys and of images share.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::Result;
use flashpan_host::lock;
use flashpan_host::store::cache;
use flashpan_host::store::disk_reserve::DiskReserve;
use flashpan_host::store::home::Home;
use flashpan_image::ImageCatalog;

use super::image_sync::ImageSync;
use super::sync_state::SyncState;
use crate::cluster::Cluster;
use crate::shared_state::PrefixVersion;

/// A `Replicator` copies API keys and named images between this node's home and the cluster.
#[derive(Debug)]
pub struct Replicator {
    pub(super) cluster: Arc<Cluster>,
    pub(super) home: Home,
    pub(super) images: Arc<ImageCatalog>,
    pub(super) disk: DiskReserve,
    pub(super) synced: Mutex<SyncState>,
    /// At this time the home last had every key of the cached shared state.
    pub(super) keys_pulled_at: Mutex<Instant>,
    pub(super) image_sync: ImageSync,
}

/// `SideVersions` change whenever the home's file or the cluster's entries do.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct SideVersions {
    /// This is the identity of the home's file, or `None` if the file cannot be examined.
    pub local: Option<String>,
    pub shared: PrefixVersion,
}

impl Replicator {
    /// Returns whether this node has gone so long without the cluster's keys that it could have missed a revocation.
    pub fn has_stale_keys(&self) -> bool {
        let staleness = self.cluster.shared.staleness().max(lock(&self.keys_pulled_at).elapsed());
        staleness > 4 * self.cluster.node_timeout
    }

    /// Removes the record of past syncs from a home whose server runs alone again.
    pub fn remove_sync_state(home: &Home) {
        SyncState::remove(home);
    }

    /// Returns the versions of the home's `file` and of the cluster's entries under `prefix`.
    pub(super) fn side_versions(&self, file: &Path, prefix: &str) -> SideVersions {
        SideVersions {
            local: cache::file_identity(file).ok(),
            shared: self.cluster.shared.prefix_version(prefix),
        }
    }

    /// Writes the record of past syncs to the home.
    pub(super) fn save_sync_state(&self) -> Result<()> {
        let synced = lock(&self.synced);
        tokio::task::block_in_place(|| synced.write(&self.home))
    }
}
