//! Long-lived sandboxes.
//!
//! ```text
//!            create, fork          pause, or the timeout with `autoPause`
//!   template ───────────▶ Running ───────────────────────────────────────▶ Paused
//!   snapshot ◀─────────── │     ▲──────────────────────────────────────────┘ │
//!             snapshot    │        connect, or traffic with `autoResume`     │
//!                         └──▶ Gone ◀────────────────────────────────────────┘
//!        kill, the timeout, a lost agent       kill, or the end of its retention
//! ```
//!
//! Each change takes the sandbox's turn, and runs in a task of its own, so a caller who hangs up cannot leave it half
//! made. A change that fails leaves the state as it was. Only a paused sandbox is on disk, and outlives the server.

mod base;
mod body;
mod calls;
mod checkpoint;
mod clock;
pub mod interpreter;
mod life;
mod metrics;
mod plan;
mod record;
mod shelf;
mod snapshots;
mod uplink;

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use flashpan_audit::Log;
use flashpan_backend::TeardownGuard;
use flashpan_host::{lock, scaled_timeout};
use flashpan_types::OwnerId;
use flashpan_types::policy::{InvalidRequest, quote};
use serde::Deserialize;

use self::body::Origin;
pub use self::calls::{Line, next_tell};
pub use self::life::{LongLivedSandbox, State};
pub use self::metrics::Sample;
pub use self::plan::{Egress, Plan};
pub use self::record::{Facts, Lifecycle, Record, now};
use self::shelf::Shelf;
pub use self::snapshots::Snapshot;
use super::{Error, Principal, Principals, Proxy, Quota, Runner, Scheduler};

const GATES: usize = 1024;

/// The operator's `[sandboxes]`.
#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Running ones, and frozen containers.
    pub max_running: u16,
    /// Paused ones and snapshots, each.
    pub max_stored: u32,
    /// Seconds from its creation or its last resuming.
    pub max_lifetime: u32,
    pub root: bool,
    pub domain: Option<String>,
}

impl Default for Settings {
    fn default() -> Settings {
        Settings { max_running: 128, max_stored: 1000, max_lifetime: 24 * 3600, root: true, domain: None }
    }
}

#[derive(Debug)]
pub struct LongLivedSandboxes {
    scheduler: Arc<Scheduler>,
    principals: Arc<Principals>,
    log: Log,
    proxy: Proxy,
    pub settings: Settings,
    places: Quota,
    is_stopping: AtomicBool,
    paused: Shelf,
    snapshots: Shelf,
    /// Each is owned by the task that keeps its time.
    known: Mutex<HashMap<String, Weak<LongLivedSandbox>>>,
    packing: tokio::sync::Mutex<()>,
    /// Requests with one idempotency key take turns.
    gates: (RandomState, Vec<Arc<tokio::sync::Mutex<()>>>),
}

/// Runs to its end even if the caller goes.
async fn whole<T: Send + 'static>(
    work: impl Future<Output = Result<T, Error>> + Send + 'static,
) -> Result<T, Error> {
    tokio::spawn(work).await.map_err(|error| Error::Broken(error.into()))?
}

fn cannot_keep(message: &str) -> Error {
    InvalidRequest::new("cannot_keep", message).into()
}

impl LongLivedSandboxes {
    pub fn start(
        runner: Runner,
        principals: Arc<Principals>,
        home: &Path,
        settings: Settings,
    ) -> Arc<LongLivedSandboxes> {
        let Runner { scheduler, log, proxy } = runner;
        let shelf = |name| Shelf::open(home.join(name), settings.max_stored);
        let residents = Arc::new(LongLivedSandboxes {
            places: Quota::new(settings.max_running.into()),
            is_stopping: false.into(),
            paused: shelf("sandboxes"),
            snapshots: shelf("snapshots"),
            known: Mutex::default(),
            packing: Default::default(),
            gates: (RandomState::new(), (0..GATES).map(|_| Default::default()).collect()),
            scheduler,
            principals,
            log,
            proxy,
            settings,
        });
        // Their retention runs from now on.
        residents.all();
        residents
    }

    /// Another server on this home may have paused, resumed or killed it.
    pub fn find(self: &Arc<Self>, id: &str) -> Option<Arc<LongLivedSandbox>> {
        let mut known = lock(&self.known);
        match known.get(id).and_then(Weak::upgrade) {
            Some(resident) if resident.is_here() || self.paused.has(id) => return Some(resident),
            Some(stale) => stale.forget(),
            None => {}
        }
        known.remove(id);
        let stored = self.paused.read(id).inspect_err(|error| tracing::warn!("{error:#}")).ok()??;
        let resident = LongLivedSandbox::asleep(self, stored);
        known.insert(id.into(), Arc::downgrade(&resident));
        Some(resident)
    }

    pub fn get(self: &Arc<Self>, id: &str, owner: &OwnerId) -> Result<Arc<LongLivedSandbox>, Error> {
        let own = self.find(id).filter(|resident| resident.record().owner == *owner);
        // One that is stored and cannot be read is not gone.
        own.ok_or_else(|| {
            self.paused.read(id).map_or_else(Error::Broken, |_| Error::NotFound("sandbox", quote(id)))
        })
    }

    /// Oldest first.
    pub fn all(self: &Arc<Self>) -> Vec<Arc<LongLivedSandbox>> {
        let mut ids = self.paused.ids();
        ids.extend(lock(&self.known).keys().cloned());
        ids.iter().filter_map(|id| self.find(id)).collect()
    }

    /// Those that this server knows of already, which takes no reading.
    pub fn known(&self) -> Vec<Arc<LongLivedSandbox>> {
        lock(&self.known).values().filter_map(Weak::upgrade).collect()
    }

    /// A sandbox that was just killed keeps its place and its memory until it has gone, so this waits a moment.
    async fn place(&self, tenant: &Principal, memory_mib: u32) -> Result<TeardownGuard, Error> {
        let most = usize::from(self.settings.max_running);
        let own = tenant.limits().max_sandboxes.map_or(tenant.share_of(most), |own| own as usize);
        let mut place = self.places.open(tenant, own);
        let has_place = tokio::time::timeout(scaled_timeout(1), place.grow_by_one()).await.is_ok();
        let weight = self.scheduler.resources.memory.weigh(memory_mib);
        let has_memory = || self.scheduler.admission.has_memory_for(weight);
        let deadline = Instant::now() + scaled_timeout(1);
        while has_place && !has_memory() && Instant::now() < deadline {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Err(Error::Full(if self.is_stopping.load(Ordering::Relaxed) {
            "the server is stopping; retry shortly".into()
        } else if !has_place && own < most && self.places.in_use() < most {
            format!(
                "this key may have {own} running or frozen sandboxes; kill one, or have `--max-sandboxes` raised"
            )
        } else if !has_place {
            format!(
                "the server has {most} running or frozen sandboxes; kill one, or raise `sandboxes.max_running`"
            )
        } else if !has_memory() {
            format!(
                "the host does not have {memory_mib} MiB of memory free; kill or pause a sandbox, or retry later"
            )
        } else {
            return Ok(Arc::new(place));
        }))
    }

    /// Refuses one more paused sandbox or snapshot if the key has no room for it.
    fn check_storage(&self, owner: &OwnerId, stored: impl FnOnce() -> usize) -> Result<(), Error> {
        let most = self.settings.max_stored as usize;
        match self.principals.resolve(owner)?.share_of(most) {
            own if own < most && stored() >= own => Err(Error::Full(format!(
                "this key has {own} stored already; delete some, or have its `--share` raised"
            ))),
            _ => Ok(()),
        }
    }

    fn owned_by(&self, owner: &OwnerId) -> Vec<Arc<LongLivedSandbox>> {
        self.known().into_iter().filter(|resident| resident.record().owner == *owner).collect()
    }

    /// The sandbox that a request with this idempotency key made.
    pub fn made_with(&self, owner: &OwnerId, request_key: &str) -> Option<Arc<LongLivedSandbox>> {
        self.owned_by(owner)
            .into_iter()
            .find(|made| made.record().request_key.as_deref() == Some(request_key))
    }

    /// For a key that has been revoked. Its sandboxes stop as if the server did, and with `purge` nothing is kept.
    pub async fn dismiss(self: &Arc<Self>, owner: &OwnerId, purge: bool) -> Result<(), Error> {
        // Stopping one forgets it, though it may be stored.
        purge.then(|| tokio::task::block_in_place(|| self.all()));
        for resident in self.owned_by(owner) {
            if purge {
                resident.kill().await?;
            } else if resident.is_here() {
                resident.retire("revoke").await;
            }
        }
        let snapshots = if purge { self.snapshots(owner) } else { Vec::new() };
        snapshots.iter().try_for_each(|snapshot| self.delete_snapshot(&snapshot.id, owner).map(drop))
    }

    pub fn lifetime(&self, seconds: u32) -> Result<Duration, InvalidRequest> {
        let most = self.settings.max_lifetime;
        let message = format!(
            "`timeout` of {seconds} exceeds `sandboxes.max_lifetime`; ask for at most {most} seconds"
        );
        (seconds <= most)
            .then(|| Duration::from_secs(seconds.into()))
            .ok_or_else(|| InvalidRequest::new("invalid_timeout", message))
    }

    pub async fn create(
        self: &Arc<Self>,
        mut record: Record,
        time: Duration,
    ) -> Result<Arc<LongLivedSandbox>, Error> {
        let (this, (hasher, gates)) = (Arc::clone(self), &self.gates);
        let gate =
            record.request_key.as_ref().map(|key| hasher.hash_one((&record.owner, key)) % GATES as u64);
        // Waited for here, where a caller who hangs up leaves the line.
        let turn = match gate {
            Some(gate) => Some(Arc::clone(&gates[usize::try_from(gate).unwrap_or(0)]).lock_owned().await),
            None => None,
        };
        whole(async move {
            let _turn = turn;
            if let Some(made) = record.request_key.as_ref().and_then(|key| this.made_with(&record.owner, key))
            {
                return Ok(made);
            }
            match this.open_snapshot(&mut record).await? {
                Some(checkpoint) => {
                    LongLivedSandbox::start(&this, record, Origin::Saved(&checkpoint), time).await
                }
                None => LongLivedSandbox::start(&this, record, Origin::Template, time).await,
            }
        })
        .await
    }

    /// Pauses those that would pause at their timeout, and kills the others that run.
    pub async fn stop(&self) {
        self.is_stopping.store(true, Ordering::Relaxed);
        let mut stopping = tokio::task::JoinSet::new();
        self.known()
            .into_iter()
            .for_each(|resident| drop(stopping.spawn(async move { resident.retire("shutdown").await })));
        stopping.join_all().await;
    }
}
