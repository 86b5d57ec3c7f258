//! The handlers of `POST /run_code` and `GET /v1/ping`.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Json;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use flashpan_backend::Stdin;
use flashpan_host::{block_in_place_if_large, lock, scaled_timeout};
use flashpan_runtime::{Outcome, Principal, Queueing, Quota, Runner, RuntimeError};
use flashpan_types::policy::{InvalidRequest, RunSpec};
use flashpan_types::{OwnerId, Status};
use tokio::time::{Instant, sleep, timeout_at};

use super::request::{RunCodeRequest, ValidRunCode};
use super::response::RunCodeResult;
use super::time_slices::TimeSlicer;
use crate::auth::{Caller, KEY_SEGMENT};
use crate::body::{BodyBudget, BufferedBody, JsonAnswer};
use crate::error::{ApiError, ErrorBody};
use crate::execute::response::CapturedOutput;
use crate::headers::RECEIPT;
use crate::route::{ErrorDialect, KeyInPath, NodePlacement, Route, RunFormat};

/// A request gets this long beyond its two timeouts. verl waits for both timeouts and 10 s more.
const GRACE_SECONDS: u32 = 8;
const MAX_WAITING: usize = 4096;

/// `RunCodeApi` is the state of the route.
#[derive(Debug)]
pub struct RunCodeApi {
    runner: Runner,
    bodies: BodyBudget,
    /// This bounds the requests in progress, which the scheduler's queue does not.
    waiting: Quota,
    time_slicers: Mutex<HashMap<OwnerId, Arc<TimeSlicer>>>,
}

struct FinishedRun {
    outcome: Outcome,
    output: CapturedOutput,
}

/// Returns SandboxFusion's routes, both at the root and below `/k/KEY`.
pub fn routes(runner: Runner, bodies: BodyBudget) -> Vec<Route> {
    let api = Arc::new(RunCodeApi {
        runner,
        bodies,
        waiting: Quota::new(MAX_WAITING),
        time_slicers: Mutex::default(),
    });
    let below = |prefix: &str, key_in_path| {
        [
            Route::new(format!("{prefix}/run_code"), post(run_code).with_state(Arc::clone(&api)))
                .key_in_path(key_in_path)
                .error_dialect(ErrorDialect::SandboxFusion)
                .placement(NodePlacement::NewRun(RunFormat::RunCode)),
            Route::new(format!("{prefix}/v1/ping"), get(ping)).key_in_path(key_in_path),
        ]
    };
    let mut routes = Vec::from(below("", KeyInPath::Suggested));
    routes.extend(below(&format!("/{KEY_SEGMENT}/{{key}}"), KeyInPath::Accepted));
    routes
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
pub async fn run_code(
    State(api): State<Arc<RunCodeApi>>,
    caller: Caller,
    request: Request,
) -> Result<Response, ApiError> {
    let arrived = Instant::now();
    let principal = &caller.principal;
    let BufferedBody { bytes, permit } =
        api.bodies.read(principal, request).await.map_err(ApiError::for_sandbox_fusion)?;
    let rules = principal.rules()?;
    let slicer = &*api.time_slicer(principal);
    let validated = block_in_place_if_large(bytes.len(), move || {
        let request = RunCodeRequest::parse(&bytes)?;
        let code_hash = slicer.hash_code(&request.code);
        Ok::<_, InvalidRequest>((code_hash, request.validate(rules)?))
    });
    let (code_hash, ValidRunCode { spec, stdin, fetch_files, compile_timeout }) =
        validated.map_err(|invalid| ApiError::from(invalid).for_sandbox_fusion())?;
    let Some(_waiting) = api.waiting.try_acquire(principal) else {
        return Err(ApiError::gave_up_waiting("too many requests are waiting"));
    };

    let deadline = arrived + compile_timeout + spec.limits.timeout + scaled_timeout(GRACE_SECONDS);
    let running = run_in_slices(&api.runner, principal, slicer, code_hash, &spec, &stdin);
    match timeout_at(deadline, running).await {
        Ok(Ok(FinishedRun { outcome, output })) => {
            let receipt = [(RECEIPT, outcome.id.clone())];
            let mut answer = JsonAnswer::default();
            let result = RunCodeResult::new(outcome, output, fetch_files, &mut answer);
            Ok((receipt, answer.into_response(&result, permit)).into_response())
        }
        Ok(Err(error @ (RuntimeError::SandboxFailed(_) | RuntimeError::AuditLogFailed(_)))) => {
            tracing::error!("{error}");
            Ok(Json(RunCodeResult::sandbox_error(&error)).into_response())
        }
        Ok(Err(error)) => Err(ApiError::from(error).for_sandbox_fusion()),
        Err(_) => Err(ApiError::gave_up_waiting(
            "the server is busy, or is readying an image, and had no answer in time",
        )),
    }
}

impl RunCodeApi {
    /// Returns the key's time slicer, which is made anew when the number of slots that the key may use has changed.
    fn time_slicer(&self, principal: &Principal) -> Arc<TimeSlicer> {
        let slots = self.runner.scheduler.capacity().running.min(principal.max_running());
        let mut slicers = lock(&self.time_slicers);
        if let Some(slicer) = slicers.get(principal.id()).filter(|slicer| slicer.slots() == slots) {
            return Arc::clone(slicer);
        }
        let slicer = Arc::new(TimeSlicer::new(slots));
        slicers.insert(principal.id().clone(), Arc::clone(&slicer));
        slicer
    }
}

/// Runs the program from its start in ever longer time slices, until it ends or has had its whole timeout.
async fn run_in_slices(
    runner: &Runner,
    principal: &Principal,
    slicer: &TimeSlicer,
    code_hash: u64,
    spec: &RunSpec,
    stdin: &str,
) -> Result<FinishedRun, RuntimeError> {
    let mut exceeded_limit = None;
    loop {
        let slice =
            slicer.next_slice(code_hash, exceeded_limit, runner.scheduler.fair_share(principal)).await;
        let mut attempt = spec.clone();
        if let Some(limit) = slice.limit
            && is_repeatable(spec)
        {
            attempt.limits.timeout = spec.limits.timeout.min(limit);
        }
        let finished = run_with_retries(runner, principal, &attempt, stdin).await?;
        if finished.outcome.status != Status::Timeout || attempt.limits == spec.limits {
            return Ok(finished);
        }
        exceeded_limit = slice.limit;
    }
}

/// Says whether the run may be repeated, because it can touch nothing outside its sandbox.
fn is_repeatable(spec: &RunSpec) -> bool {
    !spec.policy.has_network() && spec.policy.shares.is_empty()
}

/// Runs the program, waiting for a tier or an image that is not ready, and replacing a sandbox that fails.
async fn run_with_retries(
    runner: &Runner,
    principal: &Principal,
    spec: &RunSpec,
    stdin: &str,
) -> Result<FinishedRun, RuntimeError> {
    let mut retries = if is_repeatable(spec) { 2 } else { 0 };
    loop {
        match run_once(runner, principal, spec, stdin).await {
            Err(error) if error.is_transient() => sleep(Duration::from_millis(250)).await,
            Err(RuntimeError::SandboxFailed(_)) if retries > 0 => retries -= 1,
            result => return result,
        }
    }
}

async fn run_once(
    runner: &Runner,
    principal: &Principal,
    spec: &RunSpec,
    stdin: &str,
) -> Result<FinishedRun, RuntimeError> {
    let mut run = runner.admit(principal, None, spec.clone(), Queueing::Unbounded).await?;
    let mut output = CapturedOutput::default();
    let outcome =
        run.execute(Stdin::Bytes(stdin.into()), &mut |stream, bytes| output.push(stream, bytes)).await?;
    Ok(FinishedRun { outcome, output })
}

/// Says that the server is up, as SandboxFusion does
#[utoipa::path(get, path = "/v1/ping", tag = "server", responses(
    (status = 200, description = "`\"pong\"`", body = String, content_type = "application/json"),
    (status = 401, description = "The key is missing or wrong", body = ErrorBody),
))]
pub async fn ping() -> Json<&'static str> {
    Json("pong")
}
