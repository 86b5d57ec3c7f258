//! The answer to `POST /run_code`, in SandboxFusion's shape.

use std::collections::BTreeMap;

use axum::body::Bytes;
use flashpan_protocol::{ExitReason, ExitReport, WorkspacePath};
use flashpan_runtime::{Outcome, RuntimeError};
use flashpan_types::Status;
use serde::Serialize;
use utoipa::ToSchema;

use super::request::workspace_relative;
use crate::body::JsonAnswer;
use crate::execute::response::CapturedOutput;

// A `RunCodeResult` reports the compiler, the program and the fetched files.
#[derive(Debug, Default, Serialize, ToSchema)]
pub struct RunCodeResult {
    /// `Success`, `Failed` or `SandboxError`
    status: &'static str,
    message: String,
    #[schema(required)]
    compile_result: Option<RunCodeStage>,
    #[schema(required)]
    run_result: Option<RunCodeStage>,
    #[schema(required)]
    executor_pod_name: Option<String>,
    files: BTreeMap<String, String>,
}

// A `RunCodeStage` reports either the compiler or the program.
#[derive(Debug, Serialize, ToSchema)]
pub struct RunCodeStage {
    /// `Finished` or `TimeLimitExceeded`
    status: &'static str,
    execution_time: f64,
    cpu_time: f64,
    /// Minus the signal's number, if one ended it; null after a timeout
    #[schema(required)]
    return_code: Option<i16>,
    stdout: String,
    stderr: String,
}

impl RunCodeStage {
    fn new(status: Status, exit: &ExitReport, stdout: String, stderr: String) -> RunCodeStage {
        let code = match exit.reason {
            ExitReason::Code(0) if status != Status::Ok => -9,
            ExitReason::Code(code) => code.into(),
            ExitReason::Signal(signal) => -i16::from(signal),
        };
        RunCodeStage {
            status: if status == Status::Timeout { "TimeLimitExceeded" } else { "Finished" },
            execution_time: exit.wall_time.as_secs_f64(),
            cpu_time: exit.cpu_time.as_secs_f64(),
            return_code: (status != Status::Timeout).then_some(code),
            stdout,
            stderr,
        }
    }
}

impl RunCodeResult {
    /// Returns the result of a finished run, with those of `fetch_files` that it left. Its long strings are left to
    /// `answer`.
    pub fn new(
        outcome: Outcome,
        output: CapturedOutput,
        fetch_files: Vec<String>,
        answer: &mut JsonAnswer,
    ) -> RunCodeResult {
        let files: BTreeMap<_, _> =
            outcome.files.into_iter().map(|(path, bytes)| (path, Bytes::from(bytes))).collect();
        let stdout = answer.text(output.stdout);
        let stderr = answer.text(output.stderr);
        let fetch = |requested: String| {
            let path = WorkspacePath::new(workspace_relative(&requested)).ok()?;
            Some((requested, answer.base64(files.get(path.as_str())?.clone())))
        };
        RunCodeResult {
            status: if outcome.status == Status::Ok { "Success" } else { "Failed" },
            compile_result: outcome
                .compilation
                .map(|step| RunCodeStage::new(step.status, &step.exit, String::new(), step.output)),
            run_result: (outcome.status != Status::CompileError)
                .then(|| RunCodeStage::new(outcome.status, &outcome.exit, stdout, stderr)),
            files: fetch_files.into_iter().filter_map(fetch).collect(),
            ..RunCodeResult::default()
        }
    }

    /// Returns the result for a sandbox that failed through no fault of the program.
    pub fn sandbox_error(error: &RuntimeError) -> RunCodeResult {
        RunCodeResult { status: "SandboxError", message: error.to_string(), ..RunCodeResult::default() }
    }
}
