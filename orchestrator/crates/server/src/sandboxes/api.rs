//! What the sandbox routes share: their state, and the extractor for their bodies.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{FromRequest, Request};
use flashpan_runtime::long_lived::LongLivedSandboxes;
use flashpan_types::policy::InvalidRequest;
use serde::de::DeserializeOwned;

use crate::auth::Caller;
use crate::body::{self, BodyBudget};
use crate::error::ApiError;

const MAX_BODY_BYTES: usize = 1 << 20;

/// `SandboxesApi` is the state of the sandbox routes.
#[derive(Debug)]
pub struct SandboxesApi {
    pub sandboxes: Arc<LongLivedSandboxes>,
    pub bodies: BodyBudget,
}

impl SandboxesApi {
    /// Validates a requested lifetime. The default is cut to the server's maximum, where a request would be refused.
    pub(super) fn lifetime(
        &self,
        requested_seconds: Option<u32>,
        default_seconds: u32,
    ) -> Result<Duration, InvalidRequest> {
        let default_seconds = default_seconds.min(self.sandboxes.settings.max_lifetime);
        self.sandboxes.validate_timeout(requested_seconds.unwrap_or(default_seconds))
    }

    /// Returns the domain that the operator has set for reaching sandboxes.
    pub(super) fn domain(&self) -> Option<&str> {
        self.sandboxes.settings.domain.as_deref()
    }
}

/// `JsonOrDefault` extracts a JSON body, or the default value if the body is empty.
#[derive(Debug)]
pub struct JsonOrDefault<T>(pub T);

impl<T: DeserializeOwned + Default> FromRequest<Arc<SandboxesApi>> for JsonOrDefault<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, api: &Arc<SandboxesApi>) -> Result<Self, ApiError> {
        let caller = Caller::from_extensions(request.extensions())?;
        let bytes = api.bodies.read_control(&caller.principal, request).await?.bytes;
        if bytes.len() > MAX_BODY_BYTES {
            return Err(ApiError::body_too_large("the body exceeds 1 MiB; send files apart"));
        }
        Ok(JsonOrDefault(if bytes.is_empty() { T::default() } else { body::parse(&bytes)? }))
    }
}
