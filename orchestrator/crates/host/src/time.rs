//! Timeouts, the clock and durations.

use std::sync::LazyLock;
use std::time::Duration;

use crate::environment::env_var;

/// Returns how long Flashpan waits for its own machinery.
///
/// `FLASHPAN_TIME_SCALE` stretches the wait on a slow host. It never changes a program's limits.
pub fn scaled_timeout(seconds: u32) -> Duration {
    static SCALE: LazyLock<u32> =
        LazyLock::new(|| env_var("FLASHPAN_TIME_SCALE").and_then(|text| text.parse().ok()).unwrap_or(1));
    Duration::from_secs(seconds.into()) * SCALE.clamp(1, 100)
}

/// Returns the time since the Unix epoch.
pub fn since_epoch() -> Duration {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// Converts a duration to milliseconds, rounded to the microsecond.
pub fn milliseconds(time: Duration) -> f64 {
    (time.as_secs_f64() * 1e6).round() / 1e3
}
