//! The task that owns one long-lived sandbox.
//!
//! It waits for a request, a timer or the loss of the agent, asks [`transition`] what that means, publishes the new
//! state, and performs the action. It finishes one event, with all that follows from it, before it takes the next.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use flashpan_backend::Keep;
use flashpan_backend::agent::AgentHandle;
use flashpan_host::metrics::{METRICS, labels};
use flashpan_host::scaled_timeout;
use futures_util::future::OptionFuture;
use serde_json::json;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

use super::clock::{millis, now_millis};
use super::context::DriverContext;
use super::handle::{DriverReply, DriverRequest, LongLivedSandbox, Published, RequestQueue};
use super::launcher::Origin;
use super::record::SandboxRecord;
use super::resources::SandboxResources;
use super::state::{
    Action, Amendment, CheckpointRequest, EndReason, Event, LifecycleState, PauseCause, Transition,
    WrongState, transition,
};
use super::store::StoredSandbox;
use super::template;
use super::usage::{SAMPLE_INTERVAL, UsageHistory};
use crate::error::RuntimeError;

/// How long after a failure to act on a stored sandbox's timer that is tried again.
const TIMER_RETRY: Duration = Duration::from_secs(60);

/// Starts a new sandbox and its state driver. The sandbox times out `timeout` after it is ready.
pub async fn start_new(
    context: &Arc<DriverContext>,
    record: SandboxRecord,
    origin: Origin<'_>,
    timeout: Duration,
) -> Result<Arc<LongLivedSandbox>, RuntimeError> {
    let resources = SandboxResources::launch(context, record, origin, timeout).await?;
    let mut driver = StateDriver::new(context, resources, LifecycleState::Running);
    if let (Origin::Template, Some(instance)) = (origin, driver.resources.instance()) {
        if let Err(error) = template::start(&driver.sandbox, &instance.image).await {
            driver.sandbox.audit.record_best_effort("start_failed", json!({}));
            return Err(error);
        }
        driver.resources.set_timeout(timeout);
        driver.publish();
    }
    driver.watch_memory();
    Ok(driver.spawn())
}

/// Starts a state driver for a sandbox that was found in the home.
pub fn start_stored(context: &Arc<DriverContext>, stored: &StoredSandbox) -> Arc<LongLivedSandbox> {
    let resources = SandboxResources::stored(context, stored);
    let state = resources.settled_state();
    StateDriver::new(context, resources, state).spawn()
}

struct StateDriver {
    context: Arc<DriverContext>,
    state: LifecycleState,
    resources: SandboxResources,
    sandbox: Arc<LongLivedSandbox>,
    requests: mpsc::UnboundedReceiver<DriverRequest>,
    urgent_requests: mpsc::UnboundedReceiver<DriverRequest>,
    /// The task that samples the sandbox's usage while it runs. Dropping the set stops the task.
    sampler: Option<JoinSet<()>>,
    /// The timers of a sandbox that is not running are not acted on before this time.
    retry_timer_at: u64,
}

/// An `ActionResult` is the answer for whoever caused an action, and the event that the action ended in, if any.
struct ActionResult {
    reply: Result<DriverReply, RuntimeError>,
    event: Option<Event>,
}

/// A `Timer` is an event that is due at a time, in milliseconds since the epoch.
struct Timer {
    at: u64,
    event: Event,
}

impl StateDriver {
    fn new(context: &Arc<DriverContext>, resources: SandboxResources, state: LifecycleState) -> StateDriver {
        let (request_sender, requests) = RequestQueue::new();
        let (urgent_sender, urgent_requests) = RequestQueue::new();
        let published = watch::Sender::new(view(state, &resources));
        let sandbox = Arc::new(LongLivedSandbox {
            id: resources.record().id.clone(),
            requests: request_sender,
            urgent_requests: urgent_sender,
            wake_turn: Default::default(),
            is_leaving: false.into(),
            is_created_here: state == LifecycleState::Running,
            published,
            last_stamp: Mutex::default(),
            audit: resources.audit().clone(),
            principals: Arc::clone(&context.principals),
            usage: UsageHistory::default(),
            context_locks: Mutex::default(),
        });
        let context = Arc::clone(context);
        StateDriver {
            context,
            state,
            resources,
            sandbox,
            requests,
            urgent_requests,
            sampler: None,
            retry_timer_at: 0,
        }
    }

    /// Registers the sandbox and starts its task. If another driver has its id already, that one's handle is returned.
    fn spawn(self) -> Arc<LongLivedSandbox> {
        let registered = self.context.registry.insert(&self.sandbox);
        if Arc::ptr_eq(&registered, &self.sandbox) {
            tokio::spawn(self.run());
        }
        registered
    }

    async fn run(mut self) {
        while self.state != LifecycleState::Gone {
            self.sample_while_running();
            if self.due_event().is_some() {
                self.handle_due_event().await;
            } else if let Some(request) = self.wait().await {
                self.serve(request).await;
            }
        }
    }

    /// Waits for a request, or returns `None` when something else may be due.
    async fn wait(&mut self) -> Option<DriverRequest> {
        let millis_left = self.next_timer().map_or(u64::MAX, |timer| timer.at.saturating_sub(now_millis()));
        // The wall clock may be set meanwhile, so no sleep is long.
        let sleep = Duration::from_millis(millis_left).min(scaled_timeout(60));
        let agent = self.resources.instance().map(|instance| instance.sandbox.agent.handle());
        tokio::select! {
            biased;
            request = self.urgent_requests.recv() => request,
            request = self.requests.recv() => request,
            () = tokio::time::sleep(sleep) => None,
            Some(()) = OptionFuture::from(agent.as_ref().map(AgentHandle::disconnected)) => None,
        }
    }

    fn next_timer(&self) -> Option<Timer> {
        // A sandbox must not time out while it waits for its turn to be stored.
        if self.context.launcher.stopping_since().is_some() {
            return None;
        }
        let record = self.resources.record();
        let timeout = |at| Timer { at, event: Event::TimedOut { auto_pause: record.pause_at_timeout() } };
        match self.state {
            LifecycleState::Running => Some(timeout(record.end_at)),
            LifecycleState::Evicted => Some(timeout(record.end_at.max(self.retry_timer_at))),
            _ => {
                let retention = record
                    .expires_at()
                    .map(|at| Timer { at: at.max(self.retry_timer_at), event: Event::RetentionEnded });
                let frozen_at = record.paused_at.filter(|_| self.state == LifecycleState::Frozen);
                let freeze = frozen_at.map(|at| Timer {
                    at: at + self.context.settings.max_lifetime_millis(),
                    event: Event::Unload,
                });
                retention.into_iter().chain(freeze).min_by_key(|timer| timer.at)
            }
        }
    }

    fn is_agent_lost(&self) -> bool {
        self.resources.instance().is_some_and(|instance| !instance.sandbox.agent.is_connected())
    }

    fn due_event(&self) -> Option<Event> {
        if self.is_agent_lost() {
            return Some(Event::AgentLost);
        }
        self.next_timer().filter(|timer| timer.at <= now_millis()).map(|timer| timer.event)
    }

    /// Serves the requests that are queued already, since one may have extended the timeout while the driver was busy.
    /// Later requests wait, so that no stream of requests can put a timer off for ever.
    async fn handle_due_event(&mut self) {
        for _ in 0..self.requests.len() {
            self.serve_urgent().await;
            if let Ok(request) = self.requests.try_recv() {
                self.serve(request).await;
            }
        }
        self.serve_urgent().await;
        if self.state != LifecycleState::Gone
            && let Some(event) = self.due_event()
        {
            self.drive_or_log(event).await;
        }
    }

    async fn drive_or_log(&mut self, event: Event) {
        if let Err(error) = self.drive(event).await {
            // A timer of a sandbox that another server on this home is running is that server's business.
            if error.code() != "in_use" {
                tracing::warn!("sandbox {}: {error}", self.sandbox.id);
            }
            self.retry_timer_at = now_millis() + millis(TIMER_RETRY);
        }
    }

    async fn serve_urgent(&mut self) {
        for _ in 0..self.urgent_requests.len() {
            if let Ok(request) = self.urgent_requests.try_recv() {
                self.serve(request).await;
            }
        }
    }

    async fn serve(&mut self, request: DriverRequest) {
        if matches!(request.event, Event::StoredCopyChanged) {
            self.reread_stored();
            return;
        }
        let is_obsolete = match request.event {
            // A caller who has hung up will retry, and would otherwise add a context twice.
            Event::Amend(
                Amendment::AddContext(_) | Amendment::RemoveContext(_) | Amendment::Retention(_),
            ) => request.reply.is_closed(),
            Event::StoredCopyGone => self.context.storage.paused.contains(&self.sandbox.id),
            _ => false,
        };
        if is_obsolete {
            return;
        }
        // A request must not be answered for an instance that has died.
        if self.is_agent_lost() {
            self.drive_or_log(Event::AgentLost).await;
        }
        let frees_instance = matches!(request.event, Event::Unload | Event::Evict { .. });
        let reply = self.drive(request.event).await;
        if frees_instance {
            self.sandbox.is_leaving.store(false, Ordering::Relaxed);
        }
        // The caller may have hung up.
        let _ = request.reply.send(reply);
    }

    /// Takes the state from the stored copy, unless this server holds the sandbox. A transition would first publish the
    /// outdated state again.
    fn reread_stored(&mut self) {
        if matches!(self.state, LifecycleState::Stored | LifecycleState::Suspended) {
            self.resources.reread_stored();
            self.state = self.resources.settled_state();
            self.publish();
        }
    }

    /// Handles `event` and all that follows from it, until the sandbox is at rest. Returns the first error, or else the
    /// first action's reply.
    async fn drive(&mut self, event: Event) -> Result<DriverReply, RuntimeError> {
        let Some(action) = self.apply(event)? else { return Ok(DriverReply::SameState) };
        let ActionResult { mut reply, mut event } = self.perform(action).await;
        while let Some(result_event) = event.take()
            && let Some(action) = self.apply(result_event)?
        {
            let follow_up = self.perform(action).await;
            match follow_up.reply {
                Err(error) if reply.is_ok() => reply = Err(error),
                Err(error) => tracing::error!("sandbox {}: {error}", self.sandbox.id),
                Ok(_) => {}
            }
            event = follow_up.event;
        }
        self.resources.release_lock_if_idle();
        self.publish();
        reply
    }

    /// Makes one transition, publishes it, and returns its action.
    fn apply(&mut self, event: Event) -> Result<Option<Action>, RuntimeError> {
        let Transition { next, action } =
            transition(self.state, event).map_err(|wrong_state| self.sandbox.refusal(wrong_state))?;
        self.state = next;
        self.publish();
        Ok(action)
    }

    fn publish(&self) {
        if self.state == LifecycleState::Gone {
            self.context.registry.remove(&self.sandbox);
        }
        self.sandbox.published.send_replace(view(self.state, &self.resources));
    }

    async fn perform(&mut self, action: Action) -> ActionResult {
        let result = match action {
            Action::Pause { keep, cause } => return self.pause(keep, cause).await,
            Action::Resume { timeout, keep } => return self.resume(timeout, keep).await,
            Action::Evict { reason, keep } => return self.evict(reason, keep).await,
            Action::Checkpoint(request) => return self.checkpoint(request).await,
            Action::Delete(reason) => return self.delete(reason).await,
            Action::DeleteIfExpired => return self.delete_if_expired().await,
            Action::GiveUp(reason) => return self.give_up(reason).await,
            Action::PauseStored { keep, is_forced } => {
                let reply = self.resources.pause_stored(keep, is_forced).map(reply_for_change);
                return self.settled(reply);
            }
            Action::AmendStored(amendment) => {
                let reply = self.resources.amend_stored(amendment).map(|()| DriverReply::SameState);
                return self.settled(reply);
            }
            Action::SetStoredTimeout(timeout) => {
                let reply = match self.resources.set_stored_timeout(timeout) {
                    Ok(false) => Err(self.sandbox.refusal(WrongState::Paused)),
                    result => result.map(|_| DriverReply::SameState),
                };
                return self.settled(reply);
            }
            Action::AmendRunning(amendment) => self.resources.amend_running(amendment).await,
            Action::Destroy(reason) => self.resources.destroy(reason).await,
            Action::SetTimeout(timeout) => {
                self.resources.set_timeout(timeout);
                self.resources.save_time_left();
                Ok(())
            }
            Action::ExtendTimeout(timeout) => {
                self.resources.extend_timeout(timeout);
                self.resources.save_time_left();
                Ok(())
            }
            Action::Release => {
                self.resources.release();
                Ok(())
            }
        };
        ActionResult { reply: result.map(|()| DriverReply::SameState), event: None }
    }

    async fn pause(&mut self, keep: Keep, cause: PauseCause) -> ActionResult {
        let Err(error) = self.try_pause(keep).await else { return self.settled(Ok(DriverReply::NewState)) };
        let was_suspended = matches!(self.state, LifecycleState::Pausing(_));
        let event = if was_suspended && !self.continue_instance().await {
            Event::AgentLost
        } else {
            Event::PauseFailed { has_time_left: self.resources.has_lifetime_left() }
        };
        if cause == PauseCause::Request {
            return ActionResult { reply: Err(error), event: Some(event) };
        }
        tracing::error!("sandbox {} could not be paused: {error}", self.sandbox.id);
        ActionResult { reply: Ok(DriverReply::SameState), event: Some(event) }
    }

    async fn try_pause(&mut self, keep: Keep) -> Result<(), RuntimeError> {
        let prepared = self.resources.prepare_pause()?;
        self.apply(Event::PauseBegan)?;
        self.sandbox.usage.excuse();
        self.resources.pause(prepared, keep).await
    }

    async fn resume(&mut self, timeout: Option<Duration>, keep: Keep) -> ActionResult {
        let reply = self.resources.resume(timeout, keep).await.map(reply_for_change);
        if !self.resources.is_running() {
            return self.settled(reply);
        }
        self.watch_memory();
        self.sandbox.usage.end_excuse();
        ActionResult { reply, event: Some(Event::Resumed) }
    }

    /// Has the memory monitor ask this driver for the instance's memory, where it would otherwise destroy the instance.
    fn watch_memory(&self) {
        if let Some(instance) = self.resources.instance() {
            let sandbox = Arc::downgrade(&self.sandbox);
            self.context.launcher.memory_monitor().ask_first(&instance.sandbox.agent.handle(), sandbox);
        }
    }

    async fn evict(&mut self, reason: EndReason, keep: Keep) -> ActionResult {
        self.sandbox.usage.excuse();
        let evicted = self.resources.evict(reason, keep).await;
        if let Ok(Some(error)) | Err(error) = &evicted {
            tracing::error!("sandbox {} could not be stored: {error}", self.sandbox.id);
        }
        let reply = match evicted {
            Ok(loss) => return self.settled(loss.map_or(Ok(DriverReply::NewState), Err)),
            Err(error) => Err(error),
        };
        if reason == EndReason::HostMemory {
            METRICS.sandboxes_lost.get_or_create(&labels([("cause", &"host_memory")])).inc();
        }
        // Its shares can be written back only if its agent runs.
        if self.resources.instance().is_some_and(|instance| !instance.spec.policy.shares.is_empty()) {
            let _ = self.resources.continue_instance().await;
        }
        ActionResult { reply, event: Some(Event::Abandoned(reason)) }
    }

    async fn give_up(&mut self, reason: EndReason) -> ActionResult {
        if !self.resources.has_copy() {
            return deleted(reason);
        }
        self.resources.fall_back(reason).await;
        self.settled(Ok(DriverReply::NewState))
    }

    async fn checkpoint(&mut self, request: CheckpointRequest) -> ActionResult {
        let prepared = match self.resources.prepare_checkpoint(request).await {
            Ok(prepared) => prepared,
            Err(error) => return ActionResult { reply: Err(error), event: Some(Event::Continued) },
        };
        self.sandbox.usage.excuse();
        let taken = self.resources.checkpoint(prepared).await;
        let event = if self.continue_instance().await { Event::Continued } else { Event::AgentLost };
        let reply =
            taken.map(|(checkpoint, record)| DriverReply::Checkpoint(checkpoint.into(), record.into()));
        ActionResult { reply, event: Some(event) }
    }

    /// Lets the instance run on after a checkpoint, and returns whether it does.
    async fn continue_instance(&mut self) -> bool {
        let result = self.resources.continue_instance().await;
        self.sandbox.usage.end_excuse();
        result.inspect_err(|error| tracing::error!("sandbox {} is lost: {error:#}", self.sandbox.id)).is_ok()
    }

    async fn delete(&mut self, reason: EndReason) -> ActionResult {
        let Err(error) = self.resources.delete_stored().await else { return deleted(reason) };
        if !self.resources.is_running() {
            return self.settled(Err(error));
        }
        // A kill that fails can be repeated. Otherwise the instance goes now, and the copy when that is tried again.
        let event = if reason == EndReason::Killed { Event::Continued } else { Event::Abandoned(reason) };
        ActionResult { reply: Err(error), event: Some(event) }
    }

    async fn delete_if_expired(&mut self) -> ActionResult {
        match self.resources.delete_stored_if_expired().await {
            Ok(true) => deleted(EndReason::RetentionEnded),
            Err(RuntimeError::NotFound(..)) => {
                ActionResult { reply: Ok(DriverReply::NewState), event: Some(Event::StoredCopyGone) }
            }
            result => self.settled(result.map(|_| DriverReply::SameState)),
        }
    }

    fn settled(&self, reply: Result<DriverReply, RuntimeError>) -> ActionResult {
        ActionResult { reply, event: Some(Event::Settled(self.resources.settled_state())) }
    }

    /// Starts the usage sampler if the sandbox is running, and stops it otherwise.
    fn sample_while_running(&mut self) {
        if self.state != LifecycleState::Running {
            self.sampler = None;
        } else if self.sampler.is_none() {
            self.sampler.insert(JoinSet::new()).spawn(sample_usage(Arc::clone(&self.sandbox)));
        }
    }
}

impl Drop for StateDriver {
    /// A driver that never ran, or that panicked, leaves no handle that claims to be alive.
    fn drop(&mut self) {
        self.state = LifecycleState::Gone;
        self.publish();
    }
}

fn reply_for_change(has_changed: bool) -> DriverReply {
    if has_changed { DriverReply::NewState } else { DriverReply::SameState }
}

fn deleted(reason: EndReason) -> ActionResult {
    ActionResult { reply: Ok(DriverReply::NewState), event: Some(Event::Deleted(reason)) }
}

/// Returns what callers are to see of a sandbox in `state`.
fn view(state: LifecycleState, resources: &SandboxResources) -> Published {
    let instance = resources.instance().filter(|_| state.takes_calls());
    Published {
        state,
        record: Arc::clone(resources.record()),
        connection: instance.map(|instance| instance.connection()),
        has_copy: resources.has_copy()
            || matches!(state, LifecycleState::Pausing(_) | LifecycleState::Evicting),
    }
}

/// Samples the sandbox's usage for ever. If the agent stops answering, it ends the connection, which the state driver
/// then sees as a lost agent.
async fn sample_usage(sandbox: Arc<LongLivedSandbox>) {
    loop {
        tokio::time::sleep(SAMPLE_INTERVAL).await;
        let Some(connection) = sandbox.connection() else { continue };
        sandbox.usage.sample_or_count_silence(&connection).await;
        if sandbox.usage.is_unresponsive() {
            tracing::warn!("sandbox {} has stopped answering, and is given up", sandbox.id);
            METRICS.sandboxes_lost.get_or_create(&labels([("cause", &"mute")])).inc();
            connection.disconnect("it stopped answering");
        }
    }
}
