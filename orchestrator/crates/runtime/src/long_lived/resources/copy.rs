//! A sandbox's stored copy: starting from it, keeping its record true, going back to it, and deleting it.

use std::sync::Arc;
use std::time::Duration;

use flashpan_backend::{Keep, run_blocking};
use flashpan_types::policy::NetworkPolicy;
use serde_json::json;

use super::save::cannot_keep_shares;
use super::{SandboxResources, not_found};
use crate::error::RuntimeError;
use crate::long_lived::clock::now_millis;
use crate::long_lived::context::DriverContext;
use crate::long_lived::instance::Instance;
use crate::long_lived::launcher::Origin;
use crate::long_lived::plan::InstanceSpec;
use crate::long_lived::record::SandboxRecord;
use crate::long_lived::state::EndReason;
use crate::long_lived::store::StoredSandbox;

impl SandboxResources {
    /// Returns the resources of a sandbox that was found in the home.
    pub fn stored(context: &Arc<DriverContext>, stored: &StoredSandbox) -> SandboxResources {
        let mut resources = SandboxResources::new(context, stored.record.clone());
        resources.adopt_unheld(stored);
        resources
    }

    /// Catches up with the stored copy of a sandbox that this server does not hold. A copy that cannot be read is
    /// reported by whichever request needs it.
    pub fn reread_stored(&mut self) {
        if let Ok(Some(stored)) = self.context.storage.paused.read(&self.record.id) {
            self.adopt_unheld(&stored);
        }
    }

    fn adopt_unheld(&mut self, stored: &StoredSandbox) {
        self.adopt(stored);
        if stored.is_in_use {
            // This rolls the copy back. It fails if the server that runs the sandbox is still alive.
            let _ = self.read_stored();
            self.lock = None;
        }
    }

    fn adopt(&mut self, stored: &StoredSandbox) {
        self.record = Arc::new(stored.record.clone());
        if let Some(left) = stored.time_left {
            self.restore_time(left);
        }
    }

    fn lock_stored(&mut self) -> Result<(), RuntimeError> {
        if self.lock.is_none() {
            self.lock = Some(self.context.storage.paused.lock(&self.record.id)?);
        }
        Ok(())
    }

    /// Locks the stored copy and reads it. Unless this server has been holding it, another server on this home may have
    /// changed it, so its record replaces the one in memory.
    pub(super) fn read_stored(&mut self) -> Result<StoredSandbox, RuntimeError> {
        self.lock_stored()?;
        let stored =
            self.context.storage.paused.read(&self.record.id).map_err(RuntimeError::SandboxFailed)?;
        let mut stored = stored.ok_or_else(|| not_found(&self.record))?;
        if self.instance.is_none() {
            if stored.is_in_use {
                tracing::warn!(
                    "sandbox {} lost its instance, and goes back to its stored copy",
                    self.record.id
                );
                stored.roll_back();
                self.write_stored_or_log(&stored);
                let fields = json!({"cause": "lost", "rolled_back_to": stored.record.rolled_back_to});
                self.audit.record_best_effort("roll_back", fields);
            }
            if !self.keeps_time {
                self.adopt(&stored);
            }
        }
        Ok(stored)
    }

    /// Replaces the record of the stored copy, which [`SandboxResources::read_stored`] has locked.
    pub(super) fn write_stored(&self, stored: &StoredSandbox) -> Result<(), RuntimeError> {
        let lock = self.lock.as_ref().ok_or_else(|| not_found(&self.record))?;
        run_blocking(|| lock.write(stored)).map_err(RuntimeError::SandboxFailed)
    }

    /// Writes what matters only after a crash. A full disk is no reason to refuse the request that changed it.
    pub(super) fn write_stored_or_log(&self, stored: &StoredSandbox) {
        if let Err(error) = self.write_stored(stored) {
            tracing::warn!("sandbox {}: updating its stored copy: {error}", self.record.id);
        }
    }

    /// Notes the time that is left in a suspended copy that this server holds, which is what a crash would bring back.
    pub fn save_time_left(&mut self) {
        let time_left = Some(self.time_left());
        if self.lock.is_some()
            && let Ok(stored) = self.read_stored()
            && stored.time_left.is_some_and(|left| Some(left) != time_left)
        {
            self.write_stored_or_log(&StoredSandbox { time_left, ..stored });
        }
    }

    /// Sets the timeout of a sandbox that is evicted or suspended, and returns false if it is paused after all.
    pub fn set_stored_timeout(&mut self, timeout: Duration) -> Result<bool, RuntimeError> {
        let stored = self.read_stored()?;
        if stored.time_left.is_none() {
            return Ok(false);
        }
        self.set_timeout(timeout);
        self.write_stored(&StoredSandbox { time_left: Some(self.time_left()), ..stored })?;
        Ok(true)
    }

    /// Makes a paused sandbox of one that is evicted or suspended, and returns false if it was paused already.
    /// Unless the pause is forced, a sandbox with shares is refused, as it is while it runs.
    pub fn pause_stored(&mut self, keep: Keep, is_forced: bool) -> Result<bool, RuntimeError> {
        let mut stored = self.read_stored()?;
        if stored.time_left.take().is_none() {
            return Ok(false);
        }
        if stored.manifest.has_shares && !is_forced {
            return Err(cannot_keep_shares());
        }
        stored.record.mark_paused(keep);
        stored.record.granted.memory_kept &= keep.has_memory();
        self.write_stored(&stored)?;
        self.keeps_time = false;
        self.adopt(&stored);
        self.audit.record_best_effort("pause", json!({"memory_kept": stored.record.granted.memory_kept}));
        Ok(true)
    }

    /// Thaws the frozen instance, or starts a new one from the stored copy, which stays. Returns whether the sandbox was
    /// paused. Without a `timeout`, a paused sandbox is left as it is.
    pub async fn resume(&mut self, timeout: Option<Duration>, keep: Keep) -> Result<bool, RuntimeError> {
        self.context.launcher.check_may_start(&self.record)?;
        let current_spec = match &self.instance {
            Some(frozen) => Some(self.context.launcher.spec_for_restore(&self.record, &frozen.image)?),
            None => None,
        };
        let mut stored = self.read_stored()?;
        let was_paused = stored.time_left.is_none();
        if was_paused && timeout.is_none() {
            return Ok(true);
        }
        let mut record = stored.record.clone();
        let instance = match self.take_frozen(&record, current_spec, keep) {
            Some((mut instance, network)) => {
                instance.thaw(network).await?;
                record.granted.memory_kept = true;
                instance
            }
            None => self.restore(&stored, &mut record, keep).await?,
        };
        self.audit.record("resume", instance.describe(&record))?;

        record.paused_before = record.paused_before.or(was_paused.then_some(true));
        if !record.granted.memory_kept {
            record.rebooted_at = Some(now_millis());
        }
        record.end_at = self.record.end_at;
        self.record = Arc::new(record);
        match stored.time_left {
            None => self.begin_lifetime(Duration::ZERO),
            Some(left) if !self.keeps_time => self.restore_time(left),
            Some(_) => {}
        }
        self.extend_timeout(timeout.unwrap_or_default());
        self.begin_running(instance);
        stored.is_in_use = true;
        stored.time_left = stored.time_left.map(|_| self.time_left());
        self.write_stored_or_log(&stored);
        Ok(was_paused)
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

    /// Starts an instance from the stored copy, and brings `record` up to date with it.
    async fn restore(
        &self,
        stored: &StoredSandbox,
        record: &mut SandboxRecord,
        keep: Keep,
    ) -> Result<Instance, RuntimeError> {
        let DriverContext { storage, launcher, .. } = &*self.context;
        let checkpoint = storage
            .load(stored, &storage.paused.dir_of(&record.id))
            .await
            .map_err(RuntimeError::SandboxFailed)?;
        let wants_memory = keep.has_memory() && record.granted.memory_kept;
        record.granted.memory_kept = wants_memory;
        let instance = launcher.launch(record, Origin::Checkpoint(&checkpoint)).await?;
        if wants_memory && !record.granted.memory_kept {
            tracing::warn!(
                "sandbox {} starts on its files alone: the host, Firecracker or its ceilings have changed",
                record.id
            );
        }
        Ok(instance)
    }

    /// Drops the running instance, and makes the stored copy the sandbox again.
    pub async fn fall_back(&mut self, reason: EndReason) {
        let read = self.read_stored();
        if let Some(instance) = self.instance.take().filter(|instance| instance.sandbox.agent.is_connected())
        {
            self.write_back_or_log(Ok(instance)).await;
        }
        match read {
            Ok(mut stored) => {
                stored.roll_back();
                stored.time_left = stored.time_left.map(|_| self.time_left());
                self.write_stored_or_log(&stored);
                self.keeps_time = stored.time_left.is_some();
                self.record = Arc::new(SandboxRecord { end_at: self.record.end_at, ..stored.record });
            }
            // The next request reads the copy again, and so finds what it really is.
            Err(error) => {
                tracing::error!("sandbox {}: {error}", self.record.id);
                self.keeps_time = false;
                self.record_mut().paused_at = Some(now_millis());
            }
        }
        tracing::warn!("sandbox {} lost its instance, and goes back to its stored copy", self.record.id);
        let fields = json!({"cause": reason.audit_event(), "rolled_back_to": self.record.rolled_back_to});
        self.audit.record_best_effort("roll_back", fields);
    }

    /// Lets other servers on this home have the stored copy, unless this server has the sandbox's instance or its time.
    pub fn release_lock_if_idle(&mut self) {
        if self.instance.is_none() && !self.keeps_time {
            self.lock = None;
        }
    }

    /// Drops the frozen instance, if there is one, and leaves the stored copy to any server.
    pub fn release(&mut self) {
        if self.instance.take().is_some() {
            self.record_mut().granted.memory_kept = false;
        }
        if self.keeps_time {
            self.save_time_left();
            self.keeps_time = false;
        }
        self.lock = None;
    }

    /// Deletes the stored copy, if there is one. A failure leaves everything as it was.
    pub async fn delete_stored(&mut self) -> Result<(), RuntimeError> {
        if !self.has_copy() {
            return Ok(());
        }
        self.lock_stored()?;
        let restored = self.restore_for_shares().await?;
        if let Some(lock) = &mut self.lock {
            run_blocking(|| lock.delete()).map_err(RuntimeError::SandboxFailed)?;
        }
        let deleted = self.lock.take();
        run_blocking(|| drop(deleted));
        self.instance = self.instance.take().or(restored);
        Ok(())
    }

    /// Starts an instance if the stored copy has changes to shares, which only an instance can write back. It fails only
    /// if trying again later may help, since the sandbox could otherwise never be deleted.
    async fn restore_for_shares(&mut self) -> Result<Option<Instance>, RuntimeError> {
        let owner = self.context.principals.resolve(&self.record.owner);
        if self.instance.is_some() || owner.is_ok_and(|owner| owner.is_revoked()) {
            return Ok(None);
        }
        let Some(stored) = self.read_stored().ok().filter(|stored| stored.manifest.has_writable_shares())
        else {
            return Ok(None);
        };
        match self.restore(&stored, &mut stored.record.clone(), Keep::Files).await {
            Ok(instance) => Ok(Some(instance)),
            Err(error @ (RuntimeError::Full(_) | RuntimeError::DiskFull(_))) => Err(error),
            Err(error) => {
                tracing::error!("sandbox {}: the changes to its shares are lost: {error}", self.record.id);
                Ok(None)
            }
        }
    }

    /// Deletes the stored copy if its retention has ended, and returns whether it had. Another server on this home may
    /// have changed the retention, or paused the sandbox anew.
    pub async fn delete_stored_if_expired(&mut self) -> Result<bool, RuntimeError> {
        let stored = self.read_stored()?.record;
        let record = self.record_mut();
        record.paused_at = stored.paused_at;
        record.lifecycle = stored.lifecycle;
        let is_expired = record.expires_at().is_some_and(|at| at <= now_millis());
        if is_expired {
            self.delete_stored().await?;
        }
        Ok(is_expired)
    }
}
