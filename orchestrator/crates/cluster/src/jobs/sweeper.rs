//! Removes jobs' messages in the background, since a large job has millions, and each takes a request.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use flashpan_host::lock;
use tokio::task::JoinHandle;
use tokio::time::sleep;

use super::record::StoredJob;
use super::streams::{JobStreams, scores_key};
use crate::cluster::Cluster;
use crate::heartbeat::HEARTBEAT_INTERVAL;

/// A node waits this long for another to end or remove a job. After that, the garbage collector does so.
const LATE_WRITE_TIMEOUT: Duration = Duration::from_secs(600);

/// A `Sweeper` runs this node's removals, each of them once at a time. The garbage collector repeats any that fails.
#[derive(Debug)]
pub struct Sweeper {
    cluster: Arc<Cluster>,
    under_way: Arc<Mutex<HashSet<String>>>,
}

impl Sweeper {
    /// Returns a sweeper that has nothing under way.
    pub fn new(cluster: &Arc<Cluster>) -> Sweeper {
        Sweeper { cluster: Arc::clone(cluster), under_way: Arc::default() }
    }

    fn spawn_once(
        &self,
        activity: String,
        removal: impl Future<Output = Result<()>> + Send + 'static,
    ) -> JoinHandle<()> {
        let under_way = Arc::clone(&self.under_way);
        tokio::spawn(async move {
            if !lock(&under_way).insert(activity.clone()) {
                return;
            }
            if let Err(error) = removal.await {
                tracing::warn!("{activity}: {error:#}");
            }
            lock(&under_way).remove(&activity);
        })
    }

    /// Starts to remove the queue of a job that has ended.
    pub fn remove_queue(&self, streams: JobStreams) {
        let activity = format!("removing the queue of job {}", streams.job_id);
        self.spawn_once(activity, async move { streams.remove_queue().await });
    }

    /// Starts to remove a job that has no record any more, and then gives its space back to its key.
    pub fn remove_job(
        &self,
        streams: JobStreams,
        record_key: String,
        counted_revision: Option<u64>,
    ) -> JoinHandle<()> {
        let cluster = Arc::clone(&self.cluster);
        self.spawn_once(format!("removing job {}", streams.job_id), async move {
            streams.remove(counted_revision).await?;
            cluster.set_space(&record_key, None).await
        })
    }

    /// Starts to remove whatever this node stored for a job after its end, as a node that was cut off does.
    pub fn remove_late_writes(&self, streams: JobStreams, record_key: String, start_revision: u64) {
        let cluster = Arc::clone(&self.cluster);
        tokio::spawn(async move {
            let deadline = Instant::now() + LATE_WRITE_TIMEOUT;
            while Instant::now() < deadline {
                sleep(HEARTBEAT_INTERVAL).await;
                if let Ok(Some(end)) =
                    last_kept_revision(&cluster, &streams, &record_key, start_revision).await
                    && streams.remove_data_after(end).await.is_ok()
                {
                    return;
                }
            }
        });
    }
}

/// Returns the revision after which the job needs nothing, or `None` while it is still being ended or removed.
async fn last_kept_revision(
    cluster: &Cluster,
    streams: &JobStreams,
    record_key: &str,
    start_revision: u64,
) -> Result<Option<u64>> {
    match cluster.job_records.get::<StoredJob>(record_key).await? {
        Some(job) if job.value.record.ended.is_none() => Ok(None),
        Some(job) => streams.data.revision_of(&scores_key(job.value.counted_revision)).await,
        None => Ok(streams.start_revision().await?.is_none().then_some(start_revision)),
    }
}
