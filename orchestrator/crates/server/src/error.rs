//! Flashpan's own refusals, as HTTP answers.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use flashpan_runtime::Error;
use flashpan_types::policy::InvalidRequest;
use serde::{Deserialize, Serialize};

/// Why Flashpan itself refused or failed. A program's own failure is never one of these.
#[derive(Debug, Clone, Serialize, Deserialize, utoipa::ToSchema)]
pub struct ErrorBody {
    /// The HTTP status
    pub code: u16,
    #[schema(example = "unknown_field")]
    pub error_code: String,
    /// The cause, and the cure
    pub message: String,
}

#[derive(Debug)]
pub struct ApiError {
    pub status: StatusCode,
    pub body: ErrorBody,
    retry_after: Option<u16>,
}

impl ApiError {
    pub fn new(status: StatusCode, error_code: &str, message: impl Into<String>) -> ApiError {
        let body =
            ErrorBody { code: status.as_u16(), error_code: error_code.into(), message: message.into() };
        ApiError { status, body, retry_after: (status == StatusCode::TOO_MANY_REQUESTS).then_some(1) }
    }

    pub fn after(self, wait: std::time::Duration) -> ApiError {
        ApiError { retry_after: Some(u16::try_from(wait.as_secs() + 1).unwrap_or(u16::MAX)), ..self }
    }
}

impl From<InvalidRequest> for ApiError {
    fn from(invalid: InvalidRequest) -> ApiError {
        Error::Invalid(invalid).into()
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> ApiError {
        let status = match &error {
            Error::Invalid(invalid) if invalid.code == InvalidRequest::CEILING => StatusCode::FORBIDDEN,
            Error::Invalid(_) | Error::TierUnavailable(..) | Error::Unenforceable(_) => {
                StatusCode::BAD_REQUEST
            }
            Error::QueueFull | Error::QueueTimeout(_) | Error::Full(_) => StatusCode::TOO_MANY_REQUESTS,
            Error::NotFound(..) => StatusCode::NOT_FOUND,
            Error::Conflict(..) => StatusCode::CONFLICT,
            Error::TierForbidden { .. } => StatusCode::FORBIDDEN,
            Error::TierPreparing(_)
            | Error::ImagePreparing { .. }
            | Error::ImageUnavailable(_)
            | Error::KeyUnavailable(_) => StatusCode::SERVICE_UNAVAILABLE,
            Error::DiskFull(_) => StatusCode::INSUFFICIENT_STORAGE,
            Error::DiskTooSmall => StatusCode::PAYLOAD_TOO_LARGE,
            Error::Unrecorded(_) | Error::Broken(_) => {
                tracing::error!("{error}");
                StatusCode::INTERNAL_SERVER_ERROR
            }
        };
        let mut refusal = ApiError::new(status, error.code(), error.to_string());
        match error {
            Error::TierPreparing(_) => refusal.retry_after = Some(30),
            Error::ImagePreparing { .. } => refusal.retry_after = Some(10),
            _ => {}
        }
        refusal
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(&self.body)).into_response();
        response.extensions_mut().insert(self.body);
        if let Some(seconds) = self.retry_after {
            response.headers_mut().insert(header::RETRY_AFTER, seconds.into());
        }
        if self.status == StatusCode::UNAUTHORIZED {
            response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}
