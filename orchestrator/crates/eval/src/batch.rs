//! One job on disk, and its state as it runs.
//!
//! ```text
//!   running ──▶ done | cancelled | failed
//!      ▲ └─ the process stops, however it does: still running on disk
//!      └──── loaded again
//! ```

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow};
use flashpan_host::file_lock::FileLock;
use flashpan_host::store::remove_tree;
use flashpan_types::OwnerId;
use flashpan_types::policy::Tier;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use utoipa::ToSchema;

use super::{JobOptions, Row, Store, Summary, Verdict};

/// How the name starts of a directory that is not yet a job, or is one no longer.
pub const PARTIAL: &str = ".partial-";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = JobState)]
pub enum State {
    Running,
    Done,
    Cancelled,
    Failed,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct Progress {
    pub samples: u64,
    /// Those with a result
    pub done: u64,
    pub passed: u64,
    /// Those that could not be graded, through Flashpan's fault or the checker's
    pub errors: u64,
    #[schema(value_type = BTreeMap<String, u64>)]
    pub verdicts: BTreeMap<Verdict, u64>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[schema(as = JobRecord)]
pub struct Record {
    pub id: String,
    pub state: State,
    #[schema(required)]
    pub tier: Option<Tier>,
    /// RFC 3339
    pub created: String,
    #[schema(required)]
    pub ended: Option<String>,
    /// Why it failed
    #[schema(required)]
    pub error: Option<String>,
    pub progress: Progress,
    /// This process has stopped working on it.
    #[serde(skip)]
    pub is_idle: bool,
}

/// What was asked for. It never changes.
#[derive(Debug, Serialize, Deserialize)]
pub struct Order {
    /// The caller, as receipts name it.
    pub key: OwnerId,
    pub idempotency_key: Option<String>,
    /// Of the options, the problems and the samples.
    pub digest: String,
    pub options: JobOptions,
}

#[derive(Debug)]
pub struct Batch {
    dir: PathBuf,
    pub order: Order,
    record: watch::Sender<Record>,
    /// With the lock on the directory. Only while it runs here.
    writer: Mutex<Option<(Store, FileLock)>>,
}

pub fn now() -> String {
    humantime::format_rfc3339_millis(SystemTime::now()).to_string()
}

pub fn lock(dir: &Path) -> Result<FileLock> {
    FileLock::at(dir, File::try_lock).map_err(|error| match error.kind() {
        std::io::ErrorKind::WouldBlock => {
            anyhow!("another process is working on the same job, in {}; wait for it to end", dir.display())
        }
        _ => error.into(),
    })
}

impl Order {
    pub fn read(dir: &Path) -> Result<Order> {
        Store::open(dir)?.fact("order")
    }
}

impl Progress {
    pub fn count(&mut self, verdict: Verdict, samples: u64) {
        *self.verdicts.entry(verdict).or_default() += samples;
        self.done += samples;
        self.passed += if verdict == Verdict::Accepted { samples } else { 0 };
        self.errors += if verdict.is_scored() { 0 } else { samples };
    }
}

impl Batch {
    /// As it was left.
    pub fn load(dir: &Path) -> Result<Batch> {
        Batch::open(dir, false)
    }

    /// Running again, whatever it was, with another try for each sample that could not be graded.
    pub fn revive(dir: &Path) -> Result<Batch> {
        Batch::open(dir, true)
    }

    fn open(dir: &Path, revives: bool) -> Result<Batch> {
        let store = Store::open(dir)?;
        let damaged = || format!("the job in {} is damaged; remove it", dir.display());
        let (order, mut record): (_, Record) =
            (store.fact("order").with_context(damaged)?, store.fact("record").with_context(damaged)?);
        let mut writer = None;
        if revives || record.state == State::Running {
            let held = lock(dir)?;
            revives.then(|| store.forget_unscored()).transpose()?;
            (record.state, record.ended, record.error) = (State::Running, None, None);
            record.progress = Progress { samples: record.progress.samples, ..Progress::default() };
            store
                .verdicts()?
                .into_iter()
                .for_each(|(verdict, samples)| record.progress.count(verdict, samples));
            writer = Some((store, held));
        }
        record.is_idle = writer.is_none();
        Ok(Batch { dir: dir.into(), order, record: watch::Sender::new(record), writer: Mutex::new(writer) })
    }

    fn writer(&self) -> MutexGuard<'_, Option<(Store, FileLock)>> {
        self.writer.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn record(&self) -> Record {
        self.record.borrow().clone()
    }

    pub fn watch(&self) -> watch::Receiver<Record> {
        self.record.subscribe()
    }

    /// For reading.
    pub fn store(&self) -> Result<Store> {
        Store::open(&self.dir)
    }

    pub fn summary(&self, ks: &[u64]) -> Result<Summary> {
        let (tallies, unattempted) = self.store()?.tallies()?;
        Ok(Summary::new(self.record().progress, &tallies, unattempted, ks))
    }

    /// Results that come after it has ended are dropped.
    pub fn add(&self, results: &[(u64, Row)]) -> Result<()> {
        if let Some((store, _)) = &mut *self.writer() {
            let verdicts = store.add_results(results).context("recording results")?;
            self.record.send_modify(|record| {
                verdicts.into_iter().for_each(|verdict| record.progress.count(verdict, 1))
            });
        }
        Ok(())
    }

    /// Does nothing if it has ended already.
    pub fn end(&self, state: State, error: Option<String>) -> Result<()> {
        let mut writer = self.writer();
        let Some((store, _held)) = writer.take() else { return Ok(()) };
        let record = Record { state, error, ended: Some(now()), is_idle: true, ..self.record() };
        let saved = store.set_fact("record", &record);
        drop(store);
        self.record.send_replace(record);
        saved
    }

    /// Leaves it for the next process.
    pub fn suspend(&self) {
        *self.writer() = None;
        self.record.send_modify(|record| record.is_idle = true);
    }

    /// It goes at once and whole, even if the process dies halfway. Returns where its files are left.
    pub fn condemn(&self) -> Result<PathBuf> {
        self.suspend();
        let doomed = self.dir.with_file_name(format!("{PARTIAL}{}", self.record().id));
        match fs::rename(&self.dir, &doomed) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(doomed),
            renamed => renamed.map(|()| doomed).with_context(|| format!("removing {}", self.dir.display())),
        }
    }

    pub fn delete(&self) -> Result<()> {
        remove_tree(&self.condemn()?)
    }
}

/// Removes the directories in `root` that nobody holds: those left partial, and any unchanged for `unused`.
pub fn sweep(root: &Path, unused: Duration) {
    for entry in fs::read_dir(root).into_iter().flatten().flatten() {
        // A new one may not have been locked yet.
        let limit = if entry.file_name().to_string_lossy().starts_with(PARTIAL) {
            Duration::from_secs(60)
        } else {
            unused
        };
        let age =
            entry.metadata().and_then(|about| about.modified()).ok().and_then(|time| time.elapsed().ok());
        if age.is_some_and(|age| age > limit)
            && let Ok(_held) = lock(&entry.path())
            && let Err(error) = remove_tree(&entry.path())
        {
            tracing::warn!("{error:#}");
        }
    }
}
