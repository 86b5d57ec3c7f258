use futures_util::FutureExt;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const BOUNDS: Bounds = Bounds { running: 4, queued: 5, workers: 2 };
/// Each with its own limit.
const KEYS: [(&str, usize); 3] = [("a", usize::MAX), ("b", usize::MAX), ("c", 1)];

#[derive(Debug, Clone)]
enum Event {
    Arrive(usize, Kind, u64),
    Finish(prop::sample::Index),
    HangUp(prop::sample::Index),
    Measure(u64),
}

fn event() -> impl Strategy<Value = Event> {
    let kind = prop::sample::select(&[Kind::Placed, Kind::Placed, Kind::Patient, Kind::Batch][..]);
    prop_oneof![
        6 => (0..KEYS.len(), kind, 1..600u64).prop_map(|(key, kind, mib)| Event::Arrive(key, kind, mib)),
        3 => any::<prop::sample::Index>().prop_map(Event::Finish),
        1 => any::<prop::sample::Index>().prop_map(Event::HangUp),
        1 => (0..2000u64).prop_map(Event::Measure),
    ]
}

/// Keeps its own books beside the queue's. Waiters are known by their numbers.
struct Books {
    queue: Queue<usize>,
    waiting: Vec<(usize, u64, Claim)>,
    running: Vec<Claim>,
}

impl Books {
    fn count(&self, key: &str) -> usize {
        self.running.iter().filter(|claim| claim.key == key).count()
    }

    fn places(&self, key: Option<&str>) -> usize {
        let all = self.running.iter().chain(self.waiting.iter().map(|(_, _, claim)| claim));
        all.filter(|claim| claim.kind == Kind::Placed && key.is_none_or(|key| claim.key == key)).count()
    }

    /// The number of each key's first waiter, if nothing but memory holds that up.
    fn entitled(&self) -> Vec<(usize, &Claim)> {
        let workers = self.running.iter().filter(|claim| claim.kind == Kind::Batch).count();
        let first = |(key, most): (&str, usize)| {
            let is_next =
                |claim: &Claim| claim.key == key && (claim.kind != Kind::Batch || workers < BOUNDS.workers);
            let (number, _, claim) = self.waiting.iter().find(|(_, _, claim)| is_next(claim))?;
            (self.count(key) < most && self.running.len() < BOUNDS.running).then_some((*number, claim))
        };
        KEYS.into_iter().filter_map(first).collect()
    }

    fn fits(&self, claim: &Claim) -> bool {
        let reserved: u64 = self.running.iter().map(|claim| claim.memory_mib).sum();
        self.running.is_empty() || reserved + claim.memory_mib <= self.queue.free_mib
    }

    fn is_fair(&self, claim: &Claim) -> bool {
        self.entitled().iter().all(|(_, other)| self.count(&other.key) >= self.count(&claim.key))
    }

    fn forget(&mut self, claim: &Claim) {
        (claim.kind == Kind::Placed).then(|| self.queue.free_place(&claim.key));
    }

    fn take(&mut self, number: usize) -> Claim {
        let at = self.waiting.iter().position(|(own, ..)| *own == number).expect("it is waiting");
        self.waiting.remove(at).2
    }

    fn arrive(&mut self, number: usize, claim: Claim) {
        if claim.kind == Kind::Placed {
            let (is_full, own) =
                (self.places(None) == BOUNDS.running + BOUNDS.queued, self.places(Some(&claim.key)));
            let is_greedier =
                |other: &Claim| other.kind == Kind::Placed && self.places(Some(&other.key)) > own + 1;
            let could_displace = self.waiting.iter().any(|(_, _, other)| is_greedier(other));
            match self.queue.take_place(&claim.key) {
                None => {
                    return assert!(is_full && !could_displace, "it was refused though there was a place");
                }
                Some(None) => assert!(!is_full, "the queue has outgrown its bound"),
                Some(Some(displaced)) => {
                    let other = self.take(displaced);
                    assert!(is_full && self.places(Some(&other.key)) > own, "a modest key lost its place");
                    self.forget(&other);
                }
            }
        }
        self.waiting.push((number, self.queue.join(claim.clone(), number), claim));
    }

    fn apply(&mut self, number: usize, event: Event) {
        match event {
            Event::Arrive(key, kind, memory_mib) => {
                self.arrive(number, Claim { key: KEYS[key].0.into(), kind, memory_mib, most: KEYS[key].1 })
            }
            Event::Finish(which) if !self.running.is_empty() => {
                let claim = self.running.remove(which.index(self.running.len()));
                self.queue.release(&claim);
                self.forget(&claim);
            }
            Event::HangUp(which) if !self.waiting.is_empty() => {
                let (number, ticket, claim) = self.waiting.remove(which.index(self.waiting.len()));
                assert_eq!(self.queue.leave(&claim.key, ticket), Some(number));
                self.forget(&claim);
            }
            Event::Measure(free_mib) => self.queue.free_mib = free_mib,
            _ => {}
        }
        while let Some((claim, number)) = self.queue.grant() {
            let entitled = self.entitled();
            assert!(entitled.iter().any(|(own, _)| *own == number), "it ran past a limit, or out of turn");
            assert!(self.fits(&claim) && self.is_fair(&claim), "it ran without memory, or unfairly");
            self.take(number);
            self.running.push(claim);
        }
        let left = self.entitled();
        let lacks_memory = left.iter().any(|(_, claim)| self.is_fair(claim) && !self.fits(claim));
        assert!(left.is_empty() || lacks_memory, "one that could run is left waiting");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(8), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn in_any_order_of_events_the_limits_hold_and_nobody_is_passed_over(events in prop::collection::vec(event(), 1..150)) {
        let mut books = Books { queue: Queue::new(BOUNDS), waiting: Vec::new(), running: Vec::new() };
        events.into_iter().chain([Event::Measure(1)]).enumerate().for_each(|(number, event)| books.apply(number, event));
        while let Some(claim) = books.running.pop() {
            books.queue.release(&claim);
            books.forget(&claim);
            books.apply(0, Event::Measure(1));
        }
        prop_assert_eq!((books.queue.load, books.waiting.len()), (Load::default(), 0));
    }
}

#[test]
fn keys_take_turns_however_long_their_queues() {
    let mut queue = Queue::new(Bounds { running: 1, queued: 0, workers: 1 });
    for key in ["a", "a", "a", "a", "b", "b", "c"] {
        queue.join(Claim { key: key.into(), kind: Kind::Patient, memory_mib: 1, most: 1 }, ());
    }
    let next = || queue.grant().map(|(claim, ())| (queue.release(&claim), claim.key).1);
    assert_eq!(std::iter::from_fn(next).collect::<String>(), "abcabaa");
}

#[test]
fn a_stream_of_small_runs_does_not_shut_a_large_one_out() {
    let mut queue = Queue::new(Bounds { running: 8, queued: 0, workers: 1 });
    queue.free_mib = 2;
    let claim = |key: &str, memory_mib| Claim { key: key.into(), kind: Kind::Patient, memory_mib, most: 8 };
    (0..4).for_each(|_| _ = queue.join(claim("small", 1), ()));
    let running = [(); 2].map(|()| queue.grant().unwrap().0);
    queue.join(claim("large", 2), ());
    let next = running.map(|claim| (queue.release(&claim), queue.grant()).1.map(|(claim, ())| claim.key));
    assert_eq!(next, [None, Some("large".into())]);
}

#[tokio::test(start_paused = true)]
async fn nobody_waits_for_ever_and_one_who_leaves_holds_nothing() {
    let (admission, caller) = (
        Admission::new(Bounds { running: 1, queued: 1, workers: 1 }),
        Principal::operator("a".into(), Arc::default()),
    );
    let places = [(); 2].map(|()| admission.enqueue(&caller).unwrap());
    assert!(matches!(admission.enqueue(&caller), Err(Error::QueueFull)));
    let running = admission.admit(&caller, 1, Wait::InPlace).await.unwrap();
    assert!(matches!(admission.admit(&caller, 1, Wait::InPlace).await, Err(Error::QueueTimeout(_))));
    let mut granted = Box::pin(admission.admit(&caller, 1, Wait::Patiently));
    assert!((&mut granted).now_or_never().is_none());
    drop(running);
    drop(granted);
    drop(places);
    assert_eq!(admission.load(), Load::default());
}
