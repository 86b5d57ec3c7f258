//! Tenants: the callers whose sandboxes must have nothing in common.
//!
//! Forks of one launcher, and clones of one snapshot, share an address layout and Python's hash secret. So a backend
//! serves one tenant for all its life, within that tenant's cgroup and ids.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use flashpan_host::lock;
use flashpan_host::tenant::TenantResources;
use flashpan_types::OwnerId;

use crate::firecracker::{DiskShare, SpareVmm};

/// A `TenantId` says whom a sandbox works for. The operator is one tenant, whichever of its ids it calls under.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum TenantId {
    Operator,
    Key(OwnerId),
}

/// A `Tenant` holds what all of one caller's backends and sandboxes share. It lives as long as any of them does.
///
/// A tenant can be made ahead of its caller. It runs no caller's code until it has been claimed, which happens once.
#[derive(Debug)]
pub struct Tenant {
    id: OnceLock<TenantId>,
    pub(crate) spare_vmm: Arc<SpareVmm>,
    pub(crate) disk_share: DiskShare,
    /// Only the fake backend's tenants have none.
    pub(crate) resources: Option<Arc<TenantResources>>,
}

impl Tenant {
    /// Returns a tenant that nobody has claimed.
    pub(crate) fn new(resources: Option<Arc<TenantResources>>, disk_share: DiskShare) -> Arc<Tenant> {
        Arc::new(Tenant { id: OnceLock::new(), spare_vmm: Arc::default(), disk_share, resources })
    }

    /// Returns whose this tenant is, once it has been claimed.
    pub fn id(&self) -> Option<&TenantId> {
        self.id.get()
    }
}

/// A `TenantRegistry` sees to it that a caller has one [`Tenant`] at a time, and so one share of the host.
#[derive(Debug, Default)]
pub(crate) struct TenantRegistry(Mutex<HashMap<TenantId, Weak<Tenant>>>);

impl TenantRegistry {
    /// Returns the tenant that `id` has. If it has none, it claims the one that `unclaimed` returns.
    pub fn get_or_claim(&self, id: &TenantId, unclaimed: impl FnOnce() -> Arc<Tenant>) -> Arc<Tenant> {
        let mut tenants = lock(&self.0);
        if let Some(tenant) = tenants.get(id).and_then(Weak::upgrade) {
            return tenant;
        }
        tenants.retain(|_, tenant| tenant.strong_count() > 0);
        let tenant = unclaimed();
        assert!(tenant.id.set(id.clone()).is_ok(), "a tenant is claimed once");
        tenants.insert(id.clone(), Arc::downgrade(&tenant));
        tenant
    }
}
