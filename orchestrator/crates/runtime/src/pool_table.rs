//! Which pools are kept, and which gives way to a new one.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use flashpan_backend::TenantId;
use flashpan_image::BASE;
use tokio::time::Instant;

use crate::pool::Pool;
use crate::shared_task::SharedTask;
use crate::tiers::BackendKey;

const MAX_POOLS: usize = 32;
const MAX_POOLS_PER_TENANT: usize = 16;

/// A pool that is being prepared cannot be evicted, so a tenant may have only this many besides the default image's.
const MAX_PREPARING_PER_TENANT: usize = 8;

/// A caller who was told to retry has this long to come back for the pool that has been prepared meanwhile.
const RETRY_TIME: Duration = Duration::from_secs(60);

/// A pool that has not been used for this long is dropped.
const IDLE_TIME: Duration = Duration::from_secs(600);

/// A `PoolTable` holds the pools of all tenants. Dropping a pool can be slow, so it hands back those that it removes.
#[derive(Debug, Default)]
pub struct PoolTable {
    pub entries: HashMap<BackendKey, PoolEntry>,
}

/// A `PoolEntry` is a pool that has been started, and may not be ready yet.
#[derive(Debug)]
pub struct PoolEntry {
    pub pool: SharedTask<Arc<Pool>>,
    pub last_used: Instant,
    /// Whether any caller has been given the pool.
    pub has_served: bool,
}

/// `NoRoom` says that a new pool must wait until another has been prepared.
#[derive(Debug)]
pub struct NoRoom;

fn has_default_image(key: &BackendKey) -> bool {
    key.source.as_ref().is_none_or(|source| source.name == BASE)
}

/// Returns whether the pool of `key` is kept whatever happens, which the operator's of the default image are.
fn is_permanent(key: &BackendKey) -> bool {
    key.tenant == TenantId::Operator && has_default_image(key)
}

impl PoolEntry {
    /// Returns the entry of a pool that has just been asked for.
    pub fn new(pool: SharedTask<Arc<Pool>>) -> PoolEntry {
        PoolEntry { pool, last_used: Instant::now(), has_served: false }
    }

    /// Returns the pool, if it has started.
    pub fn started(&self) -> Option<Arc<Pool>> {
        self.pool.peek()?.ok()
    }

    /// Returns whether evicting the pool would throw away work that a caller is still waiting for.
    fn is_preparing(&self) -> bool {
        match self.pool.peek() {
            None => true,
            Some(Ok(_)) => !self.has_served && self.last_used.elapsed() < RETRY_TIME,
            Some(Err(_)) => false,
        }
    }
}

impl PoolTable {
    /// Makes room for a pool of `key`, and returns the pool that had to go, if any.
    ///
    /// That is the least recently used of the tenant that has the most, and never that of a tenant who has fewer than the
    /// caller. A tenant's pools of the default image are its last to go.
    pub fn make_room(&mut self, key: &BackendKey) -> Result<Option<PoolEntry>, NoRoom> {
        if let Some(replaced) = self.entries.remove(key) {
            return Ok(Some(replaced));
        }
        let of_tenant = |tenant| {
            self.entries.iter().filter(move |(other, _)| other.tenant == tenant && !is_permanent(other))
        };
        let preparing = of_tenant(key.tenant.clone()).filter(|(_, entry)| entry.is_preparing()).count();
        if preparing >= MAX_PREPARING_PER_TENANT && !has_default_image(key) {
            return Err(NoRoom);
        }
        let own_count = of_tenant(key.tenant.clone()).count();
        let has_own_limit = own_count >= MAX_POOLS_PER_TENANT;
        if !has_own_limit && self.entries.len() < MAX_POOLS {
            return Ok(None);
        }
        let candidates = self.entries.iter().filter_map(|(other, entry)| {
            let count = of_tenant(other.tenant.clone()).count();
            let gives_way = if has_own_limit { other.tenant == key.tenant } else { count >= own_count };
            let is_last_to_go = has_default_image(other)
                && of_tenant(other.tenant.clone()).any(|(sibling, _)| !has_default_image(sibling));
            let is_kept = is_permanent(other) || is_last_to_go || entry.is_preparing();
            (gives_way && !is_kept).then_some((other, count, entry.last_used))
        });
        match candidates.min_by_key(|&(_, count, last_used)| (std::cmp::Reverse(count), last_used)) {
            Some((evicted, ..)) => Ok(self.entries.remove(&evicted.clone())),
            // A tenant's first pool does not wait for other tenants' preparations.
            None if own_count == 0 && self.entries.len() < 2 * MAX_POOLS => Ok(None),
            None => Err(NoRoom),
        }
    }

    /// Removes the pools that are idle. The key that called last keeps those of the default image, so that a lone key
    /// always finds them ready.
    pub fn remove_idle(&mut self) -> Vec<PoolEntry> {
        let of_keys = self.entries.iter().filter(|(key, _)| key.tenant != TenantId::Operator);
        let last_caller = of_keys.max_by_key(|(_, entry)| entry.last_used).map(|(key, _)| key.tenant.clone());
        let is_idle = |key: &BackendKey, entry: &mut PoolEntry| {
            let is_kept =
                is_permanent(key) || (has_default_image(key) && last_caller.as_ref() == Some(&key.tenant));
            !is_kept && entry.last_used.elapsed() > IDLE_TIME && !entry.is_preparing()
        };
        self.entries.extract_if(is_idle).map(|(_, entry)| entry).collect()
    }
}

#[cfg(test)]
mod tests {
    use flashpan_backend::BackendFactory;
    use flashpan_backend::fake::FakeBackend;
    use flashpan_image::ResolvedImage;
    use flashpan_image::name::Digest;
    use flashpan_types::policy::Tier;
    use tokio::time::advance;

    use super::*;
    use crate::tiers::Tiers;

    /// Returns the key of a tenant's image. Image 0 is the default one.
    fn key(tenant: usize, image: usize) -> BackendKey {
        let name = if image == 0 { BASE.into() } else { format!("image-{image}") };
        BackendKey {
            tenant: TenantId::Key(tenant.to_string().as_str().into()),
            tier: Tier::Container,
            source: Some(ResolvedImage { digest: Digest::of(name.as_bytes()), name, is_trusted: false }),
        }
    }

    async fn ready_pool() -> SharedTask<Arc<Pool>> {
        let tiers = Tiers::on(BackendFactory::fake(FakeBackend::default()).unwrap());
        SharedTask::done(Arc::new(
            Pool::start(tiers.prove(Tier::Container, BASE).await.unwrap(), 0).await.unwrap(),
        ))
    }

    /// Adds an entry if there is room, and lets a moment pass.
    async fn add(table: &mut PoolTable, key: BackendKey, entry: PoolEntry) -> bool {
        let has_room = table.make_room(&key).is_ok();
        if has_room {
            table.entries.insert(key, entry);
        }
        advance(Duration::from_millis(1)).await;
        has_room
    }

    async fn serve(table: &mut PoolTable, keys: impl IntoIterator<Item = BackendKey>) {
        let pool = ready_pool().await;
        for key in keys {
            assert!(add(table, key, PoolEntry { has_served: true, ..PoolEntry::new(pool.clone()) }).await);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_pool_that_is_being_prepared_outlasts_any_number_of_other_images() {
        let mut table = PoolTable::default();
        add(&mut table, key(0, 1), PoolEntry::new(SharedTask::start(std::future::pending()))).await;
        advance(2 * IDLE_TIME).await;
        serve(&mut table, (2..100).map(|image| key(0, image))).await;
        serve(&mut table, (1..100).map(|tenant| key(tenant, 0))).await;
        table.remove_idle();
        assert!(table.entries.contains_key(&key(0, 1)));
        assert_eq!(table.entries.len(), MAX_POOLS);
    }

    #[tokio::test(start_paused = true)]
    async fn a_prepared_pool_waits_a_while_for_its_caller() {
        let mut table = PoolTable::default();
        add(&mut table, key(0, 1), PoolEntry::new(ready_pool().await)).await;
        serve(&mut table, (2..50).map(|image| key(0, image))).await;
        assert!(table.entries.contains_key(&key(0, 1)));
        advance(RETRY_TIME).await;
        serve(&mut table, [key(0, 50)]).await;
        assert!(!table.entries.contains_key(&key(0, 1)));
    }

    #[tokio::test(start_paused = true)]
    async fn a_tenant_that_prepares_many_images_holds_up_only_its_own() {
        let mut table = PoolTable::default();
        let preparing = || PoolEntry::new(SharedTask::start(std::future::pending()));
        for image in 1..100 {
            assert_eq!(add(&mut table, key(0, image), preparing()).await, image <= MAX_PREPARING_PER_TENANT);
        }
        assert!(add(&mut table, key(0, 0), preparing()).await);
        assert!(add(&mut table, key(1, 1), preparing()).await);
    }

    #[tokio::test(start_paused = true)]
    async fn a_table_full_of_preparations_still_takes_a_tenants_first_pool() {
        let mut table = PoolTable::default();
        let preparing = || PoolEntry::new(SharedTask::start(std::future::pending()));
        for number in 0..MAX_POOLS {
            assert!(add(&mut table, key(number % 4, number + 1), preparing()).await);
        }
        assert!(add(&mut table, key(4, 1), preparing()).await);
        assert!(!add(&mut table, key(4, 2), preparing()).await);
    }

    #[tokio::test(start_paused = true)]
    async fn a_tenant_with_many_images_evicts_only_its_own_and_keeps_its_default() {
        for others in [1, 30] {
            let mut table = PoolTable::default();
            serve(&mut table, (1..=others).map(|tenant| key(tenant, 1))).await;
            serve(&mut table, (0..100).map(|image| key(0, image))).await;
            assert!((1..=others).all(|tenant| table.entries.contains_key(&key(tenant, 1))));
            assert!(table.entries.contains_key(&key(0, 0)) && table.entries.contains_key(&key(0, 99)));
            assert_eq!(table.entries.len(), MAX_POOLS.min(others + MAX_POOLS_PER_TENANT));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_newcomer_takes_its_place_from_the_tenant_with_the_most() {
        let mut table = PoolTable::default();
        serve(&mut table, (1..=16).map(|tenant| key(tenant, 0))).await;
        serve(&mut table, (1..=16).map(|image| key(0, image))).await;
        serve(&mut table, [key(17, 0)]).await;
        assert!(table.entries.contains_key(&key(1, 0)) && !table.entries.contains_key(&key(0, 1)));
    }

    #[tokio::test(start_paused = true)]
    async fn idle_pools_go_except_the_default_ones_of_the_operator_and_of_the_last_key() {
        let mut table = PoolTable::default();
        let operators = BackendKey { tenant: TenantId::Operator, ..key(0, 0) };
        serve(&mut table, [key(1, 0), key(2, 0), key(2, 1), operators.clone()]).await;
        assert!(table.remove_idle().is_empty());
        advance(IDLE_TIME).await;
        assert_eq!(table.remove_idle().len(), 2);
        assert!(table.entries.contains_key(&operators) && table.entries.contains_key(&key(2, 0)));
    }
}
