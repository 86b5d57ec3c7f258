//! What the host sets aside for one tenant: a share of the CPUs, and the kernel's per-user quotas.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use flashpan_confine::idmap::{IdMap, RANGE_SIZE};
use flashpan_protocol::TenantEntry;

use crate::cgroups::{SandboxCgroup, TenantCgroup};
use crate::environment::is_root;
use crate::helper::{Helper, IMAGE_ID_MAP, wait_for_user_namespace};
use crate::process::ChildProcess;
use crate::store::process_dir::ProcessDir;
use crate::tenant_ids::TenantIds;
use crate::threads::lock;

/// `TenantResources` owns one tenant's cgroup and ids, which are made when they are first needed.
///
/// Whatever runs for the tenant must hold it, since dropping it kills what is left in the cgroup. The fields are in the
/// order that they must be dropped in.
#[derive(Debug)]
pub struct TenantResources {
    cgroup: Mutex<Option<Arc<TenantCgroup>>>,
    ids: Mutex<TenantIds>,
    pub process_dir: Arc<ProcessDir>,
}

impl TenantResources {
    /// Returns the resources of a tenant that has run nothing yet.
    pub fn new(process_dir: Arc<ProcessDir>) -> TenantResources {
        TenantResources { cgroup: Mutex::default(), ids: Mutex::default(), process_dir }
    }

    /// Returns the tenant's cgroup, or `None` if this process has no cgroups.
    pub fn cgroup(&self) -> Result<Option<Arc<TenantCgroup>>> {
        let Ok(cgroups) = &self.process_dir.cgroups else { return Ok(None) };
        let mut cgroup = lock(&self.cgroup);
        if cgroup.is_none() {
            *cgroup = Some(Arc::new(cgroups.create_tenant()?));
        }
        Ok(cgroup.clone())
    }

    /// Creates a cgroup for one sandbox, or returns `None` if this process has no cgroups.
    pub fn create_cgroup(&self, kind: &str) -> Result<Option<SandboxCgroup>> {
        self.cgroup()?.map(|cgroup| cgroup.create_child(kind)).transpose()
    }

    /// Opens the files through which a helper joins the tenant's cgroup. Without cgroups there are none.
    pub fn helper_join_files(&self) -> Result<Vec<OwnedFd>> {
        self.cgroup()?.map_or(Ok(Vec::new()), |cgroup| cgroup.helpers.open_join_files())
    }

    /// Starts a helper that makes containers of the image in `tree`, in namespaces of its own that have the tenant's ids.
    pub fn start_container_helper(&self, helper: Helper, tree: &Path) -> Result<ChildProcess> {
        let access = lock(&self.ids).access_to(tree)?;
        let process = helper.start()?;
        let id_count = if *IMAGE_ID_MAP == IdMap::Single { 1 } else { RANGE_SIZE };
        let descriptors: Vec<_> = [access.user_namespace.as_fd()]
            .into_iter()
            .chain(access.mount.as_ref().map(AsFd::as_fd))
            .collect();
        process.ipc_socket()?.send(&TenantEntry { id_count, shares_quotas: !is_root() }, &descriptors)?;
        wait_for_user_namespace(&process)?;
        Ok(process)
    }
}
