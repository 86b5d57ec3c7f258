//! Defines a job's record in the stream `FLASHPAN_JOBS`, and the key under which it is stored.

use flashpan_eval::JobRecord;
use flashpan_runtime::Principal;
use flashpan_types::OwnerId;
use serde::{Deserialize, Serialize};

use super::space::JobSpace;
use crate::kv::KvEntry;

/// This pattern matches the key of every job's record.
pub(super) const ALL_RECORDS: &str = "record.*.*";
/// This stands for the owner in the keys of the operator's jobs.
const OPERATOR: &str = "operator";

/// A `StoredJob` is a job's public record, with what the cluster needs to serve its results.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StoredJob {
    pub record: JobRecord,
    /// This digest covers the options, the problems and the samples.
    pub(super) digest: String,
    /// The entry with this key leads from the job's `Idempotency-Key` to its record.
    #[serde(rename = "token")]
    pub(super) idempotency_entry: Option<String>,
    pub(super) problems_without_samples: u64,
    /// The record counts the job's results up to this revision of their stream.
    #[serde(rename = "counted")]
    pub(super) counted_revision: u64,
    /// The results of the samples before this index can be handed out.
    #[serde(rename = "readable")]
    pub readable_end: u64,
    /// Only a job that is still in the streams of format 1 lacks this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) space: Option<JobSpace>,
}

/// A `ClusterJob` is a job as it was when its record was read.
pub type ClusterJob = KvEntry<StoredJob>;

/// Returns the key of a job's record. Each API key has subjects of its own, and so cannot name another's job.
pub(super) fn record_key(api_key: Option<&OwnerId>, job_id: &str) -> String {
    let owner = api_key.map_or(OPERATOR, |key| key.as_str().trim_start_matches("sha256:"));
    format!("record.{owner}.{job_id}")
}

/// Returns the key of the record of a job that belongs to `owner`.
pub(super) fn record_key_for(owner: &Principal, job_id: &str) -> String {
    record_key(owner.key().map(|_| owner.id()), job_id)
}

/// Returns the id of the job whose record has this key.
pub(super) fn job_id_of(record_key: &str) -> &str {
    record_key.rsplit('.').next().unwrap_or_default()
}

/// Returns the API key that owns the record with this key, or `None` if the operator does.
pub(super) fn api_key_of(record_key: &str) -> Option<OwnerId> {
    let owner = record_key.split('.').nth(1).filter(|owner| *owner != OPERATOR)?;
    Some(format!("sha256:{owner}").as_str().into())
}
