//! `GET /openapi.json`, derived from the handlers and the wire types.

use axum::Json;
use utoipa::OpenApi;
use utoipa::openapi::security::{ApiKey, ApiKeyValue, Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{Content, Ref, Response};

use super::ErrorBody;

#[derive(OpenApi)]
#[openapi(
    info(title = "Flashpan"),
    paths(super::execute::execute, super::run_code::run_code, super::jobs::submit, super::jobs::list,
        super::jobs::status, super::jobs::results, super::jobs::cancel, super::jobs::delete,
        super::languages::languages, super::run_code::ping, super::receipts::receipt, super::receipts::trace, super::metrics::metrics, super::health, document),
    security(("bearer" = []), ("api_key" = [])),
)]
struct Description;

/// Describes this API
#[utoipa::path(get, path = "/openapi.json", tag = "server", responses(
    (status = 200, description = "An OpenAPI 3.1 document", body = Object),
    (status = 401, description = "The key is missing or wrong", body = ErrorBody),
))]
pub(super) async fn document() -> Json<utoipa::openapi::OpenApi> {
    let mut document = Description::openapi().merge_from(super::e2b::Documented::openapi());
    document.merge(super::templates::Description::openapi());
    // Any route can be refused for its key's limits, say.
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
