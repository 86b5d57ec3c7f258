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
mod error;
mod lease;
mod outcome;
mod pool;
mod receipt;
mod run;
mod scrub;
mod shares;
mod tiers;
mod trace;

use std::sync::Arc;
use std::time::Instant;

use tokio::sync::OnceCell;

use self::admission::{Admission, Place};
pub use self::error::Error;
pub use self::lease::Lease;
pub use self::outcome::{Outcome, Status};
use self::pool::Pool;
use self::receipt::Receipt;
pub use self::run::{Input, Output};
use self::shares::Shares;
pub use self::tiers::{Choice, Tiers};
pub use self::trace::Trace;
use crate::audit::Log;
use crate::egress::Tls;
use crate::host::patience;
use crate::policy::{Job, Terms, Tier};

/// What every run draws on.
#[derive(Debug, Default)]
pub struct Services {
    pub terms: Terms,
    pub log: Log,
    pub tls: Arc<Tls>,
}

#[derive(Debug, Clone, Copy)]
pub struct Capacity {
    /// Clean sandboxes kept ready, for each tier.
    pub pool: usize,
    pub running: usize,
    pub queued: usize,
}

impl Capacity {
    /// For a process that runs one program.
    pub const ONE: Capacity = Capacity { pool: 0, running: 1, queued: 0 };
}

#[derive(Debug)]
pub struct Engine {
    tier: Tier,
    allowed: Vec<Tier>,
    pool_size: usize,
    admission: Admission,
    /// One for each tier, weakest first.
    pools: [OnceCell<Pool>; 4],
    tiers: Tiers,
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
        let engine = Engine {
            tier: choice.tier,
            allowed: allowed.to_vec(),
            pool_size: capacity.pool,
            admission: Admission::new(capacity.running, capacity.queued),
            pools: Default::default(),
            tiers,
            services,
        };
        engine.cell(choice.tier).get_or_try_init(|| Pool::start(choice.proven, capacity.pool)).await?;
        for &tier in allowed {
            let start = async || Pool::start(engine.tiers.prove(tier).await?, capacity.pool).await;
            engine.cell(tier).get_or_try_init(start).await?;
        }
        Ok(Arc::new(engine))
    }

    pub fn tier(&self) -> Tier {
        self.tier
    }

    /// `key` names the caller in the receipt.
    pub async fn lease(
        self: &Arc<Self>,
        tier: Option<Tier>,
        mut job: Job,
        key: &str,
    ) -> Result<Lease, Error> {
        let tier = tier.unwrap_or(self.tier);
        let pool = self.pool(tier).await?;
        // First, so that no other refusal tells of a path outside the operator's roots.
        let shares = Shares::open(&mut job, tier, &self.services.terms.guarded)?;
        pool.backend().check(&job).map_err(Error::Unenforceable)?;
        self.services.log.check().map_err(Error::Unrecorded)?;
        let (place, queued) = (self.admission.enqueue()?, Instant::now());
        let slot = self.admission.admit(&place).await?;
        let admitted = Instant::now();
        let sandbox =
            pool.take((&job).into(), slot).await.map_err(|error| Error::sort(error, |error| error))?;
        let receipt =
            Receipt::new(&self.services.log, key, &sandbox, Arc::clone(&pool.platform), Arc::new(job));
        let (engine, queue_time) = (Arc::clone(self), admitted - queued);
        Ok(Lease { receipt, sandbox, shares, engine, queue_time, admitted, place: Some(place) })
    }

    fn cell(&self, tier: Tier) -> &OnceCell<Pool> {
        &self.pools[tier as usize]
    }

    async fn pool(self: &Arc<Self>, tier: Tier) -> Result<&Pool, Error> {
        if tier < self.tier && !self.allowed.contains(&tier) {
            return Err(Error::TierForbidden { own: self.tier, asked: tier });
        }
        if !self.cell(tier).initialized() {
            // It may have a kernel to build, which goes on after this caller has been answered.
            let engine = Arc::clone(self);
            let start = tokio::spawn(async move {
                let start = async || {
                    let proven = if tier == Tier::Vm {
                        engine.tiers.try_vm().await
                    } else {
                        engine.tiers.prove(tier).await
                    };
                    Pool::start(proven?, engine.pool_size).await
                };
                engine.cell(tier).get_or_try_init(start).await.map(drop)
            });
            if let Ok(Ok(Err(error))) = tokio::time::timeout(patience(10), start).await {
                return Err(Error::TierUnavailable(tier, format!("{error:#}")));
            }
        }
        self.cell(tier).get().ok_or(Error::TierPreparing(tier))
    }
}
