//! What a long-lived sandbox has been using, by its agent's word.

use std::collections::VecDeque;
use std::time::Duration;

use flashpan_protocol::resident::{Ask, Tell, Usage};

use super::{Resident, State, lock, now};

const INTERVAL: Duration = Duration::from_secs(5);
/// An hour's worth.
const KEPT: usize = 720;

#[derive(Debug, Clone, Copy)]
pub struct Sample {
    /// Milliseconds from the epoch.
    pub at: u64,
    pub usage: Usage,
    /// Since the sample before.
    pub busy_cpus: f64,
}

#[derive(Debug, Default)]
pub struct Metrics(VecDeque<Sample>);

impl Resident {
    /// With a fresh one, unless the last is under a second old.
    pub async fn samples(&self) -> Vec<Sample> {
        if lock(&self.metrics).0.back().is_none_or(|last| now().saturating_sub(last.at) >= 1000) {
            self.sample().await;
        }
        lock(&self.metrics).0.iter().copied().collect()
    }

    async fn sample(&self) -> Option<()> {
        let Tell::Usage(usage) = self.line()?.tell(Ask::Usage).await.ok()? else { return None };
        let (at, samples) = (now(), &mut lock(&self.metrics).0);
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

    pub(super) async fn sample_until_lost(&self) {
        while self.state() == State::Running {
            tokio::time::sleep(INTERVAL).await;
            if self.sample().await.is_none() && self.line().is_none() {
                return;
            }
        }
        std::future::pending().await
    }
}
