//! Jobs that belong to no node.
//!
//! ```text
//!   any node ──▶ the work queue ──▶ workers on every node that is fit ──▶ results ──▶ the clerk ──▶ the record
//! ```
//!
//! A job's notice on the board says that it runs, and what a node needs for it. Withdrawing that stops every worker.

mod attempts;
mod clerk;
#[cfg(test)]
mod golden_tests;
mod held;
mod inbox;
mod janitor;
mod roster;
mod vault;
mod worker;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use flashpan_eval::{Record, Rejection, Row, State, Summary, Taken};
use flashpan_host::scaled_timeout;
use flashpan_runtime::{Error, Principal};
use flashpan_types::OwnerId;
use flashpan_types::policy::Tier;
use futures_util::{StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, RwLock, watch};
use tokio::task::block_in_place;

use self::clerk::Clerk;
use self::roster::Roster;
use self::vault::{AT_ONCE, Vault};
use super::calls::Needs;
use super::host::Host;
use super::nodes::Node;
use super::table::Entry;

const NOTICES: &str = "job.";
const PAGE_BYTES: usize = 4 << 20;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Stored {
    pub record: Record,
    /// Of the options, the problems and the samples.
    digest: String,
    /// Where its `Idempotency-Key` leads to it from.
    token: Option<String>,
    problems_without_samples: u64,
    /// The last revision of its results that the record takes in.
    counted: u64,
    /// The results before this can be handed out.
    pub readable: u64,
}

pub type Job = Entry<Stored>;

#[derive(Debug)]
pub struct Jobs {
    node: Arc<Node>,
    host: Host,
    roster: Roster,
    wake: Notify,
    /// Read for each sample, and written for one that must run alone.
    alone: RwLock<()>,
    samples: AtomicUsize,
    is_stopping: watch::Sender<bool>,
}

/// Each created key has its own subjects, and so cannot name another's job.
fn record_key(created_key: Option<&OwnerId>, id: &str) -> String {
    format!(
        "record.{}.{id}",
        created_key.map_or("operator", |key| key.as_str().trim_start_matches("sha256:"))
    )
}

fn key_for(viewer: &Principal, id: &str) -> String {
    record_key(viewer.key().map(|_| viewer.id()), id)
}

impl Jobs {
    pub fn start(node: Arc<Node>, host: Host, keep: Duration) -> Arc<Jobs> {
        let (roster, wake, alone, samples, is_stopping) = Default::default();
        let jobs = Arc::new(Jobs { node, host, roster, wake, alone, samples, is_stopping });
        tokio::spawn(Arc::clone(&jobs).follow_notices());
        tokio::spawn(Arc::clone(&jobs).make_rounds(keep));
        (0..jobs.host.scheduler().capacity().workers)
            .for_each(|_| drop(tokio::spawn(Arc::clone(&jobs).work())));
        jobs
    }

    /// Those that this node is grading, or has results of to store.
    pub fn samples(&self) -> usize {
        self.samples.load(Ordering::Relaxed)
    }

    /// Of each job that is running.
    pub fn owners(&self) -> Vec<OwnerId> {
        self.roster.owners()
    }

    pub fn is_stopping(&self) -> bool {
        *self.is_stopping.borrow()
    }

    /// Whether this node takes new work. A full disk would otherwise show only after a run, when its receipt fails.
    pub fn is_open(&self) -> bool {
        !self.node.is_draining() && !self.is_stopping() && self.host.grading.disk.in_home(0).is_ok()
    }

    /// Hands its samples back.
    pub async fn stop(&self) {
        self.is_stopping.send_replace(true);
        let handing = async {
            while self.samples() > 0 {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            self.node.cluster.client.flush().await
        };
        drop(tokio::time::timeout(scaled_timeout(2), handing).await);
    }

    /// Refuses it unless this node or another could run it.
    async fn check(&self, needs: &Needs, taken: &mut Taken) -> Result<(), Error> {
        let owner = self.host.grading.principals.resolve(&needs.owner)?;
        for (image, job) in std::mem::take(&mut taken.needs) {
            self.host.mirror.has_image(&image, scaled_timeout(10)).await;
            if let Err(error) = self.host.scheduler().check(&owner, Some(needs.tier), job).await
                && (matches!(error, Error::Unenforceable(_))
                    || self.node.offers(needs, usize::MAX, scaled_timeout(2)).await.is_empty())
            {
                return Err(error);
            }
        }
        Ok(())
    }

    /// The job that the token leads to, if it is still there, and the token's revision.
    async fn twin(&self, token: Option<&str>, digest: &str) -> Result<(Option<Job>, u64), Rejection> {
        let records = &self.node.cluster.records;
        let found = async {
            let Some(token) = token else { return Ok((None, 0)) };
            let Some(entry) = records.get::<String>(token).await? else { return Ok((None, 0)) };
            anyhow::Ok((records.get::<Stored>(&entry.value).await?, entry.revision))
        };
        match found.await.map_err(Rejection::Unreached)? {
            (Some(twin), _) if twin.value.digest != digest => Err(Rejection::Conflict(twin.value.record.id)),
            found => Ok(found),
        }
    }

    /// Also returns whether the job is new.
    pub async fn submit(
        &self,
        mut taken: Taken,
        tier: Tier,
        key: &Principal,
    ) -> Result<(Job, bool), Rejection> {
        let (cluster, images) = (&self.node.cluster, taken.needs.keys().cloned().collect());
        let needs = Needs { owner: key.id().clone(), is_created: !key.is_operator(), tier, images };
        self.check(&needs, &mut taken).await?;
        let (mut store, order, record, problems_without_samples) = block_in_place(|| taken.open())?;
        let token = order
            .idempotency_key
            .as_ref()
            .map(|token| format!("token.{}", flashpan_audit::digest(format!("{} {token}", key.id()))));
        let (twin, revision) = self.twin(token.as_deref(), &order.digest).await?;
        if let Some(twin) = twin {
            return Ok((twin, false));
        }
        let (kept, own, running) =
            (cluster.records.keys("record.*.*").await, key_for(key, ""), self.owners());
        let kept = kept.map_err(Rejection::Unreached)?;
        let own_kept = kept.iter().filter(|other| other.starts_with(&own)).count();
        flashpan_eval::check_counts(
            key,
            [kept.len(), own_kept],
            [running.len(), running.iter().filter(|owner| **owner == *key.id()).count()],
        )?;

        let (id, digest) = (record.id.clone(), order.digest.clone());
        let value = Stored {
            record,
            digest,
            token: token.clone(),
            problems_without_samples,
            counted: 0,
            readable: 0,
        };
        let job = Job { key: key_for(key, &id), revision: 0, stored: std::time::SystemTime::now(), value };
        let storing = async {
            Vault::of(cluster, &id).fill(&mut store, &order.options).await?;
            cluster.post(&format!("{NOTICES}{id}"), &needs, None).await?;
            cluster.records.put(&job.key, &job.value, Some(0)).await?;
            let Some(token) = &token else { return Ok(true) };
            cluster.records.put(token, &job.key, Some(revision)).await
        };
        let stored = storing.await;
        if matches!(stored, Ok(true)) {
            return Ok((job, true));
        }
        // What cannot be removed now is removed in time.
        drop(self.discard(&job).await);
        stored.map_err(Rejection::Unreached)?;
        let twin = self.twin(token.as_deref(), &order.digest).await?.0;
        Ok((
            twin.ok_or_else(|| {
                Rejection::Full("the same job was being sent at the same time; retry".into())
            })?,
            false,
        ))
    }

    pub async fn get(&self, id: &str, viewer: &Principal) -> Result<Option<Job>> {
        if flashpan_audit::is_id(id) {
            self.node.cluster.records.get(&key_for(viewer, id)).await
        } else {
            Ok(None)
        }
    }

    /// As it is now.
    pub async fn again(&self, job: &Job) -> Result<Option<Job>> {
        self.node.cluster.records.get(&job.key).await
    }

    /// The newest first.
    pub async fn list(&self, viewer: &Principal, before: Option<&str>, most: usize) -> Result<Vec<Job>> {
        let records = &self.node.cluster.records;
        let (mut keys, before) =
            (records.keys(&key_for(viewer, "*")).await?, before.map(|id| key_for(viewer, id)));
        keys.retain(|key| before.as_ref().is_none_or(|before| key < before));
        let page = futures_util::stream::iter(keys.into_iter().rev().take(most));
        let found: Vec<_> =
            page.map(|key| async move { records.get(&key).await }).buffered(AT_ONCE).try_collect().await?;
        Ok(found.into_iter().flatten().collect())
    }

    fn vault(&self, job: &Job) -> Vault {
        Vault::of(&self.node.cluster, &job.value.record.id)
    }

    /// Of one that has ended.
    pub async fn summary(&self, job: &Job, ks: &[u64]) -> Result<Summary> {
        let Stored { record, counted, problems_without_samples, .. } = &job.value;
        let vault = self.vault(job);
        let tallies: Vec<(u64, u64)> = match vault.value(&format!("tallies.{counted}")).await {
            // It has failed because NATS lost its results, so it has no scores.
            Err(_) if record.state != State::Done && vault.table.state().await?.is_none() => Vec::new(),
            tallies => tallies?,
        };
        Ok(Summary::new(record.progress.clone(), &tallies, *problems_without_samples, ks))
    }

    /// In input order, each with its sample's number.
    pub async fn results(&self, job: &Job, from: u64, most: usize) -> Result<Vec<(u64, Row)>> {
        let (vault, Stored { counted, readable, .. }) = (&self.vault(job), &job.value);
        let read = |index| async move { anyhow::Ok((index, vault.result(index, *counted).await?)) };
        let mut rows = futures_util::stream::iter(from..*readable).map(read).buffered(most.min(AT_ONCE / 4));
        let (mut page, mut bytes) = (Vec::new(), 0);
        while page.len() < most
            && bytes < PAGE_BYTES
            && let Some((index, row)) = rows.try_next().await?
        {
            anyhow::ensure!(
                row.is_some() || !matches!(job.value.record.state, State::Running | State::Done),
                "NATS has lost result {index}"
            );
            page.extend(row.inspect(|row| bytes += row.size()).map(|row| (index, row)));
        }
        Ok(page)
    }

    async fn is_announced(&self, id: &str) -> Result<bool> {
        let board = &self.node.cluster.board;
        board.catch_up().await.map(|()| board.get::<Needs>(&format!("{NOTICES}{id}")).is_some())
    }

    async fn withdraw(&self, id: &str) -> Result<()> {
        if self.is_announced(id).await? {
            self.node.cluster.post(&format!("{NOTICES}{id}"), &(), None).await?;
        }
        Ok(())
    }

    /// Its clerk ends it, or if that takes long, this node does.
    pub async fn cancel(&self, mut job: Job) -> Result<Job> {
        self.withdraw(&job.value.record.id).await?;
        let (mut clerk, patient_until) = (Clerk::default(), tokio::time::Instant::now() + scaled_timeout(1));
        while job.value.record.state == State::Running {
            if tokio::time::Instant::now() > patient_until {
                clerk.step(self, job.clone(), true).await?;
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
            job = self.again(&job).await?.context("the job has been deleted")?;
        }
        Ok(job)
    }

    async fn discard(&self, job: &Job) -> Result<()> {
        // A NATS that is full takes the withdrawal only after there is room.
        let is_withdrawn = self.withdraw(&job.value.record.id).await.is_ok();
        self.node.cluster.records.remove(&job.key).await?;
        self.vault(job).destroy().await?;
        if is_withdrawn { Ok(()) } else { self.withdraw(&job.value.record.id).await }
    }

    pub async fn delete(&self, job: &Job) -> Result<()> {
        if let Some(token) = &job.value.token {
            self.node.cluster.records.remove(token).await?;
        }
        self.discard(job).await
    }

    /// For a key that has been revoked. Its jobs are cancelled, and with `purge` removed.
    pub async fn dismiss(&self, key: &Principal, purge: bool) -> Result<()> {
        if purge || self.owners().contains(key.id()) {
            for job in self.list(key, None, usize::MAX).await? {
                if purge { self.delete(&job).await } else { self.cancel(job).await.map(drop) }?;
            }
        }
        Ok(())
    }
}
