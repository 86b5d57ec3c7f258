//! Dropping an idle sandbox's copy of Firecracker from the host's memory.
//!
//! The jailer gives each microVM a copy of the executable, so that no two share its pages. Most of that code runs only
//! to start or to save a guest. Its pages are dropped and not shared, so what is needed again is read from the same copy.

use std::fs::File;
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::Result;
use flashpan_confine::process::page_out;
use rustix::fs::{Advice, fadvise};
use rustix::process::{PidfdFlags, pidfd_open};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::process::FirecrackerProcess;
use crate::agent::AgentHandle;

/// The time between checks doubles with each trim, so that a sandbox in light use does not keep reading its code.
const FIRST_INTERVAL: Duration = Duration::from_secs(10);
const MAX_INTERVAL: Duration = Duration::from_secs(600);

/// A microVM is idle if it has run for less than one part in this many of an interval.
const IDLE_DIVISOR: u32 = 20;

/// Trims a Firecracker that the jailer started whenever it is idle and has read pages in, until it has gone.
pub async fn run(process: FirecrackerProcess, agent: AgentHandle) {
    let mut interval = FIRST_INTERVAL;
    let mut faults_when_trimmed = None;
    while let Some(before) = process.activity() {
        sleep(interval).await;
        let Some(after) = process.activity() else { return };
        let is_idle = after.cpu_time.saturating_sub(before.cpu_time) < interval / IDLE_DIVISOR;
        // A pooled microVM is left alone, since its caller would wait for the disk.
        if is_idle && agent.is_long_lived() && faults_when_trimmed != Some(after.major_faults) {
            if let Err(error) = trim(process, &agent).await {
                tracing::debug!("trimming an idle Firecracker: {error:#}");
            }
            faults_when_trimmed = process.activity().map(|activity| activity.major_faults);
            interval = MAX_INTERVAL.min(2 * interval);
        }
    }
}

async fn trim(process: FirecrackerProcess, agent: &AgentHandle) -> Result<()> {
    let executable = spawn_blocking(move || drop_all_pages(process)).await??;
    // The checks of the guest's clock will need some of the code, and the kernel reads far more around each page than
    // it maps. So that code is brought back now, and the rest is dropped again.
    agent.ping().await?;
    Ok(spawn_blocking(move || drop_unmapped_pages(&executable)).await??)
}

/// Drops all of the executable that is cached, and returns the file.
fn drop_all_pages(process: FirecrackerProcess) -> Result<File> {
    let pidfd = pidfd_open(process.pid()?, PidfdFlags::empty())?;
    let executable = process.open("exe")?;
    // The copy may not have reached the disk yet, and only clean pages can be dropped.
    executable.sync_data()?;
    drop_unmapped_pages(&executable)?;
    for mapping in process.mappings_of(&executable.metadata()?)? {
        if !mapping.is_writable {
            page_out(pidfd.as_fd(), mapping.addresses)?;
        }
    }
    drop_unmapped_pages(&executable)?;
    Ok(executable)
}

fn drop_unmapped_pages(file: &File) -> rustix::io::Result<()> {
    fadvise(file, 0, None, Advice::DontNeed)
}
