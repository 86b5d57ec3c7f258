//! A microVM's cold boot, and the first request to its agent.

use std::fs;
use std::path::Path;

use anyhow::Result;
use flashpan_host::{random, since_epoch};
use flashpan_protocol::{GuestConfig, Reply, Request};

use super::api::{BootSource, DRIVES, Drive, RateLimiter};
use super::disk_budget::MAX_BYTES_PER_SECOND;
use super::initramfs;
use super::jail::{JailFile, ROOT_DISK, SCRATCH_DISK, VSOCK, make_readable_by_jails};
use super::machine::MachineConfig;
use super::vmm::Vmm;
use crate::agent::AgentClient;
use crate::spec::SandboxSpec;

const KERNEL: &str = "kernel";

/// The name of the initramfs, in a jail and in the directory that it is written to.
pub const INITRAMFS: &str = "initramfs";

/// The guest kernel's command line. What follows `--` goes to the agent.
///
/// Freezing a disk waits for three RCU grace periods, which take several ticks each unless they are expedited. Free
/// pages are reported in the largest blocks, of 4 MiB, until the agent asks for smaller ones.
pub const BOOT_ARGS: &str = "console=ttyS0 quiet reboot=k panic=-1 nomodule swiotlb=noforce \
    i8042.noaux i8042.nomux i8042.dumbkbd rcupdate.rcu_expedited=1 page_reporting.page_reporting_order=10 \
    rdinit=/init -- vm";

/// `CellMode` says whether an agent runs each program in a cell of its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CellMode {
    Enabled,
    Disabled,
}

impl CellMode {
    /// Returns the mode that `spec` asks for.
    pub fn of(spec: &SandboxSpec) -> CellMode {
        if spec.cells { CellMode::Enabled } else { CellMode::Disabled }
    }
}

/// Writes an initramfs in `dir`, and returns it and the kernel as files for a jail.
pub fn files(kernel: &Path, guest: &GuestConfig, dir: &Path) -> Result<Vec<JailFile>> {
    let initramfs = dir.join(INITRAMFS);
    fs::write(&initramfs, initramfs::build(guest)?)?;
    make_readable_by_jails(&initramfs)?;
    Ok(vec![
        JailFile { name: KERNEL, source: kernel.to_owned() },
        JailFile { name: INITRAMFS, source: initramfs },
    ])
}

/// Configures and boots a Firecracker that has its [`files`] and disks, and connects to the agent.
pub async fn boot(vmm: &mut Vmm, machine: MachineConfig) -> Result<AgentClient> {
    let api = vmm.api().await?;
    api.set_machine(machine).await?;
    let source = BootSource { kernel_image_path: KERNEL, initrd_path: INITRAMFS, boot_args: BOOT_ARGS };
    api.set_boot_source(&source).await?;
    let rate_limiter = RateLimiter::for_disk(MAX_BYTES_PER_SECOND);
    for (drive_id, path_on_host) in DRIVES.into_iter().zip([ROOT_DISK, SCRATCH_DISK]) {
        let is_read_only = path_on_host == ROOT_DISK;
        api.add_drive(&Drive { drive_id, path_on_host, is_read_only, is_root_device: false, rate_limiter })
            .await?;
    }
    if machine.has_network {
        api.add_interface(flashpan_protocol::network::TAP).await?;
    }
    api.set_vsock(VSOCK).await?;
    api.add_free_page_reporting().await?;
    api.start().await?;
    let agent = vmm.connect().await?;
    agent.ping().await?;
    Ok(agent)
}

/// Gives a new guest fresh entropy and the time, and has it mount its scratch disk.
pub async fn wake(agent: AgentClient, cells: CellMode) -> Result<AgentClient> {
    let request = Request::InitClone {
        entropy: random(),
        since_epoch: since_epoch(),
        cells: cells == CellMode::Enabled,
    };
    agent.open(request).expect(&Reply::Done).await?;
    Ok(agent)
}
