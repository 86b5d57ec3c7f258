//! E2B's template routes. Unlike Flashpan's own they ignore unknown fields, which newer clients may send.

mod builds;
mod catalog;
mod files;
mod page;

use std::sync::Arc;

use axum::Router;
use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::extract::{Path, Query, Request};
use axum::http::StatusCode;
use axum::routing::{delete, get, post, put};
use flashpan_builder::templates::{Error, Name, Templates};
use flashpan_types::policy::InvalidRequest;
use serde::de::DeserializeOwned;

pub(super) use self::files::{is_signed_route, signer};
use super::error::ApiError;
use super::{App, Caller, body};

#[derive(utoipa::OpenApi)]
#[openapi(paths(
    builds::open,
    builds::launch,
    builds::status,
    builds::list,
    files::offer,
    files::receive,
    catalog::list,
    catalog::describe,
    catalog::alias,
    catalog::delete,
    catalog::tags,
    catalog::add_tags,
    catalog::remove_tags
))]
pub(super) struct Description;

pub(super) fn routes() -> Router<Arc<App>> {
    Router::new()
        .route("/template-files/{hash}", put(files::receive))
        .route("/templates/aliases/{name}", get(catalog::alias))
        .route("/templates/tags", post(catalog::add_tags).delete(catalog::remove_tags))
        .route("/templates/{id}", delete(catalog::delete))
        .route("/templates/{id}/builds", get(builds::list))
        .route("/templates/{id}/builds/{build}/status", get(builds::status))
        .route("/templates/{id}/files/{hash}", get(files::offer))
        .route("/templates/{id}/tags", get(catalog::tags))
        .route("/v2/templates", get(catalog::list))
        .route("/v2/templates/{id}", get(catalog::describe))
        .route("/v2/templates/{id}/builds/{build}", post(builds::launch))
        .route("/v3/templates", post(builds::open))
}

impl From<Error> for ApiError {
    fn from(error: Error) -> ApiError {
        let (status, code) = match error {
            Error::Invalid(invalid) => return invalid.into(),
            Error::NotFound(_) => (StatusCode::NOT_FOUND, "template_not_found"),
            Error::Forbidden(_) => (StatusCode::FORBIDDEN, "template_forbidden"),
            Error::Taken(_) => (StatusCode::CONFLICT, "name_taken"),
            Error::Busy(_) => (StatusCode::TOO_MANY_REQUESTS, "overloaded"),
            Error::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "body_too_large"),
            Error::Broken(_) => {
                tracing::error!("{error}");
                (StatusCode::INTERNAL_SERVER_ERROR, "store_failed")
            }
        };
        ApiError::new(status, code, error.to_string())
    }
}

type Parts<T> = Result<Path<T>, PathRejection>;
type Asked<T> = Result<Query<T>, QueryRejection>;

fn templates(app: &App) -> Result<&Arc<Templates>, ApiError> {
    let message = "this server builds no templates; the operator can set `images.templates = true` in its configuration";
    app.templates.as_ref().ok_or_else(|| ApiError::new(StatusCode::FORBIDDEN, "templates_off", message))
}

/// A path that is not UTF-8 names nothing.
fn parts<T: Default>(parts: Parts<T>) -> T {
    parts.map(|Path(parts)| parts).unwrap_or_default()
}

/// What is no name is no template either.
fn named(id: &str) -> Result<Name, Error> {
    Name::parse(id).map_err(|invalid| Error::NotFound(invalid.message))
}

fn query<T>(asked: Asked<T>) -> Result<T, InvalidRequest> {
    asked
        .map(|Query(query)| query)
        .map_err(|error| InvalidRequest::new("invalid_query", body::shorten(&error.body_text())))
}

async fn json<T: DeserializeOwned>(caller: &Caller, request: Request) -> Result<T, ApiError> {
    let (bytes, _share) = body::read(request, caller).await?;
    // Its strings take many times the room once they are parsed.
    if bytes.len() > 8 << 20 {
        return Err(ApiError::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            "body_too_large",
            "the body exceeds 8 MiB; send less",
        ));
    }
    Ok(body::parse(&bytes)?)
}

/// Each tag of the template once.
fn tagged(template: &Name, tags: &[String]) -> Result<Vec<Name>, InvalidRequest> {
    if !(1..=64).contains(&tags.len()) {
        return Err(InvalidRequest::new("invalid_name", "give from 1 to 64 tags"));
    }
    let mut names = Vec::new();
    for tag in tags {
        let name = template.with_tag(tag)?;
        names.extend((!names.contains(&name)).then_some(name));
    }
    Ok(names)
}
