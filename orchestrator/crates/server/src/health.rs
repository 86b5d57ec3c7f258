//! `GET /health`, which needs no key.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;
use flashpan_runtime::Scheduler;
use flashpan_types::policy::Tier;
use serde::Serialize;
use utoipa::ToSchema;

use crate::relay::Relay;
use crate::route::{Route, RouteAccess};

// `Health` is the answer to `GET /health`.
#[derive(Debug, Serialize, ToSchema)]
pub struct Health {
    #[schema(example = "ok")]
    pub status: &'static str,
    pub version: &'static str,
    /// The tier that a request gets unless it names another
    pub tier: Tier,
}

/// `HealthApi` is the state of the health route.
#[derive(Debug, Clone)]
pub struct HealthApi {
    scheduler: Arc<Scheduler>,
    relay: Option<Arc<Relay>>,
}

/// Returns the health route.
pub fn routes(scheduler: Arc<Scheduler>, relay: Option<Arc<Relay>>) -> Vec<Route> {
    let handlers = get(health).with_state(HealthApi { scheduler, relay });
    vec![Route::new("/health", handlers).access(RouteAccess::PublicRead).unlogged()]
}

/// Says that the server is up
#[utoipa::path(get, path = "/health", tag = "server", security(()), responses(
    (status = 200, description = "It is up", body = Health),
    (status = 503, description = "It is a node that is `draining`, or `cut_off` from NATS", body = Health),
))]
pub async fn health(State(api): State<HealthApi>) -> (StatusCode, Json<Health>) {
    let (code, status) = match &api.relay {
        Some(relay) if relay.replicator().has_stale_keys() => (StatusCode::SERVICE_UNAVAILABLE, "cut_off"),
        Some(relay) if relay.node.is_draining() => (StatusCode::SERVICE_UNAVAILABLE, "draining"),
        _ => (StatusCode::OK, "ok"),
    };
    (code, Json(Health { status, version: env!("CARGO_PKG_VERSION"), tier: api.scheduler.default_tier() }))
}
