//! How a run ended.

use std::time::Duration;

use flashpan_protocol::{Ending, Exit, Stop};
use serde::{Deserialize, Serialize};

use super::Trace;
use crate::policy::{Denial, Tier};

/// How the program ended.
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

#[derive(Debug)]
pub struct Outcome {
    pub id: String,
    pub status: Status,
    pub exit: Exit,
    /// Output or collected files were left out.
    pub truncated: bool,
    pub files: Vec<(String, Vec<u8>)>,
    pub denials: Vec<Denial>,
    pub trace: Option<Trace>,
    pub tier: Tier,
    pub enforced: Vec<&'static str>,
    pub queue_time: Duration,
    pub start_time: Duration,
}

impl Status {
    /// `stopped` is the limit that the host struck the program for, which outranks what the guest says.
    pub fn of(exit: &Exit, stopped: Option<Status>) -> Status {
        stopped.unwrap_or(match exit.stop {
            Some(Stop::Memory) => Status::MemoryLimit,
            Some(Stop::Time) => Status::Timeout,
            Some(Stop::Disk) => Status::DiskLimit,
            Some(Stop::Processes) => Status::ProcessLimit,
            None if exit.ending == Ending::Code(0) => Status::Ok,
            None if exit.met_disk_limit => Status::DiskLimit,
            None if exit.met_process_limit => Status::ProcessLimit,
            None => Status::Error,
        })
    }
}
