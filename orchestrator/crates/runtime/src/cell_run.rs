//! How one program ended in a cell.

use std::time::{Duration, Instant};

use flashpan_protocol::{ExitReason, ExitReport, Observation, Stream, WorkspacePath};
use flashpan_types::Status;

use crate::outcome::Compilation;

/// A `CellRun` says how one program, or one compiler, ended in its cell. Nothing in it has been scrubbed.
#[derive(Debug, Clone)]
pub struct CellRun {
    pub status: Status,
    pub exit: ExitReport,
    pub started: Instant,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
    pub compilation: Option<Compilation>,
    /// These are the paths and contents of all that a compiler left, or of the files that a program's spec collects.
    pub files: Vec<(WorkspacePath, Vec<u8>)>,
    pub observations: Vec<Observation>,
    pub is_agent_lost: bool,
}

impl CellRun {
    /// Returns a run that has exited with 0, and has printed and used nothing.
    pub(crate) fn empty(started: Instant) -> CellRun {
        CellRun {
            status: Status::Ok,
            exit: ExitReport { reason: ExitReason::Code(0), ..ExitReport::killed(Duration::ZERO) },
            started,
            stdout: Vec::new(),
            stderr: Vec::new(),
            compilation: None,
            files: Vec::new(),
            observations: Vec::new(),
            is_agent_lost: false,
        }
    }

    /// Adds to one of the output streams.
    pub(crate) fn add_output(&mut self, stream: Stream, bytes: Vec<u8>) {
        if stream == Stream::Main { self.stdout.extend(bytes) } else { self.stderr.extend(bytes) }
    }

    /// Says whether the program or its compiler reached the memory limit.
    pub(crate) fn is_out_of_memory(&self) -> bool {
        self.compilation.as_ref().map_or(self.status, |compilation| compilation.status) == Status::MemoryLimit
    }
}
