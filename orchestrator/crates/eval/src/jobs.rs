//! A server's jobs: taken in, resumed at its start, and removed when they have been kept long enough.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::Read;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use flashpan_audit::is_id;
use flashpan_host::store::remove_tree;
use flashpan_host::store::room::DiskFull;
use flashpan_host::{lock, with_cure};
use flashpan_runtime::{Error, Permit, Principal, Quota};
use flashpan_types::OwnerId;
use flashpan_types::policy::{InvalidRequest, Tier};
use serde::Deserialize;
use tokio::task::{block_in_place, spawn_blocking};

use super::batch::{self, Order};
use super::{
    Batch, GradingContext, Intake, JobOptions, Record, Row, Rows, State, Taken, invalid, run, sweep,
};

const MAX_UPLOADS: usize = 16;
const MAX_RUNNING: usize = 256;
const MAX_KEPT: usize = 10_000;

/// `[jobs]` in the configuration.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct JobsTable {
    keep_days: Option<f64>,
}

#[derive(Debug, thiserror::Error)]
pub enum Rejection {
    #[error(transparent)]
    Refused(#[from] Error),
    #[error("{0}")]
    Full(String),
    #[error("the job {0} has this Idempotency-Key and another body; use a new key for a new job")]
    Conflict(String),
    #[error("the job could not be stored: {}", with_cure(.0))]
    Unstored(anyhow::Error),
    #[error(
        "the cluster's jobs are out of reach: {0:#}; retry, and if this lasts, the operator should see to NATS"
    )]
    Unreached(anyhow::Error),
}

impl From<anyhow::Error> for Rejection {
    fn from(error: anyhow::Error) -> Rejection {
        let refused = error
            .downcast::<InvalidRequest>()
            .map(Error::from)
            .or_else(|error| error.downcast::<DiskFull>().map(Error::from));
        refused.map_or_else(Rejection::Unstored, Rejection::Refused)
    }
}

#[derive(Debug)]
pub struct Jobs {
    root: PathBuf,
    context: GradingContext,
    keep: Duration,
    /// It lacks the configuration that other keys' jobs are held to, so it leaves those alone.
    is_private: bool,
    /// By id, which is also by age.
    batches: Mutex<BTreeMap<String, Arc<Batch>>>,
    uploads: Quota,
    /// Held from looking for a job's twin until the job has its place.
    placing: Mutex<()>,
    is_stopping: AtomicBool,
}

impl JobsTable {
    pub fn keep(&self) -> Result<Duration> {
        let days = self.keep_days.unwrap_or(7.0);
        ensure!(
            days > 0.0 && days <= 36_500.0,
            "`jobs.keep_days` is {days}; give a value above 0, up to 36500"
        );
        Ok(Duration::from_secs_f64(days * 86_400.0))
    }
}

impl Jobs {
    pub fn start(root: PathBuf, context: GradingContext, keep: Duration, is_private: bool) -> Arc<Jobs> {
        let (batches, placing, uploads) = (Mutex::default(), Mutex::default(), Quota::new(MAX_UPLOADS));
        let jobs = Arc::new(Jobs {
            root,
            context,
            keep,
            is_private,
            batches,
            uploads,
            placing,
            is_stopping: false.into(),
        });
        // One that cannot be read is left as it is, and costs the others nothing.
        jobs.look_around(|error| tracing::warn!("leaving a job aside: {error:#}"));
        tokio::spawn(Jobs::make_rounds(
            Arc::downgrade(&jobs),
            keep.clamp(Duration::from_secs(1), Duration::from_secs(60)),
        ));
        jobs
    }

    fn batches(&self) -> MutexGuard<'_, BTreeMap<String, Arc<Batch>>> {
        lock(&self.batches)
    }

    /// Another server on this home may have added, removed or abandoned some.
    fn look_around(&self, report: impl Fn(anyhow::Error)) {
        let names = fs::read_dir(&self.root).into_iter().flatten().flatten().map(|entry| entry.file_name());
        let mut ids: BTreeSet<_> = names.filter_map(|name| name.into_string().ok()).collect();
        ids.extend(self.batches().keys().cloned());
        ids.iter().filter_map(|id| self.find(id).err()).for_each(report);
    }

    fn find(&self, id: &str) -> Result<Option<Arc<Batch>>> {
        let (_placing, dir) = (lock(&self.placing), self.root.join(id));
        if !is_id(id) || !dir.try_exists()? {
            self.batches().remove(id);
            return Ok(None);
        }
        let known = self.batches().get(id).cloned();
        match known {
            None if self.is_private && self.context.principals.is_created_key(&Order::read(&dir)?.key) => {
                Ok(None)
            }
            None if !self.is_stopping.load(Ordering::Relaxed) => Ok(Some(self.adopt(Batch::load(&dir)?))),
            known => Ok(known),
        }
    }

    fn adopt(&self, batch: Batch) -> Arc<Batch> {
        let (record, batch, context) = (batch.record(), Arc::new(batch), self.context.clone());
        self.batches().insert(record.id.clone(), Arc::clone(&batch));
        if record.state == State::Running {
            if let Err(error) = context.principals.resolve(&batch.order.key) {
                tracing::warn!("job {} is waiting, because {error}", record.id);
            }
            let batch = Arc::clone(&batch);
            tokio::spawn(async move {
                run(&batch, &context)
                    .await
                    .inspect_err(|error| tracing::error!("job {}: {error:#}", record.id))
            });
        }
        batch
    }

    /// Reads and checks a job, on a thread of its own. The ticket counts it as being sent.
    pub async fn take(
        self: &Arc<Self>,
        body: impl Read + Send + 'static,
        key: &Arc<Principal>,
        token: Option<String>,
    ) -> Result<(Taken, Tier, Permit), Rejection> {
        let busy = || Rejection::Full("too many jobs are being sent already; retry shortly".into());
        let (upload, jobs, key) =
            (self.uploads.try_acquire(key).ok_or_else(busy)?, Arc::clone(self), Arc::clone(key));
        let reading = spawn_blocking(move || {
            jobs.take_in(body, &key, token).map(|(taken, tier)| (taken, tier, upload))
        });
        reading.await.map_err(anyhow::Error::from)?
    }

    /// Also returns whether the job is new.
    pub async fn submit(
        self: &Arc<Self>,
        body: impl Read + Send + 'static,
        key: &Arc<Principal>,
        idempotency_key: Option<String>,
    ) -> Result<(Arc<Batch>, bool), Rejection> {
        let (mut taken, tier, _) = self.take(body, key, idempotency_key.clone()).await?;
        for job in std::mem::take(&mut taken.needs).into_values() {
            self.context.runner.scheduler.check(key, Some(tier), job).await?;
        }
        block_in_place(|| self.place(taken, key, idempotency_key))
    }

    fn take_in(
        &self,
        body: impl Read,
        key: &Principal,
        idempotency_key: Option<String>,
    ) -> Result<(Taken, Tier), Rejection> {
        let mut rows = Rows::new(
            flashpan_image::compression::decompress(body)
                .map_err(|error| Error::from(invalid(format!("the body cannot be read: {error:#}"))))?,
        );
        let at = |line: u64, error: anyhow::Error| match error.downcast::<InvalidRequest>() {
            Ok(error) => {
                Rejection::Refused(InvalidRequest::new(error.code, format!("line {line}: {error}")).into())
            }
            Err(error) => error.into(),
        };
        let mut row = rows.read().map_err(|error| at(rows.line, error.into()))?;
        let mut options = JobOptions::default();
        if let Some(first) = row.take_if(|row| row.has("options") && row.names().count() == 1) {
            options = first.need("options").map_err(|error| at(rows.line, error.into()))?;
            row = rows.read().map_err(|error| at(rows.line, error.into()))?;
        }
        let tier = *options.tier.insert(self.context.runner.scheduler.resolve_tier(options.tier)?);
        let mut intake = Intake::begin(&self.root, options, Some(key.rules()?), self.context.disk.clone())?;
        while let Some(line) = row {
            take_line(&mut intake, &line).map_err(|error| at(rows.line, error))?;
            row = rows.read().map_err(|error| at(rows.line, error.into()))?;
        }
        Ok((intake.finish(key.id(), idempotency_key)?, tier))
    }

    fn place(
        &self,
        taken: Taken,
        key: &Principal,
        idempotency_key: Option<String>,
    ) -> Result<(Arc<Batch>, bool), Rejection> {
        let _placing = lock(&self.placing);
        let all: Vec<_> = self.batches().values().cloned().collect();
        let is_twin = |batch: &&Arc<Batch>| {
            idempotency_key.is_some()
                && batch.order.idempotency_key == idempotency_key
                && batch.order.key == *key.id()
        };
        if let Some(twin) = all.iter().find(is_twin) {
            return if twin.order.digest == taken.digest {
                Ok((Arc::clone(twin), false))
            } else {
                Err(Rejection::Conflict(twin.record().id))
            };
        }
        let count = |only_running: bool| {
            let counted =
                || all.iter().filter(|batch| !only_running || batch.watch().borrow().state == State::Running);
            [counted().count(), counted().filter(|batch| batch.order.key == *key.id()).count()]
        };
        check_counts(key, count(false), count(true))?;
        let dir = self.root.join(&taken.id);
        taken.keep(&dir)?;
        Ok((self.adopt(Batch::load(&dir)?), true))
    }

    /// It reads files, so it blocks.
    pub fn get(&self, id: &str, viewer: &Principal) -> Result<Option<Arc<Batch>>, Rejection> {
        let may_see = |order: &Order| self.context.principals.may_see(viewer, &order.key);
        match self.find(id) {
            Ok(found) => Ok(found.filter(|batch| may_see(&batch.order))),
            Err(error) => match Order::read(&self.root.join(id)) {
                Ok(order) if !may_see(&order) => Ok(None),
                Ok(_) if batch::lock(&self.root.join(id)).is_err() => Err(Error::Conflict(
                    "in_use",
                    "another server on this home is running the job; ask that one".into(),
                )
                .into()),
                _ => Err(Rejection::Unstored(error)),
            },
        }
    }

    /// The newest first.
    pub fn all(&self) -> Vec<Arc<Batch>> {
        self.batches().values().rev().cloned().collect()
    }

    pub fn list(&self, viewer: &Principal, before: Option<&str>, most: usize) -> Vec<Record> {
        let own =
            self.all().into_iter().filter(|batch| self.context.principals.may_see(viewer, &batch.order.key));
        own.map(|batch| batch.record())
            .filter(|record| before.is_none_or(|before| *record.id < *before))
            .take(most)
            .collect()
    }

    pub fn delete(&self, batch: &Batch) -> Result<()> {
        let doomed = {
            let _placing = lock(&self.placing);
            self.batches().remove(&batch.record().id);
            batch.condemn()?
        };
        remove_tree(&doomed)
    }

    /// For a key that has been revoked. Its jobs are cancelled, and with `purge` removed.
    pub fn dismiss(&self, owner: &OwnerId, purge: bool) -> Result<()> {
        let mut own = self.all().into_iter().filter(|batch| batch.order.key == *owner);
        own.try_for_each(|batch| if purge { self.delete(&batch) } else { batch.end(State::Cancelled, None) })
    }

    /// For a server that is stopping. The next on this home resumes them.
    pub fn suspend(&self) {
        let _placing = lock(&self.placing);
        self.is_stopping.store(true, Ordering::Relaxed);
        self.batches().values().for_each(|batch| batch.suspend());
    }

    async fn make_rounds(jobs: Weak<Jobs>, pause: Duration) {
        while let Some(jobs) = jobs.upgrade() {
            // A round that panics has said so.
            let _ = spawn_blocking(move || jobs.expire()).await;
            tokio::time::sleep(pause).await;
        }
    }

    fn expire(&self) {
        sweep(&self.root, Duration::MAX);
        let is_over = |ended: &String| {
            humantime::parse_rfc3339(ended).is_ok_and(|ended| ended + self.keep < SystemTime::now())
        };
        self.look_around(drop);
        for batch in self.all().iter().filter(|batch| batch.record().ended.as_ref().is_some_and(is_over)) {
            if let Err(error) = self.delete(batch) {
                tracing::warn!("{error:#}");
            }
        }
    }
}

/// Refuses one more job if there is no room for it. Each pair counts everyone's, and then the key's own.
pub fn check_counts(key: &Principal, kept: [usize; 2], running: [usize; 2]) -> Result<(), Rejection> {
    for (most, [all, own], cure) in
        [(MAX_KEPT, kept, "kept; delete some"), (MAX_RUNNING, running, "running; retry when one has ended")]
    {
        let share = key.share_of(most);
        if all >= most {
            return Err(Rejection::Full(format!("the server has {most} jobs {cure}")));
        } else if own >= share {
            return Err(Rejection::Full(format!("this key has {share} jobs {cure}")));
        }
    }
    Ok(())
}

fn take_line(intake: &mut Intake, line: &Row) -> Result<()> {
    match (line.names().count(), line.object("problem")?, line.object("sample")?) {
        (1, Some(problem), _) => intake.problem(&problem),
        (1, _, Some(sample)) => intake.sample(sample),
        _ => Err(invalid(
            r#"a line must be {"problem": {…}} or {"sample": {…}}; only the first may be {"options": {…}}"#,
        )
        .into()),
    }
}
