//! The layer that records refusals in the audit log.

use std::sync::Arc;

use axum::extract::{MatchedPath, Request, State};
use axum::middleware::Next;
use axum::response::Response;
use flashpan_audit::AuditLog;

use crate::auth::{Caller, RefusalSampler};
use crate::error::{ApiError, ApiErrorKind};
use crate::headers::RECEIPT;

/// The `RefusalRecorder` writes a sample of the refusals to the audit log.
#[derive(Debug)]
pub struct RefusalRecorder {
    log: AuditLog,
    /// All callers without a key share this sampler.
    unauthenticated: RefusalSampler,
}

impl RefusalRecorder {
    /// Returns a recorder that writes to `log`.
    pub fn new(log: AuditLog) -> RefusalRecorder {
        RefusalRecorder { log, unauthenticated: RefusalSampler::default() }
    }

    /// Returns how many refusals before this one were left out, or `None` if this one is left out too.
    ///
    /// The operator's refusals are all recorded, except those for load.
    fn sample(&self, caller: Option<&Caller>, error: &ApiError) -> Option<u64> {
        let is_for_load = matches!(error.kind, ApiErrorKind::Overloaded | ApiErrorKind::GaveUpWaiting);
        match caller {
            None => self.unauthenticated.sample(),
            Some(caller) if is_for_load || !caller.principal.is_operator() => {
                caller.refusal_sampler().sample()
            }
            Some(_) => Some(0),
        }
    }
}

/// Records an error that has no receipt yet, and puts the record's id in the response.
pub async fn record_refusals(
    State(refusals): State<Arc<RefusalRecorder>>,
    request: Request,
    next: Next,
) -> Response {
    // The record has the route's pattern and not the path, which is the caller's text.
    let route = request.extensions().get::<MatchedPath>().cloned();
    let mut response = next.run(request).await;
    let Some(error) = response.extensions().get::<ApiError>() else { return response };
    if response.headers().contains_key(RECEIPT) {
        return response;
    }
    let caller = response.extensions().get::<Caller>();
    let Some(omitted) = refusals.sample(caller, error) else { return response };
    let record = flashpan_audit::RefusalRecord {
        key: caller.map(|caller| caller.id().as_str()),
        route: route.as_ref().map(MatchedPath::as_str),
        status: Some(error.body.code),
        error_code: &error.body.error_code,
        message: &error.body.message,
        omitted,
    };
    if let Some(id) = refusals.log.record_refusal(&record).and_then(|id| id.try_into().ok()) {
        response.headers_mut().insert(RECEIPT, id);
    }
    response
}
