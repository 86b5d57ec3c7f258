//! The audit log over HTTP: recording refusals, and handing out receipts and traces.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::extract::{MatchedPath, Path, Request, State};
use axum::http::{HeaderName, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use flashpan_host::lock;
use flashpan_runtime::{Error, Trace};
use flashpan_types::policy::quote;
use tokio::task::block_in_place;

use super::error::ApiError;
use super::{App, Caller, ErrorBody};

/// On a refusal, the id of its record.
pub const RECEIPT: HeaderName = HeaderName::from_static("flashpan-receipt");

/// Each key's refusals, and those of callers without one, are recorded one by one up to this rate, and counted beyond it.
/// Else they would push the records of real runs out of the log. The operator's are sampled only if they are for load.
const SAMPLED_PER_MINUTE: u64 = 60;

/// A search may read the whole log.
pub(super) const MAX_SEARCHES: usize = 4;

#[derive(Debug)]
pub struct Sampler(Mutex<(Instant, u64)>);

impl Default for Sampler {
    fn default() -> Sampler {
        Sampler(Mutex::new((Instant::now(), 0)))
    }
}

impl Sampler {
    /// If this one is to be recorded, how many before it were not.
    fn admit(&self) -> Option<u64> {
        let (since, seen) = &mut *lock(&self.0);
        if since.elapsed() >= Duration::from_secs(60) {
            *since = Instant::now();
            return Some(std::mem::replace(seen, 1).saturating_sub(SAMPLED_PER_MINUTE));
        }
        *seen += 1;
        (*seen <= SAMPLED_PER_MINUTE).then_some(0)
    }
}

pub(super) async fn record_refusals(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    // The route's pattern and not the path, which is the caller's text.
    let route = request.extensions().get::<MatchedPath>().cloned();
    let mut response = next.run(request).await;
    let refusal =
        response.extensions().get::<ErrorBody>().filter(|_| !response.headers().contains_key(RECEIPT));
    let Some(ErrorBody { code, error_code, message }) = refusal else { return response };
    let caller = response.extensions().get::<Caller>();
    let omitted = match caller {
        None => app.strangers.admit(),
        Some(caller) if !caller.key.is_operator() || *error_code == "overloaded" => {
            caller.desk.turned_away.admit()
        }
        Some(_) => Some(0),
    };
    let Some(omitted) = omitted else { return response };
    let record = flashpan_audit::Refusal {
        key: caller.map(|caller| caller.key.id().as_str()),
        route: route.as_ref().map(MatchedPath::as_str),
        status: Some(*code),
        error_code,
        message,
        omitted,
    };
    if let Some(id) = app.log.refuse(&record).and_then(|id| id.try_into().ok()) {
        response.headers_mut().insert(RECEIPT, id);
    }
    response
}

/// Another key's record does not exist.
async fn own_record(caller: &Caller, id: &str) -> Result<Option<String>, Error> {
    let _turn = caller.searches.acquire(&caller.key).await;
    let is_own = |record: &String| {
        let fields = serde_json::from_str::<serde_json::Value>(record);
        fields.is_ok_and(|fields| {
            caller.principals.may_see(&caller.key, &fields["key"].as_str().unwrap_or_default().into())
        })
    };
    Ok(block_in_place(|| caller.log.find(id)).map_err(Error::Unrecorded)?.filter(is_own))
}

fn found(what: &str, id: &str, json: Option<Vec<u8>>) -> Result<Response, ApiError> {
    let message = || {
        format!(
            "there is no {what} {}; give a finished run's `id`, and note that old ones are pruned",
            quote(id)
        )
    };
    let json =
        json.ok_or_else(|| ApiError::new(StatusCode::NOT_FOUND, &format!("{what}_not_found"), message()))?;
    Ok(([(header::CONTENT_TYPE, "application/json")], json).into_response())
}

/// A path that is not UTF-8 is no id either.
pub(super) type Id = Result<Path<String>, axum::extract::rejection::PathRejection>;

/// Returns the signed record of a run or a refusal
#[utoipa::path(get, path = "/receipts/{id}", tag = "audit", params(("id" = String, Path)), responses(
    (status = 200, description = "The record, for `flashpan audit verify`", body = Object),
    (status = 401, description = "The key is missing or wrong", body = ErrorBody),
    (status = 404, description = "There is none, or it has been pruned", body = ErrorBody),
))]
pub(super) async fn receipt(caller: Caller, id: Id) -> Result<Response, ApiError> {
    let id = id.map(|Path(id)| id).unwrap_or_default();
    found("receipt", &id, own_record(&caller, &id).await?.map(String::into_bytes))
}

/// Returns a run's stored trace
#[utoipa::path(get, path = "/receipts/{id}/trace", tag = "audit", params(("id" = String, Path)), responses(
    (status = 200, description = "The very bytes whose hash the receipt has", body = Trace),
    (status = 401, description = "The key is missing or wrong", body = ErrorBody),
    (status = 404, description = "There is none, or it has been pruned", body = ErrorBody),
))]
pub(super) async fn trace(caller: Caller, id: Id) -> Result<Response, ApiError> {
    let id = id.map(|Path(id)| id).unwrap_or_default();
    // Only its receipt says whose a trace is.
    let trace = own_record(&caller, &id).await?.and_then(|_| block_in_place(|| caller.log.find_trace(&id)));
    found("trace", &id, trace)
}
