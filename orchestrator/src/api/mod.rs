//! The HTTP door.

mod auth;
mod body;
mod e2b;
mod error;
mod execute;
mod jobs;
mod lanes;
mod languages;
mod openapi;
mod receipts;
mod run_code;
mod templates;
pub mod text;
pub mod wire;

use std::sync::Arc;

use axum::extract::State;
use axum::http::{Method, StatusCode, Uri};
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use tokio::sync::Semaphore;

pub use self::auth::Key;
pub use self::error::ErrorBody;
use self::error::Refusal;
pub use self::jobs::JobLine;
use self::wire::Health;
use crate::builder::templates::Templates;
use crate::eval::Jobs;
use crate::policy::quote;
use crate::sandbox::Engine;
use crate::sandbox::resident::Residents;

#[derive(Debug)]
struct App {
    engine: Arc<Engine>,
    jobs: Arc<Jobs>,
    residents: Arc<Residents>,
    watchers: e2b::Watchers,
    /// Absent if the operator has turned them off.
    templates: Option<Arc<Templates>>,
    key: Key,
    lanes: lanes::Lanes,
    /// Places for callers of `/run_code`.
    waiting: tokio::sync::Semaphore,
    strangers: receipts::Strangers,
    /// The bytes of request bodies that may be held at once.
    body_budget: Arc<Semaphore>,
}

pub fn router(
    engine: Arc<Engine>,
    jobs: Arc<Jobs>,
    residents: Arc<Residents>,
    templates: Option<Arc<Templates>>,
    key: Key,
) -> Router {
    let app = Arc::new(App {
        lanes: lanes::Lanes::new(engine.capacity.running),
        waiting: tokio::sync::Semaphore::new(run_code::MAX_WAITING),
        engine,
        jobs,
        templates,
        key,
        residents,
        watchers: Default::default(),
        strangers: Default::default(),
        body_budget: Arc::new(Semaphore::new(body::BUDGET)),
    });
    Router::new()
        .route("/execute", post(execute::execute))
        .route("/health", get(health))
        .route("/jobs", post(jobs::submit).get(jobs::list))
        .route("/jobs/{id}", get(jobs::status).delete(jobs::delete))
        .route("/jobs/{id}/cancel", post(jobs::cancel))
        .route("/jobs/{id}/results", get(jobs::results))
        .route("/k/{key}/run_code", post(run_code::run_code))
        .route("/k/{key}/v1/ping", get(run_code::ping))
        .route("/languages", get(languages::languages))
        .route("/openapi.json", get(openapi::document))
        .route("/receipts/{id}", get(receipts::receipt))
        .route("/receipts/{id}/trace", get(receipts::trace))
        .route("/run_code", post(run_code::run_code))
        .route("/v1/ping", get(run_code::ping))
        .merge(e2b::routes())
        .merge(templates::routes())
        .fallback(not_found)
        .method_not_allowed_fallback(wrong_method)
        .layer(middleware::from_fn_with_state(Arc::clone(&app), auth::require_key))
        .layer(middleware::from_fn_with_state(Arc::clone(&app), e2b::divert))
        .layer(middleware::from_fn_with_state(Arc::clone(&app), receipts::record_refusals))
        .with_state(app)
}

/// Says that the server is up
#[utoipa::path(get, path = "/health", tag = "server", security(()), responses((status = 200, description = "It is up", body = Health)))]
async fn health(State(app): State<Arc<App>>) -> Json<Health> {
    Json(Health { status: "ok", version: env!("CARGO_PKG_VERSION"), tier: app.engine.tier() })
}

async fn not_found(State(app): State<Arc<App>>, uri: Uri) -> Refusal {
    let message =
        format!("there is no route {}; GET /openapi.json lists them", quote(&app.key.hide_in(uri.path())));
    Refusal::new(StatusCode::NOT_FOUND, "not_found", message)
}

async fn wrong_method(State(app): State<Arc<App>>, method: Method, uri: Uri) -> Refusal {
    let message = format!(
        "{} does not take {}; GET /openapi.json has its method",
        app.key.hide_in(uri.path()),
        quote(method.as_str())
    );
    Refusal::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message)
}
