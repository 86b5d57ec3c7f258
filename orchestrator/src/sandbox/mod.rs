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
mod outcome;
mod pool;
mod run;
mod tiers;

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::OnceCell;

use self::admission::{Admission, Place};
pub use self::outcome::{Outcome, Status};
use self::pool::Pool;
pub use self::run::{Input, Lease, Output};
pub use self::tiers::{Choice, Tiers};
use crate::host::{Obstacle, patience};
use crate::policy::{Limits, Tier};

/// Why a run has no outcome. Nothing that a program does leads here.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the server is at capacity and its queue is full; retry shortly")]
    QueueFull,
    #[error("the server is at capacity, and this request waited {} s; retry shortly", .0.as_secs())]
    QueueTimeout(Duration),
    #[error(
        "this server runs tier {own} and refuses the weaker {asked}; start it with `--allow-tier {asked}`"
    )]
    TierForbidden { own: Tier, asked: Tier },
    #[error("tier {0} is being set up on this server; retry shortly")]
    TierPreparing(Tier),
    #[error("tier {0} does not work on this server: {1}")]
    TierUnavailable(Tier, String),
    #[error(transparent)]
    Unenforceable(Obstacle),
    #[error("the code and files do not fit the disk; raise `limits.disk_mib`")]
    DiskTooSmall,
    #[error("the sandbox failed, through no fault of the program: {0:#}")]
    Broken(anyhow::Error),
}

#[derive(Debug, Clone, Copy)]
pub struct Capacity {
    /// Clean sandboxes kept ready, for each tier.
    pub pool: usize,
    pub running: usize,
    pub queued: usize,
}

#[derive(Debug)]
pub struct Engine {
    tier: Tier,
    allowed: Vec<Tier>,
    pool_size: usize,
    admission: Admission,
    containers: OnceCell<Pool>,
    vms: OnceCell<Pool>,
    tiers: Tiers,
}

impl Engine {
    /// Serves the chosen tier, any stronger one that works, and those `allowed`, which must work.
    pub async fn start(
        tiers: Tiers,
        choice: Choice,
        allowed: &[Tier],
        capacity: Capacity,
    ) -> anyhow::Result<Arc<Engine>> {
        let engine = Engine {
            tier: choice.tier,
            allowed: allowed.to_vec(),
            pool_size: capacity.pool,
            admission: Admission::new(capacity.running, capacity.queued),
            containers: OnceCell::new(),
            vms: OnceCell::new(),
            tiers,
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

    pub async fn lease(self: &Arc<Self>, tier: Option<Tier>, limits: &Limits) -> Result<Lease, Error> {
        let tier = tier.unwrap_or(self.tier);
        let pool = self.pool(tier).await?;
        pool.backend().check(limits).map_err(Error::Unenforceable)?;
        let (place, queued) = (self.admission.enqueue()?, Instant::now());
        let slot = self.admission.admit(&place).await?;
        let admitted = Instant::now();
        let sandbox = pool.take(limits, slot).await.map_err(Error::Broken)?;
        Ok(Lease { sandbox, queue_time: admitted - queued, admitted, place: Some(place) })
    }

    fn cell(&self, tier: Tier) -> &OnceCell<Pool> {
        match tier {
            Tier::Container => &self.containers,
            Tier::Vm => &self.vms,
        }
    }

    async fn pool(self: &Arc<Self>, tier: Tier) -> Result<&Pool, Error> {
        if tier < self.tier && !self.allowed.contains(&tier) {
            return Err(Error::TierForbidden { own: self.tier, asked: tier });
        }
        if !self.cell(tier).initialized() {
            // It may have a kernel to build, which goes on after this caller has been answered.
            let engine = Arc::clone(self);
            let start = tokio::spawn(async move {
                let start = async || Pool::start(engine.tiers.try_vm().await?, engine.pool_size).await;
                engine.vms.get_or_try_init(start).await.map(drop)
            });
            if let Ok(Ok(Err(error))) = tokio::time::timeout(patience(10), start).await {
                return Err(Error::TierUnavailable(tier, format!("{error:#}")));
            }
        }
        self.cell(tier).get().ok_or(Error::TierPreparing(tier))
    }
}
