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
    let on_owning_node = |path: &str, handlers| route(path, handlers).placement(NodePlacement::SandboxHolder);
    let mut routes = vec![
        on_owning_node("/sandboxes/{id}", get(listing::detail).delete(control::kill)),
        on_owning_node("/sandboxes/{id}/fork", post(control::fork)),
        on_owning_node("/sandboxes/{id}/metrics", get(listing::metrics)),
        on_owning_node("/sandboxes/{id}/network", put(control::set_network)),
        on_owning_node("/sandboxes/{id}/pause", post(control::pause)),
        on_owning_node("/sandboxes/{id}/paused-retention", put(control::set_retention)),
        on_owning_node("/sandboxes/{id}/resume", post(control::connect)),
        on_owning_node("/sandboxes/{id}/snapshots", post(control::snapshot)),
        on_owning_node("/sandboxes/{id}/timeout", post(control::set_timeout)),
        route("/snapshots", get(listing::snapshots)).placement(NodePlacement::SnapshotCollection),
    ];
    for version in ["", "/v2"] {
        let collection = route(&format!("{version}/sandboxes"), post(control::create).get(listing::list));
        routes.push(collection.placement(NodePlacement::SandboxCollection));
        routes.push(on_owning_node(&format!("{version}/sandboxes/{{id}}/connect"), post(control::connect)));
    }
    routes
}
