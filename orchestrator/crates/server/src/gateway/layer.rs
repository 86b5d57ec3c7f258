//! The layer that takes the requests addressed to a sandbox, whatever their paths, and serves them.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use flashpan_runtime::long_lived::SandboxConnection;

use super::authorize::{AuthorizedTarget, SandboxGateway};
use super::endpoint::Endpoint;
use super::error::GatewayError;
use super::session::SandboxSession;
use super::{interpreter, ports, rpc, transfer};
use crate::auth::Caller;
use crate::body;
use crate::observe::Diverted;

/// Serves a request that is for a sandbox, and passes any other on.
pub async fn divert_to_sandbox(
    State(gateway): State<Arc<SandboxGateway>>,
    request: Request,
    next: Next,
) -> Response {
    let Some(authorized) = gateway.authorize(&request) else { return next.run(request).await };
    let with_owner = authorized.and_then(|target| Ok((owner_of(&gateway, &target)?, target)));
    let mut response = match with_owner {
        Ok((owner, target)) => {
            let response = serve(&gateway, &owner, target, request).await;
            owner.attach_to(response)
        }
        Err(error) => refuse(error, request),
    };
    response.extensions_mut().insert(Diverted);
    response
}

/// Returns the sandbox's owner as the caller. The sandbox of a revoked key does not exist.
fn owner_of(gateway: &SandboxGateway, target: &AuthorizedTarget) -> Result<Caller, GatewayError> {
    let owner = target.sandbox.record().owner.clone();
    gateway.authenticator.delegated_caller(&owner)?.ok_or_else(GatewayError::sandbox_not_found)
}

async fn serve(
    gateway: &SandboxGateway,
    owner: &Caller,
    target: AuthorizedTarget,
    request: Request,
) -> Response {
    if let Err(error) = owner.charge_request(&request) {
        return refuse(error.into(), request);
    }
    let opened = if target.endpoint.frees_buffers() {
        gateway.bodies.open_stream_in_turn(&owner.principal).await
    } else {
        gateway.bodies.open_stream(&owner.principal)
    };
    let stream_permit = match opened {
        Ok(permit) => permit,
        Err(error) => return refuse(error.into(), request),
    };
    let agent = match connect_to_agent(&target).await {
        Ok(agent) => agent,
        Err(error) => return refuse(error, request),
    };
    let AuthorizedTarget { sandbox, endpoint } = target;
    let session = SandboxSession {
        owner: Arc::clone(&owner.principal),
        sandbox,
        agent,
        bodies: gateway.bodies.clone(),
        stream_permit: stream_permit.clone(),
    };
    let is_repeatable = request.method().is_safe();
    let response = serve_endpoint(gateway, session, endpoint, request).await;
    let response = gateway.bodies.count_answer(&owner.principal, is_repeatable, response).await;
    response.map(|body| stream_permit.hold_for(body))
}

async fn serve_endpoint(
    gateway: &SandboxGateway,
    session: SandboxSession,
    endpoint: Endpoint,
    request: Request,
) -> Response {
    let result = match endpoint {
        Endpoint::EnvdHealth | Endpoint::InterpreterHealth => Ok(StatusCode::NO_CONTENT.into_response()),
        Endpoint::Rpc(method) => return rpc::serve(session, &gateway.watchers, method, request).await,
        Endpoint::Files => transfer::serve(&session, request).await,
        // A malformed query is reported before the unknown path.
        Endpoint::UnknownEnvdPath => transfer::file_query(&request).and(Err(GatewayError::no_route())),
        Endpoint::Interpreter(path) => interpreter::serve(&session, path, request).await,
        Endpoint::GuestPort(port) => ports::forward(&session, &gateway.authenticator, port, request).await,
    };
    result.unwrap_or_else(|error| error.or_disconnected(&session.agent).into_response())
}

/// Returns the connection to the sandbox's agent, and first resumes a paused sandbox that traffic may resume.
async fn connect_to_agent(target: &AuthorizedTarget) -> Result<SandboxConnection, GatewayError> {
    // Asking whether a sandbox is running must not resume one that is paused.
    let agent = if target.endpoint == Endpoint::EnvdHealth {
        target.sandbox.wake().await?
    } else {
        target.sandbox.connection_with_auto_resume().await?
    };
    agent.ok_or_else(GatewayError::sandbox_not_found)
}

fn refuse(error: GatewayError, request: Request) -> Response {
    body::discard(request);
    error.into_response()
}
