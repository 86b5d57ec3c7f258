//! Registers, lists, drains and removes the cluster's nodes.

use anyhow::Result;
use flashpan_types::policy::Tier;
use futures_util::StreamExt;
use serde::{Deserialize, Serialize};

use crate::cluster::Cluster;

const NODE_PREFIX: &str = "node.";
const DRAIN_PREFIX: &str = "drain.";
const MAX_CONCURRENT_READS: usize = 64;

/// A `NodeRegistration` is the shared state's entry for a node that has ever joined.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct NodeRegistration {
    name: String,
}

/// A `LoadReport` is what a node publishes as its heartbeat.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LoadReport {
    /// The node runs this version of Flashpan.
    pub version: String,
    /// This is the node's default tier.
    pub tier: Tier,
    pub running: usize,
    pub max_running: usize,
    pub queued: usize,
    /// The node is grading this many samples, or has their results to store.
    pub samples: usize,
    pub builds: usize,
    /// This many long-lived sandboxes are running.
    pub sandboxes: usize,
    /// This many long-lived sandboxes are paused.
    pub paused: usize,
    pub memory_available_mib: u64,
    /// The node has seen the drain request with this revision. A report from an earlier drain says nothing of a later one.
    #[serde(rename = "drain_order")]
    pub drain_revision: Option<u64>,
}

impl LoadReport {
    fn is_idle(&self) -> bool {
        self.running + self.queued + self.samples + self.builds + self.sandboxes == 0
    }
}

/// A `NodeStatus` is one row of `flashpan nodes`.
#[derive(Debug, Serialize)]
pub struct NodeStatus {
    pub id: String,
    pub name: String,
    /// The state is `up`, `draining`, `drained` or `gone`.
    pub state: &'static str,
    /// This is the node's last report, or `None` if the node is gone.
    pub load: Option<LoadReport>,
}

impl Cluster {
    /// Returns the name of the node with this id, or `None` if no such node is registered.
    pub fn name_of_node(&self, node_id: &str) -> Option<String> {
        self.shared.get::<NodeRegistration>(&format!("{NODE_PREFIX}{node_id}")).map(|node| node.name)
    }

    /// Registers this server's name under `node_id`, unless it is registered already.
    pub(super) async fn register(&self, node_id: &str) -> Result<()> {
        if self.name_of_node(node_id).as_ref() != Some(&self.node_name) {
            let registration = NodeRegistration { name: self.node_name.clone() };
            self.put_shared(&format!("{NODE_PREFIX}{node_id}"), &registration, None).await?;
        }
        Ok(())
    }

    /// Returns how many nodes have ever registered.
    pub(super) fn registration_count(&self) -> usize {
        self.shared.with_prefix(NODE_PREFIX).len()
    }

    /// Returns the revision of the request that the node drain, or `None` if it is not to drain.
    pub fn drain_revision(&self, node_id: &str) -> Option<u64> {
        let (is_draining, revision) =
            self.shared.get_with_revision::<bool>(&format!("{DRAIN_PREFIX}{node_id}"))?;
        is_draining.then_some(revision)
    }

    /// Returns whether the node has been told to take no new work.
    pub fn is_draining(&self, node_id: &str) -> bool {
        self.drain_revision(node_id).is_some()
    }

    /// Tells the node to take no new work, or to take work again.
    pub async fn set_draining(&self, node_id: &str, is_draining: bool) -> Result<()> {
        self.put_shared(&format!("{DRAIN_PREFIX}{node_id}"), &is_draining, None).await?;
        Ok(())
    }

    /// Takes the node off the list, and withdraws any request that it drain.
    pub async fn unregister_node(&self, node_id: &str) -> Result<()> {
        self.put_shared(&format!("{NODE_PREFIX}{node_id}"), &(), None).await?;
        self.set_draining(node_id, false).await
    }

    /// Returns the status of every registered node, sorted by name.
    pub async fn list_nodes(&self) -> Result<Vec<NodeStatus>> {
        self.shared.catch_up().await?;
        let ids = futures_util::stream::iter(self.shared.with_prefix(NODE_PREFIX).into_keys());
        let statuses: Vec<_> =
            ids.map(|id| self.node_status(id)).buffered(MAX_CONCURRENT_READS).collect().await;
        let mut nodes = Vec::new();
        for status in statuses {
            nodes.extend(status?);
        }
        nodes.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(nodes)
    }

    async fn node_status(&self, id: String) -> Result<Option<NodeStatus>> {
        let Some(name) = self.name_of_node(&id) else { return Ok(None) };
        let load = self.heartbeats.get::<LoadReport>(&id).await?.map(|entry| entry.value);
        let state = match &load {
            None => "gone",
            Some(_) if !self.is_draining(&id) => "up",
            Some(load) if load.drain_revision == self.drain_revision(&id) && load.is_idle() => "drained",
            Some(_) => "draining",
        };
        Ok(Some(NodeStatus { id, name, state, load }))
    }
}
