//! `/receipts`: reading receipts and traces from the audit log.

use std::sync::Arc;

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get};
use flashpan_audit::AuditLog;
use flashpan_runtime::{Principal, Principals, Quota, RuntimeError, Trace};
use flashpan_types::policy::quote;
use tokio::task::block_in_place;

use crate::auth::Caller;
use crate::error::{ApiError, ErrorBody};
use crate::extract::PathParams;
use crate::route::{NodePlacement, Route};

/// Few searches run at once, because a search may read the whole log.
const MAX_SEARCHES: usize = 4;

/// `ReceiptsApi` is the state of the receipt routes.
#[derive(Debug)]
pub struct ReceiptsApi {
    log: AuditLog,
    principals: Arc<Principals>,
    searches: Quota,
}

/// Returns the receipt routes.
pub fn routes(log: AuditLog, principals: Arc<Principals>) -> Vec<Route> {
    let api = Arc::new(ReceiptsApi { log, principals, searches: Quota::new(MAX_SEARCHES) });
    let route = |path, handlers: MethodRouter<_>| {
        Route::new(path, handlers.with_state(Arc::clone(&api))).placement(NodePlacement::ReceiptWriter)
    };
    vec![
        route("/receipts/{id}", get(receipt)),
        route("/receipts/{id}/trace", get(trace)),
        route("/receipts/{id}/write-back", get(write_back)),
    ]
}

impl ReceiptsApi {
    /// Returns the record that `find` finds. Another key's record is treated as one that does not exist.
    async fn find_record(
        &self,
        viewer: &Principal,
        find: impl FnOnce(&AuditLog) -> anyhow::Result<Option<String>>,
    ) -> Result<Option<String>, RuntimeError> {
        let _permit = self.searches.acquire(viewer).await;
        let is_visible = |record: &String| {
            let Ok(fields) = serde_json::from_str::<serde_json::Value>(record) else { return false };
            self.principals.may_see(viewer, &fields["key"].as_str().unwrap_or_default().into())
        };
        Ok(block_in_place(|| find(&self.log)).map_err(RuntimeError::AuditLogFailed)?.filter(is_visible))
    }
}

fn json_or_not_found(what: &str, id: &str, json: Option<Vec<u8>>) -> Result<Response, ApiError> {
    let Some(json) = json else {
        let id = quote(id);
        let message =
            format!("there is no {what} {id}; give a finished run's `id`, and note that old ones are pruned");
        return Err(ApiError::new(StatusCode::NOT_FOUND, &format!("{what}_not_found"), message));
    };
    Ok(([(header::CONTENT_TYPE, "application/json")], json).into_response())
}

/// Returns the signed record of a run or a refusal
#[utoipa::path(get, path = "/receipts/{id}", tag = "audit", params(("id" = String, Path)), responses(
    (status = 200, description = "The record, for `flashpan audit verify`", body = Object),
    (status = 401, description = "The key is missing or wrong", body = ErrorBody),
    (status = 404, description = "There is none, or it has been pruned", body = ErrorBody),
))]
pub async fn receipt(
    State(api): State<Arc<ReceiptsApi>>,
    caller: Caller,
    PathParams(id): PathParams<String>,
) -> Result<Response, ApiError> {
    let record = api.find_record(&caller.principal, |log| log.find(&id)).await?;
    json_or_not_found("receipt", &id, record.map(String::into_bytes))
}

/// Returns the signed record of the conflicts and lost changes in a long-lived sandbox's shares
#[utoipa::path(get, path = "/receipts/{id}/write-back", tag = "audit", params(("id" = String, Path)), responses(
    (status = 200, description = "The record, whose `share_denials` has each path and reason", body = Object),
    (status = 401, description = "The key is missing or wrong", body = ErrorBody),
    (status = 404, description = "There has been none, or it has been pruned", body = ErrorBody),
))]
pub async fn write_back(
    State(api): State<Arc<ReceiptsApi>>,
    caller: Caller,
    PathParams(id): PathParams<String>,
) -> Result<Response, ApiError> {
    let Some(record) = api.find_record(&caller.principal, |log| log.find_event(&id, "write_back")).await?
    else {
        let message = format!("no conflict or lost change is recorded for a sandbox {}", quote(&id));
        return Err(ApiError::new(StatusCode::NOT_FOUND, "receipt_not_found", message));
    };
    json_or_not_found("receipt", &id, Some(record.into_bytes()))
}

/// Returns a run's stored trace
#[utoipa::path(get, path = "/receipts/{id}/trace", tag = "audit", params(("id" = String, Path)), responses(
    (status = 200, description = "The very bytes whose hash the receipt has", body = Trace),
    (status = 401, description = "The key is missing or wrong", body = ErrorBody),
    (status = 404, description = "There is none, or it has been pruned", body = ErrorBody),
))]
pub async fn trace(
    State(api): State<Arc<ReceiptsApi>>,
    caller: Caller,
    PathParams(id): PathParams<String>,
) -> Result<Response, ApiError> {
    // Only the receipt says whose a trace is.
    let receipt = api.find_record(&caller.principal, |log| log.find(&id)).await?;
    let trace = receipt.and_then(|_| block_in_place(|| api.log.find_trace(&id)));
    json_or_not_found("trace", &id, trace)
}
