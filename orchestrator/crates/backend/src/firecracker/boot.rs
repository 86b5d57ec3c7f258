//! A cold boot.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use flashpan_protocol::GuestConfig;
use rustix::process::{getegid, geteuid};

use super::api::{BootSource, Drive};
use super::scratch::Disk;
use super::{Firecracker, ROOT_DISK, SCRATCH_DISK, Shape, VSOCK, Vmm, initramfs};
use crate::agent::Agent;

const KERNEL: &str = "kernel";
pub const INITRAMFS: &str = "initramfs";

/// What follows `--` goes to the agent.
pub const BOOT_ARGS: &str = "console=ttyS0 quiet reboot=k panic=-1 nomodule swiotlb=noforce \
    i8042.noaux i8042.nomux i8042.dumbkbd rdinit=/init -- vm";

impl Firecracker {
    /// A Firecracker that has all it needs to boot. The initramfs is written in `dir`.
    pub(super) async fn start_cold(&self, shape: Shape, dir: &Path, memory_bytes: u64) -> Result<Vmm> {
        let scratch = Disk::Empty(self.scratch.get(shape.disk_mib, &self.run_dir.dir).await?);
        let shared = self.with_root_disk(files(&self.kernel.path, &self.image.guest, dir)?);
        Vmm::start(self.plan(shape, memory_bytes)).await?.furnish(shared, scratch).await
    }
}

pub fn files(kernel: &Path, guest: &GuestConfig, dir: &Path) -> Result<[(&'static str, PathBuf); 2]> {
    let initramfs = dir.join(INITRAMFS);
    fs::write(&initramfs, initramfs::build(guest)?)?;
    share(&initramfs).map(|()| [(KERNEL, kernel.to_owned()), (INITRAMFS, initramfs)])
}

pub async fn boot(vmm: &mut Vmm, shape: Shape) -> Result<Agent> {
    let api = vmm.api().await?;
    api.set_machine(shape).await?;
    api.set_boot_source(&BootSource {
        kernel_image_path: KERNEL,
        initrd_path: INITRAMFS,
        boot_args: BOOT_ARGS,
    })
    .await?;
    for (drive_id, path_on_host, is_read_only) in
        [("root", ROOT_DISK, true), ("scratch", SCRATCH_DISK, false)]
    {
        api.add_drive(&Drive { drive_id, path_on_host, is_read_only, is_root_device: false }).await?;
    }
    if shape.has_network {
        api.add_interface(flashpan_protocol::network::TAP).await?;
    }
    api.set_vsock(VSOCK).await?;
    api.start().await?;
    vmm.connect().await
}

/// Makes a file ours, and readable by the uid of any jail that it is linked into.
pub fn share(path: &Path) -> Result<()> {
    rustix::fs::chown(path, Some(geteuid()), Some(getegid()))?;
    Ok(fs::set_permissions(path, Permissions::from_mode(0o444))?)
}
