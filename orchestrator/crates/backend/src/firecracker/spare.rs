//! One Firecracker that is jailed ahead of need, for a caller whom no pool can serve. It has had no guest.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use flashpan_host::scaled_timeout;
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;

use super::Vmm;
use super::jail::Plan;

#[derive(Debug, Default)]
pub struct Spare {
    slot: Mutex<Option<Vmm>>,
    refilling: tokio::sync::Mutex<()>,
}

impl Spare {
    fn slot(&self) -> MutexGuard<'_, Option<Vmm>> {
        self.slot.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The spare if it fits, else a new one. Either way, the next spare is like it.
    pub(super) async fn take(self: &Arc<Self>, plan: Plan) -> Result<Vmm> {
        let version = plan.release.version()?;
        let kept = self.slot().take_if(|vmm| vmm.jail.fits(&plan, version));
        let mut vmm = match kept {
            Some(vmm) => vmm,
            None => Vmm::start(plan.clone()).await?,
        };
        let (spare, (alive, ended)) = (Arc::downgrade(self), oneshot::channel());
        vmm.alive = Some(alive);
        tokio::spawn(async move {
            // Starting it sooner would slow this caller.
            let _ = tokio::time::timeout(scaled_timeout(1) / 2, ended).await;
            let spare = spare.upgrade()?;
            let _turn = spare.refilling.try_lock().ok()?;
            if spare.slot().as_mut().is_some_and(|vmm| vmm.jail.fits(&plan, version)) {
                return None;
            }
            // A failure is met again, and reported, by the next caller.
            let new = Vmm::start(plan).await.ok()?;
            let old = spare.slot().replace(new);
            spawn_blocking(|| drop(old)).await.ok()
        });
        Ok(vmm)
    }
}
