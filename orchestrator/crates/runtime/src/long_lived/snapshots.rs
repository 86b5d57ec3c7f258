//! Snapshots: stored checkpoints that serve as templates for new sandboxes.

use flashpan_backend::{Keep, run_blocking};
use flashpan_types::OwnerId;
use flashpan_types::policy::InvalidRequest;
use serde_json::json;

use super::checkpoint::Checkpoint;
use super::context::DriverContext;
use super::handle::LongLivedSandbox;
use super::record::{CODE_INTERPRETER_TEMPLATE, SandboxRecord};
use super::state::{CheckpointPurpose, CheckpointRequest};
use super::storage::CheckpointStorage;
use super::store::StoredSandbox;
use crate::error::RuntimeError;

const MAX_NAME_BYTES: usize = 128;

/// A `Snapshot` describes a stored snapshot to its owner.
#[derive(Debug)]
pub struct Snapshot {
    pub id: String,
    pub name: Option<String>,
    /// The id of the sandbox that it was taken of.
    pub sandbox: String,
}

/// A `StoredSnapshot` is an entry of the store of snapshots.
struct StoredSnapshot {
    id: String,
    stored: StoredSandbox,
}

/// Returns whether `name` always means an image that Flashpan ships.
fn is_shipped_template(name: &str) -> bool {
    name == CODE_INTERPRETER_TEMPLATE || flashpan_image::shipped::find(name).is_some()
}

/// Refuses a name that a snapshot cannot have.
pub fn check_name(name: &str) -> Result<(), InvalidRequest> {
    let is_well_formed = (1..=MAX_NAME_BYTES).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:/".contains(&byte));
    if is_well_formed && !is_shipped_template(name) && !flashpan_audit::is_id(name) {
        return Ok(());
    }
    let message =
        format!("`name` must be 1 to {MAX_NAME_BYTES} letters, digits and `-_.:/`, and no shipped image's");
    Err(InvalidRequest::new("invalid_field", message))
}

/// Stores a snapshot of a running sandbox. It takes the place of the owner's older snapshot of that name.
pub async fn create(
    context: &DriverContext,
    sandbox: &LongLivedSandbox,
    name: Option<String>,
    keep: Option<Keep>,
) -> Result<Snapshot, RuntimeError> {
    let storage = &context.storage;
    let id = flashpan_audit::new_id();
    let owner = sandbox.record().owner.clone();
    storage.check_quota(&*context.principals.resolve(&owner)?, || list(storage, &owner).len())?;
    let mut lock = storage.snapshots.begin(&id)?;
    let request = CheckpointRequest { keep, purpose: CheckpointPurpose::Snapshot };
    let (checkpoint, mut record) = sandbox.checkpoint(request).await?;
    // A sandbox that is made from the snapshot brings its own network rules.
    record.requested.egress = Default::default();
    record.requested.policy.network = Default::default();
    let replaced = name.as_ref().and_then(|name| find_id(storage, name, &owner));
    sandbox.audit.record("snapshot", json!({"snapshot": id, "memory_kept": record.granted.memory_kept}))?;
    storage.store(&checkpoint, &mut lock, record, name.clone()).await.map_err(RuntimeError::SandboxFailed)?;
    if let Some(replaced) = replaced {
        delete(storage, &replaced, &owner)?;
    }
    Ok(Snapshot { id, name, sandbox: sandbox.id.clone() })
}

/// Reads `owner`'s snapshots, newest first.
fn read_owned(storage: &CheckpointStorage, owner: &OwnerId) -> impl Iterator<Item = StoredSnapshot> {
    let read = |id: String| {
        let stored = storage.snapshots.read(&id).inspect_err(|error| tracing::warn!("{error:#}")).ok()??;
        Some(StoredSnapshot { id, stored })
    };
    let snapshots = storage.snapshots.ids().into_iter().rev().filter_map(read);
    snapshots.filter(move |snapshot| snapshot.stored.record.owner == *owner)
}

/// Returns `owner`'s snapshots, newest first.
pub fn list(storage: &CheckpointStorage, owner: &OwnerId) -> Vec<Snapshot> {
    let describe =
        |StoredSnapshot { id, stored }| Snapshot { id, name: stored.name, sandbox: stored.record.id };
    run_blocking(|| read_owned(storage, owner).map(describe).collect())
}

fn find(storage: &CheckpointStorage, id_or_name: &str, owner: &OwnerId) -> Option<StoredSnapshot> {
    if is_shipped_template(id_or_name) {
        return None;
    }
    let is_meant = |snapshot: &StoredSnapshot| {
        snapshot.id == id_or_name || snapshot.stored.name.as_deref() == Some(id_or_name)
    };
    run_blocking(|| read_owned(storage, owner).find(is_meant))
}

/// Returns the id of `owner`'s snapshot with this id or name.
pub fn find_id(storage: &CheckpointStorage, id_or_name: &str, owner: &OwnerId) -> Option<String> {
    find(storage, id_or_name, owner).map(|snapshot| snapshot.id)
}

/// Deletes `owner`'s snapshot with this id or name, and returns whether there was one.
pub fn delete(storage: &CheckpointStorage, id_or_name: &str, owner: &OwnerId) -> Result<bool, RuntimeError> {
    let Some(id) = find_id(storage, id_or_name, owner) else { return Ok(false) };
    let lock = storage.snapshots.lock(&id)?;
    run_blocking(|| lock.delete()).map_err(RuntimeError::SandboxFailed)?;
    Ok(true)
}

/// Loads the snapshot that a new sandbox's record names as its template, if it names one. The record then takes on all
/// that the snapshot fixes.
pub async fn load_template(
    storage: &CheckpointStorage,
    record: &mut SandboxRecord,
) -> Result<Option<Checkpoint>, RuntimeError> {
    let Some(StoredSnapshot { id, stored }) = find(storage, &record.template, &record.owner) else {
        return Ok(None);
    };
    record.requested = std::mem::take(&mut record.requested).on_snapshot(stored.record.requested.clone())?;
    record.granted = stored.record.granted.clone();
    record.contexts = stored.record.contexts.clone();
    let checkpoint =
        storage.load(&stored, &storage.snapshots.dir_of(&id)).await.map_err(RuntimeError::SandboxFailed)?;
    Ok(Some(checkpoint))
}
