//! Keeps a job's parsed problems in memory, since many samples share each problem.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;

use crate::formats::{Problem, parse_problem};
use crate::options::JobOptions;
use crate::row::Row;
use crate::store::JobStore;

const MAX_BYTES: usize = 128 << 20;

/// Problems that may never be asked for are kept only while the cache is smaller than this.
const MAX_OFFERED_BYTES: usize = 16 << 20;

/// A `ProblemCache` holds one job's parsed problems by id. It is emptied when it grows too large.
#[derive(Debug, Default)]
pub struct ProblemCache {
    by_id: HashMap<u64, Arc<Problem>>,
    bytes: usize,
}

impl ProblemCache {
    /// Returns the problem if it is in the cache.
    pub fn cached(&self, id: u64) -> Option<Arc<Problem>> {
        self.by_id.get(&id).cloned()
    }

    /// Returns the problem, reading it from `store` if it is not in the cache.
    pub(crate) fn get_or_load(
        &mut self,
        id: u64,
        store: &JobStore,
        options: &JobOptions,
    ) -> Result<Arc<Problem>> {
        match self.cached(id) {
            Some(problem) => Ok(problem),
            None => self.add(id, &store.problem_row(id)?, options),
        }
    }

    /// Parses a problem's row, adds the problem to the cache, and returns it.
    pub fn add(&mut self, id: u64, row: &Row, options: &JobOptions) -> Result<Arc<Problem>> {
        if self.bytes > MAX_BYTES {
            *self = ProblemCache::default();
        }
        Ok(self.insert(id, parse_problem(row, options)?))
    }

    /// Keeps a problem that has been parsed for another reason, unless the cache holds many already.
    pub(crate) fn offer(&mut self, id: u64, problem: Problem) {
        if self.bytes < MAX_OFFERED_BYTES {
            self.insert(id, problem);
        }
    }

    fn insert(&mut self, id: u64, problem: Problem) -> Arc<Problem> {
        let problem = Arc::new(problem);
        self.bytes += problem.approximate_bytes();
        self.by_id.insert(id, Arc::clone(&problem));
        problem
    }
}
