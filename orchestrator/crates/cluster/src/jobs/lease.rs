//! Holds a sample that this node has pulled, until JetStream is told what became of it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::Result;
use async_nats::jetstream::{AckKind, Message};
use tokio::time::{Instant, sleep, sleep_until};

use super::active::ActiveJob;
use super::messages::SampleResult;
use super::service::ClusterJobs;
use crate::heartbeat::HEARTBEAT_INTERVAL;

/// Results go to NATS together, this often, since waking it costs more than storing one.
const FLUSH_INTERVAL: Duration = Duration::from_millis(50);

/// A `SampleLease` is a sample's unacknowledged message. JetStream redelivers it if the lease is not renewed.
#[derive(Debug)]
pub struct SampleLease {
    jobs: Arc<ClusterJobs>,
    job: Arc<ActiveJob>,
    message: Message,
    is_suspect: AtomicBool,
}

impl SampleLease {
    /// Takes a pulled message, and counts it against the node and the job until the lease is dropped.
    pub fn new(jobs: &Arc<ClusterJobs>, job: &Arc<ActiveJob>, message: Message) -> SampleLease {
        jobs.lease_count.fetch_add(1, Ordering::Relaxed);
        job.lease_count.fetch_add(1, Ordering::Relaxed);
        let is_suspect = message.info().is_ok_and(|info| info.delivered > 1).into();
        SampleLease { jobs: Arc::clone(jobs), job: Arc::clone(job), message, is_suspect }
    }

    /// Returns whether the sample may have killed a node. That is so for any that has been delivered before.
    pub fn is_suspect(&self) -> bool {
        self.is_suspect.load(Ordering::Relaxed)
    }

    /// Notes that the sample's last node handed it back, and so was not killed by it.
    pub fn clear_suspicion(&self) {
        self.is_suspect.store(false, Ordering::Relaxed);
    }

    /// Keeps the sample from other nodes for as long as `is_wanted` returns true.
    pub async fn renew_while(&self, is_wanted: impl Fn() -> bool) {
        while is_wanted() {
            sleep(HEARTBEAT_INTERVAL).await;
            let _ = self.message.ack_with(AckKind::Progress).await;
        }
    }

    /// Removes the sample from the queue. Its result must have been stored.
    pub async fn ack(self) -> Result<()> {
        self.message.ack_with(AckKind::Ack).await.map_err(anyhow::Error::from_boxed)
    }

    /// Returns the sample to the queue, for redelivery at once.
    pub async fn nak(self) -> Result<()> {
        self.message.ack_with(AckKind::Nak(None)).await.map_err(anyhow::Error::from_boxed)
    }

    /// Stores `result` at the next flush and then acknowledges the sample, while the worker goes on.
    pub fn complete_in_background(self, result: SampleResult) {
        tokio::spawn(async move {
            let mut ended = self.job.has_ended.subscribe();
            let mut stopping = self.jobs.stopping.subscribe();
            let store = async {
                sleep_until(next_flush()).await;
                self.job.streams.store_result(&result).await;
            };
            let shutdown_deadline = async {
                let _ = stopping.wait_for(|is_stopping| *is_stopping).await;
                sleep(HEARTBEAT_INTERVAL).await;
            };
            let is_stored = tokio::select! {
                () = store => true,
                () = shutdown_deadline => false,
                () = self.renew_while(|| true) => false,
                _ = ended.wait_for(|has_ended| *has_ended) => return,
            };
            // If the acknowledgement is lost, the sample is redelivered and is then found to have its result.
            let _ = if is_stored { self.ack().await } else { self.nak().await };
        });
    }
}

impl Drop for SampleLease {
    fn drop(&mut self) {
        self.jobs.lease_count.fetch_sub(1, Ordering::Relaxed);
        self.job.lease_count.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Returns the time of the next flush, which is the same for every worker.
fn next_flush() -> Instant {
    static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
    *EPOCH + FLUSH_INTERVAL.mul_f64(EPOCH.elapsed().div_duration_f64(FLUSH_INTERVAL).ceil())
}
