//! One job's SQLite file. A result's key is its sample's number, so none can be recorded twice.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rusqlite::{Connection, OpenFlags, OptionalExtension, params};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Row, Verdict};

const VERSION: u32 = 1;
const FILE: &str = "job.db";

/// A page ends once it has this much text.
const PAGE_BYTES: usize = 4 << 20;

const TABLES: &str = "
    CREATE TABLE facts (name TEXT PRIMARY KEY, json TEXT NOT NULL);
    CREATE TABLE problems (id INTEGER PRIMARY KEY, task TEXT NOT NULL UNIQUE, json TEXT NOT NULL);
    CREATE TABLE samples (id INTEGER PRIMARY KEY, problem INTEGER NOT NULL, json TEXT NOT NULL);
    CREATE TABLE results (id INTEGER PRIMARY KEY, problem INTEGER NOT NULL, verdict TEXT NOT NULL, json TEXT NOT NULL);
";
const UNSCORED: &str = "verdict IN ('checker_error', 'internal_error')";

#[derive(Debug)]
pub struct Store(Connection);

#[derive(Debug)]
pub struct Sample {
    pub index: u64,
    pub problem: u64,
    pub row: Row,
}

/// A sample's row with the `fields` that grading gave it.
pub fn whole_row(mut sample: Row, fields: Row, index: u64) -> Row {
    // A results file may be graded again.
    if sample.has("sample_index") {
        ["usage", "case_results", "failure", "receipt_id", "set_aside"]
            .into_iter()
            .for_each(|name| sample.remove(name));
    }
    sample.merge(fields);
    sample.set("sample_index", index);
    sample
}

impl Store {
    /// Nothing is kept of it before [`Store::seal`].
    pub(super) fn create(dir: &Path) -> Result<Store> {
        let connection = Connection::open(dir.join(FILE))?;
        connection.execute_batch(&format!(
            "PRAGMA journal_mode = OFF; PRAGMA user_version = {VERSION}; BEGIN; {TABLES}"
        ))?;
        Ok(Store(connection))
    }

    pub(super) fn seal(self) -> Result<()> {
        self.0.execute_batch("COMMIT; PRAGMA journal_mode = WAL")?;
        self.0.close().map_err(|(_, error)| error.into())
    }

    pub(super) fn open(dir: &Path) -> Result<Store> {
        let open = || {
            let connection = Connection::open_with_flags(
                dir.join(FILE),
                OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX,
            )?;
            connection.busy_timeout(Duration::from_secs(30))?;
            let version: u32 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
            ensure!(version <= VERSION, "it is from a newer Flashpan; upgrade this one");
            // A power cut may then lose the last results, whose samples run again.
            connection.pragma_update(None, "synchronous", "NORMAL")?;
            Ok(Store(connection))
        };
        open().with_context(|| format!("opening the job in {}", dir.display()))
    }

    pub(super) fn fact<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        let json: String =
            self.0.query_row("SELECT json FROM facts WHERE name = ?", [name], |row| row.get(0))?;
        Ok(serde_json::from_str(&json)?)
    }

    pub(super) fn set_fact(&self, name: &str, value: &impl Serialize) -> Result<()> {
        self.0.execute("REPLACE INTO facts VALUES (?, ?)", [name, &serde_json::to_string(value)?])?;
        Ok(())
    }

    pub(super) fn add_problem(&self, task: &str, json: &str) -> Result<()> {
        self.0.prepare_cached("INSERT INTO problems (task, json) VALUES (?, ?)")?.execute([task, json])?;
        Ok(())
    }

    pub(super) fn find_problem(&self, task: &str) -> Result<Option<u64>> {
        Ok(self
            .0
            .prepare_cached("SELECT id FROM problems WHERE task = ?")?
            .query_row([task], |row| row.get(0))
            .optional()?)
    }

    pub(super) fn problem(&self, id: u64) -> Result<Row> {
        let json: String =
            self.0.query_row("SELECT json FROM problems WHERE id = ?", [id], |row| row.get(0))?;
        Ok(Row::parse(&json)?)
    }

    pub(super) fn some_task(&self) -> Result<Option<String>> {
        Ok(self.0.query_row("SELECT task FROM problems LIMIT 1", [], |row| row.get(0)).optional()?)
    }

    pub(super) fn add_sample(&self, index: u64, problem: u64, json: &str) -> Result<()> {
        self.0
            .prepare_cached("INSERT INTO samples VALUES (?, ?, ?)")?
            .execute(params![index, problem, json])?;
        Ok(())
    }

    pub fn problems_attempted(&self) -> Result<u64> {
        Ok(self.0.query_row("SELECT count(DISTINCT problem) FROM samples", [], |row| row.get(0))?)
    }

    /// The lines that `POST /jobs` takes after the options.
    pub fn export(&self, mut to: impl std::io::Write) -> Result<()> {
        let problems = "SELECT json FROM problems WHERE id IN (SELECT problem FROM samples)";
        for (kind, query) in [("problem", problems), ("sample", "SELECT json FROM samples ORDER BY id")] {
            let mut statement = self.0.prepare(query)?;
            for json in statement.query_map([], |row| row.get::<_, String>(0))? {
                writeln!(to, "{{\"{kind}\": {}}}", json?)?;
            }
        }
        Ok(to.flush()?)
    }

    /// The next problems, each with its id.
    pub fn problems(&self, from: u64) -> Result<Vec<(u64, String)>> {
        let query = "SELECT id, json FROM problems WHERE id >= ? ORDER BY id LIMIT 256";
        let (mut statement, mut page, mut bytes) = (self.0.prepare_cached(query)?, Vec::new(), 0);
        let mut rows = statement.query([from])?;
        while let Some(row) = rows.next()?.filter(|_| bytes < PAGE_BYTES) {
            let json: String = row.get(1)?;
            bytes += json.len();
            page.push((row.get(0)?, json));
        }
        Ok(page)
    }

    /// The next samples that have no result.
    pub fn pending(&self, from: u64) -> Result<Vec<Sample>> {
        let query = "SELECT id, problem, json FROM samples s WHERE id >= ?
            AND NOT EXISTS (SELECT 1 FROM results r WHERE r.id = s.id) ORDER BY id LIMIT 256";
        let (mut statement, mut samples, mut bytes) = (self.0.prepare_cached(query)?, Vec::new(), 0);
        let mut rows = statement.query([from])?;
        while let Some(row) = rows.next()?.filter(|_| bytes < PAGE_BYTES) {
            let json = row.get_ref(2)?.as_str()?;
            bytes += json.len();
            samples.push(Sample { index: row.get(0)?, problem: row.get(1)?, row: Row::parse(json)? });
        }
        Ok(samples)
    }

    /// Returns the verdicts of those that were new.
    pub(super) fn add_results(&mut self, results: &[(u64, Row)]) -> Result<Vec<Verdict>> {
        let (transaction, mut added) = (self.0.transaction()?, Vec::new());
        for (index, fields) in results {
            let verdict: Verdict = fields.need("verdict")?;
            let insert = "INSERT OR IGNORE INTO results SELECT id, problem, ?, ? FROM samples WHERE id = ?";
            let count = transaction.prepare_cached(insert)?.execute(params![
                verdict.name(),
                fields.to_string(),
                index
            ])?;
            added.extend((count > 0).then_some(verdict));
        }
        transaction.commit()?;
        Ok(added)
    }

    pub(super) fn forget_unscored(&self) -> Result<()> {
        Ok(self.0.execute(&format!("DELETE FROM results WHERE {UNSCORED}"), []).map(drop)?)
    }

    /// Whole result rows in input order, each with its sample's number. Unless it `may_skip`, it stops at a gap.
    pub fn results(&self, from: u64, most: usize, may_skip: bool) -> Result<Vec<(u64, Row)>> {
        let query = "SELECT id, s.json, r.json FROM results r JOIN samples s USING (id) WHERE id >= ? ORDER BY id LIMIT ?";
        let (mut statement, mut page, mut bytes) = (self.0.prepare_cached(query)?, Vec::new(), 0);
        let mut rows = statement.query(params![from, most])?;
        while let Some(row) = rows.next()?.filter(|_| bytes < PAGE_BYTES) {
            let (index, sample, fields) = (row.get(0)?, row.get_ref(1)?.as_str()?, row.get_ref(2)?.as_str()?);
            if !may_skip && index != from + page.len() as u64 {
                break;
            }
            bytes += sample.len() + fields.len();
            page.push((index, whole_row(Row::parse(sample)?, Row::parse(fields)?, index)));
        }
        Ok(page)
    }

    pub fn each_result(&self, mut take: impl FnMut(&Row) -> Result<()>) -> Result<()> {
        let mut from = 0;
        while let page @ [.., (last, _)] = &self.results(from, 1000, true)?[..] {
            page.iter().try_for_each(|(_, row)| take(row))?;
            from = last + 1;
        }
        Ok(())
    }

    pub(super) fn verdicts(&self) -> Result<BTreeMap<Verdict, u64>> {
        let (mut statement, mut counts) = (self.0.prepare("SELECT verdict FROM results")?, BTreeMap::new());
        for name in statement.query_map([], |row| row.get::<_, String>(0))? {
            *counts.entry(serde_json::from_value(name?.into())?).or_default() += 1;
        }
        Ok(counts)
    }

    /// For each problem with graded samples, how many there are and how many passed. Also how many have none.
    pub(super) fn tallies(&self) -> Result<(Vec<(u64, u64)>, u64)> {
        let query = format!(
            "SELECT count(*), sum(verdict = 'accepted') FROM results WHERE NOT {UNSCORED} GROUP BY problem"
        );
        let tallies = self
            .0
            .prepare(&query)?
            .query_map([], |row| Ok((row.get(0)?, row.get(1)?)))?
            .collect::<Result<_, _>>()?;
        Ok((tallies, self.fact("problems_without_samples")?))
    }
}
