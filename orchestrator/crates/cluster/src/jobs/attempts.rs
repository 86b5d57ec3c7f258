//! Records what has happened to a sample that got no result the first time, so that a poison sample is set aside.

use anyhow::{Result, ensure};
use flashpan_host::scaled_timeout;
use serde::{Deserialize, Serialize};

use super::active::ActiveJob;
use crate::nodes::Node;
use crate::queries::NodeQuery;

/// A sample is set aside once this many nodes were lost while they ran it alone. The first loss is not counted, since
/// that node was running other samples too.
pub const MAX_NODE_LOSSES: u32 = 2;
/// This many nodes whose sandboxes fail may leave a sample to others.
const MAX_FAILED_NODES: usize = 2;
/// This many peers are asked whether they could take a sample over.
const MAX_PEERS_ASKED: usize = 64;

/// `SampleAttempts` are the history of one sample, which is stored with its job.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SampleAttempts {
    #[serde(rename = "deaths")]
    node_losses: u32,
    /// This process is running the sample alone.
    runner: Option<NodeProcess>,
    /// The sandboxes of these nodes have failed on the sample.
    failed_on: Vec<String>,
    /// The last node returned the sample itself, and no node has been lost with it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub handed_back: bool,
}

/// A `NodeProcess` identifies one start of one node. Its wire form is a pair.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(from = "(String, String)", into = "(String, String)")]
struct NodeProcess {
    node_id: String,
    process_id: String,
}

impl From<(String, String)> for NodeProcess {
    fn from((node_id, process_id): (String, String)) -> Self {
        NodeProcess { node_id, process_id }
    }
}

impl From<NodeProcess> for (String, String) {
    fn from(process: NodeProcess) -> Self {
        (process.node_id, process.process_id)
    }
}

fn attempts_key(index: u64) -> String {
    format!("attempts.{index}")
}

impl SampleAttempts {
    /// Reads the history of the sample with this index, which is empty if none is stored.
    pub async fn read(job: &ActiveJob, index: u64) -> Result<SampleAttempts> {
        let entry = job.streams.data.get(&attempts_key(index)).await?;
        Ok(entry.map(|entry| entry.value).unwrap_or_default())
    }

    /// Stores the history, with the `runner` that is about to begin the sample.
    ///
    /// Without a runner, a later loss of this node is not blamed on the sample.
    pub async fn write(&mut self, job: &ActiveJob, index: u64, runner: Option<&Node>) -> Result<()> {
        self.runner =
            runner.map(|node| NodeProcess { node_id: node.id.clone(), process_id: node.process_id.clone() });
        job.streams.data.put(&attempts_key(index), &*self, None).await?;
        Ok(())
    }

    /// Counts the loss of the last runner, if its process no longer answers.
    pub async fn count_lost_runner(&mut self, node: &Node) -> Result<()> {
        let Some(runner) = self.runner.take() else { return Ok(()) };
        let mut current_process = node.query::<String>(&runner.node_id, &NodeQuery::Ping).await;
        // The runner may only be slow to come back to a NATS that has restarted.
        if current_process.is_none() {
            tokio::time::sleep(node.cluster.node_timeout).await;
            current_process = node.query(&runner.node_id, &NodeQuery::Ping).await;
            ensure!(node.cluster.is_connected(), "NATS is away");
        }
        if current_process != Some(runner.process_id) {
            self.node_losses += 1;
        }
        Ok(())
    }

    /// Returns whether the sample has taken down so many nodes that it must not be run again.
    pub fn is_poison(&self) -> bool {
        self.node_losses >= MAX_NODE_LOSSES
    }

    /// Returns whether another node should try a sample on which `node` has failed, and if so records that failure.
    pub async fn try_hand_over(job: &ActiveJob, index: u64, node: &Node) -> Result<bool> {
        let mut attempts = SampleAttempts::read(job, index).await?;
        attempts.failed_on.retain(|other| *other != node.id);
        attempts.failed_on.push(node.id.clone());
        let capable = node.capable_peers(&job.requirements, MAX_PEERS_ASKED, scaled_timeout(2)).await;
        let should_retry = attempts.failed_on.len() <= MAX_FAILED_NODES
            && capable.iter().any(|(_, peer)| !attempts.failed_on.contains(peer));
        if should_retry {
            attempts.write(job, index, None).await?;
        }
        Ok(should_retry)
    }
}
