//! One job's SQLite database.
//!
//! A result's primary key is its sample's index, so no sample can get two results. The table `facts` holds what is
//! known about the job as a whole, as JSON by name.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rusqlite::{Connection, OpenFlags, OptionalExtension, params};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::evidence::EvidenceKind;
use crate::formats::first_release_evidence;
use crate::job_record::{JobRecord, JobSubmission};
use crate::row::Row;
use crate::tally::{ScoredResult, Tally};
use crate::verdict::{Verdict, result_row};

/// Version 1 has the same tables, and is read in place. Its results lack `evidence`, and fewer formats were known.
const SCHEMA_VERSION: u32 = 2;
const FILE_NAME: &str = "job.db";

/// A page of rows ends once it has this much text.
pub(crate) const PAGE_BYTES: usize = 4 << 20;
/// A page of pending samples has at most this many.
pub(crate) const PAGE_ROWS: usize = 256;

const SUBMISSION_FACT: &str = "order";
const RECORD_FACT: &str = "record";
const PROBLEMS_WITHOUT_SAMPLES_FACT: &str = "problems_without_samples";

const TABLES: &str = "
    CREATE TABLE facts (name TEXT PRIMARY KEY, json TEXT NOT NULL);
    CREATE TABLE problems (id INTEGER PRIMARY KEY, task TEXT NOT NULL UNIQUE, json TEXT NOT NULL);
    CREATE TABLE samples (id INTEGER PRIMARY KEY, problem INTEGER NOT NULL, json TEXT NOT NULL);
    CREATE TABLE results (id INTEGER PRIMARY KEY, problem INTEGER NOT NULL, verdict TEXT NOT NULL, json TEXT NOT NULL);
";

/// This SQL condition matches the results for which [`Verdict::is_scored`] is false.
const IS_UNSCORED: &str = "verdict IN ('checker_error', 'internal_error')";

/// A `JobStore` is one connection to a job's database. Every method blocks.
#[derive(Debug)]
pub struct JobStore {
    connection: Connection,
    is_from_first_release: bool,
    /// This has the evidence for results that lack it, by the id of their problem.
    missing_evidence: RefCell<BTreeMap<u64, EvidenceKind>>,
}

/// A `StoredSample` is a sample as it comes out of the database.
#[derive(Debug)]
pub struct StoredSample {
    /// This is the sample's position in the job's input, from 0.
    pub index: u64,
    pub problem_id: u64,
    pub row: Row,
}

impl JobStore {
    /// Creates an empty database in `dir`. Nothing that is added to it lasts until [`Self::commit_and_close`].
    pub(crate) fn create(dir: &Path) -> Result<JobStore> {
        let connection = Connection::open(dir.join(FILE_NAME))?;
        connection.execute_batch(&format!(
            "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA user_version = {SCHEMA_VERSION}; BEGIN; {TABLES}"
        ))?;
        Ok(JobStore { connection, is_from_first_release: false, missing_evidence: RefCell::default() })
    }

    /// Commits a new database, and switches it to the write-ahead log that lets it be read while results are added.
    ///
    /// Nothing is flushed to the disk. The caller does that once, where SQLite would do it for each step.
    pub(crate) fn commit_and_close(self) -> Result<()> {
        self.connection.execute_batch("COMMIT; PRAGMA journal_mode = WAL")?;
        self.connection.close().map_err(|(_, error)| error.into())
    }

    /// Opens the database of the job in `dir`.
    pub(crate) fn open(dir: &Path) -> Result<JobStore> {
        JobStore::connect(&dir.join(FILE_NAME))
            .with_context(|| format!("opening the job in {}", dir.display()))
    }

    fn connect(path: &Path) -> Result<JobStore> {
        let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let connection = Connection::open_with_flags(path, flags)?;
        connection.busy_timeout(Duration::from_secs(30))?;
        let version: u32 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
        ensure!(version <= SCHEMA_VERSION, "it is from a newer Flashpan; upgrade this one");
        // With this setting a power cut may lose the last results, whose samples then run again.
        connection.pragma_update(None, "synchronous", "NORMAL")?;
        Ok(JobStore { connection, is_from_first_release: version == 1, missing_evidence: RefCell::default() })
    }

    /// Returns who submitted the job, and with which options.
    pub(crate) fn submission(&self) -> Result<JobSubmission> {
        let mut submission: JobSubmission = self.fact(SUBMISSION_FACT)?;
        submission.options.is_from_first_release = self.is_from_first_release;
        Ok(submission)
    }

    /// Stores who submitted the job, and with which options.
    pub(crate) fn set_submission(&self, submission: &JobSubmission) -> Result<()> {
        self.set_fact(SUBMISSION_FACT, submission)
    }

    /// Returns the job's record, as it was when the job was submitted or when it ended.
    pub(crate) fn record(&self) -> Result<JobRecord> {
        self.fact(RECORD_FACT)
    }

    /// Replaces the job's record.
    pub(crate) fn set_record(&self, record: &JobRecord) -> Result<()> {
        self.set_fact(RECORD_FACT, record)
    }

    /// Returns how many of the job's problems have no sample.
    pub(crate) fn problems_without_samples(&self) -> Result<u64> {
        self.fact(PROBLEMS_WITHOUT_SAMPLES_FACT)
    }

    /// Stores how many of the job's problems have no sample.
    pub(crate) fn set_problems_without_samples(&self, count: u64) -> Result<()> {
        self.set_fact(PROBLEMS_WITHOUT_SAMPLES_FACT, &count)
    }

    fn fact<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        let query = "SELECT json FROM facts WHERE name = ?";
        let json: String = self.connection.query_row(query, [name], |row| row.get(0))?;
        Ok(serde_json::from_str(&json)?)
    }

    fn set_fact(&self, name: &str, value: &impl Serialize) -> Result<()> {
        self.connection
            .execute("REPLACE INTO facts VALUES (?, ?)", [name, &serde_json::to_string(value)?])?;
        Ok(())
    }

    /// Adds a problem under its dataset's `task_id`. The database numbers problems in order, from 1.
    pub(crate) fn add_problem(&self, task_id: &str, json: &str) -> Result<()> {
        let insert = "INSERT INTO problems (task, json) VALUES (?, ?)";
        self.connection.prepare_cached(insert)?.execute([task_id, json])?;
        Ok(())
    }

    /// Returns the database's id for the problem that has this `task_id`.
    pub(crate) fn find_problem(&self, task_id: &str) -> Result<Option<u64>> {
        let mut statement = self.connection.prepare_cached("SELECT id FROM problems WHERE task = ?")?;
        Ok(statement.query_row([task_id], |row| row.get(0)).optional()?)
    }

    /// Returns the row of the problem that has this id in the database.
    pub(crate) fn problem_row(&self, id: u64) -> Result<Row> {
        let mut statement = self.connection.prepare_cached("SELECT json FROM problems WHERE id = ?")?;
        let json: String = statement.query_row([id], |row| row.get(0))?;
        Ok(Row::parse(&json)?)
    }

    /// Returns the `task_id` of any one problem, as an example for an error message.
    pub(crate) fn any_task_id(&self) -> Result<Option<String>> {
        Ok(self.connection.query_row("SELECT task FROM problems LIMIT 1", [], |row| row.get(0)).optional()?)
    }

    /// Adds the sample that is at `index` in the job's input.
    pub(crate) fn add_sample(&self, index: u64, problem_id: u64, json: &str) -> Result<()> {
        let insert = "INSERT INTO samples VALUES (?, ?, ?)";
        self.connection.prepare_cached(insert)?.execute(params![index, problem_id, json])?;
        Ok(())
    }

    /// Returns how many problems have at least one sample.
    pub fn problems_with_samples(&self) -> Result<u64> {
        Ok(self.connection.query_row("SELECT count(DISTINCT problem) FROM samples", [], |row| row.get(0))?)
    }

    /// Returns the index of the first sample of the problem that [`JobStore::export`] writes at this `position`, from 0.
    pub fn first_sample_of_exported_problem(&self, position: u64) -> Result<u64> {
        let query = "SELECT min(id) FROM samples GROUP BY problem ORDER BY problem LIMIT 1 OFFSET ?";
        Ok(self.connection.query_row(query, [position], |row| row.get(0))?)
    }

    /// Writes the samples and their problems as the lines that `POST /jobs` takes after the options.
    pub fn export(&self, mut out: impl Write) -> Result<()> {
        let problems = "SELECT json FROM problems WHERE id IN (SELECT problem FROM samples) ORDER BY id";
        let samples = "SELECT json FROM samples ORDER BY id";
        for (kind, query) in [("problem", problems), ("sample", samples)] {
            let mut statement = self.connection.prepare(query)?;
            for json in statement.query_map([], |row| row.get::<_, String>(0))? {
                writeln!(out, "{{\"{kind}\": {}}}", json?)?;
            }
        }
        Ok(out.flush()?)
    }

    /// Returns a page of problems from the id `from` on, each as its id and its JSON.
    pub fn problem_page(&self, from: u64) -> Result<Vec<(u64, String)>> {
        let query = "SELECT id, json FROM problems WHERE id >= ? ORDER BY id LIMIT 256";
        let mut statement = self.connection.prepare_cached(query)?;
        let mut rows = statement.query([from])?;
        let mut page = Vec::new();
        let mut bytes = 0;
        while let Some(row) = rows.next()?
            && bytes < PAGE_BYTES
        {
            let json: String = row.get(1)?;
            bytes += json.len();
            page.push((row.get(0)?, json));
        }
        Ok(page)
    }

    /// Returns a page of the samples that have no result, from the index `from` on.
    pub fn pending_sample_page(&self, from: u64) -> Result<Vec<StoredSample>> {
        let query = "SELECT id, problem, json FROM samples s WHERE id >= ?
            AND NOT EXISTS (SELECT 1 FROM results r WHERE r.id = s.id) ORDER BY id LIMIT ?";
        let mut statement = self.connection.prepare_cached(query)?;
        let mut rows = statement.query(params![from, PAGE_ROWS])?;
        let mut page = Vec::new();
        let mut bytes = 0;
        while let Some(row) = rows.next()?
            && bytes < PAGE_BYTES
        {
            let json = row.get_ref(2)?.as_str()?;
            bytes += json.len();
            page.push(StoredSample { index: row.get(0)?, problem_id: row.get(1)?, row: Row::parse(json)? });
        }
        Ok(page)
    }

    /// Stores results in one transaction, skipping samples that already have one. Returns the verdicts that it stored.
    pub(crate) fn add_results(&mut self, results: &[(u64, Row)]) -> Result<Vec<Verdict>> {
        let insert = "INSERT OR IGNORE INTO results SELECT id, problem, ?, ? FROM samples WHERE id = ?";
        let transaction = self.connection.transaction()?;
        let mut added = Vec::new();
        for (index, fields) in results {
            let verdict: Verdict = fields.require("verdict")?;
            let values = params![verdict.name(), fields.to_string(), index];
            if transaction.prepare_cached(insert)?.execute(values)? > 0 {
                added.push(verdict);
            }
        }
        transaction.commit()?;
        Ok(added)
    }

    /// Deletes the results of samples that could not be graded, so that those samples are pending again.
    pub(crate) fn delete_unscored_results(&self) -> Result<()> {
        self.connection.execute(&format!("DELETE FROM results WHERE {IS_UNSCORED}"), [])?;
        Ok(())
    }

    /// Returns up to `limit` result rows in input order, from the index `from` on, each with its sample's index.
    ///
    /// Unless `skip_gaps` is set, the page ends at the first sample that has no result yet.
    pub fn result_page(&self, from: u64, limit: usize, skip_gaps: bool) -> Result<Vec<(u64, Row)>> {
        let query = "SELECT id, s.json, r.json, r.problem FROM results r JOIN samples s USING (id)
            WHERE id >= ? ORDER BY id LIMIT ?";
        let mut statement = self.connection.prepare_cached(query)?;
        let mut rows = statement.query(params![from, limit])?;
        let mut page = Vec::new();
        let mut bytes = 0;
        while let Some(row) = rows.next()?
            && bytes < PAGE_BYTES
        {
            let index = row.get(0)?;
            if !skip_gaps && index != from + page.len() as u64 {
                break;
            }
            let sample = row.get_ref(1)?.as_str()?;
            let fields = row.get_ref(2)?.as_str()?;
            bytes += sample.len() + fields.len();
            let mut fields = Row::parse(fields)?;
            if !fields.has("evidence") && (self.is_from_first_release || fields.has("passed")) {
                self.missing_evidence(row.get(3)?)?.add_to_first_release_row(&mut fields);
            }
            page.push((index, result_row(Row::parse(sample)?, fields, index)));
        }
        Ok(page)
    }

    /// Calls `visit` with every result row, in input order.
    pub fn for_each_result(&self, mut visit: impl FnMut(&Row) -> Result<()>) -> Result<()> {
        let skip_gaps = true;
        let mut from = 0;
        loop {
            let page = self.result_page(from, 1000, skip_gaps)?;
            let Some((last_index, _)) = page.last() else { return Ok(()) };
            from = last_index + 1;
            for (_, row) in &page {
                visit(row)?;
            }
        }
    }

    /// Returns how many results have each verdict.
    pub(crate) fn verdict_counts(&self) -> Result<BTreeMap<Verdict, u64>> {
        let mut statement = self.connection.prepare("SELECT verdict FROM results")?;
        let mut counts = BTreeMap::new();
        for name in statement.query_map([], |row| row.get::<_, String>(0))? {
            *counts.entry(serde_json::from_value(name?.into())?).or_default() += 1;
        }
        Ok(counts)
    }

    /// Counts the results that are scored.
    pub(crate) fn tally(&self) -> Result<Tally> {
        let query = format!("SELECT problem, json FROM results WHERE NOT {IS_UNSCORED}");
        let mut statement = self.connection.prepare(&query)?;
        let mut rows = statement.query([])?;
        let mut tally = Tally::default();
        while let Some(row) = rows.next()? {
            let problem_id = row.get(0)?;
            let mut result = ScoredResult::parse(row.get_ref(1)?.as_str()?)?;
            if result.evidence.is_none() {
                result.evidence = Some(self.missing_evidence(problem_id)?);
            }
            tally.add(problem_id, result);
        }
        Ok(tally)
    }

    /// Returns the evidence for a problem's results that the first release graded, here or as this job's server.
    fn missing_evidence(&self, problem_id: u64) -> Result<EvidenceKind> {
        if let Some(evidence) = self.missing_evidence.borrow().get(&problem_id) {
            return Ok(*evidence);
        }
        let evidence = first_release_evidence(&self.problem_row(problem_id)?, &self.submission()?.options);
        self.missing_evidence.borrow_mut().insert(problem_id, evidence);
        Ok(evidence)
    }
}
