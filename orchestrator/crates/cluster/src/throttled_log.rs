//! Keeps a loop that fails again and again from flooding the log.

use std::time::{Duration, Instant};

use anyhow::Result;

const MIN_INTERVAL: Duration = Duration::from_secs(60);

/// A `ThrottledLog` writes at most one warning a minute.
#[derive(Debug, Default)]
pub struct ThrottledLog {
    last_warning: Option<Instant>,
}

impl ThrottledLog {
    /// Returns the value of `result`, or `None` after a throttled warning that `activity` has failed.
    pub fn ok_or_warn<T>(&mut self, activity: &str, result: Result<T>) -> Option<T> {
        if let Err(error) = &result
            && self.last_warning.is_none_or(|at| at.elapsed() > MIN_INTERVAL)
        {
            self.last_warning = Some(Instant::now());
            tracing::warn!("{activity}: {error:#}");
        }
        result.ok()
    }
}
