//! One long-lived sandbox, and its changes of state.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use flashpan_types::policy::{Tier, quote};
use serde_json::{Value, json};
use tokio::sync::Notify;
use tokio::task::block_in_place;

use super::body::{Body, Origin, job_now};
use super::checkpoint::Checkpoint;
use super::metrics::Metrics;
use super::shelf::{Claim, Stored};
use super::{Egress, Line, LongLivedSandboxes, Record, cannot_keep, lock, now, whole};
use crate::{Error, Principal};

/// What a sandbox gets when traffic wakes it.
const WOKEN: Duration = Duration::from_secs(300);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum State {
    Running,
    Paused,
    Gone,
}

#[derive(Debug)]
pub struct LongLivedSandbox {
    pub id: String,
    pub(super) residents: Arc<LongLivedSandboxes>,
    record: Mutex<Record>,
    shown: Mutex<Shown>,
    pub(super) turn: tokio::sync::Mutex<Held>,
    /// Tells the timekeeper that a time or the state has changed.
    pub(super) changed: Notify,
    pub(super) metrics: Mutex<Metrics>,
    /// An interpreter runs one cell at a time.
    pub(super) cells: Mutex<HashMap<String, Arc<tokio::sync::Mutex<()>>>>,
}

/// What callers see without waiting for the turn.
#[derive(Debug)]
struct Shown {
    state: State,
    line: Option<Line>,
    /// The end of its maximum lifetime.
    latest: u64,
}

/// A frozen container has both, a running sandbox the first, and any other paused one neither.
#[derive(Debug, Default)]
pub(super) struct Held {
    pub body: Option<Body>,
    pub claim: Option<Claim>,
}

fn millis(time: Duration) -> u64 {
    time.as_millis().try_into().unwrap_or(u64::MAX)
}

impl LongLivedSandbox {
    fn new(residents: &Arc<LongLivedSandboxes>, record: Record) -> Arc<LongLivedSandbox> {
        Arc::new(LongLivedSandbox {
            id: record.id.clone(),
            residents: Arc::clone(residents),
            record: Mutex::new(record),
            shown: Mutex::new(Shown { state: State::Paused, line: None, latest: 0 }),
            turn: Default::default(),
            changed: Notify::new(),
            metrics: Mutex::default(),
            cells: Mutex::default(),
        })
    }

    pub(super) fn asleep(residents: &Arc<LongLivedSandboxes>, stored: Stored) -> Arc<LongLivedSandbox> {
        let resident = LongLivedSandbox::new(residents, stored.record);
        tokio::spawn(Arc::clone(&resident).keep_time());
        resident
    }

    pub(super) async fn start(
        residents: &Arc<LongLivedSandboxes>,
        mut record: Record,
        origin: Origin<'_>,
        time: Duration,
    ) -> Result<Arc<LongLivedSandbox>, Error> {
        let body = Body::start(residents, &mut record, origin).await?;
        let mut fields = body.describe(&record);
        (fields["id"], fields["template"]) = (json!(record.id), json!(record.template));
        let resident = LongLivedSandbox::new(residents, record);
        resident.note("create", fields)?;
        resident.run(&body, time);
        if matches!(origin, Origin::Template) {
            let started = resident.start_template(&body.base).await;
            started.inspect_err(|_| resident.note_after("start_failed", json!({})))?;
            resident.set_end(time);
        }
        resident.turn.lock().await.body = Some(body);
        lock(&residents.known).insert(resident.id.clone(), Arc::downgrade(&resident));
        tokio::spawn(Arc::clone(&resident).keep_time());
        Ok(resident)
    }

    pub fn record(&self) -> MutexGuard<'_, Record> {
        lock(&self.record)
    }

    pub fn tenant(&self) -> Result<Arc<Principal>, Error> {
        let owner = self.record().owner.clone();
        self.residents.principals.resolve(&owner)
    }

    pub fn state(&self) -> State {
        lock(&self.shown).state
    }

    /// Whether this server has it in memory, or is changing it.
    pub(super) fn is_here(&self) -> bool {
        self.turn.try_lock().map_or(true, |held| held.body.is_some())
    }

    /// Absent unless it is running.
    pub fn line(&self) -> Option<Line> {
        lock(&self.shown).line.clone().filter(Line::is_connected)
    }

    /// Wakes it first, if traffic is meant to.
    pub async fn reach(self: &Arc<Self>) -> Result<Option<Line>, Error> {
        if self.state() == State::Paused && self.record().lifecycle.auto_resume {
            self.connect(WOKEN, true).await?;
        }
        Ok(self.line())
    }

    fn show(&self, state: State, line: Option<Line>) {
        let mut shown = lock(&self.shown);
        (shown.state, shown.line) = (state, line);
        self.changed.notify_one();
    }

    fn run(&self, body: &Body, time: Duration) {
        lock(&self.shown).latest = now() + u64::from(self.residents.settings.max_lifetime) * 1000;
        self.record().paused_at = None;
        lock(&self.metrics).unanswered = 0;
        self.set_end(time);
        self.show(State::Running, Some(Line::to(body)));
    }

    pub(super) fn set_end(&self, time: Duration) {
        let latest = lock(&self.shown).latest;
        self.record().end_at = latest.min(now() + millis(time));
        self.changed.notify_one();
    }

    pub(super) fn note(&self, event: &str, mut fields: Value) -> Result<(), Error> {
        (fields["event"], fields["sandbox"], fields["key"]) =
            (json!(event), json!(self.id), json!(self.record().owner));
        self.residents.log.append("sandbox", fields).map_err(Error::Unrecorded)
    }

    /// For what has happened already, and cannot be refused.
    pub(super) fn note_after(&self, event: &str, fields: Value) {
        self.note(event, fields).unwrap_or_else(|error| tracing::error!("{error}"));
    }

    pub(super) fn require_running(&self) -> Result<(), Error> {
        match self.state() {
            State::Running => Ok(()),
            State::Paused => {
                Err(Error::Conflict("sandbox_paused", "the sandbox is paused; connect to it first".into()))
            }
            State::Gone => Err(Error::NotFound("sandbox", quote(&self.id))),
        }
    }

    pub fn set_timeout(&self, time: Duration) -> Result<(), Error> {
        self.require_running().map(|()| self.set_end(time))
    }

    /// Returns whether it was paused. It never shortens the time that is left.
    pub async fn connect(self: &Arc<Self>, time: Duration, memory: bool) -> Result<bool, Error> {
        let this = Arc::clone(self);
        whole(async move {
            let mut held = this.turn.lock().await;
            if this.state() == State::Paused {
                return this.resume(&mut held, time, memory).await.map(|()| true);
            }
            this.require_running()?;
            let is_longer = now() + millis(time) > this.record().end_at;
            is_longer.then(|| this.set_end(time));
            Ok(false)
        })
        .await
    }

    pub(super) fn stored(&self, held: &mut Held) -> Result<(Claim, Stored), Error> {
        let shelf = &self.residents.paused;
        let claim = held.claim.take().map_or_else(|| shelf.claim(&self.id), Ok)?;
        let stored = shelf.read(&self.id).map_err(Error::Broken)?;
        Ok((claim, stored.ok_or_else(|| Error::NotFound("sandbox", quote(&self.id)))?))
    }

    async fn resume(&self, held: &mut Held, time: Duration, memory: bool) -> Result<(), Error> {
        let job = held
            .body
            .as_ref()
            .map(|body| job_now(&self.residents, &self.record(), &body.base))
            .transpose()?;
        let (claim, mut stored) = self.stored(held)?;
        let services = &self.residents.proxy;
        let frozen = held.body.take().filter(|body| memory && body.sandbox.agent.is_connected());
        let body = match frozen.zip(job.filter(|job| stored.record.facts.are_within(job))) {
            Some((mut body, job)) => {
                Arc::make_mut(&mut body.job).policy.network = job.policy.network;
                let thaw = async {
                    body.uplink
                        .apply(&mut body.sandbox, &self.id, &body.job.policy.network, services)
                        .await?;
                    body.go_on(true).await
                };
                thaw.await.map_err(|error| body.sort(error))?;
                stored.record.facts.memory_kept = true;
                body
            }
            None => {
                let checkpoint =
                    Checkpoint::load(&self.residents, &stored, &claim.dir).await.map_err(Error::Broken)?;
                let was_wanted = memory && stored.record.facts.memory_kept;
                stored.record.facts.memory_kept = was_wanted;
                let body =
                    Body::start(&self.residents, &mut stored.record, Origin::Saved(&checkpoint)).await?;
                if was_wanted && !stored.record.facts.memory_kept {
                    tracing::warn!(
                        "sandbox {} starts on its files alone: the host, Firecracker or its ceilings have changed",
                        self.id
                    );
                }
                body
            }
        };
        self.note("resume", body.describe(&stored.record))?;
        block_in_place(|| claim.remove()).map_err(Error::Broken)?;
        *self.record() = stored.record;
        self.run(held.body.insert(body), time);
        Ok(())
    }

    /// Returns false if it was paused already.
    pub async fn pause(self: &Arc<Self>, memory: bool) -> Result<bool, Error> {
        let this = Arc::clone(self);
        whole(async move {
            let mut held = this.turn.lock().await;
            if this.state() == State::Paused {
                Ok(false)
            } else {
                this.put_away(&mut held, memory).await.map(|()| true)
            }
        })
        .await
    }

    pub(super) fn savable<'a>(&self, held: &'a mut Held) -> Result<&'a mut Body, Error> {
        self.require_running()?;
        match held.body.as_mut() {
            Some(body) if !body.job.policy.shares.is_empty() => Err(cannot_keep(
                "a sandbox with shares cannot be paused, forked or saved; copy the files in instead",
            )),
            Some(body) if !body.can_save => Err(cannot_keep(
                "under an OCI runtime a sandbox cannot be paused, forked or saved; use tier vm",
            )),
            body => body.ok_or_else(|| Error::NotFound("sandbox", quote(&self.id))),
        }
    }

    pub(super) async fn put_away(&self, held: &mut Held, memory: bool) -> Result<(), Error> {
        let body = self.savable(held)?;
        let owner = self.record().owner.clone();
        let paused =
            || self.residents.owned_by(&owner).iter().filter(|other| other.state() == State::Paused).count();
        self.residents.check_storage(&owner, paused)?;
        let (mut claim, is_vm) = (self.residents.paused.begin(&self.id)?, body.sandbox.tier() == Tier::Vm);
        let room = Checkpoint::room(&self.residents, body)?;
        self.show(State::Paused, None);
        let mut record = self.record().clone();
        (record.paused_at, record.end_at, record.facts.memory_kept) = (Some(now()), now(), memory && is_vm);
        let save = async {
            let checkpoint = Checkpoint::take(body, room, memory).await?;
            checkpoint.store(&self.residents, &mut claim, record.clone(), None).await
        };
        if let Err(error) = save.await {
            self.show(State::Running, Some(Line::to(body)));
            self.release(held, memory).await;
            return Err(Error::Broken(error.context("pausing it")));
        }
        body.uplink.cut();
        record.facts.memory_kept = memory;
        *self.record() = record;
        if is_vm || !memory {
            held.body = None;
        } else {
            held.claim = Some(claim);
        }
        self.note_after("pause", json!({"memory_kept": memory}));
        self.changed.notify_one();
        Ok(())
    }

    /// Lets it go on after a checkpoint. One that cannot is lost.
    pub(super) async fn release(&self, held: &mut Held, memory: bool) {
        if let Some(body) = &mut held.body
            && let Err(error) = body.go_on(memory).await
        {
            tracing::error!("sandbox {} is lost: {error:#}", self.id);
            self.end(held, "lost").await.unwrap_or_else(|error| tracing::error!("{error}"));
        }
        // It could not answer while it was held still.
        lock(&self.metrics).unanswered = 0;
    }

    pub async fn kill(self: &Arc<Self>) -> Result<(), Error> {
        let this = Arc::clone(self);
        whole(async move { this.end(&mut *this.turn.lock().await, "kill").await }).await
    }

    pub(super) async fn end(&self, held: &mut Held, event: &str) -> Result<(), Error> {
        if self.state() == State::Paused {
            let claim = held.claim.take().map_or_else(|| self.residents.paused.claim(&self.id), Ok)?;
            block_in_place(|| claim.remove()).map_err(Error::Broken)?;
        } else {
            self.require_running()?;
        }
        self.forget();
        lock(&self.residents.known).remove(&self.id);
        let returned =
            if let Some(mut body) = held.body.take() { body.return_shares().await } else { Ok(Vec::new()) };
        self.note_after(event, json!({"denials": returned.as_ref().map_or(0, Vec::len)}));
        match returned.map_err(Error::Broken)?.first() {
            None => Ok(()),
            Some(denial) => {
                let message = format!(
                    "it has ended, but {} did not come back: {}",
                    quote(&denial.target),
                    denial.message
                );
                Err(Error::Conflict("share_refused", message))
            }
        }
    }

    pub(super) fn forget(&self) {
        self.show(State::Gone, None);
    }

    /// Changes what is stored too, if it is paused.
    pub async fn set_retention(&self, seconds: Option<u32>) -> Result<(), Error> {
        self.amend(&mut *self.turn.lock().await, |record| record.lifecycle.retention = seconds)
    }

    fn amend(&self, held: &mut Held, change: impl Fn(&mut Record)) -> Result<(), Error> {
        if self.state() == State::Paused {
            let (claim, mut stored) = self.stored(held)?;
            change(&mut stored.record);
            let written = block_in_place(|| claim.write(&stored));
            held.claim = held.body.is_some().then_some(claim);
            written.map_err(Error::Broken)?;
        }
        change(&mut self.record());
        self.changed.notify_one();
        Ok(())
    }

    pub async fn set_network(self: &Arc<Self>, egress: Egress) -> Result<(), Error> {
        let this = Arc::clone(self);
        whole(async move {
            let (mut held, services) = (this.turn.lock().await, &this.residents.proxy);
            let plan = this.record().plan.clone().with_egress(egress);
            let network = plan.job("", &this.tenant()?.rules()?.constraints)?.policy.network;
            let mut enforced = this.record().facts.enforced.clone();
            this.note("network", json!({"network": network}))?;
            if let Some(body) = &mut held.body {
                if this.state() == State::Running {
                    let applied = body.uplink.apply(&mut body.sandbox, &this.id, &network, services).await;
                    applied.map_err(|error| body.sort(error))?;
                }
                Arc::make_mut(&mut body.job).policy.network = network;
                enforced = body.enforced(&this.record()).all().into_iter().map(String::from).collect();
                (this.state() == State::Running).then(|| this.show(State::Running, Some(Line::to(body))));
            }
            this.amend(&mut held, |record| {
                (record.plan, record.facts.enforced) = (plan.clone(), enforced.clone())
            })
        })
        .await
    }
}
