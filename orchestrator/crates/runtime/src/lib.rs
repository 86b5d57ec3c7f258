//! Sandboxes as callers get them: admitted, taken from a pool, used once and destroyed.
//!
//! ```text
//!   Place ──slot free──▶ Lease ──run──▶ Outcome ──lease dropped──▶ destroyed, slot free
//!     │                    │
//!     └─ queue full or     └─ dropped at any point, as when the caller hangs up: the same teardown
//!        waited too long
//! ```
//!
//! The task that holds a [`Lease`] is the only one that touches its sandbox.

#![forbid(unsafe_code)]

mod admission;
mod build;
mod cells;
mod error;
#[cfg(test)]
mod hostile;
mod lease;
pub mod long_lived;
mod memory_monitor;
mod outcome;
mod pending;
mod pool;
mod pools;
mod quota;
mod receipt;
mod run;
mod scrub;
mod shares;
mod step;
mod tenants;
mod tiers;
mod trace;
mod versions;

use std::sync::Arc;
use std::time::Instant;

use flashpan_audit::Log;
use flashpan_backend::{Backend, Sandbox, SandboxSpec, TeardownGuard};
use flashpan_egress::Tls;
use flashpan_host::store::keys::KeyFile;
use flashpan_host::store::room::Room;
use flashpan_image::{BASE, Images};
use flashpan_types::language::Languages;
use flashpan_types::policy::{Constraints, InvalidRequest, RunSpec, Tier};

pub use self::admission::Load;
use self::admission::{Admission, Bounds, Place, Slot, Wait};
pub use self::build::BuildStep;
pub use self::cells::{Cells, Ran, Role};
pub use self::error::Error;
pub use self::lease::Lease;
pub use self::memory_monitor::MemoryMonitor;
pub use self::outcome::{Compilation, Outcome, Status};
use self::pool::Pool;
use self::pools::Pools;
pub use self::quota::{Permit, Quota};
pub use self::receipt::Receipt;
pub use self::scrub::Scrubber;
use self::shares::Shares;
pub use self::step::{Input, Output};
pub use self::tenants::{Tenant, Tenants};
pub use self::tiers::{Choice, Tiers};
pub use self::trace::Trace;
pub use self::versions::Readiness;
use self::versions::Versions;

/// What every run draws on.
#[derive(Debug, Default)]
pub struct Services {
    pub terms: Constraints,
    pub languages: Languages,
    pub log: Log,
    pub tls: Arc<Tls>,
    /// These three are a server's alone.
    pub keys: Option<KeyFile>,
    pub room: Room,
    pub memory_monitor: Arc<MemoryMonitor>,
}

impl Services {
    fn under(&self, terms: Constraints) -> Services {
        let (languages, log, room) = (self.languages.clone(), self.log.clone(), self.room.clone());
        Services {
            terms,
            languages,
            log,
            tls: Arc::clone(&self.tls),
            keys: None,
            room,
            memory_monitor: Arc::clone(&self.memory_monitor),
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Capacity {
    /// Clean sandboxes kept ready, for each tier and image in use.
    pub pool: usize,
    pub running: usize,
    pub queued: usize,
    /// How many of those running may be batch jobs' samples.
    pub workers: usize,
    /// A request for a shipped image that is missing starts its build.
    pub builds_missing: bool,
}

impl Capacity {
    /// For a process that runs one program.
    pub const ONE: Capacity = Capacity { pool: 0, running: 1, queued: 0, workers: 1, builds_missing: false };
}

#[derive(Debug)]
pub struct Engine {
    tier: Tier,
    allowed: Vec<Tier>,
    admission: Admission,
    pub capacity: Capacity,
    pools: Arc<Pools>,
    versions: Versions,
    /// With the operator's terms. A key's own are its [`Tenant`]'s.
    pub services: Arc<Services>,
    pub tenants: Tenants,
}

impl Engine {
    /// Serves the chosen tier, any stronger one that works, and those `allowed`, which must work.
    pub async fn start(
        tiers: Tiers,
        choice: Choice,
        allowed: &[Tier],
        capacity: Capacity,
        services: Services,
    ) -> anyhow::Result<Arc<Engine>> {
        let (tier, pools) = (choice.tier, Pools::new(tiers.clone(), capacity));
        pools.add(choice.proven).await?;
        for &other in allowed.iter().filter(|other| **other != tier) {
            pools.add(tiers.prove(other, BASE).await?).await?;
        }
        let (Capacity { running, queued, workers, .. }, services) = (capacity, Arc::new(services));
        let admission = Admission::new(Bounds { running, queued, workers });
        services.memory_monitor.start(admission.clone());
        Ok(Arc::new(Engine {
            tier,
            allowed: allowed.to_vec(),
            admission,
            capacity,
            pools,
            versions: Versions::default(),
            tenants: Tenants::open(Arc::clone(&services))?,
            services,
        }))
    }

    pub fn tier(&self) -> Tier {
        self.tier
    }

    /// The tier that a request for `asked` gets.
    pub fn admit_tier(&self, asked: Option<Tier>) -> Result<Tier, Error> {
        match asked.unwrap_or(self.tier) {
            asked if asked < self.tier && !self.allowed.contains(&asked) => {
                Err(Error::TierForbidden { own: self.tier, asked })
            }
            tier => Ok(tier),
        }
    }

    /// An image that has an owner serves no other API key. The operator's runs, which have none, must name it by its
    /// digest, or a key could choose their image by taking a well-known name first.
    fn find_image(&self, tier: Tier, name: &str, key: &str) -> Result<pools::Key, Error> {
        let found = self.pools.key(tier, name, true)?;
        let Some(source) = &found.source else { return Ok(found) };
        let owner = self
            .pools
            .tiers
            .images
            .owner(source)
            .map_err(|error| Error::ImageUnavailable(format!("{error:#}")))?;
        match owner.filter(|owner| owner != key) {
            Some(_) if key.starts_with("sha256:") => Err(Images::unknown(name).into()),
            Some(_) if !source.digest.goes_by(name) => {
                let (name, digest) = (&source.name, source.digest.short());
                let message =
                    format!("{name} was made with an API key; to run it, write its digest, {digest}");
                Err(InvalidRequest::new("unknown_image", message).into())
            }
            _ => Ok(found),
        }
    }

    async fn pool_for(&self, tier: Tier, job: &mut RunSpec, key: &str) -> Result<Arc<Pool>, Error> {
        let pool = self.pools.get(&self.find_image(tier, job.image_name(), key)?).await?;
        job.fit(pool.backend().default_memory_mib());
        Ok(pool)
    }

    /// Refuses a job that no waiting would get a sandbox.
    pub async fn check(&self, tier: Option<Tier>, mut job: RunSpec, key: &str) -> Result<(), Error> {
        match self.pool_for(self.admit_tier(tier)?, &mut job, key).await {
            Ok(pool) => pool.backend().check(&job).map_err(Error::Unenforceable),
            Err(error) if error.is_transient() => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Whether it has the tier and the image, which it readies if it can.
    pub async fn ready(&self, tier: Tier, image: &str, key: &str) -> Result<(), Error> {
        self.pools.get(&self.find_image(self.admit_tier(Some(tier))?, image, key)?).await.map(drop)
    }

    pub fn load(&self) -> Load {
        self.admission.load()
    }

    /// So that a request can be refused before it is read.
    pub fn has_place_for(&self, key: &str) -> bool {
        self.admission.has_place_for(key)
    }

    /// How many clean sandboxes each tier has ready.
    pub fn stock(&self) -> Vec<(Tier, usize)> {
        self.pools.stock()
    }

    /// `slot` is released when it has been destroyed.
    async fn take(
        &self,
        pool: &Pool,
        order: SandboxSpec,
        job: &RunSpec,
        slot: TeardownGuard,
        key: &str,
    ) -> Result<Sandbox, Error> {
        if matches!(**pool.backend(), Backend::Vm(_)) {
            self.services.room.in_cache(0)?;
        }
        let mut sandbox =
            pool.take(order, slot).await.map_err(|error| Error::sort(error, job, |error| error))?;
        self.services.memory_monitor.watch(&mut sandbox, key);
        Ok(sandbox)
    }

    fn weigh(&self, pool: &Pool, job: &RunSpec) -> u64 {
        self.services.memory_monitor.weigh(pool.backend().memory_mib(&job.into()))
    }

    /// `key` names the caller in the receipt.
    pub async fn lease(
        self: &Arc<Self>,
        tier: Option<Tier>,
        job: RunSpec,
        key: &str,
    ) -> Result<Lease, Error> {
        self.lease_from(tier, job, key, true).await
    }

    /// Waits however long the queue is. The caller bounds the wait, and the number of those waiting.
    pub async fn lease_patiently(self: &Arc<Self>, job: RunSpec, key: &str) -> Result<Lease, Error> {
        self.lease_from(None, job, key, false).await
    }

    async fn lease_from(
        self: &Arc<Self>,
        tier: Option<Tier>,
        mut job: RunSpec,
        key: &str,
        is_bounded: bool,
    ) -> Result<Lease, Error> {
        let tier = self.admit_tier(tier)?;
        let pool = self.pool_for(tier, &mut job, key).await?;
        // First, so that no other refusal tells of a path outside the operator's roots.
        let shares = Shares::open(&mut job, tier, &self.services.terms.guarded)?;
        pool.backend().check(&job).map_err(Error::Unenforceable)?;
        self.services.log.check().map_err(Error::Unrecorded)?;
        let (place, queued) = (is_bounded.then(|| self.admission.enqueue(key)).transpose()?, Instant::now());
        let (tenant, wait) =
            (self.tenants.get(key), if is_bounded { Wait::InPlace } else { Wait::Patiently });
        let slot = self.admission.admit(&tenant, self.weigh(&pool, &job), wait).await?;
        let admitted = Instant::now();
        let sandbox = self.take(&pool, (&job).into(), &job, Arc::new(slot), key).await?;
        let receipt =
            Receipt::new(&self.services.log, key, &sandbox, Arc::clone(&pool.platform), Arc::new(job));
        let (engine, queue_time) = (Arc::clone(self), admitted - queued);
        Ok(Lease { receipt, sandbox, shares, engine, queue_time, admitted, place, has_run: false })
    }
}
