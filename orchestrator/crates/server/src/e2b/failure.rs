//! Why a call to a sandbox failed, in the shapes and words that E2B's clients look for.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use flashpan_backend::agent::Refused;
use flashpan_protocol::Blame;
use flashpan_runtime::Error;
use flashpan_types::policy::InvalidRequest;
use serde_json::{Value, json};

use super::Visit;
use crate::error::ApiError;

#[derive(Debug)]
pub struct Failure {
    pub status: StatusCode,
    message: String,
    /// One of Flashpan's own, which the audit log records.
    refusal: Option<Box<ApiError>>,
}

impl Failure {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Failure {
        Failure { status, message: message.into(), refusal: None }
    }

    pub fn invalid(message: impl Into<String>) -> Failure {
        Failure::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn no_route() -> Failure {
        Failure::new(
            StatusCode::NOT_FOUND,
            "a sandbox has no such route; leave E2b-Sandbox-Id out for the server's own",
        )
    }

    /// For one that is paused too.
    pub fn gone() -> Failure {
        Failure::new(StatusCode::BAD_GATEWAY, "The sandbox was not found")
    }

    pub(super) fn unless_gone(self, visit: &Visit) -> Failure {
        let gone =
            "The sandbox was not found: the sandbox was killed or reached its end of life, or was paused";
        if visit.line.is_connected() { self } else { Failure::new(StatusCode::BAD_GATEWAY, gone) }
    }

    /// As the Connect protocol has it.
    pub fn for_call(&self) -> Value {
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

impl From<ApiError> for Failure {
    fn from(refusal: ApiError) -> Failure {
        Failure {
            status: refusal.status,
            message: refusal.body.message.clone(),
            refusal: Some(refusal.into()),
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        ApiError::from(error).into()
    }
}

impl From<InvalidRequest> for Failure {
    fn from(invalid: InvalidRequest) -> Failure {
        Failure::invalid(invalid.message)
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Failure {
        let Some(Refused { blame, message }) = error.downcast_ref() else {
            return Failure::new(StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}"));
        };
        let status = match blame {
            Blame::NotFound => StatusCode::NOT_FOUND,
            Blame::Exists => StatusCode::CONFLICT,
            Blame::Denied => StatusCode::FORBIDDEN,
            Blame::Invalid | Blame::Policy | Blame::Image => StatusCode::BAD_REQUEST,
            Blame::NoUser => StatusCode::UNAUTHORIZED,
            Blame::Busy => StatusCode::TOO_MANY_REQUESTS,
            Blame::DiskFull => StatusCode::INSUFFICIENT_STORAGE,
            Blame::Sandbox => StatusCode::INTERNAL_SERVER_ERROR,
        };
        let cure = if *blame == Blame::DiskFull { "; remove files, or raise `limits.disk_mib`" } else { "" };
        Failure::new(status, format!("{message}{cure}"))
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let plain = Json(json!({"code": self.status.as_u16(), "message": self.message}));
        // Otherwise a client would ask three more times for a sandbox that has gone.
        let is_final = (self.status == StatusCode::BAD_GATEWAY).then_some([("should-retry", "false")]);
        self.refusal
            .map_or_else(|| (self.status, is_final, plain).into_response(), |refusal| refusal.into_response())
    }
}
