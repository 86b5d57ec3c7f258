//! The HTTP door.

#![forbid(unsafe_code)]

mod auth;
mod body;
mod caller;
mod e2b;
mod error;
mod execute;
#[cfg(test)]
mod golden_tests;
mod hop;
mod job;
mod jobs;
mod lanes;
mod languages;
mod link;
mod listener;
mod metrics;
mod observe;
mod openapi;
mod receipts;
mod relay;
mod revoked;
mod run_code;
mod templates;
pub mod text;
pub mod tls;
pub mod wire;

use std::sync::Arc;

use axum::extract::State;
use axum::http::{Method, StatusCode, Uri};
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use flashpan_audit::Log;
use flashpan_builder::templates::Templates;
use flashpan_eval::Jobs;
use flashpan_runtime::long_lived::LongLivedSandboxes;
use flashpan_runtime::{HostResources, Principals, Quota, Runner, Scheduler, Toolchains};
use flashpan_types::policy::quote;

pub use self::auth::Key;
use self::caller::Caller;
use self::error::ApiError;
pub use self::error::ErrorBody;
pub use self::jobs::JobLine;
pub use self::link::Links;
pub use self::listener::{Listener, Tunnels};
pub use self::relay::Relay;
use self::wire::Health;
#[cfg(feature = "fuzz")]
pub use self::{body::parse as parse_body, e2b::fuzz_connect};

#[derive(Debug)]
pub struct App {
    scheduler: Arc<Scheduler>,
    runner: Runner,
    principals: Arc<Principals>,
    toolchains: Toolchains,
    resources: HostResources,
    log: Log,
    jobs: Arc<Jobs>,
    residents: Arc<LongLivedSandboxes>,
    watchers: e2b::Watchers,
    /// Absent if the operator has turned them off.
    templates: Option<Arc<Templates>>,
    /// Absent unless it is a node of a cluster.
    relay: Option<Arc<Relay>>,
    own_key: Key,
    desks: caller::Desks,
    links: Arc<Links>,
    /// Callers of `/run_code`.
    waiting: Quota,
    /// Refusals of callers without a key.
    strangers: receipts::Sampler,
    searches: Quota,
    /// The bytes of request bodies and of answers that are held.
    bodies: Quota,
    logs_requests: bool,
}

/// What a server is made of.
#[derive(Debug)]
pub struct Parts {
    pub runner: Runner,
    pub principals: Arc<Principals>,
    pub resources: HostResources,
    pub jobs: Arc<Jobs>,
    pub residents: Arc<LongLivedSandboxes>,
    pub templates: Option<Arc<Templates>>,
    pub relay: Option<Arc<Relay>>,
    pub own_key: Key,
    pub links: Arc<Links>,
    pub logs_requests: bool,
}

pub async fn router(parts: Parts) -> anyhow::Result<Router> {
    let Parts {
        runner,
        principals,
        resources,
        jobs,
        residents,
        templates,
        relay,
        own_key,
        links,
        logs_requests,
    } = parts;
    let (watchers, desks, strangers) = Default::default();
    let (waiting, bodies) = (Quota::new(run_code::MAX_WAITING), Quota::new(body::BUDGET));
    let app = Arc::new(App {
        scheduler: Arc::clone(&runner.scheduler),
        toolchains: Toolchains::new(Arc::clone(&runner.scheduler), Arc::clone(&principals)),
        log: runner.log.clone(),
        runner,
        principals,
        resources,
        jobs,
        residents,
        watchers,
        templates,
        relay,
        own_key,
        desks,
        links,
        waiting,
        strangers,
        searches: Quota::new(receipts::MAX_SEARCHES),
        bodies,
        logs_requests,
    });
    tokio::spawn(revoked::make_rounds(Arc::downgrade(&app)));
    relay::attend(&app).await?;
    Ok(Router::new()
        .route("/execute", post(execute::execute))
        .route("/health", get(health))
        .route("/jobs", post(jobs::submit).get(jobs::list))
        .route("/jobs/{id}", get(jobs::status).delete(jobs::delete))
        .route("/jobs/{id}/cancel", post(jobs::cancel))
        .route("/jobs/{id}/results", get(jobs::results))
        .route("/k/{key}/run_code", post(run_code::run_code))
        .route("/k/{key}/v1/ping", get(run_code::ping))
        .route("/languages", get(languages::languages))
        .route("/metrics", get(metrics::metrics))
        .route("/openapi.json", get(openapi::document))
        .route("/receipts/{id}", get(receipts::receipt))
        .route("/receipts/{id}/trace", get(receipts::trace))
        .route("/run_code", post(run_code::run_code))
        .route("/v1/ping", get(run_code::ping))
        .merge(e2b::routes())
        .merge(templates::routes())
        .fallback(not_found)
        .method_not_allowed_fallback(wrong_method)
        .layer(middleware::from_fn_with_state(Arc::clone(&app), relay::route))
        .layer(middleware::from_fn_with_state(Arc::clone(&app), auth::require_key))
        .layer(middleware::from_fn_with_state(Arc::clone(&app), e2b::divert))
        .layer(middleware::from_fn_with_state(Arc::clone(&app), relay::visit))
        .layer(middleware::from_fn_with_state(Arc::clone(&app), receipts::record_refusals))
        .layer(middleware::from_fn_with_state(Arc::clone(&app), observe::observe))
        .with_state(app))
}

/// Says that the server is up
#[utoipa::path(get, path = "/health", tag = "server", security(()), responses(
    (status = 200, description = "It is up", body = Health),
    (status = 503, description = "It is a node that is `draining`, or `cut_off` from NATS", body = Health),
))]
async fn health(State(app): State<Arc<App>>) -> (StatusCode, Json<Health>) {
    let (code, status) = match &app.relay {
        Some(relay) if relay.is_cut_off() => (StatusCode::SERVICE_UNAVAILABLE, "cut_off"),
        Some(relay) if relay.node.is_draining() => (StatusCode::SERVICE_UNAVAILABLE, "draining"),
        _ => (StatusCode::OK, "ok"),
    };
    (code, Json(Health { status, version: env!("CARGO_PKG_VERSION"), tier: app.scheduler.default_tier() }))
}

async fn not_found(State(app): State<Arc<App>>, uri: Uri) -> ApiError {
    let message =
        format!("there is no route {}; GET /openapi.json lists them", quote(&app.hide_keys(uri.path())));
    ApiError::new(StatusCode::NOT_FOUND, "not_found", message)
}

async fn wrong_method(State(app): State<Arc<App>>, method: Method, uri: Uri) -> ApiError {
    let message = format!(
        "{} does not take {}; GET /openapi.json has its method",
        app.hide_keys(uri.path()),
        quote(method.as_str())
    );
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message)
}
