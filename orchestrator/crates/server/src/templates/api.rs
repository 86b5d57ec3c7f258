//! What the template routes share: their state, their errors and their parsing of names.

use std::sync::Arc;

use axum::extract::Request;
use axum::http::StatusCode;
use flashpan_builder::templates::{Error, Name, Templates};
use flashpan_host::store::disk_reserve::Room;
use flashpan_runtime::Principal;
use flashpan_runtime::long_lived::LongLivedSandboxes;
use flashpan_types::policy::InvalidRequest;
use serde::de::DeserializeOwned;

use crate::auth::Authenticator;
use crate::body::{self, BodyBudget};
use crate::error::ApiError;

/// This is below the usual limit, because a body's strings take many times the room once they are parsed.
const MAX_BODY_BYTES: usize = 8 << 20;

/// `TemplatesApi` is the state of the template routes.
#[derive(Debug)]
pub struct TemplatesApi {
    /// This is `None` if the operator has turned templates off.
    pub templates: Option<Arc<Templates>>,
    /// E2B deletes a sandbox's snapshot through the route that deletes a template.
    pub sandboxes: Arc<LongLivedSandboxes>,
    pub authenticator: Arc<Authenticator>,
    pub disk: Room,
    pub bodies: BodyBudget,
}

impl TemplatesApi {
    /// Returns the templates, or the error that says how to turn them on.
    pub(super) fn templates(&self) -> Result<&Arc<Templates>, ApiError> {
        let message = "this server builds no templates; the operator can set `images.templates = true` in its configuration";
        self.templates.as_ref().ok_or_else(|| ApiError::new(StatusCode::FORBIDDEN, "templates_off", message))
    }

    /// Reads and parses a request's JSON body.
    pub(super) async fn read_json<T: DeserializeOwned>(
        &self,
        caller: &Principal,
        request: Request,
    ) -> Result<T, ApiError> {
        let body = self.bodies.read(caller, request).await?;
        if body.bytes.len() > MAX_BODY_BYTES {
            return Err(ApiError::body_too_large("the body exceeds 8 MiB; send less"));
        }
        Ok(body::parse(&body.bytes)?)
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> ApiError {
        let (status, code) = match error {
            Error::Invalid(invalid) => return invalid.into(),
            Error::NotFound(_) => (StatusCode::NOT_FOUND, "template_not_found"),
            Error::Forbidden(_) => (StatusCode::FORBIDDEN, "template_forbidden"),
            Error::Taken(_) => (StatusCode::CONFLICT, "name_taken"),
            Error::Busy(_) => return ApiError::overloaded(error.to_string()),
            Error::TooLarge => return ApiError::body_too_large(error.to_string()),
            Error::Broken(_) => {
                tracing::error!("{error}");
                (StatusCode::INTERNAL_SERVER_ERROR, "store_failed")
            }
        };
        ApiError::new(status, code, error.to_string())
    }
}

/// Parses the name in a path. No template can have an invalid name, so that is reported as not found.
pub fn name_in_path(id: &str) -> Result<Name, Error> {
    Name::parse(id).map_err(|invalid| Error::NotFound(invalid.message))
}

/// Returns the template's name with each of `tags`, without duplicates.
pub fn names_with_tags(template: &Name, tags: &[String]) -> Result<Vec<Name>, InvalidRequest> {
    if !(1..=64).contains(&tags.len()) {
        return Err(InvalidRequest::new("invalid_name", "give from 1 to 64 tags"));
    }
    let mut names = Vec::new();
    for tag in tags {
        let name = template.with_tag(tag)?;
        if !names.contains(&name) {
            names.push(name);
        }
    }
    Ok(names)
}
