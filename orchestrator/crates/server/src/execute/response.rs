//! The answer to `POST /execute`, whole or as the lines of a stream.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use flashpan_eval::{CaseResult, Judgement, Verdict};
use flashpan_host::milliseconds;
use flashpan_protocol::Stream;
use flashpan_runtime::{Outcome, Trace};
use flashpan_types::Status;
use flashpan_types::policy::{Denial, Tier};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::file::File;
use crate::body::JsonAnswer;
use crate::error::ErrorBody;
use crate::text::JsonText;

// An `ExecuteResult` is everything that the caller learns about a finished run.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ExecuteResult {
    pub id: String,
    pub status: Status,
    /// Null if a signal ended the program
    #[schema(required)]
    pub exit_code: Option<u8>,
    /// The number of the signal that ended it
    #[schema(required)]
    pub signal: Option<u8>,
    pub stdout: String,
    pub stderr: String,
    /// The exact bytes, present only if they are not UTF-8
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stdout_base64: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stderr_base64: Option<String>,
    /// Output or collected files were left out
    pub truncated: bool,
    /// Present if the language is compiled
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compile: Option<CompileResult>,
    pub files: Vec<File>,
    /// What the policy kept the program from doing
    pub denials: Vec<Denial>,
    /// Present if the policy asked for it
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trace: Option<Trace>,
    pub tier: Tier,
    /// The controls that held
    pub enforced: Vec<String>,
    pub usage: Usage,
    /// With `cases`: that of the first that is not accepted, which is also the run that the fields above describe
    #[serde(skip_serializing_if = "Option::is_none")]
    pub verdict: Option<Verdict>,
    /// With `cases`: whether all were accepted
    #[serde(skip_serializing_if = "Option::is_none")]
    pub passed: Option<bool>,
    /// With `cases`: each that ran
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cases: Option<Vec<CaseResult>>,
}

// A `CompileResult` describes the compiler's run.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct CompileResult {
    /// `ok`, `error`, or the limit that stopped the compiler
    pub status: Status,
    /// Its messages from both streams, warnings too
    pub output: String,
    pub truncated: bool,
    pub wall_ms: f64,
    pub cpu_ms: f64,
    pub peak_memory_bytes: u64,
}

// `Usage` is the time and memory that a run took.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Usage {
    /// Waiting for a free slot
    pub queue_ms: f64,
    /// Getting a sandbox, writing the files and starting the program
    pub start_ms: f64,
    pub wall_ms: f64,
    pub cpu_ms: f64,
    pub peak_memory_bytes: u64,
}

/// One line of a streamed answer. The last is a `result` or an `error`.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum StreamEvent {
    Stdout(Chunk),
    Stderr(Chunk),
    Result(Box<ExecuteResult>),
    Error(ErrorBody),
}

// A `Chunk` is a piece of a program's output.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Chunk {
    pub data: String,
    /// The exact bytes, present only if they are not UTF-8
    #[serde(skip_serializing_if = "Option::is_none")]
    pub data_base64: Option<String>,
}

/// `CapturedOutput` is what a program has written so far.
#[derive(Debug, Default)]
pub struct CapturedOutput {
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
}

impl CapturedOutput {
    /// Appends `bytes` to one of the streams.
    pub fn push(&mut self, stream: Stream, bytes: Vec<u8>) {
        let captured = if stream == Stream::Stderr { &mut self.stderr } else { &mut self.stdout };
        captured.extend(bytes);
    }

    /// Returns the number of bytes in the output and in the collected files.
    pub fn size_with_files(&self, outcome: &Outcome) -> usize {
        let files: usize = outcome.files.iter().map(|(_, content)| content.len()).sum();
        self.stdout.len() + self.stderr.len() + files
    }

    /// Returns the result of the run that wrote this output. Its long strings are left to `answer`.
    pub(crate) fn into_result(self, mut outcome: Outcome, answer: &mut JsonAnswer) -> ExecuteResult {
        let JsonText { text: stdout, exact_base64: stdout_base64 } = answer.exact_text(self.stdout);
        let JsonText { text: stderr, exact_base64: stderr_base64 } = answer.exact_text(self.stderr);
        let files = std::mem::take(&mut outcome.files).into_iter();
        let files = files.map(|(path, bytes)| File::encode_in(answer, path, bytes)).collect();
        let rest = ExecuteResult::new(outcome, Vec::new(), Vec::new());
        ExecuteResult { stdout, stderr, stdout_base64, stderr_base64, files, ..rest }
    }
}

impl Chunk {
    /// Returns the chunk that carries `bytes`.
    pub fn new(bytes: Vec<u8>) -> Chunk {
        let JsonText { text, exact_base64 } = JsonText::new(bytes);
        Chunk { data: text, data_base64: exact_base64 }
    }

    /// Returns the exact bytes that the program wrote.
    pub fn into_bytes(self) -> Result<Vec<u8>, base64::DecodeError> {
        self.data_base64.map_or(Ok(self.data.into_bytes()), |exact| STANDARD.decode(exact))
    }
}

impl ExecuteResult {
    /// Returns the result of a run that ended with `outcome`.
    pub fn new(outcome: Outcome, stdout: Vec<u8>, stderr: Vec<u8>) -> ExecuteResult {
        let JsonText { text: stdout, exact_base64: stdout_base64 } = JsonText::new(stdout);
        let JsonText { text: stderr, exact_base64: stderr_base64 } = JsonText::new(stderr);
        let (exit_code, signal) = outcome.exit.reason.code_and_signal();
        ExecuteResult {
            id: outcome.id,
            status: outcome.status,
            exit_code,
            signal,
            stdout,
            stderr,
            stdout_base64,
            stderr_base64,
            truncated: outcome.truncated,
            compile: outcome.compilation.map(|compiled| CompileResult {
                status: compiled.status,
                output: compiled.output,
                truncated: compiled.truncated,
                wall_ms: milliseconds(compiled.exit.wall_time),
                cpu_ms: milliseconds(compiled.exit.cpu_time),
                peak_memory_bytes: compiled.exit.peak_memory_bytes,
            }),
            files: outcome.files.into_iter().map(|(path, bytes)| File::encode(path, bytes)).collect(),
            denials: outcome.denials,
            trace: outcome.trace,
            tier: outcome.tier,
            enforced: outcome.enforced.into_iter().map(String::from).collect(),
            usage: Usage {
                queue_ms: milliseconds(outcome.queue_time),
                start_ms: milliseconds(outcome.start_time),
                wall_ms: milliseconds(outcome.exit.wall_time),
                cpu_ms: milliseconds(outcome.exit.cpu_time),
                peak_memory_bytes: outcome.exit.peak_memory_bytes,
            },
            verdict: None,
            passed: None,
            cases: None,
        }
    }

    /// Returns the result of a graded request. Its long strings are left to `answer`.
    pub(super) fn of_judgement(judgement: Judgement, answer: &mut JsonAnswer) -> ExecuteResult {
        let Judgement { verdict, cases, outcome, stdout, stderr, .. } = judgement;
        ExecuteResult {
            verdict: Some(verdict),
            passed: Some(verdict == Verdict::Accepted),
            cases: Some(cases),
            ..CapturedOutput { stdout, stderr }.into_result(outcome, answer)
        }
    }
}
