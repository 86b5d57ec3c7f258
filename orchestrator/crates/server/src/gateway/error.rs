//! Why a request into a sandbox failed, in the shapes and words that E2B's clients look for.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use flashpan_backend::agent::AgentError;
use flashpan_protocol::FailureKind;
use flashpan_runtime::RuntimeError;
use flashpan_runtime::long_lived::SandboxConnection;
use flashpan_types::policy::InvalidRequest;
use serde_json::{Value, json};

use crate::error::ApiError;

/// A `GatewayError` is the answer to a failed request into a sandbox.
#[derive(Debug)]
pub struct GatewayError {
    pub status: StatusCode,
    message: String,
    /// This is set if Flashpan itself refused. Such an error keeps Flashpan's shape, and the audit log records it.
    api_error: Option<Box<ApiError>>,
}

impl GatewayError {
    /// Returns an error that is answered as envd would.
    pub fn new(status: StatusCode, message: impl Into<String>) -> GatewayError {
        GatewayError { status, message: message.into(), api_error: None }
    }

    /// Returns the error for an invalid request.
    pub fn invalid(message: impl Into<String>) -> GatewayError {
        GatewayError::new(StatusCode::BAD_REQUEST, message)
    }

    /// Returns the error for a path or a method that a sandbox does not serve.
    pub fn no_route() -> GatewayError {
        GatewayError::new(
            StatusCode::NOT_FOUND,
            "a sandbox has no such route; leave E2b-Sandbox-Id out for the server's own",
        )
    }

    /// Returns the error for a sandbox that does not exist, or is paused.
    pub fn sandbox_not_found() -> GatewayError {
        GatewayError::new(StatusCode::BAD_GATEWAY, "The sandbox was not found")
    }

    /// Returns this error, unless the sandbox has ended in the meantime, which is then the real cause.
    pub fn or_disconnected(self, agent: &SandboxConnection) -> GatewayError {
        if agent.is_connected() {
            return self;
        }
        if let Some(cause) = agent.eviction_cause() {
            let message = format!("{cause}, so the sandbox was stored with its files; retry shortly");
            return GatewayError::new(StatusCode::SERVICE_UNAVAILABLE, message);
        }
        let message =
            "The sandbox was not found: the sandbox was killed or reached its end of life, or was paused";
        GatewayError::new(StatusCode::BAD_GATEWAY, message)
    }

    /// Returns the error as the Connect protocol writes it.
    pub fn to_connect_json(&self) -> Value {
        let code = match self.status.as_u16() {
            400 => "invalid_argument",
            401 => "unauthenticated",
            403 => "permission_denied",
            404 => "not_found",
            409 => "already_exists",
            413 | 429 | 507 => "resource_exhausted",
            501 => "unimplemented",
            502 | 503 => "unavailable",
            504 => "deadline_exceeded",
            _ => "internal",
        };
        json!({"code": code, "message": self.message})
    }
}

impl std::fmt::Display for GatewayError {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(&self.message)
    }
}

impl std::error::Error for GatewayError {}

impl From<ApiError> for GatewayError {
    fn from(error: ApiError) -> GatewayError {
        GatewayError {
            status: error.status,
            message: error.body.message.clone(),
            api_error: Some(error.into()),
        }
    }
}

impl From<RuntimeError> for GatewayError {
    fn from(error: RuntimeError) -> GatewayError {
        ApiError::from(error).into()
    }
}

impl From<InvalidRequest> for GatewayError {
    fn from(invalid: InvalidRequest) -> GatewayError {
        GatewayError::invalid(invalid.message)
    }
}

impl From<anyhow::Error> for GatewayError {
    fn from(error: anyhow::Error) -> GatewayError {
        let Some(AgentError { blame, message }) = error.downcast_ref() else {
            return GatewayError::new(StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}"));
        };
        let status = match blame {
            FailureKind::NotFound => StatusCode::NOT_FOUND,
            FailureKind::Exists => StatusCode::CONFLICT,
            FailureKind::Denied => StatusCode::FORBIDDEN,
            FailureKind::Invalid | FailureKind::Policy | FailureKind::Image => StatusCode::BAD_REQUEST,
            FailureKind::NoUser => StatusCode::UNAUTHORIZED,
            FailureKind::Busy => StatusCode::TOO_MANY_REQUESTS,
            FailureKind::DiskFull => StatusCode::INSUFFICIENT_STORAGE,
            FailureKind::Sandbox => StatusCode::INTERNAL_SERVER_ERROR,
        };
        let cure =
            if *blame == FailureKind::DiskFull { "; remove files, or raise `limits.disk_mib`" } else { "" };
        GatewayError::new(status, format!("{message}{cure}"))
    }
}

impl IntoResponse for GatewayError {
    fn into_response(self) -> Response {
        if let Some(error) = self.api_error {
            return error.into_response();
        }
        // Otherwise a client would ask three more times for a sandbox that has gone.
        let no_retry = (self.status == StatusCode::BAD_GATEWAY).then_some([("should-retry", "false")]);
        let body = Json(json!({"code": self.status.as_u16(), "message": self.message}));
        (self.status, no_retry, body).into_response()
    }
}
