//! The cached snapshots that sandboxes are restored from: a started agent, with Python loaded.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::process::{getegid, geteuid};

use super::api::{BootSource, Drive};
use super::release::Release;
use super::{Firecracker, MEMORY, ROOT_DISK, SCRATCH_DISK, STATE, Shape, VSOCK, Vmm, initramfs, vmm};
use crate::host::helper::AGENT_DIGEST;
use crate::image::{CachedFile, Image};
use crate::store::cache::{self, Claim, Entry};

pub const SNAPSHOTS: &str = "snapshots";

const MAX_SNAPSHOTS: usize = 16;
const MAX_BYTES: u64 = 16 << 30;

/// Clones share their snapshot's address layout and hash secret, so no snapshot serves for long.
const LIFETIME: Duration = Duration::from_secs(24 * 3600);

const KERNEL: &str = "kernel";
const INITRAMFS: &str = "initramfs";

/// What follows `--` goes to the agent.
const BOOT_ARGS: &str = "console=ttyS0 quiet reboot=k panic=-1 nomodule swiotlb=noforce \
    i8042.noaux i8042.nomux i8042.dumbkbd rdinit=/init -- vm";

/// A snapshot loads only on the processor, kernel and Firecracker that made it.
pub fn lineage(release: &Release, image: &Image, disk: &CachedFile, kernel: &CachedFile) -> Result<String> {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo")?;
    let describes =
        |line: &&str| ["model", "flags", "microcode", "Features", "CPU "].iter().any(|n| line.starts_with(n));
    let processor: String = cpuinfo.lines().take_while(|line| !line.is_empty()).filter(describes).collect();
    Ok(cache::key(&[
        &processor,
        &rustix::system::uname().release().to_string_lossy(),
        &cache::identity(&release.firecracker)?,
        &cache::identity(&disk.path)?,
        &cache::identity(&kernel.path)?,
        &serde_json::to_string(&image.guest)?,
        AGENT_DIGEST,
        BOOT_ARGS,
    ]))
}

impl Firecracker {
    fn snapshot_key(&self, shape: Shape) -> String {
        let network = if shape.has_network { "net-" } else { "" };
        format!("{network}{}cpu-{}mib-{}disk-{}", shape.vcpus, shape.memory_mib, shape.disk_mib, self.lineage)
    }

    pub(super) fn forget_snapshot(&self, shape: Shape) -> Result<()> {
        self.cache.remove(SNAPSHOTS, &self.snapshot_key(shape)).map(drop)
    }

    pub(super) async fn snapshot(&self, shape: Shape) -> Result<Entry> {
        let key = self.snapshot_key(shape);
        let age = |entry: Entry| fs::metadata(entry.dir.join(STATE)).ok()?.modified().ok()?.elapsed().ok();
        if self.cache.get(SNAPSHOTS, &key).and_then(age) > Some(LIFETIME) {
            self.forget_snapshot(shape)?;
        }
        let staging = match self.cache.claim(SNAPSHOTS, &key).await? {
            Claim::Ready(entry) => return entry.touch().map(|()| entry),
            Claim::Vacant(staging) => staging,
        };
        self.boot_and_save(shape, &staging.dir).await?;
        let entry = staging.commit().await?;
        self.cache.trim(SNAPSHOTS, MAX_SNAPSHOTS, MAX_BYTES)?;
        Ok(entry)
    }

    async fn boot_and_save(&self, shape: Shape, dir: &Path) -> Result<()> {
        let initramfs = dir.join(INITRAMFS);
        fs::write(&initramfs, initramfs::build(&self.image.guest)?)?;
        share(&initramfs)?;
        // Ahead of the clock, which is to time the boot alone.
        self.scratch.get(shape.disk_mib, &self.run_dir.dir).await?;

        let started = Instant::now();
        let files = [(KERNEL, self.kernel.path.clone()), (INITRAMFS, initramfs.clone())];
        // Writing the snapshot is charged to the VM's cgroup too.
        let mut vmm = self.start_vmm(shape, files, 2 * shape.memory_bytes()).await?;
        let outcome = tokio::time::timeout(vmm::start_patience(shape), boot(&mut vmm, shape, started)).await;
        let boot_time = vmm.started("boot", outcome).await?;

        for name in [STATE, MEMORY] {
            fs::rename(vmm.jail.path(name), dir.join(name))?;
            share(&dir.join(name))?;
        }
        fs::remove_file(initramfs)?;
        fs::write(dir.join("boot.json"), format!("{{\"boot_ms\": {}}}\n", boot_time.as_millis()))?;
        Ok(tokio::task::spawn_blocking(|| drop(vmm)).await?)
    }
}

/// Returns the time from `started` to the agent's first answer.
async fn boot(vmm: &mut Vmm, shape: Shape, started: Instant) -> Result<Duration> {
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
    let _agent = vmm.connect().await?;
    let boot_time = started.elapsed();
    api.create_snapshot(STATE, MEMORY).await?;
    Ok(boot_time)
}

/// Makes a file ours, and readable by the uid of any jail that it is linked into.
fn share(path: &Path) -> Result<()> {
    rustix::fs::chown(path, Some(geteuid()), Some(getegid()))?;
    Ok(fs::set_permissions(path, Permissions::from_mode(0o444))?)
}
