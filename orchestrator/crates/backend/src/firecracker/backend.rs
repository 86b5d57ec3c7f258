//! Starting microVMs from base snapshots, and making those snapshots.
//!
//! A base snapshot holds a started agent that has run Python once. Its clones share the layout of its kernel and of that
//! Python, so the cache keeps one for each tenant and machine configuration.

use std::fs;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::{Result, ensure};
use flashpan_host::store::cache::{Cache, CacheClaim, CacheEntry};
use flashpan_host::store::copy::copy_sparse;
use flashpan_host::tenant::TenantResources;
use flashpan_host::{lock, spawn_detached};
use flashpan_image::{CachedFile, Image, SNAPSHOTS, kernel};
use flashpan_protocol::{Reply, Request};
use tempfile::TempDir;
use tokio::time::timeout;

use super::api::SnapshotType;
use super::boot::{self, CellMode, INITRAMFS};
use super::disk_limiter::DriveLimit;
use super::jail::{self, JailFile, JailSpec, Lifetime, MEMORY, ROOT_DISK, SCRATCH_DISK, STATE};
use super::machine::MachineConfig;
use super::release::FirecrackerRelease;
use super::scratch_disk::{EmptyDisks, ScratchDisk};
use super::snapshot_budget::{self, SNAPSHOT_LIFETIME};
use super::upkeep::Upkeep;
use super::vmm::{Vmm, start_timeout};
use super::working_set::WorkingSets;
use super::{compatibility, damage, probe, warm_up};
use crate::agent::AgentClient;
use crate::sandbox::Sandbox;
use crate::spec::SandboxSpec;
use crate::tenant::Tenant;

/// A `FirecrackerBackend` starts one tenant's microVMs of one image.
#[derive(Debug)]
pub struct FirecrackerBackend {
    cache: Cache,
    release: FirecrackerRelease,
    pub image: Image,
    pub root_disk: CachedFile,
    kernel: CachedFile,
    pub kernel_digest: String,
    empty_disks: EmptyDisks,
    working_sets: WorkingSets,
    /// A digest of all that a base snapshot depends on, except the machine configuration.
    compatibility_key: String,
    /// The snapshot that was made before anyone claimed the tenant. It is not in the cache, where another would find it.
    unclaimed_snapshot: Mutex<Option<(MachineConfig, Arc<TempDir>)>>,
    /// Which snapshot was last checked for damage, and when that check ended.
    last_damage_check: tokio::sync::Mutex<Option<(MachineConfig, Instant)>>,
    tenant: Arc<Tenant>,
    resources: Arc<TenantResources>,
}

/// A `BaseSnapshot` keeps a snapshot's files from being removed.
#[derive(Debug)]
enum BaseSnapshot {
    Cached(CacheEntry),
    Unclaimed(Arc<TempDir>),
}

impl BaseSnapshot {
    fn dir(&self) -> &Path {
        match self {
            BaseSnapshot::Cached(entry) => &entry.dir,
            BaseSnapshot::Unclaimed(dir) => dir.path(),
        }
    }
}

impl FirecrackerBackend {
    /// Finds, fetches or builds Firecracker, the image's root disk and the guest kernel.
    pub async fn open(
        image: Image,
        cache: &Cache,
        tenant: Arc<Tenant>,
        resources: Arc<TenantResources>,
    ) -> Result<FirecrackerBackend> {
        probe::check_host()?;
        let release = FirecrackerRelease::get(cache).await?;
        let root_disk = image.disk(cache).await?;
        let kernel = kernel::get(cache).await?;
        let compatibility_key = compatibility::base_snapshot_key(&release, &image, &root_disk, &kernel)?;
        Ok(FirecrackerBackend {
            cache: cache.clone(),
            release,
            image,
            root_disk,
            kernel_digest: kernel.digest()?,
            kernel,
            empty_disks: EmptyDisks::default(),
            working_sets: WorkingSets::default(),
            compatibility_key,
            unclaimed_snapshot: Mutex::default(),
            last_damage_check: Default::default(),
            tenant,
            resources,
        })
    }

    /// Returns the machine for a sandbox of `spec`, which has room for its compiler as well as its program.
    pub fn machine_for(&self, spec: &SandboxSpec) -> MachineConfig {
        let program = MachineConfig::new(&spec.limits, self.image.memory_mib);
        let compiler =
            MachineConfig::new(spec.compile.as_ref().unwrap_or(&spec.limits), self.image.memory_mib);
        MachineConfig {
            has_network: spec.network,
            memory_mib: program.memory_mib.max(compiler.memory_mib),
            ..program
        }
    }

    /// Returns whether the root disk and the kernel are still the files that the base snapshots have read.
    pub fn is_intact(&self) -> bool {
        self.root_disk.is_unchanged() && self.kernel.is_unchanged()
    }

    /// Starts a microVM, first making its base snapshot if the cache has none.
    pub async fn create(&self, spec: &SandboxSpec) -> Result<(AgentClient, Vmm)> {
        ensure!(
            self.is_intact(),
            "the image's disk or the kernel has changed in the cache; retry, and it is made again"
        );
        let machine = self.machine_for(spec);
        let (agent, mut vmm) = if self.image.guest.is_build {
            self.boot_without_snapshot(machine).await?
        } else {
            self.restore_or_retry(spec).await?
        };
        let cells = CellMode::of(spec);
        vmm.upkeep =
            Some(Upkeep::start(&vmm, &agent, cells, self.tenant.disk_share.clone(), DriveLimit::Highest));
        Ok((agent, vmm))
    }

    /// Restores the base snapshot, and after a failure tries once more: on a new snapshot if this one is damaged.
    async fn restore_or_retry(&self, spec: &SandboxSpec) -> Result<(AgentClient, Vmm)> {
        let machine = self.machine_for(spec);
        let snapshot = self.base_snapshot(machine).await?;
        let error = match self.restore(&snapshot, spec).await {
            Ok(restored) => return Ok(restored),
            Err(error) => error,
        };
        tracing::warn!("{error:#}");
        self.discard_if_damaged(snapshot, machine, &error).await?;
        self.restore(&self.base_snapshot(machine).await?, spec).await
    }

    /// Runs the warm-up program in a new microVM of `spec`.
    pub async fn warm_up(&self, sandbox: &Sandbox, spec: &SandboxSpec) -> Result<()> {
        let machine = self.machine_for(spec);
        let Err(error) = warm_up::run(&sandbox.agent, &self.image.guest, machine).await else {
            return Ok(());
        };
        let error = sandbox.explain(error);
        // A snapshot can load and yet be damaged.
        if let Some(snapshot) = self.existing_base_snapshot(machine) {
            self.discard_if_damaged(snapshot, machine, &error).await?;
        }
        Err(error)
    }

    /// Has `snapshot` made again if it is to blame for `failure`.
    async fn discard_if_damaged(
        &self,
        snapshot: BaseSnapshot,
        machine: MachineConfig,
        failure: &anyhow::Error,
    ) -> Result<()> {
        if damage::is_shortage(failure) {
            return Ok(());
        }
        // Restores that fail together share one reading of the files.
        let failed_at = Instant::now();
        let mut last_check = self.last_damage_check.lock().await;
        if last_check.is_some_and(|(checked, ended_at)| checked == machine && ended_at > failed_at) {
            return Ok(());
        }
        let dir = snapshot.dir().to_owned();
        let is_damaged =
            damage::is_guest_panic(failure) || spawn_detached(move || Ok(damage::has_changed(&dir))).await?;
        if is_damaged {
            match snapshot {
                BaseSnapshot::Cached(entry) => entry.mark_damaged()?,
                BaseSnapshot::Unclaimed(_) => drop(self.take_unclaimed_snapshot(machine)),
            }
        }
        *last_check = Some((machine, Instant::now()));
        Ok(())
    }

    async fn restore(&self, snapshot: &BaseSnapshot, spec: &SandboxSpec) -> Result<(AgentClient, Vmm)> {
        let machine = self.machine_for(spec);
        // A pooled microVM may be taken for a long-lived sandbox. Its warm-up writes the pages that a run will.
        let is_awaited_run = spec.is_awaited && !spec.long_lived && !spec.cells;
        let lifetime = if is_awaited_run || spec.cells { Lifetime::Short } else { Lifetime::MayBeLong };
        let memory_file = if is_awaited_run { fs::metadata(snapshot.dir().join(MEMORY)).ok() } else { None };
        let working_set = memory_file.map(|file| self.working_sets.of(file));
        let jail = self.jail_spec(machine, machine.memory_bytes(), lifetime);
        let vmm =
            if spec.is_awaited { self.tenant.spare_vmm.take(jail).await? } else { Vmm::start(jail).await? };
        let files = self.with_root_disk(jail::snapshot_files(snapshot.dir()));
        let mut vmm = vmm.provide_files(files, ScratchDisk::Saved(snapshot.dir().join(SCRATCH_DISK))).await?;
        let cells = CellMode::of(spec);
        let restoring =
            async { boot::wake(vmm.load_snapshot(snapshot.dir(), working_set).await?, cells).await };
        let outcome = timeout(start_timeout(machine), restoring).await;
        Ok((vmm.check_start("restore", outcome).await?, vmm))
    }

    /// Boots a microVM of an image that will never be used again, for which a snapshot would be wasted.
    async fn boot_without_snapshot(&self, machine: MachineConfig) -> Result<(AgentClient, Vmm)> {
        let dir = tempfile::tempdir_in(&self.resources.process_dir.dir)?;
        let mut vmm = self.prepare_cold_boot(machine, dir.path(), machine.memory_bytes()).await?;
        let booting = async { boot::wake(boot::boot(&mut vmm, machine).await?, CellMode::Disabled).await };
        let outcome = timeout(start_timeout(machine), booting).await;
        Ok((vmm.check_start("boot", outcome).await?, vmm))
    }

    /// Starts a Firecracker that has all the files it needs to boot. The initramfs is written in `dir`.
    async fn prepare_cold_boot(&self, machine: MachineConfig, dir: &Path, memory_bytes: u64) -> Result<Vmm> {
        let scratch_disk = ScratchDisk::Empty(
            self.empty_disks.get(machine.disk_mib, &self.resources.process_dir.dir).await?,
        );
        let files = self.with_root_disk(boot::files(&self.kernel.path, &self.image.guest, dir)?);
        Vmm::start(self.jail_spec(machine, memory_bytes, Lifetime::Short))
            .await?
            .provide_files(files, scratch_disk)
            .await
    }

    fn jail_spec(&self, machine: MachineConfig, memory_bytes: u64, lifetime: Lifetime) -> JailSpec {
        JailSpec {
            release: self.release.clone(),
            machine,
            memory_bytes,
            lifetime,
            resources: Arc::clone(&self.resources),
        }
    }

    fn with_root_disk(&self, mut files: Vec<JailFile>) -> Vec<JailFile> {
        files.push(JailFile { name: ROOT_DISK, source: self.root_disk.path.clone() });
        files
    }

    /// Returns the key of a base snapshot in the cache. An unclaimed tenant has none there.
    fn cache_key(&self, machine: MachineConfig) -> Option<String> {
        let MachineConfig { vcpus, memory_mib, disk_mib, has_network } = machine;
        let network = if has_network { "net-" } else { "" };
        let image = self.image.digest.short();
        let key =
            format!("{network}{vcpus}cpu-{memory_mib}mib-{disk_mib}disk-{image}-{}", self.compatibility_key);
        Some(snapshot_budget::key_for(self.tenant.id()?, &key))
    }

    /// Returns the base snapshot for `machine`, if one has been made.
    fn existing_base_snapshot(&self, machine: MachineConfig) -> Option<BaseSnapshot> {
        let unclaimed = lock(&self.unclaimed_snapshot).clone().filter(|(made_for, _)| *made_for == machine);
        match unclaimed {
            Some((_, dir)) => Some(BaseSnapshot::Unclaimed(dir)),
            None => self.cache.get(SNAPSHOTS, &self.cache_key(machine)?).map(BaseSnapshot::Cached),
        }
    }

    /// Returns the base snapshot for `machine`, making it if it is missing or too old.
    async fn base_snapshot(&self, machine: MachineConfig) -> Result<BaseSnapshot> {
        let Some(key) = self.cache_key(machine) else { return self.unclaimed_snapshot(machine).await };
        let age =
            |entry: CacheEntry| fs::metadata(entry.dir.join(STATE)).ok()?.modified().ok()?.elapsed().ok();
        if self.cache.get(SNAPSHOTS, &key).and_then(age) > Some(SNAPSHOT_LIFETIME) {
            self.cache.remove(SNAPSHOTS, &key)?;
        }
        let claim = self.cache.claim(SNAPSHOTS, &key).await?;
        let unclaimed = self.take_unclaimed_snapshot(machine);
        let staged = match claim {
            CacheClaim::Ready(entry) => {
                entry.touch()?;
                return Ok(BaseSnapshot::Cached(entry));
            }
            CacheClaim::Vacant(staged) => staged,
        };
        match unclaimed {
            // The files are linked and not moved, since a restore may be about to open them.
            Some(dir) => {
                for file in fs::read_dir(dir.path())? {
                    let file = file?;
                    fs::hard_link(file.path(), staged.dir.join(file.file_name()))?;
                }
            }
            None => self.make_base_snapshot(machine, &staged.dir).await?,
        }
        let entry = staged.commit().await?;
        snapshot_budget::trim(&self.cache)?;
        Ok(BaseSnapshot::Cached(entry))
    }

    /// Returns the snapshot of a tenant that nobody has claimed, making it if it is missing.
    async fn unclaimed_snapshot(&self, machine: MachineConfig) -> Result<BaseSnapshot> {
        if let Some(snapshot) = self.existing_base_snapshot(machine) {
            return Ok(snapshot);
        }
        let dir = Arc::new(tempfile::tempdir_in(&self.resources.process_dir.dir)?);
        self.make_base_snapshot(machine, dir.path()).await?;
        *lock(&self.unclaimed_snapshot) = Some((machine, Arc::clone(&dir)));
        Ok(BaseSnapshot::Unclaimed(dir))
    }

    fn take_unclaimed_snapshot(&self, machine: MachineConfig) -> Option<Arc<TempDir>> {
        lock(&self.unclaimed_snapshot).take_if(|(made_for, _)| *made_for == machine).map(|(_, dir)| dir)
    }

    async fn make_base_snapshot(&self, machine: MachineConfig, dir: &Path) -> Result<()> {
        // The disk is formatted before the clock starts, so that the clock times the boot alone.
        self.empty_disks.get(machine.disk_mib, &self.resources.process_dir.dir).await?;

        let started = Instant::now();
        // Writing the snapshot is charged to the VM's cgroup too.
        let mut vmm = self.prepare_cold_boot(machine, dir, 2 * machine.memory_bytes()).await?;
        let boot_and_save = async {
            let agent = boot::boot(&mut vmm, machine).await?;
            let boot_time = started.elapsed();
            let agent = boot::wake(agent, CellMode::Disabled).await?;
            warm_up::run(&agent, &self.image.guest, machine).await?;
            agent.open(Request::Flush).expect(&Reply::Done).await?;
            vmm.api().await?.create_snapshot(SnapshotType::Full, STATE, MEMORY).await?;
            Ok(boot_time)
        };
        let outcome = timeout(start_timeout(machine), boot_and_save).await;
        let boot_time = vmm.check_start("boot", outcome).await?;

        for name in [STATE, MEMORY] {
            fs::rename(vmm.jail.path(name), dir.join(name))?;
            jail::make_readable_by_jails(&dir.join(name))?;
        }
        copy_sparse(&vmm.jail.path(SCRATCH_DISK), &dir.join(SCRATCH_DISK))?;
        fs::remove_file(dir.join(INITRAMFS))?;
        fs::write(dir.join("boot.json"), format!("{{\"boot_ms\": {}}}\n", boot_time.as_millis()))?;
        tokio::task::spawn_blocking(|| drop(vmm)).await?;
        let dir = dir.to_owned();
        spawn_detached(move || Ok(damage::record_checksums(&dir)?)).await
    }
}
