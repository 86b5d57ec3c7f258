//! A caller's handle on a long-lived sandbox.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::anyhow;
use flashpan_backend::Keep;
use flashpan_types::policy::quote;
use tokio::sync::{mpsc, oneshot, watch};

use super::audit::SandboxAudit;
use super::checkpoint::Checkpoint;
use super::connection::SandboxConnection;
use super::plan::EgressRules;
use super::record::SandboxRecord;
use super::state::{
    Amendment, CheckpointRequest, EndReason, Event, LifecycleState, ReportedState, WrongState,
};
use super::usage::{UsageHistory, UsageSample};
use crate::error::RuntimeError;
use crate::principals::Principals;

/// The timeout that a sandbox gets when traffic resumes it.
const AUTO_RESUME_TIMEOUT: Duration = Duration::from_secs(300);

/// A `LongLivedSandbox` is the handle through which callers read one sandbox and ask its state driver for changes.
///
/// A request is queued when its future is first polled. It is then carried out even if that future is dropped.
#[derive(Debug)]
pub struct LongLivedSandbox {
    pub id: String,
    pub(super) requests: mpsc::UnboundedSender<DriverRequest>,
    /// New timeouts have a queue of their own, so that they never wait behind slow requests.
    pub(super) timeout_requests: mpsc::UnboundedSender<DriverRequest>,
    pub(super) published: watch::Receiver<Published>,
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
    /// It is present while the sandbox is reported as running.
    pub connection: Option<SandboxConnection>,
}

/// A `DriverRequest` is an event for the state driver, with the way to answer its sender.
#[derive(Debug)]
pub struct DriverRequest {
    pub event: Event,
    pub reply: oneshot::Sender<Result<DriverReply, RuntimeError>>,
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

    /// Returns whether this server has the sandbox in memory, or is changing it.
    pub(super) fn is_loaded(&self) -> bool {
        !matches!(self.lifecycle_state(), LifecycleState::Stored | LifecycleState::Gone)
    }

    /// Returns the connection to the sandbox's agent, if the sandbox is running.
    pub fn connection(&self) -> Option<SandboxConnection> {
        self.published.borrow().connection.clone().filter(SandboxConnection::is_connected)
    }

    /// Returns the connection to the sandbox's agent, after resuming the sandbox if it is paused and has `autoResume`.
    pub async fn connection_with_auto_resume(&self) -> Result<Option<SandboxConnection>, RuntimeError> {
        if self.state() == ReportedState::Paused && self.record().lifecycle.auto_resume {
            self.connect(AUTO_RESUME_TIMEOUT, true).await?;
        }
        Ok(self.connection())
    }

    /// Returns the last hour's usage samples, after taking a new one unless the last is under a second old.
    pub async fn usage_samples(&self) -> Vec<UsageSample> {
        if self.usage.is_stale()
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
        let answer = self.send(Event::SetTimeout(timeout));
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

    /// Changes the sandbox's record, and its stored copy too if it is paused.
    pub(super) async fn amend(&self, amendment: Amendment) -> Result<(), RuntimeError> {
        self.request(Event::Amend(amendment)).await?;
        Ok(())
    }

    /// Returns a checkpoint of the running sandbox, and its record at that moment. The sandbox runs on.
    pub(super) async fn checkpoint(
        &self,
        request: CheckpointRequest,
    ) -> Result<(Checkpoint, SandboxRecord), RuntimeError> {
        match self.request(Event::Checkpoint(request)).await? {
            DriverReply::Checkpoint(checkpoint, record) => Ok((*checkpoint, *record)),
            _ => Err(RuntimeError::SandboxFailed(anyhow!("no checkpoint was taken"))),
        }
    }

    /// Has this server let go of the sandbox. A running one is paused if it has `autoPause`, and destroyed otherwise.
    pub(super) async fn stop(&self, reason: EndReason) {
        let auto_pause = self.record().lifecycle.auto_pause();
        match self.request(Event::Stop { reason, auto_pause }).await {
            Ok(_) | Err(RuntimeError::NotFound(..)) => {}
            Err(error) => tracing::error!("sandbox {}: {error}", self.id),
        }
    }

    /// Queues `event` for the state driver, and returns where its answer will arrive.
    pub(super) fn send(&self, event: Event) -> oneshot::Receiver<Result<DriverReply, RuntimeError>> {
        let (reply, answer) = oneshot::channel();
        // A driver that has ended drops the request, and so closes the answer's channel.
        let queue =
            if matches!(event, Event::SetTimeout(_)) { &self.timeout_requests } else { &self.requests };
        let _ = queue.send(DriverRequest { event, reply });
        answer
    }

    async fn request(&self, event: Event) -> Result<DriverReply, RuntimeError> {
        self.send(event).await.unwrap_or_else(|_| Err(self.refusal(WrongState::Gone)))
    }

    /// Returns the caller's error for a request that the sandbox's state does not allow.
    pub(super) fn refusal(&self, wrong_state: WrongState) -> RuntimeError {
        match wrong_state {
            WrongState::Paused => {
                RuntimeError::Conflict("sandbox_paused", "the sandbox is paused; connect to it first".into())
            }
            WrongState::Gone => RuntimeError::NotFound("sandbox", quote(&self.id)),
        }
    }
}
