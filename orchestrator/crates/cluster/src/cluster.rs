//! Connects to NATS, creates the cluster's streams, and keeps the cache of the shared state current.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use async_nats::jetstream::object_store::{self, ObjectStore};
use async_nats::jetstream::{self, stream};
use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};

use crate::cipher::{DecryptError, MessageCipher};
use crate::heartbeat::HEARTBEAT_INTERVAL;
use crate::kv::{KvStream, NEW_KEY};
use crate::settings::ClusterSettings;
use crate::shared_state::SharedState;
use crate::throttled_log::ThrottledLog;

/// This version covers everything that is stored in NATS or sent between nodes.
const FORMAT_VERSION: u32 = 1;
/// The shared state holds the [`FormatVersion`] under this key.
const FORMAT_VERSION_KEY: &str = "charter";
/// A message on this subject makes every node read the shared state early. Nodes also poll, so it may be lost.
const CHANGE_HINT_SUBJECT: &str = "flashpan.nudge";

/// A `FormatVersion` is stored by a cluster's first node. Decrypting it also proves that a node has the right secret.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct FormatVersion {
    version: u32,
}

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
            Ok(Arc::new(Cluster {
                shared: SharedState::new(KvStream::new(&jetstream, &cipher, "shared")),
                heartbeats: KvStream::new(&jetstream, &cipher, "alive"),
                job_records: KvStream::new(&jetstream, &cipher, "jobs"),
                replicas: settings.replicas.unwrap_or(default_replicas),
                node_timeout: settings.node_timeout(),
                node_name: settings.node_name(),
                client,
                jetstream,
                cipher,
            }))
        })
    }

    /// Creates the cluster's streams, unless another node has created them.
    pub(crate) async fn create_streams(&self) -> Result<()> {
        let advice = "start nats-server with `--jetstream`, and with as many servers as `cluster.replicas`";
        let config =
            |kv: &KvStream| stream::Config { max_messages_per_subject: 1, ..kv.config(self.replicas) };
        for kv in [&self.shared.kv, &self.job_records] {
            let created = self.jetstream.get_or_create_stream(config(kv)).await;
            created.map_err(|error| anyhow!("JetStream cannot be used: {error}; {advice}"))?;
        }
        let version = FormatVersion { version: FORMAT_VERSION };
        self.shared.kv.put(FORMAT_VERSION_KEY, &version, Some(NEW_KEY)).await?;
        self.check_compatible().await?;
        let heartbeats = stream::Config {
            max_age: self.node_timeout,
            duplicate_window: HEARTBEAT_INTERVAL,
            ..config(&self.heartbeats)
        };
        self.jetstream.create_or_update_stream(heartbeats).await?;
        Ok(())
    }

    /// Checks that the NATS account holds a cluster with this secret, in a format that this version can read.
    pub async fn check_compatible(&self) -> Result<()> {
        ensure!(
            self.shared.kv.info().await?.is_some(),
            "no node has used this NATS account; start one with `flashpan serve --nats URL`"
        );
        match self.shared.kv.get::<FormatVersion>(FORMAT_VERSION_KEY).await {
            Err(error) if error.is::<DecryptError>() => Err(anyhow!(
                "the cluster on this NATS account has another secret; give every node the same FLASHPAN_API_KEY, and the same FLASHPAN_CLUSTER_SECRET if any has one"
            )),
            stored => {
                let is_supported = stored?.is_none_or(|entry| entry.value.version <= FORMAT_VERSION);
                ensure!(is_supported, "the cluster is of a newer Flashpan; upgrade this one");
                Ok(())
            }
        }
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

    /// Opens the object store with this bucket name, and creates it if it does not exist.
    pub(crate) async fn open_or_create_bucket(&self, name: &str) -> Result<ObjectStore> {
        if let Ok(bucket) = self.jetstream.get_object_store(name).await {
            return Ok(bucket);
        }
        let config =
            object_store::Config { bucket: name.into(), num_replicas: self.replicas, ..Default::default() };
        Ok(self.jetstream.create_object_store(config).await?)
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
        loop {
            let _ = tokio::time::timeout(HEARTBEAT_INTERVAL, hints.next()).await;
            let connections = self.connection_count();
            needs_reload |= connections != seen_connections;
            seen_connections = connections;
            let refresh = async {
                // NATS may have come back empty, and the nodes must then see that their keys and images are missing.
                if needs_reload {
                    self.create_streams().await?;
                    self.shared.reload().await?;
                }
                self.shared.catch_up().await
            };
            needs_reload = log.ok_or_warn("reading from NATS", refresh.await).is_none();
        }
    }
}
