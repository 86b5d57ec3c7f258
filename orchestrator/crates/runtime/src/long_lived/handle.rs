//! A caller's handle on a long-lived sandbox.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::anyhow;
use flashpan_backend::Keep;
use flashpan_host::lock;
use flashpan_types::policy::quote;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot, watch};

use super::audit::SandboxAudit;
use super::checkpoint::Checkpoint;
use super::clock::now_millis;
use super::connection::SandboxConnection;
use super::plan::EgressRules;
use super::record::SandboxRecord;
use super::state::{
    Amendment, CheckpointRequest, EndReason, Event, LifecycleState, ReportedState, WrongState,
};
use super::store::{RecordStamp, SandboxStore, StoredSandbox};
use super::usage::{UsageHistory, UsageSample};
use crate::error::RuntimeError;
use crate::memory_monitor::{Evictable, Residence};
use crate::principals::Principals;

/// The timeout that a sandbox gets when traffic resumes it.
const AUTO_RESUME_TIMEOUT: Duration = Duration::from_secs(300);

/// The most callers' requests in each of a driver's two queues. A request keeps its place when its caller hangs up.
pub const MAX_QUEUED: usize = 128;

/// A `RequestQueue` is the sending end of one of a state driver's queues.
#[derive(Debug)]
pub struct RequestQueue {
    sender: mpsc::UnboundedSender<DriverRequest>,
    /// Only callers need a place. The server's own requests must not be refused, and are one at a time for each cause.
    places: Arc<Semaphore>,
}

impl RequestQueue {
    /// Returns both ends of an empty queue.
    pub fn new() -> (RequestQueue, mpsc::UnboundedReceiver<DriverRequest>) {
        let (sender, receiver) = mpsc::unbounded_channel();
        (RequestQueue { sender, places: Arc::new(Semaphore::new(MAX_QUEUED)) }, receiver)
    }

    fn push(&self, event: Event, place: Option<OwnedSemaphorePermit>) -> Answer {
        let (reply, answer) = oneshot::channel();
        // A driver that has ended drops the request, and so closes the answer's channel.
        let _ = self.sender.send(DriverRequest { event, reply, _place: place });
        answer
    }
}

type Answer = oneshot::Receiver<Result<DriverReply, RuntimeError>>;

/// A `LongLivedSandbox` is the handle through which callers read one sandbox and ask its state driver for changes.
///
/// A request is queued when its future is first polled. It is then carried out even if that future is dropped.
#[derive(Debug)]
pub struct LongLivedSandbox {
    pub id: String,
    pub(super) requests: RequestQueue,
    /// New timeouts, kills and evictions have a queue of their own, so that they never wait behind slow requests.
    pub(super) urgent_requests: RequestQueue,
    /// Calls that find the sandbox without an instance take turns, so that however many they are, one request is queued.
    pub(super) wake_turn: tokio::sync::Mutex<()>,
    /// Whether a request to free the instance for others is queued or under way.
    pub(super) is_leaving: AtomicBool,
    /// Whether this server created the sandbox, rather than found it in the home.
    pub(super) is_created_here: bool,
    /// Only the state driver writes this, apart from [`LongLivedSandbox::follow_stored_copy`].
    pub(super) published: watch::Sender<Published>,
    /// The stamp of the stored record when that was last checked for another server's changes.
    pub(super) last_stamp: Mutex<Option<RecordStamp>>,
    pub(super) audit: SandboxAudit,
    pub(super) principals: Arc<Principals>,
    pub(super) usage: UsageHistory,
    /// A lock for each interpreter context, by its id, since a context runs one cell at a time.
    pub(super) context_locks: Mutex<HashMap<String, Arc<tokio::sync::Mutex<()>>>>,
}

/// `Published` is all that the state driver shows of its sandbox. Reading it never waits for the driver.
#[derive(Debug)]
pub struct Published {
    pub state: LifecycleState,
    pub record: Arc<SandboxRecord>,
    /// It is present while the sandbox has an instance that takes calls.
    pub connection: Option<SandboxConnection>,
    /// Whether the sandbox has a stored copy, or is getting one.
    pub has_copy: bool,
}

/// A `DriverRequest` is an event for the state driver, with the way to answer its sender.
#[derive(Debug)]
pub struct DriverRequest {
    pub event: Event,
    pub reply: oneshot::Sender<Result<DriverReply, RuntimeError>>,
    _place: Option<OwnedSemaphorePermit>,
}

/// A `DriverReply` is the state driver's answer to a request that succeeded.
#[derive(Debug)]
pub enum DriverReply {
    /// The sandbox is running or paused as it was before.
    SameState,
    NewState,
    /// The checkpoint that was asked for, and the sandbox's record at that moment.
    Checkpoint(Box<Checkpoint>, Box<SandboxRecord>),
}

impl LongLivedSandbox {
    /// Returns the sandbox's record as it is now.
    pub fn record(&self) -> Arc<SandboxRecord> {
        Arc::clone(&self.published.borrow().record)
    }

    /// Returns whether the sandbox is running, paused or gone.
    pub fn state(&self) -> ReportedState {
        self.lifecycle_state().reported()
    }

    /// Returns the state driver's own, finer state.
    pub(super) fn lifecycle_state(&self) -> LifecycleState {
        self.published.borrow().state
    }

    /// Returns whether this server holds the sandbox, so that no other server on this home can change it.
    pub(super) fn is_held(&self) -> bool {
        use LifecycleState::*;
        !matches!(self.lifecycle_state(), Stored | Suspended | Gone)
    }

    /// Catches up with what another server on this home has done to a sandbox that this one does not hold. The caller
    /// cannot wait for the state driver, so the change is published here too.
    pub(super) fn follow_stored_copy(&self, store: &SandboxStore) {
        let mut last_stamp = lock(&self.last_stamp);
        let stamp = store.stamp(&self.id);
        if stamp == *last_stamp {
            return;
        }
        let Ok(Some(StoredSandbox { mut record, time_left, is_in_use, .. })) = store.read(&self.id) else {
            return;
        };
        *last_stamp = stamp;
        // The driver takes this before any request that is made on the strength of the new state.
        drop(self.urgent_requests.push(Event::StoredCopyChanged, None));
        // Only the driver can tell whether the server that uses the copy is still alive.
        if is_in_use {
            return;
        }
        if let Some(left) = time_left {
            record.end_at = now_millis().saturating_add(left.timeout_ms);
        }
        let state = if time_left.is_some() { LifecycleState::Suspended } else { LifecycleState::Stored };
        self.published.send_modify(|published| {
            if matches!(published.state, LifecycleState::Stored | LifecycleState::Suspended) {
                published.state = state;
                published.record = Arc::new(record);
            }
        });
    }

    /// Returns whether the sandbox counts towards the limits on what is stored.
    pub(super) fn has_copy(&self) -> bool {
        self.published.borrow().has_copy
    }

    /// Returns the connection to the sandbox's agent, if the sandbox has an instance that takes calls.
    pub fn connection(&self) -> Option<SandboxConnection> {
        self.published.borrow().connection.clone().filter(SandboxConnection::is_connected)
    }

    /// Returns the connection to the agent if the sandbox is reported as running. A sandbox that the server has stored
    /// unasked is woken first.
    pub async fn wake(&self) -> Result<Option<SandboxConnection>, RuntimeError> {
        self.connection_after(|| (self.state() == ReportedState::Running).then_some(Event::Wake)).await
    }

    /// Does as [`LongLivedSandbox::wake`], and also resumes a paused sandbox that has `autoResume`.
    pub async fn connection_with_auto_resume(&self) -> Result<Option<SandboxConnection>, RuntimeError> {
        if let Some(connection) = self.wake().await? {
            return Ok(Some(connection));
        }
        let resume = Event::Connect { timeout: AUTO_RESUME_TIMEOUT, keep: Keep::FilesAndMemory };
        let may_resume = || self.state() == ReportedState::Paused && self.record().lifecycle.auto_resume;
        self.connection_after(|| may_resume().then(|| resume.clone())).await
    }

    /// Returns the connection to the agent. If there is none, it first makes the request that `remedy` returns.
    async fn connection_after(
        &self,
        remedy: impl Fn() -> Option<Event>,
    ) -> Result<Option<SandboxConnection>, RuntimeError> {
        if self.connection().is_none() && remedy().is_some() {
            let _turn = self.wake_turn.lock().await;
            if let Some(event) = remedy().filter(|_| self.connection().is_none()) {
                match self.request(event).await {
                    Err(RuntimeError::NotFound(..)) => return Ok(None),
                    result => result?,
                };
            }
        }
        let published = self.published.borrow();
        match &published.connection {
            None if published.state.reported() == ReportedState::Running
                && published.state != LifecycleState::Ending =>
            {
                Err(self.refusal(WrongState::Evicted))
            }
            connection => Ok(connection.clone().filter(SandboxConnection::is_connected)),
        }
    }

    /// Returns the last hour's usage samples, after taking a new one unless the last is under a second old.
    pub async fn usage_samples(&self) -> Vec<UsageSample> {
        if self.usage.is_stale()
            && !self.usage.is_overdue()
            && let Some(connection) = self.connection()
        {
            self.usage.sample(&connection).await;
        }
        self.usage.samples()
    }

    /// Resumes the sandbox if it is paused, with its `memory` if that was kept, and returns whether it was paused.
    /// Afterwards the sandbox has at least `timeout` left.
    pub async fn connect(&self, timeout: Duration, memory: bool) -> Result<bool, RuntimeError> {
        let reply = self.request(Event::Connect { timeout, keep: Keep::with_memory(memory) }).await?;
        Ok(matches!(reply, DriverReply::NewState))
    }

    /// Pauses the sandbox, with or without its `memory`. Returns false if it was paused already.
    pub async fn pause(&self, memory: bool) -> Result<bool, RuntimeError> {
        let reply = self.request(Event::Pause(Keep::with_memory(memory))).await?;
        Ok(matches!(reply, DriverReply::NewState))
    }

    /// Ends the sandbox, whether it is running or paused.
    pub async fn kill(&self) -> Result<(), RuntimeError> {
        self.request(Event::Kill).await?;
        Ok(())
    }

    /// Makes a running sandbox time out `timeout` from now, or at the end of its maximum lifetime if that is sooner.
    pub async fn set_timeout(&self, timeout: Duration) -> Result<(), RuntimeError> {
        let is_checkpointing = self.lifecycle_state() == LifecycleState::Checkpointing;
        let answer = self.send(Event::SetTimeout(timeout))?;
        // A checkpoint can take long, and the driver applies the timeout before anything else that follows it.
        if !is_checkpointing {
            answer.await.unwrap_or_else(|_| Err(self.refusal(WrongState::Gone)))?;
        }
        Ok(())
    }

    /// Sets for how many seconds the sandbox is kept once paused. `None` keeps it for ever.
    pub async fn set_retention(&self, seconds: Option<u32>) -> Result<(), RuntimeError> {
        self.amend(Amendment::Retention(seconds)).await
    }

    /// Replaces the sandbox's network rules, and cuts its open connections.
    pub async fn set_network(&self, egress: EgressRules) -> Result<(), RuntimeError> {
        self.amend(Amendment::Network(egress)).await
    }

    /// Changes the sandbox's record, and its stored copy if it has one.
    pub(super) async fn amend(&self, amendment: Amendment) -> Result<(), RuntimeError> {
        self.request(Event::Amend(amendment)).await?;
        Ok(())
    }

    /// Returns a checkpoint of the running sandbox, and its record at that moment. The sandbox runs on.
    pub(super) async fn checkpoint(
        &self,
        request: CheckpointRequest,
    ) -> Result<(Checkpoint, SandboxRecord), RuntimeError> {
        self.wake().await?;
        match self.request(Event::Checkpoint(request)).await? {
            DriverReply::Checkpoint(checkpoint, record) => Ok((*checkpoint, *record)),
            _ => Err(RuntimeError::SandboxFailed(anyhow!("no checkpoint was taken"))),
        }
    }

    /// Stores the sandbox if it is running, and leaves it to the next server. An error means that something was lost.
    pub(super) async fn suspend(&self) -> Result<(), RuntimeError> {
        let evict = Event::Evict { reason: EndReason::Shutdown, keep: Keep::FilesAndMemory };
        let evicted = self.command(evict).await;
        evicted.and(self.command(Event::Release).await)
    }

    /// Stores the sandbox as paused, whatever the quotas, and leaves nothing of it in memory. If it cannot be stored, it
    /// stops running all the same.
    pub(super) async fn force_pause(&self, reason: EndReason, keep: Keep) -> Result<(), RuntimeError> {
        let evicted = self.command(Event::Evict { reason, keep }).await;
        evicted.and(self.command(Event::ForcePause(keep)).await)
    }

    /// Lets go of the sandbox for a private server, which no later server stands in for. What that server created is
    /// treated as at its timeout.
    pub(super) async fn stop_private(&self) -> Result<(), RuntimeError> {
        // The program that started the server expects the changes to its shares now.
        let has_shares =
            self.connection().is_some_and(|connection| !connection.spec.policy.shares.is_empty());
        match self.record().pause_at_timeout() {
            _ if !self.is_created_here && self.record().paused_before.is_none() => self.suspend().await,
            Some(keep) if !has_shares => self.force_pause(EndReason::Shutdown, keep).await,
            _ => self.command(Event::Stop).await,
        }
    }

    /// Makes a request of the server's own, which is never refused and has nothing to do if the sandbox has gone.
    async fn command(&self, event: Event) -> Result<(), RuntimeError> {
        match self.urgent_requests.push(event, None).await {
            Ok(Ok(_) | Err(RuntimeError::NotFound(..))) | Err(_) => Ok(()),
            Ok(Err(error)) => Err(error),
        }
    }

    /// Asks the driver to free the instance, unless it has been asked already. Returns whether this call did.
    fn ask_to_leave(&self, event: Event) -> bool {
        let is_first = !self.is_leaving.swap(true, Ordering::Relaxed);
        if is_first {
            drop(self.urgent_requests.push(event, None));
        }
        is_first
    }

    /// Queues a caller's `event` for the state driver, and returns where its answer will arrive.
    pub(super) fn send(&self, event: Event) -> Result<Answer, RuntimeError> {
        let is_urgent = matches!(event, Event::SetTimeout(_) | Event::Kill);
        let queue = if is_urgent { &self.urgent_requests } else { &self.requests };
        let place = Arc::clone(&queue.places).try_acquire_owned().map_err(|_| {
            RuntimeError::Full(format!("{MAX_QUEUED} requests are waiting for this sandbox; retry shortly"))
        })?;
        Ok(queue.push(event, Some(place)))
    }

    async fn request(&self, event: Event) -> Result<DriverReply, RuntimeError> {
        self.send(event)?.await.unwrap_or_else(|_| Err(self.refusal(WrongState::Gone)))
    }

    /// Returns the caller's error for a request that the sandbox's state does not allow.
    pub(super) fn refusal(&self, wrong_state: WrongState) -> RuntimeError {
        match wrong_state {
            WrongState::Paused => {
                RuntimeError::Conflict("sandbox_paused", "the sandbox is paused; connect to it first".into())
            }
            WrongState::Evicted => RuntimeError::Full(
                "the server has stored the sandbox, since it is stopping or short of memory; retry shortly"
                    .into(),
            ),
            WrongState::Gone => RuntimeError::NotFound("sandbox", quote(&self.id)),
        }
    }
}

impl Evictable for LongLivedSandbox {
    fn residence(&self) -> Residence {
        let Published { state, record, .. } = &*self.published.borrow();
        let is_leaving = self.is_leaving.load(Ordering::Relaxed);
        match state {
            LifecycleState::Frozen if is_leaving => Residence::Dying,
            LifecycleState::Frozen => Residence::Frozen { since: record.paused_at.unwrap_or_default() },
            _ if is_leaving => Residence::BeingStored,
            _ => Residence::Active,
        }
    }

    fn unload(&self) -> bool {
        self.ask_to_leave(Event::Unload)
    }

    fn evict(&self) {
        self.ask_to_leave(Event::Evict { reason: EndReason::HostMemory, keep: Keep::FilesAndMemory });
    }
}
