//! The jobs in a server's home: submitted, resumed when the server starts, and deleted when they expire.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use flashpan_audit::is_id;
use flashpan_host::lock;
use flashpan_host::store::remove_tree;
use flashpan_runtime::{Permit, Principal, Quota, RuntimeError};
use flashpan_types::OwnerId;
use flashpan_types::policy::Tier;
use serde::Deserialize;
use tokio::task::{block_in_place, spawn_blocking};
use tokio::time::timeout;

use crate::error::JobError;
use crate::grader::GradingContext;
use crate::intake::StagedJob;
use crate::job::LocalJob;
use crate::job_dir;
use crate::job_limits::{JobCount, check_job_limits};
use crate::job_record::{JobRecord, JobState};
use crate::store::JobStore;
use crate::upload::{UploadOptions, check_modules, read_upload};
use crate::workers::run_job;

const MAX_CONCURRENT_UPLOADS: usize = 16;
/// The rows that uploads have in hand may take this much memory, and each key may have one more row beyond it.
const ROW_BUDGET_BYTES: usize = 128 << 20;

/// A job's database stays open for this long after the job is done, unless the job is deleted sooner.
const CLOSE_DELAY: Duration = Duration::from_millis(250);

/// A `JobsTable` is the `[jobs]` table of the configuration.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct JobsTable {
    keep_days: Option<f64>,
}

impl JobsTable {
    /// Returns how long a job is kept after it has ended.
    pub fn retention(&self) -> Result<Duration> {
        let days = self.keep_days.unwrap_or(7.0);
        ensure!(
            days > 0.0 && days <= 36_500.0,
            "`jobs.keep_days` is {days}; give a value above 0, up to 36500"
        );
        Ok(Duration::from_secs_f64(days * 86_400.0))
    }
}

/// `LocalJobs` holds every job in a server's home, and runs the ones that have not ended.
#[derive(Debug)]
pub struct LocalJobs {
    /// Each job has a directory here, named by its id.
    root: PathBuf,
    context: GradingContext,
    retention: Duration,
    /// A private server lacks the configuration that binds created keys, so it leaves their jobs alone.
    is_private: bool,
    /// Ids sort by age, so the oldest job comes first.
    by_id: Mutex<BTreeMap<String, Arc<LocalJob>>>,
    uploads: Quota,
    rows: Quota,
    /// This is held while a job is added or removed, so that two uploads with one idempotency key make one job.
    membership: Mutex<()>,
    is_stopping: AtomicBool,
}

impl LocalJobs {
    /// Loads the jobs in `root`, resumes the running ones, and starts the task that deletes expired ones.
    pub fn start(
        root: PathBuf,
        context: GradingContext,
        retention: Duration,
        is_private: bool,
    ) -> Arc<LocalJobs> {
        let jobs = Arc::new(LocalJobs {
            root,
            context,
            retention,
            is_private,
            by_id: Mutex::default(),
            uploads: Quota::new(MAX_CONCURRENT_UPLOADS),
            rows: Quota::new(ROW_BUDGET_BYTES),
            membership: Mutex::default(),
            is_stopping: AtomicBool::new(false),
        });
        // A job that cannot be read is left as it is, and does not keep the others from running.
        for error in jobs.rescan() {
            tracing::warn!("leaving a job aside: {error:#}");
        }
        let interval = retention.clamp(Duration::from_secs(1), Duration::from_secs(60));
        tokio::spawn(LocalJobs::expire_periodically(Arc::downgrade(&jobs), interval));
        jobs
    }

    /// Reads an upload, checks that this host can run it, stores it as a job and starts grading it.
    ///
    /// Returns the job and whether it is new. It is not new if an earlier upload had the same idempotency key.
    pub async fn submit(
        self: &Arc<Self>,
        body: impl Read + Send + 'static,
        caller: &Arc<Principal>,
        upload: UploadOptions,
    ) -> Result<(Arc<LocalJob>, bool), JobError> {
        let (mut staged, tier, _) = self.stage_upload(body, caller, upload.clone()).await?;
        for spec in std::mem::take(&mut staged.run_per_image).into_values() {
            self.context.runner.scheduler.check(caller, Some(tier), spec).await?;
        }
        block_in_place(|| self.commit(staged, caller, upload.idempotency_key.as_deref()))
    }

    /// Reads and checks an upload on a blocking thread, without making it a job yet.
    ///
    /// Returns the staged job, its tier, and a permit that counts the upload as in progress until it is dropped.
    pub async fn stage_upload(
        self: &Arc<Self>,
        body: impl Read + Send + 'static,
        caller: &Arc<Principal>,
        upload: UploadOptions,
    ) -> Result<(StagedJob, Tier, Permit), JobError> {
        let Some(permit) = self.uploads.try_acquire(caller) else {
            return Err(JobError::Overloaded("too many jobs are being sent already; retry shortly".into()));
        };
        let row_permit = self.rows.open_share(caller, 1);
        let jobs = Arc::clone(self);
        let uploader = Arc::clone(caller);
        let max_errors = upload.max_errors;
        let reading = spawn_blocking(move || {
            let (staged, tier) = read_upload(body, &jobs.root, &jobs.context, &uploader, upload, row_permit)?;
            Ok::<_, JobError>((staged, tier, permit))
        });
        let (staged, tier, permit) = reading.await.map_err(anyhow::Error::from)??;
        check_modules(&staged, &self.context, caller, tier, max_errors).await?;
        Ok((staged, tier, permit))
    }

    /// Makes a staged job one of this server's, unless it repeats an earlier one. Also returns whether the job is new.
    fn commit(
        &self,
        staged: StagedJob,
        caller: &Principal,
        idempotency_key: Option<&str>,
    ) -> Result<(Arc<LocalJob>, bool), JobError> {
        let _membership = lock(&self.membership);
        let mut kept = JobCount::default();
        let mut running = JobCount::default();
        for job in self.all().into_iter().rev() {
            let is_callers = job.submission.owner == *caller.id();
            if is_callers
                && idempotency_key.is_some()
                && job.submission.idempotency_key.as_deref() == idempotency_key
            {
                if job.submission.digest != staged.digest {
                    return Err(JobError::IdempotencyConflict(job.record().id));
                }
                return Ok((job, false));
            }
            kept.total += 1;
            kept.owned_by_caller += usize::from(is_callers);
            if job.is_running() {
                running.total += 1;
                running.owned_by_caller += usize::from(is_callers);
            }
        }
        check_job_limits(caller, kept, running)?;
        let dir = self.root.join(&staged.id);
        staged.commit(&dir)?;
        Ok((self.register_and_run(LocalJob::load(&dir)?), true))
    }

    /// Adds a job to the table and, unless it has ended, spawns the task that grades it.
    fn register_and_run(&self, job: LocalJob) -> Arc<LocalJob> {
        let job = Arc::new(job);
        let id = job.record().id;
        lock(&self.by_id).insert(id.clone(), Arc::clone(&job));
        if job.is_running() {
            if let Err(error) = self.context.principals.resolve(&job.submission.owner) {
                tracing::warn!("job {id} is waiting, because {error}");
            }
            tokio::spawn(run_and_close(Arc::clone(&job), self.context.clone()));
        }
        job
    }

    /// Brings the table up to date with the disk, where another server on this home may have added, removed or
    /// abandoned jobs. Returns an error for each job that could not be loaded.
    fn rescan(&self) -> Vec<anyhow::Error> {
        let entries = fs::read_dir(&self.root).into_iter().flatten().flatten();
        let mut ids: BTreeSet<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
        ids.extend(lock(&self.by_id).keys().cloned());
        ids.iter().filter_map(|id| self.find_or_load(id).err()).collect()
    }

    /// Returns the job with this id if its directory exists, loading it if it is not yet in the table.
    fn find_or_load(&self, id: &str) -> Result<Option<Arc<LocalJob>>> {
        let _membership = lock(&self.membership);
        let dir = self.root.join(id);
        if !is_id(id) || !dir.try_exists()? {
            lock(&self.by_id).remove(id);
            return Ok(None);
        }
        if let Some(job) = lock(&self.by_id).get(id) {
            return Ok(Some(Arc::clone(job)));
        }
        let is_left_alone = self.is_private && self.context.principals.is_created_key(&read_owner(&dir)?);
        if is_left_alone || self.is_stopping.load(Ordering::Relaxed) {
            return Ok(None);
        }
        Ok(Some(self.register_and_run(LocalJob::load(&dir)?)))
    }

    /// Returns the job with this id, if there is one that `viewer` may see. This reads files, so it blocks.
    pub fn get(&self, id: &str, viewer: &Principal) -> Result<Option<Arc<LocalJob>>, JobError> {
        let may_see = |owner: &OwnerId| self.context.principals.may_see(viewer, owner);
        let load_error = match self.find_or_load(id) {
            Ok(found) => return Ok(found.filter(|job| may_see(&job.submission.owner))),
            Err(error) => error,
        };
        let dir = self.root.join(id);
        match read_owner(&dir) {
            Ok(owner) if !may_see(&owner) => Ok(None),
            Ok(_) if job_dir::lock_job_dir(&dir).is_err() => {
                let message = "another server on this home is running the job; ask that one";
                Err(RuntimeError::Conflict("in_use", message.into()).into())
            }
            _ => Err(JobError::Storage(load_error)),
        }
    }

    /// Returns the jobs of every owner, newest first.
    pub fn all(&self) -> Vec<Arc<LocalJob>> {
        lock(&self.by_id).values().rev().cloned().collect()
    }

    /// Returns the records of up to `limit` jobs that `viewer` may see, newest first, that are older than the job
    /// whose id is `before`.
    pub fn list(&self, viewer: &Principal, before: Option<&str>, limit: usize) -> Vec<JobRecord> {
        self.all()
            .into_iter()
            .filter(|job| self.context.principals.may_see(viewer, &job.submission.owner))
            .map(|job| job.record())
            .filter(|record| before.is_none_or(|before| *record.id < *before))
            .take(limit)
            .collect()
    }

    /// Stops a job and removes its files.
    pub fn delete(&self, job: &LocalJob) -> Result<()> {
        let renamed = {
            let _membership = lock(&self.membership);
            lock(&self.by_id).remove(&job.record().id);
            job.rename_for_deletion()?
        };
        remove_tree(&renamed)?;
        job.removed.notify_one();
        Ok(())
    }

    /// Cancels the jobs of a key that has been revoked or, with `purge`, deletes them.
    pub fn cancel_all_of(&self, owner: &OwnerId, purge: bool) -> Result<()> {
        for job in self.all().iter().filter(|job| job.submission.owner == *owner) {
            if purge {
                self.delete(job)?;
            } else {
                job.end(JobState::Cancelled, None)?;
            }
        }
        Ok(())
    }

    /// Suspends every job, because the server is stopping. The next server on this home resumes them.
    pub fn suspend(&self) {
        let _membership = lock(&self.membership);
        self.is_stopping.store(true, Ordering::Relaxed);
        for job in lock(&self.by_id).values() {
            job.suspend();
        }
    }

    async fn expire_periodically(jobs: Weak<LocalJobs>, interval: Duration) {
        while let Some(jobs) = jobs.upgrade() {
            // The only error is a panic, which the panic hook has already reported.
            let _ = spawn_blocking(move || jobs.delete_expired()).await;
            tokio::time::sleep(interval).await;
        }
    }

    fn delete_expired(&self) {
        job_dir::remove_stale_job_dirs(&self.root, Duration::MAX);
        // Jobs that cannot be loaded are reported once, when the server starts.
        let _ = self.rescan();
        for job in self.all() {
            let ended = job.record().ended.and_then(|ended| humantime::parse_rfc3339(&ended).ok());
            if ended.is_some_and(|ended| ended + self.retention < SystemTime::now())
                && let Err(error) = self.delete(&job)
            {
                tracing::warn!("{error:#}");
            }
        }
    }
}

/// Runs a job, and closes its database where no caller waits for that.
///
/// The last connection to close has SQLite merge its log and flush three times, unless the files have gone. A trainer
/// deletes each job as soon as it has the results, and would otherwise wait for that in every call.
async fn run_and_close(job: Arc<LocalJob>, context: GradingContext) {
    // If this fails, so does the job's own attempt, which is the one that is retried or reported.
    let last_connection = block_in_place(|| job.open_store());
    if let Err(error) = run_job(&job, &context).await {
        tracing::error!("job {}: {error:#}", job.record().id);
    }
    if job.record().state == JobState::Done {
        let _ = timeout(CLOSE_DELAY, job.removed.notified()).await;
    }
    spawn_blocking(move || drop(last_connection));
}

/// Reads the owner of the job in `dir`, without locking the job.
fn read_owner(dir: &Path) -> Result<OwnerId> {
    Ok(JobStore::open(dir)?.submission()?.owner)
}
