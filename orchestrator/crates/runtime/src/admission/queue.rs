//! Who runs next. It does no waiting and reads no clock, so any order of events can be tested.
//!
//! A free slot goes to the key that has the fewest running, and among those to the one that was served longest ago.
//! Within a key it is first come, first served.

use std::collections::{BTreeMap, HashMap};

#[derive(Debug, Clone, Copy)]
pub struct Bounds {
    pub running: usize,
    pub queued: usize,
    /// How many of those running may be batch jobs' samples.
    pub workers: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// It holds a place, and can lose that to another key.
    Placed,
    /// Its caller bounds the wait, and the number of those waiting.
    Patient,
    Batch,
}

#[derive(Debug, Clone)]
pub struct Claim {
    pub key: String,
    pub kind: Kind,
    pub memory_mib: u64,
    /// The key's own limit on those running.
    pub most: usize,
}

/// `W` is the way to tell a waiter.
#[derive(Debug)]
pub struct Queue<W> {
    bounds: Bounds,
    /// What the host could give now, beyond what it keeps spare.
    pub free_mib: u64,
    pub load: Load,
    /// Orders both arrivals and grants.
    clock: u64,
    /// Only the keys that hold or want something.
    lines: HashMap<String, Line<W>>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Load {
    pub running: usize,
    pub workers: usize,
    pub waiting: usize,
    pub places: usize,
    pub reserved_mib: u64,
}

#[derive(Debug)]
struct Line<W> {
    running: usize,
    places: usize,
    served: u64,
    /// By ticket. Samples wait apart, since they may be held up when others are not.
    waiting: [BTreeMap<u64, (Claim, W)>; 2],
}

impl<W> Queue<W> {
    pub fn new(bounds: Bounds) -> Queue<W> {
        Queue { bounds, free_mib: u64::MAX, load: Load::default(), clock: 0, lines: HashMap::new() }
    }

    fn line(&mut self, key: &str) -> &mut Line<W> {
        let new = Line { running: 0, places: 0, served: self.clock, waiting: Default::default() };
        self.lines.entry(key.into()).or_insert(new)
    }

    fn tidy(&mut self, key: &str) {
        let is_idle =
            |line: &Line<W>| line.running + line.places == 0 && line.waiting.iter().all(BTreeMap::is_empty);
        if self.lines.get(key).is_some_and(is_idle) {
            self.lines.remove(key);
        }
    }

    /// The newest waiter of the key that has the most places, if that leaves it no fewer than this one.
    fn victim(&self, key: &str) -> Option<(&str, u64)> {
        let own = self.lines.get(key).map_or(0, |line| line.places);
        let others = self.lines.iter().filter(|(_, line)| line.places > own + 1).filter_map(|(key, line)| {
            let (ticket, _) =
                line.waiting[0].iter().rev().find(|(_, (claim, _))| claim.kind == Kind::Placed)?;
            Some((line.places, *ticket, key.as_str()))
        });
        others.max().map(|(_, ticket, key)| (key, ticket))
    }

    fn is_full(&self) -> bool {
        self.load.places >= self.bounds.running + self.bounds.queued
    }

    pub fn has_place_for(&self, key: &str) -> bool {
        !self.is_full() || self.victim(key).is_some()
    }

    /// `None` if it is refused, and else whoever must leave for it.
    pub fn take_place(&mut self, key: &str) -> Option<Option<W>> {
        let mut displaced = None;
        if self.is_full() {
            let (other, ticket) = self.victim(key).map(|(other, ticket)| (other.to_owned(), ticket))?;
            displaced = self.leave(&other, ticket);
        }
        self.load.places += 1;
        self.line(key).places += 1;
        Some(displaced)
    }

    pub fn free_place(&mut self, key: &str) {
        self.load.places -= 1;
        self.line(key).places -= 1;
        self.tidy(key);
    }

    /// Returns its ticket.
    pub fn join(&mut self, claim: Claim, waiter: W) -> u64 {
        (self.clock, self.load.waiting) = (self.clock + 1, self.load.waiting + 1);
        let ticket = self.clock;
        self.line(&claim.key).waiting[usize::from(claim.kind == Kind::Batch)].insert(ticket, (claim, waiter));
        ticket
    }

    /// Does nothing if it has had its answer.
    pub fn leave(&mut self, key: &str, ticket: u64) -> Option<W> {
        let (_, waiter) =
            self.lines.get_mut(key)?.waiting.iter_mut().find_map(|list| list.remove(&ticket))?;
        self.load.waiting -= 1;
        self.tidy(key);
        Some(waiter)
    }

    /// What those running have taken already is counted twice, since it is not known, and that errs on the safe side.
    pub fn has_memory_for(&self, memory_mib: u64) -> bool {
        self.load.reserved_mib + memory_mib <= self.free_mib
    }

    fn first<'a>(&self, line: &'a Line<W>) -> Option<(u64, &'a Claim)> {
        let lists = &line.waiting[..1 + usize::from(self.load.workers < self.bounds.workers)];
        let (ticket, (claim, _)) =
            lists.iter().filter_map(BTreeMap::first_key_value).min_by_key(|(ticket, _)| **ticket)?;
        (line.running < claim.most).then_some((*ticket, claim))
    }

    /// The next to run, if any may. Give its claim back to [`Queue::release`].
    pub fn grant(&mut self) -> Option<(Claim, W)> {
        if self.load.waiting == 0 || self.load.running >= self.bounds.running {
            return None;
        }
        let ready = self.lines.values().filter_map(|line| Some((line, self.first(line)?)));
        let (_, (ticket, claim)) =
            ready.min_by_key(|(line, (ticket, _))| (line.running, line.served, *ticket))?;
        // Smaller claims wait behind it, and it runs alone if it must, so that it is not shut out for good.
        if self.load.running > 0 && !self.has_memory_for(claim.memory_mib) {
            return None;
        }
        let claim = claim.clone();
        self.clock += 1;
        let (now, line) = (self.clock, self.line(&claim.key));
        (line.running, line.served) = (line.running + 1, now);
        self.load.running += 1;
        self.load.workers += usize::from(claim.kind == Kind::Batch);
        self.load.reserved_mib += claim.memory_mib;
        self.leave(&claim.key, ticket).map(|waiter| (claim, waiter))
    }

    pub fn release(&mut self, claim: &Claim) {
        self.load.running -= 1;
        self.load.workers -= usize::from(claim.kind == Kind::Batch);
        self.load.reserved_mib -= claim.memory_mib;
        // Or a key that came during this run would count as served later, and wait for another.
        self.clock += 1;
        let (now, line) = (self.clock, self.line(&claim.key));
        (line.running, line.served) = (line.running - 1, now);
        self.tidy(&claim.key);
    }
}
