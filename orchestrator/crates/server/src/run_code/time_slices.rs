//! Keeping endless loops from starving quick programs, for callers who will not wait long.
//!
//! Only so many programs may run for long at once. The others get a short time slice, and most need no more. A program
//! that uses up its slice is run again, from its start, in a longer one.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use flashpan_host::scaled_timeout;
use tokio::sync::{Mutex, Semaphore, SemaphorePermit};

const SHORT_SLICE_SECONDS: u32 = 1;
const MEDIUM_SLICE_SECONDS: u32 = 3;
const PROGRAM_LOCKS: u64 = 1024;

/// A `TimeSlicer` decides for how long each of one key's programs may run.
#[derive(Debug)]
pub struct TimeSlicer {
    slots: usize,
    medium: SliceQueue,
    unlimited: SliceQueue,
    hasher: RandomState,
}

/// A `SliceQueue` hands out the slices of one length.
#[derive(Debug)]
struct SliceQueue {
    size: usize,
    permits: Semaphore,
    /// A client sends one program once for each of its cases. These locks let its copies into the queue one at a time, so
    /// that other programs get in between.
    program_locks: Vec<Mutex<()>>,
}

/// A `TimeSlice` is permission to run a program once.
#[derive(Debug)]
pub struct TimeSlice<'a> {
    /// This is `None` if the program may use its whole timeout.
    pub limit: Option<Duration>,
    _permit: Option<SemaphorePermit<'a>>,
}

impl SliceQueue {
    fn new(permits: usize) -> SliceQueue {
        SliceQueue {
            size: permits,
            permits: Semaphore::new(permits),
            program_locks: (0..PROGRAM_LOCKS).map(|_| Mutex::new(())).collect(),
        }
    }

    /// Returns how many permits a slice takes, if it is to count `weight` times. One slice always fits.
    fn cost(&self, weight: usize) -> u32 {
        u32::try_from(weight.clamp(1, self.size.max(1))).unwrap_or(u32::MAX)
    }

    async fn acquire(&self, code_hash: u64, limit: Option<Duration>, weight: usize) -> TimeSlice<'_> {
        let _program_lock =
            self.program_locks[usize::try_from(code_hash % PROGRAM_LOCKS).unwrap_or(0)].lock().await;
        TimeSlice { limit, _permit: self.permits.acquire_many(self.cost(weight)).await.ok() }
    }
}

impl TimeSlicer {
    /// Returns a slicer for a key that may run `slots` programs at once.
    pub fn new(slots: usize) -> TimeSlicer {
        TimeSlicer {
            slots,
            medium: SliceQueue::new(slots.div_ceil(4)),
            unlimited: SliceQueue::new(slots.div_ceil(2)),
            hasher: RandomState::new(),
        }
    }

    /// Returns the number of slots that the slicer was made for.
    pub fn slots(&self) -> usize {
        self.slots
    }

    /// Returns the hash by which copies of a program are recognised.
    pub fn hash_code(&self, code: &str) -> u64 {
        self.hasher.hash_one(code)
    }

    /// Returns a program's first slice at once, or waits for one that is longer than the limit that it exceeded.
    ///
    /// Other keys' work may leave this key only `fair_share` slots. Long slices then count for more, or they would fill
    /// those slots and starve the key's quick programs.
    pub async fn next_slice(
        &self,
        code_hash: u64,
        exceeded_limit: Option<Duration>,
        fair_share: usize,
    ) -> TimeSlice<'_> {
        let weight = self.slots / fair_share.max(1);
        let Some(exceeded_limit) = exceeded_limit else {
            return match self.unlimited.permits.try_acquire_many(self.unlimited.cost(weight)) {
                Ok(permit) => TimeSlice { limit: None, _permit: Some(permit) },
                Err(_) => TimeSlice { limit: Some(scaled_timeout(SHORT_SLICE_SECONDS)), _permit: None },
            };
        };
        let medium = scaled_timeout(MEDIUM_SLICE_SECONDS);
        tokio::select! {
            biased;
            slice = self.unlimited.acquire(code_hash, None, weight) => slice,
            slice = self.medium.acquire(code_hash, Some(medium), weight), if exceeded_limit < medium => slice,
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn long_slices_take_only_half_of_what_other_keys_leave() {
        for (fair_share, expected) in [(8, 4), (4, 2), (1, 1)] {
            let slicer = TimeSlicer::new(8);
            let slices =
                futures_util::future::join_all((0..8).map(|_| slicer.next_slice(0, None, fair_share))).await;
            assert_eq!(slices.iter().filter(|slice| slice.limit.is_none()).count(), expected);
        }
    }

    #[tokio::test]
    async fn a_program_overtakes_the_copies_of_another() {
        let slicer = TimeSlicer::new(1);
        let exceeded = Some(scaled_timeout(MEDIUM_SLICE_SECONDS));
        let running = slicer.next_slice(0, None, 1).await;
        assert_eq!(
            (running.limit, slicer.next_slice(0, None, 1).await.limit),
            (None, Some(scaled_timeout(SHORT_SLICE_SECONDS)))
        );
        let mut waiting = [0, 0, 0, 1].map(|program| Box::pin(slicer.next_slice(program, exceeded, 1)));
        assert!(waiting.iter_mut().all(|slice| slice.now_or_never().is_none()));
        drop(running);
        let [first, second, _third, other] = &mut waiting;
        drop(first.await);
        assert!(second.now_or_never().is_none() && other.now_or_never().is_some());
    }
}
