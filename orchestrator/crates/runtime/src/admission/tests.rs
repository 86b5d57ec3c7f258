//! Tests of admission, among them a model that any order of events is checked against.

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

    /// Returns the number and request of each owner's first waiter, if nothing but memory holds that waiter up.
    fn entitled(&self) -> Vec<(usize, &SlotRequest)> {
        let workers = self.running.iter().filter(|request| request.wait == Wait::Job).count();
        let first = |(owner, max_running): (&str, usize)| {
            let owner = OwnerId::from(owner);
            let is_next = |request: &SlotRequest| {
                request.owner == owner && (request.wait != Wait::Job || workers < LIMITS.workers)
            };
            let ModelWaiter { number, request, .. } =
                self.waiting.iter().find(|waiter| is_next(&waiter.request))?;
            (self.count(&owner) < max_running && self.running.len() < LIMITS.running)
                .then_some((*number, request))
        };
        OWNERS.into_iter().filter_map(first).collect()
    }

    fn fits(&self, request: &SlotRequest) -> bool {
        let reserved: u64 = self.running.iter().map(|request| request.memory_mib).sum();
        self.running.is_empty() || reserved + request.memory_mib <= self.queue.free_mib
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
            let is_full = self.places(None) == LIMITS.running + LIMITS.queued;
            let own = self.places(Some(&request.owner));
            let is_greedier = |other: &SlotRequest| {
                other.wait == Wait::Bounded && self.places(Some(&other.owner)) > own + 1
            };
            let could_displace = self.waiting.iter().any(|other| is_greedier(&other.request));
            match self.queue.take_place(&request.owner) {
                PlaceTaken::Refused => {
                    return assert!(is_full && !could_displace, "it was refused though there was a place");
                }
                PlaceTaken::Free => assert!(!is_full, "the queue has outgrown its bound"),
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

#[test]
fn keys_take_turns_however_long_their_queues() {
    let mut queue = FairQueue::new(AdmissionLimits { running: 1, queued: 0, workers: 1 });
    for owner in ["a", "a", "a", "a", "b", "b", "c"] {
        queue.join(
            SlotRequest { owner: owner.into(), wait: Wait::Unbounded, memory_mib: 1, max_running: 1 },
            (),
        );
    }
    let next = || {
        let (request, ()) = queue.grant()?;
        queue.release(&request);
        Some(request.owner.to_string())
    };
    assert_eq!(std::iter::from_fn(next).collect::<String>(), "abcabaa");
}

#[test]
fn a_stream_of_small_runs_does_not_shut_a_large_one_out() {
    let mut queue = FairQueue::new(AdmissionLimits { running: 8, queued: 0, workers: 1 });
    queue.free_mib = 2;
    let request = |owner: &str, memory_mib| SlotRequest {
        owner: owner.into(),
        wait: Wait::Unbounded,
        memory_mib,
        max_running: 8,
    };
    for _ in 0..4 {
        queue.join(request("small", 1), ());
    }
    let running = [(); 2].map(|()| queue.grant().unwrap().0);
    queue.join(request("large", 2), ());
    let next = running.map(|request| {
        queue.release(&request);
        queue.grant().map(|(request, ())| request.owner)
    });
    assert_eq!(next, [None, Some("large".into())]);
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
