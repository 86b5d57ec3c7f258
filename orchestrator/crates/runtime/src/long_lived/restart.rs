//! Carrying sandboxes over a restart: a stopping server suspends them, and the next one wakes them.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use flashpan_host::cpus;
use futures_util::{StreamExt, stream};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::context::DriverContext;
use super::handle::LongLivedSandbox;
use super::state::LifecycleState;

/// How many sandboxes start to be stored at once. More would only compete for the disk and fill the page cache.
const STORED_AT_ONCE: usize = 8;
/// A sandbox that takes longer than this lets the next one start, so that a few which hang hold up no others.
/// It is enough for eight microVMs of 2 GiB at 100 MB/s. With less, they would pile up on a slow disk until each
/// snapshot ran out of time.
const TURN: Duration = Duration::from_secs(180);

const FIRST_WAKE_RETRY: Duration = Duration::from_secs(2);
const LONGEST_WAKE_RETRY: Duration = Duration::from_secs(600);

/// A `StopMode` says what a server does with its running sandboxes when it exits.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StopMode {
    /// They are stored, and the next server on this home carries on with them.
    Suspend,
    /// Those that it created are treated as at their timeouts. This is for a private server, which has no successor.
    End,
}

/// Lets go of every sandbox that this server holds, and returns the ids of those that lost something by it.
pub async fn stop_all(context: &DriverContext, mode: StopMode) -> Vec<String> {
    let turns = Arc::new(Semaphore::new(STORED_AT_ONCE));
    let mut stopping = JoinSet::new();
    for sandbox in context.registry.all().into_iter().filter(|sandbox| sandbox.is_held()) {
        // A guest may stall while the others fill the disk's queue. Given up meanwhile, it would be lost and not named.
        sandbox.usage.excuse();
        let turns = Arc::clone(&turns);
        stopping.spawn(async move {
            let turn = turns.acquire().await;
            let mut stop = Box::pin(stop_one(&sandbox, mode));
            let is_whole = match timeout(TURN, &mut stop).await {
                Ok(is_whole) => is_whole,
                Err(_) => {
                    drop(turn);
                    stop.await
                }
            };
            (!is_whole).then(|| sandbox.id.clone())
        });
    }
    stopping.join_all().await.into_iter().flatten().collect()
}

async fn stop_one(sandbox: &LongLivedSandbox, mode: StopMode) -> bool {
    let stopped = match mode {
        StopMode::Suspend => sandbox.suspend().await,
        StopMode::End => sandbox.stop_private().await,
    };
    stopped.inspect_err(|error| tracing::warn!("stopping the sandbox {}: {error}", sandbox.id)).is_ok()
}

/// A `WakeRetry` says when a sandbox that failed to wake is tried again, and how long it waited for that.
struct WakeRetry {
    at: Instant,
    delay: Duration,
}

/// Wakes each suspended sandbox that this server comes to know of, until the server stops. Their processes then go on
/// without waiting for a call.
pub async fn keep_waking(context: Weak<DriverContext>) {
    let mut retries = HashMap::<String, WakeRetry>::new();
    while let Some(context) = context.upgrade().filter(|context| context.launcher.stopping_since().is_none())
    {
        let mut suspended = context.registry.all();
        drop(context);
        suspended.retain(|sandbox| sandbox.lifecycle_state() == LifecycleState::Suspended);
        retries.retain(|id, _| suspended.iter().any(|sandbox| sandbox.id == *id));
        suspended.retain(|sandbox| retries.get(&sandbox.id).is_none_or(|retry| retry.at <= Instant::now()));

        let failed: Vec<_> = stream::iter(suspended).map(wake_one).buffer_unordered(cpus()).collect().await;
        for id in failed.into_iter().flatten() {
            let delay =
                retries.get(&id).map_or(FIRST_WAKE_RETRY, |last| (2 * last.delay).min(LONGEST_WAKE_RETRY));
            retries.insert(id, WakeRetry { at: Instant::now() + delay, delay });
        }
        sleep(FIRST_WAKE_RETRY).await;
    }
}

/// Wakes a sandbox, and returns its id if that fails.
async fn wake_one(sandbox: Arc<LongLivedSandbox>) -> Option<String> {
    let error = sandbox.wake().await.err()?;
    // Another server on this home runs it.
    if error.code() != "in_use" {
        tracing::warn!("sandbox {} stays stored for now: {error}", sandbox.id);
    }
    Some(sandbox.id.clone())
}
