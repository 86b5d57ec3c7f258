//! The queue that decides who runs next. It does no waiting and reads no clock, so any order of events can be tested.
//!
//! A free slot goes to the owner who has the fewest running, and among those to the one who was served longest ago. One
//! owner's requests are served in the order that they came in.

use std::collections::{BTreeMap, HashMap};

use flashpan_types::OwnerId;

/// `AdmissionLimits` limits how many programs may run, and how many more requests may wait.
#[derive(Debug, Clone, Copy)]
pub struct AdmissionLimits {
    pub running: usize,
    pub queued: usize,
    /// How many of those running may be jobs' samples.
    pub workers: usize,
}

/// A `Wait` says how a caller waits for its slot.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Wait {
    /// The caller holds a place in the bounded queue, and can lose it to an owner who has fewer.
    Bounded,
    /// The caller holds no place. It must itself bound the wait, and the number of those waiting.
    Unbounded,
    /// The caller is one of a job's workers. It holds no place, and counts against the limit on workers.
    Job,
}

/// A `SlotRequest` is a caller's request to run one program.
#[derive(Debug, Clone)]
pub struct SlotRequest {
    pub owner: OwnerId,
    pub wait: Wait,
    /// The memory to reserve while it runs.
    pub memory_mib: u64,
    /// The owner's own limit on how many of its programs run at once.
    pub max_running: usize,
}

/// A `FairQueue` grants slots fairly between owners. `W` is the means to notify a waiter.
#[derive(Debug)]
pub struct FairQueue<W> {
    limits: AdmissionLimits,
    /// The memory that the host could give now, beyond what it keeps spare.
    pub free_mib: u64,
    pub load: Load,
    /// A counter that orders both arrivals and grants.
    clock: u64,
    /// Only the owners who hold or want something have an entry.
    owners: HashMap<OwnerId, OwnerQueue<W>>,
}

/// A `Load` counts what admission has granted, and who is waiting.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Load {
    pub running: usize,
    pub workers: usize,
    pub waiting: usize,
    /// How many places of the bounded queue are held, by requests that run as well as those that wait.
    pub places: usize,
    pub reserved_mib: u64,
}

#[derive(Debug)]
struct OwnerQueue<W> {
    running: usize,
    places: usize,
    last_served: u64,
    /// The waiters by their tickets, which rise in order of arrival.
    requests: BTreeMap<u64, Waiter<W>>,
    /// Jobs' samples wait apart, since the limit on workers may hold them up when it holds up no other request.
    samples: BTreeMap<u64, Waiter<W>>,
}

#[derive(Debug)]
struct Waiter<W> {
    request: SlotRequest,
    notifier: W,
}

/// A `PlaceTaken` is the answer to a caller who asks for a place in the bounded queue.
#[derive(Debug)]
pub enum PlaceTaken<W> {
    /// The queue is full, and the caller has no place.
    Refused,
    Free,
    /// The caller has the place of this waiter, who has left the queue.
    Displaced(W),
}

impl<W> FairQueue<W> {
    /// Returns an empty queue, which has no limit on memory until `free_mib` is set.
    pub fn new(limits: AdmissionLimits) -> FairQueue<W> {
        FairQueue { limits, free_mib: u64::MAX, load: Load::default(), clock: 0, owners: HashMap::new() }
    }

    fn owner_queue(&mut self, owner: &OwnerId) -> &mut OwnerQueue<W> {
        let new = OwnerQueue {
            running: 0,
            places: 0,
            last_served: self.clock,
            requests: BTreeMap::new(),
            samples: BTreeMap::new(),
        };
        self.owners.entry(owner.clone()).or_insert(new)
    }

    fn forget_if_idle(&mut self, owner: &OwnerId) {
        let is_idle = |owner_queue: &OwnerQueue<W>| {
            owner_queue.running + owner_queue.places == 0
                && owner_queue.requests.is_empty()
                && owner_queue.samples.is_empty()
        };
        if self.owners.get(owner).is_some_and(is_idle) {
            self.owners.remove(owner);
        }
    }

    /// Returns the owner and the ticket of the waiter who would lose its place to `owner`: the newest waiter of the
    /// owner who has the most places, if that leaves it no fewer than `owner` has.
    fn displaceable(&self, owner: &OwnerId) -> Option<(&OwnerId, u64)> {
        let own_places = self.owners.get(owner).map_or(0, |owner_queue| owner_queue.places);
        let others =
            self.owners.iter().filter(|(_, owner_queue)| owner_queue.places > own_places + 1).filter_map(
                |(owner, owner_queue)| {
                    let (ticket, _) = owner_queue
                        .requests
                        .iter()
                        .rev()
                        .find(|(_, waiter)| waiter.request.wait == Wait::Bounded)?;
                    Some((owner_queue.places, *ticket, owner))
                },
            );
        others.max().map(|(_, ticket, owner)| (owner, ticket))
    }

    fn is_full(&self) -> bool {
        self.load.places >= self.limits.running + self.limits.queued
    }

    /// Returns whether [`FairQueue::take_place`] would succeed.
    pub fn has_queue_room_for(&self, owner: &OwnerId) -> bool {
        !self.is_full() || self.displaceable(owner).is_some()
    }

    /// Gives `owner` a place. If the queue is full, that is another owner's waiter's place, or none.
    pub fn take_place(&mut self, owner: &OwnerId) -> PlaceTaken<W> {
        let mut displaced = None;
        if self.is_full() {
            let Some((other, ticket)) = self.displaceable(owner) else { return PlaceTaken::Refused };
            displaced = self.leave(&other.clone(), ticket);
        }
        self.load.places += 1;
        self.owner_queue(owner).places += 1;
        displaced.map_or(PlaceTaken::Free, PlaceTaken::Displaced)
    }

    /// Gives back one of `owner`'s places.
    pub fn free_place(&mut self, owner: &OwnerId) {
        self.load.places -= 1;
        self.owner_queue(owner).places -= 1;
        self.forget_if_idle(owner);
    }

    /// Adds a waiter, and returns its ticket.
    pub fn join(&mut self, request: SlotRequest, notifier: W) -> u64 {
        let ticket = self.tick();
        self.load.waiting += 1;
        let owner_queue = self.owner_queue(&request.owner);
        let waiters =
            if request.wait == Wait::Job { &mut owner_queue.samples } else { &mut owner_queue.requests };
        waiters.insert(ticket, Waiter { request, notifier });
        ticket
    }

    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    /// Removes a waiter, and returns its notifier. It does nothing if the waiter has had its answer.
    pub fn leave(&mut self, owner: &OwnerId, ticket: u64) -> Option<W> {
        let owner_queue = self.owners.get_mut(owner)?;
        let waiter = owner_queue.requests.remove(&ticket).or_else(|| owner_queue.samples.remove(&ticket))?;
        self.load.waiting -= 1;
        self.forget_if_idle(owner);
        Some(waiter.notifier)
    }

    /// Returns whether `memory_mib` more can be reserved. What running programs have taken already is not known, so it
    /// is counted twice, which errs on the safe side.
    pub fn has_memory_for(&self, memory_mib: u64) -> bool {
        self.load.reserved_mib + memory_mib <= self.free_mib
    }

    /// Returns the ticket and the request of the owner's next waiter, unless a limit on running holds it up.
    fn next_waiter<'a>(&self, owner_queue: &'a OwnerQueue<W>) -> Option<(u64, &'a SlotRequest)> {
        let sample =
            owner_queue.samples.first_key_value().filter(|_| self.load.workers < self.limits.workers);
        let candidates = owner_queue.requests.first_key_value().into_iter().chain(sample);
        let (ticket, Waiter { request, .. }) = candidates.min_by_key(|(ticket, _)| **ticket)?;
        (owner_queue.running < request.max_running).then_some((*ticket, request))
    }

    /// Removes and returns the next waiter, if any may run. Its request must be given back to [`FairQueue::release`].
    pub fn grant(&mut self) -> Option<(SlotRequest, W)> {
        if self.load.waiting == 0 || self.load.running >= self.limits.running {
            return None;
        }
        let ready = self
            .owners
            .values()
            .filter_map(|owner_queue| Some((owner_queue, self.next_waiter(owner_queue)?)));
        let (_, (ticket, request)) = ready.min_by_key(|(owner_queue, (ticket, _))| {
            (owner_queue.running, owner_queue.last_served, *ticket)
        })?;
        // Smaller requests wait behind a large one, which runs alone if it must, so that it is not shut out for good.
        if self.load.running > 0 && !self.has_memory_for(request.memory_mib) {
            return None;
        }
        let request = request.clone();
        let now = self.tick();
        let owner_queue = self.owner_queue(&request.owner);
        owner_queue.running += 1;
        owner_queue.last_served = now;
        self.load.running += 1;
        self.load.workers += usize::from(request.wait == Wait::Job);
        self.load.reserved_mib += request.memory_mib;
        self.leave(&request.owner, ticket).map(|waiter| (request, waiter))
    }

    /// Frees the slot and the memory of a request that was granted.
    pub fn release(&mut self, request: &SlotRequest) {
        self.load.running -= 1;
        self.load.workers -= usize::from(request.wait == Wait::Job);
        self.load.reserved_mib -= request.memory_mib;
        // The end of a run counts as service too. Otherwise an owner who arrived during the run would count as served
        // later, and would wait for another run.
        let now = self.tick();
        let owner_queue = self.owner_queue(&request.owner);
        owner_queue.running -= 1;
        owner_queue.last_served = now;
        self.forget_if_idle(&request.owner);
    }
}
