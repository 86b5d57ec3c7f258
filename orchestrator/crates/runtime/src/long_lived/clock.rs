//! The wall clock that a long-lived sandbox's times are kept in. They are stored, so they must outlast this process.

use std::time::Duration;

/// Returns the milliseconds since the Unix epoch.
pub fn now_millis() -> u64 {
    millis(since_epoch())
}

/// Returns `duration` in whole milliseconds.
pub fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

#[cfg(not(test))]
use flashpan_host::since_epoch;

/// Follows tokio's clock, which tests pause and advance.
#[cfg(test)]
fn since_epoch() -> Duration {
    thread_local! {
        static START: tokio::time::Instant = tokio::time::Instant::now();
    }
    Duration::from_secs(1_800_000_000) + START.with(tokio::time::Instant::elapsed)
}
