//! This server as a node of its cluster, and sending a request to another node.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use axum::extract::Request;
use axum::http::{StatusCode, Version};
use axum::response::Response;
use flashpan_cluster::jobs::ClusterJobs;
use flashpan_cluster::nodes::Node;
use flashpan_cluster::{Cluster, NodeServices, Replicator};
use flashpan_eval::GradingContext;
use flashpan_host::store::home::Home;
use flashpan_image::ImageCatalog;
use flashpan_runtime::Quota;
use futures_util::future::BoxFuture;
use tokio::io::DuplexStream;

use crate::auth::Caller;
use crate::body::{self, BodyBudget, StreamPermit};
use crate::connections::ClientConnection;
use crate::error::ApiError;
use crate::forward::forward_request;
use crate::headers::REQUEST_ID;
use crate::observe::RequestId;
use crate::source::SourceRateLimit;

/// This limits each source's requests that must be shown to every node before their credential is known to be good.
const CREDENTIAL_SEARCHES_PER_MINUTE: u32 = 6000;
/// A list holds a tunnel to many nodes and a page from each, so only this many are merged at once.
const MAX_MERGED_LISTS: usize = 16;

/// The `Relay` connects this server to the other nodes of its cluster.
#[derive(Debug)]
pub struct Relay {
    pub node: Arc<Node>,
    pub jobs: Arc<ClusterJobs>,
    pub(super) services: NodeServices,
    /// This counts the runs that this node has accepted and has not begun to answer.
    pub(super) accepted_runs: AtomicUsize,
    /// This is when a search for a less busy node last found none.
    pub(super) last_failed_search: Mutex<Option<Instant>>,
    pub(super) credential_searches: SourceRateLimit,
    pub(super) merged_lists: Quota,
}

impl Relay {
    /// Starts replicating the cluster's keys and images, and working on its jobs, which are kept for `job_retention`.
    pub fn start(
        node: Arc<Node>,
        grading: GradingContext,
        home: Home,
        images: Arc<ImageCatalog>,
        job_retention: Duration,
    ) -> BoxFuture<'static, Result<Arc<Relay>>> {
        Box::pin(async move {
            let replicator =
                Replicator::start(Arc::clone(&node.cluster), home, images, grading.disk.clone()).await?;
            let services = NodeServices { grading, replicator };
            let jobs = ClusterJobs::start(Arc::clone(&node), services.clone(), job_retention);
            Ok(Arc::new(Relay {
                node,
                jobs,
                services,
                accepted_runs: AtomicUsize::new(0),
                last_failed_search: Mutex::new(None),
                merged_lists: Quota::new(MAX_MERGED_LISTS),
                credential_searches: SourceRateLimit::new(CREDENTIAL_SEARCHES_PER_MINUTE),
            }))
        })
    }

    /// Returns the replicator that keeps this node's keys and images in step with the cluster's.
    pub(crate) fn replicator(&self) -> &Arc<Replicator> {
        &self.services.replicator
    }

    /// Returns the connection to NATS.
    pub(super) fn cluster(&self) -> &Cluster {
        &self.node.cluster
    }

    /// Returns how busy this node is. At 1 every slot is taken, and at 2 as many runs again are waiting.
    pub(super) fn load_factor(&self) -> f64 {
        let scheduler = self.services.scheduler();
        let accepted_runs = self.accepted_runs.load(Ordering::Relaxed);
        let load = scheduler.load();
        // When many runs come at once, none has reached the scheduler yet.
        let runs = (load.waiting + load.running).max(accepted_runs + load.workers);
        runs as f64 / scheduler.capacity().running as f64
    }

    /// Returns the other node that made the sandbox or receipt with this id, if the id says which.
    pub(super) fn peer_that_made(&self, id: &str) -> Option<String> {
        let node = flashpan_audit::node_id_of(id).filter(|node| *node != self.node.id)?;
        self.cluster().name_of_node(node).map(|_| node.into())
    }

    /// Sends the request through a tunnel that is open to `node`.
    pub(super) async fn send(
        &self,
        node: &str,
        tunnel: DuplexStream,
        mut request: Request,
    ) -> Result<Response, ApiError> {
        let permit = match count_tunnel(&request).transpose() {
            Ok(permit) => permit,
            Err(refusal) => {
                body::discard(request);
                return Err(refusal);
            }
        };
        *request.version_mut() = Version::HTTP_11;
        if let Some(id) = request.extensions().get::<RequestId>().and_then(|id| id.0.parse().ok()) {
            request.headers_mut().insert(REQUEST_ID, id);
        }
        let response = forward_request(tunnel, request, permit).await;
        response.map_err(|_| self.unreachable(node, "it had the request, and may have carried it out"))
    }

    /// Sends the request to `node`, which is the only one that can answer it.
    pub(super) async fn forward(&self, node: &str, request: Request) -> Result<Response, ApiError> {
        let Ok(tunnel) = self.node.dial(node).await else {
            body::discard(request);
            return Err(self.holder_unreachable(node));
        };
        self.send(node, tunnel, request).await
    }

    /// Returns the error for a request that only `node` can answer, and that has not reached it.
    pub(super) fn holder_unreachable(&self, node: &str) -> ApiError {
        let consequence = "what it holds is out of reach. If it returns, it has its paused sandboxes, snapshots and receipts";
        self.unreachable(node, consequence)
    }

    fn unreachable(&self, node: &str, consequence: &str) -> ApiError {
        if !self.cluster().is_connected() {
            let message = format!(
                "this node has lost NATS, and with it the node {node}; {consequence}. Retry at another node"
            );
            return ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "cluster_unavailable", message);
        }
        ApiError::new(StatusCode::BAD_GATEWAY, "node_gone", format!("the node {node} is gone; {consequence}"))
    }
}

/// Counts a tunnel's buffers against the request's caller. Nobody pays for a request whose credential is wrong, since
/// the other node refuses that at once.
fn count_tunnel(request: &Request) -> Option<Result<StreamPermit, ApiError>> {
    let extensions = request.extensions();
    let caller = extensions.get::<Caller>().map(|caller| &*caller.principal);
    let payer = caller.or_else(|| extensions.get::<Arc<ClientConnection>>()?.payer())?;
    Some(extensions.get::<BodyBudget>()?.open_stream(payer))
}
