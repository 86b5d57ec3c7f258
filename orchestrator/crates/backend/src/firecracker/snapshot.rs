//! The cached snapshots that sandboxes are restored from: a started agent that has run Python once.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use flashpan_host::agent_executable::AgentExecutable;
use flashpan_host::store::cache::{self, Claim, Entry};
use flashpan_host::store::copy::copy_sparse;
use flashpan_image::{CachedFile, Image, SNAPSHOTS};
use flashpan_protocol::{Reply, Request};

use super::api::Extent;
use super::boot::{BOOT_ARGS, INITRAMFS, boot, share};
use super::release::Release;
use super::{Firecracker, MEMORY, SCRATCH_DISK, STATE, Shape, vmm, wake};

const MAX_SNAPSHOTS: usize = 16;
const MAX_BYTES: u64 = 16 << 30;

/// Clones share their snapshot's address layout and hash secret, so no snapshot serves for long.
const LIFETIME: Duration = Duration::from_secs(24 * 3600);

fn processor(fields: &[&str]) -> Result<String> {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo")?;
    let describes = |line: &&str| fields.iter().any(|name| line.starts_with(name));
    Ok(cpuinfo.lines().take_while(|line| !line.is_empty()).filter(describes).collect())
}

pub fn host() -> Result<String> {
    let model = processor(&["model", "flags", "Features", "CPU "])?;
    Ok(model + &rustix::system::uname().release().to_string_lossy())
}

/// A snapshot loads only on the processor, kernel and Firecracker that made it.
pub fn lineage(release: &Release, image: &Image, disk: &CachedFile, kernel: &CachedFile) -> Result<String> {
    Ok(cache::key(&[
        &host()?,
        // A guest chooses its mitigations as it boots. A paused sandbox is worth more than that choice.
        &processor(&["microcode"])?,
        &cache::identity(&release.firecracker)?,
        &cache::identity(&disk.path)?,
        &cache::identity(&kernel.path)?,
        &serde_json::to_string(&image.guest)?,
        AgentExecutable::get()?.digest,
        BOOT_ARGS,
    ]))
}

impl Firecracker {
    fn snapshot_key(&self, shape: Shape) -> String {
        let network = if shape.has_network { "net-" } else { "" };
        let (Shape { vcpus, memory_mib, disk_mib, .. }, image) = (shape, self.image.digest.short());
        format!("{network}{vcpus}cpu-{memory_mib}mib-{disk_mib}disk-{image}-{}", self.lineage)
    }

    pub fn forget_snapshot(&self, shape: Shape) -> Result<()> {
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
        // Ahead of the clock, which is to time the boot alone.
        self.scratch.get(shape.disk_mib, &self.run_dir.dir).await?;

        let started = Instant::now();
        // Writing the snapshot is charged to the VM's cgroup too.
        let mut vmm = self.start_cold(shape, dir, 2 * shape.memory_bytes()).await?;
        let save = async {
            let agent = boot(&mut vmm, shape).await?;
            let boot_time = started.elapsed();
            let agent = wake(agent, false).await?;
            self.rehearse(&agent, shape).await?;
            agent.open(Request::Flush).expect(&Reply::Done).await?;
            vmm.api().await?.create_snapshot(Extent::Full, STATE, MEMORY).await.map(|()| boot_time)
        };
        let outcome = tokio::time::timeout(vmm::start_patience(shape), save).await;
        let boot_time = vmm.started("boot", outcome).await?;

        for name in [STATE, MEMORY] {
            fs::rename(vmm.jail.path(name), dir.join(name))?;
            share(&dir.join(name))?;
        }
        copy_sparse(&vmm.jail.path(SCRATCH_DISK), &dir.join(SCRATCH_DISK))?;
        fs::remove_file(dir.join(INITRAMFS))?;
        fs::write(dir.join("boot.json"), format!("{{\"boot_ms\": {}}}\n", boot_time.as_millis()))?;
        Ok(tokio::task::spawn_blocking(|| drop(vmm)).await?)
    }
}
