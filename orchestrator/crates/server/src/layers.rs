//! The middleware around every route, and the answers to unknown paths and wrong methods.
//!
//! A request passes through these layers in order:
//!
//! | Layer | Its job |
//! |---|---|
//! | `observe` | Gives the request an id, and counts and logs its answer |
//! | `record_refusals` | Writes a refusal to the audit log |
//! | `forward_to_credential_holder` | In a cluster, sends a request on if only another node can check its credential |
//! | `divert_to_sandbox` | Takes a request that is addressed to a long-lived sandbox, whatever its path |
//! | `require_key` | Finds the [`Caller`](crate::auth::Caller), and applies its limits |
//! | `count_answer` | Counts a large answer against its caller's share of memory until it has been read |
//! | `place_request` | In a cluster, sends the request to the node that should answer it |

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::handler::Handler;
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use axum::routing::{MethodRouter, any};
use axum::{Extension, Router};
use flashpan_types::policy::quote;

use crate::auth::{Authenticator, Caller, require_key};
use crate::body::BodyBudget;
use crate::error::ApiError;
use crate::gateway::{SandboxGateway, divert_to_sandbox};
use crate::observe::{ObserveOptions, observe};
use crate::refusal_log::{RefusalRecorder, record_refusals};
use crate::relay::{ClusterRouter, forward_to_credential_holder, place_request};
use crate::revoked_keys::RevokedKeyCleaner;
use crate::route::{KeyInPath, NodePlacement, Route, RoutePolicy};

/// `Layers` holds the state of each layer.
#[derive(Debug)]
pub struct Layers {
    pub logs_requests: bool,
    pub refusal_log: Arc<RefusalRecorder>,
    pub bodies: BodyBudget,
    pub gateway: Arc<SandboxGateway>,
    pub authenticator: Arc<Authenticator>,
    pub cluster: Option<Arc<ClusterRouter>>,
    /// The router owns the cleaner, whose task ends when the router is dropped.
    pub revoked_key_cleaner: Arc<RevokedKeyCleaner>,
}

impl Layers {
    /// Returns a router in which every route, wrong method and unknown path is behind the layers.
    pub fn into_router(self, routes: impl IntoIterator<Item = Route>) -> Router {
        let mut router = Router::new();
        for Route { path, handlers, policy } in routes {
            let handlers =
                handlers.fallback_service(wrong_method.with_state(Arc::clone(&self.authenticator)));
            router = router.route(&path, self.wrap(handlers, policy));
        }

        let mut unknown_path: MethodRouter = any(not_found).with_state(Arc::clone(&self.authenticator));
        // The fallback is the router's one place that no ordinary request passes through.
        unknown_path = unknown_path.layer(Extension(Arc::clone(&self.revoked_key_cleaner)));
        // A caller with a good key who mistypes what follows `/k/KEY` is told about the path, and not about the key.
        let policy = RoutePolicy { key_in_path: KeyInPath::Accepted, ..RoutePolicy::default() };
        router.fallback_service(self.wrap(unknown_path, policy)).with_state(())
    }

    /// Adds the layers, the innermost first.
    fn wrap(&self, mut handlers: MethodRouter, policy: RoutePolicy) -> MethodRouter {
        if let Some(cluster) = &self.cluster
            && policy.placement != NodePlacement::Here
        {
            handlers = handlers.layer(from_fn_with_state(Arc::clone(cluster), place_request));
        }
        handlers = handlers.layer(from_fn_with_state(self.bodies.clone(), count_answer));
        handlers = handlers.layer(from_fn_with_state(Arc::clone(&self.authenticator), require_key));
        handlers = handlers.layer(from_fn_with_state(Arc::clone(&self.gateway), divert_to_sandbox));
        if let Some(cluster) = &self.cluster {
            handlers = handlers.layer(from_fn_with_state(Arc::clone(cluster), forward_to_credential_holder));
            // Whichever layer relays a request pays for its tunnel from this budget.
            handlers = handlers.layer(Extension(self.bodies.clone()));
        }
        handlers = handlers.layer(from_fn_with_state(Arc::clone(&self.refusal_log), record_refusals));
        let options =
            ObserveOptions { logs_requests: self.logs_requests, is_in_cluster: self.cluster.is_some() };
        handlers = handlers.layer(from_fn_with_state(options, observe));
        handlers.layer(Extension(policy))
    }
}

async fn count_answer(State(bodies): State<BodyBudget>, request: Request, next: Next) -> Response {
    let Some(caller) = request.extensions().get::<Caller>().cloned() else { return next.run(request).await };
    let is_repeatable = request.method().is_safe();
    bodies.count_answer(&caller.principal, is_repeatable, next.run(request).await).await
}

async fn not_found(State(authenticator): State<Arc<Authenticator>>, uri: Uri) -> ApiError {
    let path = quote(&authenticator.redact_keys(uri.path()));
    let message = format!("there is no route {path}; GET /openapi.json lists them");
    ApiError::new(StatusCode::NOT_FOUND, "not_found", message)
}

async fn wrong_method(State(authenticator): State<Arc<Authenticator>>, method: Method, uri: Uri) -> ApiError {
    let path = authenticator.redact_keys(uri.path());
    let message =
        format!("{path} does not take {}; GET /openapi.json has its method", quote(method.as_str()));
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message)
}
