//! A server's jobs: taken in, resumed at its start, and removed when they have been kept long enough.

use std::collections::BTreeMap;
use std::fs;
use std::io::Read;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use serde::Deserialize;
use tokio::sync::Semaphore;
use tokio::task::{block_in_place, spawn_blocking};

use super::batch::PARTIAL;
use super::{Batch, Intake, JobOptions, Record, Row, Rows, State, Taken, invalid, run, sweep};
use crate::policy::Invalid;
use crate::sandbox::{Engine, Error};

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
    #[error("the job could not be stored: {0:#}")]
    Unstored(anyhow::Error),
}

impl From<anyhow::Error> for Rejection {
    fn from(error: anyhow::Error) -> Rejection {
        error
            .downcast::<Invalid>()
            .map_or_else(Rejection::Unstored, |invalid| Rejection::Refused(invalid.into()))
    }
}

#[derive(Debug)]
pub struct Jobs {
    root: PathBuf,
    engine: Arc<Engine>,
    keep: Duration,
    /// By id, which is also by age.
    batches: Mutex<BTreeMap<String, Arc<Batch>>>,
    uploads: Arc<Semaphore>,
    /// Held from looking for a job's twin until the job has its place.
    placing: Mutex<()>,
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
    pub fn start(root: PathBuf, engine: Arc<Engine>, keep: Duration) -> Arc<Jobs> {
        let (batches, placing, uploads) =
            (Mutex::default(), Mutex::default(), Arc::new(Semaphore::new(MAX_UPLOADS)));
        let jobs = Arc::new(Jobs { root, engine, keep, batches, uploads, placing });
        for entry in fs::read_dir(&jobs.root).into_iter().flatten().flatten() {
            // One that cannot be read is left as it is, and costs the others nothing.
            if !entry.file_name().to_string_lossy().starts_with(PARTIAL)
                && let Err(error) = Batch::load(&entry.path()).map(|batch| jobs.adopt(batch))
            {
                tracing::warn!("leaving a job aside: {error:#}");
            }
        }
        tokio::spawn(Jobs::make_rounds(
            Arc::downgrade(&jobs),
            keep.clamp(Duration::from_secs(1), Duration::from_secs(60)),
        ));
        jobs
    }

    fn batches(&self) -> MutexGuard<'_, BTreeMap<String, Arc<Batch>>> {
        self.batches.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn adopt(&self, batch: Batch) -> Arc<Batch> {
        let (record, batch, engine) = (batch.record(), Arc::new(batch), Arc::clone(&self.engine));
        self.batches().insert(record.id.clone(), Arc::clone(&batch));
        if record.state == State::Running {
            let batch = Arc::clone(&batch);
            tokio::spawn(async move {
                run(&batch, &engine)
                    .await
                    .inspect_err(|error| tracing::error!("job {}: {error:#}", record.id))
            });
        }
        batch
    }

    /// Also returns whether the job is new. `body` is read on a thread of its own.
    pub async fn submit(
        self: &Arc<Self>,
        body: impl Read + Send + 'static,
        key: &str,
        idempotency_key: Option<String>,
    ) -> Result<(Arc<Batch>, bool), Rejection> {
        let busy = |_| Rejection::Full(format!("{MAX_UPLOADS} jobs are being sent already; retry shortly"));
        let upload = Arc::clone(&self.uploads).try_acquire_owned().map_err(busy)?;
        let (jobs, owner, token) = (Arc::clone(self), key.to_owned(), idempotency_key.clone());
        let reading = spawn_blocking(move || (jobs.take_in(body, &owner, token), upload).0);
        let (mut taken, tier) = reading.await.map_err(anyhow::Error::from)??;
        for job in std::mem::take(&mut taken.needs).into_values() {
            self.engine.check(Some(tier), job).await?;
        }
        block_in_place(|| self.place(taken, key, idempotency_key))
    }

    fn take_in(
        &self,
        body: impl Read,
        key: &str,
        idempotency_key: Option<String>,
    ) -> Result<(Taken, crate::policy::Tier), Rejection> {
        let mut rows = Rows::new(
            crate::image::compression::decompress(body)
                .map_err(|error| Error::from(invalid(format!("the body cannot be read: {error:#}"))))?,
        );
        let at = |line: u64, error: anyhow::Error| match error.downcast::<Invalid>() {
            Ok(error) => Rejection::Refused(Invalid::new(error.code, format!("line {line}: {error}")).into()),
            Err(error) => Rejection::Unstored(error),
        };
        let mut row = rows.read().map_err(|error| at(rows.line, error.into()))?;
        let mut options = JobOptions::default();
        if let Some(first) = row.take_if(|row| row.has("options") && row.names().count() == 1) {
            options = first.need("options").map_err(|error| at(rows.line, error.into()))?;
            row = rows.read().map_err(|error| at(rows.line, error.into()))?;
        }
        let tier = *options.tier.insert(self.engine.admit_tier(options.tier)?);
        let mut intake = Intake::begin(&self.root, options, Some(&self.engine.services))?;
        while let Some(line) = row {
            take_line(&mut intake, &line).map_err(|error| at(rows.line, error))?;
            row = rows.read().map_err(|error| at(rows.line, error.into()))?;
        }
        Ok((intake.finish(key, idempotency_key)?, tier))
    }

    fn place(
        &self,
        taken: Taken,
        key: &str,
        idempotency_key: Option<String>,
    ) -> Result<(Arc<Batch>, bool), Rejection> {
        let _placing = self.placing.lock().unwrap_or_else(PoisonError::into_inner);
        let all: Vec<_> = self.batches().values().cloned().collect();
        let is_twin = |batch: &&Arc<Batch>| {
            idempotency_key.is_some()
                && batch.order.idempotency_key == idempotency_key
                && batch.order.key == key
        };
        if let Some(twin) = all.iter().find(is_twin) {
            return if twin.order.digest == taken.digest {
                Ok((Arc::clone(twin), false))
            } else {
                Err(Rejection::Conflict(twin.record().id))
            };
        } else if all.len() >= MAX_KEPT {
            return Err(Rejection::Full(format!("the server keeps at most {MAX_KEPT} jobs; delete some")));
        } else if all.iter().filter(|batch| batch.watch().borrow().state == State::Running).count()
            >= MAX_RUNNING
        {
            return Err(Rejection::Full(format!(
                "{MAX_RUNNING} jobs are running already; retry when one has ended"
            )));
        }
        let dir = self.root.join(&taken.id);
        taken.keep(&dir)?;
        Ok((self.adopt(Batch::load(&dir)?), true))
    }

    pub fn get(&self, id: &str) -> Option<Arc<Batch>> {
        self.batches().get(id).cloned()
    }

    /// The newest first.
    pub fn list(&self, before: Option<&str>, most: usize) -> Vec<Record> {
        let batches = self.batches();
        let older = batches.iter().rev().filter(|(id, _)| before.is_none_or(|before| id.as_str() < before));
        older.take(most).map(|(_, batch)| batch.record()).collect()
    }

    /// Returns whether there was such a job.
    pub fn delete(&self, id: &str) -> Result<bool> {
        let Some(batch) = self.batches().remove(id) else { return Ok(false) };
        batch.delete().map(|()| true)
    }

    /// For a server that is stopping. Its next start resumes them.
    pub fn suspend(&self) {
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
        for record in self
            .list(None, usize::MAX)
            .into_iter()
            .filter(|record| record.ended.as_ref().is_some_and(is_over))
        {
            if let Err(error) = self.delete(&record.id) {
                tracing::warn!("{error:#}");
            }
        }
    }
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
