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

mod admission;
mod build;
mod cells;
mod error;
mod lease;
mod outcome;
mod pending;
mod pool;
mod pools;
mod receipt;
pub mod resident;
mod run;
mod scrub;
mod shares;
mod step;
mod tiers;
mod trace;
mod versions;

use std::sync::Arc;
use std::time::Instant;

use self::admission::{Admission, Place};
pub use self::build::BuildStep;
pub use self::cells::{Cells, Ran, Role};
pub use self::error::Error;
pub use self::lease::Lease;
pub use self::outcome::{Compilation, Outcome, Status};
use self::pool::Pool;
use self::pools::Pools;
pub use self::receipt::Receipt;
pub use self::scrub::Scrubber;
use self::shares::Shares;
pub use self::step::{Input, Output};
pub use self::tiers::{Choice, Tiers};
pub use self::trace::Trace;
pub use self::versions::Readiness;
use self::versions::Versions;
use crate::audit::Log;
use crate::egress::Tls;
use crate::image::oci::OWNER_LABEL;
use crate::image::{BASE, Image, Images};
use crate::language::Languages;
use crate::policy::{Invalid, Job, Terms, Tier};

/// What every run draws on.
#[derive(Debug, Default)]
pub struct Services {
    pub terms: Terms,
    pub languages: Languages,
    pub log: Log,
    pub tls: Arc<Tls>,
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
    pub services: Services,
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
        let admission = Admission::new(capacity.running, capacity.queued, capacity.workers);
        Ok(Arc::new(Engine {
            tier,
            allowed: allowed.to_vec(),
            admission,
            capacity,
            pools,
            versions: Versions::default(),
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
    async fn pool_for(&self, tier: Tier, job: &mut Job, key: &str) -> Result<Arc<Pool>, Error> {
        let pool = self.pools.get(&self.pools.key(tier, job.image_name(), true)?).await?;
        let owner = pool.backend().image().and_then(|image| image.labels.get(OWNER_LABEL));
        match (owner.filter(|owner| *owner != key), pool.backend().image()) {
            (Some(_), _) if key.starts_with("sha256:") => {
                return Err(Images::unknown(job.image_name()).into());
            }
            (Some(_), Some(Image { name, digest, .. })) if !digest.goes_by(job.image_name()) => {
                let message = format!(
                    "{name} was made with an API key; to run it, write its digest, {}",
                    digest.short()
                );
                return Err(Invalid::new("unknown_image", message).into());
            }
            _ => {}
        }
        job.fit(pool.backend().default_memory_mib());
        Ok(pool)
    }

    /// Refuses a job that no waiting would get a sandbox.
    pub async fn check(&self, tier: Option<Tier>, mut job: Job) -> Result<(), Error> {
        match self.pool_for(self.admit_tier(tier)?, &mut job, "").await {
            Ok(pool) => pool.backend().check(&job).map_err(Error::Unenforceable),
            Err(error) if error.is_passing() => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Whether any caller is waiting for its turn.
    pub fn is_wanted(&self) -> bool {
        self.admission.is_wanted()
    }

    /// `key` names the caller in the receipt.
    pub async fn lease(self: &Arc<Self>, tier: Option<Tier>, job: Job, key: &str) -> Result<Lease, Error> {
        self.lease_from(tier, job, key, true).await
    }

    /// Waits however long the queue is. The caller bounds the wait, and the number of those waiting.
    pub async fn lease_patiently(self: &Arc<Self>, job: Job, key: &str) -> Result<Lease, Error> {
        self.lease_from(None, job, key, false).await
    }

    async fn lease_from(
        self: &Arc<Self>,
        tier: Option<Tier>,
        mut job: Job,
        key: &str,
        is_bounded: bool,
    ) -> Result<Lease, Error> {
        let tier = self.admit_tier(tier)?;
        let pool = self.pool_for(tier, &mut job, key).await?;
        // First, so that no other refusal tells of a path outside the operator's roots.
        let shares = Shares::open(&mut job, tier, &self.services.terms.guarded)?;
        pool.backend().check(&job).map_err(Error::Unenforceable)?;
        self.services.log.check().map_err(Error::Unrecorded)?;
        let (place, queued) = (is_bounded.then(|| self.admission.enqueue()).transpose()?, Instant::now());
        let slot = match &place {
            Some(place) => self.admission.admit(place).await?,
            None => self.admission.slot().await,
        };
        let admitted = Instant::now();
        let sandbox =
            pool.take((&job).into(), slot).await.map_err(|error| Error::sort(error, &job, |error| error))?;
        let receipt =
            Receipt::new(&self.services.log, key, &sandbox, Arc::clone(&pool.platform), Arc::new(job));
        let (engine, queue_time) = (Arc::clone(self), admitted - queued);
        Ok(Lease { receipt, sandbox, shares, engine, queue_time, admitted, place, has_run: false })
    }
}
