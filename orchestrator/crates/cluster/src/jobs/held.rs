//! A sample that this node has pulled, until JetStream is told what became of it.

use std::sync::atomic::Ordering;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::Result;
use async_nats::jetstream::{AckKind, Message};
use tokio::time::{Instant, sleep, sleep_until};

use super::Jobs;
use super::roster::Active;
use super::vault::Graded;
use crate::BEAT;

/// Results go to NATS together, this often, since waking it costs more than storing one.
const FLUSH: Duration = Duration::from_millis(50);

#[derive(Debug)]
pub struct Held {
    jobs: Arc<Jobs>,
    job: Arc<Active>,
    message: Message,
}

impl Held {
    pub fn new(jobs: &Arc<Jobs>, message: Message, job: &Arc<Active>) -> Held {
        jobs.samples.fetch_add(1, Ordering::Relaxed);
        job.held.fetch_add(1, Ordering::Relaxed);
        Held { jobs: Arc::clone(jobs), job: Arc::clone(job), message }
    }

    pub fn has_come_round(&self) -> bool {
        self.message.info().is_ok_and(|info| info.delivered > 1)
    }

    /// Keeps it from other nodes for as long as `is_wanted`.
    pub async fn keep(&self, is_wanted: impl Fn() -> bool) {
        while is_wanted() {
            sleep(BEAT).await;
            drop(self.message.ack_with(AckKind::Progress).await);
        }
    }

    /// Without a result, it goes back to the queue.
    pub async fn release(self, has_result: bool) -> Result<()> {
        let answer = if has_result { AckKind::Ack } else { AckKind::Nak(None) };
        self.message.ack_with(answer).await.map_err(anyhow::Error::from_boxed)
    }

    /// Stores its result at the next flush, while its worker goes on.
    pub fn finish(self, graded: Graded) {
        tokio::spawn(async move {
            let (mut ending, mut stopping) =
                (self.job.has_ended.subscribe(), self.jobs.is_stopping.subscribe());
            let storing = async {
                sleep_until(next_flush()).await;
                self.job.vault.record(&graded).await;
            };
            let last_chance = async {
                drop(stopping.wait_for(|is_stopping| *is_stopping).await);
                sleep(BEAT).await;
            };
            let has_result = tokio::select! {
                () = storing => true,
                () = last_chance => false,
                () = self.keep(|| true) => false,
                _ = ending.wait_for(|has_ended| *has_ended) => return,
            };
            // If this is lost it comes round again, and is found to have its result.
            drop(self.release(has_result).await);
        });
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.jobs.samples.fetch_sub(1, Ordering::Relaxed);
        self.job.held.fetch_sub(1, Ordering::Relaxed);
    }
}

/// The same for every worker.
fn next_flush() -> Instant {
    static FIRST: LazyLock<Instant> = LazyLock::new(Instant::now);
    *FIRST + FLUSH.mul_f64(FIRST.elapsed().div_duration_f64(FLUSH).ceil())
}
