//! What is stored about a job as a whole: what was submitted, and how far grading has got.

use std::collections::BTreeMap;
use std::time::SystemTime;

use flashpan_types::OwnerId;
use flashpan_types::policy::Tier;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::options::JobOptions;
use crate::verdict::Verdict;

/// A `JobSubmission` says who submitted a job, and with which options. It never changes.
#[derive(Debug, Serialize, Deserialize)]
pub struct JobSubmission {
    #[serde(rename = "key")]
    pub owner: OwnerId,
    pub idempotency_key: Option<String>,
    /// This is the SHA-256 of the options, the problems and the samples.
    pub digest: String,
    pub options: JobOptions,
}

/// A job is running until it is done, is cancelled or fails.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = JobState)]
pub enum JobState {
    Running,
    Done,
    Cancelled,
    Failed,
}

/// A job's progress counts its samples by their results.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[schema(as = Progress)]
pub struct JobProgress {
    pub samples: u64,
    /// The samples that have a result
    pub done: u64,
    pub passed: u64,
    /// The samples that could not be graded, through Flashpan's fault or the checker's
    pub errors: u64,
    #[schema(value_type = BTreeMap<String, u64>)]
    pub verdicts: BTreeMap<Verdict, u64>,
}

/// A job's record gives its state and its progress.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[schema(as = JobRecord)]
pub struct JobRecord {
    pub id: String,
    pub state: JobState,
    #[schema(required)]
    pub tier: Option<Tier>,
    /// When the job was submitted, in RFC 3339
    pub created: String,
    #[schema(required)]
    pub ended: Option<String>,
    /// Why the job failed
    #[schema(required)]
    pub error: Option<String>,
    pub progress: JobProgress,
    /// This process is not grading the job, because the job has ended or has been suspended.
    #[serde(skip)]
    pub is_idle: bool,
}

impl JobProgress {
    /// Counts `samples` more samples as having `verdict`.
    pub fn add_results(&mut self, verdict: Verdict, samples: u64) {
        *self.verdicts.entry(verdict).or_default() += samples;
        self.done += samples;
        if verdict == Verdict::Accepted {
            self.passed += samples;
        }
        if !verdict.is_scored() {
            self.errors += samples;
        }
    }
}

/// Returns the current time, as a job's record writes it.
pub fn now_rfc3339() -> String {
    humantime::format_rfc3339_millis(SystemTime::now()).to_string()
}
