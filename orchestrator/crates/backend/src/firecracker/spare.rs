//! One Firecracker that is jailed ahead of need, for a caller whom no pool can serve.

use std::sync::{Arc, Mutex};

use anyhow::Result;
use flashpan_host::{lock, scaled_timeout};
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;

use super::jail::JailSpec;
use super::release::FirecrackerVersion;
use super::vmm::Vmm;

/// A `SpareVmm` holds at most one jailed Firecracker that has never had a guest. Each tenant has its own, since a
/// Firecracker starts in its tenant's cgroup.
#[derive(Debug, Default)]
pub struct SpareVmm {
    vmm: Mutex<Option<Vmm>>,
    refilling: tokio::sync::Mutex<()>,
}

impl SpareVmm {
    /// Returns the spare if it matches `spec`, and otherwise a new Firecracker. Either way, the next spare has `spec`.
    pub(super) async fn take(self: &Arc<Self>, spec: JailSpec) -> Result<Vmm> {
        let version = spec.release.version()?;
        let spare = lock(&self.vmm).take_if(|vmm| vmm.jail.matches(&spec, version));
        let mut vmm = match spare {
            Some(vmm) => vmm,
            None => Vmm::start(spec.clone()).await?,
        };
        let (alive, ended) = oneshot::channel();
        vmm.alive = Some(alive);
        let this = Arc::downgrade(self);
        tokio::spawn(async move {
            // Starting the next spare any sooner would slow this caller.
            let _ = tokio::time::timeout(scaled_timeout(1) / 2, ended).await;
            if let Some(this) = this.upgrade() {
                this.refill(spec, version).await;
            }
        });
        Ok(vmm)
    }

    async fn refill(&self, spec: JailSpec, version: FirecrackerVersion) {
        let Ok(_refilling) = self.refilling.try_lock() else { return };
        if lock(&self.vmm).as_mut().is_some_and(|vmm| vmm.jail.matches(&spec, version)) {
            return;
        }
        // The next caller meets any failure again, and reports it.
        let Ok(new) = Vmm::start(spec).await else { return };
        let old = lock(&self.vmm).replace(new);
        let _ = spawn_blocking(|| drop(old)).await;
    }
}
