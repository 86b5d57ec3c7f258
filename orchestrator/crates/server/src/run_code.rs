//! SandboxFusion's `POST /run_code`, for verl and the `sandbox-fusion` client.
//!
//! Those clients score any refusal but a 504 as a wrong answer. So nobody is turned away for load: a request
//! waits, and gets a 504 shortly before its client would give up.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use flashpan_backend::Stdin;
use flashpan_eval::{mend, with_its_packages};
use flashpan_host::{scaled_timeout, sized};
use flashpan_protocol::{Ending, Exit, Stream, WorkspacePath};
use flashpan_runtime::{Error, Outcome};
use flashpan_types::RunRules;
use flashpan_types::Status;
use flashpan_types::policy::{InvalidRequest, RequestedCompile, RunOptions, RunSpec};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout_at};
use utoipa::ToSchema;

use super::error::ApiError;
use super::lanes::Lanes;
use super::receipts::RECEIPT;
use super::wire::{Encoding, File};
use super::{Caller, ErrorBody, body};

const TIMEOUT: f64 = 10.0;
const MEMORY_MIB: u32 = 1024;
/// verl waits for both timeouts and 10 s more.
const GRACE_SECONDS: u32 = 8;
pub(super) const MAX_WAITING: usize = 4096;

/// Other fields are ignored.
#[derive(Debug, Deserialize, ToSchema)]
pub struct RunCodeRequest {
    code: String,
    language: String,
    stdin: Option<String>,
    /// Seconds (default 10)
    compile_timeout: Option<f64>,
    /// Seconds (default 10)
    run_timeout: Option<f64>,
    /// 1024 if it is absent or not above 0
    #[serde(rename = "memory_limit_MB")]
    memory_limit: Option<i64>,
    /// Base64 by path, below /workspace
    files: Option<BTreeMap<String, Option<String>>>,
    fetch_files: Option<Vec<String>>,
}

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

type Transcript = (Outcome, [Vec<u8>; 2]);

fn relative(path: &str) -> &str {
    path.strip_prefix("/workspace/").unwrap_or(path)
}

impl RunCodeRequest {
    fn job(
        &mut self,
        RunRules { constraints: terms, languages }: &RunRules,
    ) -> Result<RunSpec, InvalidRequest> {
        let language = match &*self.language {
            "go_test" => Arc::new(languages.named("go")?.for_tests()),
            name => with_its_packages(languages.named(name)?, &self.code),
        };
        let mut wishes = RunOptions { timeout: self.run_timeout, ..RunOptions::default() };
        wishes.limits.memory_mib =
            self.memory_limit.filter(|mib| *mib > 0).map(|mib| mib.try_into().unwrap_or(u32::MAX));
        let (limits, policy) = terms.apply(terms.suggest(wishes, TIMEOUT, MEMORY_MIB))?;
        let asked = RequestedCompile { timeout: self.compile_timeout, memory_mib: None };
        let compile = language.compile.as_ref().map(|_| terms.compile_limits(&asked, &limits)).transpose()?;
        let mut job = RunSpec::new(&language, std::mem::take(&mut self.code).into_bytes(), limits, policy)?;
        job.compile = compile;
        job.excuse_waiting();
        let files = self.files.take().into_iter().flatten().filter_map(|(path, content)| {
            Some(
                File {
                    path: relative(&path).into(),
                    content: content?,
                    encoding: Some(Encoding::Base64),
                    flags: Vec::new(),
                }
                .decode(),
            )
        });
        let patterns: Vec<_> =
            self.fetch_files.iter().flatten().map(|path| glob::Pattern::escape(relative(path))).collect();
        let job = job.with_files(files.collect::<Result<_, _>>()?)?.with_patterns(&patterns)?;
        job.validate(self.stdin.as_deref().unwrap_or_default().as_bytes()).map(|()| job)
    }
}

impl RunCodeStage {
    fn new(status: Status, exit: &Exit, stdout: &[u8], stderr: &[u8]) -> RunCodeStage {
        let code = match exit.ending {
            Ending::Code(0) if status != Status::Ok => -9,
            Ending::Code(code) => code.into(),
            Ending::Signal(signal) => -i16::from(signal),
        };
        RunCodeStage {
            status: if status == Status::Timeout { "TimeLimitExceeded" } else { "Finished" },
            execution_time: exit.wall.as_secs_f64(),
            cpu_time: exit.cpu.as_secs_f64(),
            return_code: (status != Status::Timeout).then_some(code),
            stdout: String::from_utf8_lossy(stdout).into(),
            stderr: String::from_utf8_lossy(stderr).into(),
        }
    }
}

impl RunCodeResult {
    fn new((outcome, [stdout, stderr]): Transcript, wanted: Vec<String>) -> RunCodeResult {
        let fetch = |given: String| {
            let path = WorkspacePath::new(relative(&given)).ok()?;
            let (_, content) = outcome.files.iter().find(|(own, _)| own == path.as_str())?;
            Some((given, STANDARD.encode(content)))
        };
        RunCodeResult {
            status: if outcome.status == Status::Ok { "Success" } else { "Failed" },
            compile_result: outcome
                .compilation
                .as_ref()
                .map(|step| RunCodeStage::new(step.status, &step.exit, b"", step.output.as_bytes())),
            run_result: (outcome.status != Status::CompileError)
                .then(|| RunCodeStage::new(outcome.status, &outcome.exit, &stdout, &stderr)),
            files: wanted.into_iter().filter_map(fetch).collect(),
            ..RunCodeResult::default()
        }
    }
}

fn busy(why: &str) -> ApiError {
    ApiError::new(StatusCode::GATEWAY_TIMEOUT, "overloaded", format!("{why}; send it again"))
}

/// Gives a refusal the status and the fields' names that SandboxFusion's clients know.
pub(super) fn translate(mut refusal: ApiError) -> ApiError {
    for (ours, theirs) in [
        ("`timeout`", "`run_timeout`"),
        ("`compile.timeout`", "`compile_timeout`"),
        ("`limits.memory_mib`", "`memory_limit_MB`"),
        ("`collect`", "`fetch_files`"),
    ] {
        refusal.body.message = refusal.body.message.replace(ours, theirs);
    }
    match refusal.body.code {
        400 => {
            ApiError::new(StatusCode::UNPROCESSABLE_ENTITY, &refusal.body.error_code, refusal.body.message)
        }
        429 if refusal.body.error_code == "overloaded" => busy("the server is at capacity"),
        429 | 507 => {
            ApiError::new(StatusCode::GATEWAY_TIMEOUT, &refusal.body.error_code, refusal.body.message)
        }
        _ => refusal,
    }
}

/// Runs one program, as SandboxFusion would
///
/// For clients that send no header, it is also at `/k/KEY/run_code`.
#[utoipa::path(post, path = "/run_code", tag = "run", request_body = RunCodeRequest, responses(
    (status = 200, description = "The program ran, or the sandbox failed", body = RunCodeResult),
    (status = 401, description = "The key is missing or wrong", body = ErrorBody),
    (status = 403, description = "The request exceeds a ceiling", body = ErrorBody),
    (status = 413, description = "The body or its files are too large", body = ErrorBody),
    (status = 422, description = "The request is not valid", body = ErrorBody),
    (status = 503, description = "The image is missing", body = ErrorBody),
    (status = 504, description = "It could not be served in time; send it again", body = ErrorBody),
))]
pub(super) async fn run_code(caller: Caller, request: Request) -> Result<Response, ApiError> {
    let arrived = Instant::now();
    let (bytes, share) = body::read(request, &caller).await.map_err(translate)?;
    let (services, lanes) = (caller.key.rules()?, &*caller.lanes());
    let (mut request, program, job) = sized(bytes.len(), move || {
        // Python's clients send half of a surrogate pair as it is.
        let mended = |_| body::parse(mend(&String::from_utf8_lossy(&bytes)).as_bytes());
        let mut request: RunCodeRequest = body::parse(&bytes).or_else(mended)?;
        let program = lanes.program(&request.code);
        request.job(services).map(|job| (request, program, job))
    })
    .map_err(|invalid| translate(invalid.into()))?;
    let _waiting =
        caller.waiting.try_acquire(&caller.key).ok_or_else(|| busy("too many requests are waiting"))?;

    let compiling = Duration::from_secs_f64(request.compile_timeout.unwrap_or(TIMEOUT).clamp(0.0, 3600.0));
    let deadline = arrived + compiling + job.limits.timeout + scaled_timeout(GRACE_SECONDS);
    let stdin = request.stdin.take().unwrap_or_default();
    let ran = timeout_at(deadline, take_turn(&caller, lanes, program, job, &stdin)).await;
    match ran.map_err(|_| busy("the server is busy, or is readying an image, and had no answer in time"))? {
        Ok(ran) => {
            let (receipt, size) = ([(RECEIPT, ran.0.id.clone())], ran.1.iter().map(Vec::len).sum());
            let wanted = request.fetch_files.unwrap_or_default();
            Ok(sized(size, || {
                (receipt, body::answer(&RunCodeResult::new(ran, wanted), share)).into_response()
            }))
        }
        Err(error @ (Error::Broken(_) | Error::Unrecorded(_))) => {
            tracing::error!("{error}");
            Ok(Json(RunCodeResult {
                status: "SandboxError",
                message: error.to_string(),
                ..Default::default()
            })
            .into_response())
        }
        Err(error) => Err(translate(error.into())),
    }
}

async fn take_turn(
    caller: &Caller,
    lanes: &Lanes,
    program: u64,
    job: RunSpec,
    stdin: &str,
) -> Result<Transcript, Error> {
    let mut outlasted = None;
    loop {
        let (turn, mut cut) = (lanes.next(program, outlasted).await, job.clone());
        if let Some(limit) = turn.limit.filter(|_| is_repeatable(&job)) {
            cut.limits.timeout = job.limits.timeout.min(limit);
        }
        let ran = run(caller, &cut, stdin).await?;
        if ran.0.status != Status::Timeout || cut.limits == job.limits {
            return Ok(ran);
        }
        outlasted = turn.limit;
    }
}

/// Whether it can touch nothing outside its sandbox.
fn is_repeatable(job: &RunSpec) -> bool {
    !job.policy.has_network() && job.policy.shares.is_empty()
}

async fn run(caller: &Caller, job: &RunSpec, stdin: &str) -> Result<Transcript, Error> {
    let mut retries = if is_repeatable(job) { 2 } else { 0 };
    loop {
        let mut output = [Vec::new(), Vec::new()];
        let mut keep = |stream, bytes| output[usize::from(stream == Stream::Stderr)].extend(bytes);
        let lease =
            caller.runner.admit(&caller.key, None, job.clone(), flashpan_runtime::Queueing::Unbounded);
        match async { lease.await?.execute(Stdin::Bytes(stdin.into()), &mut keep).await }.await {
            Err(error) if error.is_transient() => sleep(Duration::from_millis(250)).await,
            Err(Error::Broken(_)) if retries > 0 => retries -= 1,
            ended => return ended.map(|outcome| (outcome, output)),
        }
    }
}

/// Says that the server is up, as SandboxFusion does
#[utoipa::path(get, path = "/v1/ping", tag = "server", responses(
    (status = 200, description = "`\"pong\"`", body = String, content_type = "application/json"),
    (status = 401, description = "The key is missing or wrong", body = ErrorBody),
))]
pub(super) async fn ping() -> Json<&'static str> {
    Json("pong")
}
