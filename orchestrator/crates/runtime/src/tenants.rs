//! Whom the engine serves: the keys in the home, each with its own terms, and the operator.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use flashpan_host::lock;
use flashpan_host::store::cache;
use flashpan_host::store::keys::{self, Key, KeyLimits};

use super::Services;

const USUAL_SHARE: u32 = 50;

#[derive(Debug, Default)]
pub struct Tenant {
    /// What receipts and stored things call it.
    pub id: String,
    /// Absent for the operator, whether by the server's own key or at the command line.
    pub key: Option<Key>,
    pub services: Arc<Services>,
    /// Why its ceilings cannot be joined to the server's. Until they can, it runs nothing.
    pub fault: Option<String>,
}

#[derive(Debug)]
pub struct Tenants {
    services: Arc<Services>,
    table: Mutex<Table>,
}

#[derive(Debug, Default)]
struct Table {
    is_read: bool,
    /// The file's, as last read.
    identity: Option<String>,
    by_id: HashMap<String, Arc<Tenant>>,
    /// Why it could not be read again. Until it can, none of its keys is let in.
    damage: Option<String>,
}

impl Tenant {
    pub fn quota(&self) -> KeyLimits {
        self.key.as_ref().map(|key| key.quota).unwrap_or_default()
    }

    pub fn is_revoked(&self) -> bool {
        self.key.as_ref().is_some_and(|key| key.revoked.is_some())
    }

    pub fn max_running(&self) -> usize {
        self.quota().max_running.map_or(usize::MAX, |most| most as usize)
    }

    /// Its part of one of the server's limits.
    pub fn share_of(&self, whole: usize) -> usize {
        let percent = self.key.as_ref().map_or(100, |key| key.quota.share.unwrap_or(USUAL_SHARE));
        whole.saturating_mul(percent as usize).div_ceil(100)
    }
}

impl Tenants {
    pub fn open(services: Arc<Services>) -> Result<Tenants> {
        let tenants = Tenants { services, table: Mutex::default() };
        tenants.refresh().map(|()| tenants)
    }

    /// Costs one `stat` unless the file has changed.
    pub fn refresh(&self) -> Result<()> {
        let Some(file) = &self.services.keys else { return Ok(()) };
        let (identity, mut table) = (cache::identity(&file.0).ok(), lock(&self.table));
        if table.is_read && identity == table.identity && table.damage.is_none() {
            return Ok(());
        }
        match file.read() {
            Ok(keys) => {
                let by_id = keys.into_iter().map(|key| (key.id(), self.tenant(key))).collect();
                *table = Table { is_read: true, identity, by_id, damage: None };
            }
            Err(error) => {
                table.damage.replace(format!("{error:#}")).is_none().then(|| tracing::error!("{error:#}"));
                return Err(error);
            }
        }
        Ok(())
    }

    fn tenant(&self, key: Key) -> Arc<Tenant> {
        let terms = self.services.terms.narrowed(&key.ceilings);
        let fault = terms.as_ref().err().map(|error| {
            format!("the ceilings of the key {} do not fit the server's: {error}. `flashpan key set` changes them", key.name)
        });
        fault.as_ref().filter(|_| key.revoked.is_none()).inspect(|fault| tracing::error!("{fault}"));
        let services = Arc::new(self.services.under(terms.unwrap_or_default()));
        Arc::new(Tenant { id: key.id(), key: Some(key), services, fault })
    }

    pub fn is_listed(&self, id: &str) -> bool {
        lock(&self.table).by_id.contains_key(id)
    }

    pub fn has_fault(&self, id: &str) -> bool {
        lock(&self.table).by_id.get(id).is_some_and(|tenant| tenant.fault.is_some())
    }

    /// Comparing hashes can tell nothing of a secret.
    pub fn with_hash(&self, hash: &str) -> Option<Arc<Tenant>> {
        let found = lock(&self.table).by_id.get(&keys::id_of(hash)).cloned();
        found.filter(|tenant| tenant.key.as_ref().is_some_and(|key| key.sha256 == hash))
    }

    /// Any id that is not listed is the operator's.
    pub fn get(&self, id: &str) -> Arc<Tenant> {
        let listed = lock(&self.table).by_id.get(id).cloned();
        listed.unwrap_or_else(|| {
            Arc::new(Tenant { id: id.into(), key: None, services: Arc::clone(&self.services), fault: None })
        })
    }

    /// The server's own key also sees what its forerunners and the command line made.
    pub fn may_see(&self, viewer: &Tenant, owner: &str) -> bool {
        viewer.id == owner || (viewer.key.is_none() && !self.is_listed(owner))
    }

    pub fn revoked(&self) -> Vec<Arc<Tenant>> {
        lock(&self.table).by_id.values().filter(|tenant| tenant.is_revoked()).cloned().collect()
    }
}
