//! Keeping a guest's clock with the host's.
//!
//! A guest counts the processor's raw ticks, so it misses whatever NTP or an operator does to the host's clock. The host
//! reads the guest's clock from time to time, and sends the difference, which holds however late it arrives.

use std::time::Duration;

use anyhow::Result;
use flashpan_host::{random, since_epoch};
use flashpan_protocol::long_lived::LongLivedRequest;
use flashpan_protocol::{Reply, Request};
use rustix::time::ClockId;
use tokio::time::sleep;

use crate::agent::AgentHandle;

/// The time between checks.
pub const INTERVAL: Duration = Duration::from_secs(30);

/// A clock that has just been set is behind by as long as the request took, so the first check comes soon.
const FIRST_INTERVAL: Duration = Duration::from_secs(2);

const TOLERANCE_MICROS: u64 = 1000;

/// A clock that can only be set may be set backwards, so it is left alone until it is this far out.
const SETTING_TOLERANCE_MICROS: u64 = 100_000;

/// A `GuestClock` says what an agent can do with its clock.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum GuestClock {
    Adjustable,
    /// The agent, which came from a stored checkpoint, neither reports its time nor takes a difference.
    OnlySettable,
}

/// Keeps the guest's clock until its agent has gone.
pub async fn keep(agent: AgentHandle) {
    let mut corrections_when_set = host_corrections_micros();
    let mut interval = FIRST_INTERVAL;
    while agent.is_connected() {
        sleep(interval).await;
        interval = INTERVAL;
        // Whoever owns the sandbox deals with an agent that fails.
        if matches!(correct(&agent).await, Ok(GuestClock::OnlySettable))
            && host_corrections_micros().abs_diff(corrections_when_set) > SETTING_TOLERANCE_MICROS
        {
            corrections_when_set = host_corrections_micros();
            let _ = set(&agent).await;
        }
    }
}

/// Sets a long-lived guest's clock and reseeds its kernel, after which the agent lets the guest's processes run again.
pub async fn set(agent: &AgentHandle) -> Result<()> {
    let request = LongLivedRequest::ResumeAfterSnapshot { entropy: random(), since_epoch: since_epoch() };
    agent.open(Request::LongLived(request)).expect(&Reply::Done).await
}

/// Reads the guest's clock, and corrects it by as much as it is certain to be wrong.
pub async fn correct(agent: &AgentHandle) -> Result<GuestClock> {
    let asked_at = since_epoch();
    let Some(reading) = agent.read_clock().await? else { return Ok(GuestClock::OnlySettable) };
    let micros = certain_error_micros(reading, asked_at, since_epoch());
    if micros.unsigned_abs() > TOLERANCE_MICROS {
        agent.open(Request::AdjustClock { micros }).expect(&Reply::Done).await?;
    }
    Ok(GuestClock::Adjustable)
}

/// Returns what must be added to a clock whose `reading` was taken between two of the host's.
fn certain_error_micros(reading: Duration, asked_at: Duration, answered_at: Duration) -> i64 {
    // The host's own clock has been set back in between, so nothing is certain.
    if answered_at < asked_at {
        return 0;
    }
    micros(reading.clamp(asked_at, answered_at)) - micros(reading)
}

/// Returns a number that changes by as much as the host's clock departs from the raw ticks, and so from a guest's.
fn host_corrections_micros() -> i64 {
    let raw = rustix::time::clock_gettime(ClockId::MonotonicRaw);
    micros(since_epoch()) - micros(raw.try_into().unwrap_or_default())
}

fn micros(time: Duration) -> i64 {
    time.as_micros().try_into().unwrap_or(i64::MAX)
}

#[cfg(test)]
mod tests {
    use flashpan_protocol::{Frame, FrameDecoder, MAX_REQUEST_BYTES, VERSION};
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::time::timeout;

    use super::*;
    use crate::agent::AgentClient;

    fn error_of(reading_seconds: u64) -> i64 {
        let [reading, asked_at, answered_at] = [reading_seconds, 100, 105].map(Duration::from_secs);
        certain_error_micros(reading, asked_at, answered_at)
    }

    #[test]
    fn a_slow_answer_is_not_taken_for_a_wrong_clock() {
        assert_eq!([100, 103, 105].map(error_of), [0, 0, 0]);
    }

    #[test]
    fn a_wrong_clock_is_corrected_no_further_than_is_certain() {
        assert_eq!([98, 106].map(error_of), [2_000_000, -1_000_000]);
        assert!(error_of(u64::MAX) < 0);
    }

    /// Returns all but the greetings that an agent is sent in two intervals and a half, if its clock reads `reading`.
    async fn corrections_sent(reading: Option<Duration>) -> Vec<Request> {
        let (ours, mut theirs) = tokio::io::duplex(4096);
        let (reader, writer) = tokio::io::split(ours);
        let agent = AgentClient::over(reader, writer);
        let mut corrections = Vec::new();
        let serve = async {
            let mut decoder = FrameDecoder::new(MAX_REQUEST_BYTES);
            loop {
                decoder.push(&[theirs.read_u8().await.unwrap()]);
                let Some((id, Frame::Message(request), _)) = decoder.pop().unwrap() else { continue };
                let reply = if request == Request::Hello {
                    Reply::Hello { version: VERSION, since_epoch: reading }
                } else {
                    corrections.push(request);
                    Reply::Done
                };
                let mut bytes = Vec::new();
                Frame::Message(reply).encode(id, &mut bytes);
                theirs.write_all(&bytes).await.unwrap();
            }
        };
        let _ = timeout(INTERVAL * 5 / 2, async { tokio::join!(keep(agent.handle()), serve) }).await;
        corrections
    }

    #[tokio::test(start_paused = true)]
    async fn a_clock_that_stays_wrong_is_corrected_at_every_check() {
        let corrections = corrections_sent(Some(since_epoch() - Duration::from_secs(60))).await;
        assert!(
            matches!(corrections[..], [Request::AdjustClock { micros: 60_000_000.. }, _, _]),
            "{corrections:?}"
        );
    }

    #[tokio::test(start_paused = true)]
    async fn an_agent_that_reports_no_time_is_never_sent_a_request_that_it_does_not_know() {
        let corrections = corrections_sent(None).await;
        assert!(!corrections.iter().any(|request| matches!(request, Request::AdjustClock { .. })));
    }
}
