//! How microVMs share the disk: first between tenants, and then between each tenant's microVMs.
//!
//! The kernel's weights work only with some I/O schedulers, so the shares are rates, which Firecracker enforces. A rate
//! wastes what its holder does not use. So only the busy microVMs get one, and only while another tenant is at work.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use flashpan_host::lock;
use tokio::time::Instant;

/// No drive is ever faster than this.
pub const MAX_BYTES_PER_SECOND: u64 = 1 << 30;

const DEFAULT_MIB_PER_SECOND: u64 = 256;

/// A microVM is busy if it moves this much in a second, or an eighth of a lower limit.
const BUSY_BYTES: u64 = 1 << 20;

/// A tenant counts as at work, and a microVM as busy, for this long afterwards. So a short rest earns no burst.
const LINGER: Duration = Duration::from_secs(5);

/// A `DiskBudget` is the bandwidth that all of a process's tenants share.
#[derive(Debug)]
pub struct DiskBudget {
    bytes_per_second: u64,
    last_id: AtomicU64,
    /// The tenants that are at work, by their ids.
    tenants: Mutex<HashMap<u64, Activity>>,
}

#[derive(Debug)]
struct Activity {
    last_at: Instant,
    /// When each busy microVM was last busy, by its id.
    busy: HashMap<u64, Instant>,
}

/// A `DiskShare` is one tenant's claim on a [`DiskBudget`].
#[derive(Debug, Clone)]
pub struct DiskShare {
    budget: Arc<DiskBudget>,
    tenant: u64,
}

/// A `DiskUser` is one microVM's claim on its tenant's share. Dropping it leaves its part to the others.
#[derive(Debug)]
pub struct DiskUser {
    share: DiskShare,
    id: u64,
    limit: u64,
}

impl DiskBudget {
    /// Returns a budget of the operator's size, or of the default size.
    pub fn new(mib_per_second: Option<NonZeroU32>) -> DiskBudget {
        let mib = mib_per_second.map_or(DEFAULT_MIB_PER_SECOND, |mib| mib.get().into());
        DiskBudget { bytes_per_second: mib << 20, last_id: AtomicU64::new(0), tenants: Mutex::default() }
    }

    /// Returns the share of a new tenant.
    pub fn share(self: &Arc<Self>) -> DiskShare {
        DiskShare { budget: Arc::clone(self), tenant: self.next_id() }
    }

    fn next_id(&self) -> u64 {
        self.last_id.fetch_add(1, Ordering::Relaxed)
    }
}

impl DiskShare {
    /// Adds a microVM that has just started. That counts as work, since a short run is over before it is ever measured.
    pub fn join(&self) -> DiskUser {
        self.note_work(None);
        DiskUser { share: self.clone(), id: self.budget.next_id(), limit: MAX_BYTES_PER_SECOND }
    }

    fn note_work(&self, busy_user: Option<u64>) {
        let now = Instant::now();
        let mut tenants = lock(&self.budget.tenants);
        tenants.retain(|_, activity| {
            activity.busy.retain(|_, busy_at| now - *busy_at < LINGER);
            now - activity.last_at < LINGER
        });
        let activity = tenants.entry(self.tenant).or_insert(Activity { last_at: now, busy: HashMap::new() });
        activity.last_at = now;
        activity.busy.extend(busy_user.map(|id| (id, now)));
    }
}

impl DiskUser {
    /// Takes the bytes that the microVM moved in the last second, and returns its limit in bytes a second.
    pub fn report(&mut self, bytes: u64) -> u64 {
        if bytes > 0 {
            self.share.note_work((bytes >= BUSY_BYTES.min(self.limit / 8)).then_some(self.id));
        }
        self.limit = self.fair_rate().map_or(MAX_BYTES_PER_SECOND, |rate| rate.min(MAX_BYTES_PER_SECOND));
        self.limit
    }

    /// Returns this microVM's part of the budget, if it is busy and its tenant is not alone.
    fn fair_rate(&self) -> Option<u64> {
        let tenants = lock(&self.share.budget.tenants);
        let own = tenants.get(&self.share.tenant)?;
        let is_busy = own.busy.get(&self.id)?.elapsed() < LINGER;
        let busy_tenants = tenants.values().filter(|activity| !activity.busy.is_empty()).count();
        let parts = (busy_tenants * own.busy.len()) as u64;
        (is_busy && tenants.len() > 1).then(|| self.share.budget.bytes_per_second / parts)
    }
}

impl Drop for DiskUser {
    fn drop(&mut self) {
        if let Some(activity) = lock(&self.share.budget.tenants).get_mut(&self.share.tenant) {
            activity.busy.remove(&self.id);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    fn two_tenants() -> (DiskShare, DiskShare) {
        let budget = Arc::new(DiskBudget::new(NonZeroU32::new(120)));
        (budget.share(), budget.share())
    }

    /// Returns the limits, in MiB a second, once every one of `users` has been seen to be busy.
    fn limits_when_busy<const N: usize>(users: &mut [DiskUser; N]) -> [u64; N] {
        for user in users.iter_mut() {
            user.report(100 * MIB);
        }
        users.each_mut().map(|user| user.report(100 * MIB) / MIB)
    }

    #[tokio::test(start_paused = true)]
    async fn a_lone_tenant_meets_only_the_limit_of_each_microvm() {
        let (tenant, _idle) = two_tenants();
        assert_eq!(limits_when_busy(&mut [tenant.join(), tenant.join()]), [1024, 1024]);
    }

    #[tokio::test(start_paused = true)]
    async fn tenants_get_equal_parts_however_many_microvms_they_have() {
        let (many, one) = two_tenants();
        let mut users = [many.join(), many.join(), many.join(), one.join()];
        assert_eq!(limits_when_busy(&mut users), [20, 20, 20, 60]);
        let [first, second, third, last] = users;
        drop((second, third));
        assert_eq!(limits_when_busy(&mut [first, last]), [60, 60]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_light_user_is_not_limited_and_leaves_the_budget_to_a_busy_one() {
        let (heavy, light) = two_tenants();
        let mut light_user = light.join();
        assert_eq!(limits_when_busy(&mut [heavy.join()]), [120]);
        assert_eq!(light_user.report(4096), MAX_BYTES_PER_SECOND);
    }

    #[tokio::test(start_paused = true)]
    async fn the_limit_is_lifted_once_the_other_tenant_has_rested() {
        let (stays, rests) = two_tenants();
        let mut users = [stays.join(), rests.join()];
        assert_eq!(limits_when_busy(&mut users), [60, 60]);
        tokio::time::advance(LINGER).await;
        assert_eq!(users[0].report(60 * MIB), MAX_BYTES_PER_SECOND);
    }

    #[tokio::test(start_paused = true)]
    async fn a_short_rest_earns_no_burst() {
        let (first, second) = two_tenants();
        let mut users = [first.join(), second.join()];
        limits_when_busy(&mut users);
        tokio::time::advance(LINGER / 2).await;
        assert_eq!(users[0].report(0), 60 * MIB);
    }
}
