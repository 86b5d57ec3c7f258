//! `GET /openapi.json`, derived from the handlers and the wire types.
//!
//! The doc comment of a handler, or of a type or field that derives `ToSchema` or `IntoParams`, is text in this document.
//! A handler's name is its operation's id, unless it gives another.

use axum::Json;
use axum::routing::get;
use utoipa::OpenApi;
use utoipa::openapi::security::{ApiKey, ApiKeyValue, Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{Content, Ref, Response};

use crate::error::ErrorBody;
use crate::route::Route;
use crate::{execute, health, jobs, languages, metrics, receipts, run_code, sandboxes, templates};

#[derive(OpenApi)]
#[openapi(
    info(title = "Flashpan", description = "Runs untrusted code in Firecracker microVMs and containers"),
    paths(
        execute::route::execute, run_code::route::run_code, jobs::routes::submit, jobs::routes::list,
        jobs::routes::status, jobs::routes::results, jobs::routes::cancel, jobs::routes::delete,
        languages::languages, run_code::route::ping, receipts::receipt, receipts::trace, receipts::write_back,
        metrics::metrics,
        health::health, document
    ),
    security(("bearer" = []), ("api_key" = [])),
)]
struct NativePaths;

/// Returns the route that serves the document.
pub fn routes() -> Vec<Route> {
    vec![Route::new("/openapi.json", get(document))]
}

/// Describes this API
#[utoipa::path(get, path = "/openapi.json", tag = "server", responses(
    (status = 200, description = "An OpenAPI 3.1 document", body = Object),
    (status = 401, description = "The key is missing or wrong", body = ErrorBody),
))]
async fn document() -> Json<utoipa::openapi::OpenApi> {
    let mut document = NativePaths::openapi().merge_from(sandboxes::SandboxPaths::openapi());
    document.merge(templates::TemplatePaths::openapi());
    // Every route can refuse a request, for example for its key's limits.
    let refusal = Content::new(Some(Ref::from_schema_name("ErrorBody")));
    let refusal = Response::builder().description("A refusal").content("application/json", refusal).build();
    for item in document.paths.paths.values_mut() {
        for operation in
            [&mut item.get, &mut item.put, &mut item.post, &mut item.delete].into_iter().flatten()
        {
            operation.responses.responses.entry("default".into()).or_insert_with(|| refusal.clone().into());
        }
    }
    let components = document.components.get_or_insert_default();
    components.add_security_scheme("bearer", SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer)));
    components.add_security_scheme(
        "api_key",
        SecurityScheme::ApiKey(ApiKey::Header(ApiKeyValue::new("X-API-Key"))),
    );
    Json(document)
}
