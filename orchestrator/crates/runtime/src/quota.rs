//! A limit that all callers share, and of which each key may use only a part.
//!
//! Memory that is in use already cannot be refused, so an owner may be *overdrawn*. Its overdraft counts against it
//! alone, and takes nothing from what the others may have.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};

use flashpan_host::lock;
use flashpan_types::OwnerId;
use tokio::sync::{Notify, watch};

use crate::principal::{Principal, part_of_rest};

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
    /// This is the sum of what has been granted, without overdrafts.
    total: usize,
    /// An owner that holds nothing has no entry.
    by_owner: HashMap<OwnerId, OwnerUsage>,
    overdrawn: watch::Sender<BTreeSet<OwnerId>>,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
struct OwnerUsage {
    held: usize,
    /// This much of what is held is within the limits.
    granted: usize,
}

/// A `Permit` holds an amount of a [`Quota`], and releases it when dropped.
#[derive(Debug)]
pub struct Permit {
    quota: Quota,
    owner: OwnerId,
    owner_limit: usize,
    percent_of_rest: u32,
    amount: usize,
    /// Whether this permit has its owner's turn to overdraw.
    has_turn: bool,
}

impl Quota {
    /// Returns a quota that lets all owners together hold `limit`.
    pub fn new(limit: usize) -> Quota {
        Quota(Arc::new(Shared { limit, usage: Mutex::default(), released: Notify::new() }))
    }

    /// Returns the amount that all owners together hold, without their overdrafts.
    pub fn in_use(&self) -> usize {
        lock(&self.0.usage).total
    }

    /// Returns the amount that `owner` holds.
    pub fn held_by(&self, owner: &OwnerId) -> usize {
        lock(&self.0.usage).of(owner).held
    }

    /// Returns a receiver that follows which owners are overdrawn.
    pub(crate) fn watch_overdrawn(&self) -> watch::Receiver<BTreeSet<OwnerId>> {
        lock(&self.0.usage).overdrawn.subscribe()
    }

    /// Opens an empty permit that can grow until the caller holds `owner_limit`.
    pub fn open(&self, caller: &Principal, owner_limit: usize) -> Permit {
        let owner = caller.id().clone();
        Permit { quota: self.clone(), owner, owner_limit, percent_of_rest: 100, amount: 0, has_turn: false }
    }

    /// Opens an empty permit that can grow as [`Principal::share_beside`] allows. No share is below `least_share`.
    pub fn open_share(&self, caller: &Principal, least_share: usize) -> Permit {
        let mut permit = self.open(caller, caller.share_of(self.0.limit).max(least_share));
        permit.percent_of_rest = caller.percent_of_rest();
        permit
    }

    /// Takes one unit, unless the quota or the caller's share of it is used up.
    pub fn try_acquire(&self, caller: &Principal) -> Option<Permit> {
        let mut permit = self.open_share(caller, 1);
        permit.try_grow(1).then_some(permit)
    }

    /// Takes one unit, waiting until the quota and the caller's share of it allow that.
    pub async fn acquire(&self, caller: &Principal) -> Permit {
        let mut permit = self.open_share(caller, 1);
        permit.grow_by_one().await;
        permit
    }
}

impl OwnerUsage {
    fn is_overdrawn(self) -> bool {
        self.held > self.granted
    }
}

impl QuotaUsage {
    fn of(&self, owner: &OwnerId) -> OwnerUsage {
        self.by_owner.get(owner).copied().unwrap_or_default()
    }

    /// Sets what `owner` holds. Up to `allowed` of it is granted, and no grant that is still in use is taken back.
    fn set(&mut self, owner: &OwnerId, held: usize, allowed: usize) {
        let old = self.of(owner);
        let new = OwnerUsage { held, granted: held.min(allowed.max(old.granted)) };
        self.total = self.total - old.granted + new.granted;
        if held == 0 {
            self.by_owner.remove(owner);
        } else {
            self.by_owner.insert(owner.clone(), new);
        }
        if new.is_overdrawn() != old.is_overdrawn() {
            self.overdrawn.send_if_modified(|owners| {
                if new.is_overdrawn() { owners.insert(owner.clone()) } else { owners.remove(owner) }
            });
        }
    }
}

impl Permit {
    /// Adds `amount` if both limits allow it, and says whether they did.
    pub fn try_grow(&mut self, amount: usize) -> bool {
        self.grow(amount, |_| false)
    }

    /// Grows the permit to at least `amount` if both limits allow it, and says whether it holds that much.
    pub fn try_grow_to(&mut self, amount: usize) -> bool {
        amount <= self.amount || self.try_grow(amount - self.amount)
    }

    /// Adds one unit, waiting until both limits allow it.
    ///
    /// Every release wakes every waiter, so this suits slow work that few callers wait for.
    pub async fn grow_by_one(&mut self) {
        self.wait_until(|permit| permit.try_grow(1)).await;
    }

    /// Adds `amount`, and overdraws if it must. It waits while another of the owner's permits is overdrawing, so work
    /// of any size gets done, but only one piece of it at a time is beyond the limits.
    pub async fn grow_in_turn(&mut self, amount: usize) {
        self.wait_until(|permit| {
            let mut has_turn = permit.has_turn;
            let has_grown = permit.grow(amount, |usage| {
                has_turn |= !usage.is_overdrawn();
                has_turn
            });
            permit.has_turn = has_turn;
            has_grown
        })
        .await;
    }

    /// Adds `amount` whatever the limits say. This is for memory that is in use already, and so cannot be refused;
    /// the owner's next requests are refused instead.
    pub fn force_grow(&mut self, amount: usize) {
        self.grow(amount, |_| true);
    }

    /// Sets the amount whatever the limits say, as [`Permit::force_grow`] does.
    pub fn resize(&mut self, amount: usize) {
        if amount > self.amount {
            self.force_grow(amount - self.amount);
        } else if amount < self.amount {
            let mut usage = lock(&self.quota.0.usage);
            let held = usage.of(&self.owner).held - (self.amount - amount);
            usage.set(&self.owner, held, 0);
            drop(usage);
            self.amount = amount;
            self.has_turn = false;
            self.quota.0.released.notify_waiters();
        }
    }

    /// Moves the whole amount into a new permit. This one is left empty, and can grow again.
    pub fn split_off(&mut self) -> Permit {
        Permit {
            quota: self.quota.clone(),
            owner: self.owner.clone(),
            owner_limit: self.owner_limit,
            percent_of_rest: self.percent_of_rest,
            amount: std::mem::take(&mut self.amount),
            has_turn: std::mem::take(&mut self.has_turn),
        }
    }

    /// Adds `amount` if it fits or `may_overdraw` agrees, and says whether it did.
    fn grow(&mut self, amount: usize, may_overdraw: impl FnOnce(OwnerUsage) -> bool) -> bool {
        let mut usage = lock(&self.quota.0.usage);
        let own = usage.of(&self.owner);
        let rest = self.quota.0.limit - (usage.total - own.granted);
        let allowed = self.owner_limit.min(part_of_rest(rest, self.percent_of_rest));
        let grows = own.held + amount <= allowed || may_overdraw(own);
        if grows {
            usage.set(&self.owner, own.held + amount, allowed);
            self.amount += amount;
        }
        grows
    }

    async fn wait_until(&mut self, mut attempt: impl FnMut(&mut Permit) -> bool) {
        let quota = self.quota.clone();
        loop {
            // The future is made before the attempt, so that a release between the two is not missed.
            let released = quota.0.released.notified();
            if attempt(self) {
                return;
            }
            released.await;
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.resize(0);
    }
}

#[cfg(test)]
mod tests {
    use flashpan_host::store::keys::{ApiKey, KeyLimits};
    use flashpan_types::RunRules;
    use flashpan_types::policy::RunOptions;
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

    fn key(name: &str) -> Principal {
        let key = ApiKey {
            name: name.into(),
            sha256: name.repeat(64),
            created: String::new(),
            revoked: None,
            is_purged: false,
            is_for_metrics: false,
            quota: KeyLimits::default(),
            ceilings: RunOptions::default(),
        };
        Principal::for_key(key, &RunRules::default())
    }

    #[test]
    fn keys_that_take_all_they_can_leave_some_for_the_next() {
        let quota = Quota::new(4096);
        let take_all = |name| std::iter::from_fn(|| quota.try_acquire(&key(name))).collect::<Vec<_>>();
        let held = ["a", "b", "c", "d"].map(take_all);
        assert_eq!(held.each_ref().map(Vec::len), [2048, 1536, 384, 96]);
        assert_eq!(key("c").share_beside(4096, 2048 + 1536), 384);
    }

    #[test]
    fn an_overdraft_counts_against_its_owner_alone() {
        let quota = Quota::new(100);
        let overdrawn = quota.watch_overdrawn();
        let [mut answer, mut next, mut others] = ["a", "a", "b"].map(|name| quota.open_share(&key(name), 1));
        answer.force_grow(500);
        assert_eq!([next.try_grow(1), others.try_grow(37)], [false, true]);
        assert_eq!(*overdrawn.borrow(), BTreeSet::from([key("a").id().clone()]));
        answer.resize(10);
        assert!(overdrawn.borrow().is_empty() && next.try_grow(1));
    }

    #[test]
    fn one_permit_of_an_owner_overdraws_at_a_time() {
        let quota = Quota::new(100);
        let [mut first, mut second, mut others] = ["a", "a", "b"].map(|name| quota.open_share(&key(name), 1));
        assert!(first.grow_in_turn(60).now_or_never().is_some());
        let mut waiting = std::pin::pin!(second.grow_in_turn(60));
        assert!(waiting.as_mut().now_or_never().is_none());
        assert!(first.grow_in_turn(60).now_or_never().is_some());
        assert!(others.grow_in_turn(60).now_or_never().is_some());
        drop(first);
        assert!(waiting.now_or_never().is_some());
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
