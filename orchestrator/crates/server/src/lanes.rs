//! Keeping endless loops from starving quick programs, for callers who will not wait long.
//!
//! Only so many programs may run for long at once. The others get a brief try, and most need no more.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use flashpan_host::scaled_timeout;
use tokio::sync::{Mutex, Semaphore, SemaphorePermit};

const BRIEF_SECONDS: u32 = 1;
const MIDDLE_SECONDS: u32 = 3;
const GATES: u64 = 1024;

#[derive(Debug)]
pub struct Lanes {
    middle: Lane,
    full: Lane,
    hasher: RandomState,
}

/// One program is sent once for each of its cases. Its copies queue one at a time, so others get in between.
#[derive(Debug)]
struct Lane {
    permits: Semaphore,
    gates: Vec<Mutex<()>>,
}

/// Leave to run once.
#[derive(Debug)]
pub struct Try<'a> {
    /// For how long, unless it is for the program's whole time.
    pub limit: Option<Duration>,
    _permit: Option<SemaphorePermit<'a>>,
}

impl Lane {
    fn new(permits: usize) -> Lane {
        Lane { permits: Semaphore::new(permits), gates: (0..GATES).map(|_| Mutex::new(())).collect() }
    }

    async fn enter(&self, hash: u64, limit: Option<Duration>) -> Try<'_> {
        let _gate = self.gates[usize::try_from(hash % GATES).unwrap_or(0)].lock().await;
        Try { limit, _permit: self.permits.acquire().await.ok() }
    }
}

impl Lanes {
    pub fn new(running: usize) -> Lanes {
        Lanes {
            middle: Lane::new(running.div_ceil(4)),
            full: Lane::new(running.div_ceil(2)),
            hasher: RandomState::new(),
        }
    }

    pub fn program(&self, code: &str) -> u64 {
        self.hasher.hash_one(code)
    }

    /// Waits for a try that is longer than the one in which the program ran out of time, if it has had one.
    pub async fn next(&self, program: u64, outlasted: Option<Duration>) -> Try<'_> {
        let middle = scaled_timeout(MIDDLE_SECONDS);
        match outlasted {
            None => {
                let permit = self.full.permits.try_acquire().ok();
                Try { limit: permit.is_none().then(|| scaled_timeout(BRIEF_SECONDS)), _permit: permit }
            }
            Some(time) => tokio::select! {
                biased;
                turn = self.full.enter(program, None) => turn,
                turn = self.middle.enter(program, Some(middle)), if time < middle => turn,
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_program_overtakes_the_copies_of_another() {
        let (lanes, long) = (Lanes::new(1), Some(scaled_timeout(MIDDLE_SECONDS)));
        let running = lanes.next(0, None).await;
        assert_eq!(
            (running.limit, lanes.next(0, None).await.limit),
            (None, Some(scaled_timeout(BRIEF_SECONDS)))
        );
        let mut waiting = [0, 0, 0, 1].map(|program| Box::pin(lanes.next(program, long)));
        assert!(waiting.iter_mut().all(|turn| turn.now_or_never().is_none()));
        drop(running);
        let [first, second, _third, other] = &mut waiting;
        drop(first.await);
        assert!(second.now_or_never().is_none() && other.now_or_never().is_some());
    }
}
