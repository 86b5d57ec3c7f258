//! Checks a new job's rows, and writes them to a staged database. No sample runs until every row has passed.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail};
use flashpan_host::durable::{self, DirSync};
use flashpan_host::file_lock::FileLock;
use flashpan_host::store::disk_reserve::DiskReserve;
use flashpan_host::store::make_private_dir;
use flashpan_types::policy::{InvalidRequest, RunSpec, quote};
use flashpan_types::{OwnerId, RunRules};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::error::invalid_field;
use crate::formats::{Problem, for_each_sample, parse_problem, sample_code, task_id};
use crate::job_dir::{self, PARTIAL_PREFIX};
use crate::job_record::{JobProgress, JobRecord, JobState, JobSubmission, now_rfc3339};
use crate::module_needs::ModuleNeeds;
use crate::options::JobOptions;
use crate::problem_cache::ProblemCache;
use crate::row::Row;
use crate::store::JobStore;

/// A job may have this many problems.
pub const MAX_PROBLEMS: u64 = 1_000_000;
const MAX_SAMPLES: u64 = 10_000_000;
const MAX_JOB_BYTES: u64 = 32 << 30;
/// A sample may have this much code.
pub const MAX_CODE_BYTES: usize = 16 << 20;

/// An `Intake` builds a [`StagedJob`] from problems and samples, one row at a time.
///
/// Where a row is at fault, its methods return an error that downcasts to [`InvalidRequest`].
#[derive(Debug)]
pub struct Intake<'a> {
    store: JobStore,
    staged: StagedJob,
    options: JobOptions,
    /// There are no rules if another host will run the job, because only that host knows its languages and limits.
    rules: Option<&'a RunRules>,
    disk: DiskReserve,
    problems: ProblemCache,
    /// This has an entry for each problem, in the order of their ids, which start at 1.
    problem_has_sample: Vec<bool>,
    digest: Sha256,
    sample_count: u64,
    total_bytes: u64,
}

/// A `StagedJob` is a complete, checked job in a temporary directory. Dropping it removes the directory.
#[derive(Debug)]
pub struct StagedJob {
    dir: TempDir,
    _dir_lock: FileLock,
    pub id: String,
    /// This is the SHA-256 of the options, the problems and the samples.
    pub digest: String,
    /// The options, the problems and the samples take this many bytes as JSON.
    pub input_bytes: u64,
    /// For each image that the job uses, this holds one of its runs, so that a host can check that it can run them.
    pub run_per_image: BTreeMap<String, RunSpec>,
    pub module_needs: ModuleNeeds,
    /// If the job was uploaded, this has each problem's line, in the order of their ids.
    pub(crate) problem_lines: Vec<u64>,
}

impl<'a> Intake<'a> {
    /// Checks the options, and starts an empty job in a temporary directory below `root`.
    pub fn begin(
        root: &Path,
        options: JobOptions,
        rules: Option<&'a RunRules>,
        disk: DiskReserve,
    ) -> Result<Intake<'a>> {
        disk.check_home(0)?;
        make_private_dir(root)?;
        let dir = tempfile::Builder::new().prefix(PARTIAL_PREFIX).tempdir_in(root)?;
        let dir_lock = job_dir::lock_job_dir(dir.path())?;
        let store = JobStore::create(dir.path())?;
        let staged = StagedJob {
            dir,
            _dir_lock: dir_lock,
            id: flashpan_audit::new_id(),
            digest: String::new(),
            input_bytes: 0,
            run_per_image: BTreeMap::new(),
            module_needs: ModuleNeeds::default(),
            problem_lines: Vec::new(),
        };
        let intake = Intake {
            store,
            staged,
            digest: Sha256::new_with_prefix(serde_json::to_vec(&options)?),
            options,
            rules,
            disk,
            problems: ProblemCache::default(),
            problem_has_sample: Vec::new(),
            sample_count: 0,
            total_bytes: 0,
        };
        intake.check_options()?;
        Ok(intake)
    }

    /// Tries the options on an empty problem and sample, so that a fault in them is not blamed on the first real
    /// sample.
    fn check_options(&self) -> Result<()> {
        let options = JobOptions { format: None, ..self.options.clone() };
        let problem = parse_problem(&Row::parse(r#"{"cases": [{"expected_stdout": ""}]}"#)?, &options)?;
        if let Some(rules) = self.rules {
            let sample = Row::parse(r#"{"code": ""}"#)?;
            problem.judge_spec(&sample, &options, rules)?.validated_runs(rules)?;
        }
        Ok(())
    }

    /// Checks and stores a problem. An exact repeat of an earlier problem is ignored.
    pub fn add_problem(&mut self, row: &Row) -> Result<()> {
        let problem = parse_problem(row, &self.options)?;
        let task = task_id(row)?;
        let json = row.to_string();
        self.count_and_hash(&json)?;
        if let Some(earlier) = self.store.find_problem(&task)? {
            if self.store.problem_row(earlier)?.to_string() == json {
                return Ok(());
            }
            bail!(invalid_field(format!(
                "an earlier problem has the same id, {}; give each its own",
                quote(&task)
            )));
        }
        if self.problem_has_sample.len() as u64 >= MAX_PROBLEMS {
            bail!(job_too_large("a million problems"));
        }
        self.problem_has_sample.push(false);
        self.problems.offer(self.problem_has_sample.len() as u64, problem);
        self.store.add_problem(&task, &json)
    }

    /// Notes the line of an upload that held the problem that has just been added, unless that was a repeat.
    pub(crate) fn note_problem_line(&mut self, line: u64) {
        self.staged.problem_lines.resize(self.problem_has_sample.len(), line);
    }

    /// Returns the row of a problem that has been added.
    pub fn problem_row(&self, task_id: &str) -> Result<Row> {
        self.store.problem_row(self.store.find_problem(task_id)?.context("the job has no such problem")?)
    }

    /// Checks and stores the sample in `row`, or each of its samples if it has a list of them.
    pub fn add_samples(&mut self, row: Row) -> Result<()> {
        let task = task_id(&row)?;
        let Some(problem_id) = self.store.find_problem(&task)? else {
            let hint = match self.store.any_task_id()? {
                Some(example) => format!("their ids are like {}", quote(&example)),
                None => "no problem came before it".into(),
            };
            bail!(invalid_field(format!(
                "no problem has the id {} ({hint}); add the problem, or remove the sample",
                quote(&task)
            )));
        };
        let problem = self.problems.get_or_load(problem_id, &self.store, &self.options)?;
        for_each_sample(row, |sample| {
            self.check_sample(sample, &problem, &task)?;
            self.note_modules(&problem, problem_id, &task)?;
            self.store_sample(sample, problem_id)
        })
    }

    /// Refuses a sample that is over a limit or could not be run, and notes the images that it needs.
    fn check_sample(&mut self, sample: &Row, problem: &Problem, task: &str) -> Result<(), InvalidRequest> {
        if sample_code(sample)?.text.len() > MAX_CODE_BYTES {
            let limit_mib = MAX_CODE_BYTES >> 20;
            return Err(invalid_field(format!("its code exceeds the limit of {limit_mib} MiB; shorten it")));
        }
        if self.sample_count >= MAX_SAMPLES {
            return Err(job_too_large("ten million samples"));
        }
        if let Some(rules) = self.rules {
            let runs = problem
                .judge_spec(sample, &self.options, rules)
                .and_then(|spec| spec.validated_runs(rules))
                .map_err(|error| error.prefixed(format!("for the problem {}", quote(task))))?;
            self.staged.run_per_image.extend(runs.into_iter().map(|run| (run.image_name().into(), run)));
        }
        Ok(())
    }

    /// Notes the modules that a problem needs, if the next sample is its first.
    fn note_modules(&mut self, problem: &Problem, problem_id: u64, task: &str) -> Result<()> {
        let modules = problem.required_modules();
        if let Some(rules) = self.rules
            && !modules.is_empty()
            && !self.problem_has_sample[usize::try_from(problem_id)? - 1]
        {
            let search = problem.module_search(&self.options, rules)?;
            self.staged.module_needs.add(problem_id, task, self.sample_count, modules, search);
        }
        Ok(())
    }

    fn store_sample(&mut self, sample: &Row, problem_id: u64) -> Result<()> {
        let json = sample.to_string();
        self.count_and_hash(&json)?;
        self.store.add_sample(self.sample_count, problem_id, &json)?;
        self.problem_has_sample[usize::try_from(problem_id)? - 1] = true;
        self.sample_count += 1;
        Ok(())
    }

    /// Adds a row to the job's digest and size. The disk's free space is checked again after each MiB.
    fn count_and_hash(&mut self, json: &str) -> Result<()> {
        self.digest.update(json);
        let mib_before = self.total_bytes >> 20;
        self.total_bytes += json.len() as u64;
        if self.total_bytes >> 20 > mib_before {
            self.disk.check_home(0)?;
        }
        if self.total_bytes > MAX_JOB_BYTES {
            bail!(job_too_large("32 GiB"));
        }
        Ok(())
    }

    /// Writes the job's submission and its first record, and closes the database.
    pub fn finish(mut self, owner: &OwnerId, idempotency_key: Option<String>) -> Result<StagedJob> {
        if self.sample_count == 0 {
            bail!(invalid_field("there are no samples; give at least one"));
        }
        self.staged.input_bytes = self.total_bytes;
        self.staged.digest = hex::encode(self.digest.finalize());
        let record = JobRecord {
            id: self.staged.id.clone(),
            state: JobState::Running,
            tier: self.options.tier,
            created: now_rfc3339(),
            ended: None,
            error: None,
            progress: JobProgress { samples: self.sample_count, ..JobProgress::default() },
            is_idle: false,
        };
        self.store.set_submission(&JobSubmission {
            owner: owner.clone(),
            idempotency_key,
            digest: self.staged.digest.clone(),
            options: self.options,
        })?;
        self.store.set_record(&record)?;
        let without_samples = self.problem_has_sample.iter().filter(|has_sample| !**has_sample).count();
        self.store.set_problems_without_samples(without_samples as u64)?;
        self.store.commit_and_close()?;
        Ok(self.staged)
    }
}

impl StagedJob {
    /// Opens the staged database, for a job that is to be copied to a cluster.
    ///
    /// Also returns the job's submission, its record, and the number of its problems that have no sample.
    pub fn open(&self) -> Result<(JobStore, JobSubmission, JobRecord, u64)> {
        let store = JobStore::open(self.dir.path())?;
        let submission = store.submission()?;
        let record = store.record()?;
        let problems_without_samples = store.problems_without_samples()?;
        Ok((store, submission, record, problems_without_samples))
    }

    /// Moves the job to `job_dir`, where it outlives this process and a power cut.
    pub fn commit(mut self, job_dir: &Path) -> Result<()> {
        durable::commit_dir(self.dir.path(), job_dir, DirSync::FilesEntriesAndName)
            .with_context(|| format!("making {}", job_dir.display()))?;
        self.dir.disable_cleanup(true);
        Ok(())
    }
}

/// This is the code of the error for a job that is over a limit as a whole.
pub const JOB_TOO_LARGE: &str = "job_too_large";

fn job_too_large(limit: &str) -> InvalidRequest {
    InvalidRequest::new(JOB_TOO_LARGE, format!("the job exceeds the limit of {limit}; split it"))
}
