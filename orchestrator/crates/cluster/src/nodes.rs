//! Who is in the cluster. A node is up for as long as JetStream has its last report, which expires by itself.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use flashpan_host::store::home::Home;
use flashpan_host::{lock, random};
use flashpan_types::policy::{Tier, quote};
use futures_util::StreamExt;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::calls::Question;
use super::tunnel::Tunnels;
use super::{BEAT, Cluster, Complaint};

/// A node that has ever joined.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Member {
    name: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Report {
    pub version: String,
    pub tier: Tier,
    pub running: usize,
    pub max_running: usize,
    pub queued: usize,
    /// Of those running.
    pub samples: usize,
    pub builds: usize,
    pub sandboxes: usize,
    pub paused: usize,
    pub memory_available_mib: u64,
    /// The order to drain that it has seen. A report from an earlier drain says nothing of this one.
    pub drain_order: Option<u64>,
}

#[derive(Debug, Serialize)]
pub struct Listed {
    pub id: String,
    pub name: String,
    /// `up`, `draining`, `drained` or `gone`.
    pub state: &'static str,
    pub load: Option<Report>,
}

/// This server, as a member.
#[derive(Debug)]
pub struct Node {
    pub cluster: Arc<Cluster>,
    /// Eight hex digits. They are in the id of all that it makes, which is how other nodes find that.
    pub id: String,
    /// New at each start.
    pub process: String,
    pub(super) tunnels: Tunnels,
    /// The nodes that are up, and when that was read.
    up: Mutex<(Arc<[String]>, Option<Instant>)>,
}

/// The one of the `nodes` that is in charge of `what`. All who know the same nodes agree, and few change if one goes.
pub fn choose<'a>(nodes: impl IntoIterator<Item = &'a String>, what: &str) -> Option<&'a String> {
    nodes.into_iter().max_by_key(|node| Sha256::digest(format!("{node} {what}")))
}

impl Cluster {
    pub fn name_of(&self, node: &str) -> Option<String> {
        self.board.get::<Member>(&format!("node.{node}")).map(|member| member.name)
    }

    /// Its revision, if the node is to drain.
    pub fn drain_order(&self, node: &str) -> Option<u64> {
        let (is_draining, revision) = self.board.get_revised::<bool>(&format!("drain.{node}"))?;
        is_draining.then_some(revision)
    }

    pub fn is_draining(&self, node: &str) -> bool {
        self.drain_order(node).is_some()
    }

    pub async fn drain(&self, node: &str, is_draining: bool) -> Result<()> {
        self.post(&format!("drain.{node}"), &is_draining, None).await.map(drop)
    }

    pub async fn forget(&self, node: &str) -> Result<()> {
        self.post(&format!("node.{node}"), &(), None).await?;
        self.drain(node, false).await
    }

    /// By name.
    pub async fn list(&self) -> Result<Vec<Listed>> {
        self.board.catch_up().await?;
        let describe = async |id: String| {
            let Some(name) = self.name_of(&id) else { return Ok(None) };
            let load = self.alive.get::<Report>(&id).await?.map(|entry| entry.value);
            let state = match &load {
                None => "gone",
                Some(_) if !self.is_draining(&id) => "up",
                Some(load)
                    if load.drain_order == self.drain_order(&id)
                        && load.running + load.queued + load.samples + load.builds + load.sandboxes == 0 =>
                {
                    "drained"
                }
                Some(_) => "draining",
            };
            Ok(Some(Listed { id, name, state, load }))
        };
        let ids = futures_util::stream::iter(self.board.below("node.").into_keys());
        let all: Vec<Result<_>> = ids.map(describe).buffered(64).collect().await;
        let mut all: Vec<_> = all.into_iter().filter_map(Result::transpose).collect::<Result<_>>()?;
        all.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(all)
    }
}

impl Node {
    /// It keeps its id from one start to the next, since its paused sandboxes and its receipts have that in theirs.
    pub async fn join(cluster: Arc<Cluster>, home: &Home) -> Result<Arc<Node>> {
        let (path, mut tag) = (home.dir().join("node-id"), [0; 4]);
        home.write_once(&path, &hex::encode(random::<4>()))?;
        let id = std::fs::read_to_string(&path)?.trim().to_owned();
        hex::decode_to_slice(&id, &mut tag)
            .ok()
            .with_context(|| format!("{} is damaged; remove it", path.display()))?;
        cluster.found().await?;
        cluster.board.catch_up().await?;
        let node = Arc::new(Node {
            cluster,
            id,
            process: hex::encode(random::<8>()),
            tunnels: Tunnels::default(),
            up: Mutex::default(),
        });
        ensure!(
            node.ask::<String>(&node.id, &Question::IsThere).await.is_none(),
            "the node {} is running with the same id; give this one a FLASHPAN_HOME of its own, or if that is a copy, remove {}",
            quote(&node.cluster.name_of(&node.id).unwrap_or_default()),
            path.display()
        );
        flashpan_audit::mark_ids(tag);
        tokio::spawn(Arc::clone(&node.cluster).follow_board());
        Ok(node)
    }

    pub fn is_draining(&self) -> bool {
        self.cluster.is_draining(&self.id)
    }

    /// With this one. While NATS cannot be asked, they are those that were last known.
    pub async fn up(&self) -> Arc<[String]> {
        let is_stale = {
            let read = &mut lock(&self.up).1;
            let is_stale = read.is_none_or(|at| at.elapsed() > BEAT);
            is_stale.then(|| *read = Some(Instant::now())).is_some()
        };
        if is_stale
            && self.cluster.is_connected()
            && let Ok(Ok(mut nodes)) = tokio::time::timeout(BEAT, self.cluster.alive.keys("*")).await
        {
            // A NATS that is full may refuse every report, and someone must still clear it up.
            if let Err(at) = nodes.binary_search(&self.id) {
                nodes.insert(at, self.id.clone());
            }
            lock(&self.up).0 = nodes.into();
        }
        Arc::clone(&lock(&self.up).0)
    }

    pub async fn peers(&self) -> Vec<String> {
        self.up().await.iter().filter(|node| **node != self.id).cloned().collect()
    }

    pub async fn report(&self, report: &Report) -> Result<()> {
        let cluster = &self.cluster;
        cluster.alive.put(&self.id, report, None).await?;
        if cluster.name_of(&self.id).as_ref() != Some(&cluster.name) {
            cluster.post(&format!("node.{}", self.id), &Member { name: cluster.name.clone() }, None).await?;
        }
        Ok(())
    }

    /// Until `measure` has nothing to say. A change on the board may be a node that has joined.
    pub async fn keep_reporting(self: Arc<Self>, measure: impl Fn() -> Option<Report>) {
        let (mut complaint, mut members) = (Complaint::default(), 0);
        let mut changes = self.cluster.board.changes();
        while let Some(report) = measure() {
            complaint.about("reporting to NATS", self.report(&report).await);
            let next = tokio::time::Instant::now() + BEAT;
            while let Ok(Ok(())) = tokio::time::timeout_at(next, changes.changed()).await {
                let now = self.cluster.board.below("node.").len();
                (std::mem::replace(&mut members, now) != now).then(|| lock(&self.up).1 = None);
            }
        }
    }

    /// So that the others need not wait to find out.
    pub async fn leave(&self) {
        drop(tokio::time::timeout(Duration::from_secs(2), self.cluster.alive.remove(&self.id)).await);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_charges_of_a_node_that_goes_are_moved() {
        let nodes = ["a", "b", "c"].map(String::from);
        let moves =
            (0..300).map(|what| [&nodes[..], &nodes[..2]].map(|up| choose(up, &what.to_string()).unwrap()));
        let moved: Vec<_> = moves.filter(|[before, after]| before != after).collect();
        assert!((70..130).contains(&moved.len()) && moved.iter().all(|[before, _]| *before == "c"));
    }
}
