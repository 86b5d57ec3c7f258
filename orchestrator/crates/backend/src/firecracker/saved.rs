//! Saving a long-lived microVM, and starting others from what was saved.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use flashpan_host::store::cache::{self, Cache};
use flashpan_host::store::copy::copy_sparse;
use flashpan_host::store::run_dir::RunDir;
use flashpan_host::{detached, random, scaled_timeout, since_epoch};
use flashpan_image::kernel;
use flashpan_protocol::resident::Ask;
use flashpan_protocol::{GuestConfig, REJOIN_PORT, Reply, Request, VERSION};
use tokio::time::timeout;

use super::api::Extent;
use super::jail::{Plan, with_overhead};
use super::release::Release;
use super::scratch::Disk;
use super::vmm::start_patience;
use super::{MEMORY, ROOT_DISK, SCRATCH_DISK, STATE, Shape, Spare, Vmm, boot, probe, snapshot, wake};
use crate::agent::Agent;

/// Saved memory holds a running agent and the processor's state, and loads only where this is the same.
fn lineage(version: [u32; 3]) -> Result<String> {
    Ok(cache::key(&[&snapshot::host()?, &format!("{:?} {VERSION}", &version[..2])]))
}

async fn renew(agent: &Agent) -> Result<()> {
    let ask = Ask::Renew { entropy: random(), since_epoch: since_epoch() };
    agent.open(Request::Resident(ask)).expect(&Reply::Done).await
}

impl Vmm {
    /// Writes the disk to `dir`, which is in the cache, and with `memory` the rest too; then it returns where that can
    /// load. Whether or not it fails, the guest is left waiting for [`Vmm::go_on`].
    pub async fn save(&mut self, agent: &mut Agent, dir: &Path, memory: bool) -> Result<Option<String>> {
        timeout(scaled_timeout(60), agent.park())
            .await
            .context("the guest did not get ready for its snapshot")??;
        if memory {
            self.save_memory(dir).await?;
        }
        let (from, to) = (self.jail.path(SCRATCH_DISK), dir.join(SCRATCH_DISK));
        detached(move || copy_sparse(&from, &to)).await?;
        memory.then(|| lineage(self.jail.version)).transpose()
    }

    async fn save_memory(&mut self, dir: &Path) -> Result<()> {
        self.allow_memory(2)?;
        // The present memory may be mapped from a file of the plain name.
        let names = [STATE, MEMORY].map(|name| format!("{name}.new"));
        let (time, api) = (start_patience(self.shape()) * 4, self.api().await?);
        // Any attempt restarts the tracking, so after a failure the base is of no more use.
        let is_cloned = self.base.take().is_some_and(|base| self.jail.reflink(&base, &names[1]).is_ok());
        let extent = if is_cloned { Extent::Diff } else { Extent::Full };
        let written = timeout(time, api.create_snapshot(extent, &names[0], &names[1])).await;
        let moved = [0, 1].map(|at| fs::rename(self.jail.path(&names[at]), dir.join([STATE, MEMORY][at])));
        written.context("the snapshot was not written in time")??;
        for (path, moved) in [STATE, MEMORY].map(|name| dir.join(name)).iter().zip(moved) {
            moved?;
            ensure!(path.symlink_metadata()?.is_file(), "Firecracker left no regular file");
            boot::share(path)?;
        }
        self.base = is_cloned.then(|| File::open(dir.join(MEMORY))).transpose()?;
        Ok(())
    }

    /// `was_paused` says that its memory was to be saved.
    pub async fn go_on(&mut self, agent: &mut Agent, was_paused: bool) -> Result<()> {
        let time = start_patience(self.shape());
        let rejoin = async {
            if was_paused {
                self.api().await?.resume().await?;
                // On v1 this fails while the snapshot's pages cannot be dropped, and the higher limit stays.
                let _ = self.allow_memory(1);
            }
            agent.rejoin(self.reach(REJOIN_PORT).await?);
            renew(agent).await
        };
        let outcome = timeout(time, rejoin).await;
        self.started("go on after its snapshot", outcome).await
    }

    /// Writing a snapshot is charged to the VM's cgroup too.
    fn allow_memory(&self, times: u64) -> Result<()> {
        let bytes = with_overhead(times * self.shape().memory_bytes());
        self.jail.cgroup.iter().try_for_each(|lease| lease.0.set_memory(bytes))
    }
}

/// What [`Vmm::save`] wrote, with the image that it ran on. All of it is in the cache.
#[derive(Debug)]
pub struct Revival<'a> {
    pub dir: &'a Path,
    pub root_disk: PathBuf,
    pub shape: Shape,
    pub guest: &'a GuestConfig,
    /// Absent unless the memory is wanted.
    pub lineage: Option<&'a str>,
}

impl Revival<'_> {
    /// Also returns whether it has its memory. If not, it has booted afresh on its files.
    pub async fn start(
        self,
        cache: &Cache,
        run_dir: &Arc<RunDir>,
        spare: &Arc<Spare>,
    ) -> Result<((Agent, Vmm), bool)> {
        probe::check_host()?;
        let (release, shape) = (Release::get(cache).await?, self.shape);
        let has_memory = self.lineage == Some(&lineage(release.version()?)?);
        let kernel = if has_memory { None } else { Some(kernel::get(cache).await?) };
        let work = tempfile::tempdir_in(&run_dir.dir)?;
        let files = match &kernel {
            Some(kernel) => {
                boot::files(&kernel.path, &GuestConfig { python: None, ..self.guest.clone() }, work.path())?
            }
            None => [STATE, MEMORY].map(|name| (name, self.dir.join(name))),
        };
        let shared = files.into_iter().chain([(ROOT_DISK, self.root_disk)]).collect();
        let (scratch, run_dir) = (Disk::Saved(self.dir.join(SCRATCH_DISK)), Arc::clone(run_dir));
        let plan = Plan { release, shape, memory_bytes: shape.memory_bytes(), run_dir };
        let mut vmm = spare.take(plan).await?.furnish(shared, scratch).await?;
        let start = async {
            if !has_memory {
                return wake(boot::boot(&mut vmm, shape).await?, false).await;
            }
            let agent = vmm.load(self.dir).await?;
            renew(&agent).await.map(|()| agent)
        };
        let outcome = timeout(start_patience(shape), start).await;
        let what = if has_memory {
            "load its memory (`memory: false` starts it on its files alone)"
        } else {
            "boot"
        };
        Ok(((vmm.started(what, outcome).await?, vmm), has_memory))
    }
}
