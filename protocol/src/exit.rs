//! These types report how a program ended.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// An `ExitReport` says how a run's program ended and what it used.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
// RENAME: ExitReport
pub struct Exit {
    #[serde(rename = "ending")]
    // RENAME: reason
    pub ending: Ending,
    /// The program was killed for this limit, or overran it before it could be killed.
    #[serde(rename = "stop")]
    // RENAME: exceeded_limit
    pub stop: Option<Stop>,
    /// The program filled its disk.
    pub met_disk_limit: bool,
    /// The program was refused a new process or thread.
    pub met_process_limit: bool,
    #[serde(rename = "wall")]
    // RENAME: wall_time
    pub wall: Duration,
    #[serde(rename = "cpu")]
    // RENAME: cpu_time
    pub cpu: Duration,
    pub peak_memory_bytes: u64,
    /// This many observations were not sent, because they exceeded [`crate::MAX_OBSERVATIONS`].
    #[serde(default, rename = "unreported")]
    // RENAME: dropped_observations
    pub unreported: u64,
}

impl Exit {
    /// Returns the report for a program that was killed along with its agent, so that nothing was measured.
    pub fn killed(wall_time: Duration) -> Exit {
        Exit {
            ending: Ending::Signal(9),
            stop: None,
            met_disk_limit: false,
            met_process_limit: false,
            wall: wall_time,
            cpu: Duration::ZERO,
            peak_memory_bytes: 0,
            unreported: 0,
        }
    }
}

/// An `ExitReason` is a process's exit code, or the signal that killed it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
// RENAME: ExitReason
pub enum Ending {
    Code(u8),
    Signal(u8),
}

impl Ending {
    /// Returns the exit code and the signal. Exactly one of the two is present.
    // RENAME: code_and_signal
    pub fn parts(self) -> (Option<u8>, Option<u8>) {
        match self {
            Ending::Code(code) => (Some(code), None),
            Ending::Signal(signal) => (None, Some(signal)),
        }
    }
}

/// An `ExceededLimit` names the limit that ended a program.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
// RENAME: ExceededLimit
pub enum Stop {
    Time,
    Memory,
    /// The agent reports this only where the kernel does not enforce the disk limit.
    Disk,
    /// The agent reports this only where the kernel does not enforce the process limit.
    Processes,
}
