//! Taking a job in. Every row is checked and stored before any is run.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use flashpan_host::file_lock::FileLock;
use flashpan_host::store::make_private_dir;
use flashpan_host::store::room::Room;
use flashpan_types::OwnerId;
use flashpan_types::RunRules;
use flashpan_types::policy::{InvalidRequest, RunSpec, quote};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use super::batch::{Order, PARTIAL, lock, now};
use super::formats::{Problem, code, each_sample, task};
use super::{JobOptions, Progress, Record, Row, State, Store, invalid};

const MAX_PROBLEMS: u64 = 1_000_000;
const MAX_SAMPLES: u64 = 10_000_000;
const MAX_BYTES: u64 = 32 << 30;
const MAX_CODE: usize = 16 << 20;
const CACHE_BYTES: usize = 128 << 20;

/// Problems that have been read from the store, as many as fit.
#[derive(Debug, Default)]
pub struct Problems(HashMap<u64, Arc<Problem>>, usize);

impl Problems {
    pub fn cached(&self, id: u64) -> Option<Arc<Problem>> {
        self.0.get(&id).cloned()
    }

    pub fn get(&mut self, id: u64, store: &Store, options: &JobOptions) -> Result<Arc<Problem>> {
        self.cached(id).map_or_else(|| self.add(id, &store.problem(id)?, options), Ok)
    }

    pub fn add(&mut self, id: u64, row: &Row, options: &JobOptions) -> Result<Arc<Problem>> {
        if self.1 > CACHE_BYTES {
            *self = Problems::default();
        }
        let problem = Arc::new(Problem::parse(row, options)?);
        self.1 += problem.size();
        self.0.insert(id, Arc::clone(&problem));
        Ok(problem)
    }
}

/// An error that is the caller's to mend is an [`InvalidRequest`].
#[derive(Debug)]
pub struct Intake<'a> {
    store: Store,
    taken: Taken,
    options: JobOptions,
    /// Absent where another host will run the job, and so knows its languages and limits.
    rules: Option<&'a RunRules>,
    disk: Room,
    cache: Problems,
    /// For each problem, whether it has a sample.
    attempted: Vec<bool>,
    digest: Sha256,
    samples: u64,
    bytes: u64,
}

/// A whole job that has yet to be given its place. Dropped, it leaves nothing.
#[derive(Debug)]
pub struct Taken {
    dir: TempDir,
    held: FileLock,
    pub id: String,
    pub digest: String,
    /// One of the jobs that it will run in each image.
    pub needs: BTreeMap<String, RunSpec>,
}

fn too_much(what: &str) -> InvalidRequest {
    InvalidRequest::new("job_too_large", format!("the job exceeds the limit of {what}; split it"))
}

impl<'a> Intake<'a> {
    pub fn begin(
        root: &Path,
        options: JobOptions,
        rules: Option<&'a RunRules>,
        disk: Room,
    ) -> Result<Intake<'a>> {
        disk.in_home(0)?;
        make_private_dir(root)?;
        let dir = tempfile::Builder::new().prefix(PARTIAL).tempdir_in(root)?;
        let (held, store) = (lock(dir.path())?, Store::create(dir.path())?);
        let taken =
            Taken { dir, held, id: flashpan_audit::new_id(), digest: String::new(), needs: BTreeMap::new() };
        let (cache, attempted, samples, bytes) = Default::default();
        let digest = Sha256::new_with_prefix(serde_json::to_vec(&options)?);
        let intake = Intake { store, taken, options, rules, disk, cache, attempted, digest, samples, bytes };
        // So that a fault in the options is not blamed on the first sample.
        let (problem, sample) =
            (Row::parse(r#"{"cases": [{"expected_stdout": ""}]}"#)?, Row::parse(r#"{"code": ""}"#)?);
        let options = JobOptions { format: None, ..intake.options.clone() };
        let problem = Problem::parse(&problem, &options)?;
        rules.map(|rules| problem.trial(&sample, &options, rules)?.jobs(rules)).transpose()?;
        Ok(intake)
    }

    fn weigh(&mut self, row: &Row) -> Result<String> {
        let json = row.to_string();
        self.digest.update(&json);
        let before = self.bytes;
        self.bytes += json.len() as u64;
        if self.bytes >> 20 > before >> 20 {
            self.disk.in_home(0)?;
        }
        if self.bytes > MAX_BYTES { Err(too_much("32 GiB").into()) } else { Ok(json) }
    }

    pub fn problem(&mut self, row: &Row) -> Result<()> {
        Problem::parse(row, &self.options)?;
        let (task, json) = (task(row)?, self.weigh(row)?);
        match self.store.find_problem(&task)? {
            Some(id) if self.store.problem(id)?.to_string() == json => return Ok(()),
            Some(_) => Err(invalid(format!(
                "an earlier problem has the same id, {}; give each its own",
                quote(&task)
            )))?,
            None if self.attempted.len() as u64 >= MAX_PROBLEMS => Err(too_much("a million problems"))?,
            None => self.attempted.push(false),
        }
        self.store.add_problem(&task, &json)
    }

    pub fn sample(&mut self, row: Row) -> Result<()> {
        let task = task(&row)?;
        let Some(id) = self.store.find_problem(&task)? else {
            let hint = self.store.some_task()?.map_or("no problem came before it".into(), |id| {
                format!("their ids are like {}", quote(&id))
            });
            Err(invalid(format!(
                "no problem has the id {} ({hint}); add the problem, or remove the sample",
                quote(&task)
            )))?
        };
        let problem = self.cache.get(id, &self.store, &self.options)?;
        each_sample(row, |row| {
            if code(row)?.0.len() > MAX_CODE {
                Err(invalid(format!("its code exceeds the limit of {} MiB; shorten it", MAX_CODE >> 20)))?;
            } else if self.samples >= MAX_SAMPLES {
                Err(too_much("ten million samples"))?;
            }
            if let Some(rules) = self.rules {
                let jobs = problem.trial(row, &self.options, rules).and_then(|trial| trial.jobs(rules));
                let jobs = jobs.map_err(|error| {
                    InvalidRequest::new(error.code, format!("for the problem {}: {error}", quote(&task)))
                })?;
                self.taken.needs.extend(jobs.into_iter().map(|job| (job.image_name().into(), job)));
            }
            let json = self.weigh(row)?;
            self.store.add_sample(self.samples, id, &json)?;
            self.attempted[usize::try_from(id)? - 1] = true;
            self.samples += 1;
            Ok(())
        })
    }

    pub fn finish(mut self, key: &OwnerId, idempotency_key: Option<String>) -> Result<Taken> {
        if self.samples == 0 {
            Err(invalid("there are no samples; give at least one"))?;
        }
        self.taken.digest = hex::encode(self.digest.finalize());
        let record = Record {
            id: self.taken.id.clone(),
            state: State::Running,
            tier: self.options.tier,
            created: now(),
            ended: None,
            error: None,
            progress: Progress { samples: self.samples, ..Progress::default() },
            is_idle: false,
        };
        let order = Order {
            key: key.clone(),
            idempotency_key,
            digest: self.taken.digest.clone(),
            options: self.options,
        };
        self.store.set_fact("order", &order)?;
        self.store.set_fact("record", &record)?;
        self.store.set_fact(
            "problems_without_samples",
            &self.attempted.iter().filter(|has_sample| !**has_sample).count(),
        )?;
        self.store.seal().map(|()| self.taken)
    }
}

impl Taken {
    /// For one that is to be kept elsewhere. The last is how many of its problems have no sample.
    pub fn open(&self) -> Result<(Store, Order, Record, u64)> {
        let store = Store::open(self.dir.path())?;
        let (order, record) = (store.fact("order")?, store.fact("record")?);
        store.fact("problems_without_samples").map(|unattempted| (store, order, record, unattempted))
    }

    /// From here on it outlives the process.
    pub fn keep(mut self, place: &Path) -> Result<()> {
        self.held.sync_all()?;
        fs::rename(self.dir.path(), place).with_context(|| format!("making {}", place.display()))?;
        self.dir.disable_cleanup(true);
        Ok(File::open(place.parent().unwrap_or(place))?.sync_all()?)
    }
}
