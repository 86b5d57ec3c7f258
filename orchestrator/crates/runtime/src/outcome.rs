//! How a run ended.

use std::time::Duration;

use flashpan_protocol::{Ending, Exit, Stop};
use flashpan_types::policy::{Denial, Tier};
use serde::{Deserialize, Serialize};

use super::Trace;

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
    pub compilation: Option<Compilation>,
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

/// How the compiler ended.
#[derive(Debug)]
pub struct Compilation {
    pub status: Status,
    pub exit: Exit,
    /// Both of its streams.
    pub output: String,
    pub truncated: bool,
}

impl Compilation {
    /// Its text, and the limit that stopped it if one did.
    pub(super) fn complaint(&self) -> String {
        let limit = match self.status {
            Status::Timeout => "time; `compile.timeout` raises it",
            Status::MemoryLimit => "memory; `compile.memory_mib` raises it",
            Status::DiskLimit => "disk space; `limits.disk_mib` raises it",
            Status::ProcessLimit => "processes",
            Status::OutputLimit => "room for its messages",
            Status::Ok | Status::Error | Status::CompileError => return self.output.clone(),
        };
        let gap = if self.output.is_empty() || self.output.ends_with('\n') { "" } else { "\n" };
        format!("{}{gap}flashpan: the compiler ran out of {limit}\n", self.output)
    }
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
