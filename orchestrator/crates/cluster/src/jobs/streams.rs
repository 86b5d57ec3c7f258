//! Stores one job's samples, problems and results in JetStream.
//!
//! A result's subject has its sample's index, and only the first message on that subject is accepted.

use std::sync::Arc;

use anyhow::Result;
use async_nats::jetstream::consumer::{PullConsumer, pull};
use async_nats::jetstream::object_store::GetErrorKind;
use async_nats::jetstream::stream::{self, RetentionPolicy};
use flashpan_eval::{JobOptions, JobStore, Row};
use futures_util::{StreamExt, TryStreamExt};
use serde::de::DeserializeOwned;
use tokio::io::AsyncReadExt;
use tokio::task::block_in_place;

use super::messages::{QueuedSample, SampleResult, TextPayload};
use crate::cluster::Cluster;
use crate::heartbeat::HEARTBEAT_INTERVAL;
use crate::kv::{KvStream, NEW_KEY};
use crate::throttled_log::ThrottledLog;

/// The workers of every node pull from the one durable consumer with this name.
const CONSUMER_NAME: &str = "workers";
const OPTIONS_KEY: &str = "options";
const MAX_INLINE_BYTES: usize = 256 << 10;
/// One operation has this many requests to JetStream under way at once.
pub const MAX_CONCURRENT_REQUESTS: usize = 64;

/// A `MissingJobData` error means that NATS no longer has a part of a job, so that no retry can help.
#[derive(Debug, thiserror::Error)]
#[error("NATS has lost the job's {0}; send the job again")]
pub struct MissingJobData(String);

/// `JobStreams` is a handle to the two streams and the object store of one job.
#[derive(Debug, Clone)]
pub struct JobStreams {
    cluster: Arc<Cluster>,
    /// This stream holds the options, the problems, the results, the attempts and the final scores.
    pub data: KvStream,
    /// This work queue holds the samples that have no result yet.
    pub queue: KvStream,
    /// The object store with this name holds the texts that are too large for a message.
    bucket: String,
}

/// Returns the key of each problem's scores, as they were counted up to `counted_revision`.
pub fn scores_key(counted_revision: u64) -> String {
    format!("tallies.{counted_revision}")
}

fn problem_key(number: u64) -> String {
    format!("problem.{number}")
}

fn result_key(index: u64) -> String {
    format!("result.{index}")
}

impl JobStreams {
    /// Returns a handle to the streams of the job with this id, which need not exist.
    pub fn new(cluster: &Arc<Cluster>, job_id: &str) -> JobStreams {
        JobStreams {
            cluster: Arc::clone(cluster),
            data: KvStream::new(&cluster.jetstream, &cluster.cipher, &format!("job.{job_id}")),
            queue: KvStream::new(&cluster.jetstream, &cluster.cipher, &format!("work.{job_id}")),
            bucket: format!("flashpan-{job_id}"),
        }
    }

    /// Creates the streams, and copies an uploaded job into them from `store`.
    pub async fn create(&self, store: &mut JobStore, options: &JobOptions) -> Result<()> {
        let Cluster { jetstream, replicas, node_timeout, .. } = &*self.cluster;
        jetstream.create_stream(stream::Config { allow_direct: true, ..self.data.config(*replicas) }).await?;
        let queue = stream::Config { retention: RetentionPolicy::WorkQueue, ..self.queue.config(*replicas) };
        let consumer = pull::Config {
            durable_name: Some(CONSUMER_NAME.into()),
            ack_wait: *node_timeout,
            max_ack_pending: -1,
            ..Default::default()
        };
        jetstream.create_stream(queue).await?.create_consumer(consumer).await?;
        self.put_text(OPTIONS_KEY, serde_json::to_string(options)?).await?;
        self.copy_problems(store).await?;
        self.enqueue_samples(store).await
    }

    async fn copy_problems(&self, store: &mut JobStore) -> Result<()> {
        let mut from = 0;
        while let page = block_in_place(|| store.problem_page(from))?
            && let Some((last, _)) = page.last()
        {
            from = last + 1;
            let put = |(number, text): (u64, String)| async move {
                self.put_text(&problem_key(number), text).await
            };
            futures_util::stream::iter(page)
                .map(put)
                .buffered(MAX_CONCURRENT_REQUESTS)
                .try_collect::<()>()
                .await?;
        }
        Ok(())
    }

    async fn enqueue_samples(&self, store: &mut JobStore) -> Result<()> {
        let mut from = 0;
        while let page = block_in_place(|| store.pending_sample_page(from))?
            && let Some(last) = page.last()
        {
            from = last.index + 1;
            let enqueue = |sample: flashpan_eval::StoredSample| async move {
                let queued = QueuedSample {
                    index: sample.index,
                    problem: sample.problem_id,
                    sample: self.make_payload(sample.row.to_string()).await?,
                };
                self.queue.put("sample", &queued, None).await?;
                anyhow::Ok(())
            };
            futures_util::stream::iter(page)
                .map(enqueue)
                .buffered(4 * MAX_CONCURRENT_REQUESTS)
                .try_collect::<()>()
                .await?;
        }
        Ok(())
    }

    /// Returns a payload for `text`, and uploads the text to the object store if it is too large for a message.
    pub async fn make_payload(&self, text: String) -> Result<TextPayload> {
        // Quoting the text as JSON may double its size.
        if text.len() <= MAX_INLINE_BYTES.min(self.cluster.client.max_payload() / 4) {
            return Ok(TextPayload::Inline(text));
        }
        let name = hex::encode(flashpan_host::random::<16>());
        let encrypted = flashpan_host::block_in_place_if_large(text.len(), || {
            self.cluster.cipher.encrypt(&name, text.into())
        });
        self.cluster.open_or_create_bucket(&self.bucket).await?.put(&*name, &mut &*encrypted).await?;
        Ok(TextPayload::Object(name))
    }

    /// Returns the text of `payload`, and downloads it if it is in the object store.
    pub async fn read_payload(&self, payload: TextPayload) -> Result<String> {
        let name = match payload {
            TextPayload::Inline(text) => return Ok(text),
            TextPayload::Object(name) => name,
        };
        let bucket = self.cluster.jetstream.get_object_store(&self.bucket).await?;
        let mut object = match bucket.get(&name).await {
            Err(error) if error.kind() == GetErrorKind::NotFound => {
                return Err(MissingJobData("large text".into()).into());
            }
            object => object?,
        };
        let mut encrypted = Vec::new();
        tokio::time::timeout(self.cluster.node_timeout * 8, object.read_to_end(&mut encrypted)).await??;
        let bytes = flashpan_host::block_in_place_if_large(encrypted.len(), || {
            self.cluster.cipher.decrypt(&name, &encrypted)
        })?;
        Ok(String::from_utf8(bytes)?)
    }

    /// Stores `text` under `key`, unless the key has a value already.
    pub async fn put_text(&self, key: &str, text: String) -> Result<()> {
        self.data.put(key, &self.make_payload(text).await?, Some(NEW_KEY)).await?;
        Ok(())
    }

    async fn get_text(&self, key: &str) -> Result<String> {
        let entry = self.data.get_immutable(key).await?.ok_or_else(|| MissingJobData(key.into()))?;
        self.read_payload(entry.value).await
    }

    /// Parses the text that [`JobStreams::put_text`] stored under `key`.
    pub async fn get_json<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        Ok(serde_json::from_str(&self.get_text(key).await?)?)
    }

    /// Returns the options with which the job was submitted.
    pub async fn options(&self) -> Result<JobOptions> {
        self.get_json(OPTIONS_KEY).await
    }

    /// Returns the row of the problem with this number, as text.
    pub async fn problem_text(&self, number: u64) -> Result<String> {
        self.get_text(&problem_key(number)).await
    }

    /// Returns the consumer from which workers pull the job's samples.
    pub async fn consumer(&self) -> Result<PullConsumer> {
        self.queue.stream().await?.get_consumer(CONSUMER_NAME).await.map_err(anyhow::Error::from_boxed)
    }

    /// Stores a result, unless its sample has one. The work is done already, so this retries until NATS answers.
    pub async fn store_result(&self, result: &SampleResult) {
        let key = result_key(result.index);
        let mut log = ThrottledLog::default();
        while log.ok_or_warn("storing a result", self.data.put(&key, result, Some(NEW_KEY)).await).is_none() {
            tokio::time::sleep(HEARTBEAT_INTERVAL).await;
        }
    }

    /// Returns whether the sample with this index has a result.
    pub async fn has_result(&self, index: u64) -> Result<bool> {
        Ok(self.data.get::<SampleResult>(&result_key(index)).await?.is_some())
    }

    /// Returns the row of a sample's result, or `None` if it has none or got it after `counted_revision`.
    pub async fn result_row(&self, index: u64, counted_revision: u64) -> Result<Option<Row>> {
        match self.data.get_immutable::<SampleResult>(&result_key(index)).await? {
            Some(entry) if entry.revision <= counted_revision => {
                Ok(Some(Row::parse(&self.read_payload(entry.value.row).await?)?))
            }
            _ => Ok(None),
        }
    }

    /// Deletes both streams and the object store.
    pub async fn delete(&self) -> Result<()> {
        self.queue.delete_stream().await?;
        // Most jobs have no object store.
        let _ = self.cluster.jetstream.delete_object_store(&self.bucket).await;
        self.data.delete_stream().await
    }
}
