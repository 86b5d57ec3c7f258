//! What a long-lived sandbox has been using, by its agent's word.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use flashpan_host::scaled_timeout;
use flashpan_protocol::resident::{Ask, Tell, Usage};

use super::{LongLivedSandbox, State, lock, now};

const INTERVAL: Duration = Duration::from_secs(5);
/// An hour's worth.
const KEPT: usize = 720;
/// A guest may stall under its own load, so it has over a minute in all.
const ANSWER_SECONDS: u32 = 15;
const MAX_UNANSWERED: u32 = 4;

#[derive(Debug, Clone, Copy)]
pub struct Sample {
    /// Milliseconds from the epoch.
    pub at: u64,
    pub usage: Usage,
    /// Since the sample before.
    pub busy_cpus: f64,
}

#[derive(Debug, Default)]
pub struct Metrics {
    samples: VecDeque<Sample>,
    /// Questions in a row that it has not answered.
    pub unanswered: u32,
}

impl LongLivedSandbox {
    /// With a fresh one, unless the last is under a second old.
    pub async fn samples(&self) -> Vec<Sample> {
        if lock(&self.metrics).samples.back().is_none_or(|last| now().saturating_sub(last.at) >= 1000) {
            self.sample().await;
        }
        lock(&self.metrics).samples.iter().copied().collect()
    }

    async fn sample(&self) -> Option<()> {
        let answer =
            tokio::time::timeout(scaled_timeout(ANSWER_SECONDS), self.line()?.tell(Ask::Usage)).await.ok()?;
        lock(&self.metrics).unanswered = 0;
        let Tell::Usage(usage) = answer.ok()? else { return None };
        let (at, samples) = (now(), &mut lock(&self.metrics).samples);
        let since = |last: &Sample| {
            usage
                .cpu
                .saturating_sub(last.usage.cpu)
                .div_duration_f64(Duration::from_millis(at.saturating_sub(last.at).max(1)))
        };
        samples.push_back(Sample { at, usage, busy_cpus: samples.back().map_or(0.0, since) });
        samples.drain(..samples.len().saturating_sub(KEPT));
        Some(())
    }

    pub(super) fn is_mute(&self) -> bool {
        lock(&self.metrics).unanswered >= MAX_UNANSWERED
    }

    pub(super) async fn sample_until_mute(&self) {
        while self.state() == State::Running {
            tokio::time::sleep(INTERVAL).await;
            let asked = Instant::now();
            if self.sample().await.is_none() && asked.elapsed() >= scaled_timeout(ANSWER_SECONDS) {
                lock(&self.metrics).unanswered += 1;
                return;
            }
        }
        std::future::pending().await
    }
}
