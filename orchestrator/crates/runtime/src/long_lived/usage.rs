//! The CPU, memory and disk that a long-lived sandbox has been using, as its agent reports them.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::Duration;

use flashpan_backend::agent::ChannelEvent;
use flashpan_host::{lock, scaled_timeout};
use flashpan_protocol::long_lived::{GuestUsage, LongLivedReply, LongLivedRequest};
use flashpan_protocol::{Reply, Request};

use super::clock::now_millis;
use super::connection::SandboxConnection;

/// How often a running sandbox's usage is sampled.
pub const SAMPLE_INTERVAL: Duration = Duration::from_secs(5);

/// An hour's worth of samples.
const MAX_SAMPLES: usize = 720;

/// A guest may stall under its own load, so it has over a minute in all before it counts as unresponsive.
const ANSWER_SECONDS: u32 = 15;
const MAX_UNANSWERED: u32 = 4;

/// A `UsageSample` is a sandbox's usage at one moment.
#[derive(Debug, Clone, Copy)]
pub struct UsageSample {
    /// The time, in milliseconds since the epoch.
    pub at: u64,
    pub usage: GuestUsage,
    /// How many CPUs were busy on average since the sample before.
    pub busy_cpus: f64,
}

/// A `UsageHistory` holds a sandbox's recent samples. Asking for them also shows whether the agent still answers.
#[derive(Debug, Default)]
pub struct UsageHistory {
    samples: Mutex<VecDeque<UsageSample>>,
    /// How many periodic requests in a row the agent has not answered.
    unanswered: AtomicU32,
    /// Whether the agent is suspended for a checkpoint, and so cannot answer.
    is_excused: AtomicBool,
}

impl UsageHistory {
    /// Returns the samples, oldest first.
    pub fn samples(&self) -> Vec<UsageSample> {
        lock(&self.samples).iter().copied().collect()
    }

    /// Returns whether there is no sample from the last second.
    pub fn is_stale(&self) -> bool {
        lock(&self.samples).back().is_none_or(|last| now_millis().saturating_sub(last.at) >= 1000)
    }

    /// Returns whether the agent left the last periodic request unanswered.
    pub fn is_overdue(&self) -> bool {
        self.unanswered.load(Ordering::Relaxed) > 0
    }

    /// Asks the agent for a sample. Returns false if the request timed out.
    pub async fn sample(&self, connection: &SandboxConnection) -> bool {
        // This request is sent whatever the backlog, since only the agent's own answer shows that it is alive.
        let mut channel = connection.agent.open(Request::LongLived(LongLivedRequest::Usage));
        let Ok(answer) = tokio::time::timeout(scaled_timeout(ANSWER_SECONDS), channel.next()).await else {
            return false;
        };
        self.reset_liveness_timer();
        if let Ok(ChannelEvent::Reply(Reply::LongLived(LongLivedReply::Usage(usage)))) = answer {
            self.push(usage);
        }
        true
    }

    /// Asks the agent for a sample, and counts a timeout against the agent.
    pub async fn sample_or_count_silence(&self, connection: &SandboxConnection) {
        if !self.sample(connection).await {
            self.unanswered.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// Returns whether the agent has left so many requests unanswered that it should be given up.
    pub fn is_unresponsive(&self) -> bool {
        !self.is_excused.load(Ordering::Relaxed) && self.unanswered.load(Ordering::Relaxed) >= MAX_UNANSWERED
    }

    /// Holds no silence against the agent until [`UsageHistory::end_excuse`].
    pub fn excuse(&self) {
        self.is_excused.store(true, Ordering::Relaxed);
    }

    /// Expects answers again, of an agent that has just given one.
    pub fn end_excuse(&self) {
        self.reset_liveness_timer();
        self.is_excused.store(false, Ordering::Relaxed);
    }

    /// Forgets the requests that the agent has not answered.
    fn reset_liveness_timer(&self) {
        self.unanswered.store(0, Ordering::Relaxed);
    }

    fn push(&self, usage: GuestUsage) {
        let at = now_millis();
        let mut samples = lock(&self.samples);
        let busy_cpus = samples.back().map_or(0.0, |last| {
            let elapsed = Duration::from_millis(at.saturating_sub(last.at).max(1));
            usage.cpu.saturating_sub(last.usage.cpu).div_duration_f64(elapsed)
        });
        if samples.len() == MAX_SAMPLES {
            samples.pop_front();
        }
        samples.push_back(UsageSample { at, usage, busy_cpus });
    }
}
