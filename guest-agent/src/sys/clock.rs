//! A microVM's clock follows the host's. Programs are upset by a clock that runs backwards, so that is the last resort.

use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result};
use rustix::time::ClockId;

/// A clock that is ahead by no more than this is slowed instead. That takes up to 33 minutes.
const MAX_SLEW_BACK_MICROS: i64 = 1_000_000;
/// A clock that is behind by no more than this is hurried instead of stepped.
const MAX_SLEW_FORWARD_MICROS: i64 = 10_000;

/// A time that the host sends may have been on its way for this long.
const MAX_DELAY: Duration = Duration::from_secs(60);

/// Returns the time since the Unix epoch.
pub fn now() -> Duration {
    UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// Takes the host's time as it was when it was sent. A clock that is a little past it is left for [`adjust`].
pub fn catch_up_with(sent: Duration) -> Result<()> {
    if (sent..sent.saturating_add(MAX_DELAY)).contains(&now()) { Ok(()) } else { set(sent) }
}

/// Adds `micros` to the clock, gradually if they are few.
pub fn adjust(micros: i64) -> Result<()> {
    if (-MAX_SLEW_BACK_MICROS..=MAX_SLEW_FORWARD_MICROS).contains(&micros) {
        return flashpan_confine::clock::slew(micros).context("slewing the clock");
    }
    let step = Duration::from_micros(micros.unsigned_abs());
    set(if micros > 0 { now().saturating_add(step) } else { now().saturating_sub(step) })
}

fn set(since_epoch: Duration) -> Result<()> {
    rustix::time::clock_settime(ClockId::Realtime, since_epoch.try_into()?).context("setting the clock")
}
