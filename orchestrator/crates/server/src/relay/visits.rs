//! Requests whose credential only one node can check: those into a sandbox, and those to a signed URL.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use flashpan_cluster::calls::Question;
use flashpan_host::lock;
use flashpan_types::OwnerId;

use super::{FromPeer, Relay};
use crate::error::ApiError;
use crate::link::Link;
use crate::observe::Diverted;
use crate::{App, body, e2b, templates};

/// All that a credential may be in.
const HEADERS: [&str; 7] = [
    "host",
    "authorization",
    "x-api-key",
    "e2b-sandbox-id",
    "e2b-sandbox-port",
    "x-access-token",
    "e2b-traffic-access-token",
];

/// The key on whose behalf this node would let the request in.
pub(super) fn host_of(app: &App, request: &Request) -> Option<OwnerId> {
    match e2b::admission(app, request) {
        Some(admitted) => admitted.ok().map(|(resident, _)| resident.record().owner.clone()),
        None => templates::signer(request.uri()),
    }
}

fn question(request: &Request) -> Question {
    let header = |name: &str| Some((name.to_owned(), request.headers().get(name)?.to_str().ok()?.to_owned()));
    let headers = HEADERS.into_iter().filter_map(header).collect();
    Question::Admits { method: request.method().to_string(), uri: request.uri().to_string(), headers }
}

impl Relay {
    /// The node, if it is another, and the key, if it was asked for and there is one.
    async fn destination(
        &self,
        id: Option<&str>,
        question: &Question,
        is_known: bool,
    ) -> Option<(String, Option<OwnerId>)> {
        match id.and_then(|id| self.maker(id)) {
            Some(node) if is_known => Some((node, None)),
            Some(node) => Some((node.clone(), self.node.ask(&node, question).await.flatten())),
            None if id.and_then(flashpan_audit::mark_of) == Some(&self.node.id)
                || !lock(&self.searches).take() =>
            {
                None
            }
            None => self.node.find(question).await.pop().map(|(key, node)| (node, Some(key))),
        }
    }
}

pub(crate) async fn visit(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    let relay = app.relay.as_ref().filter(|_| request.extensions().get::<FromPeer>().is_none());
    let Some(relay) = relay else { return next.run(request).await };
    let id = e2b::addressee(request.headers()).map(String::from);
    let is_elsewhere = match &id {
        Some(id) => app.residents.find(id).is_none(),
        None => {
            (e2b::is_signed(&request) || templates::is_signed_route(&request))
                && host_of(&app, &request).is_none()
        }
    };
    if !is_elsewhere {
        return next.run(request).await;
    }
    let link = request.extensions().get::<Arc<Link>>().cloned().filter(|link| !link.is_known());
    let question = question(&request);
    let Some((node, key)) = relay.destination(id.as_deref(), &question, link.is_none()).await else {
        return next.run(request).await;
    };
    // Or the connection would stay a stranger's, and be closed under a long stream.
    let mut response = if link
        .zip(key)
        .is_some_and(|(link, key)| app.principals.resolve(&key).is_ok_and(|owner| !link.claim(&owner)))
    {
        body::discard(request);
        ApiError::new(StatusCode::TOO_MANY_REQUESTS, "overloaded", crate::link::FULL).into_response()
    } else {
        relay.forward(&node, request).await.into_response()
    };
    response.extensions_mut().insert(Diverted);
    response
}
