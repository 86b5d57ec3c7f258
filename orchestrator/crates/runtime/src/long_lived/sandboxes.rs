//! All of a server's long-lived sandboxes: creating, finding, forking and stopping them.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use flashpan_backend::{Keep, run_blocking};
use flashpan_host::cpus;
use flashpan_types::OwnerId;
use flashpan_types::policy::{InvalidRequest, quote};
use serde_json::json;
use tokio::sync::RwLock;

use super::context::DriverContext;
use super::driver;
use super::handle::LongLivedSandbox;
use super::idempotency::IdempotencyLocks;
use super::launcher::{InstanceLauncher, Origin};
use super::record::SandboxRecord;
use super::registry::SandboxRegistry;
use super::restart::{self, StopMode};
use super::settings::LongLivedSettings;
use super::snapshot_index::Snapshot;
use super::snapshots;
use super::state::{CheckpointPurpose, CheckpointRequest, EndReason, Event, LifecycleState, ReportedState};
use super::storage::CheckpointStorage;
use crate::error::RuntimeError;
use crate::principals::Principals;
use crate::run::Runner;

/// `LongLivedSandboxes` manages the sandboxes that run on this server, and those that are stored in its home.
#[derive(Debug)]
pub struct LongLivedSandboxes {
    pub settings: LongLivedSettings,
    context: Arc<DriverContext>,
    idempotency: IdempotencyLocks,
    /// Work that makes sandboxes or snapshots holds this for reading, so that a stop can wait for what it makes.
    making: Arc<RwLock<()>>,
}

impl LongLivedSandboxes {
    /// Opens the stores in `home`, and starts a state driver for each sandbox there.
    pub fn start(
        runner: Runner,
        principals: Arc<Principals>,
        home: &Path,
        settings: LongLivedSettings,
    ) -> Arc<LongLivedSandboxes> {
        let registry = Arc::<SandboxRegistry>::default();
        let context = Arc::new(DriverContext {
            settings: settings.clone(),
            storage: CheckpointStorage::open(
                home,
                settings.max_stored,
                Arc::clone(&runner.scheduler),
                Arc::clone(&principals),
            ),
            registry: Arc::clone(&registry),
            log: runner.log.clone(),
            launcher: InstanceLauncher::new(runner, Arc::clone(&principals), registry, settings.clone()),
            principals,
        });
        let sandboxes = LongLivedSandboxes {
            settings,
            context,
            idempotency: IdempotencyLocks::default(),
            making: Arc::default(),
        };
        // A paused sandbox needs its driver for its retention to end.
        sandboxes.all();
        Arc::new(sandboxes)
    }

    /// Wakes the sandboxes that earlier servers have suspended, in the background. Without this, only a call wakes one.
    pub fn wake_suspended(&self) {
        tokio::spawn(restart::keep_waking(Arc::downgrade(&self.context)));
    }

    /// Runs `work` in a task of its own, so that it is finished even if the caller hangs up.
    async fn run_to_completion<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T, RuntimeError>> + Send + 'static,
    ) -> Result<T, RuntimeError> {
        let making = Arc::clone(&self.making).read_owned().await;
        let task = tokio::spawn(async move {
            let _making = making;
            work.await
        });
        task.await.map_err(|error| RuntimeError::SandboxFailed(error.into()))?
    }

    /// Returns the sandbox with this id, whoever owns it.
    ///
    /// Another server on this home may have paused, resumed or killed it, so the home has the last word on any sandbox
    /// that this server does not hold.
    pub fn find(&self, id: &str) -> Option<Arc<LongLivedSandbox>> {
        let DriverContext { registry, storage, .. } = &*self.context;
        if let Some(sandbox) = registry.get(id) {
            if !sandbox.is_held() {
                sandbox.follow_stored_copy(&storage.paused);
            }
            // The state is read again, since this server's own driver may have just resumed the sandbox.
            if sandbox.is_held() || storage.paused.contains(id) || sandbox.is_held() {
                return Some(sandbox);
            }
            // Only the driver unregisters the sandbox, because a request that is queued already may yet resume it.
            drop(sandbox.send(Event::StoredCopyGone));
            return None;
        }
        let stored = storage.paused.read(id).inspect_err(|error| tracing::warn!("{error:#}")).ok()??;
        Some(driver::start_stored(&self.context, &stored))
    }

    /// Returns `owner`'s sandbox with this id. Another owner's sandbox is reported as not found.
    pub fn get(&self, id: &str, owner: &OwnerId) -> Result<Arc<LongLivedSandbox>, RuntimeError> {
        if let Some(sandbox) = self.find(id).filter(|sandbox| sandbox.record().owner == *owner) {
            return Ok(sandbox);
        }
        // A sandbox that is stored but cannot be read is not gone.
        self.context.storage.paused.read(id).map_err(RuntimeError::SandboxFailed)?;
        Err(RuntimeError::NotFound("sandbox", quote(id)))
    }

    /// Returns all sandboxes, oldest first. It reads the home.
    pub fn all(&self) -> Vec<Arc<LongLivedSandbox>> {
        let mut ids = self.context.storage.paused.ids();
        ids.extend(self.known().iter().map(|sandbox| sandbox.id.clone()));
        ids.iter().filter_map(|id| self.find(id)).collect()
    }

    /// Returns the sandboxes that this server knows of already, without reading the home.
    pub fn known(&self) -> Vec<Arc<LongLivedSandbox>> {
        self.context.registry.all()
    }

    /// Returns the sandbox that `owner`'s request with this idempotency key created, while that sandbox exists.
    pub fn find_by_idempotency_key(
        &self,
        owner: &OwnerId,
        request_key: &str,
    ) -> Option<Arc<LongLivedSandbox>> {
        find_by_idempotency_key(&self.context.registry, owner, request_key)
    }

    /// Returns a requested timeout as a duration, or refuses one that exceeds the maximum lifetime.
    pub fn validate_timeout(&self, seconds: u32) -> Result<Duration, InvalidRequest> {
        let limit = self.settings.max_lifetime;
        if seconds > limit {
            let message = format!(
                "`timeout` of {seconds} exceeds `sandboxes.max_lifetime`; ask for at most {limit} seconds"
            );
            return Err(InvalidRequest::new("invalid_timeout", message));
        }
        Ok(Duration::from_secs(seconds.into()))
    }

    /// Starts a sandbox from the image or snapshot that `record` names. If the record has an idempotency key that has
    /// created a sandbox already, that sandbox is returned instead.
    pub async fn create(
        &self,
        mut record: SandboxRecord,
        timeout: Duration,
    ) -> Result<Arc<LongLivedSandbox>, RuntimeError> {
        // The lock is waited for outside the task, so that a caller who hangs up stops waiting.
        let idempotency_lock = match &record.request_key {
            Some(key) => Some(self.idempotency.lock(&record.owner, key).await),
            None => None,
        };
        let context = Arc::clone(&self.context);
        self.run_to_completion(async move {
            let _idempotency_lock = idempotency_lock;
            if let Some(key) = &record.request_key
                && let Some(existing) = find_by_idempotency_key(&context.registry, &record.owner, key)
            {
                return Ok(existing);
            }
            let snapshot = snapshots::load_template(&context.storage, &mut record).await?;
            let origin = snapshot.as_ref().map_or(Origin::Template, Origin::Checkpoint);
            driver::start_new(&context, record, origin, timeout).await
        })
        .await
    }

    /// Starts `count` copies of a running sandbox, each of which succeeds or fails by itself. Unless `memory` says
    /// otherwise, they keep as much as the backend can.
    pub async fn fork(
        &self,
        sandbox: Arc<LongLivedSandbox>,
        count: u32,
        timeout: Duration,
        memory: Option<bool>,
    ) -> Result<Vec<Result<Arc<LongLivedSandbox>, RuntimeError>>, RuntimeError> {
        let context = Arc::clone(&self.context);
        let request =
            CheckpointRequest { keep: memory.map(Keep::with_memory), purpose: CheckpointPurpose::Fork };
        self.run_to_completion(async move {
            let (checkpoint, original) = sandbox.checkpoint(request).await?;
            let records: Vec<_> = (0..count).map(|_| original.fork()).collect();
            let ids: Vec<_> = records.iter().map(|record| &record.id).collect();
            sandbox.audit.record("fork", json!({"forks": ids}))?;
            let start = |record: &SandboxRecord| {
                driver::start_new(&context, record.clone(), Origin::Checkpoint(&checkpoint), timeout)
            };
            let mut forks = Vec::new();
            for batch in records.chunks(cpus()) {
                forks.extend(futures_util::future::join_all(batch.iter().map(start)).await);
            }
            Ok(forks)
        })
        .await
    }

    /// Stores a snapshot of a running sandbox, which takes the place of the owner's older snapshot of that name. Unless
    /// `memory` says otherwise, it keeps as much as the backend can.
    pub async fn snapshot(
        &self,
        sandbox: Arc<LongLivedSandbox>,
        name: Option<String>,
        memory: Option<bool>,
    ) -> Result<Snapshot, RuntimeError> {
        if let Some(name) = &name {
            snapshots::check_name(name)?;
        }
        let context = Arc::clone(&self.context);
        let keep = memory.map(Keep::with_memory);
        self.run_to_completion(async move { snapshots::create(&context, &sandbox, name, keep).await }).await
    }

    /// Returns `owner`'s snapshots, newest first.
    pub fn snapshots(&self, owner: &OwnerId) -> Vec<Snapshot> {
        snapshots::list(&self.context.storage, owner)
    }

    /// Returns the id of `owner`'s snapshot with this id or name.
    pub fn snapshot_id(&self, id_or_name: &str, owner: &OwnerId) -> Option<String> {
        snapshots::find_id(&self.context.storage, id_or_name, owner)
    }

    /// Deletes `owner`'s snapshot with this id or name, and returns whether there was one.
    pub fn delete_snapshot(&self, id_or_name: &str, owner: &OwnerId) -> Result<bool, RuntimeError> {
        snapshots::delete(&self.context.storage, id_or_name, owner)
    }

    /// Pauses the sandboxes of a key that has been revoked. With `purge`, its sandboxes and snapshots are deleted instead.
    pub async fn revoke(&self, owner: &OwnerId, purge: bool) -> Result<(), RuntimeError> {
        if purge {
            return self.purge(owner).await;
        }
        let mut result = Ok(());
        for sandbox in self.context.registry.owned_by(owner) {
            if sandbox.lifecycle_state() != LifecycleState::Stored {
                let keep = sandbox.record().pause_at_timeout().unwrap_or(Keep::FilesAndMemory);
                result = result.and(sandbox.force_pause(EndReason::KeyRevoked, keep).await);
            }
        }
        result
    }

    async fn purge(&self, owner: &OwnerId) -> Result<(), RuntimeError> {
        // Another server on this home may have stored some.
        run_blocking(|| self.all());
        for sandbox in self.context.registry.owned_by(owner) {
            sandbox.kill().await?;
        }
        for snapshot in self.snapshots(owner) {
            self.delete_snapshot(&snapshot.id, owner)?;
        }
        Ok(())
    }

    /// Prepares for the server's exit, and returns the ids of the sandboxes that could not be stored whole.
    pub async fn stop(&self, mode: StopMode) -> Vec<String> {
        self.context.launcher.stop();
        let mut unstored = restart::stop_all(&self.context, mode).await;
        // A sandbox that was being created has been acknowledged by now, and so must be stored too.
        drop(self.making.write().await);
        unstored.extend(restart::stop_all(&self.context, mode).await);
        unstored.sort_unstable();
        unstored.dedup();
        unstored
    }

    /// Returns the ids of the sandboxes whose work would be lost if the server exited now.
    pub fn unstored(&self) -> Vec<String> {
        let is_unstored = |sandbox: &Arc<LongLivedSandbox>| match sandbox.lifecycle_state() {
            LifecycleState::Evicted | LifecycleState::Suspended | LifecycleState::Waking => false,
            LifecycleState::Pausing(_) => true,
            state => state.reported() == ReportedState::Running,
        };
        self.known().into_iter().filter(is_unstored).map(|sandbox| sandbox.id.clone()).collect()
    }
}

fn find_by_idempotency_key(
    registry: &SandboxRegistry,
    owner: &OwnerId,
    request_key: &str,
) -> Option<Arc<LongLivedSandbox>> {
    let owned = registry.owned_by(owner);
    owned.into_iter().find(|sandbox| sandbox.record().request_key.as_deref() == Some(request_key))
}
