//! Limiting how many refusals are recorded, so that they cannot push the receipts of real runs out of the audit log.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use flashpan_host::lock;

const RECORDED_PER_MINUTE: u64 = 60;

/// A `RefusalSampler` picks the first refusals of each minute to be recorded, and counts the rest.
#[derive(Debug)]
pub struct RefusalSampler(Mutex<Minute>);

#[derive(Debug)]
struct Minute {
    started: Instant,
    refusals: u64,
}

impl Default for RefusalSampler {
    fn default() -> RefusalSampler {
        RefusalSampler(Mutex::new(Minute { started: Instant::now(), refusals: 0 }))
    }
}

impl RefusalSampler {
    /// Counts a refusal. If it is to be recorded, returns how many just before it were not.
    pub fn sample(&self) -> Option<u64> {
        let mut minute = lock(&self.0);
        if minute.started.elapsed() >= Duration::from_secs(60) {
            let omitted = minute.refusals.saturating_sub(RECORDED_PER_MINUTE);
            *minute = Minute { started: Instant::now(), refusals: 1 };
            return Some(omitted);
        }
        minute.refusals += 1;
        (minute.refusals <= RECORDED_PER_MINUTE).then_some(0)
    }
}
