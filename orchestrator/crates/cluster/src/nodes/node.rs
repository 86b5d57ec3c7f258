//! Joins this server to the cluster, sends its heartbeats, and tracks which other nodes are up.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use async_nats::Request;
use flashpan_host::store::home::Home;
use flashpan_host::{lock, random, scaled_timeout};
use flashpan_types::policy::quote;
use futures_util::future::BoxFuture;
use serde::de::DeserializeOwned;
use tokio::time::{timeout, timeout_at};

use super::membership::LoadReport;
use super::tunnel_registry::TunnelRegistry;
use crate::cluster::Cluster;
use crate::heartbeat::HEARTBEAT_INTERVAL;
use crate::jobs::migrate_jobs;
use crate::queries::NodeQuery;
use crate::replication::migrate_templates;
use crate::throttled_log::ThrottledLog;

/// A `Node` is this server as a member of the cluster.
#[derive(Debug)]
pub struct Node {
    pub cluster: Arc<Cluster>,
    /// These eight hex digits are in the id of everything that the node creates, which is how other nodes find it.
    pub id: String,
    /// This random id is new at each start.
    pub process_id: String,
    pub(super) tunnels: TunnelRegistry,
    live_cache: Mutex<LiveNodeCache>,
}

#[derive(Debug, Default)]
struct LiveNodeCache {
    ids: Arc<[String]>,
    /// The last refresh began at this time. `None` forces the next one.
    refreshed_at: Option<Instant>,
}

impl LiveNodeCache {
    /// Returns whether the caller should refresh the cache, which one caller does in each heartbeat interval.
    fn claim_refresh(&mut self) -> bool {
        let is_stale = self.refreshed_at.is_none_or(|at| at.elapsed() > HEARTBEAT_INTERVAL);
        if is_stale {
            self.refreshed_at = Some(Instant::now());
        }
        is_stale
    }
}

/// Returns the subject on which a node takes queries.
pub(super) fn query_subject(node_id: &str) -> String {
    format!("flashpan.node.{node_id}.ask")
}

impl Node {
    /// Joins the cluster, and creates it if this is its first node.
    ///
    /// The node keeps its id from one start to the next, since the ids of its paused sandboxes and receipts contain it.
    pub fn join<'a>(cluster: Arc<Cluster>, home: &'a Home) -> BoxFuture<'a, Result<Arc<Node>>> {
        Box::pin(async move {
            let id_path = home.dir().join("node-id");
            home.write_once(&id_path, &hex::encode(random::<4>()))?;
            let id = std::fs::read_to_string(&id_path)?.trim().to_owned();
            let mut id_bytes = [0; 4];
            hex::decode_to_slice(&id, &mut id_bytes)
                .ok()
                .with_context(|| format!("{} is damaged; remove it", id_path.display()))?;
            cluster.create_control_streams().await?;
            cluster.shared.catch_up().await?;
            // An older node could not store images in the bucket that this version creates.
            cluster.wait_for_older_nodes().await?;
            cluster.create_bulk_streams().await?;
            cluster.raise_format_version().await?;
            migrate_jobs(&cluster).await?;
            cluster.shared.catch_up().await?;
            migrate_templates(&cluster).await?;
            let node = Arc::new(Node {
                cluster,
                id,
                process_id: hex::encode(random::<8>()),
                tunnels: TunnelRegistry::default(),
                live_cache: Mutex::default(),
            });
            ensure!(
                node.query::<String>(&node.id, &NodeQuery::Ping).await.is_none(),
                "the node {} is running with the same id; give this one a FLASHPAN_HOME of its own, or if that is a copy, remove {}",
                quote(&node.cluster.name_of_node(&node.id).unwrap_or_default()),
                id_path.display()
            );
            flashpan_audit::set_node_id(id_bytes);
            tokio::spawn(Arc::clone(&node.cluster).follow_shared_state());
            Ok(node)
        })
    }

    /// Returns whether this node has been told to take no new work.
    pub fn is_draining(&self) -> bool {
        self.cluster.is_draining(&self.id)
    }

    /// Sends `query` to one node and returns its reply, or `None` if it did not answer.
    pub async fn query<T: DeserializeOwned>(&self, node_id: &str, query: &NodeQuery) -> Option<T> {
        let cluster = &self.cluster;
        if !cluster.is_connected() {
            return None;
        }
        let subject = query_subject(node_id);
        // The reply is encrypted for this nonce, so an old reply cannot be replayed.
        let nonce = hex::encode(random::<12>());
        let payload = cluster.cipher.encrypt_json(&subject, &(&nonce, query));
        let time_limit = scaled_timeout(2);
        let request = Request::new().payload(payload).timeout(Some(time_limit));
        let reply = timeout(time_limit, cluster.client.send_request(subject, request)).await.ok()?.ok()?;
        cluster.cipher.decrypt_json(&nonce, &reply.payload).ok()
    }

    /// Returns the ids of the nodes that are up, this one included. While NATS is unreachable, the last list stands.
    pub async fn live_nodes(&self) -> Arc<[String]> {
        let should_refresh = lock(&self.live_cache).claim_refresh();
        if should_refresh
            && self.cluster.is_connected()
            && let Ok(Ok(mut ids)) = timeout(HEARTBEAT_INTERVAL, self.cluster.heartbeats.keys("*")).await
        {
            // A NATS that is full may refuse every heartbeat, and some node must still collect its garbage.
            if let Err(position) = ids.binary_search(&self.id) {
                ids.insert(position, self.id.clone());
            }
            lock(&self.live_cache).ids = ids.into();
        }
        Arc::clone(&lock(&self.live_cache).ids)
    }

    /// Returns the ids of the other nodes that are up.
    pub async fn peers(&self) -> Vec<String> {
        self.live_nodes().await.iter().filter(|id| **id != self.id).cloned().collect()
    }

    /// Publishes one heartbeat, and registers this node if the cluster does not list it.
    pub async fn send_heartbeat(&self, load: &LoadReport) -> Result<()> {
        self.cluster.heartbeats.put(&self.id, load, None).await?;
        self.cluster.register(&self.id).await
    }

    /// Publishes heartbeats until `measure_load` returns `None`.
    pub async fn run_heartbeats(self: Arc<Self>, measure_load: impl Fn() -> Option<LoadReport>) {
        let mut log = ThrottledLog::default();
        let mut known_registrations = 0;
        let mut changes = self.cluster.shared.subscribe();
        while let Some(load) = measure_load() {
            log.ok_or_warn("reporting to NATS", self.send_heartbeat(&load).await);
            let next_heartbeat = tokio::time::Instant::now() + HEARTBEAT_INTERVAL;
            // A change to the shared state may be a node that has joined, which the list of live nodes lacks.
            while let Ok(Ok(())) = timeout_at(next_heartbeat, changes.changed()).await {
                let registrations = self.cluster.registration_count();
                if registrations != known_registrations {
                    known_registrations = registrations;
                    lock(&self.live_cache).refreshed_at = None;
                }
            }
        }
    }

    /// Removes this node's heartbeat, so that the others need not wait for it to expire.
    pub async fn leave(&self) {
        let _ = timeout(Duration::from_secs(2), self.cluster.heartbeats.remove(&self.id)).await;
    }
}
