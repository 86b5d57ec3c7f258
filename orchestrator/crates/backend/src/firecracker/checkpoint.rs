//! Checkpoints of long-lived microVMs: writing one, running on afterwards, and starting other microVMs from one.
//!
//! A checkpoint is a copy of the scratch disk and, if memory is kept, a Firecracker snapshot.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use flashpan_host::store::cache::Cache;
use flashpan_host::store::copy::copy_sparse;
use flashpan_host::tenant::TenantResources;
use flashpan_host::{scaled_timeout, spawn_detached};
use flashpan_image::kernel;
use flashpan_protocol::{GuestConfig, RECONNECT_PORT};
use tokio::time::timeout;

use super::api::SnapshotType;
use super::boot::{self, CellMode};
use super::disk_budget::MAX_BYTES_PER_SECOND;
use super::disk_limiter::DriveLimit;
use super::jail::{self, JailFile, JailSpec, Lifetime, MEMORY, ROOT_DISK, SCRATCH_DISK, STATE};
use super::machine::MachineConfig;
use super::release::FirecrackerRelease;
use super::scratch_disk::ScratchDisk;
use super::upkeep::Upkeep;
use super::vmm::{Vmm, start_timeout};
use super::{clock, compatibility, probe};
use crate::agent::AgentClient;
use crate::tenant::Tenant;

/// The names under which a snapshot is written in the jail. The running guest's memory may be mapped from the file
/// that has the plain name.
const NEW_STATE: &str = "state.new";
const NEW_MEMORY: &str = "memory.new";

/// Writes the scratch disk, and if `with_memory` a snapshot, to `dir`, which must be in the cache. Returns the
/// snapshot's compatibility key.
///
/// Whether or not this fails, the guest waits until [`resume`].
pub async fn save(
    vmm: &mut Vmm,
    agent: &mut AgentClient,
    dir: &Path,
    with_memory: bool,
) -> Result<Option<String>> {
    let drive_limit = match &mut vmm.upkeep {
        Some(upkeep) => upkeep.stop().await,
        None => DriveLimit::Other,
    };
    vmm.may_be_paused = with_memory;
    let parking = async {
        // The guest flushes its disk now, which a small share of the disk could make it too slow for.
        if drive_limit != DriveLimit::Highest {
            vmm.api().await?.limit_drives(MAX_BYTES_PER_SECOND).await?;
        }
        agent.park().await
    };
    timeout(scaled_timeout(60), parking).await.context("the guest did not get ready for its snapshot")??;
    if with_memory {
        save_memory(vmm, dir).await?;
    }
    let disk = vmm.jail.path(SCRATCH_DISK);
    let copy = dir.join(SCRATCH_DISK);
    spawn_detached(move || copy_sparse(&disk, &copy)).await?;
    if with_memory {
        compatibility::checkpoint_key(vmm.jail.version.snapshot_format).map(Some)
    } else {
        Ok(None)
    }
}

/// Writes a snapshot to `dir`. Where the last snapshot's memory can be reflinked, only the changed pages are written.
async fn save_memory(vmm: &mut Vmm, dir: &Path) -> Result<()> {
    // Writing a snapshot is charged to the VM's cgroup too.
    vmm.jail.set_memory_limit(2 * vmm.machine().memory_bytes())?;
    let time_limit = start_timeout(vmm.machine()) * 4;
    let api = vmm.api().await?;
    // Any attempt restarts the tracking of dirty pages, so after a failure the base is of no more use.
    let has_base = vmm.diff_base.take().is_some_and(|base| vmm.jail.reflink(&base, NEW_MEMORY).is_ok());
    let snapshot_type = if has_base { SnapshotType::Diff } else { SnapshotType::Full };
    let written = timeout(time_limit, api.create_snapshot(snapshot_type, NEW_STATE, NEW_MEMORY)).await;

    // Both files leave the jail even after a failure, so that the next attempt does not find them.
    let state_moved = fs::rename(vmm.jail.path(NEW_STATE), dir.join(STATE));
    let memory_moved = fs::rename(vmm.jail.path(NEW_MEMORY), dir.join(MEMORY));
    written.context("the snapshot was not written in time")??;
    for (name, moved) in [(STATE, state_moved), (MEMORY, memory_moved)] {
        moved?;
        let path = dir.join(name);
        ensure!(path.symlink_metadata()?.is_file(), "Firecracker left no regular file");
        jail::make_readable_by_jails(&path)?;
    }
    if has_base {
        vmm.diff_base = Some(File::open(dir.join(MEMORY))?);
    }
    Ok(())
}

/// Lets the guest run on after [`save`], with all of the agent's channels still open.
pub async fn resume(vmm: &mut Vmm, agent: &mut AgentClient) -> Result<()> {
    let machine = vmm.machine();
    let resuming = async {
        if std::mem::take(&mut vmm.may_be_paused) {
            vmm.api().await?.resume().await?;
            // On cgroup v1 this fails while the snapshot's pages cannot be dropped, and the higher limit stays.
            let _ = vmm.jail.set_memory_limit(machine.memory_bytes());
        }
        agent.rejoin(vmm.connect_to_port(RECONNECT_PORT).await?);
        clock::set(&agent.handle()).await
    };
    let outcome = timeout(start_timeout(machine), resuming).await;
    vmm.check_start("go on after its snapshot", outcome).await?;
    if let Some(stopped) = vmm.upkeep.take() {
        vmm.upkeep =
            Some(Upkeep::start(vmm, agent, CellMode::Disabled, stopped.disk_share(), DriveLimit::Highest));
    }
    Ok(())
}

/// A `SavedMicroVm` is what [`save`] wrote, with the image that the microVM ran on. All its files are in the cache.
#[derive(Debug)]
pub struct SavedMicroVm<'a> {
    pub dir: &'a Path,
    pub root_disk: PathBuf,
    pub machine: MachineConfig,
    pub guest: &'a GuestConfig,
    /// The key that [`save`] returned, if the memory is wanted.
    pub compatibility_key: Option<&'a str>,
}

/// A `RestoredMicroVm` is a microVM that was started from a checkpoint.
#[derive(Debug)]
pub struct RestoredMicroVm {
    pub agent: AgentClient,
    pub vmm: Vmm,
    /// If this is false, the microVM has booted afresh on its files.
    pub has_memory: bool,
}

impl SavedMicroVm<'_> {
    /// Starts a microVM on a copy of the saved disk, with the saved memory if that can be loaded on this host.
    pub async fn restore(
        self,
        cache: &Cache,
        resources: &Arc<TenantResources>,
        tenant: &Tenant,
    ) -> Result<RestoredMicroVm> {
        probe::check_host()?;
        let machine = self.machine;
        let release = FirecrackerRelease::get(cache).await?;
        let has_memory = match self.compatibility_key {
            Some(key) => compatibility::can_load(key, release.version()?)?,
            None => false,
        };
        let kernel = if has_memory { None } else { Some(kernel::get(cache).await?) };
        let initramfs_dir = tempfile::tempdir_in(&resources.process_dir.dir)?;
        let mut files = match &kernel {
            Some(kernel) => {
                let guest = GuestConfig { python: None, ..self.guest.clone() };
                boot::files(&kernel.path, &guest, initramfs_dir.path())?
            }
            None => jail::snapshot_files(self.dir),
        };
        files.push(JailFile { name: ROOT_DISK, source: self.root_disk });
        let scratch_disk = ScratchDisk::Saved(self.dir.join(SCRATCH_DISK));
        let jail = JailSpec {
            release,
            machine,
            memory_bytes: machine.memory_bytes(),
            lifetime: Lifetime::MayBeLong,
            resources: Arc::clone(resources),
        };
        let mut vmm = tenant.spare_vmm.take(jail).await?.provide_files(files, scratch_disk).await?;

        let starting = async {
            if !has_memory {
                return boot::wake(boot::boot(&mut vmm, machine).await?, CellMode::Disabled).await;
            }
            let agent = vmm.load_snapshot(self.dir, None).await?;
            if let Some(gateway) = &mut vmm.jail.gateway {
                gateway.announce();
            }
            clock::set(&agent.handle()).await?;
            Ok(agent)
        };
        let outcome = timeout(start_timeout(machine), starting).await;
        let attempt = if has_memory {
            "load its memory (`memory: false` starts it on its files alone)"
        } else {
            "boot"
        };
        let agent = vmm.check_start(attempt, outcome).await?;
        // The drives have the limit that they were saved with, which may be none.
        let drive_limit = if has_memory { DriveLimit::Other } else { DriveLimit::Highest };
        vmm.upkeep =
            Some(Upkeep::start(&vmm, &agent, CellMode::Disabled, tenant.disk_share.clone(), drive_limit));
        Ok(RestoredMicroVm { agent, vmm, has_memory })
    }
}
