//! Saving a running instance: for a pause, an eviction, a snapshot or a fork.

use std::sync::Arc;

use anyhow::anyhow;
use flashpan_backend::{CheckpointSupport, Keep, run_blocking};
use flashpan_types::policy::InvalidRequest;
use serde_json::json;
use tempfile::TempDir;

use super::{SandboxResources, not_found};
use crate::error::RuntimeError;
use crate::long_lived::checkpoint::Checkpoint;
use crate::long_lived::context::DriverContext;
use crate::long_lived::instance::Instance;
use crate::long_lived::record::SandboxRecord;
use crate::long_lived::state::{CheckpointPurpose, CheckpointRequest, EndReason};
use crate::long_lived::storage::NewEntry;
use crate::long_lived::store::{StoreLock, TimeLeft};

/// A `PreparedCopy` is the room for a new stored copy, in the cache and in the home.
#[derive(Debug)]
pub struct PreparedCopy {
    lock: StoreLock,
    dir: TempDir,
    /// Whether the instance is dropped as soon as its checkpoint is written, rather than once that is durable.
    frees_memory_early: bool,
}

/// A `PreparedCheckpoint` is the room in the cache for a checkpoint, and what the checkpoint will keep.
#[derive(Debug)]
pub struct PreparedCheckpoint {
    keep: Keep,
    dir: TempDir,
}

impl SandboxResources {
    /// Returns the instance, or why it cannot be checkpointed.
    fn checkpointable(&self) -> Result<&Instance, RuntimeError> {
        let instance = self.instance.as_ref().ok_or_else(|| not_found(&self.record))?;
        if instance.checkpoint_support() == CheckpointSupport::Unsupported {
            return Err(cannot_keep(
                "under an OCI runtime a sandbox cannot be paused, forked or saved; use tier vm",
            ));
        }
        Ok(instance)
    }

    /// Returns the instance, or why its owner cannot have it checkpointed.
    fn copyable(&self) -> Result<&Instance, RuntimeError> {
        let instance = self.checkpointable()?;
        if !instance.spec.policy.shares.is_empty() {
            return Err(cannot_keep_shares());
        }
        Ok(instance)
    }

    /// Refuses a first stored copy if the store, or the owner's share of it, is `allowance` beyond its limit. A copy
    /// that takes the place of another is never refused.
    fn check_quotas(&self, allowance: usize) -> Result<(), RuntimeError> {
        if self.has_copy() {
            return Ok(());
        }
        let DriverContext { storage, registry, principals, .. } = &*self.context;
        let count_stored = || {
            let owned = registry.owned_by(&self.record.owner);
            let others = owned.iter().filter(|sandbox| sandbox.id != self.record.id && sandbox.has_copy());
            others.count().saturating_sub(allowance)
        };
        // A sandbox whose owner has become unknown is still stored, so that its work is there when the keys are restored.
        if let Ok(owner) = principals.resolve(&self.record.owner) {
            // A refusal of a pause that nobody asked for would lose work, so other keys' entries do not count then.
            let total = if allowance == 0 { storage.paused.ids().len() } else { 0 };
            storage.check_quota(&owner, total, count_stored)?;
        }
        storage.paused.check_room(allowance)
    }

    fn prepare_copy(&self, size_mib: u32, may_use_spare_disk: bool) -> Result<PreparedCopy, RuntimeError> {
        let dir = self.context.storage.make_checkpoint_dir(size_mib, may_use_spare_disk)?;
        Ok(PreparedCopy {
            lock: self.context.storage.paused.begin(&self.record.id)?,
            dir,
            frees_memory_early: false,
        })
    }

    /// Checks that the sandbox can be paused and that there is room for it. The sandbox is not disturbed.
    pub fn prepare_pause(&self) -> Result<PreparedCopy, RuntimeError> {
        let instance = self.copyable()?;
        self.check_quotas(0)?;
        self.prepare_copy(instance.sandbox.checkpoint_size_mib(), false)
    }

    /// Checkpoints the instance, and makes that the stored copy. A failure leaves the older copy as it was.
    ///
    /// Either way the instance is suspended until [`SandboxResources::continue_instance`].
    async fn store_copy(
        &mut self,
        prepared: PreparedCopy,
        mut record: SandboxRecord,
        time_left: Option<TimeLeft>,
        keep: Keep,
    ) -> anyhow::Result<()> {
        let PreparedCopy { mut lock, dir, frees_memory_early } = prepared;
        let instance = self.instance.as_mut().ok_or_else(|| not_found(&self.record))?;
        record.granted.memory_kept = keep.has_memory() && instance.can_store_memory();
        let checkpoint = instance.checkpoint(dir, keep).await?;
        if frees_memory_early {
            self.drop_evicted(EndReason::HostMemory).await;
        }
        let entry = NewEntry { record: record.clone(), name: None, time_left };
        self.context.storage.store(&checkpoint, entry, &mut lock, self.lock.as_mut()).await?;
        if let Some(instance) = &mut self.instance {
            instance.proxy.disconnect();
        }
        self.record = Arc::new(record);
        let replaced = self.lock.replace(lock);
        run_blocking(|| drop(replaced));
        Ok(())
    }

    /// Stores the sandbox as paused. The instance is then dropped, unless its memory is to be kept and the checkpoint
    /// cannot hold it.
    ///
    /// After a failure the instance is suspended until [`SandboxResources::continue_instance`].
    pub async fn pause(&mut self, prepared: PreparedCopy, keep: Keep) -> Result<(), RuntimeError> {
        let mut record = SandboxRecord::clone(&self.record);
        record.mark_paused(keep);
        let stored = self.store_copy(prepared, record, None, keep).await;
        stored.map_err(|error| RuntimeError::SandboxFailed(error.context("pausing it")))?;

        self.keeps_time = false;
        if self.record.granted.memory_kept || !keep.has_memory() {
            self.instance = None;
        }
        self.record_mut().granted.memory_kept = keep.has_memory();
        self.audit.record_best_effort("pause", json!({"memory_kept": keep.has_memory()}));
        Ok(())
    }

    /// Stores the sandbox as suspended, and drops its instance. If that fails, the files alone are tried.
    ///
    /// An error means that nothing was stored. If only the processes were lost, the result says why.
    pub async fn evict(
        &mut self,
        reason: EndReason,
        keep: Keep,
    ) -> Result<Option<RuntimeError>, RuntimeError> {
        let instance = self.checkpointable()?;
        let wants_memory = keep.has_memory() && instance.can_store_memory();
        let size_mib = if wants_memory { instance.sandbox.checkpoint_size_mib() } else { 0 };
        // Making the checkpoint durable can take long, and a host that is short of memory cannot wait. Only an instance can
        // write shares back, should that step fail.
        let frees_memory_early = reason == EndReason::HostMemory && instance.spec.policy.shares.is_empty();
        // A stop or a revocation happens once, but a key could cause one shortage of memory after another.
        if reason == EndReason::HostMemory {
            self.check_quotas(self.context.settings.max_running.into())?;
            self.context.storage.check_on_disk()?;
        }
        let may_use_spare_disk = reason == EndReason::Shutdown;
        let record = SandboxRecord::clone(&self.record);
        let time_left = Some(self.time_left());

        let mut first_error = None;
        match self.prepare_copy(size_mib, may_use_spare_disk) {
            Ok(prepared) => {
                let prepared = PreparedCopy { frees_memory_early, ..prepared };
                if let Err(error) = self.store_copy(prepared, record.clone(), time_left, keep).await {
                    if self.instance.is_none() || self.continue_instance().await.is_err() {
                        return Err(RuntimeError::SandboxFailed(error));
                    }
                    first_error = Some(error);
                }
            }
            Err(error) => first_error = Some(error.into()),
        }
        if first_error.is_some() {
            let prepared = PreparedCopy { frees_memory_early, ..self.prepare_copy(0, may_use_spare_disk)? };
            self.store_copy(prepared, record, time_left, Keep::Files)
                .await
                .map_err(RuntimeError::SandboxFailed)?;
        }

        let memory_kept = self.record.granted.memory_kept;
        let cause = if reason == EndReason::HostMemory { "host_memory" } else { reason.audit_event() };
        self.audit.record_best_effort("suspend", json!({"cause": cause, "memory_kept": memory_kept}));
        self.drop_evicted(reason).await;
        let explain = |error| RuntimeError::SandboxFailed(anyhow!("only its files were stored: {error:#}"));
        Ok(first_error.filter(|_| wants_memory).map(explain))
    }

    async fn drop_evicted(&mut self, reason: EndReason) {
        let Some(mut instance) = self.instance.take() else { return };
        match reason {
            EndReason::HostMemory => instance.explain_end("the host ran short of memory"),
            EndReason::Shutdown => instance.explain_end("the server is stopping"),
            // The sandbox of a revoked key never runs again, so this is the last chance for its shares.
            _ if !instance.spec.policy.shares.is_empty() => {
                let resumed = instance.resume().await;
                self.write_back_or_log(resumed.map(|()| instance)).await;
            }
            _ => {}
        }
    }

    /// Writes the instance's shares back for a sandbox that has no caller to hear of a failure, and drops the instance.
    pub(super) async fn write_back_or_log(&self, instance: anyhow::Result<Instance>) {
        let id = &self.record.id;
        match async { instance?.write_back_shares().await }.await {
            Ok(denials) => {
                self.record_share_denials(&denials);
                for denial in denials {
                    tracing::warn!("sandbox {id}: writing back {:?}: {}", denial.target, denial.message);
                }
            }
            Err(error) => tracing::error!("sandbox {id}: {error:#}"),
        }
    }

    /// Decides what a checkpoint will keep, and makes room for it. The sandbox is not disturbed.
    ///
    /// A backend that keeps only files refuses a request for memory. It also refuses to fork a sandbox that has commands
    /// running, unless the caller has asked for the files alone.
    pub async fn prepare_checkpoint(
        &self,
        request: CheckpointRequest,
    ) -> Result<PreparedCheckpoint, RuntimeError> {
        let instance = self.copyable()?;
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
        let dir = self.context.storage.make_checkpoint_dir(instance.sandbox.checkpoint_size_mib(), false)?;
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
}

fn cannot_keep(message: &str) -> RuntimeError {
    InvalidRequest::new("cannot_keep", message).into()
}

/// Returns the refusal to pause, fork or save a sandbox that has shares.
pub(super) fn cannot_keep_shares() -> RuntimeError {
    cannot_keep("a sandbox with shares cannot be paused, forked or saved; copy the files in instead")
}
