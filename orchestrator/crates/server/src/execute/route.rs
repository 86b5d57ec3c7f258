//! The handler of `POST /execute`.
//!
//! When the caller hangs up, the server drops the future or the body that owns the run, and that cancels the run.

use std::sync::Arc;

use axum::Extension;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use flashpan_backend::Stdin;
use flashpan_eval::{Judgement, judge};
use flashpan_host::block_in_place_if_large;
use flashpan_runtime::{AdmittedRun, Cells, Permit, Queueing, Runner, RuntimeError};
use serde_json::json;

use super::request::ExecuteRequest;
use super::response::{CapturedOutput, ExecuteResult, StreamEvent};
use super::stream;
use crate::auth::Caller;
use crate::body::{self, BodyBudget, BufferedBody, Counted, JsonAnswer};
use crate::error::{ApiError, ErrorBody};
use crate::headers::{RECEIPT, accepts_ndjson};
use crate::route::{NodePlacement, Route, RunFormat};

/// `ExecuteApi` is the state of the route.
#[derive(Debug)]
pub struct ExecuteApi {
    runner: Runner,
    bodies: BodyBudget,
}

/// Returns the route that runs a program.
pub fn routes(runner: Runner, bodies: BodyBudget) -> Vec<Route> {
    let handlers = post(execute).with_state(Arc::new(ExecuteApi { runner, bodies }));
    vec![Route::new("/execute", handlers).placement(NodePlacement::NewRun(RunFormat::Execute))]
}

/// Runs one program in a fresh sandbox
///
/// Whatever the program does, the answer is 200. With `Accept: application/x-ndjson` its output streams.
#[utoipa::path(post, path = "/execute", tag = "run", request_body = ExecuteRequest, responses(
    (status = 200, description = "The program ran",
        content((ExecuteResult = "application/json"), (StreamEvent = "application/x-ndjson"))),
    (status = 400, description = "The request is not valid, or cannot be served on this host", body = ErrorBody),
    (status = 401, description = "The key is missing or wrong", body = ErrorBody),
    (status = 403, description = "The request exceeds a ceiling, or its tier is weaker than the server allows", body = ErrorBody),
    (status = 413, description = "The body or its files are too large", body = ErrorBody),
    (status = 429, description = "The queue is full", body = ErrorBody,
        headers(("Retry-After" = u16, description = "Seconds"))),
    (status = 500, description = "The sandbox or the audit log failed", body = ErrorBody),
    (status = 503, description = "The tier or the image is being set up, or the image is missing", body = ErrorBody,
        headers(("Retry-After" = u16, description = "Seconds"))),
))]
pub async fn execute(
    State(api): State<Arc<ExecuteApi>>,
    caller: Caller,
    request: Request,
) -> Result<Response, ApiError> {
    let principal = &caller.principal;

    // 1. Shed load. Under overload most requests end here, so nothing is spent on them first.
    if !api.runner.scheduler.has_queue_room_for(principal) {
        body::discard(request);
        return Err(RuntimeError::QueueFull.into());
    }

    // 2. Read and parse the body.
    let is_streaming = accepts_ndjson(request.headers());
    let BufferedBody { bytes, permit } = api.bodies.read(principal, request).await?;
    let body_size = bytes.len();
    let rules = principal.rules()?;
    let mut request: ExecuteRequest = block_in_place_if_large(body_size, move || body::parse(&bytes))?;
    let tier = request.tier.take();

    // A request with test cases is graded, which runs each case in a cell of its own.
    if request.cases.is_some() || request.judge.is_some() {
        let spec = block_in_place_if_large(body_size, || request.into_judge_spec(rules))?;
        let judgement = judge(&mut Cells::for_request(&api.runner, principal, tier)?, &spec).await?;
        return Ok(answer_with_verdict(judgement, is_streaming, permit));
    }

    // 3. Validate the request against the caller's defaults and ceilings.
    let (spec, stdin) = block_in_place_if_large(body_size, || request.into_run_spec(rules))?;

    // 4. Wait for a slot, and take a sandbox.
    let run = api.runner.admit(principal, tier, spec, Queueing::Bounded).await?;
    let receipt = [(RECEIPT, run.id().to_owned())];

    // 5. Run the program, and answer as its output comes or once it has ended.
    let response = if is_streaming {
        stream::run_and_stream(run, stdin, permit)
    } else {
        run_to_end(run, stdin, permit).await.into_response()
    };
    Ok((receipt, response).into_response())
}

/// Runs the program, and answers with one JSON object.
async fn run_to_end(mut run: AdmittedRun, stdin: Vec<u8>, mut permit: Permit) -> Result<Response, ApiError> {
    let mut output = CapturedOutput::default();
    let mut capture = |stream, bytes: Vec<u8>| {
        permit.force_grow(bytes.len());
        output.push(stream, bytes);
    };
    let outcome = match run.execute(Stdin::Bytes(stdin), &mut capture).await {
        Ok(outcome) => outcome,
        Err(error) if output.stdout.is_empty() && output.stderr.is_empty() => return Err(error.into()),
        Err(error) => return Ok(answer_with_failure(error.into(), output, permit)),
    };
    Ok(block_in_place_if_large(output.size_with_files(&outcome), || {
        let mut answer = JsonAnswer::default();
        let result = output.into_result(outcome, &mut answer);
        answer.into_response(&result, permit)
    }))
}

/// Answers a run whose sandbox was lost with the error, and beside it what the program had written by then.
fn answer_with_failure(error: ApiError, output: CapturedOutput, permit: Permit) -> Response {
    let mut fields = json!(error.body);
    let mut answer = JsonAnswer::default();
    fields["stdout"] = answer.text(output.stdout).into();
    fields["stderr"] = answer.text(output.stderr).into();
    let body = answer.into_response(&fields, permit).into_body();
    (Extension(Counted), error.into_response().map(|_| body)).into_response()
}

/// Answers a graded request. If the caller asked for a stream, its only line is the result.
fn answer_with_verdict(judgement: Judgement, is_streaming: bool, permit: Permit) -> Response {
    let receipt = [(RECEIPT, judgement.outcome.id.clone())];
    let size = judgement.stdout.len() + judgement.stderr.len() + 1024 * judgement.cases.len();
    let response = block_in_place_if_large(size, || {
        let mut answer = JsonAnswer::default();
        let result = ExecuteResult::of_judgement(judgement, &mut answer);
        if is_streaming {
            stream::result_only(result, answer, permit)
        } else {
            answer.into_response(&result, permit)
        }
    });
    (receipt, response).into_response()
}
