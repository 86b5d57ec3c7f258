//! Snapshots: stored checkpoints that serve as templates for new sandboxes.

use flashpan_backend::{Keep, run_blocking};
use flashpan_types::OwnerId;
use flashpan_types::policy::InvalidRequest;
use serde_json::json;

use super::checkpoint::Checkpoint;
use super::context::DriverContext;
use super::handle::LongLivedSandbox;
use super::record::{CODE_INTERPRETER_TEMPLATE, SandboxRecord};
use super::snapshot_index::Snapshot;
use super::state::{CheckpointPurpose, CheckpointRequest};
use super::storage::{CheckpointStorage, NewEntry};
use crate::error::RuntimeError;

const MAX_NAME_BYTES: usize = 128;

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
    storage.check_quota(&*context.principals.resolve(&owner)?, storage.snapshots.ids().len(), || {
        list(storage, &owner).len()
    })?;
    storage.snapshots.check_room(0)?;
    let mut lock = storage.snapshots.begin(&id)?;
    let request = CheckpointRequest { keep, purpose: CheckpointPurpose::Snapshot };
    let (checkpoint, mut record) = sandbox.checkpoint(request).await?;
    // A sandbox that is made from the snapshot brings its own network rules.
    record.requested.egress = Default::default();
    record.requested.policy.network = Default::default();
    let replaced = name.as_ref().and_then(|name| find_id(storage, name, &owner));
    sandbox.audit.record("snapshot", json!({"snapshot": id, "memory_kept": record.granted.memory_kept}))?;
    let entry = NewEntry { record, name: name.clone(), time_left: None };
    storage.store(&checkpoint, entry, &mut lock, None).await.map_err(RuntimeError::SandboxFailed)?;
    if let Some(replaced) = replaced {
        delete(storage, &replaced, &owner)?;
    }
    Ok(Snapshot { id, name, sandbox: sandbox.id.clone() })
}

/// Returns `owner`'s snapshots, newest first.
pub fn list(storage: &CheckpointStorage, owner: &OwnerId) -> Vec<Snapshot> {
    run_blocking(|| storage.snapshot_index.list(&storage.snapshots, owner))
}

/// Returns the id of `owner`'s snapshot with this id or name.
pub fn find_id(storage: &CheckpointStorage, id_or_name: &str, owner: &OwnerId) -> Option<String> {
    if is_shipped_template(id_or_name) {
        return None;
    }
    run_blocking(|| storage.snapshot_index.find_id(&storage.snapshots, id_or_name, owner))
}

/// Deletes `owner`'s snapshot with this id or name, and returns whether there was one.
pub fn delete(storage: &CheckpointStorage, id_or_name: &str, owner: &OwnerId) -> Result<bool, RuntimeError> {
    let Some(id) = find_id(storage, id_or_name, owner) else { return Ok(false) };
    let mut lock = storage.snapshots.lock(&id)?;
    run_blocking(move || lock.delete()).map_err(RuntimeError::SandboxFailed)?;
    Ok(true)
}

/// Loads the snapshot that a new sandbox's record names as its template, if it names one. The record then takes on all
/// that the snapshot fixes.
pub async fn load_template(
    storage: &CheckpointStorage,
    record: &mut SandboxRecord,
) -> Result<Option<Checkpoint>, RuntimeError> {
    let Some(id) = find_id(storage, &record.template, &record.owner) else { return Ok(None) };
    let Some(stored) = storage.snapshots.read(&id).map_err(RuntimeError::SandboxFailed)? else {
        return Ok(None);
    };
    record.requested = std::mem::take(&mut record.requested).on_snapshot(stored.record.requested.clone())?;
    record.granted = stored.record.granted.clone();
    record.contexts = stored.record.contexts.clone();
    let checkpoint =
        storage.load(&stored, &storage.snapshots.dir_of(&id)).await.map_err(RuntimeError::SandboxFailed)?;
    Ok(Some(checkpoint))
}
