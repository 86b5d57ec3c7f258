//! The layer that lets a request through only with a key that its route accepts.

use std::sync::Arc;

use axum::Extension;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use flashpan_runtime::Principal;

use super::authenticator::Authenticator;
use crate::body;
use crate::error::ApiError;
use crate::route::{RouteAccess, RoutePolicy};

/// Authenticates the request, counts it against its key, and gives the handler its `Caller`.
pub async fn require_key(
    State(authenticator): State<Arc<Authenticator>>,
    Extension(policy): Extension<RoutePolicy>,
    mut request: Request,
    next: Next,
) -> Response {
    if !policy.access.needs_key(request.method()) {
        return next.run(request).await;
    }
    let caller = match authenticator.authenticate(&request, policy.key_in_path) {
        Ok(caller) => caller,
        Err(error) => {
            body::discard(request);
            return error.into_response();
        }
    };
    let allowed =
        caller.charge_request(&request).and_then(|()| check_scope(&caller.principal, policy.access));
    if let Err(error) = allowed {
        body::discard(request);
        return caller.attach_to(policy.error_dialect.translate(error).into_response());
    }
    request.extensions_mut().insert(caller.clone());
    caller.attach_to(next.run(request).await)
}

/// Keeps keys for metrics to the metrics, and other keys away from them. The operator may call every route.
fn check_scope(principal: &Principal, access: RouteAccess) -> Result<(), ApiError> {
    let Some(key) = principal.key() else { return Ok(()) };
    if key.is_for_metrics == (access == RouteAccess::MetricsKey) {
        return Ok(());
    }
    let message = if key.is_for_metrics {
        "this key may only read /metrics; use another"
    } else {
        "/metrics needs the server's own key, or one from `flashpan key create --metrics`"
    };
    Err(ApiError::new(StatusCode::FORBIDDEN, "key_forbidden", message))
}
