//! A limit of the server's, of which each key may have only its share.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use flashpan_host::lock;

use super::Tenant;

#[derive(Debug, Clone)]
pub struct Quota {
    most: usize,
    /// In all, and by key.
    counts: Arc<Mutex<(usize, HashMap<String, usize>)>>,
}

/// Dropping it gives its amount back.
#[derive(Debug)]
pub struct Permit {
    quota: Quota,
    key: String,
    most: usize,
    amount: usize,
}

impl Quota {
    pub fn new(most: usize) -> Quota {
        Quota { most, counts: Arc::default() }
    }

    pub fn total(&self) -> usize {
        lock(&self.counts).0
    }

    /// For nothing yet, and to grow until the key has `most`.
    pub fn open(&self, tenant: &Tenant, most: usize) -> Permit {
        Permit { quota: self.clone(), key: tenant.id.clone(), most, amount: 0 }
    }

    pub fn take(&self, tenant: &Tenant) -> Option<Permit> {
        let mut ticket = self.open(tenant, tenant.share_of(self.most));
        ticket.grow(1).then_some(ticket)
    }

    /// For slow work that few wait for.
    pub async fn wait(&self, tenant: &Tenant) -> Permit {
        let mut ticket = self.open(tenant, tenant.share_of(self.most));
        ticket.wait().await;
        ticket
    }
}

impl Permit {
    pub fn grow(&mut self, amount: usize) -> bool {
        self.add(amount, false)
    }

    /// For what is held already, and cannot be refused. The key's next requests are refused in its place.
    pub fn charge(&mut self, amount: usize) {
        self.add(amount, true);
    }

    fn add(&mut self, amount: usize, is_forced: bool) -> bool {
        let (all, by_key) = &mut *lock(&self.quota.counts);
        let own = by_key.get(&self.key).copied().unwrap_or(0);
        let fits = *all + amount <= self.quota.most && own + amount <= self.most;
        if (fits || is_forced) && amount > 0 {
            (*all, self.amount) = (*all + amount, self.amount + amount);
            by_key.insert(self.key.clone(), own + amount);
        }
        fits
    }

    /// Hands on all that it has, and can grow again.
    pub fn split(&mut self) -> Permit {
        Permit {
            quota: self.quota.clone(),
            key: self.key.clone(),
            amount: std::mem::take(&mut self.amount),
            ..*self
        }
    }

    /// Until it has grown by one.
    pub async fn wait(&mut self) {
        while !self.grow(1) {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let (all, by_key) = &mut *lock(&self.quota.counts);
        *all -= self.amount;
        if let Some((key, own)) = by_key.remove_entry(&self.key).filter(|(_, own)| *own > self.amount) {
            by_key.insert(key, own - self.amount);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_held_to_its_part_and_all_to_the_whole() {
        let (quota, [one, other]) =
            (Quota::new(5), ["a", "b"].map(|id| Tenant { id: id.into(), ..Tenant::default() }));
        let [mut first, mut second, mut others] = [&one, &one, &other].map(|tenant| quota.open(tenant, 3));
        assert_eq!([first.grow(2), second.grow(2), second.grow(1)], [true, false, true]);
        assert_eq!([others.grow(3), others.grow(2)], [false, true]);
        drop(first);
        assert!(second.grow(2));
        drop((second, others));
        assert_eq!(*lock(&quota.counts), (0, HashMap::new()));
    }
}
