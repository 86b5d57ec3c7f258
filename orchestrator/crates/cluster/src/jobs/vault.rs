//! One job's streams. A result's subject has its sample's number, and JetStream takes only one message on it.

use std::sync::Arc;

use anyhow::Result;
use async_nats::jetstream::consumer::{PullConsumer, pull};
use async_nats::jetstream::object_store::GetErrorKind;
use async_nats::jetstream::stream::{self, RetentionPolicy};
use flashpan_eval::{JobOptions, Row, Store, Verdict};
use futures_util::{StreamExt, TryStreamExt};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;
use tokio::task::block_in_place;

use crate::table::Table;
use crate::{BEAT, Cluster, Complaint};

const WORKERS: &str = "workers";
const MAX_INLINE: usize = 256 << 10;
/// Requests to JetStream under way at once.
pub const AT_ONCE: usize = 64;

#[derive(Debug, thiserror::Error)]
#[error("NATS has lost the job's {0}; send the job again")]
pub struct Lost(String);

/// Text of any length.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Cargo {
    Text(String),
    /// Its name in the job's object store.
    Object(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Work {
    pub index: u64,
    pub problem: u64,
    pub sample: Cargo,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Graded {
    pub index: u64,
    pub problem: u64,
    pub verdict: Verdict,
    /// Why, if the host is at fault.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fault: Option<String>,
    pub row: Cargo,
}

#[derive(Debug, Clone)]
pub struct Vault {
    cluster: Arc<Cluster>,
    pub table: Table,
    pub queue: Table,
    bucket: String,
}

impl Vault {
    pub fn of(cluster: &Arc<Cluster>, id: &str) -> Vault {
        let [table, queue] = ["job", "work"]
            .map(|kind| Table::new(&cluster.jetstream, &cluster.seal, &format!("{kind}.{id}")));
        Vault { cluster: Arc::clone(cluster), table, queue, bucket: format!("flashpan-{id}") }
    }

    pub async fn pack(&self, text: String) -> Result<Cargo> {
        // Quoting may double it.
        if text.len() <= MAX_INLINE.min(self.cluster.client.max_payload() / 4) {
            return Ok(Cargo::Text(text));
        }
        let name = hex::encode(flashpan_host::random::<16>());
        let sealed = flashpan_host::sized(text.len(), || self.cluster.seal.close(&name, text.into()));
        self.cluster.bucket(&self.bucket).await?.put(&*name, &mut &*sealed).await?;
        Ok(Cargo::Object(name))
    }

    pub async fn unpack(&self, cargo: Cargo) -> Result<String> {
        let name = match cargo {
            Cargo::Text(text) => return Ok(text),
            Cargo::Object(name) => name,
        };
        let (bucket, mut sealed) = (self.cluster.jetstream.get_object_store(&self.bucket).await?, Vec::new());
        let mut object = match bucket.get(&name).await {
            Err(error) if error.kind() == GetErrorKind::NotFound => Err(Lost("large text".into()))?,
            object => object?,
        };
        tokio::time::timeout(self.cluster.lost * 8, object.read_to_end(&mut sealed)).await??;
        Ok(String::from_utf8(flashpan_host::sized(sealed.len(), || self.cluster.seal.open(&name, &sealed))?)?)
    }

    pub async fn keep(&self, key: &str, text: String) -> Result<()> {
        self.table.put(key, &self.pack(text).await?, Some(0)).await.map(drop)
    }

    pub async fn text(&self, key: &str) -> Result<String> {
        let entry = self.table.get_fixed(key).await?;
        self.unpack(entry.ok_or_else(|| Lost(key.into()))?.value).await
    }

    pub async fn value<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        Ok(serde_json::from_str(&self.text(key).await?)?)
    }

    pub async fn fill(&self, store: &mut Store, options: &JobOptions) -> Result<()> {
        let Cluster { jetstream, replicas, lost, .. } = &*self.cluster;
        jetstream
            .create_stream(stream::Config { allow_direct: true, ..self.table.config(*replicas) })
            .await?;
        let queue = stream::Config { retention: RetentionPolicy::WorkQueue, ..self.queue.config(*replicas) };
        let workers = pull::Config {
            durable_name: Some(WORKERS.into()),
            ack_wait: *lost,
            max_ack_pending: -1,
            ..Default::default()
        };
        jetstream.create_stream(queue).await?.create_consumer(workers).await?;
        self.keep("options", serde_json::to_string(options)?).await?;

        let mut from = 0;
        while let page = block_in_place(|| store.problems(from))?
            && let Some((last, _)) = page.last()
        {
            from = last + 1;
            let send =
                |(id, text): (u64, String)| async move { self.keep(&format!("problem.{id}"), text).await };
            futures_util::stream::iter(page).map(send).buffered(AT_ONCE).try_collect::<()>().await?;
        }
        from = 0;
        while let page = block_in_place(|| store.pending(from))?
            && let Some(last) = page.last()
        {
            from = last.index + 1;
            let send = |sample: flashpan_eval::Sample| async move {
                let work = Work {
                    index: sample.index,
                    problem: sample.problem,
                    sample: self.pack(sample.row.to_string()).await?,
                };
                self.queue.put("sample", &work, None).await.map(drop)
            };
            futures_util::stream::iter(page).map(send).buffered(4 * AT_ONCE).try_collect::<()>().await?;
        }
        Ok(())
    }

    pub async fn consumer(&self) -> Result<PullConsumer> {
        self.queue.stream().await?.get_consumer(WORKERS).await.map_err(anyhow::Error::from_boxed)
    }

    /// Of two for one sample, the first stands. The work is done, so it waits for NATS to come back.
    pub async fn record(&self, graded: &Graded) {
        let (key, mut complaint) = (format!("result.{}", graded.index), Complaint::default());
        while complaint.about("storing a result", self.table.put(&key, graded, Some(0)).await).is_none() {
            tokio::time::sleep(BEAT).await;
        }
    }

    pub async fn has_result(&self, index: u64) -> Result<bool> {
        Ok(self.table.get::<Graded>(&format!("result.{index}")).await?.is_some())
    }

    /// Unless it came after the revision that was `counted` last.
    pub async fn result(&self, index: u64, counted: u64) -> Result<Option<Row>> {
        match self.table.get_fixed::<Graded>(&format!("result.{index}")).await? {
            Some(entry) if entry.revision <= counted => {
                Ok(Some(Row::parse(&self.unpack(entry.value.row).await?)?))
            }
            _ => Ok(None),
        }
    }

    pub async fn destroy(&self) -> Result<()> {
        self.queue.destroy().await?;
        // Most jobs have none.
        drop(self.cluster.jetstream.delete_object_store(&self.bucket).await);
        self.table.destroy().await
    }
}
