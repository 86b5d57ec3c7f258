//! The state of the cluster's layers, and finding the node that holds a sandbox, a snapshot or a build.

use std::sync::Arc;

use flashpan_builder::templates::TemplateService;
use flashpan_cluster::queries::NodeQuery;
use flashpan_runtime::long_lived::LongLivedSandboxes;
use flashpan_runtime::{MemoryMonitor, Principals, Scheduler};
use flashpan_types::OwnerId;
use tokio::task::block_in_place;

use super::node::Relay;
use crate::body::BodyBudget;
use crate::gateway::SandboxGateway;

/// The `ClusterRouter` decides which node answers a request.
#[derive(Debug)]
pub struct ClusterRouter {
    pub relay: Arc<Relay>,
    pub local: LocalNode,
    pub bodies: BodyBudget,
}

/// `LocalNode` holds the parts of this node that placement depends on, and that other nodes ask about.
#[derive(Debug)]
pub struct LocalNode {
    pub scheduler: Arc<Scheduler>,
    pub memory: Arc<MemoryMonitor>,
    pub principals: Arc<Principals>,
    pub sandboxes: Arc<LongLivedSandboxes>,
    pub templates: Option<Arc<TemplateService>>,
    pub gateway: Arc<SandboxGateway>,
}

impl LocalNode {
    /// Returns the id of the owner's sandbox here that was made with `request_key`, the digest of an `Idempotency-Key`.
    /// Failing that, returns the id of its build, sandbox or snapshot here that has `name`.
    pub(super) fn find(
        &self,
        owner: &OwnerId,
        name: Option<&str>,
        request_key: Option<&str>,
    ) -> Option<String> {
        if let Some(sandbox) = request_key.and_then(|key| self.sandboxes.find_by_idempotency_key(owner, key))
        {
            return Some(sandbox.id.clone());
        }
        let name = name?;
        let is_build = self.templates.as_ref().is_some_and(|templates| templates.has_build(owner, name));
        if is_build || block_in_place(|| self.sandboxes.get(name, owner)).is_ok() {
            return Some(name.into());
        }
        self.sandboxes.snapshot_id(name, owner)
    }
}

impl ClusterRouter {
    /// Returns the other node that has what [`LocalNode::find`] looks for. Of two snapshots with one name, the newer wins.
    pub(super) async fn find_holder(
        &self,
        owner: &OwnerId,
        name: Option<String>,
        request_key: Option<String>,
    ) -> Option<String> {
        let node = &self.relay.node;
        let local_id = self.local.find(owner, name.as_deref(), request_key.as_deref());
        if local_id.is_some() && local_id == name {
            return None;
        }
        if let Some(maker) = name.as_deref().and_then(flashpan_audit::node_id_of)
            && node.cluster.name_of_node(maker).is_some()
        {
            return (maker != node.id).then(|| maker.into());
        }
        let query = NodeQuery::FindResource { owner: owner.clone(), name, request_key };
        // Ids sort by the time at which they were made.
        let (newest_id, holder) = node.query_peers::<String>(&query).await.into_iter().max()?;
        local_id.is_none_or(|local_id| local_id < newest_id).then_some(holder)
    }
}
