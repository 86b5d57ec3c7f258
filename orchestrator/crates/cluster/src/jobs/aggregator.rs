//! Counts a job's results into its record, and ends the job.
//!
//! One node does this for each job, only to save work. Any node can take over by counting again, and two at once do no
//! harm, since the record is changed only by a compare-and-swap on the revision that was read.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use flashpan_eval::{JobProgress, JobState, MAX_INTERNAL_ERRORS_IN_A_ROW, Verdict, now_rfc3339};
use futures_util::{StreamExt, TryStreamExt};

use super::messages::SampleResult;
use super::record::{ClusterJob, StoredJob};
use super::service::ClusterJobs;
use super::streams::{JobStreams, MAX_CONCURRENT_REQUESTS, scores_key};

/// An `Announcement` says whether a job is still meant to run.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Announcement {
    Standing,
    /// The job ends as cancelled, unless every sample has its result.
    Withdrawn,
}

/// A `ResultAggregator` holds the running totals of one job's results.
#[derive(Debug, Default)]
pub struct ResultAggregator {
    /// The totals were counted on the connection to NATS with this number.
    connection: u64,
    /// The totals cover the job's stream up to this revision.
    counted_revision: u64,
    progress: JobProgress,
    scores_by_problem: BTreeMap<u64, ProblemScore>,
    /// This is the index of the first sample that has no result.
    first_missing: u64,
    /// These samples come after `first_missing` and have results.
    out_of_order: BTreeSet<u64>,
    consecutive_host_errors: usize,
    /// This is set once too many samples in a row have not been graded.
    abort_reason: Option<String>,
}

#[derive(Debug, Default)]
struct ProblemScore {
    scored: u64,
    passed: u64,
}

impl ResultAggregator {
    /// Brings the job's record up to date, and ends the job if it is over. Returns whether it has ended.
    pub async fn update_record(
        &mut self,
        jobs: &ClusterJobs,
        mut job: ClusterJob,
        announcement: Announcement,
    ) -> Result<bool> {
        let cluster = &jobs.node.cluster;
        let streams = jobs.streams_of(&job);
        if job.value.record.state == JobState::Running {
            // A NATS that has lost power may lack what was counted, and will use those revisions again.
            if self.connection != cluster.connection_count() {
                *self = ResultAggregator {
                    connection: cluster.connection_count(),
                    ..ResultAggregator::default()
                };
            }
            // A sample leaves the queue only after its result is stored, so the results are counted again afterwards.
            let is_exhausted = !self.count_new_results(&streams).await?
                && (self.counted_revision == 0 || is_queue_exhausted(&streams).await?)
                && !self.count_new_results(&streams).await?;
            let (state, error) =
                self.next_state(job.value.record.progress.samples, announcement, is_exhausted);
            let has_ended = state != JobState::Running;
            if !has_ended && self.counted_revision == job.value.counted_revision {
                return Ok(false);
            }
            job.value.record.state = state;
            job.value.record.error = error;
            self.copy_totals_to(&mut job.value);
            if has_ended && streams.data.info().await?.is_some() {
                self.store_scores(&streams).await?;
            }
            job.value.record.ended = has_ended.then(now_rfc3339);
            let is_stored = cluster.job_records.put(&job.key, &job.value, Some(job.revision)).await?;
            if !is_stored || !has_ended {
                return Ok(false);
            }
        }
        jobs.withdraw(&job.value.record.id).await?;
        streams.queue.delete_stream().await?;
        Ok(true)
    }

    /// Counts the results that have been stored since the last call. Returns whether the stream had anything new.
    async fn count_new_results(&mut self, streams: &JobStreams) -> Result<bool> {
        let counted_before = self.counted_revision;
        let last_revision = streams.data.info().await?.map_or(0, |info| info.state.last_sequence);
        let read = |revision| async move { anyhow::Ok((revision, streams.data.message_at(revision).await?)) };
        let mut messages = futures_util::stream::iter(counted_before + 1..=last_revision)
            .map(read)
            .buffered(MAX_CONCURRENT_REQUESTS);
        while let Some((revision, message)) = messages.try_next().await? {
            if let Some(message) = message
                && message.subject.contains(".result.")
                && let Ok(entry) = streams.data.decode(&message)
            {
                self.add(entry.value);
            }
            self.counted_revision = revision;
        }
        Ok(self.counted_revision > counted_before)
    }

    fn add(&mut self, SampleResult { index, problem, verdict, host_error, .. }: SampleResult) {
        if index < self.first_missing || !self.out_of_order.insert(index) {
            return;
        }
        self.progress.add_results(verdict, 1);
        if verdict.is_scored() {
            let score = self.scores_by_problem.entry(problem).or_default();
            score.scored += 1;
            score.passed += u64::from(verdict == Verdict::Accepted);
        }
        while self.out_of_order.remove(&self.first_missing) {
            self.first_missing += 1;
        }
        let Some(error) = host_error else {
            self.consecutive_host_errors = 0;
            return;
        };
        self.consecutive_host_errors += 1;
        if self.consecutive_host_errors == MAX_INTERNAL_ERRORS_IN_A_ROW {
            self.abort_reason = Some(format!(
                "gave up after {MAX_INTERNAL_ERRORS_IN_A_ROW} samples in a row were not graded: {error}"
            ));
        }
    }

    /// Returns the job's state, and the error if it has failed. `is_exhausted` means that no more results can come.
    fn next_state(
        &self,
        samples: u64,
        announcement: Announcement,
        is_exhausted: bool,
    ) -> (JobState, Option<String>) {
        if self.progress.done == samples {
            (JobState::Done, None)
        } else if announcement == Announcement::Withdrawn {
            (JobState::Cancelled, None)
        } else if let Some(reason) = &self.abort_reason {
            (JobState::Failed, Some(reason.clone()))
        } else if is_exhausted {
            (JobState::Failed, Some("NATS has lost some of its samples or results; send it again".into()))
        } else {
            (JobState::Running, None)
        }
    }

    fn copy_totals_to(&self, job: &mut StoredJob) {
        job.record.progress = JobProgress { samples: job.record.progress.samples, ..self.progress.clone() };
        job.counted_revision = self.counted_revision;
        // Once the job has ended no gap will be filled, so the results after a gap can be read too.
        job.readable_end = match self.out_of_order.last() {
            Some(highest) if job.record.state != JobState::Running => highest + 1,
            _ => self.first_missing,
        };
    }

    /// Stores a pair for each problem: how many of its samples were scored, and how many passed.
    async fn store_scores(&self, streams: &JobStreams) -> Result<()> {
        let scores: Vec<_> =
            self.scores_by_problem.values().map(|score| (score.scored, score.passed)).collect();
        streams.put_text(&scores_key(self.counted_revision), serde_json::to_string(&scores)?).await
    }
}

/// Returns whether the work queue can deliver no more samples, because it is empty, has no consumer or is gone.
async fn is_queue_exhausted(streams: &JobStreams) -> Result<bool> {
    Ok(streams
        .queue
        .info()
        .await?
        .is_none_or(|info| info.state.messages == 0 || info.state.consumer_count == 0))
}
