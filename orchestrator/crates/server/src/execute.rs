//! `POST /execute`. When the caller hangs up, the server drops the future or the body that owns the run.

use std::convert::Infallible;
use std::sync::{Arc, Mutex, PoisonError};

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use flashpan_backend::Stdin;
use flashpan_eval::{Judgement, judge};
use flashpan_host::sized;
use flashpan_protocol::{CHUNK, Stream};
use flashpan_runtime::{AdmittedRun, Cells, Error, Outcome, Permit, Queueing};
use tokio::sync::mpsc;

use super::error::ApiError;
use super::receipts::RECEIPT;
use super::text::{json_line, whole_characters};
use super::wire::{Chunk, ExecuteRequest, ExecuteResult, StreamEvent};
use super::{Caller, ErrorBody, body};

pub(super) const NDJSON: &str = "application/x-ndjson";

/// A run that has its sandbox.
struct Admitted {
    lease: AdmittedRun,
    stdin: Vec<u8>,
    share: Permit,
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
pub(super) async fn execute(caller: Caller, request: Request) -> Result<Response, ApiError> {
    // Under overload most requests end here, so nothing is spent on them first.
    if !caller.scheduler.has_place_for(&caller.key) {
        body::discard(request);
        return Err(Error::QueueFull.into());
    }
    let streaming = wants_stream(request.headers());
    let (bytes, share) = body::read(request, &caller).await?;
    let size = bytes.len();
    let rules = caller.key.rules()?;
    let mut request: ExecuteRequest = sized(size, move || body::parse(&bytes))?;
    if request.cases.is_some() || request.judge.is_some() {
        let tier = request.tier.take();
        let trial = sized(size, || request.into_trial(rules))?;
        let judgement = judge(&mut Cells::for_request(&caller.runner, &caller.key, tier)?, &trial).await?;
        return Ok(answer_judged(judgement, streaming, share));
    }
    let tier = request.tier;
    let (job, stdin) = sized(size, || request.into_job(rules))?;
    let lease = caller.runner.admit(&caller.key, tier, job, Queueing::Bounded).await?;
    let receipt = [(RECEIPT, lease.id().to_owned())];
    let admitted = Admitted { lease, stdin, share };
    Ok((receipt, if streaming { Ok(stream(admitted)) } else { answer_whole(admitted).await }).into_response())
}

pub(super) fn wants_stream(headers: &HeaderMap) -> bool {
    let accepted = headers.get_all(header::ACCEPT).iter().filter_map(|value| value.to_str().ok());
    accepted.flat_map(|types| types.split(',')).any(asks_for_stream)
}

/// A stream of it has only the result.
fn answer_judged(judgement: Judgement, streaming: bool, share: Permit) -> Response {
    let receipt = [(RECEIPT, judgement.outcome.id.clone())];
    sized(judgement.stdout.len() + judgement.stderr.len() + 1024 * judgement.cases.len(), || {
        match ExecuteResult::from(judgement) {
            result if streaming => {
                let line = body::held(json_line(&StreamEvent::Result(Box::new(result))).into(), share);
                (receipt, [(header::CONTENT_TYPE, NDJSON)], line).into_response()
            }
            result => (receipt, body::answer(&result, share)).into_response(),
        }
    })
}

fn asks_for_stream(media_range: &str) -> bool {
    let mut parts = media_range.split(';').map(str::trim);
    parts.next().is_some_and(|name| name.eq_ignore_ascii_case(NDJSON))
        && !parts.any(|part| part.strip_prefix("q=").is_some_and(|weight| weight.parse() == Ok(0.0)))
}

async fn answer_whole(mut run: Admitted) -> Result<Response, ApiError> {
    let mut transcript = Transcript::default();
    let mut keep = |stream, bytes| transcript.push(stream, bytes);
    let outcome = run.lease.execute(Stdin::Bytes(run.stdin), &mut keep).await?;
    Ok(sized(transcript.size_with(&outcome), || body::answer(&transcript.into_result(outcome), run.share)))
}

/// The run goes on at its own pace, so a slow reader never costs the program its time limit.
fn stream(mut run: Admitted) -> Response {
    let transcript = Arc::new(Mutex::new(Transcript::default()));
    let (nudge, nudged) = mpsc::channel(1);
    let (shared, share) = (Arc::clone(&transcript), Arc::new(Mutex::new(run.share)));
    let charged = Arc::clone(&share);
    tokio::spawn(async move {
        let lock = || shared.lock().unwrap_or_else(PoisonError::into_inner);
        let charge = |bytes| flashpan_host::lock(&charged).force_grow(bytes);
        let mut keep = |stream, bytes: Vec<u8>| {
            charge(bytes.len());
            lock().push(stream, bytes);
            // A nudge that is still waiting covers this output too.
            let _ = nudge.try_send(());
        };
        tokio::select! {
            ended = run.lease.execute(Stdin::Bytes(run.stdin), &mut keep) => {
                ended.iter().flat_map(|outcome| &outcome.files).for_each(|(_, content)| charge(content.len()));
                lock().ended = Some(ended);
            }
            () = nudge.closed() => {}
        }
    });
    let lines =
        futures_util::stream::unfold((transcript, nudged, share), async |(transcript, mut nudged, share)| {
            let mut open = true;
            loop {
                let event = transcript.lock().unwrap_or_else(PoisonError::into_inner).next_event();
                match event {
                    Some(event) => {
                        let size =
                            if let StreamEvent::Result(result) = &event { result.text_bytes() } else { 0 };
                        return Some((
                            Ok::<_, Infallible>(sized(size, || json_line(&event))),
                            (transcript, nudged, share),
                        ));
                    }
                    None if open => open = nudged.recv().await.is_some(),
                    None => return None,
                }
            }
        });
    ([(header::CONTENT_TYPE, NDJSON)], Body::from_stream(lines)).into_response()
}

/// A run's output so far, and how much of it has been streamed.
#[derive(Default)]
struct Transcript {
    output: [Vec<u8>; 2],
    streamed: [usize; 2],
    /// The stream to look at first, so that neither starves the other.
    turn: usize,
    ended: Option<Result<Outcome, Error>>,
}

impl Transcript {
    fn push(&mut self, stream: Stream, bytes: Vec<u8>) {
        let index = usize::from(stream == Stream::Stderr);
        if self.streamed[1 - index] == self.output[1 - index].len() {
            self.turn = index;
        }
        self.output[index].extend(bytes);
    }

    fn next_event(&mut self) -> Option<StreamEvent> {
        for index in [self.turn, 1 - self.turn] {
            let fresh = &self.output[index][self.streamed[index]..];
            let is_last = self.ended.is_some() && fresh.len() <= CHUNK;
            let length =
                if is_last { fresh.len() } else { whole_characters(&fresh[..fresh.len().min(CHUNK)]) };
            if length > 0 {
                let chunk = Chunk::new(fresh[..length].to_vec());
                self.streamed[index] += length;
                self.turn = 1 - index;
                return Some(if index == 0 {
                    StreamEvent::Stdout(chunk)
                } else {
                    StreamEvent::Stderr(chunk)
                });
            }
        }
        Some(match self.ended.take()? {
            Ok(outcome) => sized(self.size_with(&outcome), || {
                StreamEvent::Result(Box::new(std::mem::take(self).into_result(outcome)))
            }),
            Err(error) => StreamEvent::Error(ApiError::from(error).body),
        })
    }

    fn size_with(&self, outcome: &Outcome) -> usize {
        self.output.iter().chain(outcome.files.iter().map(|(_, content)| content)).map(Vec::len).sum()
    }

    fn into_result(self, outcome: Outcome) -> ExecuteResult {
        let [stdout, stderr] = self.output;
        ExecuteResult::new(outcome, stdout, stderr)
    }
}
