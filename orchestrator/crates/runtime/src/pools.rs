//! A pool for each tier and image in use. Each starts at its first request, and retires by itself.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use flashpan_host::{scaled_timeout, with_cure};
use flashpan_image::shipped::Recipe;
use flashpan_image::{BASE, Found, Source, stale};
use flashpan_types::policy::Tier;

use super::pending::Pending;
use super::pool::Pool;
use super::tiers::Proven;
use super::{Error, Tiers};

const MAX_POOLS: usize = 16;
const IDLE: Duration = Duration::from_secs(600);
const ROUNDS: Duration = Duration::from_secs(2);
/// How long a failed build is reported before it is tried again.
const RESPITE: Duration = Duration::from_secs(60);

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

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Key {
    pub tier: Tier,
    /// Absent on the tiers that use the host's own files.
    pub source: Option<Source>,
}

#[derive(Debug)]
pub struct Pools {
    pub tiers: Tiers,
    capacity: Capacity,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    /// Each with the time of its last use.
    pools: HashMap<Key, (Pending<Arc<Pool>>, Instant)>,
    builds: HashMap<&'static str, Pending<()>>,
    /// The tiers that are known to work, so that a failure there is the image's.
    proven: Vec<Tier>,
}

impl Key {
    fn is_kept(&self) -> bool {
        self.source.as_ref().is_none_or(|source| source.name == BASE)
    }
}

impl Pools {
    pub fn new(tiers: Tiers, capacity: Capacity) -> Arc<Pools> {
        let pools = Arc::new(Pools { tiers, capacity, state: Mutex::default() });
        tokio::spawn(Pools::make_rounds(Arc::downgrade(&pools)));
        pools
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub async fn add(&self, proven: Proven) -> anyhow::Result<()> {
        let key = proven.key.clone();
        let pool = Pending::done(Arc::new(Pool::start(proven, self.capacity.pool).await?));
        let mut state = self.state();
        state.proven.push(key.tier);
        state.pools.insert(key, (pool, Instant::now()));
        Ok(())
    }

    /// What `image` stands for now. It never waits for a build, and starts one only if it `may_build`.
    pub fn key(&self, tier: Tier, image: &str, may_build: bool) -> Result<Key, Error> {
        if !tier.has_image() {
            return Ok(Key { tier, source: None });
        }
        let unavailable = |error: anyhow::Error| Error::ImageUnavailable(with_cure(&error));
        match self
            .tiers
            .images
            .find(image)
            .map_err(|error| error.downcast().map_or_else(unavailable, Error::Invalid))?
        {
            Found::Built(source) => Ok(Key { tier, source: Some(source) }),
            Found::Unbuilt(recipe) => Err(self.unbuilt(recipe, may_build && self.capacity.builds_missing)),
        }
    }

    fn unbuilt(&self, recipe: &'static Recipe, may_build: bool) -> Error {
        let (name, builds) = (recipe.name, &mut self.state().builds);
        let cure = format!("run `flashpan image build {name}` on the server");
        match builds.get(name).map(Pending::peek) {
            Some(None) => {}
            Some(Some(Err((cause, at)))) if at.elapsed() < RESPITE => {
                return Error::ImageUnavailable(format!(
                    "the image {name} is missing, and {cause}\nSee to that, and {cure}"
                ));
            }
            _ if !may_build => {
                return Error::ImageUnavailable(format!("the image {name} is not built; {cure}"));
            }
            _ => {
                let cache = self.tiers.images.cache.clone();
                let build = async move {
                    let built = recipe.build_if_missing(&cache).await;
                    built.map(drop).inspect_err(|error| tracing::error!("{error:#}"))
                };
                builds.insert(name, Pending::start(build));
            }
        }
        Error::ImagePreparing { name: name.into(), work: format!("built, which takes {}", recipe.takes) }
    }

    /// Starting one may mean building a kernel or unpacking an image, which goes on after the caller has gone.
    pub async fn get(&self, key: &Key) -> Result<Arc<Pool>, Error> {
        let finished = self.find_or_start(key).wait(scaled_timeout(10)).await;
        let mut state = self.state();
        let image = key
            .source
            .as_ref()
            .map(|source| source.name.clone())
            .filter(|_| state.proven.contains(&key.tier));
        match (finished, image) {
            (Some(Ok(pool)), _) => {
                if !state.proven.contains(&key.tier) {
                    state.proven.push(key.tier);
                }
                Ok(pool)
            }
            (Some(Err((cause, _))), image) => {
                state.pools.remove(key);
                Err(match image {
                    Some(name) => Error::ImageUnavailable(format!(
                        "no sandbox of the image {name} would start: {}\nIf it is damaged, the operator can `flashpan image remove` it and add it again",
                        with_cure(&anyhow::anyhow!(cause))
                    )),
                    None => Error::TierUnavailable(key.tier, cause),
                })
            }
            (None, Some(name)) => {
                Err(Error::ImagePreparing { name, work: "readied for its first run".into() })
            }
            (None, None) => Err(Error::TierPreparing(key.tier)),
        }
    }

    fn find_or_start(&self, key: &Key) -> Pending<Arc<Pool>> {
        let mut state = self.state();
        let is_damaged =
            |pool: &Pending<Arc<Pool>>| matches!(pool.peek(), Some(Ok(pool)) if !pool.backend().is_whole());
        if let Some((pool, used)) = state.pools.get_mut(key).filter(|(pool, _)| !is_damaged(pool)) {
            *used = Instant::now();
            return pool.clone();
        }
        let oldest = state.pools.iter().filter(|(key, _)| !key.is_kept()).min_by_key(|(_, (_, used))| *used);
        let evicted = oldest.filter(|_| state.pools.len() >= MAX_POOLS).map(|(key, _)| key.clone());
        let evicted = evicted.map(|key| state.pools.remove(&key));

        let (tiers, size, owned) = (self.tiers.clone(), self.capacity.pool, key.clone());
        let is_proven = state.proven.contains(&key.tier);
        let pool = Pending::start(async move {
            if !is_proven {
                tiers.recall_failure(owned.tier)?;
            }
            Pool::start(tiers.open(owned).await?, size).await.map(Arc::new)
        });
        let damaged = state.pools.insert(key.clone(), (pool.clone(), Instant::now()));
        drop((state, evicted, damaged));
        pool
    }

    pub fn stock(&self) -> Vec<(Tier, usize)> {
        let state = self.state();
        state
            .pools
            .iter()
            .filter_map(|(key, (pool, _))| Some((key.tier, pool.peek()?.ok()?.stock())))
            .collect()
    }

    async fn make_rounds(pools: Weak<Pools>) {
        loop {
            tokio::time::sleep(ROUNDS).await;
            let Some(pools) = pools.upgrade() else { return };
            if let Ok(Err(error)) = tokio::task::spawn_blocking(move || pools.retire()).await {
                tracing::warn!("clearing the cache of an old image: {error:#}");
            }
        }
    }

    /// A sandbox in use is no part of its pool, and keeps what it needs of its image.
    fn retire(&self) -> anyhow::Result<()> {
        let images = &self.tiers.images;
        // A store that cannot be read just now proves nothing.
        let is_stale = |source: &Source| match images.look_up(&source.name) {
            Ok(Some(Found::Built(current))) => current != *source,
            found => found.is_ok(),
        };
        let is_over = |key: &Key, (pool, used): &mut (Pending<_>, Instant)| {
            key.source.as_ref().is_some_and(is_stale)
                || (!key.is_kept() && used.elapsed() > IDLE && pool.peek().is_some())
        };
        let retired: Vec<_> = self.state().pools.extract_if(is_over).collect();
        drop(retired);
        let started =
            self.state().pools.values().filter_map(|(pool, _)| pool.peek()?.ok()).collect::<Vec<_>>();
        started.into_iter().for_each(|pool| pool.retire_idle_shapes());
        stale::sweep(&images.cache)
    }
}
