//! E2B's template routes. Unlike Flashpan's own, they ignore unknown fields, which newer clients may send.

mod api;
mod builds;
mod catalog;
mod page;
mod uploads;

use std::sync::Arc;

use axum::routing::{MethodRouter, delete, get, post, put};

pub use self::api::TemplatesApi;
pub use self::builds::NotYetShared;
use self::uploads::UPLOAD_PATH_PREFIX;
pub use self::uploads::upload_owner;
use crate::route::{NodePlacement, Route, RouteAccess};

/// `TemplatePaths` is this module's part of the OpenAPI document.
#[derive(utoipa::OpenApi)]
#[openapi(paths(
    builds::open,
    builds::start,
    builds::status,
    builds::list,
    uploads::offer,
    uploads::receive,
    catalog::list,
    catalog::describe,
    catalog::alias,
    catalog::delete,
    catalog::tags,
    catalog::add_tags,
    catalog::remove_tags
))]
pub struct TemplatePaths;

/// Returns the template routes.
pub fn routes(api: TemplatesApi) -> Vec<Route> {
    let api = Arc::new(api);
    let route = |path, handlers: MethodRouter<_>| {
        Route::new(path, handlers.with_state(Arc::clone(&api))).placement(NodePlacement::TemplateBuilder)
    };
    let upload = put(uploads::receive).with_state(Arc::clone(&api));
    vec![
        Route::new(format!("{UPLOAD_PATH_PREFIX}{{hash}}"), upload).access(RouteAccess::SignedPut),
        route("/templates/aliases/{name}", get(catalog::alias)),
        route("/templates/tags", post(catalog::add_tags).delete(catalog::remove_tags)),
        route("/templates/{id}", delete(catalog::delete)),
        route("/templates/{id}/builds", get(builds::list)),
        route("/templates/{id}/builds/{build}/status", get(builds::status)),
        route("/templates/{id}/files/{hash}", get(uploads::offer)),
        route("/templates/{id}/tags", get(catalog::tags)),
        route("/v2/templates", get(catalog::list)),
        route("/v2/templates/{id}", get(catalog::describe)),
        route("/v2/templates/{id}/builds/{build}", post(builds::start)),
        route("/v3/templates", post(builds::open)),
    ]
}
