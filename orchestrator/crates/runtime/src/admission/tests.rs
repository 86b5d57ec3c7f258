//! Tests of admission, among them a model that any order of events is checked against.

use std::collections::HashSet;

use futures_util::FutureExt;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const LIMITS: AdmissionLimits = AdmissionLimits { running: 4, queued: 5, workers: 2 };
/// The owners, each with its own limit on running.
const OWNERS: [(&str, usize); 3] = [("a", usize::MAX), ("b", usize::MAX), ("c", 1)];

#[derive(Debug, Clone)]
enum QueueEvent {
    Arrive(usize, Wait, u64),
    Finish(prop::sample::Index),
    HangUp(prop::sample::Index),
    Measure(u64),
}

fn event() -> impl Strategy<Value = QueueEvent> {
    let wait = prop::sample::select(&[Wait::Bounded, Wait::Bounded, Wait::Unbounded, Wait::Job][..]);
    prop_oneof![
        6 => (0..OWNERS.len(), wait, 1..600u64).prop_map(|(owner, wait, mib)| QueueEvent::Arrive(owner, wait, mib)),
        3 => any::<prop::sample::Index>().prop_map(QueueEvent::Finish),
        1 => any::<prop::sample::Index>().prop_map(QueueEvent::HangUp),
        1 => (0..2000u64).prop_map(QueueEvent::Measure),
    ]
}

/// A `QueueModel` tracks who runs and waits, independently of the queue. Waiters are known by their numbers.
struct QueueModel {
    queue: FairQueue<usize>,
    waiting: Vec<ModelWaiter>,
    running: Vec<SlotRequest>,
}

/// A `ModelWaiter` is a request that waits in the model.
struct ModelWaiter {
    /// The number of the event that made the request.
    number: usize,
    ticket: u64,
    request: SlotRequest,
}

impl QueueModel {
    fn count(&self, owner: &OwnerId) -> usize {
        self.running.iter().filter(|request| request.owner == *owner).count()
    }

    fn places(&self, owner: Option<&OwnerId>) -> usize {
        let all = self.running.iter().chain(self.waiting.iter().map(|waiter| &waiter.request));
        all.filter(|request| {
            request.wait == Wait::Bounded && owner.is_none_or(|owner| request.owner == *owner)
        })
        .count()
    }

    /// Returns whether `owner` may have one more of the `limit` slots that the requests matching `counts` share.
    fn has_slot(&self, owner: &OwnerId, limit: usize, counts: fn(&&SlotRequest) -> bool) -> bool {
        let running: Vec<_> = self.running.iter().filter(counts).collect();
        let waiting = self.waiting.iter().map(|waiter| &waiter.request).filter(counts);
        let owners: HashSet<_> =
            running.iter().copied().chain(waiting).map(|request| &request.owner).collect();
        let held = running.iter().filter(|request| request.owner == *owner).count();
        let is_within_share = held == 0 || (held + 1) * owners.len() <= limit;
        running.len() < if is_within_share { 2 * limit } else { limit }
    }

    /// Returns the number and request of each owner's first waiter, if nothing but memory holds that waiter up.
    fn entitled(&self) -> Vec<(usize, &SlotRequest)> {
        let first = |(owner, max_running): (&str, usize)| {
            let owner = OwnerId::from(owner);
            let has_worker = self.has_slot(&owner, LIMITS.workers, |request| request.wait == Wait::Job);
            let is_next =
                |request: &SlotRequest| request.owner == owner && (request.wait != Wait::Job || has_worker);
            let ModelWaiter { number, request, .. } =
                self.waiting.iter().find(|waiter| is_next(&waiter.request))?;
            (self.count(&owner) < max_running && self.has_slot(&owner, LIMITS.running, |_| true))
                .then_some((*number, request))
        };
        OWNERS.into_iter().filter_map(first).collect()
    }

    fn fits(&self, request: &SlotRequest) -> bool {
        let reservations = OWNERS.map(|(owner, _)| {
            let own = self.running.iter().filter(|request| request.owner.as_str() == owner);
            own.map(|request| request.memory_mib).sum::<u64>()
        });
        let (reserved, largest) =
            (reservations.iter().sum::<u64>(), reservations.into_iter().fold(0, u64::max));
        let fits_beside = |reserved| reserved + request.memory_mib <= self.queue.free_mib;
        let may_disregard_largest = self.count(&request.owner) == 0 && request.memory_mib <= largest.max(512);
        self.running.is_empty()
            || fits_beside(reserved)
            || (may_disregard_largest && (reserved == largest || fits_beside(reserved - largest)))
    }

    fn is_fair(&self, request: &SlotRequest) -> bool {
        self.entitled().iter().all(|(_, other)| self.count(&other.owner) >= self.count(&request.owner))
    }

    fn forget(&mut self, request: &SlotRequest) {
        if request.wait == Wait::Bounded {
            self.queue.free_place(&request.owner);
        }
    }

    fn take(&mut self, number: usize) -> SlotRequest {
        let at = self.waiting.iter().position(|waiter| waiter.number == number).expect("it is waiting");
        self.waiting.remove(at).request
    }

    fn arrive(&mut self, number: usize, request: SlotRequest) {
        if request.wait == Wait::Bounded {
            let is_full = self.places(None) >= LIMITS.running + LIMITS.queued;
            let own = self.places(Some(&request.owner));
            let has_place = !is_full || (own == 0 && self.places(None) < 2 * LIMITS.running + LIMITS.queued);
            let is_greedier = |other: &SlotRequest| {
                other.wait == Wait::Bounded && self.places(Some(&other.owner)) > own + 1
            };
            let could_displace = self.waiting.iter().any(|other| is_greedier(&other.request));
            match self.queue.take_place(&request.owner) {
                PlaceTaken::Refused => {
                    return assert!(!has_place && !could_displace, "it was refused though there was a place");
                }
                PlaceTaken::Free => assert!(has_place, "the queue has outgrown its bound"),
                PlaceTaken::Displaced(displaced) => {
                    let other = self.take(displaced);
                    assert!(is_full && self.places(Some(&other.owner)) > own, "a modest key lost its place");
                    self.forget(&other);
                }
            }
        }
        let ticket = self.queue.join(request.clone(), number);
        self.waiting.push(ModelWaiter { number, ticket, request });
    }

    fn apply(&mut self, number: usize, event: QueueEvent) {
        match event {
            QueueEvent::Arrive(owner, wait, memory_mib) => self.arrive(
                number,
                SlotRequest { owner: OWNERS[owner].0.into(), wait, memory_mib, max_running: OWNERS[owner].1 },
            ),
            QueueEvent::Finish(which) if !self.running.is_empty() => {
                let request = self.running.remove(which.index(self.running.len()));
                self.queue.release(&request);
                self.forget(&request);
            }
            QueueEvent::HangUp(which) if !self.waiting.is_empty() => {
                let ModelWaiter { number, ticket, request } =
                    self.waiting.remove(which.index(self.waiting.len()));
                assert_eq!(self.queue.leave(&request.owner, ticket), Some(number));
                self.forget(&request);
            }
            QueueEvent::Measure(free_mib) => self.queue.free_mib = free_mib,
            _ => {}
        }
        while let Some((request, number)) = self.queue.grant() {
            let entitled = self.entitled();
            assert!(entitled.iter().any(|(own, _)| *own == number), "it ran past a limit, or out of turn");
            assert!(self.fits(&request) && self.is_fair(&request), "it ran without memory, or unfairly");
            self.take(number);
            self.running.push(request);
        }
        let left = self.entitled();
        let lacks_memory = left.iter().any(|(_, request)| self.is_fair(request) && !self.fits(request));
        assert!(left.is_empty() || lacks_memory, "one that could run is left waiting");
        let is_held_up = |request: &SlotRequest| self.count(&request.owner) > 0 || !self.fits(request);
        assert!(
            left.iter().all(|(_, request)| is_held_up(request)),
            "a key with nothing running is left waiting"
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(8), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn in_any_order_of_events_the_limits_hold_and_nobody_is_passed_over(events in prop::collection::vec(event(), 1..150)) {
        let mut model = QueueModel { queue: FairQueue::new(LIMITS), waiting: Vec::new(), running: Vec::new() };
        for (number, event) in events.into_iter().chain([QueueEvent::Measure(1)]).enumerate() {
            model.apply(number, event);
        }
        while let Some(request) = model.running.pop() {
            model.queue.release(&request);
            model.forget(&request);
            model.apply(0, QueueEvent::Measure(1));
        }
        prop_assert_eq!((model.queue.load, model.waiting.len()), (Load::default(), 0));
    }
}

fn request(owner: &str, wait: Wait, memory_mib: u64) -> SlotRequest {
    SlotRequest { owner: owner.into(), wait, memory_mib, max_running: usize::MAX }
}

/// Queues `count` requests, and returns all that are then granted.
fn offer(queue: &mut FairQueue<()>, count: usize, request: &SlotRequest) -> Vec<SlotRequest> {
    for _ in 0..count {
        queue.join(request.clone(), ());
    }
    std::iter::from_fn(|| queue.grant()).map(|(request, ())| request).collect()
}

#[test]
fn keys_take_turns_however_long_their_queues() {
    let mut queue = FairQueue::new(AdmissionLimits { running: 1, queued: 0, workers: 1 });
    for owner in ["a", "a", "a", "a", "b", "b", "c"] {
        queue.join(request(owner, Wait::Unbounded, 1), ());
    }
    let next = || {
        let (request, ()) = queue.grant()?;
        queue.release(&request);
        Some(request.owner.to_string())
    };
    assert_eq!(std::iter::from_fn(next).collect::<String>(), "abcabaa");
}

#[test]
fn a_lone_key_gets_every_slot_and_a_second_its_share_at_once() {
    for wait in [Wait::Unbounded, Wait::Job] {
        let running = if wait == Wait::Job { 8 } else { 4 };
        let mut queue = FairQueue::new(AdmissionLimits { running, queued: 0, workers: 4 });
        let first = offer(&mut queue, 9, &request("first", wait, 1));
        assert_eq!((first.len(), offer(&mut queue, 9, &request("second", wait, 1)).len()), (4, 2));

        // The first key's runs are not replaced until it is down to its own share.
        let replaced = first.iter().map(|ended| {
            queue.release(ended);
            queue.grant().is_some()
        });
        assert_eq!(replaced.collect::<Vec<_>>(), [false, false, true, true]);
        assert_eq!(queue.load.running, 4);
    }
}

#[test]
fn extra_slots_at_most_double_the_limit() {
    let mut queue = FairQueue::new(AdmissionLimits { running: 2, queued: 0, workers: 1 });
    let granted =
        ["a", "b", "c", "d"].map(|owner| offer(&mut queue, 2, &request(owner, Wait::Unbounded, 1)).len());
    assert_eq!(granted, [2, 1, 1, 0]);
}

#[test]
fn a_key_that_has_reserved_all_the_memory_holds_up_no_other_keys_first_run() {
    let mut queue = FairQueue::new(AdmissionLimits { running: 8, queued: 0, workers: 1 });
    queue.free_mib = 4096;
    assert_eq!(offer(&mut queue, 3, &request("greedy", Wait::Unbounded, 2048)).len(), 2);
    let fits = |owner: &str| queue.has_memory_for_sandbox(&owner.into(), 256);
    assert_eq!((fits("modest"), fits("greedy")), (true, false));
    queue.free_mib = 0;
    assert_eq!(offer(&mut queue, 2, &request("modest", Wait::Unbounded, 256)).len(), 1);
}

#[test]
fn a_stream_of_small_runs_does_not_shut_a_large_one_out() {
    let mut queue = FairQueue::new(AdmissionLimits { running: 8, queued: 0, workers: 1 });
    queue.free_mib = 1024;
    let running = offer(&mut queue, 8, &request("small", Wait::Unbounded, 500));
    queue.join(request("large", Wait::Unbounded, 1024), ());
    let next = running.iter().map(|request| {
        queue.release(request);
        queue.grant().map(|(request, ())| request.owner)
    });
    assert_eq!(next.collect::<Vec<_>>(), [None, Some("large".into())]);
}

#[tokio::test(start_paused = true)]
async fn nobody_waits_for_ever_and_one_who_leaves_holds_nothing() {
    let admission = Admission::new(AdmissionLimits { running: 1, queued: 1, workers: 1 });
    let caller = Principal::operator("a".into(), Arc::default());
    let places = [(); 2].map(|()| admission.enqueue(&caller).unwrap());
    assert!(matches!(admission.enqueue(&caller), Err(RuntimeError::QueueFull)));
    let running = admission.admit(&caller, 1, Wait::Bounded).await.unwrap();
    assert!(matches!(admission.admit(&caller, 1, Wait::Bounded).await, Err(RuntimeError::QueueTimeout(_))));
    let mut granted = Box::pin(admission.admit(&caller, 1, Wait::Unbounded));
    assert!((&mut granted).now_or_never().is_none());
    drop(running);
    drop(granted);
    drop(places);
    assert_eq!(admission.load(), Load::default());
}

#[tokio::test(start_paused = true)]
async fn an_overdrawn_owner_waits_for_a_free_slot_and_holds_nobody_else_up() {
    let admission = Admission::new(LIMITS);
    let quota = Quota::new(10);
    admission.hold_back_overdrawn(&quota);
    let [deaf, other] = ["a", "b"].map(|id| Principal::operator(id.into(), Arc::default()));
    let mut unread = quota.open(&deaf, 5);
    unread.force_grow(6);
    tokio::time::sleep(Duration::from_millis(1)).await;

    let mut waiting = std::pin::pin!(admission.admit(&deaf, 1, Wait::Bounded));
    assert!(waiting.as_mut().now_or_never().is_none());
    assert_eq!(admission.fair_share(&other), 2);
    admission.admit(&other, 1, Wait::Bounded).await.expect("another owner's slot");
    admission.admit(&deaf, 1, Wait::Job).await.expect("a slot for a sample");
    drop(unread);
    waiting.await.expect("a slot, once the answer has been read");
}
