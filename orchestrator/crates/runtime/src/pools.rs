//! A pool for each tier and image in use. Each starts at its first request, and is dropped once it is idle.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use flashpan_backend::TenantId;
use flashpan_host::{lock, scaled_timeout, with_cure};
use flashpan_image::shipped::Recipe;
use flashpan_image::{BASE, ImageLookup, ResolvedImage, stale};
use flashpan_types::policy::Tier;
use tokio::time::Instant;

use crate::error::RuntimeError;
use crate::pool::Pool;
use crate::shared_task::{SharedTask, TaskFailure};
use crate::tiers::{BackendKey, ProvenBackend, Tiers};

const MAX_POOLS: usize = 16;

/// A pool that has not been used for this long is dropped.
const IDLE_TIME: Duration = Duration::from_secs(600);
const SWEEP_INTERVAL: Duration = Duration::from_secs(2);

/// How long a failed build is reported before it is tried again.
const BUILD_RETRY: Duration = Duration::from_secs(60);

/// `Capacity` sizes the pools and the admission queue.
#[derive(Debug, Clone, Copy)]
pub struct Capacity {
    /// This many clean sandboxes are kept ready for each tier and image in use.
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

/// `Pools` holds a pool for each tier and image in use.
#[derive(Debug)]
pub struct Pools {
    pub tiers: Tiers,
    capacity: Capacity,
    table: Mutex<PoolTable>,
}

#[derive(Debug, Default)]
struct PoolTable {
    pools: HashMap<BackendKey, PoolEntry>,
    /// The builds of shipped images that requests have started, by the image's name.
    builds: HashMap<&'static str, SharedTask<()>>,
    /// The tiers that are known to work, so that a failure on one of them is the image's.
    proven_tiers: HashSet<Tier>,
}

#[derive(Debug)]
struct PoolEntry {
    pool: SharedTask<Arc<Pool>>,
    last_used: Instant,
}

/// `IfUnbuilt` says what to do about a shipped image that has not been built.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum IfUnbuilt {
    StartBuild,
    Refuse,
}

/// Returns whether the pool of `key` is kept even while it is idle, which those of the default image are.
fn is_permanent(key: &BackendKey) -> bool {
    key.source.as_ref().is_none_or(|source| source.name == BASE)
}

impl PoolEntry {
    fn new(pool: SharedTask<Arc<Pool>>) -> PoolEntry {
        PoolEntry { pool, last_used: Instant::now() }
    }

    /// Returns the pool, if it has started.
    fn started(&self) -> Option<Arc<Pool>> {
        self.pool.peek()?.ok()
    }
}

impl Pools {
    /// Returns an empty set of pools, and starts the task that drops the idle ones.
    pub fn new(tiers: Tiers, capacity: Capacity) -> Arc<Pools> {
        let pools = Arc::new(Pools { tiers, capacity, table: Mutex::default() });
        tokio::spawn(Pools::sweep_periodically(Arc::downgrade(&pools)));
        pools
    }

    /// Starts the pool of a backend that has been opened already.
    pub async fn add(&self, proven: ProvenBackend) -> anyhow::Result<()> {
        let key = proven.key.clone();
        let pool = Arc::new(Pool::start(proven, self.capacity.pool).await?);
        let mut table = lock(&self.table);
        table.proven_tiers.insert(key.tier);
        table.pools.insert(key, PoolEntry::new(SharedTask::done(pool)));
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
        let mut table = lock(&self.table);
        match table.builds.get(name).map(SharedTask::peek) {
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
                table.builds.insert(name, SharedTask::start(build));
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
        let result = self.find_or_start(key).wait(scaled_timeout(10)).await;
        let mut table = lock(&self.table);
        // On a tier that is known to work, the image is what is slow or at fault.
        let image = key.source.as_ref().filter(|_| table.proven_tiers.contains(&key.tier));
        match (result, image) {
            (Some(Ok(pool)), _) => {
                table.proven_tiers.insert(key.tier);
                Ok(pool)
            }
            (Some(Err(TaskFailure { cause, .. })), image) => {
                table.pools.remove(key);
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

    fn find_or_start(&self, key: &BackendKey) -> SharedTask<Arc<Pool>> {
        let mut table = lock(&self.table);
        if let Some(entry) = table.pools.get_mut(key)
            && entry.started().is_none_or(|pool| pool.backend().is_intact())
        {
            entry.last_used = Instant::now();
            return entry.pool.clone();
        }
        let evicted = table.evict_if_full();

        let tiers = self.tiers.clone();
        let size = self.capacity.pool;
        let is_proven = table.proven_tiers.contains(&key.tier);
        let new_key = key.clone();
        let pool = SharedTask::start(async move {
            if !is_proven {
                tiers.backends.check_recent_failure(new_key.tier)?;
            }
            Pool::start(tiers.open(new_key).await?, size).await.map(Arc::new)
        });
        let damaged = table.pools.insert(key.clone(), PoolEntry::new(pool.clone()));
        // Dropping a pool can be slow, so the lock is released first.
        drop(table);
        drop(evicted);
        drop(damaged);
        pool
    }

    /// Returns each started pool's tier, and how many sandboxes it has ready.
    pub fn ready_counts(&self) -> Vec<(Tier, usize)> {
        let table = lock(&self.table);
        table
            .pools
            .iter()
            .filter_map(|(key, entry)| Some((key.tier, entry.started()?.ready_count())))
            .collect()
    }

    async fn sweep_periodically(pools: Weak<Pools>) {
        loop {
            tokio::time::sleep(SWEEP_INTERVAL).await;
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
        let is_unwanted = |key: &BackendKey, entry: &mut PoolEntry| {
            key.source.as_ref().is_some_and(is_replaced)
                || (!is_permanent(key)
                    && entry.last_used.elapsed() > IDLE_TIME
                    && entry.pool.peek().is_some())
        };
        // They are collected so that they are dropped after the lock has been released.
        let unwanted: Vec<_> = lock(&self.table).pools.extract_if(is_unwanted).collect();
        drop(unwanted);
        let started: Vec<_> = lock(&self.table).pools.values().filter_map(PoolEntry::started).collect();
        for pool in started {
            pool.drop_idle_specs();
        }
        stale::sweep(&images.cache)
    }
}

impl PoolTable {
    /// If there is no room for another pool, removes the least recently used one that is not permanent.
    fn evict_if_full(&mut self) -> Option<PoolEntry> {
        if self.pools.len() < MAX_POOLS {
            return None;
        }
        let candidates = self.pools.iter().filter(|(key, _)| !is_permanent(key));
        let (oldest, _) = candidates.min_by_key(|(_, entry)| entry.last_used)?;
        self.pools.remove(&oldest.clone())
    }
}
