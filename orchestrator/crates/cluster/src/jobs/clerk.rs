//! Counting a job's results into its record, and ending it.
//!
//! One node does this for each job, only to save work. Any can take over by counting again, and two at once do no
//! harm, since the record is changed only over the revision that was read.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use flashpan_eval::{MAX_FAILURES_IN_A_ROW, Progress, State, Verdict, now};
use futures_util::{StreamExt, TryStreamExt};

use super::vault::{AT_ONCE, Graded, Vault};
use super::{Jobs, Stored};
use crate::table::Entry;

#[derive(Debug, Default)]
pub struct Clerk {
    /// The connection to NATS on which it has counted.
    connection: u64,
    counted: u64,
    progress: Progress,
    /// For each problem, how many samples were scored and how many passed.
    tallies: BTreeMap<u64, (u64, u64)>,
    first_missing: u64,
    /// Those after it that have results.
    beyond: BTreeSet<u64>,
    failures: usize,
    gave_up: Option<String>,
}

impl Clerk {
    fn add(&mut self, Graded { index, problem, verdict, fault, .. }: Graded) {
        if index < self.first_missing || !self.beyond.insert(index) {
            return;
        }
        self.progress.count(verdict, 1);
        if verdict.is_scored() {
            let (scored, passed) = self.tallies.entry(problem).or_default();
            (*scored, *passed) = (*scored + 1, *passed + u64::from(verdict == Verdict::Accepted));
        }
        while self.beyond.remove(&self.first_missing) {
            self.first_missing += 1;
        }
        self.failures = if fault.is_some() { self.failures + 1 } else { 0 };
        if let (MAX_FAILURES_IN_A_ROW, Some(fault)) = (self.failures, fault) {
            self.gave_up = Some(format!(
                "gave up after {MAX_FAILURES_IN_A_ROW} samples in a row were not graded: {fault}"
            ));
        }
    }

    /// Returns whether there was anything new.
    async fn count(&mut self, vault: &Vault) -> Result<bool> {
        let (before, last) =
            (self.counted, vault.table.state().await?.map_or(0, |info| info.state.last_sequence));
        let read = |revision| async move { anyhow::Ok((revision, vault.table.at(revision).await?)) };
        let mut messages = futures_util::stream::iter(before + 1..=last).map(read).buffered(AT_ONCE);
        while let Some((revision, message)) = messages.try_next().await? {
            let result = message.filter(|message| message.subject.contains(".result."));
            result
                .and_then(|message| vault.table.read(&message).ok())
                .into_iter()
                .for_each(|entry| self.add(entry.value));
            self.counted = revision;
        }
        Ok(self.counted > before)
    }

    /// Brings the record up to date, and ends the job if it is over or `is_cancelled`. Returns whether it has ended.
    pub async fn step(&mut self, jobs: &Jobs, entry: Entry<Stored>, is_cancelled: bool) -> Result<bool> {
        let (Entry { key, revision, value: mut stored, .. }, cluster) = (entry, &jobs.node.cluster);
        let (id, samples) = (stored.record.id.clone(), stored.record.progress.samples);
        let vault = Vault::of(cluster, &id);
        if stored.record.state == State::Running {
            // A NATS that has lost power may lack what was counted, and will use those revisions again.
            if self.connection != cluster.connections() {
                *self = Clerk { connection: cluster.connections(), ..Clerk::default() };
            }
            // A sample leaves the queue only after its result is stored, so the queue is looked at first.
            let is_dry = !self.count(&vault).await?
                && (self.counted == 0
                    || vault
                        .queue
                        .state()
                        .await?
                        .is_none_or(|info| info.state.messages == 0 || info.state.consumer_count == 0))
                && !self.count(&vault).await?;
            (stored.record.state, stored.record.error) = match &self.gave_up {
                _ if self.progress.done == samples => (State::Done, None),
                _ if is_cancelled => (State::Cancelled, None),
                Some(why) => (State::Failed, Some(why.clone())),
                None if is_dry => (
                    State::Failed,
                    Some("NATS has lost some of its samples or results; send it again".into()),
                ),
                None if self.counted == stored.counted => return Ok(false),
                None => (State::Running, None),
            };
            let has_ended = stored.record.state != State::Running;
            stored.record.progress = Progress { samples, ..self.progress.clone() };
            let highest = self.beyond.last().filter(|_| has_ended);
            (stored.counted, stored.readable) =
                (self.counted, highest.map_or(self.first_missing, |index| index + 1));
            if has_ended && vault.table.state().await?.is_some() {
                let tallies: Vec<_> = self.tallies.values().collect();
                vault.keep(&format!("tallies.{}", self.counted), serde_json::to_string(&tallies)?).await?;
            }
            stored.record.ended = has_ended.then(now);
            if !cluster.records.put(&key, &stored, Some(revision)).await? || !has_ended {
                return Ok(false);
            }
        }
        jobs.withdraw(&id).await?;
        vault.queue.destroy().await.map(|()| true)
    }
}
