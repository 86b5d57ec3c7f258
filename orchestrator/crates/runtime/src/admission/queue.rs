//! The queue that decides who runs next. It does no waiting and reads no clock, so any order of events can be tested.
//!
//! A free slot goes to the owner who has the fewest running, and among those to the one who was served longest ago. One
//! owner's requests are served in the order that they came in.
//!
//! A lone owner gets every slot, and a run is never preempted. So an owner who has less than its fair share does not wait
//! for the others' runs to end: it gets an extra slot beyond the limit. The excess drains away as those runs end, since
//! nobody else is admitted meanwhile, and until then the cgroups share the CPUs between the owners.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use flashpan_types::OwnerId;

/// A run that reserves no more than this may always be an owner's first beside one other owner's runs.
const SMALL_RUN_MIB: u64 = 512;

/// `AdmissionLimits` limits how many programs may run, and how many more requests may wait. Extra slots can double
/// `running` and `workers`.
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
    /// These owners' requests wait even for a free slot. Their jobs' samples do not.
    pub held_back: BTreeSet<OwnerId>,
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
    workers: usize,
    reserved_mib: u64,
    places: usize,
    last_served: u64,
    /// The waiters by their tickets, which rise in order of arrival.
    requests: BTreeMap<u64, Waiter<W>>,
    /// Jobs' samples wait apart, since the limit on workers may hold them up when it holds up no other request.
    samples: BTreeMap<u64, Waiter<W>>,
}

impl<W> OwnerQueue<W> {
    fn has_or_wants_slot(&self) -> bool {
        self.running > 0 || !self.requests.is_empty() || !self.samples.is_empty()
    }

    fn has_or_wants_worker(&self) -> bool {
        self.workers > 0 || !self.samples.is_empty()
    }
}

/// A `SharedLimit` is a limit on slots, as it stands between the owners who hold or want them now.
#[derive(Debug, Clone, Copy)]
struct SharedLimit {
    limit: usize,
    in_use: usize,
    owners: usize,
}

impl SharedLimit {
    /// Returns whether an owner who holds `held` of these slots may have one more.
    fn admits(self, held: usize) -> bool {
        let fair_share = (self.limit / self.owners.max(1)).max(1);
        self.in_use < self.limit || (held < fair_share && self.in_use < 2 * self.limit)
    }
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
        FairQueue {
            limits,
            free_mib: u64::MAX,
            held_back: BTreeSet::new(),
            load: Load::default(),
            clock: 0,
            owners: HashMap::new(),
        }
    }

    fn owner_queue(&mut self, owner: &OwnerId) -> &mut OwnerQueue<W> {
        let new = OwnerQueue {
            running: 0,
            workers: 0,
            reserved_mib: 0,
            places: 0,
            last_served: self.clock,
            requests: BTreeMap::new(),
            samples: BTreeMap::new(),
        };
        self.owners.entry(owner.clone()).or_insert(new)
    }

    fn forget_if_idle(&mut self, owner: &OwnerId) {
        let is_idle =
            |owner_queue: &OwnerQueue<W>| owner_queue.places == 0 && !owner_queue.has_or_wants_slot();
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

    /// Returns whether `owner` may have the place that goes with an extra slot. Without it, an owner whose runs held
    /// every place would keep the others out.
    fn has_extra_place_for(&self, owner: &OwnerId) -> bool {
        self.owners.get(owner).is_none_or(|owner_queue| owner_queue.places == 0)
            && self.load.places < 2 * self.limits.running + self.limits.queued
    }

    /// Returns whether [`FairQueue::take_place`] would succeed.
    pub fn has_queue_room_for(&self, owner: &OwnerId) -> bool {
        !self.is_full() || self.displaceable(owner).is_some() || self.has_extra_place_for(owner)
    }

    /// Gives `owner` a place. If the queue is full, that is another owner's waiter's place, an extra one, or none.
    pub fn take_place(&mut self, owner: &OwnerId) -> PlaceTaken<W> {
        let mut displaced = None;
        if self.is_full() {
            match self.displaceable(owner) {
                Some((other, ticket)) => displaced = self.leave(&other.clone(), ticket),
                None if self.has_extra_place_for(owner) => {}
                None => return PlaceTaken::Refused,
            }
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

    /// Returns whether there is memory for a long-lived sandbox of `owner`. What another owner has reserved counts for at
    /// most half of the free memory, or its runs could keep every sandbox from starting.
    pub fn has_memory_for_sandbox(&self, owner: &OwnerId, memory_mib: u64) -> bool {
        let others = self.owners.iter().filter(|(other, _)| *other != owner);
        let largest_mib = others.map(|(_, owner_queue)| owner_queue.reserved_mib).max().unwrap_or(0);
        let disregarded_mib = largest_mib.saturating_sub(self.free_mib / 2);
        self.load.reserved_mib - disregarded_mib + memory_mib <= self.free_mib
    }

    /// Returns whether there is memory for the run of an owner who has nothing running.
    ///
    /// The largest reservation is disregarded, or one owner could reserve everything. If that owner then uses what it
    /// reserved and the host runs short, the memory monitor makes it pay. So a large run does this only to a larger one.
    fn has_memory_for_first_run(&self, memory_mib: u64) -> bool {
        let largest_mib = self.owners.values().map(|owner_queue| owner_queue.reserved_mib).max().unwrap_or(0);
        let others_mib = self.load.reserved_mib - largest_mib;
        // A run that never fits runs alone, so that it is not shut out for good.
        self.load.running == 0
            || self.has_memory_for(memory_mib)
            || (memory_mib <= largest_mib.max(SMALL_RUN_MIB)
                && (others_mib == 0 || others_mib + memory_mib <= self.free_mib))
    }

    /// Returns how many slots `owner` can count on, beside the other owners who hold or want some now.
    pub fn fair_share(&self, owner: &OwnerId) -> usize {
        let others =
            self.owners.iter().filter(|(id, owner_queue)| *id != owner && owner_queue.has_or_wants_slot());
        (self.limits.running / (others.count() + 1)).max(1)
    }

    /// Returns the next waiter of each owner that no limit on slots holds up.
    fn ready_waiters(&self) -> impl Iterator<Item = (&OwnerQueue<W>, u64, &SlotRequest)> {
        let owners = || self.owners.values();
        let slots = SharedLimit {
            limit: self.limits.running,
            in_use: self.load.running,
            owners: owners().filter(|owner_queue| owner_queue.has_or_wants_slot()).count(),
        };
        let workers = SharedLimit {
            limit: self.limits.workers,
            in_use: self.load.workers,
            owners: owners().filter(|owner_queue| owner_queue.has_or_wants_worker()).count(),
        };
        owners().filter(move |owner_queue| slots.admits(owner_queue.running)).filter_map(move |owner_queue| {
            let sample =
                owner_queue.samples.first_key_value().filter(|_| workers.admits(owner_queue.workers));
            let request = owner_queue
                .requests
                .first_key_value()
                .filter(|(_, waiter)| !self.held_back.contains(&waiter.request.owner));
            let candidates = request.into_iter().chain(sample);
            let (ticket, Waiter { request, .. }) = candidates.min_by_key(|(ticket, _)| **ticket)?;
            (owner_queue.running < request.max_running).then_some((owner_queue, *ticket, request))
        })
    }

    /// Returns the ticket and the request of the waiter who may run now.
    fn next_waiter(&self) -> Option<(u64, &SlotRequest)> {
        let mut ready: Vec<_> = self.ready_waiters().collect();
        ready.sort_unstable_by_key(|(owner_queue, ticket, _)| {
            (owner_queue.running, owner_queue.last_served, *ticket)
        });
        // Smaller requests wait behind a large one, so that it is not shut out. Only an owner's first run may pass it.
        let (_, (_, ticket, request)) =
            ready.into_iter().enumerate().find(|(turn, (owner_queue, _, request))| {
                if owner_queue.running == 0 {
                    self.has_memory_for_first_run(request.memory_mib)
                } else {
                    *turn == 0 && self.has_memory_for(request.memory_mib)
                }
            })?;
        Some((ticket, request))
    }

    /// Returns how much memory must be free for one more waiter to run, if only memory holds some waiter up.
    pub fn memory_wanted_mib(&self) -> Option<u64> {
        let ready = self.ready_waiters();
        let (_, _, request) = ready
            .min_by_key(|(owner_queue, ticket, _)| (owner_queue.running, owner_queue.last_served, *ticket))?;
        Some(self.load.reserved_mib + request.memory_mib)
    }

    /// Removes and returns the next waiter, if any may run. Its request must be given back to [`FairQueue::release`].
    pub fn grant(&mut self) -> Option<(SlotRequest, W)> {
        if self.load.waiting == 0 {
            return None;
        }
        let (ticket, request) = self.next_waiter()?;
        let request = request.clone();
        let workers = usize::from(request.wait == Wait::Job);
        let now = self.tick();
        let owner_queue = self.owner_queue(&request.owner);
        owner_queue.running += 1;
        owner_queue.workers += workers;
        owner_queue.reserved_mib += request.memory_mib;
        owner_queue.last_served = now;
        self.load.running += 1;
        self.load.workers += workers;
        self.load.reserved_mib += request.memory_mib;
        self.leave(&request.owner, ticket).map(|waiter| (request, waiter))
    }

    /// Frees the slot and the memory of a request that was granted.
    pub fn release(&mut self, request: &SlotRequest) {
        let workers = usize::from(request.wait == Wait::Job);
        self.load.running -= 1;
        self.load.workers -= workers;
        self.load.reserved_mib -= request.memory_mib;
        // The end of a run counts as service too. Otherwise an owner who arrived during the run would count as served
        // later, and would wait for another run.
        let now = self.tick();
        let owner_queue = self.owner_queue(&request.owner);
        owner_queue.running -= 1;
        owner_queue.workers -= workers;
        owner_queue.reserved_mib -= request.memory_mib;
        owner_queue.last_served = now;
        self.forget_if_idle(&request.owner);
    }
}
