//! The work that the host does for a microVM for as long as it runs: keeping its clock, and sharing the disk.

use std::sync::Mutex;

use anyhow::{Context, Result};
use flashpan_host::{lock, scaled_timeout};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};

use super::api::FirecrackerApi;
use super::boot::CellMode;
use super::disk_budget::DiskShare;
use super::jail::API_SOCKET;
use super::vmm::Vmm;
use super::{clock, disk_limiter};
use crate::agent::AgentClient;

/// An `Upkeep` owns a microVM's background tasks. Dropping it stops them.
#[derive(Debug)]
pub struct Upkeep {
    tasks: JoinSet<()>,
    disk_share: DiskShare,
    /// Nothing may be sent while one cell hands over to the next, so a microVM with cells has no task for its clock.
    /// It has the time of the last check instead.
    clock_checked_at: Option<Mutex<Instant>>,
}

impl Upkeep {
    /// Starts the tasks for a guest whose clock has just been set, and whose drives have their highest limit.
    pub fn start(vmm: &Vmm, agent: &AgentClient, cells: CellMode, disk_share: DiskShare) -> Upkeep {
        let mut tasks = JoinSet::new();
        let api = FirecrackerApi::new(vmm.jail.path(API_SOCKET));
        tasks.spawn(disk_limiter::run(api, vmm.jail.process.id(), disk_share.join()));
        if cells == CellMode::Disabled {
            tasks.spawn(clock::keep(agent.handle()));
        }
        let clock_checked_at = (cells == CellMode::Enabled).then(|| Mutex::new(Instant::now()));
        Upkeep { tasks, disk_share, clock_checked_at }
    }

    /// Stops the tasks, and returns once they can send nothing more.
    pub async fn stop(&mut self) {
        self.tasks.shutdown().await;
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
