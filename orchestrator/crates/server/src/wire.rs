//! The JSON of `POST /execute`, which the command line speaks too.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use flashpan_eval::{
    CaseResult, Judgement, RequestedCase, RequestedJudge, Suite, Trial, Verdict, close_policy,
};
use flashpan_host::milliseconds;
use flashpan_runtime::{Outcome, Trace};
use flashpan_types::RunRules;
use flashpan_types::Status;
use flashpan_types::language;
use flashpan_types::policy::{
    Denial, Flag, InvalidRequest, RequestedCompile, RequestedLimits, RequestedPolicy, RunOptions, RunSpec,
    Tier, flags, quote,
};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::ErrorBody;
use super::text::lossless;

const MAX_CASES: usize = 1000;

/// One program to run in a fresh sandbox. A field that is null counts as absent.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ExecuteRequest {
    #[schema(example = "print(6*7)")]
    pub code: String,
    /// A name or an alias from `GET /languages`; `python` by default
    pub language: Option<String>,
    pub stdin: Option<String>,
    pub args: Option<Vec<String>>,
    /// Laid over the image's environment
    pub env: Option<BTreeMap<String, String>>,
    /// Written below /workspace before the program starts
    pub files: Option<Vec<File>>,
    /// Globs below /workspace; the files that match are returned
    pub collect: Option<Vec<String>>,
    /// Seconds, from the program's start (default 30)
    #[schema(minimum = 0.001, maximum = 3600)]
    pub timeout: Option<f64>,
    /// The server's by default
    pub tier: Option<Tier>,
    /// A name or a digest; the language's by default
    pub image: Option<String>,
    pub limits: Option<RequestedLimits>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compile: Option<RequestedCompile>,
    pub policy: Option<RequestedPolicy>,
    /// Inputs with expected outputs. The code is compiled once, and each case runs in a fresh cell
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cases: Option<Vec<RequestedCase>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub judge: Option<RequestedJudge>,
    /// In a cluster: if the node that runs it is lost, run it again though it has network access
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rerun: Option<bool>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct File {
    pub path: String,
    pub content: String,
    /// `utf8` by default
    pub encoding: Option<Encoding>,
    /// In a result, present if the file is or holds a program. In a request, ignored
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub flags: Vec<Flag>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Encoding {
    #[serde(alias = "utf-8")]
    Utf8,
    Base64,
}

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

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Chunk {
    pub data: String,
    /// The exact bytes, present only if they are not UTF-8
    #[serde(skip_serializing_if = "Option::is_none")]
    pub data_base64: Option<String>,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct Health {
    #[schema(example = "ok")]
    pub status: &'static str,
    pub version: &'static str,
    /// The tier that a request gets unless it names another
    pub tier: Tier,
}

impl ExecuteRequest {
    /// The job that it asks for, and that job's input. `tier` is left to the caller.
    pub fn into_job(
        self,
        RunRules { constraints: terms, languages }: &RunRules,
    ) -> Result<(RunSpec, Vec<u8>), InvalidRequest> {
        let language = languages.named(self.language.as_deref().unwrap_or(language::DEFAULT))?;
        let (limits, policy) = (self.limits.unwrap_or_default(), self.policy.unwrap_or_default());
        let (limits, policy) =
            terms.apply(RunOptions { timeout: self.timeout, limits, policy, ..RunOptions::default() })?;
        let compile = terms.compile_limits(&self.compile.unwrap_or_default(), &limits)?;
        let files = self.files.into_iter().flatten().map(File::decode).collect::<Result<_, _>>()?;
        let mut job = RunSpec::new(language, self.code.into_bytes(), limits, policy)?;
        (job.image, job.compile) = (self.image, language.compile.is_some().then_some(compile));
        let job = job
            .with_command(self.args.unwrap_or_default(), self.env.unwrap_or_default())?
            .with_files(files)?
            .with_patterns(&self.collect.unwrap_or_default())?;
        let stdin = self.stdin.unwrap_or_default().into_bytes();
        job.validate(&stdin).map(|()| (job, stdin))
    }

    /// For a request with `cases`.
    pub fn into_trial(mut self, services: &RunRules) -> Result<Trial, InvalidRequest> {
        let refuse = |message| Err(InvalidRequest::new("invalid_field", message));
        let Some(cases) = self.cases.take() else {
            return refuse("`judge` needs `cases`; add them, or leave it out");
        };
        if self.stdin.is_some() || self.collect.as_ref().is_some_and(|patterns| !patterns.is_empty()) {
            return refuse(
                "with `cases`, each has its own `stdin` and no file comes back; leave out `stdin` and `collect`",
            );
        } else if cases.len() > MAX_CASES {
            return refuse("there are more than 1000 `cases`; send the rest apart, or use a job");
        }
        let (suite, asked) =
            (Suite::requested(cases, &self.judge.take().unwrap_or_default())?, self.policy.clone());
        let (mut job, _) = self.into_job(services)?;
        close_policy(&mut job.policy, &asked.unwrap_or_default())?;
        Trial::new(job, suite, services)
    }
}

impl File {
    fn encode(path: String, bytes: Vec<u8>) -> File {
        let flags = flags::of_file(&path, &bytes);
        let (content, encoding) = match String::from_utf8(bytes) {
            Ok(text) => (text, Encoding::Utf8),
            Err(error) => (STANDARD.encode(error.as_bytes()), Encoding::Base64),
        };
        File { path, content, encoding: Some(encoding), flags }
    }

    pub fn decode(self) -> Result<(String, Vec<u8>), InvalidRequest> {
        let File { path, content, encoding, .. } = self;
        let mut bytes = content.into_bytes();
        if let Some(Encoding::Base64) = encoding {
            // The `base64` command wraps its lines.
            bytes.retain(|byte| !byte.is_ascii_whitespace());
            bytes = STANDARD.decode(bytes).map_err(|error| {
                InvalidRequest::new(
                    "invalid_field",
                    format!("the content of {} is not standard, padded base64: {error}", quote(&path)),
                )
            })?;
        }
        Ok((path, bytes))
    }
}

impl Chunk {
    pub fn new(bytes: Vec<u8>) -> Chunk {
        let (data, data_base64) = lossless(bytes);
        Chunk { data, data_base64 }
    }

    pub fn into_bytes(self) -> Result<Vec<u8>, base64::DecodeError> {
        self.data_base64.map_or(Ok(self.data.into_bytes()), |exact| STANDARD.decode(exact))
    }
}

impl ExecuteResult {
    pub fn text_bytes(&self) -> usize {
        self.stdout.len()
            + self.stderr.len()
            + self.files.iter().map(|file| file.content.len()).sum::<usize>()
    }

    pub fn new(outcome: Outcome, stdout: Vec<u8>, stderr: Vec<u8>) -> ExecuteResult {
        let ((stdout, stdout_base64), (stderr, stderr_base64)) = (lossless(stdout), lossless(stderr));
        let (exit_code, signal) = outcome.exit.ending.parts();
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
                wall_ms: milliseconds(compiled.exit.wall),
                cpu_ms: milliseconds(compiled.exit.cpu),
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
                wall_ms: milliseconds(outcome.exit.wall),
                cpu_ms: milliseconds(outcome.exit.cpu),
                peak_memory_bytes: outcome.exit.peak_memory_bytes,
            },
            verdict: None,
            passed: None,
            cases: None,
        }
    }
}

impl From<Judgement> for ExecuteResult {
    fn from(Judgement { verdict, cases, outcome, stdout, stderr, .. }: Judgement) -> ExecuteResult {
        let (passed, result) =
            (Some(verdict == Verdict::Accepted), ExecuteResult::new(outcome, stdout, stderr));
        ExecuteResult { verdict: Some(verdict), passed, cases: Some(cases), ..result }
    }
}
