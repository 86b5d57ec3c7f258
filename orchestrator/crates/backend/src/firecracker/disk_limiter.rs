//! Measuring one microVM's disk I/O, and holding it to its part of the budget.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use flashpan_host::lock;
use tokio::time::sleep;

use super::api::FirecrackerApi;
use super::disk_budget::{DiskUser, MAX_BYTES_PER_SECOND};
use super::process::FirecrackerProcess;

const INTERVAL: Duration = Duration::from_secs(1);

/// A `DriveLimit` says whether a microVM's drives are known to be at [`MAX_BYTES_PER_SECOND`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DriveLimit {
    Highest,
    Other,
}

/// Keeps the drives' limit up to date, for ever. `known` is true of the drives wherever this is cancelled.
pub async fn run(
    api: FirecrackerApi,
    process: FirecrackerProcess,
    mut user: DiskUser,
    known: Arc<Mutex<DriveLimit>>,
) {
    let mut applied = (*lock(&known) == DriveLimit::Highest).then_some(MAX_BYTES_PER_SECOND);
    // A restored microVM has the limit that it was saved with, which may be none.
    if applied.is_none() && api.limit_drives(MAX_BYTES_PER_SECOND).await.is_ok() {
        applied = Some(MAX_BYTES_PER_SECOND);
        *lock(&known) = DriveLimit::Highest;
    }
    let mut counted = process.storage_bytes().unwrap_or(0);
    loop {
        sleep(INTERVAL).await;
        let total = process.storage_bytes().unwrap_or(counted);
        let limit = user.report(total.saturating_sub(counted));
        counted = total;
        if applied != Some(limit) {
            *lock(&known) = DriveLimit::Other;
            // After a failure either drive may have either limit, so the next round sets both.
            applied = api.limit_drives(limit).await.ok().map(|()| limit);
            if applied == Some(MAX_BYTES_PER_SECOND) {
                *lock(&known) = DriveLimit::Highest;
            }
        }
    }
}
