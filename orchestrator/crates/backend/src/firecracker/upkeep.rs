//! The work that the host does for a microVM for as long as it runs: keeping its clock, sharing the disk, and
//! trimming its memory.

use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use flashpan_host::{lock, scaled_timeout};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};

use super::api::FirecrackerApi;
use super::boot::CellMode;
use super::disk_budget::DiskShare;
use super::disk_limiter::DriveLimit;
use super::jail::{API_SOCKET, Lifetime};
use super::vmm::Vmm;
use super::{clock, disk_limiter, idle_trim};
use crate::agent::AgentClient;

/// An `Upkeep` owns a microVM's background tasks. Dropping it stops them.
#[derive(Debug)]
pub struct Upkeep {
    tasks: JoinSet<()>,
    disk_share: DiskShare,
    drive_limit: Arc<Mutex<DriveLimit>>,
    /// Nothing may be sent while one cell hands over to the next, so a microVM with cells has no task for its clock.
    /// It has the time of the last check instead.
    clock_checked_at: Option<Mutex<Instant>>,
}

impl Upkeep {
    /// Starts the tasks for a guest whose clock has just been set.
    pub fn start(
        vmm: &Vmm,
        agent: &AgentClient,
        cells: CellMode,
        disk_share: DiskShare,
        drive_limit: DriveLimit,
    ) -> Upkeep {
        let mut tasks = JoinSet::new();
        let api = FirecrackerApi::new(vmm.jail.path(API_SOCKET));
        let process = vmm.process();
        let drive_limit = Arc::new(Mutex::new(drive_limit));
        tasks.spawn(disk_limiter::run(api, process, disk_share.join(), Arc::clone(&drive_limit)));
        // Without the jailer, all microVMs share one executable.
        if vmm.jail.lifetime == Lifetime::MayBeLong && vmm.jail.jailer.is_some() {
            tasks.spawn(idle_trim::run(process, agent.handle()));
        }
        if cells == CellMode::Disabled {
            tasks.spawn(clock::keep(agent.handle()));
        }
        let clock_checked_at = (cells == CellMode::Enabled).then(|| Mutex::new(Instant::now()));
        Upkeep { tasks, disk_share, drive_limit, clock_checked_at }
    }

    /// Stops the tasks, and once they can send nothing more, returns the limit that they left the drives at.
    pub async fn stop(&mut self) -> DriveLimit {
        self.tasks.shutdown().await;
        *lock(&self.drive_limit)
    }

    /// Returns the share that the microVM's disk I/O counts against.
    pub fn disk_share(&self) -> DiskShare {
        self.disk_share.clone()
    }

    /// Corrects the clock of a microVM with cells, if that is due. A cell must be serving.
    pub async fn before_command(&self, agent: &AgentClient) -> Result<()> {
        let is_due = |checked_at: &&Mutex<Instant>| lock(checked_at).elapsed() >= clock::INTERVAL;
        if let Some(checked_at) = self.clock_checked_at.as_ref().filter(is_due) {
            *lock(checked_at) = Instant::now();
            timeout(scaled_timeout(30), clock::correct(&agent.handle()))
                .await
                .context("checking the clock")??;
        }
        Ok(())
    }
}
