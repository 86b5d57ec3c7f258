//! Many servers as one service. Queueing, replication and telling that a node is lost are JetStream's.
//!
//! ```text
//!   FLASHPAN_SHARED     keys, images, nodes and running jobs; every node follows it     board, mirror
//!   FLASHPAN_ALIVE      each node's load, which expires unless it is renewed            nodes
//!   FLASHPAN_JOBS       each job's record                                               jobs
//!   FLASHPAN_WORK_ID    one job's samples that have no result: a work queue             jobs
//!   FLASHPAN_JOB_ID     its problems and results                                        jobs
//!   flashpan.node.ID.>  questions and connections to one node, which are not stored     calls, tunnel
//! ```

#![forbid(unsafe_code)]

mod board;
pub mod calls;
#[cfg(test)]
mod golden_tests;
mod host;
mod images;
pub mod jobs;
mod keys;
mod mirror;
pub mod nodes;
mod seal;
mod settings;
mod table;
pub mod tunnel;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use async_nats::jetstream::{self, stream};
use serde::{Deserialize, Serialize};

use self::board::Board;
pub use self::host::Host;
pub use self::keys::await_spread;
pub use self::mirror::Mirror;
use self::seal::{Forged, Seal};
pub use self::settings::Settings;
use self::table::Table;

/// Of all that is stored in NATS, and said between nodes.
const VERSION: u32 = 1;
const CHARTER: &str = "charter";
/// How often a node shows that it, its work and its connections are alive.
const BEAT: Duration = Duration::from_secs(1);

#[derive(Debug, Serialize, Deserialize)]
struct Charter {
    version: u32,
}

/// A way into the cluster, for a node or a command.
#[derive(Debug)]
pub struct Cluster {
    client: async_nats::Client,
    jetstream: jetstream::Context,
    seal: Seal,
    board: Board,
    alive: Table,
    records: Table,
    replicas: usize,
    lost: Duration,
    name: String,
}

impl Cluster {
    /// `key` is the server's own, which is the secret unless the settings have another.
    pub async fn connect(settings: &Settings, key: Option<String>) -> Result<Arc<Cluster>> {
        let secret = settings.own_secret()?.or(key);
        let secret = secret.context("the cluster's secret is not known; set FLASHPAN_CLUSTER_SECRET or FLASHPAN_API_KEY as its nodes have it")?;
        let (client, seal) = (settings.connect().await?, Seal::new(secret.as_bytes()));
        let jetstream = jetstream::ContextBuilder::new().timeout(settings.lost()).build(client.clone());
        let [shared, alive, records] =
            ["shared", "alive", "jobs"].map(|path| Table::new(&jetstream, &seal, path));
        let replicas =
            settings.replicas.unwrap_or(if client.server_info().cluster.is_some() { 3 } else { 1 });
        let (board, lost, name) = (Board::new(shared), settings.lost(), settings.name());
        Ok(Arc::new(Cluster { client, jetstream, seal, board, alive, records, replicas, lost, name }))
    }

    /// Makes the streams, unless another node has.
    pub async fn found(&self) -> Result<()> {
        let cure = "start nats-server with `--jetstream`, and with as many servers as `cluster.replicas`";
        let config =
            |table: &Table| stream::Config { max_messages_per_subject: 1, ..table.config(self.replicas) };
        for table in [&self.board.table, &self.records] {
            let made = self.jetstream.get_or_create_stream(config(table)).await;
            made.map_err(|error| anyhow!("JetStream cannot be used: {error}; {cure}"))?;
        }
        self.board.table.put(CHARTER, &Charter { version: VERSION }, Some(0)).await?;
        self.check_charter().await?;
        let alive = stream::Config { max_age: self.lost, duplicate_window: BEAT, ..config(&self.alive) };
        Ok(self.jetstream.create_or_update_stream(alive).await.map(drop)?)
    }

    pub async fn check_charter(&self) -> Result<()> {
        ensure!(
            self.board.table.state().await?.is_some(),
            "no node has used this NATS account; start one with `flashpan serve --nats URL`"
        );
        match self.board.table.get(CHARTER).await {
            Err(error) if error.is::<Forged>() => Err(anyhow!(
                "the cluster on this NATS account has another secret; give every node the same FLASHPAN_API_KEY, and the same FLASHPAN_CLUSTER_SECRET if any has one"
            )),
            charter => {
                let is_known =
                    charter?.is_none_or(|charter: table::Entry<Charter>| charter.value.version <= VERSION);
                ensure!(is_known, "the cluster is of a newer Flashpan; upgrade this one");
                Ok(())
            }
        }
    }

    pub fn is_connected(&self) -> bool {
        self.client.connection_state() == async_nats::connection::State::Connected
    }

    /// How often it has connected.
    fn connections(&self) -> u64 {
        self.client.statistics().connects.load(std::sync::atomic::Ordering::Relaxed)
    }

    /// Messages and bytes, to NATS and from it.
    pub fn traffic(&self) -> [[u64; 2]; 2] {
        let counts = self.client.statistics();
        [[&counts.out_messages, &counts.in_messages], [&counts.out_bytes, &counts.in_bytes]]
            .map(|pair| pair.map(|count| count.load(std::sync::atomic::Ordering::Relaxed)))
    }
}

/// Logs a failure that repeats, once a minute.
#[derive(Debug, Default)]
struct Complaint(Option<std::time::Instant>);

impl Complaint {
    fn about<T>(&mut self, what: &str, outcome: Result<T>) -> Option<T> {
        if let Err(error) = &outcome
            && self.0.is_none_or(|at| at.elapsed() > Duration::from_secs(60))
        {
            self.0 = Some(std::time::Instant::now());
            tracing::warn!("{what}: {error:#}");
        }
        outcome.ok()
    }
}
