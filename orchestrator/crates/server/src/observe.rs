//! The layer that gives each request an id, and counts and logs its answer. No path, query or body is logged.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Instant;

use axum::Extension;
use axum::extract::{MatchedPath, Request, State};
use axum::http::HeaderValue;
use axum::middleware::Next;
use axum::response::Response;
use flashpan_host::metrics::{METRICS, labels};
use flashpan_host::{milliseconds, random};
use tracing::Instrument;

use crate::auth::Caller;
use crate::connections::ClientConnection;
use crate::error::ApiError;
use crate::headers::{RECEIPT, REQUEST_ID};
use crate::route::RoutePolicy;

/// `Diverted` marks the response to a request that went to a sandbox, whose path is not one of the server's routes.
#[derive(Debug, Clone, Copy)]
pub struct Diverted;

/// A `RequestId` is the extension by which a node passes a request's id on to another node.
#[derive(Debug, Clone)]
pub struct RequestId(pub String);

/// `ObserveOptions` is the state of the [`observe`] layer.
#[derive(Debug, Clone, Copy)]
pub struct ObserveOptions {
    pub logs_requests: bool,
    pub is_in_cluster: bool,
}

/// Returns the id that a proxy or the caller gave, so that one id serves in both logs, or else a new one.
fn request_id(request: &Request) -> String {
    static NEXT: LazyLock<AtomicU64> = LazyLock::new(|| u64::from_le_bytes(random()).into());
    let is_plain = |id: &&str| {
        (1..=128).contains(&id.len())
            && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte))
    };
    let given = request.headers().get(REQUEST_ID).and_then(|id| id.to_str().ok()).filter(is_plain);
    given.map_or_else(|| format!("{:016x}", NEXT.fetch_add(1, Ordering::Relaxed)), String::from)
}

/// Gives the request its id, and counts and logs the answer.
pub async fn observe(
    State(options): State<ObserveOptions>,
    Extension(policy): Extension<RoutePolicy>,
    mut request: Request,
    next: Next,
) -> Response {
    let started = Instant::now();
    let id = request_id(&request);
    let method = request.method().clone();
    let route = request.extensions().get::<MatchedPath>().cloned();
    let peer = request.extensions().get::<Arc<ClientConnection>>().map(|connection| connection.peer);
    if options.is_in_cluster {
        request.extensions_mut().insert(RequestId(id.clone()));
    }
    // A span at the error level is present whichever level is being logged.
    let span = tracing::error_span!("request", request_id = id.as_str());
    let mut response = next.run(request).instrument(span).await;

    let is_diverted = response.extensions().get::<Diverted>().is_some();
    let route = if is_diverted { "sandbox" } else { route.as_ref().map_or("unknown", MatchedPath::as_str) };
    let status = response.status().as_u16();
    // A guest's server could answer with hundreds of statuses, and each would be a series.
    let status_label = if is_diverted { status / 100 * 100 } else { status };
    METRICS.requests.get_or_create(&labels([("route", &route), ("status", &status_label)])).inc();
    let error_code = response.extensions().get::<ApiError>().map(|error| error.body.error_code.as_str());
    if let Some(code) = error_code {
        METRICS.refusals.get_or_create(&labels([("code", &code)])).inc();
    }
    if options.logs_requests && (is_diverted || !policy.is_unlogged) {
        tracing::info!(
            request_id = id.as_str(),
            peer = peer.map(tracing::field::display),
            key = response.extensions().get::<Caller>().map(|caller| caller.id().as_str()),
            method = method.as_str().get(..16).unwrap_or(method.as_str()),
            route,
            status,
            error_code,
            receipt =
                response.headers().get(RECEIPT).filter(|_| !is_diverted).and_then(|id| id.to_str().ok()),
            ms = milliseconds(started.elapsed()),
            "answered"
        );
    }
    if let Ok(id) = HeaderValue::try_from(id) {
        response.headers_mut().entry(REQUEST_ID).or_insert(id);
    }
    response
}
