//! Forks, and snapshots that serve as templates.

use std::sync::Arc;
use std::time::Duration;

use flashpan_host::cpus;
use flashpan_types::OwnerId;
use flashpan_types::policy::{InvalidRequest, RequestedLimits, RequestedPolicy, Tier};
use serde_json::json;
use tokio::task::block_in_place;

use super::body::Origin;
use super::checkpoint::Checkpoint;
use super::shelf::Stored;
use super::{LongLivedSandbox, LongLivedSandboxes, Plan, Record, cannot_keep, whole};
use crate::Error;

const MAX_NAME: usize = 128;

#[derive(Debug)]
pub struct Snapshot {
    pub id: String,
    pub name: Option<String>,
    pub sandbox: String,
}

impl LongLivedSandbox {
    /// The sandbox goes on afterwards. A container's memory is never kept, so it is refused if that was `asked` for.
    async fn checkpoint(&self, memory: Option<bool>, is_fork: bool) -> Result<(Checkpoint, Record), Error> {
        let mut held = self.turn.lock().await;
        let body = self.savable(&mut held)?;
        let is_vm = body.sandbox.tier() == Tier::Vm;
        let is_busy = async || Some(!self.line()?.commands().await.ok()?.is_empty());
        if !is_vm && (memory == Some(true) || (is_fork && memory.is_none() && is_busy().await != Some(false)))
        {
            return Err(cannot_keep(
                "tier container keeps files, but not memory or running processes; pass `memory: false`, or use tier vm",
            ));
        }
        let (memory, room) = (is_vm && memory != Some(false), Checkpoint::room(&self.residents, body)?);
        let mut record = self.record().clone();
        record.facts.memory_kept = memory;
        let taken = Checkpoint::take(body, room, memory).await;
        self.release(&mut held, memory).await;
        Ok((taken.map_err(|error| Error::Broken(error.context("saving it")))?, record))
    }

    /// Each succeeds or fails by itself.
    pub async fn fork(
        self: &Arc<Self>,
        count: u32,
        time: Duration,
        memory: Option<bool>,
    ) -> Result<Vec<Result<Arc<LongLivedSandbox>, Error>>, Error> {
        let this = Arc::clone(self);
        whole(async move {
            let (checkpoint, record) = this.checkpoint(memory, true).await?;
            let records: Vec<_> = (0..count).map(|_| record.fork()).collect();
            this.note("fork", json!({"forks": records.iter().map(|fork| &fork.id).collect::<Vec<_>>()}))?;
            let mut forks = Vec::new();
            for batch in records.chunks(cpus()) {
                let start = |fork: &Record| {
                    LongLivedSandbox::start(&this.residents, fork.clone(), Origin::Saved(&checkpoint), time)
                };
                forks.extend(futures_util::future::join_all(batch.iter().map(start)).await);
            }
            Ok(forks)
        })
        .await
    }

    /// It takes the place of the owner's snapshot of that name.
    pub async fn snapshot(
        self: &Arc<Self>,
        name: Option<String>,
        memory: Option<bool>,
    ) -> Result<Snapshot, Error> {
        let is_name = |name: &String| {
            (1..=MAX_NAME).contains(&name.len())
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:/".contains(&byte))
        };
        let is_taken = |name: &String| {
            name == "code-interpreter-v1"
                || flashpan_audit::is_id(name)
                || flashpan_image::shipped::find(name).is_some()
        };
        if name.as_ref().is_some_and(|name| !is_name(name) || is_taken(name)) {
            let message =
                format!("`name` must be 1 to {MAX_NAME} letters, digits and `-_.:/`, and no shipped image's");
            return Err(InvalidRequest::new("invalid_field", message).into());
        }
        let this = Arc::clone(self);
        whole(async move {
            let (id, residents, owner) =
                (flashpan_audit::new_id(), &this.residents, this.record().owner.clone());
            residents.check_storage(&owner, || residents.snapshots(&owner).len())?;
            let mut claim = residents.snapshots.begin(&id)?;
            let (checkpoint, mut record) = this.checkpoint(memory, false).await?;
            // A sandbox that is made from it brings its own.
            (record.plan.egress, record.plan.policy.network) = Default::default();
            let old = name.as_ref().and_then(|name| residents.find_snapshot(name, &owner));
            this.note("snapshot", json!({"snapshot": id, "memory_kept": record.facts.memory_kept}))?;
            checkpoint.store(residents, &mut claim, record, name.clone()).await.map_err(Error::Broken)?;
            old.map(|(old, _)| residents.delete_snapshot(&old, &owner)).transpose()?;
            Ok(Snapshot { id, name, sandbox: this.id.clone() })
        })
        .await
    }
}

impl LongLivedSandboxes {
    /// Newest first.
    fn stored_snapshots(&self, owner: &OwnerId) -> impl Iterator<Item = (String, Stored)> {
        let read = |id: String| {
            let stored = self.snapshots.read(&id).inspect_err(|error| tracing::warn!("{error:#}")).ok()??;
            Some((id, stored))
        };
        self.snapshots
            .ids()
            .into_iter()
            .rev()
            .filter_map(read)
            .filter(move |(_, stored)| stored.record.owner == *owner)
    }

    pub fn snapshots(&self, owner: &OwnerId) -> Vec<Snapshot> {
        let describe =
            |(id, stored): (_, Stored)| Snapshot { id, name: stored.name, sandbox: stored.record.id };
        block_in_place(|| self.stored_snapshots(owner).map(describe).collect())
    }

    fn find_snapshot(&self, text: &str, owner: &OwnerId) -> Option<(String, Stored)> {
        if text == "code-interpreter-v1" || flashpan_image::shipped::find(text).is_some() {
            return None;
        }
        let is_meant = |(id, stored): &(String, Stored)| id == text || stored.name.as_deref() == Some(text);
        block_in_place(|| self.stored_snapshots(owner).find(is_meant))
    }

    pub fn snapshot_id(&self, text: &str, owner: &OwnerId) -> Option<String> {
        self.find_snapshot(text, owner).map(|(id, _)| id)
    }

    /// Returns whether there was one, by that id or name.
    pub fn delete_snapshot(&self, text: &str, owner: &OwnerId) -> Result<bool, Error> {
        let Some((id, _)) = self.find_snapshot(text, owner) else { return Ok(false) };
        let claim = self.snapshots.claim(&id)?;
        block_in_place(|| claim.remove()).map_err(Error::Broken).map(|()| true)
    }

    /// If the record's template is a snapshot, the record takes on what is fixed in that.
    pub(super) async fn open_snapshot(&self, record: &mut Record) -> Result<Option<Checkpoint>, Error> {
        let Some((id, stored)) = self.find_snapshot(&record.template, &record.owner) else { return Ok(None) };
        let (asked, mut plan) = (std::mem::take(&mut record.plan), stored.record.plan.clone());
        let fixed = |plan: &Plan| {
            json!((&plan.limits, RequestedPolicy { network: Default::default(), ..plan.policy.clone() }))
        };
        let is_silent = fixed(&asked) == json!((RequestedLimits::default(), RequestedPolicy::default()));
        if !is_silent
            || asked.tier.is_some_and(|tier| Some(tier) != plan.tier)
            || asked.root.is_some_and(|root| Some(root) != plan.root)
        {
            let message = "a snapshot fixes the tier, root, the limits and all of the policy but the network; leave those out";
            return Err(InvalidRequest::new("invalid_field", message).into());
        }
        plan.env.extend(asked.env);
        record.plan = Plan { egress: asked.egress, ..plan };
        record.plan.policy.network = asked.policy.network;
        (record.facts, record.contexts) = (stored.record.facts.clone(), stored.record.contexts.clone());
        Checkpoint::load(self, &stored, &self.snapshots.dir.join(id)).await.map(Some).map_err(Error::Broken)
    }
}
