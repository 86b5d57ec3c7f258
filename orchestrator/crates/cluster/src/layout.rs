//! Creates the cluster's streams, and keeps the version of their layout.
//!
//! Before version 2.12, NATS creates a stream only while all its servers are up. So every stream is created when the first
//! node joins, and none afterwards.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use async_nats::jetstream::stream::{self, RetentionPolicy};
use flashpan_host::scaled_timeout;
use serde::{Deserialize, Serialize};

use crate::cipher::DecryptError;
use crate::cluster::Cluster;
use crate::heartbeat::HEARTBEAT_INTERVAL;
use crate::kv::{KvStream, NEW_KEY};
use crate::throttled_log::ThrottledLog;

/// This version covers everything that is stored in NATS or sent between nodes. Version 1 had streams for each job.
const FORMAT_VERSION: u32 = 2;
/// The shared state holds the [`FormatVersion`] under this key.
const FORMAT_VERSION_KEY: &str = "charter";
/// Jobs are spread over this many shards, so that every NATS server leads some streams. It is part of the format.
pub const SHARD_COUNT: usize = 4;
/// This is longer than NATS takes to elect a leader.
const ELECTION_SECONDS: u32 = 30;
const ADVICE: &str =
    "start nats-server with `--jetstream`, and with as many servers up as `cluster.replicas`";

/// A `FormatVersion` is stored by a cluster's first node. Decrypting it also proves that a node has the right secret.
#[derive(Debug, Serialize, Deserialize)]
pub struct FormatVersion {
    version: u32,
}

/// A `Shard` is the two streams that hold some of the cluster's jobs.
#[derive(Debug)]
pub struct Shard {
    pub data: KvStream,
    pub queue: KvStream,
}

/// Repeats a request that may be made twice, until it succeeds or an election would be over.
pub async fn retry_during_election<T, E, F>(request: impl Fn() -> F) -> Result<T, E>
where
    F: Future<Output = Result<T, E>>,
{
    let deadline = Instant::now() + scaled_timeout(ELECTION_SECONDS);
    loop {
        match request().await {
            Err(_) if Instant::now() < deadline => {}
            result => return result,
        }
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
}

impl Cluster {
    /// Returns the shard of the job with this id, whose last digit is random.
    pub(crate) fn shard_of(&self, job_id: &str) -> &Shard {
        let digit = job_id.chars().next_back().and_then(|digit| digit.to_digit(16)).unwrap_or(0);
        &self.shards[digit as usize % SHARD_COUNT]
    }

    /// Creates a stream unless it exists, and gives it more replicas if it has fewer than `config` asks for.
    async fn ensure_stream(&self, config: stream::Config) -> Result<()> {
        let num_replicas = config.num_replicas;
        let created = self.jetstream.get_or_create_stream(config).await;
        let stream = created.map_err(|error| anyhow!("JetStream cannot be used: {error}; {ADVICE}"))?;
        let current = &stream.cached_info().config;
        if current.num_replicas < num_replicas
            && let Err(error) =
                self.jetstream.update_stream(stream::Config { num_replicas, ..current.clone() }).await
        {
            tracing::warn!("{} still has fewer than {num_replicas} replicas: {error}", current.name);
        }
        Ok(())
    }

    /// Creates the streams that nodes need to find each other and their keys, unless another node has created them.
    pub(crate) async fn create_control_streams(&self) -> Result<()> {
        let config =
            |kv: &KvStream| stream::Config { max_messages_per_subject: 1, ..kv.config(self.replicas) };
        for kv in [&self.shared.kv, &self.job_records] {
            self.ensure_stream(config(kv)).await?;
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

    /// Creates the streams of jobs and images, unless another node has created them.
    pub(crate) async fn create_bulk_streams(&self) -> Result<()> {
        let mut configs = vec![self.image_blobs.kv.config(self.replicas)];
        for Shard { data, queue } in &self.shards {
            configs.push(data.config(self.replicas));
            configs.push(stream::Config {
                retention: RetentionPolicy::WorkQueue,
                ..queue.config(self.replicas)
            });
        }
        for config in configs {
            retry_during_election(|| self.ensure_stream(config.clone())).await?;
        }
        Ok(())
    }

    /// Creates those streams again in case NATS has come back empty, however long that takes.
    pub(crate) async fn restore_bulk_streams(self: Arc<Self>) {
        let mut log = ThrottledLog::default();
        while log.ok_or_warn("checking NATS's streams", self.create_bulk_streams().await).is_none() {}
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

    /// Raises the cluster's version to this one, which keeps older nodes out. It fails while such a node is up.
    pub(crate) async fn raise_format_version(&self) -> Result<()> {
        while let Some(revision) = self.wait_for_older_nodes().await? {
            let version = FormatVersion { version: FORMAT_VERSION };
            self.shared.kv.put(FORMAT_VERSION_KEY, &version, Some(revision)).await?;
        }
        Ok(())
    }

    /// Fails if a node of an older version stays up. Returns the revision of the cluster's version, if that is older.
    pub(crate) async fn wait_for_older_nodes(&self) -> Result<Option<u64>> {
        // The heartbeat of a node that was killed must have time to expire.
        let deadline = Instant::now() + 2 * self.node_timeout;
        while let Some(stored) = self.shared.kv.get::<FormatVersion>(FORMAT_VERSION_KEY).await?
            && stored.value.version < FORMAT_VERSION
        {
            let Some(old_node) = self.heartbeats.keys("*").await?.pop() else {
                return Ok(Some(stored.revision));
            };
            ensure!(
                Instant::now() < deadline,
                "the node {} runs an older Flashpan; stop every node, and then start them with this version",
                self.name_of_node(&old_node).unwrap_or(old_node)
            );
            tokio::time::sleep(HEARTBEAT_INTERVAL).await;
        }
        Ok(None)
    }
}
