//! What has befallen a sample that did not get its result the first time.

use anyhow::Result;
use flashpan_host::scaled_timeout;
use serde::{Deserialize, Serialize};

use super::roster::Active;
use crate::calls::Question;
use crate::nodes::Node;

/// Of nodes that were running it alone. The first that it killed was running others too.
pub const MAX_DEATHS: u32 = 2;
/// How many nodes whose sandboxes fail may leave it to others.
const MAX_FAILURES: usize = 2;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Attempts {
    deaths: u32,
    /// The node that has it, and that process's own id.
    runner: Option<(String, String)>,
    failed_on: Vec<String>,
}

impl Attempts {
    pub async fn read(job: &Active, index: u64) -> Result<Attempts> {
        Ok(job
            .vault
            .table
            .get(&format!("attempts.{index}"))
            .await?
            .map(|entry| entry.value)
            .unwrap_or_default())
    }

    /// `runner` is about to begin it. Without one, whatever becomes of this node is not the sample's doing.
    pub async fn write(mut self, job: &Active, index: u64, runner: Option<&Node>) -> Result<()> {
        self.runner = runner.map(|node| (node.id.clone(), node.process.clone()));
        job.vault.table.put(&format!("attempts.{index}"), &self, None).await.map(drop)
    }

    /// Counts the last runner's death, if it has died.
    pub async fn is_deadly(&mut self, node: &Node) -> Result<bool> {
        if let Some((runner, process)) = self.runner.take() {
            let mut answer = node.ask::<String>(&runner, &Question::IsThere).await;
            // It may only be slow to come back to a NATS that has restarted.
            if answer.is_none() {
                tokio::time::sleep(node.cluster.lost).await;
                answer = node.ask(&runner, &Question::IsThere).await;
                anyhow::ensure!(node.cluster.is_connected(), "NATS is away");
            }
            self.deaths += u32::from(answer != Some(process));
        }
        Ok(self.deaths >= MAX_DEATHS)
    }

    /// For a sample that this node has failed on. Returns whether another should try.
    pub async fn may_pass_on(job: &Active, index: u64, node: &Node) -> Result<bool> {
        let mut attempts = Attempts::read(job, index).await?;
        attempts.failed_on.retain(|other| *other != node.id);
        attempts.failed_on.push(node.id.clone());
        let offers = node.offers(&job.needs, 64, scaled_timeout(2)).await;
        let has_hope = attempts.failed_on.len() <= MAX_FAILURES
            && offers.iter().any(|(_, other)| !attempts.failed_on.contains(other));
        if has_hope {
            attempts.write(job, index, None).await?;
        }
        Ok(has_hope)
    }
}
