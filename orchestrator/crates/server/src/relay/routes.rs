//! Where each of the routes that take a key is answered.

use std::sync::Arc;

use axum::extract::{MatchedPath, Request, State};
use axum::http::Method;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use flashpan_cluster::calls::Question;
use flashpan_cluster::nodes::choose;
use flashpan_host::scaled_timeout;

use super::answers::holding;
use super::overflow::Kind;
use super::{FromPeer, Relay};
use crate::error::ApiError;
use crate::{App, Caller};

/// The part of the path that stands where the route has `name`.
fn part(request: &Request, route: &str, name: &str) -> Option<String> {
    let (_, part) = route.split('/').zip(request.uri().path().split('/')).find(|(own, _)| *own == name)?;
    Some(percent_encoding::percent_decode_str(part).decode_utf8_lossy().chars().take(256).collect())
}

pub(crate) async fn route(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    let Some(relay) = &app.relay else { return next.run(request).await };
    let (route, caller) =
        (request.extensions().get::<MatchedPath>().cloned(), Caller::of(request.extensions()));
    let (Some(route), Ok(caller)) = (route, caller) else { return next.run(request).await };
    let (route, is_first) =
        (route.as_str().trim_start_matches("/v2"), request.extensions().get::<FromPeer>().is_none());
    let id =
        part(&request, request.extensions().get::<MatchedPath>().map_or("", MatchedPath::as_str), "{id}");
    let answer = match (request.method(), route) {
        (&Method::POST, "/execute") => relay.overflow(Kind::Execute, &caller, request, next).await,
        (&Method::POST, "/run_code" | "/k/{key}/run_code") => {
            relay.overflow(Kind::RunCode, &caller, request, next).await
        }
        (&Method::POST, "/sandboxes") => relay.overflow(Kind::Sandbox, &caller, request, next).await,
        (&Method::GET, "/sandboxes") if is_first => relay.gather("sandboxID", request, next).await,
        (&Method::GET, "/snapshots") if is_first => relay.gather("snapshotID", request, next).await,
        _ if route.contains("/templates") => relay.of_templates(&caller, id, request, next).await,
        _ => {
            let holder = match id.filter(|_| is_first) {
                Some(id) if route.starts_with("/receipts") => relay.maker(&id),
                Some(id) if route.starts_with("/sandboxes") => relay.holder(&caller, Some(id), None).await,
                _ => None,
            };
            match holder {
                Some(node) => relay.forward(&node, request).await,
                None => Ok(next.run(request).await),
            }
        }
    };
    answer.into_response()
}

impl Relay {
    /// The other node that has what [`holding`] looks for. Of two snapshots with one name, the newer counts.
    pub(super) async fn holder(
        &self,
        caller: &Caller,
        name: Option<String>,
        request_key: Option<String>,
    ) -> Option<String> {
        let own = holding(caller, caller.key.id(), name.as_deref(), request_key.as_deref());
        if own.is_some() && own == name {
            return None;
        } else if let Some(mark) = name
            .as_deref()
            .and_then(flashpan_audit::mark_of)
            .filter(|mark| self.cluster().name_of(mark).is_some())
        {
            return (mark != self.node.id).then(|| mark.into());
        }
        let question = Question::Has { owner: caller.key.id().clone(), name, request_key };
        let newest = self.node.find::<String>(&question).await.into_iter().max();
        newest.filter(|(id, _)| own.as_ref().is_none_or(|own| own < id)).map(|(_, node)| node)
    }

    /// A key's builds and uploads must meet, so one node has them all for as long as it is up.
    async fn of_templates(
        &self,
        caller: &Caller,
        id: Option<String>,
        request: Request,
        next: Next,
    ) -> Result<Response, ApiError> {
        if request.extensions().get::<FromPeer>().is_none() {
            let route = request.extensions().get::<MatchedPath>().map_or("", MatchedPath::as_str);
            let name = part(&request, route, "{build}").or(id.filter(|_| request.method() == Method::DELETE));
            let is_here = holding(caller, caller.key.id(), name.as_deref(), None).is_some();
            let holder = if name.is_some() { self.holder(caller, name, None).await } else { None };
            if let Some(node) = holder {
                return self.forward(&node, request).await;
            }
            let mut open: Vec<_> = self
                .node
                .up()
                .await
                .iter()
                .filter(|node| !self.cluster().is_draining(node))
                .cloned()
                .collect();
            while let Some(node) = choose(&open, caller.key.id().as_str())
                .filter(|node| !is_here && **node != self.node.id)
                .cloned()
            {
                match self.node.dial(&node).await {
                    Ok(tunnel) => return self.send(&node, tunnel, request).await,
                    Err(_) => open.retain(|other| *other != node),
                }
            }
        }
        // So that it answers by the cluster's names, and what it says is ready can be found from every node.
        self.host.mirror.has_images(scaled_timeout(5)).await;
        let response = next.run(request).await;
        self.host.mirror.has_images(scaled_timeout(30)).await;
        Ok(response)
    }
}
