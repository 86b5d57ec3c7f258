//! The parts of the server that template builds use.

use std::sync::Arc;

use flashpan_audit::AuditLog;
use flashpan_runtime::{HostResources, Principals, Proxy, Quota, Tiers};
use flashpan_types::OwnerId;
use flashpan_types::policy::Tier;

use super::catalog::TemplateCatalog;
use crate::step_executor::cache_key_prefix;

/// These bound each owner's build cache.
const MAX_CACHED_STEPS: usize = 2048;
const MAX_CACHED_BYTES: u64 = 16 << 30;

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
}

impl BuildEnvironment {
    /// Returns the templates as `owner` sees them.
    pub fn catalog<'a>(&'a self, owner: &'a OwnerId) -> TemplateCatalog<'a> {
        TemplateCatalog { images: &self.tiers.images, owner }
    }

    /// Brings the owner's build cache within its bounds. If another build is using the image store, the unused blobs
    /// are left for that build to remove.
    pub fn trim_build_cache(&self, owner: &OwnerId) -> anyhow::Result<()> {
        let store = &self.tiers.images.store;
        store.trim_steps(&cache_key_prefix(owner), MAX_CACHED_STEPS, MAX_CACHED_BYTES)?;
        store.collect_garbage(false)?;
        Ok(())
    }
}
