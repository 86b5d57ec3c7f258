//! Giving each request an id, and counting and logging its answer. Nothing of its path, query or body is logged.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Instant;

use axum::extract::{MatchedPath, Request, State};
use axum::http::{HeaderName, HeaderValue};
use axum::middleware::Next;
use axum::response::Response;
use flashpan_host::metrics::{METRICS, labels};
use flashpan_host::{milliseconds, random};
use tracing::Instrument;

use super::link::Link;
use super::receipts::RECEIPT;
use super::{App, Caller, ErrorBody};

pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");

/// On the answer to a request that went to a sandbox, whose path is not one of the server's routes.
#[derive(Debug, Clone, Copy)]
pub struct Diverted;

#[derive(Debug, Clone)]
pub struct RequestId(pub String);

/// A proxy's or the caller's own is kept, so that one id serves in both logs.
fn id_of(request: &Request) -> String {
    static NEXT: LazyLock<AtomicU64> = LazyLock::new(|| u64::from_le_bytes(random()).into());
    let is_plain = |id: &&str| {
        (1..=128).contains(&id.len())
            && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte))
    };
    let given = request.headers().get(REQUEST_ID).and_then(|id| id.to_str().ok()).filter(is_plain);
    given.map_or_else(|| format!("{:016x}", NEXT.fetch_add(1, Ordering::Relaxed)), String::from)
}

pub(super) async fn observe(State(app): State<Arc<App>>, mut request: Request, next: Next) -> Response {
    let (started, id, method) = (Instant::now(), id_of(&request), request.method().clone());
    let route = request.extensions().get::<MatchedPath>().cloned();
    let peer = request.extensions().get::<Arc<Link>>().map(|link| link.peer);
    app.relay.is_some().then(|| request.extensions_mut().insert(RequestId(id.clone())));
    // At this level it is there whatever is being logged.
    let span = tracing::error_span!("request", request_id = id.as_str());
    let mut response = next.run(request).instrument(span).await;

    let is_diverted = response.extensions().get::<Diverted>().is_some();
    let route = if is_diverted { "sandbox" } else { route.as_ref().map_or("unknown", MatchedPath::as_str) };
    let (status, refusal) = (response.status().as_u16(), response.extensions().get::<ErrorBody>());
    // A guest's server could answer with hundreds of codes.
    let class = if is_diverted { status / 100 * 100 } else { status };
    METRICS.requests.get_or_create(&labels([("route", &route), ("status", &class)])).inc();
    refusal.map(|refusal| METRICS.refusals.get_or_create(&labels([("code", &refusal.error_code)])).inc());
    if app.logs_requests && route != "/health" {
        tracing::info!(
            request_id = id.as_str(),
            peer = peer.map(tracing::field::display),
            key = response.extensions().get::<Caller>().map(|caller| caller.key.id().as_str()),
            method = method.as_str().get(..16).unwrap_or(method.as_str()),
            route,
            status,
            error_code = refusal.map(|refusal| refusal.error_code.as_str()),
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
