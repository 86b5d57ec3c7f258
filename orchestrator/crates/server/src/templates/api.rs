//! What the template routes share: their state, their errors and their parsing of names.

use std::sync::Arc;

use axum::extract::Request;
use axum::http::StatusCode;
use flashpan_builder::templates::{TemplateError, TemplateName, TemplateService};
use flashpan_host::store::disk_reserve::DiskReserve;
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
    pub templates: Option<Arc<TemplateService>>,
    /// E2B deletes a sandbox's snapshot through the route that deletes a template.
    pub sandboxes: Arc<LongLivedSandboxes>,
    pub authenticator: Arc<Authenticator>,
    pub disk: DiskReserve,
    pub bodies: BodyBudget,
}

impl TemplatesApi {
    /// Returns the templates, or the error that says how to turn them on.
    pub(super) fn templates(&self) -> Result<&Arc<TemplateService>, ApiError> {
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

impl From<TemplateError> for ApiError {
    fn from(error: TemplateError) -> ApiError {
        let (status, code) = match error {
            TemplateError::Invalid(invalid) => return invalid.into(),
            TemplateError::NotFound(_) => (StatusCode::NOT_FOUND, "template_not_found"),
            TemplateError::Forbidden(_) => (StatusCode::FORBIDDEN, "template_forbidden"),
            TemplateError::NameTaken(_) => (StatusCode::CONFLICT, "name_taken"),
            TemplateError::Busy(_) => return ApiError::overloaded(error.to_string()),
            TemplateError::UploadTooLarge => return ApiError::body_too_large(error.to_string()),
            TemplateError::Internal(_) => {
                tracing::error!("{error}");
                (StatusCode::INTERNAL_SERVER_ERROR, "store_failed")
            }
        };
        ApiError::new(status, code, error.to_string())
    }
}

/// Parses the name in a path. No template can have an invalid name, so that is reported as not found.
pub fn name_in_path(id: &str) -> Result<TemplateName, TemplateError> {
    TemplateName::parse(id).map_err(|invalid| TemplateError::NotFound(invalid.message))
}

/// Returns the template's name with each of `tags`, without duplicates.
pub fn names_with_tags(
    template: &TemplateName,
    tags: &[String],
) -> Result<Vec<TemplateName>, InvalidRequest> {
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
