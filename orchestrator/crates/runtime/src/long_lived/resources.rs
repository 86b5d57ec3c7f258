//! What a state driver owns of its sandbox, and the work of each action on that.
//!
//! Nothing here knows the sandbox's state. The driver calls each method only in the states where it applies.

use std::sync::Arc;
use std::time::Duration;

use flashpan_backend::{CheckpointSupport, Keep, run_blocking};
use flashpan_types::policy::{InvalidRequest, NetworkPolicy, quote};
use serde_json::json;
use tempfile::TempDir;

use super::audit::SandboxAudit;
use super::checkpoint::Checkpoint;
use super::clock::{millis, now_millis};
use super::context::DriverContext;
use super::instance::Instance;
use super::interpreter_context::MAX_CONTEXTS;
use super::launcher::Origin;
use super::plan::{EgressRules, InstanceSpec, RequestedSandbox};
use super::record::SandboxRecord;
use super::state::{Amendment, CheckpointPurpose, CheckpointRequest, EndReason, ReportedState};
use super::store::{StoreLock, StoredSandbox};
use crate::error::RuntimeError;

/// `SandboxResources` holds one long-lived sandbox's record, its instance and the lock on its stored copy.
///
/// A running sandbox has an instance, a frozen one has both an instance and the lock, and a stored one has neither.
#[derive(Debug)]
pub struct SandboxResources {
    context: Arc<DriverContext>,
    audit: SandboxAudit,
    /// It is shared with those who have read it, and copied when it changes.
    record: Arc<SandboxRecord>,
    instance: Option<Instance>,
    lock: Option<StoreLock>,
    /// The end of the maximum lifetime, past which no timeout can be set.
    lifetime_ends_at: u64,
}

/// A `PreparedPause` is the room for a pause, in the cache and in the home.
#[derive(Debug)]
pub struct PreparedPause {
    lock: StoreLock,
    dir: TempDir,
}

/// A `PreparedCheckpoint` is the room in the cache for a checkpoint, and what the checkpoint will keep.
#[derive(Debug)]
pub struct PreparedCheckpoint {
    keep: Keep,
    dir: TempDir,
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
        let mut resources = SandboxResources::stored(context, record);
        resources.audit.record("create", fields)?;
        resources.begin_running(instance, timeout);
        Ok(resources)
    }

    /// Returns the resources of a sandbox that has no instance.
    pub fn stored(context: &Arc<DriverContext>, record: SandboxRecord) -> SandboxResources {
        SandboxResources {
            context: Arc::clone(context),
            audit: SandboxAudit::new(&context.log, &record),
            record: Arc::new(record),
            instance: None,
            lock: None,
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

    fn begin_running(&mut self, instance: Instance, timeout: Duration) {
        self.instance = Some(instance);
        self.lifetime_ends_at = now_millis() + self.context.settings.max_lifetime_millis();
        self.record_mut().paused_at = None;
        self.set_timeout(timeout);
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

    /// Returns the instance, or why it cannot be checkpointed.
    fn checkpointable(&self) -> Result<&Instance, RuntimeError> {
        let instance = self.instance.as_ref().ok_or_else(|| not_found(&self.record))?;
        if !instance.spec.policy.shares.is_empty() {
            return Err(cannot_keep(
                "a sandbox with shares cannot be paused, forked or saved; copy the files in instead",
            ));
        }
        if instance.checkpoint_support() == CheckpointSupport::Unsupported {
            return Err(cannot_keep(
                "under an OCI runtime a sandbox cannot be paused, forked or saved; use tier vm",
            ));
        }
        Ok(instance)
    }

    /// Checks that the sandbox can be paused and that there is room for it. The sandbox is not disturbed.
    pub fn prepare_pause(&self) -> Result<PreparedPause, RuntimeError> {
        let instance = self.checkpointable()?;
        let DriverContext { storage, registry, principals, .. } = &*self.context;
        let count_paused = || {
            let owned = registry.owned_by(&self.record.owner);
            owned.iter().filter(|sandbox| sandbox.state() == ReportedState::Paused).count()
        };
        // A sandbox whose owner has become unknown is still stored, so that its work is there when the keys are restored.
        if let Ok(owner) = principals.resolve(&self.record.owner) {
            storage.check_quota(&owner, count_paused)?;
        }
        let lock = storage.paused.begin(&self.record.id)?;
        let dir = storage.make_checkpoint_dir(instance.sandbox.checkpoint_size_mib())?;
        Ok(PreparedPause { lock, dir })
    }

    /// Checkpoints the instance and stores the checkpoint. The instance is then dropped, unless its memory is to be
    /// kept and the checkpoint cannot hold it.
    ///
    /// After a failure the instance is suspended until [`SandboxResources::continue_instance`].
    pub async fn pause(&mut self, prepared: PreparedPause, keep: Keep) -> Result<(), RuntimeError> {
        let PreparedPause { mut lock, dir } = prepared;
        let instance = self.instance.as_mut().ok_or_else(|| not_found(&self.record))?;
        let can_store_memory = instance.checkpoint_support() == CheckpointSupport::FilesAndMemory;
        let mut record = SandboxRecord::clone(&self.record);
        record.paused_at = Some(now_millis());
        record.end_at = now_millis();
        record.granted.memory_kept = keep.has_memory() && can_store_memory;
        let storing = async {
            let checkpoint = instance.checkpoint(dir, keep).await?;
            self.context.storage.store(&checkpoint, &mut lock, record.clone(), None).await
        };
        storing.await.map_err(|error| RuntimeError::SandboxFailed(error.context("pausing it")))?;

        instance.proxy.disconnect();
        record.granted.memory_kept = keep.has_memory();
        self.record = Arc::new(record);
        if keep.has_memory() && !can_store_memory {
            self.lock = Some(lock);
        } else {
            self.instance = None;
        }
        self.audit.record_best_effort("pause", json!({"memory_kept": keep.has_memory()}));
        Ok(())
    }

    /// Decides what a checkpoint will keep, and makes room for it. The sandbox is not disturbed.
    ///
    /// A backend that keeps only files refuses a request for memory. It also refuses to fork a sandbox that has commands
    /// running, unless the caller has asked for the files alone.
    pub async fn prepare_checkpoint(
        &self,
        request: CheckpointRequest,
    ) -> Result<PreparedCheckpoint, RuntimeError> {
        let instance = self.checkpointable()?;
        let keep = if instance.checkpoint_support() == CheckpointSupport::FilesAndMemory {
            request.keep.unwrap_or(Keep::FilesAndMemory)
        } else {
            let needs_memory = match request.keep {
                Some(keep) => keep.has_memory(),
                None => request.purpose == CheckpointPurpose::Fork && !instance.is_known_idle().await,
            };
            if needs_memory {
                return Err(cannot_keep(
                    "tier container keeps files, but not memory or running processes; pass `memory: false`, or use tier vm",
                ));
            }
            Keep::Files
        };
        let dir = self.context.storage.make_checkpoint_dir(instance.sandbox.checkpoint_size_mib())?;
        Ok(PreparedCheckpoint { keep, dir })
    }

    /// Returns a checkpoint of the instance, and the record that goes with it.
    ///
    /// Whether or not this fails, the instance is suspended until [`SandboxResources::continue_instance`].
    pub async fn checkpoint(
        &mut self,
        prepared: PreparedCheckpoint,
    ) -> Result<(Checkpoint, SandboxRecord), RuntimeError> {
        let PreparedCheckpoint { keep, dir } = prepared;
        let instance = self.instance.as_mut().ok_or_else(|| not_found(&self.record))?;
        let taken = instance.checkpoint(dir, keep).await;
        let checkpoint = taken.map_err(|error| RuntimeError::SandboxFailed(error.context("saving it")))?;
        let mut record = SandboxRecord::clone(&self.record);
        record.granted.memory_kept = keep.has_memory();
        Ok((checkpoint, record))
    }

    /// Lets the instance run on after a checkpoint.
    pub async fn continue_instance(&mut self) -> anyhow::Result<()> {
        match &mut self.instance {
            Some(instance) => instance.resume().await,
            None => Ok(()),
        }
    }

    /// Thaws the frozen instance, or starts a new one from the stored copy, and then deletes the stored copy.
    pub async fn resume(&mut self, timeout: Duration, keep: Keep) -> Result<(), RuntimeError> {
        let current_spec = match &self.instance {
            Some(frozen) => Some(self.context.launcher.spec_for_restore(&self.record, &frozen.image)?),
            None => None,
        };
        let mut stored = self.read_stored()?;
        let instance = match self.take_frozen(&stored.record, current_spec, keep) {
            Some((mut instance, network)) => {
                instance.thaw(network).await?;
                stored.record.granted.memory_kept = true;
                instance
            }
            None => self.restore(&mut stored, keep).await?,
        };
        self.audit.record("resume", instance.describe(&stored.record))?;
        self.delete_stored()?;
        self.record = Arc::new(stored.record);
        self.begin_running(instance, timeout);
        Ok(())
    }

    /// Takes the frozen instance, and returns it with the network rules that hold now. It is dropped instead if its
    /// memory is not wanted, if it has died, or if it has more than `current_spec` would give it.
    fn take_frozen(
        &mut self,
        stored: &SandboxRecord,
        current_spec: Option<InstanceSpec>,
        keep: Keep,
    ) -> Option<(Instance, NetworkPolicy)> {
        let instance = self.instance.take()?;
        // Should the resume fail, only the stored files are left.
        self.record_mut().granted.memory_kept = false;
        let spec = current_spec?;
        let can_thaw =
            keep.has_memory() && instance.sandbox.agent.is_connected() && stored.granted.are_within(&spec);
        can_thaw.then_some((instance, spec.policy.network))
    }

    /// Starts an instance from the stored copy, and brings `stored`'s record up to date with it.
    async fn restore(&self, stored: &mut StoredSandbox, keep: Keep) -> Result<Instance, RuntimeError> {
        let DriverContext { storage, launcher, .. } = &*self.context;
        let checkpoint = storage
            .load(stored, &storage.paused.dir_of(&self.record.id))
            .await
            .map_err(RuntimeError::SandboxFailed)?;
        let wants_memory = keep.has_memory() && stored.record.granted.memory_kept;
        stored.record.granted.memory_kept = wants_memory;
        let instance = launcher.launch(&mut stored.record, Origin::Checkpoint(&checkpoint)).await?;
        if wants_memory && !stored.record.granted.memory_kept {
            tracing::warn!(
                "sandbox {} starts on its files alone: the host, Firecracker or its ceilings have changed",
                self.record.id
            );
        }
        Ok(instance)
    }

    /// Takes the lock on the stored copy out of `self`, or else acquires it.
    fn take_lock(&mut self) -> Result<StoreLock, RuntimeError> {
        match self.lock.take() {
            Some(lock) => Ok(lock),
            None => self.context.storage.paused.lock(&self.record.id),
        }
    }

    /// Locks the stored copy and reads it, since another server on this home may have changed it.
    fn read_stored(&mut self) -> Result<StoredSandbox, RuntimeError> {
        self.lock = Some(self.take_lock()?);
        let stored =
            self.context.storage.paused.read(&self.record.id).map_err(RuntimeError::SandboxFailed)?;
        stored.ok_or_else(|| not_found(&self.record))
    }

    /// Lets other servers on this home have the stored copy, unless this server holds its frozen instance.
    pub fn release_lock_unless_frozen(&mut self) {
        if self.instance.is_none() {
            self.lock = None;
        }
    }

    /// Deletes the stored copy.
    pub fn delete_stored(&mut self) -> Result<(), RuntimeError> {
        let lock = self.take_lock()?;
        run_blocking(|| lock.delete()).map_err(RuntimeError::SandboxFailed)
    }

    /// Deletes the stored copy if its retention has ended, and returns whether it had. Another server on this home may
    /// have changed the retention, or paused the sandbox anew.
    pub fn delete_stored_if_expired(&mut self) -> Result<bool, RuntimeError> {
        let stored = self.read_stored()?.record;
        let record = self.record_mut();
        record.paused_at = stored.paused_at;
        record.lifecycle = stored.lifecycle;
        let is_expired = record.expires_at().is_some_and(|at| at <= now_millis());
        if is_expired {
            self.delete_stored()?;
        }
        Ok(is_expired)
    }

    /// Drops the frozen instance, if there is one, and releases the stored copy.
    pub fn unload(&mut self) {
        if self.instance.take().is_some() {
            self.record_mut().granted.memory_kept = false;
        }
        self.lock = None;
    }

    /// Writes the shares back, destroys the instance, and records the end. It fails if a change to a share was lost.
    pub async fn destroy(&mut self, reason: EndReason) -> Result<(), RuntimeError> {
        let written_back = match self.instance.take() {
            Some(instance) => instance.write_back_shares().await,
            None => Ok(Vec::new()),
        };
        let denials = written_back.as_ref().map_or(0, Vec::len);
        self.audit.record_best_effort(reason.audit_event(), json!({"denials": denials}));
        let denials = written_back.map_err(RuntimeError::SandboxFailed)?;
        let Some(denial) = denials.first() else { return Ok(()) };
        let message =
            format!("it has ended, but {} did not come back: {}", quote(&denial.target), denial.message);
        Err(RuntimeError::Conflict("share_refused", message))
    }

    /// Changes the record of a running sandbox. New network rules hold at once.
    pub async fn amend_running(&mut self, amendment: Amendment) -> Result<(), RuntimeError> {
        let change = match amendment {
            Amendment::Network(egress) => {
                let (requested, network) = self.resolve_network(egress)?;
                if let Some(instance) = &mut self.instance {
                    instance.apply_network(network).await?;
                }
                self.requested_change(requested)
            }
            other => self.prepare_change(other)?,
        };
        change(self.record_mut());
        Ok(())
    }

    /// Changes the record and the stored copy of a paused sandbox.
    pub fn amend_paused(&mut self, amendment: Amendment) -> Result<(), RuntimeError> {
        let change = self.prepare_change(amendment)?;
        let mut stored = self.read_stored()?;
        change(&mut stored.record);
        if let Some(lock) = &self.lock {
            run_blocking(|| lock.write(&stored)).map_err(RuntimeError::SandboxFailed)?;
        }
        change(self.record_mut());
        Ok(())
    }

    /// Checks an amendment, and returns what it does to a record. It does not touch the instance's connections.
    fn prepare_change(&mut self, amendment: Amendment) -> Result<RecordChange, RuntimeError> {
        Ok(match amendment {
            Amendment::Retention(seconds) => Box::new(move |record| record.lifecycle.retention = seconds),
            Amendment::AddContext(_) if self.record.contexts.len() >= MAX_CONTEXTS => {
                let message = format!("the sandbox has {MAX_CONTEXTS} contexts already; remove one");
                return Err(InvalidRequest::new("too_many", message).into());
            }
            Amendment::AddContext(context) => Box::new(move |record| record.contexts.push(context.clone())),
            Amendment::RemoveContext(id) => {
                Box::new(move |record| record.contexts.retain(|context| context.id != id))
            }
            Amendment::Network(egress) => {
                let (requested, network) = self.resolve_network(egress)?;
                if let Some(frozen) = &mut self.instance {
                    frozen.set_network_rules(network);
                }
                self.requested_change(requested)
            }
        })
    }

    /// Returns the request with new network rules, and what they come to under the owner's ceilings. It records the
    /// result in the audit log.
    fn resolve_network(
        &self,
        egress: EgressRules,
    ) -> Result<(RequestedSandbox, NetworkPolicy), RuntimeError> {
        let requested = self.record.requested.clone().with_egress(egress);
        let owner = self.context.principals.resolve(&self.record.owner)?;
        let network = requested.resolve(&owner.rules()?.constraints)?.policy.network;
        self.audit.record("network", json!({"network": network}))?;
        Ok((requested, network))
    }

    /// Returns the change that stores `requested` in a record, and the controls that the instance now has enforced.
    fn requested_change(&self, requested: RequestedSandbox) -> RecordChange {
        let enforced = match &self.instance {
            Some(instance) => instance.enforced_names(&self.record),
            None => self.record.granted.enforced.clone(),
        };
        Box::new(move |record| {
            record.requested = requested.clone();
            record.granted.enforced = enforced.clone();
        })
    }
}

/// A `RecordChange` is made to the record in memory and, if the sandbox is paused, to the stored one.
type RecordChange = Box<dyn Fn(&mut SandboxRecord)>;

fn not_found(record: &SandboxRecord) -> RuntimeError {
    RuntimeError::NotFound("sandbox", quote(&record.id))
}

fn cannot_keep(message: &str) -> RuntimeError {
    InvalidRequest::new("cannot_keep", message).into()
}
