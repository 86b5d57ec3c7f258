//! The limits on how many jobs a server keeps and runs.

use flashpan_runtime::Principal;

use crate::error::JobError;

const MAX_RUNNING: usize = 256;
const MAX_KEPT: usize = 10_000;

/// A `JobCount` says how many jobs of some kind there are, and how many of them belong to one caller.
#[derive(Debug, Clone, Copy, Default)]
pub struct JobCount {
    pub total: usize,
    pub owned_by_caller: usize,
}

/// Refuses one more job if the server, or the caller's share of it, has no room for the job.
pub fn check_job_limits(caller: &Principal, kept: JobCount, running: JobCount) -> Result<(), JobError> {
    check_limit(caller, kept, MAX_KEPT, "kept; delete some")?;
    check_limit(caller, running, MAX_RUNNING, "running; retry when one has ended")
}

fn check_limit(caller: &Principal, count: JobCount, limit: usize, advice: &str) -> Result<(), JobError> {
    if count.total >= limit {
        return Err(JobError::Overloaded(format!("the server has {limit} jobs {advice}")));
    }
    let caller_limit = caller.share_beside(limit, count.total.saturating_sub(count.owned_by_caller));
    if count.owned_by_caller >= caller_limit {
        return Err(JobError::Overloaded(format!("this key has {caller_limit} jobs {advice}")));
    }
    Ok(())
}
