//! The parts of the server that template builds use.

use std::sync::Arc;

use flashpan_audit::AuditLog;
use flashpan_runtime::{HostResources, Principals, Proxy, Quota, Tiers};
use flashpan_types::OwnerId;
use flashpan_types::policy::Tier;

use super::catalog::TemplateCatalog;
use super::name::TemplateName;
use super::uncollected::UncollectedLayers;
use crate::step_executor::cache_key_prefix;

/// These bound each owner's build cache.
const MAX_CACHED_STEPS: usize = 2048;
const MAX_CACHED_BYTES: u64 = 16 << 30;
/// This bounds the trees of each owner's templates in the cache.
const MAX_UNPACKED_BYTES: u64 = 64 << 30;
/// This is more than an owner's templates and build cache can take, so only its dropped layers can reach it.
const MAX_UNCOLLECTED_BYTES: u64 = 80 << 30;

/// A `BuildEnvironment` holds what all template builds on a server share.
#[derive(Debug)]
pub(super) struct BuildEnvironment {
    pub tiers: Tiers,
    /// Every `RUN` is executed on this tier.
    pub tier: Tier,
    /// If this is set, a shipped image that is not built yet is built when a template starts from it.
    pub builds_missing_images: bool,
    pub principals: Arc<Principals>,
    pub resources: HostResources,
    pub audit_log: AuditLog,
    pub proxy: Proxy,
    /// A build holds a permit of this quota while it runs.
    pub running_builds: Quota,
    pub uncollected: UncollectedLayers,
}

impl BuildEnvironment {
    /// Returns the templates as `owner` sees them.
    pub fn catalog<'a>(&'a self, owner: &'a OwnerId) -> TemplateCatalog<'a> {
        TemplateCatalog { images: &self.tiers.images, owner }
    }

    /// Brings the owner's build cache within its bounds. If another build is using the image store, the unused blobs
    /// are left for that build to remove.
    pub fn trim_build_cache(&self, owner: &OwnerId) -> anyhow::Result<()> {
        self.note_layers(owner)?;
        self.tiers.images.store.trim_steps(&cache_key_prefix(owner), MAX_CACHED_STEPS, MAX_CACHED_BYTES)?;
        self.collect_garbage()?;
        self.trim_unpacked_templates()
    }

    /// Brings every owner's unpacked templates within their bound.
    pub fn trim_unpacked_templates(&self) -> anyhow::Result<()> {
        self.tiers.images.trim_unpacked_templates(MAX_UNPACKED_BYTES)
    }

    /// Refuses a build for which the owner has no room, counting the layers that it has dropped but that are still stored.
    pub fn check_room(&self, owner: &OwnerId, names: &[TemplateName]) -> anyhow::Result<()> {
        self.catalog(owner).check_available(names)?;
        anyhow::ensure!(
            self.note_layers(owner)? <= MAX_UNCOLLECTED_BYTES || self.collect_garbage()?,
            "this key's old and new layers take over {} GiB, and the old ones are removed only while no build runs; retry later",
            MAX_UNCOLLECTED_BYTES >> 30
        );
        Ok(())
    }

    /// Notes the layers that the owner has now. Returns the size of all that it has had since the last collection.
    fn note_layers(&self, owner: &OwnerId) -> anyhow::Result<u64> {
        let store = &self.tiers.images.store;
        let mut sizes = self.catalog(owner).layer_sizes(&[])?;
        let steps = store.step_keys(&cache_key_prefix(owner));
        sizes.extend(
            steps
                .iter()
                .filter_map(|key| store.cached_step(key))
                .map(|layer| (layer.blob.digest, layer.blob.size)),
        );
        Ok(self.uncollected.add(owner, sizes))
    }

    /// Returns false if the image store is in use.
    fn collect_garbage(&self) -> anyhow::Result<bool> {
        let is_collected = self.tiers.images.store.collect_garbage(false)?.is_some();
        if is_collected {
            self.uncollected.clear();
        }
        Ok(is_collected)
    }
}
