//! Connects to NATS, and keeps the cache of the shared state current.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result};
use async_nats::jetstream;
use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use serde::Serialize;

use crate::blob_store::BlobStore;
use crate::cipher::MessageCipher;
use crate::heartbeat::HEARTBEAT_INTERVAL;
use crate::kv::KvStream;
use crate::layout::{SHARD_COUNT, Shard};
use crate::settings::ClusterSettings;
use crate::shared_state::SharedState;
use crate::throttled_log::ThrottledLog;

/// A message on this subject makes every node read the shared state early. Nodes also poll, so it may be lost.
const CHANGE_HINT_SUBJECT: &str = "flashpan.nudge";

/// A `Cluster` is a connection to the cluster, for a node or for a command.
#[derive(Debug)]
pub struct Cluster {
    pub(crate) client: async_nats::Client,
    pub(crate) jetstream: jetstream::Context,
    pub(crate) cipher: MessageCipher,
    pub(crate) shared: SharedState,
    /// This stream holds each node's last load report, by node id, until the report expires.
    pub(crate) heartbeats: KvStream,
    /// This stream holds each job's record, and the idempotency keys that lead to those records.
    pub(crate) job_records: KvStream,
    pub(crate) shards: [Shard; SHARD_COUNT],
    pub(crate) image_blobs: BlobStore,
    /// All jobs together may take this much in NATS, not counting replicas.
    pub(crate) job_storage_bytes: u64,
    /// JetStream keeps this many copies of each stream.
    pub(crate) replicas: usize,
    /// A node that is silent for this long counts as lost, and its work goes to others.
    pub(crate) node_timeout: Duration,
    /// This server is listed under this name.
    pub(crate) node_name: String,
}

impl Cluster {
    /// Connects to NATS. The server's own `api_key` is the cluster's secret unless the settings give another.
    pub fn connect<'a>(
        settings: &'a ClusterSettings,
        api_key: Option<String>,
    ) -> BoxFuture<'a, Result<Arc<Cluster>>> {
        Box::pin(async move {
            let secret = settings.secret()?.or(api_key);
            let secret = secret.context("the cluster's secret is not known; set FLASHPAN_CLUSTER_SECRET or FLASHPAN_API_KEY as its nodes have it")?;
            let client = settings.connect().await?;
            let cipher = MessageCipher::new(secret.as_bytes());
            let jetstream =
                jetstream::ContextBuilder::new().timeout(settings.node_timeout()).build(client.clone());
            let default_replicas = if client.server_info().cluster.is_some() { 3 } else { 1 };
            let stream = |path: &str| KvStream::new(&jetstream, &cipher, path);
            Ok(Arc::new(Cluster {
                shards: std::array::from_fn(|number| Shard {
                    data: stream(&format!("data.{number}")).with_direct_reads(),
                    queue: stream(&format!("queue.{number}")).with_direct_reads(),
                }),
                image_blobs: BlobStore::new(&stream("shared"), "flashpan-images"),
                job_storage_bytes: settings.job_storage_bytes(),
                shared: SharedState::new(stream("shared")),
                heartbeats: stream("alive"),
                job_records: stream("jobs"),
                replicas: settings.replicas.unwrap_or(default_replicas),
                node_timeout: settings.node_timeout(),
                node_name: settings.node_name(),
                client,
                jetstream,
                cipher,
            }))
        })
    }

    /// Returns whether the connection to NATS is up at this moment.
    pub fn is_connected(&self) -> bool {
        self.client.connection_state() == async_nats::connection::State::Connected
    }

    /// Returns how many times this process has connected to NATS. A change means that NATS may have restarted.
    pub(crate) fn connection_count(&self) -> u64 {
        self.client.statistics().connects.load(Ordering::Relaxed)
    }

    /// Returns the traffic with NATS as `[[messages sent, messages received], [bytes sent, bytes received]]`.
    pub fn traffic(&self) -> [[u64; 2]; 2] {
        let counts = self.client.statistics();
        [[&counts.out_messages, &counts.in_messages], [&counts.out_bytes, &counts.in_bytes]]
            .map(|pair| pair.map(|count| count.load(Ordering::Relaxed)))
    }

    /// Writes to the shared state as [`KvStream::put`] does, tells the other nodes, and updates this node's cache.
    pub(crate) async fn put_shared(
        &self,
        key: &str,
        value: &impl Serialize,
        expected_revision: Option<u64>,
    ) -> Result<bool> {
        let is_stored = self.shared.kv.put(key, value, expected_revision).await?;
        self.client.publish(CHANGE_HINT_SUBJECT, Default::default()).await?;
        self.shared.catch_up().await?;
        Ok(is_stored)
    }

    /// Keeps the cache of the shared state current for as long as the process runs.
    pub(crate) async fn follow_shared_state(self: Arc<Self>) -> Result<()> {
        let mut hints = self.client.subscribe(CHANGE_HINT_SUBJECT).await?;
        let mut log = ThrottledLog::default();
        let mut seen_connections = 1;
        let mut needs_reload = false;
        // This task is apart, so that a shard without a leader holds up no revocation.
        let mut restoring = tokio::task::JoinSet::new();
        loop {
            let _ = tokio::time::timeout(HEARTBEAT_INTERVAL, hints.next()).await;
            let connections = self.connection_count();
            needs_reload |= connections != seen_connections;
            seen_connections = connections;
            let refresh = async {
                // NATS may have come back empty, and the nodes must then see that their keys and images are missing.
                if needs_reload {
                    self.create_control_streams().await?;
                    restoring.shutdown().await;
                    restoring.spawn(Arc::clone(&self).restore_bulk_streams());
                    self.shared.reload().await?;
                }
                self.shared.catch_up().await
            };
            needs_reload = log.ok_or_warn("reading from NATS", refresh.await).is_none();
        }
    }
}
