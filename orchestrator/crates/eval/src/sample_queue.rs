//! Decides which of a job's samples each worker grades next.
//!
//! A worker's tests plan each problem once, or are compiled for it, which takes longer than a short sample does. So a
//! worker gets the samples of problems that it has already had, and otherwise a problem that no worker has had. It takes
//! another worker's sample rather than wait.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use anyhow::Result;

use crate::formats::Problem;
use crate::options::JobOptions;
use crate::problem_cache::ProblemCache;
use crate::store::{JobStore, PAGE_BYTES, PAGE_ROWS, StoredSample};

/// Larger problems are graded in input order, so that the workers share one copy and do not each hold another.
const MAX_ASSIGNED_PROBLEM_BYTES: usize = 256 << 10;

/// The assignments are forgotten when there are this many, so that they do not grow with the job.
const MAX_ASSIGNMENTS: usize = 1 << 16;

/// A `SampleQueue` hands out a job's samples that have no result. It holds less than two pages of them.
pub struct SampleQueue {
    store: JobStore,
    problems: ProblemCache,
    window: Window,
    /// The next page starts at this index. It is `None` once every page has been read.
    next_page: Option<u64>,
}

impl SampleQueue {
    /// Returns the queue of the samples in `store`.
    pub fn new(store: JobStore) -> SampleQueue {
        SampleQueue {
            store,
            problems: ProblemCache::default(),
            window: Window::default(),
            next_page: Some(0),
        }
    }

    /// Removes the next sample for `worker`, and returns it with its problem. If this fails, the sample stays.
    pub fn pop(
        &mut self,
        worker: usize,
        options: &JobOptions,
    ) -> Result<Option<(StoredSample, Arc<Problem>)>> {
        let position = loop {
            match (self.window.choose(worker, self.next_page.is_some()), self.next_page) {
                (Some(position), _) => break position,
                (None, Some(from)) => self.read_page(from)?,
                (None, None) => return Ok(None),
            }
        };
        let problem =
            self.problems.get_or_load(self.window.samples[position].problem_id, &self.store, options)?;
        Ok(Some((self.window.take(position, worker, is_worth_assigning(&problem)), problem)))
    }

    /// Does as [`SampleQueue::pop`], unless that would read the database.
    pub fn pop_from_memory(&mut self, worker: usize) -> Option<(StoredSample, Arc<Problem>)> {
        let position = self.window.choose(worker, self.next_page.is_some())?;
        let problem = self.problems.cached(self.window.samples[position].problem_id)?;
        Some((self.window.take(position, worker, is_worth_assigning(&problem)), problem))
    }

    fn read_page(&mut self, from: u64) -> Result<()> {
        let page = self.store.pending_sample_page(from)?;
        self.next_page = page.last().map(|sample| sample.index + 1);
        self.window.extend(page);
        Ok(())
    }
}

fn is_worth_assigning(problem: &Problem) -> bool {
    problem.has_test_code() && problem.approximate_bytes() <= MAX_ASSIGNED_PROBLEM_BYTES
}

/// A `Window` holds the samples that have been read and not yet taken, and knows which workers have had each problem.
#[derive(Default)]
struct Window {
    /// These are in input order.
    samples: VecDeque<StoredSample>,
    bytes: usize,
    /// Each assignment is a problem's id and a worker that has had that problem.
    assignments: HashSet<(u64, usize)>,
    assigned_problems: HashSet<u64>,
}

impl Window {
    fn extend(&mut self, page: Vec<StoredSample>) {
        self.bytes += page.iter().map(|sample| sample.row.approximate_bytes()).sum::<usize>();
        self.samples.extend(page);
    }

    /// Returns the position of the sample that `worker` should take, unless another page should be read first or there
    /// is no sample.
    ///
    /// A page is read only when every sample here is another worker's, and each worker takes its oldest first. So no
    /// sample is passed over for long, and results can be streamed in input order.
    fn choose(&self, worker: usize, has_more_pages: bool) -> Option<usize> {
        let problem_ids = || self.samples.iter().map(|sample| sample.problem_id);
        let has_room = self.samples.len() < PAGE_ROWS && self.bytes < PAGE_BYTES;
        let must_take_any = !(self.samples.is_empty() || (has_more_pages && has_room));
        problem_ids()
            .position(|id| !self.assigned_problems.contains(&id) || self.assignments.contains(&(id, worker)))
            .or(must_take_any.then_some(0))
    }

    fn take(&mut self, position: usize, worker: usize, assigns_problem: bool) -> StoredSample {
        let sample = self.samples.remove(position).expect("the position was chosen from these samples");
        self.bytes -= sample.row.approximate_bytes();
        if assigns_problem {
            if self.assignments.len() >= MAX_ASSIGNMENTS {
                self.assignments.clear();
                self.assigned_problems.clear();
            }
            self.assignments.insert((sample.problem_id, worker));
            self.assigned_problems.insert(sample.problem_id);
        }
        sample
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use serde_json::{Value, json};

    use super::*;
    use crate::row::Row;

    /// Returns a queue of samples for these problems, which all have the same `tests`.
    fn queue(tests: &Value, problem_ids: &[u64]) -> (SampleQueue, tempfile::TempDir) {
        let dir = tempfile::tempdir().unwrap();
        let store = JobStore::create(dir.path()).unwrap();
        for id in 1..=*problem_ids.iter().max().unwrap() {
            store.add_problem(&id.to_string(), &tests.to_string()).unwrap();
        }
        for (index, problem_id) in (0..).zip(problem_ids) {
            store.add_sample(index, *problem_id, &Row::default().to_string()).unwrap();
        }
        (SampleQueue::new(store), dir)
    }

    /// Lets the workers take samples in this order, over and over, until one gets none. Returns who took which.
    fn drain(queue: &mut SampleQueue, turns: &[usize]) -> Vec<(usize, StoredSample)> {
        let take = |&worker: &usize| {
            let taken =
                queue.pop_from_memory(worker).or_else(|| queue.pop(worker, &JobOptions::default()).unwrap());
            assert!(queue.window.samples.len() < 2 * PAGE_ROWS);
            taken.map(|(sample, _)| (worker, sample))
        };
        turns.iter().cycle().map_while(take).collect()
    }

    fn test_code() -> Value {
        json!({"tests": "assert f()"})
    }

    #[test]
    fn few_problems_meet_a_second_worker_whether_their_samples_are_adjacent_or_not() {
        let in_turn: Vec<_> = (0..1000).map(|index| index % 101 + 1).collect();
        let adjacent: Vec<_> = (0..1000).map(|index| index / 10 + 1).collect();
        for problem_ids in [in_turn, adjacent] {
            let (mut queue, _dir) = queue(&test_code(), &problem_ids);
            let taken = drain(&mut queue, &[0, 1, 2, 3]);
            let meetings: BTreeSet<_> =
                taken.iter().map(|(worker, sample)| (worker, sample.problem_id)).collect();
            // In input order there would be 400.
            assert!(meetings.len() < 120, "{}", meetings.len());
        }
    }

    #[test]
    fn no_worker_is_turned_away_until_each_sample_has_been_taken_once() {
        for (problems, turns) in [(1, &[0, 1, 2][..]), (7, &[0, 0, 0, 0, 0, 1]), (300, &[0, 1, 1, 2])] {
            let problem_ids: Vec<_> = (0..900).map(|index| index % problems + 1).collect();
            let (mut queue, _dir) = queue(&test_code(), &problem_ids);
            let mut indices: Vec<_> =
                drain(&mut queue, turns).iter().map(|(_, sample)| sample.index).collect();
            indices.sort_unstable();
            assert_eq!(indices, Vec::from_iter(0..900));
        }
    }

    #[test]
    fn the_samples_of_a_worker_that_is_stuck_go_to_another() {
        let (mut queue, _dir) = queue(&test_code(), &[1, 1, 2, 1]);
        queue.pop(0, &JobOptions::default()).unwrap();
        let indices: Vec<_> = drain(&mut queue, &[1]).iter().map(|(_, sample)| sample.index).collect();
        assert_eq!(indices, [2, 1, 3]);
    }

    #[test]
    fn problems_that_are_large_or_have_no_test_code_keep_the_input_order() {
        let large = json!({"tests": format!("assert f() # {}", "x".repeat(MAX_ASSIGNED_PROBLEM_BYTES))});
        for tests in [large, json!({"cases": [{"expected_stdout": ""}]})] {
            let (mut queue, _dir) = queue(&tests, &[1, 1, 2, 2]);
            let indices: Vec<_> = drain(&mut queue, &[0, 1]).iter().map(|(_, sample)| sample.index).collect();
            assert_eq!(indices, [0, 1, 2, 3]);
        }
    }
}
