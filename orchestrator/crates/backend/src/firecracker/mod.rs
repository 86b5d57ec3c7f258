//! The `vm` tier: one cold boot for each shape makes a snapshot, and every sandbox is a restore of it.

mod api;
mod boot;
mod console;
mod initramfs;
mod jail;
pub mod probe;
mod rehearsal;
pub mod release;
pub mod saved;
mod scratch;
mod shape;
mod snapshot;
mod spare;
mod vmm;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};
use flashpan_host::store::cache::{Cache, Entry};
use flashpan_host::store::run_dir::RunDir;
use flashpan_host::{random, since_epoch};
use flashpan_image::{CachedFile, Image, kernel};
use flashpan_protocol::{Reply, Request};

use self::release::Release;
use self::scratch::{Disk, Templates};
pub use self::shape::Shape;
pub use self::spare::Spare;
pub use self::vmm::Vmm;
use super::SandboxSpec;
use super::agent::Agent;

/// Names inside a jail. A snapshot reopens its drives by them.
const ROOT_DISK: &str = "root.ext4";
const SCRATCH_DISK: &str = "scratch.ext4";
const VSOCK: &str = "vsock.sock";
const STATE: &str = "state";
const MEMORY: &str = "memory";

#[derive(Debug)]
pub struct Firecracker {
    cache: Cache,
    release: Release,
    pub image: Image,
    pub disk: CachedFile,
    kernel: CachedFile,
    pub kernel_digest: String,
    scratch: Templates,
    /// Everything but the shape that a snapshot depends on.
    lineage: String,
    run_dir: Arc<RunDir>,
    spare: Arc<Spare>,
}

impl Firecracker {
    pub async fn open(
        image: Image,
        cache: &Cache,
        run_dir: Arc<RunDir>,
        spare: Arc<Spare>,
    ) -> Result<Firecracker> {
        probe::check_host()?;
        let release = Release::get(cache).await?;
        let disk = image.disk(cache).await?;
        let kernel = kernel::get(cache).await?;
        let lineage = snapshot::lineage(&release, &image, &disk, &kernel)?;
        Ok(Firecracker {
            cache: cache.clone(),
            release,
            image,
            disk,
            kernel_digest: kernel.digest()?,
            kernel,
            scratch: Templates::default(),
            lineage,
            run_dir,
            spare,
        })
    }

    pub fn shape(&self, order: &SandboxSpec) -> Shape {
        let shape = |limits| Shape::new(limits, self.image.memory_mib);
        let (program, compiler) =
            (shape(&order.limits), shape(order.compile.as_ref().unwrap_or(&order.limits)));
        Shape {
            has_network: order.network,
            memory_mib: program.memory_mib.max(compiler.memory_mib),
            ..program
        }
    }

    pub fn is_whole(&self) -> bool {
        self.disk.is_unchanged() && self.kernel.is_unchanged()
    }

    pub async fn create(&self, order: &SandboxSpec) -> Result<(Agent, Vmm)> {
        // Its snapshots have read the files as they were.
        ensure!(
            self.is_whole(),
            "the image's disk or the kernel has changed in the cache; retry, and it is made again"
        );
        let shape = self.shape(order);
        if self.image.guest.is_build {
            return self.boot_once(shape).await;
        }
        let error = match self.restore(self.snapshot(shape).await?, order).await {
            Ok(restored) => return Ok(restored),
            Err(error) => error,
        };
        // The snapshot may be at fault, and costs only a boot to make again.
        tracing::warn!("{error:#}");
        self.forget_snapshot(shape)?;
        self.restore(self.snapshot(shape).await?, order).await
    }

    async fn restore(&self, snapshot: Entry, order: &SandboxSpec) -> Result<(Agent, Vmm)> {
        let shape = self.shape(order);
        let plan = self.plan(shape, shape.memory_bytes());
        let vmm = if order.is_awaited { self.spare.take(plan).await? } else { Vmm::start(plan).await? };
        let shared = self.with_root_disk([STATE, MEMORY].map(|name| (name, snapshot.dir.join(name))));
        let mut vmm = vmm.furnish(shared, Disk::Saved(snapshot.dir.join(SCRATCH_DISK))).await?;
        let restore = async { wake(vmm.load(&snapshot.dir).await?, order.cells).await };
        let outcome = tokio::time::timeout(vmm::start_patience(shape), restore).await;
        Ok((vmm.started("restore", outcome).await?, vmm))
    }

    /// For an image that will never be used again, so that a snapshot would be wasted.
    async fn boot_once(&self, shape: Shape) -> Result<(Agent, Vmm)> {
        let dir = tempfile::tempdir_in(&self.run_dir.dir)?;
        let mut vmm = self.start_cold(shape, dir.path(), shape.memory_bytes()).await?;
        let start = async { wake(boot::boot(&mut vmm, shape).await?, false).await };
        let outcome = tokio::time::timeout(vmm::start_patience(shape), start).await;
        Ok((vmm.started("boot", outcome).await?, vmm))
    }

    fn plan(&self, shape: Shape, memory_bytes: u64) -> jail::Plan {
        jail::Plan { release: self.release.clone(), shape, memory_bytes, run_dir: Arc::clone(&self.run_dir) }
    }

    fn with_root_disk(&self, files: [(&'static str, PathBuf); 2]) -> jail::Shared {
        files.into_iter().chain([(ROOT_DISK, self.disk.path.clone())]).collect()
    }
}

async fn wake(agent: Agent, cells: bool) -> Result<Agent> {
    agent
        .open(Request::Wake { entropy: random(), since_epoch: since_epoch(), cells })
        .expect(&Reply::Done)
        .await?;
    Ok(agent)
}
