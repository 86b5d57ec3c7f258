//! Removes from NATS what has been kept long enough, and what a lost node left half made. One node does this.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use flashpan_audit::time_of;
use futures_util::TryStreamExt;

use super::aggregator::{Announcement, ResultAggregator};
use super::record::{ALL_RECORDS, StoredJob, job_id_of};
use super::service::{ANNOUNCEMENT_PREFIX, ClusterJobs};
use super::space::SpaceEntry;
use super::streams::JobStreams;
use crate::nodes::responsible_node;
use crate::throttled_log::ThrottledLog;

/// Every node hashes this name to find the collector, so it must be the same in every version.
const COLLECTOR_DUTY: &str = "janitor";
/// This is longer than any lag in a node's shared state that it would not notice.
const GRACE_PERIOD: Duration = Duration::from_secs(3600);

/// A job that has no record and has not renewed its space for this long is no longer being stored.
const ABANDONED_AGE: Duration = Duration::from_secs(600);

fn is_older_than(time: impl Into<SystemTime>, age: Duration) -> bool {
    time.into().elapsed().is_ok_and(|elapsed| elapsed > age)
}

impl ClusterJobs {
    /// Collects garbage periodically, for as long as the process runs. A job is kept for `retention` after it ends.
    pub(super) async fn run_garbage_collector(self: Arc<Self>, retention: Duration) {
        let mut log = ThrottledLog::default();
        let mut unreferenced_blobs = HashMap::new();
        loop {
            tokio::time::sleep(retention.clamp(Duration::from_secs(1), Duration::from_secs(60))).await;
            log.ok_or_warn(
                "clearing up in NATS",
                self.collect_garbage(retention, &mut unreferenced_blobs).await,
            );
        }
    }

    async fn collect_garbage(
        &self,
        retention: Duration,
        unreferenced_blobs: &mut HashMap<String, Instant>,
    ) -> Result<()> {
        let cluster = &self.node.cluster;
        let is_collector =
            responsible_node(&*self.node.live_nodes().await, COLLECTOR_DUTY) == Some(&self.node.id);
        // Every node drops old withdrawals from its own cache, because a removal sends no message.
        for entry in cluster.shared.with_prefix(ANNOUNCEMENT_PREFIX).into_values() {
            if entry.value.is_null() && is_older_than(entry.stored_at, GRACE_PERIOD) {
                if is_collector {
                    cluster.shared.kv.remove(&entry.key).await?;
                }
                cluster.shared.evict(&entry.key);
            }
        }
        if !is_collector {
            unreferenced_blobs.clear();
            return Ok(());
        }
        // A job has a consumer until the last of its queue has been removed.
        let mut queued_ids = HashSet::new();
        for shard in &cluster.shards {
            queued_ids.extend(shard.queue.stream().await?.consumer_names().try_collect::<Vec<_>>().await?);
        }
        let record_keys: HashSet<_> = cluster.job_records.keys(ALL_RECORDS).await?.into_iter().collect();
        for key in &record_keys {
            let id = job_id_of(key);
            if queued_ids.contains(id) {
                self.end_if_withdrawn(key, id).await?;
            }
            self.delete_if_expired(key, id, retention).await?;
        }
        for entry in cluster.space_entries().await? {
            if !record_keys.contains(&entry.record_key) {
                self.remove_if_abandoned(entry).await?;
            }
        }
        self.services.replicator.collect_blobs(unreferenced_blobs).await
    }

    /// Ends a job whose aggregator was lost between the withdrawal and the end.
    async fn end_if_withdrawn(&self, record_key: &str, id: &str) -> Result<()> {
        if let Some(job) = self.node.cluster.job_records.get::<StoredJob>(record_key).await?
            && !self.is_announced(id).await?
        {
            ResultAggregator::default().update_record(self, job, Announcement::Withdrawn).await?;
        }
        Ok(())
    }

    async fn delete_if_expired(&self, record_key: &str, id: &str, retention: Duration) -> Result<()> {
        let has_expired = |ended: &String| {
            humantime::parse_rfc3339(ended).is_ok_and(|ended| is_older_than(ended, retention))
        };
        // The id tells when the job was created, which saves reading the record of a recent job.
        if time_of(id).is_some_and(|created| is_older_than(created, retention))
            && let Some(job) = self.node.cluster.job_records.get::<StoredJob>(record_key).await?
            && job.value.record.ended.as_ref().is_some_and(has_expired)
        {
            self.delete(&job).await?;
        }
        Ok(())
    }

    /// Removes what a job without a record has stored, unless its submission may still be under way.
    async fn remove_if_abandoned(&self, entry: SpaceEntry) -> Result<()> {
        let cluster = &self.node.cluster;
        let renewal = cluster.job_records.last_message(&entry.key).await?;
        if renewal.is_some_and(|message| is_older_than(message.time, ABANDONED_AGE))
            && cluster.job_records.revision_of(&entry.record_key).await?.is_none()
        {
            let streams = JobStreams::new(cluster, job_id_of(&entry.record_key));
            self.sweeper.remove_job(streams, entry.record_key, None);
        }
        Ok(())
    }
}
