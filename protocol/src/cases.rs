//! These types ask a cell's agent to run many cases in one process, which it rewinds between them.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::message::RunRequest;
use crate::path::WorkspacePath;

/// A `CasesRequest` runs one program on some of its cases.
///
/// The data that follows it is the content of each file, then each case's input, and then the request to any tests.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CasesRequest {
    /// The limits hold for each case. It has no restrictions, and is held to far fewer system calls than any policy
    /// allows.
    pub run: RunRequest,
    /// These are the paths and sizes of a new program's files. All programs in one cell must have the same paths. With
    /// `None`, the program is that of the last request.
    pub files: Option<Vec<(WorkspacePath, usize)>>,
    /// This has the size of each case's standard input.
    pub input_bytes: Vec<usize>,
    /// A case that prints more than this needs a fresh cell.
    pub max_output_bytes: usize,
    /// No case gets more time than the earlier ones have left of this.
    pub total_timeout: Duration,
    /// With tests there is one case, and the program is new.
    pub tests: Option<LinkedTests>,
}

/// `LinkedTests` describes Python tests that run beside the program, and call it over a link.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LinkedTests {
    pub run: RunRequest,
    /// This is the size of what the tests read from their standard input for this program.
    pub request_bytes: usize,
    /// The tests offer to stay for the next program by ending their standard error with a line that starts so.
    pub offer: String,
}
