//! Accepts a job: checks it, copies it into JetStream, and announces it.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use flashpan_eval::{JobCount, JobError, JobOptions, JobStore, StagedJob};
use flashpan_host::scaled_timeout;
use flashpan_runtime::{Principal, RuntimeError};
use flashpan_types::policy::Tier;
use tokio::task::block_in_place;

use super::record::{ALL_RECORDS, ClusterJob, StoredJob, record_key_for};
use super::service::ClusterJobs;
use super::space::{JobSpace, NoSpace, expected_bytes};
use crate::kv::NEW_KEY;
use crate::queries::NodeRequirements;

/// While a job is being copied its space is renewed this often, so that the garbage collector leaves it alone.
const RENEWAL_INTERVAL: Duration = Duration::from_secs(60);

/// An `IdempotencyLookup` is what an `Idempotency-Key` leads to.
struct IdempotencyLookup {
    /// This job was submitted with the same key, and has not been deleted.
    existing_job: Option<ClusterJob>,
    /// A new job must replace this revision of the key's entry.
    revision: u64,
}

impl ClusterJobs {
    /// Submits an uploaded job. Returns the job and true, or the job that has the same `Idempotency-Key` and false.
    pub async fn submit(
        &self,
        mut upload: StagedJob,
        tier: Tier,
        owner: &Principal,
    ) -> Result<(ClusterJob, bool), JobError> {
        let requirements = NodeRequirements {
            owner: owner.id().clone(),
            is_api_key: !owner.is_operator(),
            tier,
            images: upload.run_per_image.keys().cloned().collect(),
        };
        self.check_runnable(&requirements, &mut upload).await?;
        let (mut store, submission, record, problems_without_samples) = block_in_place(|| upload.open())?;
        let idempotency_entry = submission
            .idempotency_key
            .as_ref()
            .map(|key| format!("token.{}", flashpan_audit::sha256_hex(format!("{} {key}", owner.id()))));
        let lookup = self.find_duplicate(idempotency_entry.as_deref(), &submission.digest).await?;
        if let Some(existing) = lookup.existing_job {
            return Ok((existing, false));
        }
        self.check_job_counts(owner).await?;

        let key = record_key_for(owner, &record.id);
        let reserved_bytes = expected_bytes(upload.input_bytes, record.progress.samples);
        self.node.cluster.reserve_space(owner, &key, reserved_bytes).await.map_err(|error| match error
            .downcast::<NoSpace>()
        {
            Ok(no_space) => JobError::Overloaded(no_space.to_string()),
            Err(error) => JobError::ClusterUnavailable(error),
        })?;

        let mut job = ClusterJob {
            key,
            revision: NEW_KEY,
            stored_at: SystemTime::now(),
            value: StoredJob {
                record,
                digest: submission.digest.clone(),
                idempotency_entry: idempotency_entry.clone(),
                problems_without_samples,
                counted_revision: 0,
                readable_end: 0,
                space: Some(JobSpace { problem_bytes: 0, reserved_bytes }),
            },
        };
        let published =
            self.publish(&mut job, &mut store, &submission.options, &requirements, lookup.revision).await;
        if matches!(published, Ok(true)) {
            return Ok((job, true));
        }
        // The garbage collector removes what cannot be removed now.
        let _ = self.discard(&job).await;
        published.map_err(JobError::ClusterUnavailable)?;
        match self.find_duplicate(idempotency_entry.as_deref(), &submission.digest).await?.existing_job {
            Some(existing) => Ok((existing, false)),
            None => Err(JobError::Overloaded("the same job was being sent at the same time; retry".into())),
        }
    }

    /// Refuses the job unless this node or another could run it.
    async fn check_runnable(
        &self,
        requirements: &NodeRequirements,
        upload: &mut StagedJob,
    ) -> Result<(), RuntimeError> {
        let owner = self.services.grading.principals.resolve(&requirements.owner)?;
        for (image, spec) in std::mem::take(&mut upload.run_per_image) {
            self.services.replicator.wait_for_image(&requirements.owner, &image, scaled_timeout(10)).await;
            if let Err(error) = self.services.scheduler().check(&owner, Some(requirements.tier), spec).await
                && (matches!(error, RuntimeError::Unenforceable(_))
                    || self.node.capable_peers(requirements, usize::MAX, scaled_timeout(2)).await.is_empty())
            {
                return Err(error);
            }
        }
        Ok(())
    }

    /// Refuses the job if the cluster, or its owner, has as many stored or running jobs as it may.
    async fn check_job_counts(&self, owner: &Principal) -> Result<(), JobError> {
        let stored =
            self.node.cluster.job_records.keys(ALL_RECORDS).await.map_err(JobError::ClusterUnavailable)?;
        let owner_prefix = record_key_for(owner, "");
        let stored_by_owner = stored.iter().filter(|key| key.starts_with(&owner_prefix)).count();
        let running = self.running_job_owners();
        let running_by_owner = running.iter().filter(|other| **other == *owner.id()).count();
        flashpan_eval::check_job_limits(
            owner,
            JobCount { total: stored.len(), owned_by_caller: stored_by_owner },
            JobCount { total: running.len(), owned_by_caller: running_by_owner },
        )
    }

    /// Follows an idempotency entry to its job. It is a conflict if that job's content does not have this `digest`.
    async fn find_duplicate(
        &self,
        entry_key: Option<&str>,
        digest: &str,
    ) -> Result<IdempotencyLookup, JobError> {
        let records = &self.node.cluster.job_records;
        let entry = match entry_key {
            Some(key) => records.get::<String>(key).await.map_err(JobError::ClusterUnavailable)?,
            None => None,
        };
        let Some(entry) = entry else {
            return Ok(IdempotencyLookup { existing_job: None, revision: NEW_KEY });
        };
        match records.get::<StoredJob>(&entry.value).await.map_err(JobError::ClusterUnavailable)? {
            Some(job) if job.value.digest != digest => {
                Err(JobError::IdempotencyConflict(job.value.record.id))
            }
            existing_job => Ok(IdempotencyLookup { existing_job, revision: entry.revision }),
        }
    }

    /// Returns only if a renewal fails.
    async fn keep_renewing_space(&self, record_key: &str, bytes: u64) -> anyhow::Error {
        loop {
            tokio::time::sleep(RENEWAL_INTERVAL).await;
            if let Err(error) = self.node.cluster.renew_space(record_key, bytes).await {
                return error;
            }
        }
    }

    /// Stores and announces the job. Returns false if a concurrent submission has claimed its `Idempotency-Key`.
    async fn publish(
        &self,
        job: &mut ClusterJob,
        store: &mut JobStore,
        options: &JobOptions,
        requirements: &NodeRequirements,
        idempotency_revision: u64,
    ) -> Result<bool> {
        let records = &self.node.cluster.job_records;
        let streams = self.streams_of(job);
        let space = job.value.space.get_or_insert_default();
        let problem_bytes = tokio::select! {
            copied = streams.create(store, options) => copied?,
            error = self.keep_renewing_space(&job.key, space.reserved_bytes) => return Err(error),
        };
        space.problem_bytes = problem_bytes;
        self.announce(&job.value.record.id, requirements).await?;
        records.put(&job.key, &job.value, Some(NEW_KEY)).await?;
        match &job.value.idempotency_entry {
            Some(entry_key) => records.put(entry_key, &job.key, Some(idempotency_revision)).await,
            None => Ok(true),
        }
    }
}
