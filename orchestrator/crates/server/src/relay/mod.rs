//! In a cluster: getting each request to a node that can answer it. That node checks its credential again.

mod answers;
mod lists;
mod overflow;
mod routes;
mod visits;

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use axum::extract::Request;
use axum::http::{StatusCode, Version};
use axum::response::Response;
use flashpan_cluster::jobs::Jobs;
use flashpan_cluster::nodes::Node;
use flashpan_cluster::{Cluster, Host, Mirror};
use flashpan_eval::GradingContext;
use flashpan_host::store::home::Home;
use flashpan_image::Images;
use flashpan_types::policy::Rate;
use tokio::io::DuplexStream;

pub(super) use self::answers::attend;
pub(super) use self::routes::route;
pub(super) use self::visits::visit;
use super::error::ApiError;
use super::observe::{REQUEST_ID, RequestId};
use super::{body, hop};

/// For requests that must be shown to every node before their credential is known to be good.
const SEARCHES_PER_MINUTE: u32 = 6000;

/// On a request that came through a tunnel. It goes no further.
#[derive(Debug, Clone, Copy)]
pub struct FromPeer;

#[derive(Debug)]
pub struct Relay {
    pub node: Arc<Node>,
    pub jobs: Arc<Jobs>,
    host: Host,
    /// Runs that this node has taken, and has not begun to answer.
    taken: AtomicUsize,
    /// When no other node was less busy.
    asked_in_vain: Mutex<Option<Instant>>,
    searches: Mutex<Rate>,
}

impl Relay {
    pub async fn start(
        node: Arc<Node>,
        grading: GradingContext,
        home: Home,
        images: Arc<Images>,
        keep: Duration,
    ) -> Result<Arc<Relay>> {
        let mirror = Mirror::start(Arc::clone(&node.cluster), home, images, grading.disk.clone()).await?;
        let (host, (taken, asked_in_vain)) = (Host { grading, mirror }, Default::default());
        let (jobs, searches) =
            (Jobs::start(Arc::clone(&node), host.clone(), keep), Rate::new(SEARCHES_PER_MINUTE).into());
        Ok(Arc::new(Relay { node, jobs, host, taken, asked_in_vain, searches }))
    }

    pub fn is_cut_off(&self) -> bool {
        self.host.mirror.is_cut_off()
    }

    fn cluster(&self) -> &Cluster {
        &self.node.cluster
    }

    /// The other node that made the thing with this id, if the id tells.
    fn maker(&self, id: &str) -> Option<String> {
        let node = flashpan_audit::mark_of(id).filter(|node| *node != self.node.id)?;
        self.cluster().name_of(node).map(|_| node.into())
    }

    fn lost(&self, node: &str, consequence: &str) -> ApiError {
        if !self.cluster().is_connected() {
            let message = format!(
                "this node has lost NATS, and with it the node {node}; {consequence}. Retry at another node"
            );
            return ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "cluster_unavailable", message);
        }
        ApiError::new(StatusCode::BAD_GATEWAY, "node_gone", format!("the node {node} is gone; {consequence}"))
    }

    async fn send(
        &self,
        node: &str,
        tunnel: DuplexStream,
        mut request: Request,
    ) -> Result<Response, ApiError> {
        *request.version_mut() = Version::HTTP_11;
        let id = request.extensions().get::<RequestId>().and_then(|id| id.0.parse().ok());
        id.map(|id| request.headers_mut().insert(REQUEST_ID, id));
        let answer = hop::exchange(tunnel, request).await;
        answer.map_err(|_| self.lost(node, "it had the request, and may have carried it out"))
    }

    /// To the only node that can answer.
    async fn forward(&self, node: &str, request: Request) -> Result<Response, ApiError> {
        match self.node.dial(node).await {
            Ok(tunnel) => self.send(node, tunnel, request).await,
            Err(_) => {
                body::discard(request);
                Err(self.lost(node, "what it holds is out of reach. If it returns, it has its paused sandboxes, snapshots and receipts"))
            }
        }
    }
}
