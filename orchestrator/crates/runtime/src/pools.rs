//! A pool for each tenant, tier and image in use. Each starts at its first request, and is dropped once it is idle.
//!
//! So that a key's first request need not wait for that, one pool of the default image is kept in reserve. It belongs
//! to nobody until a key claims it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use flashpan_backend::{Tenant, TenantId};
use flashpan_host::{lock, memory, scaled_timeout, with_cure};
use flashpan_image::shipped::Recipe;
use flashpan_image::{BASE, ImageLookup, ResolvedImage, stale};
use flashpan_types::policy::Tier;
use tokio::time::{Instant, sleep};

use crate::error::RuntimeError;
use crate::pool::Pool;
use crate::pool_table::{NoRoom, PoolEntry, PoolTable};
use crate::shared_task::{SharedTask, TaskFailure};
use crate::tiers::{BackendKey, ProvenBackend, Tiers};

/// A caller whose pool has no room yet looks again this often.
const ROOM_INTERVAL: Duration = Duration::from_millis(50);
const SWEEP_INTERVAL: Duration = Duration::from_secs(2);

/// How long a failed build or reserve pool stays as it is before it is tried again.
const BUILD_RETRY: Duration = Duration::from_secs(60);

/// `Capacity` sizes the pools and the admission queue.
#[derive(Debug, Clone, Copy)]
pub struct Capacity {
    /// This many clean sandboxes are kept ready for each tenant, tier and image in use.
    pub pool: usize,
    /// This many programs may run at once.
    pub running: usize,
    /// This many more requests may wait.
    pub queued: usize,
    /// This many of the running programs may be jobs' samples.
    pub workers: usize,
    /// A request for a shipped image that is missing starts its build.
    pub builds_missing: bool,
}

impl Capacity {
    /// This suits a process that runs one program.
    pub const ONE: Capacity = Capacity { pool: 0, running: 1, queued: 0, workers: 1, builds_missing: false };
}

/// `Pools` holds a pool for each tenant, tier and image in use.
#[derive(Debug)]
pub struct Pools {
    pub tiers: Tiers,
    capacity: Capacity,
    state: Mutex<PoolsState>,
}

#[derive(Debug, Default)]
struct PoolsState {
    table: PoolTable,
    reserve: Option<ReservePool>,
    /// The builds of shipped images that requests have started, by the image's name.
    builds: HashMap<&'static str, SharedTask<()>>,
    /// The tiers that are known to work, so that a failure on one of them is the image's.
    proven_tiers: HashSet<Tier>,
}

/// A `ReservePool` is a pool of one sandbox, whose tenant nobody has claimed.
#[derive(Debug)]
struct ReservePool {
    tier: Tier,
    source: Option<ResolvedImage>,
    pool: SharedTask<Arc<Pool>>,
    tenant: Arc<Tenant>,
}

impl ReservePool {
    /// Returns whether the pool is of the tier and image in `key`, and is not known to be broken.
    fn suits(&self, key: &BackendKey) -> bool {
        let is_sound = self.pool.peek().is_none_or(|pool| pool.is_ok_and(|pool| pool.backend().is_intact()));
        self.tier == key.tier && self.source == key.source && is_sound
    }

    fn has_just_failed(&self) -> bool {
        matches!(self.pool.peek(), Some(Err(TaskFailure { at, .. })) if at.elapsed() < BUILD_RETRY)
    }
}

/// `IfUnbuilt` says what to do about a shipped image that has not been built.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum IfUnbuilt {
    StartBuild,
    Refuse,
}

impl Pools {
    /// Returns an empty set of pools, and starts the task that drops the idle ones.
    pub fn new(tiers: Tiers, capacity: Capacity) -> Arc<Pools> {
        let pools = Arc::new(Pools { tiers, capacity, state: Mutex::default() });
        tokio::spawn(Pools::sweep_periodically(Arc::downgrade(&pools)));
        pools
    }

    /// Starts the pool of a backend that the operator has opened already.
    pub async fn add(&self, proven: ProvenBackend) -> anyhow::Result<()> {
        let key = BackendKey {
            tenant: TenantId::Operator,
            tier: proven.sandbox.tier(),
            source: proven.source.clone(),
        };
        let pool = Arc::new(Pool::start(proven, self.capacity.pool).await?);
        let mut state = lock(&self.state);
        state.proven_tiers.insert(key.tier);
        state
            .table
            .entries
            .insert(key, PoolEntry { has_served: true, ..PoolEntry::new(SharedTask::done(pool)) });
        Ok(())
    }

    /// Returns the key of the pool for what the name `image` stands for now. If that is a shipped image that has not
    /// been built, its build is started where the capacity allows that, but is not waited for.
    pub fn key(&self, tenant: TenantId, tier: Tier, image: &str) -> Result<BackendKey, RuntimeError> {
        let if_unbuilt = if self.capacity.builds_missing { IfUnbuilt::StartBuild } else { IfUnbuilt::Refuse };
        self.look_up(tenant, tier, image, if_unbuilt)
    }

    /// Returns the key as [`Pools::key`] does, but never starts a build.
    pub fn key_if_built(
        &self,
        tenant: TenantId,
        tier: Tier,
        image: &str,
    ) -> Result<BackendKey, RuntimeError> {
        self.look_up(tenant, tier, image, IfUnbuilt::Refuse)
    }

    fn look_up(
        &self,
        tenant: TenantId,
        tier: Tier,
        image: &str,
        if_unbuilt: IfUnbuilt,
    ) -> Result<BackendKey, RuntimeError> {
        if !self.tiers.backends.capabilities(tier).uses_images {
            return Ok(BackendKey { tenant, tier, source: None });
        }
        match self.tiers.images.find(image) {
            Ok(ImageLookup::Built(source)) => Ok(BackendKey { tenant, tier, source: Some(source) }),
            Ok(ImageLookup::Unbuilt(recipe)) => Err(self.unbuilt_error(recipe, if_unbuilt)),
            Err(error) => Err(match error.downcast() {
                Ok(invalid) => RuntimeError::Invalid(invalid),
                Err(error) => RuntimeError::ImageUnavailable(with_cure(&error)),
            }),
        }
    }

    /// Returns whether the name in `source` still stands for that very image.
    pub fn is_current(&self, source: &ResolvedImage) -> bool {
        matches!(self.tiers.images.look_up(&source.name), Ok(Some(ImageLookup::Built(found))) if found == *source)
    }

    /// Returns the error for a shipped image that is not built, after starting its build if that is wanted.
    fn unbuilt_error(&self, recipe: &'static Recipe, if_unbuilt: IfUnbuilt) -> RuntimeError {
        let name = recipe.name;
        let cure = format!("run `flashpan image build {name}` on the server");
        let mut state = lock(&self.state);
        match state.builds.get(name).map(SharedTask::peek) {
            // The build is under way.
            Some(None) => {}
            Some(Some(Err(TaskFailure { cause, at }))) if at.elapsed() < BUILD_RETRY => {
                return RuntimeError::ImageUnavailable(format!(
                    "the image {name} is missing, and {cause}\nSee to that, and {cure}"
                ));
            }
            _ if if_unbuilt == IfUnbuilt::Refuse => {
                return RuntimeError::ImageUnavailable(format!("the image {name} is not built; {cure}"));
            }
            _ => {
                let cache = self.tiers.images.cache.clone();
                let build = async move {
                    recipe
                        .build_if_missing(&cache)
                        .await
                        .inspect_err(|error| tracing::error!("{error:#}"))?;
                    Ok(())
                };
                state.builds.insert(name, SharedTask::start(build));
            }
        }
        RuntimeError::ImagePreparing {
            name: name.into(),
            work: format!("built, which takes {}", recipe.build_time),
        }
    }

    /// Returns the pool of `key`, starting it if need be.
    ///
    /// Starting a pool may mean building a kernel or unpacking an image. The caller waits ten seconds for that, and then
    /// gets a transient error while the work goes on.
    pub async fn get(&self, key: &BackendKey) -> Result<Arc<Pool>, RuntimeError> {
        let deadline = Instant::now() + scaled_timeout(10);
        let result = loop {
            match self.find_or_start(key) {
                Ok(pool) => break pool.wait(deadline - Instant::now()).await,
                Err(NoRoom) if Instant::now() < deadline => sleep(ROOM_INTERVAL).await,
                Err(NoRoom) => break None,
            }
        };
        let mut state = lock(&self.state);
        // On a tier that is known to work, the image is what is slow or at fault.
        let image = key.source.as_ref().filter(|_| state.proven_tiers.contains(&key.tier));
        match (result, image) {
            (Some(Ok(pool)), _) => {
                state.proven_tiers.insert(key.tier);
                if let Some(entry) = state.table.entries.get_mut(key) {
                    entry.has_served |= entry.started().is_some();
                }
                // It may have been the reserve.
                pool.grow_to(self.capacity.pool);
                Ok(pool)
            }
            (Some(Err(TaskFailure { cause, .. })), image) => {
                // Another caller may have started the pool anew since.
                if state.table.entries.get(key).is_some_and(|entry| matches!(entry.pool.peek(), Some(Err(_))))
                {
                    state.table.entries.remove(key);
                }
                Err(match image {
                    Some(ResolvedImage { name, .. }) => RuntimeError::ImageUnavailable(format!(
                        "no sandbox of the image {name} would start: {}\nIf it is damaged, the operator can `flashpan image remove` it and add it again",
                        with_cure(&cause.into())
                    )),
                    None => RuntimeError::TierUnavailable(key.tier, cause.to_string()),
                })
            }
            (None, Some(image)) => Err(RuntimeError::ImagePreparing {
                name: image.name.clone(),
                work: "readied for its first run".into(),
            }),
            (None, None) => Err(RuntimeError::TierPreparing(key.tier)),
        }
    }

    fn find_or_start(&self, key: &BackendKey) -> Result<SharedTask<Arc<Pool>>, NoRoom> {
        let mut state = lock(&self.state);
        if let Some(entry) = state.table.entries.get_mut(key)
            && entry.started().is_none_or(|pool| pool.backend().is_intact())
        {
            entry.last_used = Instant::now();
            return Ok(entry.pool.clone());
        }
        let evicted = state.table.make_room(key)?;

        let backends = &self.tiers.backends;
        let claimed = state
            .reserve
            .take_if(|reserve| reserve.suits(key) && backends.claim_tenant(&key.tenant, &reserve.tenant));
        let pool = match claimed {
            Some(reserve) => reserve.pool,
            None => self.start_pool(&state, backends.tenant(&key.tenant), key, self.capacity.pool),
        };
        state.table.entries.insert(key.clone(), PoolEntry::new(pool.clone()));
        // Dropping a pool can be slow, so the lock is released first.
        drop(state);
        drop(evicted);
        Ok(pool)
    }

    /// Starts a pool for `tenant`, of the tier and image in `key`.
    fn start_pool(
        &self,
        state: &PoolsState,
        tenant: Arc<Tenant>,
        key: &BackendKey,
        size: usize,
    ) -> SharedTask<Arc<Pool>> {
        let tiers = self.tiers.clone();
        let BackendKey { tier, source, .. } = key.clone();
        let is_proven = state.proven_tiers.contains(&tier);
        SharedTask::start(async move {
            if !is_proven {
                tiers.backends.check_recent_failure(tier)?;
            }
            Pool::start(tiers.open(tenant, tier, source).await?, size).await.map(Arc::new)
        })
    }

    /// Keeps a pool of `tier` in reserve from now on, whenever `is_wanted` says that a key may come for it.
    pub fn keep_reserve(self: &Arc<Self>, tier: Tier, is_wanted: impl Fn() -> bool + Send + 'static) {
        if self.capacity.pool == 0 {
            return;
        }
        let pools = Arc::downgrade(self);
        tokio::spawn(async move {
            loop {
                let Some(pools) = pools.upgrade() else { return };
                if is_wanted() && !memory::is_short() {
                    pools.renew_reserve(tier);
                }
                drop(pools);
                sleep(SWEEP_INTERVAL).await;
            }
        });
    }

    /// Starts a reserve pool if the last has been claimed, has broken or is of an image that has been replaced.
    fn renew_reserve(&self, tier: Tier) {
        let Ok(key) = self.key_if_built(TenantId::Operator, tier, BASE) else { return };
        let mut state = lock(&self.state);
        if state.reserve.as_ref().is_some_and(|reserve| reserve.suits(&key) || reserve.has_just_failed()) {
            return;
        }
        let tenant = self.tiers.backends.unclaimed_tenant();
        let pool = self.start_pool(&state, Arc::clone(&tenant), &key, 1);
        let replaced = state.reserve.replace(ReservePool { tier, source: key.source, pool, tenant });
        drop(state);
        drop(replaced);
    }

    /// Returns each tier that has a pool, and how many sandboxes its pools have ready, the reserve among them.
    pub fn ready_counts(&self) -> Vec<(Tier, usize)> {
        let state = lock(&self.state);
        let pools = state.table.entries.iter().map(|(key, entry)| (key.tier, &entry.pool));
        let mut counts = BTreeMap::new();
        for (tier, pool) in pools.chain(state.reserve.iter().map(|reserve| (reserve.tier, &reserve.pool))) {
            if let Some(Ok(pool)) = pool.peek() {
                *counts.entry(tier).or_default() += pool.ready_count();
            }
        }
        counts.into_iter().collect()
    }

    async fn sweep_periodically(pools: Weak<Pools>) {
        loop {
            sleep(SWEEP_INTERVAL).await;
            let Some(pools) = pools.upgrade() else { return };
            if let Ok(Err(error)) = tokio::task::spawn_blocking(move || pools.sweep()).await {
                tracing::warn!("clearing the cache of an old image: {error:#}");
            }
        }
    }

    /// Drops the pools that are idle or whose image has been replaced, and clears such images from the cache. A sandbox
    /// in use is no part of its pool, and keeps what it needs of its image.
    fn sweep(&self) -> anyhow::Result<()> {
        let images = &self.tiers.images;
        let is_replaced = |source: &ResolvedImage| match images.look_up(&source.name) {
            Ok(Some(ImageLookup::Built(current))) => current != *source,
            Ok(_) => true,
            // A store that cannot be read just now proves nothing.
            Err(_) => false,
        };
        let is_outdated = |key: &BackendKey, _: &mut PoolEntry| key.source.as_ref().is_some_and(is_replaced);
        // They are collected so that they are dropped after the lock has been released.
        let outdated: Vec<_> = lock(&self.state).table.entries.extract_if(is_outdated).collect();
        let idle = lock(&self.state).table.remove_idle();
        drop((outdated, idle));
        let started: Vec<_> =
            lock(&self.state).table.entries.values().filter_map(PoolEntry::started).collect();
        for pool in started {
            pool.drop_idle_specs();
        }
        stale::sweep(&images.cache)
    }
}

#[cfg(test)]
mod tests {
    use flashpan_backend::BackendFactory;
    use flashpan_backend::fake::{Behavior, FakeBackend, Operation};

    use super::*;

    const MOMENT: Duration = Duration::from_millis(1);

    async fn pools_with_reserve(backend: &FakeBackend) -> Arc<Pools> {
        let tiers = Tiers::on(BackendFactory::fake(backend.clone()).unwrap());
        let pools = Pools::new(tiers, Capacity { pool: 3, ..Capacity::ONE });
        pools.keep_reserve(Tier::Container, || true);
        sleep(MOMENT).await;
        pools
    }

    async fn pool_of(pools: &Pools, key: usize) -> Result<Arc<Pool>, RuntimeError> {
        pools.get(&pools.key(TenantId::Key(key.to_string().as_str().into()), Tier::Container, BASE)?).await
    }

    #[tokio::test(start_paused = true)]
    async fn the_reserve_serves_the_first_key_at_once_and_never_a_second() {
        let backend = FakeBackend::default();
        let pools = pools_with_reserve(&backend).await;
        backend.script(Operation::Create, Behavior::Hang);
        assert_eq!(pool_of(&pools, 1).await.unwrap().ready_count(), 1);
        assert!(pool_of(&pools, 2).await.unwrap_err().is_transient());
    }

    #[tokio::test(start_paused = true)]
    async fn a_claimed_pool_fills_up_and_another_reserve_is_prepared() {
        let backend = FakeBackend::default();
        let pools = pools_with_reserve(&backend).await;
        let first = pool_of(&pools, 1).await.unwrap();
        sleep(SWEEP_INTERVAL + MOMENT).await;
        assert_eq!((first.ready_count(), pools.ready_counts()), (3, vec![(Tier::Container, 4)]));
        backend.script(Operation::Create, Behavior::Hang);
        assert!(!Arc::ptr_eq(&pool_of(&pools, 2).await.unwrap(), &first));
    }

    #[tokio::test(start_paused = true)]
    async fn hundreds_of_keys_are_served_by_a_bounded_number_of_sandboxes() {
        let backend = FakeBackend::default();
        let pools = pools_with_reserve(&backend).await;
        for key in 0..300 {
            pool_of(&pools, key).await.unwrap();
        }
        sleep(MOMENT).await;
        assert_eq!(backend.guests().len(), 32 * 3);
    }
}
