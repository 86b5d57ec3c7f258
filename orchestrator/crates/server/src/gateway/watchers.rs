//! The directory watches that clients poll.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use axum::http::StatusCode;
use flashpan_backend::agent::Channel;
use flashpan_host::lock;
use flashpan_runtime::long_lived::SandboxConnection;

use super::error::GatewayError;
use super::session::SandboxSession;
use crate::body::StreamPermit;

const MAX_WATCHERS_PER_SANDBOX: usize = 64;
const SWEEP_INTERVAL: Duration = Duration::from_secs(2);

/// `Watchers` holds every sandbox's polled watches, by id. Between polls, the changes wait in a channel's window.
#[derive(Debug)]
pub struct Watchers(Arc<Mutex<HashMap<String, Watcher>>>);

#[derive(Debug)]
struct Watcher {
    sandbox_id: String,
    agent: SandboxConnection,
    channel: Arc<tokio::sync::Mutex<Channel>>,
    /// This counts the channel's window against the sandbox's owner.
    _permit: StreamPermit,
}

impl Watchers {
    /// Returns an empty table. A task sweeps it, so that the watchers of a sandbox that has gone soon cost nothing.
    pub fn start() -> Watchers {
        let table = Arc::default();
        let swept = Arc::downgrade(&table);
        tokio::spawn(async move {
            while swept.upgrade().map(|table| drop(Watchers(table).lock_connected())).is_some() {
                tokio::time::sleep(SWEEP_INTERVAL).await;
            }
        });
        Watchers(table)
    }

    /// Keeps the channel of a watch that has been started, and returns the watcher's id.
    pub fn add(&self, session: &SandboxSession, channel: Channel) -> Result<String, GatewayError> {
        let sandbox_id = session.sandbox.id.clone();
        let mut watchers = self.lock_connected();
        if watchers.values().filter(|watcher| watcher.sandbox_id == sandbox_id).count()
            >= MAX_WATCHERS_PER_SANDBOX
        {
            let message = format!("the sandbox has {MAX_WATCHERS_PER_SANDBOX} watchers; stop one");
            return Err(GatewayError::new(StatusCode::TOO_MANY_REQUESTS, message));
        }
        let id = flashpan_audit::new_id();
        watchers.insert(
            id.clone(),
            Watcher {
                sandbox_id,
                agent: session.agent.clone(),
                channel: Arc::new(channel.into()),
                _permit: session.stream_permit.clone(),
            },
        );
        Ok(id)
    }

    /// Returns the channel of one of this sandbox's watchers.
    pub fn channel(
        &self,
        session: &SandboxSession,
        id: &str,
    ) -> Result<Arc<tokio::sync::Mutex<Channel>>, GatewayError> {
        match self.lock_connected().get(id) {
            Some(watcher) if watcher.sandbox_id == session.sandbox.id => Ok(Arc::clone(&watcher.channel)),
            _ => Err(GatewayError::new(
                StatusCode::NOT_FOUND,
                "there is no such watcher; a pause ends them all",
            )),
        }
    }

    /// Ends one of this sandbox's watchers.
    pub fn remove(&self, session: &SandboxSession, id: &str) -> Result<(), GatewayError> {
        self.channel(session, id)?;
        self.lock_connected().remove(id);
        Ok(())
    }

    /// Locks the table, and first drops the watchers whose sandboxes have been paused or killed.
    fn lock_connected(&self) -> MutexGuard<'_, HashMap<String, Watcher>> {
        let mut watchers = lock(&self.0);
        watchers.retain(|_, watcher| watcher.agent.is_connected());
        watchers
    }
}
