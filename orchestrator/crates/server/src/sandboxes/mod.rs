//! E2B's routes that manage long-lived sandboxes. Requests that go into a sandbox are the `gateway`'s.

mod api;
mod control;
mod listing;
mod request;
mod response;

use std::sync::Arc;

use axum::routing::{MethodRouter, get, post, put};

pub use self::api::SandboxesApi;
pub use self::listing::MAX_PAGE;
pub use self::response::ENVD_VERSION;
use crate::route::{NodePlacement, Route};

/// `SandboxPaths` is this module's part of the OpenAPI document.
#[derive(Debug, utoipa::OpenApi)]
#[openapi(paths(
    control::create,
    control::connect,
    control::kill,
    control::set_timeout,
    control::pause,
    control::fork,
    control::snapshot,
    control::set_network,
    control::set_retention,
    listing::list,
    listing::detail,
    listing::metrics,
    listing::snapshots
))]
pub struct SandboxPaths;

/// Returns the routes that manage sandboxes.
pub fn routes(api: SandboxesApi) -> Vec<Route> {
    let api = Arc::new(api);
    let route =
        |path: &str, handlers: MethodRouter<_>| Route::new(path, handlers.with_state(Arc::clone(&api)));
    let at_holder = |path: &str, handlers| route(path, handlers).placement(NodePlacement::SandboxHolder);
    let mut routes = vec![
        at_holder("/sandboxes/{id}", get(listing::detail).delete(control::kill)),
        at_holder("/sandboxes/{id}/fork", post(control::fork)),
        at_holder("/sandboxes/{id}/metrics", get(listing::metrics)),
        at_holder("/sandboxes/{id}/network", put(control::set_network)),
        at_holder("/sandboxes/{id}/pause", post(control::pause)),
        at_holder("/sandboxes/{id}/paused-retention", put(control::set_retention)),
        at_holder("/sandboxes/{id}/resume", post(control::connect)),
        at_holder("/sandboxes/{id}/snapshots", post(control::snapshot)),
        at_holder("/sandboxes/{id}/timeout", post(control::set_timeout)),
        route("/snapshots", get(listing::snapshots)).placement(NodePlacement::SnapshotCollection),
    ];
    for version in ["", "/v2"] {
        let collection = route(&format!("{version}/sandboxes"), post(control::create).get(listing::list));
        routes.push(collection.placement(NodePlacement::SandboxCollection));
        routes.push(at_holder(&format!("{version}/sandboxes/{{id}}/connect"), post(control::connect)));
    }
    routes
}
