//! Decides which tier and image a caller may have and when, and hands out clean sandboxes.

use std::sync::Arc;

use flashpan_backend::{BackendFactory, Capabilities, Sandbox, SandboxSpec, TeardownGuard};
use flashpan_host::store::disk_reserve::DiskReserve;
use flashpan_image::{BASE, ImageCatalog};
use flashpan_types::policy::{InvalidRequest, RunSpec, Tier};
use futures_util::future::BoxFuture;

use crate::admission::{Admission, AdmissionLimits, Load};
use crate::error::RuntimeError;
use crate::memory_monitor::MemoryMonitor;
use crate::pool::Pool;
use crate::pools::{Capacity, Pools};
use crate::principal::Principal;
use crate::principals::Principals;
use crate::quota::Quota;
use crate::tiers::{BackendKey, TierChoice, Tiers};

/// `HostResources` guards the host's disk and memory. The default guards nothing, which suits a one-off command.
#[derive(Debug, Clone, Default)]
pub struct HostResources {
    pub disk: DiskReserve,
    pub memory: Arc<MemoryMonitor>,
}

/// The `Scheduler` owns the admission queue and the pools, which runs, jobs and long-lived sandboxes share.
#[derive(Debug)]
pub struct Scheduler {
    default_tier: Tier,
    /// Callers may ask for these tiers even though they are weaker than the default.
    allowed_tiers: Vec<Tier>,
    capacity: Capacity,
    pub(crate) admission: Admission,
    pub(crate) pools: Arc<Pools>,
    pub(crate) resources: HostResources,
}

impl Scheduler {
    /// Starts serving the chosen tier, any stronger one that works, and the `allowed_tiers`, which must all work.
    pub fn start<'a>(
        tiers: Tiers,
        choice: TierChoice,
        allowed_tiers: &'a [Tier],
        capacity: Capacity,
        resources: HostResources,
    ) -> BoxFuture<'a, anyhow::Result<Arc<Scheduler>>> {
        Box::pin(async move {
            let default_tier = choice.tier;
            let pools = Pools::new(tiers.clone(), capacity);
            pools.add(choice.proven).await?;
            for &tier in allowed_tiers.iter().filter(|tier| **tier != default_tier) {
                pools.add(tiers.prove(tier, BASE).await?).await?;
            }
            let Capacity { running, queued, workers, .. } = capacity;
            let admission = Admission::new(AdmissionLimits { running, queued, workers });
            resources.memory.start(admission.clone());
            let allowed_tiers = allowed_tiers.to_vec();
            Ok(Arc::new(Scheduler { default_tier, allowed_tiers, capacity, admission, pools, resources }))
        })
    }

    /// Keeps a pool ready for the next key's first request, whenever `principals` has a key that may call.
    pub fn prepare_for_keys(&self, principals: Arc<Principals>) {
        self.pools.keep_reserve(self.default_tier, move || principals.has_live_keys());
    }

    /// Returns the tier that a request gets unless it names another.
    pub fn default_tier(&self) -> Tier {
        self.default_tier
    }

    /// Returns the sizes of the pools and of the queue.
    pub fn capacity(&self) -> Capacity {
        self.capacity
    }

    /// Returns how many programs are running and waiting.
    pub fn load(&self) -> Load {
        self.admission.load()
    }

    /// Returns how many clean sandboxes are ready on each tier.
    pub fn ready_sandboxes(&self) -> Vec<(Tier, usize)> {
        self.pools.ready_counts()
    }

    /// Says whether the queue would take a request, so that one can be refused before its body is read.
    pub fn has_queue_room_for(&self, caller: &Principal) -> bool {
        self.admission.has_queue_room_for(caller)
    }

    /// Returns how many slots the caller can count on, beside the other keys that hold or want some now.
    pub fn fair_share(&self, caller: &Principal) -> usize {
        self.admission.fair_share(caller)
    }

    /// Starts no request of a key while that key has overdrawn `quota`. This bounds the results that it leaves unread.
    pub fn hold_back_overdrawn(&self, quota: &Quota) {
        self.admission.hold_back_overdrawn(quota);
    }

    /// Returns the tier that a request for `asked` gets, or refuses a tier that is too weak.
    pub fn resolve_tier(&self, asked: Option<Tier>) -> Result<Tier, RuntimeError> {
        let tier = asked.unwrap_or(self.default_tier);
        if tier < self.default_tier && !self.allowed_tiers.contains(&tier) {
            return Err(RuntimeError::TierForbidden { own: self.default_tier, asked: tier });
        }
        Ok(tier)
    }

    /// Refuses a run that would get no sandbox however long it waited.
    pub async fn check(
        &self,
        caller: &Principal,
        tier: Option<Tier>,
        mut spec: RunSpec,
    ) -> Result<(), RuntimeError> {
        match self.pool_for_run(caller, self.resolve_tier(tier)?, &mut spec).await {
            Ok(pool) => pool.backend().check_run(&spec).map_err(RuntimeError::Unenforceable),
            Err(error) if error.is_transient() => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Starts the pool for this tier and image if it can, and fails unless the pool is ready.
    pub async fn prepare_pool(
        &self,
        caller: &Principal,
        tier: Tier,
        image: &str,
    ) -> Result<(), RuntimeError> {
        self.pool_for_image(caller, self.resolve_tier(Some(tier))?, image).await?;
        Ok(())
    }

    /// Resolves an image's name to the key of its pool, if the caller may use that image.
    ///
    /// A key's own template comes before the operator's image of that name, and serves no other key. The command line
    /// must name a key's image by its digest, or by the name that says whose it is.
    pub(crate) fn resolve_image(
        &self,
        caller: &Principal,
        tier: Tier,
        name: &str,
    ) -> Result<BackendKey, RuntimeError> {
        let images = &self.pools.tiers.images;
        let unavailable = |error| RuntimeError::ImageUnavailable(format!("{error:#}"));
        let stored_name = images.name_for(caller.id(), name).map_err(unavailable)?;
        let pool_key = self.pools.key(caller.tenant(), tier, &stored_name)?;
        let Some(source) = &pool_key.source else { return Ok(pool_key) };
        let owner = images.owner(source).map_err(unavailable)?;
        if owner.is_none_or(|owner| owner == caller.id().as_str()) {
            return Ok(pool_key);
        }
        if !caller.id().is_local_user() {
            return Err(ImageCatalog::unknown(name).into());
        }
        if !source.digest.is_named_by(name) && flashpan_image::template::key_of(name).is_none() {
            let message = format!(
                "{} was made with an API key; to run it, write its digest, {}",
                source.name,
                source.digest.short()
            );
            return Err(InvalidRequest::new("unknown_image", message).into());
        }
        Ok(pool_key)
    }

    /// Returns the pool of the named image.
    pub(crate) async fn pool_for_image(
        &self,
        caller: &Principal,
        tier: Tier,
        name: &str,
    ) -> Result<Arc<Pool>, RuntimeError> {
        self.pools.get(&self.resolve_image(caller, tier, name)?).await
    }

    /// Returns the pool of a run's image, and fills in the limits whose defaults come from that image.
    pub(crate) async fn pool_for_run(
        &self,
        caller: &Principal,
        tier: Tier,
        spec: &mut RunSpec,
    ) -> Result<Arc<Pool>, RuntimeError> {
        let pool = self.pool_for_image(caller, tier, spec.image_name()).await?;
        spec.apply_image_memory(pool.backend().default_memory_mib());
        Ok(pool)
    }

    /// Returns how many MiB admission reserves for a run.
    pub(crate) fn memory_reservation(&self, pool: &Pool, spec: &RunSpec) -> u64 {
        self.resources.memory.reservation_for(pool.backend().memory_mib(&spec.into()))
    }

    /// Returns the factory that opens the pools' backends.
    pub(crate) fn backends(&self) -> &BackendFactory {
        &self.pools.tiers.backends
    }

    /// Refuses to start a sandbox that would write to a disk of the host's that is nearly full.
    pub(crate) fn check_disk_for(&self, backend: Capabilities) -> Result<(), RuntimeError> {
        if backend.has_disk_in_cache {
            self.resources.disk.check_cache(0)?;
        }
        Ok(())
    }

    /// Takes a clean sandbox for an admitted caller. `slot` is released once that sandbox has been destroyed.
    pub(crate) async fn take_sandbox(
        &self,
        caller: &Principal,
        pool: &Pool,
        spec: SandboxSpec,
        slot: TeardownGuard,
    ) -> Result<Sandbox, RuntimeError> {
        self.check_disk_for(pool.backend().capabilities())?;
        let taken = pool.take(spec, slot).await;
        let mut sandbox = taken.map_err(|error| RuntimeError::from_sandbox(error, |error| error))?;
        self.resources.memory.watch(&mut sandbox, caller.id().as_str());
        Ok(sandbox)
    }
}
