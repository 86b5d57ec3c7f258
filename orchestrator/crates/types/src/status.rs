//! How a program ended, in the terms that callers see.

use flashpan_protocol::{ExceededLimit, ExitReason, ExitReport};
use serde::{Deserialize, Serialize};

/// A status says how the program ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Ok,
    Error,
    CompileError,
    Timeout,
    MemoryLimit,
    OutputLimit,
    DiskLimit,
    ProcessLimit,
}

impl Status {
    /// Returns the status for an exit that the agent reported.
    ///
    /// `host_limit` is the limit for which the host killed the program, if any. It outranks the agent's report,
    /// because the host does not trust the agent.
    pub fn of(exit: &ExitReport, host_limit: Option<Status>) -> Status {
        host_limit.unwrap_or(match exit.exceeded_limit {
            Some(ExceededLimit::Memory) => Status::MemoryLimit,
            Some(ExceededLimit::Time) => Status::Timeout,
            Some(ExceededLimit::Disk) => Status::DiskLimit,
            Some(ExceededLimit::Processes) => Status::ProcessLimit,
            None if exit.reason == ExitReason::Code(0) => Status::Ok,
            None if exit.met_disk_limit => Status::DiskLimit,
            None if exit.met_process_limit => Status::ProcessLimit,
            None => Status::Error,
        })
    }
}
