//! Requests whose credential only one node can check: those into a sandbox, and those to a signed URL.

use std::sync::Arc;

use axum::Extension;
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use flashpan_cluster::queries::NodeQuery;
use flashpan_runtime::Principal;
use flashpan_types::OwnerId;

use super::node::Relay;
use super::router::{ClusterRouter, LocalNode};
use crate::connections::{ClientConnection, FromPeer, source_of};
use crate::error::ApiError;
use crate::gateway::{self, SANDBOX_HEADERS};
use crate::headers::{API_KEY, header_text};
use crate::observe::Diverted;
use crate::route::RoutePolicy;
use crate::source::Source;
use crate::{body, templates};

/// A `CredentialHolder` is the other node that can check a request's credential.
struct CredentialHolder {
    node: String,
    /// This is the owner for whom that node accepts the request, if it was asked and does.
    owner: Option<OwnerId>,
}

/// Forwards a request for a sandbox that is not here, or with a signature that this node did not make.
pub async fn forward_to_credential_holder(
    State(router): State<Arc<ClusterRouter>>,
    Extension(policy): Extension<RoutePolicy>,
    request: Request,
    next: Next,
) -> Response {
    if request.extensions().get::<FromPeer>().is_some() {
        return next.run(request).await;
    }
    let sandbox_id = gateway::addressed_sandbox(request.headers()).map(String::from);
    let may_be_elsewhere = match &sandbox_id {
        Some(id) => router.local.sandboxes.find(id).is_none(),
        None => {
            let is_signed =
                gateway::is_signed_file_url(&request) || policy.access.is_signed(request.method());
            is_signed && credential_owner(&router.local, &request).is_none()
        }
    };
    if !may_be_elsewhere {
        return next.run(request).await;
    }

    // An anonymous connection must be charged to the owner here. Otherwise it would be closed in the middle of a stream.
    let connection = request.extensions().get::<Arc<ClientConnection>>();
    let anonymous = connection.filter(|connection| !connection.is_authenticated()).cloned();
    let query = credential_query(&request);
    let needs_owner = anonymous.is_some();
    let source = source_of(request.extensions());
    let found =
        find_credential_holder(&router.relay, sandbox_id.as_deref(), &query, &source, needs_owner).await;
    let Some(holder) = found.transpose() else { return next.run(request).await };
    let charged = holder.and_then(|holder| {
        if let Some((connection, owner)) = anonymous.zip(holder.owner) {
            connection.charge_to(&resolve_owner(&router.local, &owner)?)?;
        }
        Ok(holder.node)
    });
    let mut response = match charged {
        Ok(node) => router.relay.forward(&node, request).await.into_response(),
        Err(error) => {
            body::discard(request);
            error.into_response()
        }
    };
    response.extensions_mut().insert(Diverted);
    response
}

/// Returns the principal of an owner that another node has named. Its key may have only just reached this node.
fn resolve_owner(local: &LocalNode, owner: &OwnerId) -> Result<Arc<Principal>, ApiError> {
    // A failure is logged, and the keys that were read before still serve for counting.
    let _ = local.principals.refresh();
    Ok(local.principals.resolve(owner)?)
}

/// Returns the owner on whose behalf this node would accept the request's token or signature.
pub(super) fn credential_owner(local: &LocalNode, request: &Request) -> Option<OwnerId> {
    match local.gateway.authorize(request) {
        Some(authorized) => authorized.ok().map(|target| target.sandbox.record().owner.clone()),
        None => templates::upload_owner(request.uri()),
    }
}

/// Returns the query that shows another node every part of the request that may hold a credential.
fn credential_query(request: &Request) -> NodeQuery {
    let header = |name: &str| Some((name.to_owned(), header_text(request.headers(), name)?.to_owned()));
    let headers =
        ["host", "authorization", API_KEY].into_iter().chain(SANDBOX_HEADERS).filter_map(header).collect();
    NodeQuery::AuthorizeRequest {
        method: request.method().to_string(),
        uri: request.uri().to_string(),
        headers,
    }
}

/// Finds the node from the sandbox's id if it can, and otherwise asks every node.
async fn find_credential_holder(
    relay: &Relay,
    sandbox_id: Option<&str>,
    query: &NodeQuery,
    source: &Source,
    needs_owner: bool,
) -> Result<Option<CredentialHolder>, ApiError> {
    if let Some(node) = sandbox_id.and_then(|id| relay.peer_that_made(id)) {
        let mut owner = None;
        if needs_owner {
            owner = relay.node.query(&node, query).await.ok_or_else(|| relay.holder_unreachable(&node))?;
        }
        return Ok(Some(CredentialHolder { node, owner }));
    }
    let was_made_here = sandbox_id.and_then(flashpan_audit::node_id_of) == Some(&relay.node.id);
    if was_made_here {
        return Ok(None);
    }
    if !relay.credential_searches.try_take(source) {
        return Err(gateway::too_many_searches());
    }
    let accepted = relay.node.query_peers(query).await.pop();
    Ok(accepted.map(|(owner, node)| CredentialHolder { node, owner: Some(owner) }))
}
