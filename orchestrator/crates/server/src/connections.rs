//! Counting the server's connections. A connection is anonymous until a request on it shows a credential.
//!
//! Anonymous connections have a limit of their own, at which the oldest is closed to make room for a new one. So however
//! many clients connect and say nothing, `/health` and callers with a key get through.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use flashpan_host::{lock, scaled_timeout};
use flashpan_runtime::{Permit, Principal, Quota};
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::error::ApiError;

const MAX_ANONYMOUS: usize = 1024;

/// `FromPeer` marks a request that another node sent through a tunnel. Such a request is not forwarded again.
#[derive(Debug, Clone, Copy)]
pub struct FromPeer;

/// The `ConnectionTable` counts and limits the open connections.
#[derive(Debug)]
pub struct ConnectionTable {
    authenticated: Quota,
    max_anonymous: usize,
    anonymous: Mutex<AnonymousConnections>,
}

#[derive(Debug, Default)]
struct AnonymousConnections {
    last_number: u64,
    by_number: BTreeMap<u64, AnonymousConnection>,
}

#[derive(Debug)]
struct AnonymousConnection {
    opened: Instant,
    evicted: Arc<Notify>,
}

/// A `ClientConnection` is one connection's entry in the table. Every request on it carries it as an extension.
///
/// Whatever outlasts the connection's last request, such as a WebSocket, must hold it to stay counted.
#[derive(Debug)]
pub struct ClientConnection {
    pub peer: SocketAddr,
    /// This is notified when the connection must close to make room for another.
    pub evicted: Arc<Notify>,
    table: Arc<ConnectionTable>,
    number: u64,
    permit: OnceLock<Permit>,
}

impl ConnectionTable {
    /// Returns a table for at most `limit` authenticated connections.
    pub fn new(limit: usize) -> Arc<ConnectionTable> {
        Arc::new(ConnectionTable {
            authenticated: Quota::new(limit),
            max_anonymous: MAX_ANONYMOUS.min(limit),
            anonymous: Mutex::default(),
        })
    }

    /// Returns how many connections have shown a credential.
    pub(crate) fn authenticated_count(&self) -> usize {
        self.authenticated.in_use()
    }

    /// Returns how many connections have shown no credential.
    pub(crate) fn anonymous_count(&self) -> usize {
        lock(&self.anonymous).by_number.len()
    }

    /// Closes the oldest anonymous connection, unless it is too new to have shown its key. Says whether it closed one.
    pub(crate) fn evict_oldest(&self) -> bool {
        let mut anonymous = lock(&self.anonymous);
        match anonymous.by_number.first_entry() {
            Some(oldest) if oldest.get().opened.elapsed() > scaled_timeout(1) / 2 => {
                oldest.remove().evicted.notify_one();
                true
            }
            _ => false,
        }
    }

    /// Adds an anonymous connection, once there is room for it.
    pub(crate) async fn register(self: &Arc<Self>, peer: SocketAddr) -> Arc<ClientConnection> {
        while self.anonymous_count() >= self.max_anonymous && !self.evict_oldest() {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        let evicted = Arc::new(Notify::new());
        let mut anonymous = lock(&self.anonymous);
        anonymous.last_number += 1;
        let number = anonymous.last_number;
        anonymous
            .by_number
            .insert(number, AnonymousConnection { opened: Instant::now(), evicted: Arc::clone(&evicted) });
        Arc::new(ClientConnection { peer, evicted, table: Arc::clone(self), number, permit: OnceLock::new() })
    }
}

impl ClientConnection {
    /// Says whether a request on this connection has shown a credential.
    pub fn is_authenticated(&self) -> bool {
        self.permit.get().is_some()
    }

    /// Counts the connection against the first principal that uses it, and fails if that principal has no room for it.
    pub fn charge_to(&self, principal: &Principal) -> Result<(), ApiError> {
        if self.is_authenticated() {
            return Ok(());
        }
        let Some(permit) = self.table.authenticated.try_acquire(principal) else {
            let message =
                "this key, or the server, has too many connections; close some, and reuse the others";
            return Err(ApiError::overloaded(message));
        };
        self.permit.get_or_init(|| permit);
        lock(&self.table.anonymous).by_number.remove(&self.number);
        Ok(())
    }
}

impl Drop for ClientConnection {
    fn drop(&mut self) {
        lock(&self.table.anonymous).by_number.remove(&self.number);
    }
}
