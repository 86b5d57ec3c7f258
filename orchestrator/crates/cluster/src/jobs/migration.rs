//! Moves the jobs of format 1, which had two streams and an object store each, into the shards.
//!
//! A job is copied, its record is then switched by a compare-and-swap, and only then are its old streams deleted. Copying
//! again adds nothing but queued samples, of which only the first result counts. So a node may die at any point, and the
//! next one goes on. No node serves until every job has moved.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use async_nats::jetstream::message::StreamMessage;
use flashpan_eval::JobState;
use flashpan_host::progress::notice;
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::messages::{QueuedSample, SampleResult, TextPayload};
use super::record::{ALL_RECORDS, ClusterJob, job_id_of};
use super::space::{JobSpace, expected_bytes};
use super::streams::{JobStreams, SAMPLE_KEY, scores_key};
use crate::blob_store::BlobStore;
use crate::cluster::Cluster;
use crate::heartbeat::HEARTBEAT_INTERVAL;
use crate::kv::{KvEntry, KvStream, NEW_KEY};
use crate::scan::Scan;

/// The node that is moving jobs renews this key among the heartbeats, so that the others wait and do not repeat its work.
const LEASE_KEY: &str = "lease.migration";
const MAX_CONCURRENT_JOBS: usize = 4;

/// An `OldJob` is a handle to a job's streams in format 1, and to its new place.
struct OldJob {
    cluster: Arc<Cluster>,
    data: KvStream,
    queue: KvStream,
    texts: BlobStore,
    target: JobStreams,
    /// This is held while a large text is copied, which may take 256 MiB.
    large_text_lock: tokio::sync::Mutex<()>,
}

/// Returns once no job is left in format 1, whether this node or another has moved them.
pub async fn migrate_jobs(cluster: &Arc<Cluster>) -> Result<()> {
    while let ids = old_job_ids(cluster).await?
        && !ids.is_empty()
    {
        if !cluster.heartbeats.put(LEASE_KEY, &(), Some(NEW_KEY)).await? {
            tokio::time::sleep(HEARTBEAT_INTERVAL).await;
            continue;
        }
        notice(&format!("moving {} jobs in NATS to this version's streams", ids.len()));
        let moved = tokio::select! {
            moved = migrate_all(cluster, ids) => moved,
            failed = renew_lease(cluster) => failed,
        };
        let released = cluster.heartbeats.remove(LEASE_KEY).await;
        moved.and(released).context(
            "moving the cluster's jobs, none of which is lost; see that NATS is up and has room, and start this node again",
        )?;
    }
    Ok(())
}

async fn renew_lease(cluster: &Cluster) -> Result<()> {
    loop {
        tokio::time::sleep(HEARTBEAT_INTERVAL).await;
        cluster.heartbeats.put(LEASE_KEY, &(), None).await?;
    }
}

/// A job's data stream is created first and deleted last, so it stands for the job.
async fn old_job_ids(cluster: &Cluster) -> Result<BTreeSet<String>> {
    let names: Vec<_> = cluster.jetstream.stream_names().try_collect().await?;
    let ids = names.iter().filter_map(|name| name.strip_prefix("FLASHPAN_JOB_"));
    Ok(ids.filter(|id| flashpan_audit::is_id(id)).map(str::to_lowercase).collect())
}

async fn migrate_all(cluster: &Arc<Cluster>, ids: BTreeSet<String>) -> Result<()> {
    let keys = cluster.job_records.keys(ALL_RECORDS).await?;
    let record_keys: HashMap<_, _> = keys.into_iter().map(|key| (job_id_of(&key).to_owned(), key)).collect();
    let migrate = |id: String| {
        let record_key = record_keys.get(&id).cloned();
        let old = OldJob::new(cluster, &id);
        async move { old.migrate(record_key).await.with_context(|| format!("job {id}")) }
    };
    futures_util::stream::iter(ids).map(migrate).buffer_unordered(MAX_CONCURRENT_JOBS).try_collect().await
}

impl OldJob {
    fn new(cluster: &Arc<Cluster>, id: &str) -> OldJob {
        let stream = |path: String| KvStream::new(&cluster.jetstream, &cluster.cipher, &path);
        OldJob {
            cluster: Arc::clone(cluster),
            data: stream(format!("job.{id}")).with_direct_reads(),
            queue: stream(format!("work.{id}")),
            texts: BlobStore::new(&cluster.job_records, &format!("flashpan-{id}")),
            target: JobStreams::new(cluster, id),
            large_text_lock: Default::default(),
        }
    }

    /// Moves the job. Streams without a record are of a job that was deleted, or was never accepted.
    async fn migrate(&self, record_key: Option<String>) -> Result<()> {
        let records = &self.cluster.job_records;
        if let Some(key) = record_key
            && let Some(mut job @ ClusterJob { .. }) = records.get(&key).await?
            && job.value.space.is_none()
        {
            self.copy(&mut job).await?;
            let is_switched = records.put(&key, &job.value, Some(job.revision)).await?;
            ensure!(is_switched, "another node has changed it meanwhile");
        }
        self.queue.delete_stream().await?;
        self.texts.kv.delete_stream().await?;
        self.data.delete_stream().await
    }

    /// Copies the job, and changes `job` to describe the copy.
    async fn copy(&self, job: &mut ClusterJob) -> Result<()> {
        let is_running = job.value.record.state == JobState::Running;
        self.target.mark_start().await?;

        // A result that came after its job's end was never shown.
        let last_result = if is_running { u64::MAX } else { job.value.counted_revision };
        let mut problem_bytes = 0;
        let mut other_bytes = 0;
        let mut data = Scan::after(&self.data, ">", 0).await?;
        while let Some(batch) = data.next_batch().await? {
            let copies =
                try_join_all(batch.iter().map(|message| self.copy_message(message, last_result))).await?;
            for (message, bytes) in batch.iter().zip(copies) {
                let is_problem = message.subject.contains(".problem.");
                *(if is_problem { &mut problem_bytes } else { &mut other_bytes }) += bytes;
            }
        }
        let old_scores = self.data.get(&scores_key(job.value.counted_revision)).await?;
        job.value.counted_revision = self.target.data.last_revision().await?;
        if is_running {
            other_bytes += self.copy_queue().await?;
        } else if let Some(scores) = old_scores {
            let scores = self.copy_text(scores.value).await?;
            self.target.data.put(&scores_key(job.value.counted_revision), &scores, Some(NEW_KEY)).await?;
        }

        let reserved_bytes = problem_bytes + other_bytes;
        job.value.space = Some(JobSpace { problem_bytes, reserved_bytes });
        self.cluster.set_space(&job.key, Some(reserved_bytes)).await
    }

    /// Copies one message of the data stream, and returns its size. No node could read one that does not decrypt.
    async fn copy_message(&self, message: &StreamMessage, last_result: u64) -> Result<u64> {
        let Ok(KvEntry { key, value, .. }) = self.data.decode::<Value>(message) else { return Ok(0) };
        let target = &self.target.data;
        match key.split('.').next() {
            Some("options" | "problem") => {
                let text = self.copy_text(parse(value)?).await?;
                target.put(&key, &text, Some(NEW_KEY)).await?;
                Ok(text.bytes())
            }
            Some("result") if message.sequence <= last_result => {
                let mut result: SampleResult = parse(value)?;
                result.row = self.copy_text(result.row).await?;
                target.put(&key, &result, Some(NEW_KEY)).await?;
                Ok(result.row.bytes())
            }
            // The rest are attempts, which are counted afresh, and scores, which are copied last.
            _ => Ok(0),
        }
    }

    /// Copies the samples that have no result, and returns the space that they need.
    async fn copy_queue(&self) -> Result<u64> {
        self.target.create_consumer().await?;
        let mut bytes = 0;
        let mut samples = Scan::after(&self.queue, SAMPLE_KEY, 0).await?;
        while let Some(batch) = samples.next_batch().await? {
            let copies = try_join_all(batch.iter().map(|message| self.copy_sample(message))).await?;
            bytes += copies.into_iter().sum::<u64>();
        }
        Ok(bytes)
    }

    async fn copy_sample(&self, message: &StreamMessage) -> Result<u64> {
        let Ok(KvEntry { value: mut queued, .. }) = self.queue.decode::<QueuedSample>(message) else {
            return Ok(0);
        };
        queued.sample = self.copy_text(queued.sample).await?;
        self.target.queue.put(SAMPLE_KEY, &queued, None).await?;
        Ok(expected_bytes(queued.sample.bytes(), 1))
    }

    /// Moves a text from the job's object store into chunks. One that NATS has lost stays as it is, and reads as lost.
    async fn copy_text(&self, payload: TextPayload) -> Result<TextPayload> {
        let TextPayload::Object(name) = &payload else { return Ok(payload) };
        let _only_one = self.large_text_lock.lock().await;
        let mut encrypted = Vec::new();
        if self.texts.kv.info().await?.is_none() || !self.texts.read(name, &mut encrypted, u64::MAX).await? {
            return Ok(payload);
        }
        match self.cluster.cipher.decrypt(name, &encrypted) {
            Ok(text) => self.target.make_named_payload(name, &String::from_utf8(text)?).await,
            Err(_) => Ok(payload),
        }
    }
}

fn parse<T: DeserializeOwned>(value: Value) -> Result<T> {
    Ok(serde_json::from_value(value)?)
}
