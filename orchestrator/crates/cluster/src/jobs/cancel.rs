//! Cancels and deletes jobs.

use std::time::Duration;

use anyhow::{Context, Result};
use flashpan_eval::JobState;
use flashpan_host::scaled_timeout;
use flashpan_runtime::Principal;
use tokio::time::Instant;

use super::aggregator::{Announcement, ResultAggregator};
use super::record::ClusterJob;
use super::service::ClusterJobs;

impl ClusterJobs {
    /// Cancels `job`, and returns it once it has ended. Its aggregator ends it, or if that takes long, this node does.
    pub async fn cancel(&self, mut job: ClusterJob) -> Result<ClusterJob> {
        self.withdraw(&job.value.record.id).await?;
        let mut aggregator = ResultAggregator::default();
        let take_over_at = Instant::now() + scaled_timeout(1);
        while job.value.record.state == JobState::Running {
            if Instant::now() > take_over_at {
                aggregator.update_record(self, job.clone(), Announcement::Withdrawn).await?;
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
            job = self.reload(&job).await?.context("the job has been deleted")?;
        }
        Ok(job)
    }

    /// Deletes `job`, and frees its `Idempotency-Key`.
    pub async fn delete(&self, job: &ClusterJob) -> Result<()> {
        if let Some(entry_key) = &job.value.idempotency_entry {
            self.node.cluster.job_records.remove(entry_key).await?;
        }
        self.discard(job).await
    }

    /// Removes the job's announcement, record and data. Its idempotency entry stays, as it may be another job's.
    pub(super) async fn discard(&self, job: &ClusterJob) -> Result<()> {
        let is_withdrawn = self.withdraw(&job.value.record.id).await.is_ok();
        self.node.cluster.job_records.remove(&job.key).await?;
        let counted_revision = job.value.record.ended.is_some().then_some(job.value.counted_revision);
        let removal = self.sweeper.remove_job(self.streams_of(job), job.key.clone(), counted_revision);
        // A caller who deletes a job to make room has that room on return, unless the job is very large.
        let _ = tokio::time::timeout(scaled_timeout(10), removal).await;
        // A NATS that is full takes the withdrawal only after there is room.
        if !is_withdrawn {
            self.withdraw(&job.value.record.id).await?;
        }
        Ok(())
    }

    /// Cancels the jobs of an API key that has been revoked, or with `purge` deletes them.
    pub async fn cancel_all_of(&self, owner: &Principal, purge: bool) -> Result<()> {
        if !purge && !self.running_job_owners().contains(owner.id()) {
            return Ok(());
        }
        for job in self.list(owner, None, usize::MAX).await? {
            if purge {
                self.delete(&job).await?;
            } else {
                self.cancel(job).await?;
            }
        }
        Ok(())
    }
}
