//! One job on this host's disk, and its state as it runs.
//!
//! ```text
//!   running ──▶ done | cancelled | failed
//!      ▲ └─ the process stops, for any reason: the job is still `running` on disk
//!      └──── the next process loads it, and grades the samples that have no result
//! ```

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result};
use flashpan_host::file_lock::FileLock;
use flashpan_host::lock;
use flashpan_host::store::remove_tree;
use tokio::sync::{Notify, watch};

use crate::job_dir::{self, PARTIAL_PREFIX};
use crate::job_record::{JobProgress, JobRecord, JobState, JobSubmission, now_rfc3339};
use crate::row::Row;
use crate::score::JobSummary;
use crate::store::JobStore;

/// A `LocalJob` is a job whose problems, samples and results are in a directory on this host.
#[derive(Debug)]
pub struct LocalJob {
    dir: PathBuf,
    pub submission: JobSubmission,
    record: watch::Sender<JobRecord>,
    /// There is a writer only while this process is running the job.
    writer: Mutex<Option<JobWriter>>,
    /// A server signals this once it has removed the job's files.
    pub(crate) removed: Notify,
}

/// A `JobWriter` is the one connection that writes a job's results, with the lock that keeps other processes out.
#[derive(Debug)]
struct JobWriter {
    // The fields are dropped in order, so the database is closed before the lock is released.
    store: JobStore,
    dir_lock: FileLock,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum OpenMode {
    KeepState,
    Retry,
}

impl LocalJob {
    /// Opens the job in `dir` in the state that it was left in.
    pub fn load(dir: &Path) -> Result<LocalJob> {
        LocalJob::open(dir, OpenMode::KeepState)
    }

    /// Opens the job in `dir` as running, even if it had ended. Samples that could not be graded get another try.
    pub fn load_for_retry(dir: &Path) -> Result<LocalJob> {
        LocalJob::open(dir, OpenMode::Retry)
    }

    fn open(dir: &Path, mode: OpenMode) -> Result<LocalJob> {
        let store = JobStore::open(dir)?;
        let damaged = || format!("the job in {} is damaged; remove it", dir.display());
        let submission = store.submission().with_context(damaged)?;
        let mut record = store.record().with_context(damaged)?;
        let mut writer = None;
        if mode == OpenMode::Retry || record.state == JobState::Running {
            let dir_lock = job_dir::lock_job_dir(dir)?;
            if mode == OpenMode::Retry {
                store.delete_unscored_results()?;
            }
            record.state = JobState::Running;
            record.ended = None;
            record.error = None;
            // The record is stored only when the job ends, so the progress is counted again from the results.
            record.progress = JobProgress { samples: record.progress.samples, ..JobProgress::default() };
            for (verdict, samples) in store.verdict_counts()? {
                record.progress.add_results(verdict, samples);
            }
            writer = Some(JobWriter { store, dir_lock });
        }
        record.is_idle = writer.is_none();
        Ok(LocalJob {
            dir: dir.into(),
            submission,
            record: watch::Sender::new(record),
            writer: Mutex::new(writer),
            removed: Notify::new(),
        })
    }

    /// Returns the job's current state and progress.
    pub fn record(&self) -> JobRecord {
        self.record.borrow().clone()
    }

    /// Returns a receiver that sees each change to the job's record.
    pub fn watch(&self) -> watch::Receiver<JobRecord> {
        self.record.subscribe()
    }

    /// Says whether the job has yet to end. A suspended job counts as running.
    pub fn is_running(&self) -> bool {
        self.record.borrow().state == JobState::Running
    }

    /// Opens a new connection to the job's database, for reading.
    pub fn open_store(&self) -> Result<JobStore> {
        JobStore::open(&self.dir)
    }

    /// Returns the job's progress, and its pass@k for each of `ks`.
    pub fn summary(&self, ks: &[u64]) -> Result<JobSummary> {
        let store = self.open_store()?;
        Ok(JobSummary::new(self.record().progress, store.tally()?, store.problems_without_samples()?, ks))
    }

    /// Stores results, each a sample's index and the fields that grading gave it. Does nothing once the job is idle.
    pub fn add_results(&self, results: &[(u64, Row)]) -> Result<()> {
        if let Some(writer) = &mut *lock(&self.writer) {
            let verdicts = writer.store.add_results(results).context("recording results")?;
            self.record.send_modify(|record| {
                for verdict in verdicts {
                    record.progress.add_results(verdict, 1);
                }
            });
        }
        Ok(())
    }

    /// Ends the job in `state`, which stops its workers. Does nothing if the job has already ended or been suspended.
    pub fn end(&self, state: JobState, error: Option<String>) -> Result<()> {
        let mut writer = lock(&self.writer);
        let Some(JobWriter { store, dir_lock }) = writer.take() else { return Ok(()) };
        let record = JobRecord { state, error, ended: Some(now_rfc3339()), is_idle: true, ..self.record() };
        let saved = store.set_record(&record);
        drop(store);
        self.record.send_replace(record);
        drop(dir_lock);
        saved
    }

    /// Stops the job's workers and unlocks its directory, so that the next process can resume it.
    pub fn suspend(&self) {
        *lock(&self.writer) = None;
        self.record.send_modify(|record| record.is_idle = true);
    }

    /// Suspends the job and renames its directory to a partial one, which the caller then removes.
    ///
    /// The rename deletes the job atomically, even if the process dies before the files are gone. Returns the new path.
    pub(crate) fn rename_for_deletion(&self) -> Result<PathBuf> {
        self.suspend();
        let renamed = self.dir.with_file_name(format!("{PARTIAL_PREFIX}{}", self.record().id));
        match fs::rename(&self.dir, &renamed) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                Err(error).with_context(|| format!("removing {}", self.dir.display()))
            }
            _ => Ok(renamed),
        }
    }

    /// Stops the job and removes its files.
    pub fn delete(&self) -> Result<()> {
        remove_tree(&self.rename_for_deletion()?)
    }
}
