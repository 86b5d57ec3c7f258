//! The layer that sends an authenticated request to the node that its route's [`NodePlacement`] names.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{RawPathParams, Request, State};
use axum::http::Method;
use axum::middleware::Next;
use axum::response::Response;
use axum::{Extension, RequestExt};
use flashpan_cluster::nodes::responsible_node;
use flashpan_host::scaled_timeout;
use flashpan_types::OwnerId;

use super::lists::merge_pages;
use super::load_balancing::Workload;
use super::router::ClusterRouter;
use crate::auth::Caller;
use crate::connections::FromPeer;
use crate::error::ApiError;
use crate::route::{NodePlacement, RoutePolicy};
use crate::templates::NotYetShared;

/// Answers the request here, or forwards it to the node that should.
pub async fn place_request(
    State(router): State<Arc<ClusterRouter>>,
    Extension(policy): Extension<RoutePolicy>,
    caller: Caller,
    mut request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let relay = &router.relay;
    let is_from_client = request.extensions().get::<FromPeer>().is_none();
    let holder = match (policy.placement, request.method()) {
        (NodePlacement::NewRun(format), &Method::POST) => {
            return router.balance(Workload::Run(format), &caller.principal, request, next).await;
        }
        (NodePlacement::SandboxCollection, &Method::POST) => {
            return router.balance(Workload::Sandbox, &caller.principal, request, next).await;
        }
        (NodePlacement::SandboxCollection, &Method::GET) if is_from_client => {
            return Ok(merge_pages(relay, &caller.principal, "sandboxID", request, next).await);
        }
        (NodePlacement::SnapshotCollection, &Method::GET) if is_from_client => {
            return Ok(merge_pages(relay, &caller.principal, "snapshotID", request, next).await);
        }
        (NodePlacement::TemplateBuilder, _) if is_from_client => {
            return place_template_request(&router, caller.id(), request, next).await;
        }
        (NodePlacement::TemplateBuilder, _) => {
            return Ok(run_with_current_images(&router, caller.id(), request, next).await);
        }
        (NodePlacement::ReceiptWriter, _) if is_from_client => {
            path_param(&mut request, "id").await.and_then(|id| relay.peer_that_made(&id))
        }
        (NodePlacement::SandboxHolder, _) if is_from_client => match path_param(&mut request, "id").await {
            Some(id) => router.find_holder(caller.id(), Some(id), None).await,
            None => None,
        },
        _ => None,
    };
    match holder {
        Some(node) => relay.forward(&node, request).await,
        None => Ok(next.run(request).await),
    }
}

/// Returns one of the route's path parameters, cut short because it may be sent to every node.
async fn path_param(request: &mut Request, name: &str) -> Option<String> {
    let params = request.extract_parts::<RawPathParams>().await.ok()?;
    let (_, value) = params.iter().find(|(param, _)| *param == name)?;
    Some(value.chars().take(256).collect())
}

/// A key's builds and uploads must meet, so one node gets them all for as long as it is up.
async fn place_template_request(
    router: &ClusterRouter,
    owner: &OwnerId,
    mut request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let relay = &router.relay;

    // A build, or a snapshot that is to be deleted, stays on the node that has it.
    let mut name = path_param(&mut request, "build").await;
    if name.is_none() && request.method() == Method::DELETE {
        name = path_param(&mut request, "id").await;
    }
    let is_here = router.local.find(owner, name.as_deref(), None).is_some();
    if name.is_some()
        && let Some(node) = router.find_holder(owner, name, None).await
    {
        return relay.forward(&node, request).await;
    }

    if !is_here {
        let mut candidates = relay.node.live_nodes().await.to_vec();
        candidates.retain(|node| !relay.cluster().is_draining(node));
        while let Some(node) = responsible_node(&candidates, owner.as_str()).cloned()
            && node != relay.node.id
        {
            match relay.node.dial(&node).await {
                Ok(tunnel) => return relay.send(&node, tunnel, request).await,
                Err(_) => candidates.retain(|other| *other != node),
            }
        }
    }
    Ok(run_with_current_images(router, owner, request, next).await)
}

/// Synchronises the images before the handler, so that it answers by the cluster's names, and after it, so that a
/// template that it reports as ready can be found from every node.
async fn run_with_current_images(
    router: &ClusterRouter,
    owner: &OwnerId,
    request: Request,
    next: Next,
) -> Response {
    let replicator = router.relay.replicator();
    replicator.wait_for_usable_images(owner, scaled_timeout(5)).await;
    let (mut head, body) = request.into_parts();
    let response = next.clone().run(Request::from_parts(head.clone(), body)).await;
    if replicator.wait_for_templates(owner, scaled_timeout(10)).await || head.method != Method::GET {
        return response;
    }
    head.extensions.insert(NotYetShared);
    next.run(Request::from_parts(head, Body::empty())).await
}
