//! What a state driver owns of its sandbox, and the work of each action on that.
//!
//! Nothing here knows the sandbox's state. The driver calls each method only in the states where it applies.

mod amend;
mod copy;
mod save;

use std::sync::Arc;
use std::time::Duration;

use flashpan_types::policy::{Denial, quote};
use serde_json::json;

use super::audit::SandboxAudit;
use super::clock::{millis, now_millis};
use super::context::DriverContext;
use super::instance::Instance;
use super::launcher::Origin;
use super::record::SandboxRecord;
use super::state::{EndReason, LifecycleState};
use super::store::{StoreLock, TimeLeft};
use crate::error::RuntimeError;
use crate::shares;

/// `SandboxResources` holds one long-lived sandbox's record, its instance and the lock on its stored copy.
///
/// The lock is held for as long as the sandbox is running, frozen or evicted, so that no other server on this home
/// starts it a second time. A sandbox that has neither an instance nor the lock is stored, and open to any server.
#[derive(Debug)]
pub struct SandboxResources {
    context: Arc<DriverContext>,
    audit: SandboxAudit,
    /// It is shared with those who have read it, and copied when it changes.
    record: Arc<SandboxRecord>,
    instance: Option<Instance>,
    lock: Option<StoreLock>,
    /// Whether the sandbox's timeout is counting down in this server.
    keeps_time: bool,
    /// The end of the maximum lifetime, past which no timeout can be set.
    lifetime_ends_at: u64,
}

impl SandboxResources {
    /// Starts the first instance of a new sandbox, and records its creation.
    pub async fn launch(
        context: &Arc<DriverContext>,
        mut record: SandboxRecord,
        origin: Origin<'_>,
        timeout: Duration,
    ) -> Result<SandboxResources, RuntimeError> {
        let instance = context.launcher.launch(&mut record, origin).await?;
        let mut fields = instance.describe(&record);
        fields["id"] = json!(record.id);
        fields["template"] = json!(record.template);
        let mut resources = SandboxResources::new(context, record);
        resources.audit.record("create", fields)?;
        resources.begin_running(instance);
        resources.begin_lifetime(timeout);
        Ok(resources)
    }

    fn new(context: &Arc<DriverContext>, record: SandboxRecord) -> SandboxResources {
        SandboxResources {
            context: Arc::clone(context),
            audit: SandboxAudit::new(&context.log, &record),
            record: Arc::new(record),
            instance: None,
            lock: None,
            keeps_time: false,
            lifetime_ends_at: 0,
        }
    }

    /// Returns the sandbox's record.
    pub fn record(&self) -> &Arc<SandboxRecord> {
        &self.record
    }

    /// Returns the writer of the sandbox's audit events.
    pub fn audit(&self) -> &SandboxAudit {
        &self.audit
    }

    /// Returns the instance, if the sandbox is running or frozen.
    pub fn instance(&self) -> Option<&Instance> {
        self.instance.as_ref()
    }

    fn record_mut(&mut self) -> &mut SandboxRecord {
        Arc::make_mut(&mut self.record)
    }

    /// Returns whether the sandbox has a stored copy.
    pub fn has_copy(&self) -> bool {
        self.lock.is_some() || (self.instance.is_none() && !self.keeps_time)
    }

    /// Returns the state that matches what a sandbox has, given that it has no running instance.
    pub fn settled_state(&self) -> LifecycleState {
        match (self.record.paused_at, &self.instance) {
            (Some(_), Some(_)) => LifecycleState::Frozen,
            (Some(_), None) => LifecycleState::Stored,
            (None, _) if self.keeps_time => LifecycleState::Evicted,
            (None, _) => LifecycleState::Suspended,
        }
    }

    /// Returns whether the sandbox has an instance that is not frozen.
    pub fn is_running(&self) -> bool {
        self.instance.is_some() && self.record.paused_at.is_none()
    }

    fn begin_running(&mut self, instance: Instance) {
        self.instance = Some(instance);
        self.keeps_time = true;
        self.record_mut().paused_at = None;
    }

    fn begin_lifetime(&mut self, timeout: Duration) {
        self.lifetime_ends_at = now_millis() + self.context.settings.max_lifetime_millis();
        self.set_timeout(timeout);
    }

    /// Returns the time that the sandbox has left. The time that a server takes to stop is not counted against it.
    fn time_left(&self) -> TimeLeft {
        let now = self.context.launcher.stopping_since().unwrap_or_else(now_millis);
        TimeLeft {
            timeout_ms: self.record.end_at.saturating_sub(now),
            lifetime_ms: self.lifetime_ends_at.saturating_sub(now),
        }
    }

    /// Gives the sandbox the time that it had left when it was suspended, from now on.
    fn restore_time(&mut self, left: TimeLeft) {
        self.lifetime_ends_at =
            now_millis() + left.lifetime_ms.min(self.context.settings.max_lifetime_millis());
        self.set_timeout(Duration::from_millis(left.timeout_ms));
    }

    /// Makes the sandbox time out `timeout` from now, or at the end of its maximum lifetime if that is sooner.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.record_mut().end_at = self.lifetime_ends_at.min(now_millis() + millis(timeout));
    }

    /// Sets the timeout, unless that would shorten the time that is left.
    pub fn extend_timeout(&mut self, timeout: Duration) {
        if now_millis() + millis(timeout) > self.record.end_at {
            self.set_timeout(timeout);
        }
    }

    /// Returns whether the maximum lifetime has yet to end.
    pub fn has_lifetime_left(&self) -> bool {
        self.lifetime_ends_at > now_millis()
    }

    /// Writes the shares back, destroys the instance, and records the end. It fails if a change to a share was lost, or
    /// is in conflict.
    pub async fn destroy(&mut self, reason: EndReason) -> Result<(), RuntimeError> {
        let written_back = match self.instance.take() {
            Some(instance) => instance.write_back_shares().await,
            None => Ok(Vec::new()),
        };
        let denials = written_back.as_ref().map_or(0, Vec::len);
        self.audit.record_best_effort(reason.audit_event(), json!({"denials": denials}));
        let denials = written_back.map_err(RuntimeError::SandboxFailed)?;
        self.record_share_denials(&denials);
        shares::ending_error(&denials).map_or(Ok(()), Err)
    }

    /// Records what a write-back could not simply write. The owner can fetch the record, which matters when no
    /// request was there to be told.
    fn record_share_denials(&self, denials: &[Denial]) {
        if !denials.is_empty() {
            let fields = json!({"share_denials": shares::audit_entries(denials)});
            self.audit.record_best_effort("write_back", fields);
        }
    }
}

fn not_found(record: &SandboxRecord) -> RuntimeError {
    RuntimeError::NotFound("sandbox", quote(&record.id))
}
