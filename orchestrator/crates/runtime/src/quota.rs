//! A limit that all callers share, and of which each key may use only a part.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use flashpan_host::lock;
use flashpan_types::OwnerId;
use tokio::sync::Notify;

use crate::principal::Principal;

/// A `Quota` counts how much of some resource is in use, in total and by each owner.
#[derive(Debug, Clone)]
pub struct Quota(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    limit: usize,
    usage: Mutex<QuotaUsage>,
    released: Notify,
}

#[derive(Debug, Default)]
struct QuotaUsage {
    total: usize,
    /// An owner that holds nothing has no entry.
    by_owner: HashMap<OwnerId, usize>,
}

/// A `Permit` holds an amount of a [`Quota`], and releases it when dropped.
#[derive(Debug)]
pub struct Permit {
    quota: Quota,
    owner: OwnerId,
    owner_limit: usize,
    amount: usize,
}

impl Quota {
    /// Returns a quota that lets all owners together hold `limit`.
    pub fn new(limit: usize) -> Quota {
        Quota(Arc::new(Shared { limit, usage: Mutex::default(), released: Notify::new() }))
    }

    /// Returns the amount that all owners together hold.
    pub fn in_use(&self) -> usize {
        lock(&self.0.usage).total
    }

    /// Returns the amount that `owner` holds.
    pub fn held_by(&self, owner: &OwnerId) -> usize {
        lock(&self.0.usage).by_owner.get(owner).copied().unwrap_or(0)
    }

    /// Opens an empty permit that can grow until the caller holds `owner_limit`.
    pub fn open(&self, caller: &Principal, owner_limit: usize) -> Permit {
        Permit { quota: self.clone(), owner: caller.id().clone(), owner_limit, amount: 0 }
    }

    /// Takes one unit, unless the quota or the caller's share of it is used up.
    pub fn try_acquire(&self, caller: &Principal) -> Option<Permit> {
        let mut permit = self.open(caller, caller.share_of(self.0.limit));
        permit.try_grow(1).then_some(permit)
    }

    /// Takes one unit, waiting until the quota and the caller's share of it allow that.
    pub async fn acquire(&self, caller: &Principal) -> Permit {
        let mut permit = self.open(caller, caller.share_of(self.0.limit));
        permit.grow_by_one().await;
        permit
    }
}

impl QuotaUsage {
    fn add(&mut self, owner: &OwnerId, amount: usize) {
        if amount > 0 {
            self.total += amount;
            *self.by_owner.entry(owner.clone()).or_default() += amount;
        }
    }

    fn remove(&mut self, owner: &OwnerId, amount: usize) {
        self.total -= amount;
        match self.by_owner.get_mut(owner) {
            Some(held) if *held > amount => *held -= amount,
            _ => {
                self.by_owner.remove(owner);
            }
        }
    }
}

impl Permit {
    /// Adds `amount` if both limits allow it, and says whether they did.
    pub fn try_grow(&mut self, amount: usize) -> bool {
        let mut usage = lock(&self.quota.0.usage);
        let held = usage.by_owner.get(&self.owner).copied().unwrap_or(0);
        let fits = usage.total + amount <= self.quota.0.limit && held + amount <= self.owner_limit;
        if fits {
            usage.add(&self.owner, amount);
            self.amount += amount;
        }
        fits
    }

    /// Adds one unit, waiting until both limits allow it.
    ///
    /// Every release wakes every waiter, so this suits slow work that few callers wait for.
    pub async fn grow_by_one(&mut self) {
        let quota = self.quota.clone();
        loop {
            // The future is made before the attempt, so that a release between the two is not missed.
            let released = quota.0.released.notified();
            if self.try_grow(1) {
                return;
            }
            released.await;
        }
    }

    /// Adds `amount` whatever the limits say. This is for memory that is in use already, and so cannot be refused;
    /// the owner's next requests are refused instead.
    pub fn force_grow(&mut self, amount: usize) {
        lock(&self.quota.0.usage).add(&self.owner, amount);
        self.amount += amount;
    }

    /// Moves the whole amount into a new permit. This one is left empty, and can grow again.
    pub fn split_off(&mut self) -> Permit {
        Permit {
            quota: self.quota.clone(),
            owner: self.owner.clone(),
            owner_limit: self.owner_limit,
            amount: std::mem::take(&mut self.amount),
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if self.amount > 0 {
            lock(&self.quota.0.usage).remove(&self.owner, self.amount);
            self.quota.0.released.notify_waiters();
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn caller(id: &str) -> Principal {
        Principal::operator(id.into(), Arc::default())
    }

    #[test]
    fn a_key_is_held_to_its_part_and_all_to_the_whole() {
        let quota = Quota::new(5);
        let [mut first, mut second, mut others] = ["a", "a", "b"].map(|id| quota.open(&caller(id), 3));
        assert_eq!([first.try_grow(2), second.try_grow(2), second.try_grow(1)], [true, false, true]);
        assert_eq!([others.try_grow(3), others.try_grow(2)], [false, true]);
        drop(first);
        assert!(second.try_grow(2));
        drop((second, others));
        assert_eq!(quota.in_use(), 0);
        assert_eq!(lock(&quota.0.usage).by_owner, HashMap::new());
    }

    /// There is no runtime here, so a wait that slept on a timer would panic.
    #[test]
    fn a_waiter_gets_its_permit_as_soon_as_one_is_released() {
        let quota = Quota::new(1);
        let caller = caller("a");
        let held = quota.try_acquire(&caller).unwrap();
        let mut waiting = std::pin::pin!(quota.acquire(&caller));
        assert!(waiting.as_mut().now_or_never().is_none());
        drop(held);
        assert!(waiting.now_or_never().is_some());
    }
}
