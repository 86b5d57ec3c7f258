//! Follows the jobs' announcements, and runs one task on this node for each announced job.
//!
//! That task checks whether this node can run the job, and aggregates its results if this node is in charge of it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::time::{sleep, timeout};

use super::active::{ActiveJob, WorkerInputs};
use super::aggregator::{Announcement, ResultAggregator};
use super::service::{ANNOUNCEMENT_PREFIX, ClusterJobs};
use super::streams::JobStreams;
use crate::heartbeat::HEARTBEAT_INTERVAL;
use crate::nodes::responsible_node;
use crate::throttled_log::ThrottledLog;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// A job is announced just before it has its record. If the record is missing for this long, its submission failed.
const MISSING_RECORD_TIMEOUT: Duration = Duration::from_secs(120);

impl ClusterJobs {
    /// Keeps this node's active jobs the same as the announced ones, for as long as the process runs.
    pub(super) async fn follow_announcements(self: Arc<Self>) {
        let shared = &self.node.cluster.shared;
        let mut changes = shared.subscribe();
        loop {
            let mut announced = shared.with_prefix(ANNOUNCEMENT_PREFIX);
            announced.retain(|_, entry| !entry.value.is_null());
            for (id, entry) in self.active.reconcile(announced) {
                let Ok(requirements) = serde_json::from_value(entry.value) else { continue };
                let streams = JobStreams::new(&self.node.cluster, &id);
                let job = Arc::new(ActiveJob::new(id, requirements, streams));
                self.active.insert(Arc::clone(&job));
                tokio::spawn(Arc::clone(&self).supervise(job));
            }
            let _ = timeout(HEARTBEAT_INTERVAL, changes.changed()).await;
        }
    }

    async fn supervise(self: Arc<Self>, job: Arc<ActiveJob>) {
        tokio::select! {
            () = self.aggregate_until_ended(&job) => {}
            () = self.keep_checking_requirements(&job) => {}
        }
        job.has_ended.send_replace(true);
        // Each worker that leaves decrements the job's count, so the job stays until the last has left.
        while self.active.has_workers(&job.id) {
            sleep(POLL_INTERVAL).await;
        }
        self.active.remove(&job.id);
        if let Some(start) = job.start_revision.get() {
            self.sweeper.remove_late_writes(job.streams.clone(), job.record_key(), *start);
        }
    }

    async fn keep_checking_requirements(&self, job: &ActiveJob) {
        let mut log = ThrottledLog::default();
        loop {
            if !job.start_revision.initialized()
                && let Ok(Some(revision)) = job.streams.start_revision().await
            {
                job.start_revision.get_or_init(async || revision).await;
            }
            let fetch_inputs = async || {
                anyhow::Ok(WorkerInputs {
                    options: job.streams.options().await?,
                    consumer: job.streams.consumer().await?,
                })
            };
            let is_runnable = self.services.check_requirements(&job.requirements).await.is_ok()
                && log
                    .ok_or_warn(
                        &format!("job {}", job.id),
                        job.worker_inputs.get_or_try_init(fetch_inputs).await,
                    )
                    .is_some();
            self.active.set_runnable(&job.id, is_runnable);
            self.wake_workers.notify_waiters();
            sleep(HEARTBEAT_INTERVAL).await;
        }
    }

    /// Aggregates the job's results whenever this node is in charge of it, and returns when the job has ended.
    async fn aggregate_until_ended(&self, job: &ActiveJob) {
        let mut aggregator = ResultAggregator::default();
        let mut log = ThrottledLog::default();
        let first_seen = Instant::now();
        let mut ended = job.has_ended.subscribe();
        loop {
            let announcement =
                if *ended.borrow_and_update() { Announcement::Withdrawn } else { Announcement::Standing };
            let is_in_charge =
                responsible_node(&*self.node.live_nodes().await, &job.id) == Some(&self.node.id);
            let delay = if is_in_charge {
                let has_ended = self.aggregate_once(job, &mut aggregator, announcement, first_seen).await;
                match log.ok_or_warn(&format!("job {}", job.id), has_ended) {
                    Some(true) => return,
                    Some(false) => POLL_INTERVAL,
                    None => HEARTBEAT_INTERVAL,
                }
            } else if announcement == Announcement::Withdrawn {
                return;
            } else {
                aggregator = ResultAggregator::default();
                HEARTBEAT_INTERVAL
            };
            let _ = timeout(delay, ended.changed()).await;
        }
    }

    /// Updates the job's record once, and returns whether the job has ended.
    async fn aggregate_once(
        &self,
        job: &ActiveJob,
        aggregator: &mut ResultAggregator,
        announcement: Announcement,
        first_seen: Instant,
    ) -> Result<bool> {
        match self.node.cluster.job_records.get(&job.record_key()).await? {
            Some(stored) => aggregator.update_record(self, stored, announcement).await,
            None if announcement == Announcement::Withdrawn => Ok(true),
            None if first_seen.elapsed() > MISSING_RECORD_TIMEOUT => {
                self.withdraw(&job.id).await?;
                Ok(true)
            }
            None => Ok(false),
        }
    }
}
