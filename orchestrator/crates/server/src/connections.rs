//! Counting the server's connections. A connection is anonymous until a request on it shows a credential.
//!
//! Anonymous connections have a limit of their own, at which the address that has the most loses its oldest. So however
//! many clients connect and say nothing, `/health` and callers with a key get through.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use axum::http::Extensions;
use flashpan_host::{lock, scaled_timeout};
use flashpan_runtime::{Permit, Principal, Quota};
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::error::ApiError;
use crate::source::{Source, network_of};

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
    count: usize,
    /// Each address has its connections by their numbers, which rise. An address that has none has no entry.
    by_address: HashMap<IpAddr, BTreeMap<u64, AnonymousConnection>>,
}

impl AnonymousConnections {
    fn remove(&mut self, address: IpAddr, number: u64) -> Option<AnonymousConnection> {
        let connections = self.by_address.get_mut(&address)?;
        let removed = connections.remove(&number)?;
        if connections.is_empty() {
            self.by_address.remove(&address);
        }
        self.count -= 1;
        Some(removed)
    }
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
    /// This is the first principal that used the connection, and its permit for it.
    payer: OnceLock<(Arc<Principal>, Permit)>,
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
        lock(&self.anonymous).count
    }

    /// Closes the oldest anonymous connection of the address that has the most, unless it is too new to have shown its
    /// key. Says whether it closed one.
    pub(crate) fn evict_oldest(&self) -> bool {
        let mut anonymous = lock(&self.anonymous);
        let oldest_of_each = anonymous.by_address.iter().filter_map(|(address, connections)| {
            let (number, oldest) = connections.first_key_value()?;
            Some((connections.len(), Reverse(*number), *address, oldest.opened))
        });
        match oldest_of_each.max() {
            Some((_, Reverse(number), address, opened)) if opened.elapsed() > scaled_timeout(1) / 2 => {
                anonymous.remove(address, number).inspect(|oldest| oldest.evicted.notify_one()).is_some()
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
        anonymous.count += 1;
        anonymous
            .by_address
            .entry(network_of(peer.ip()))
            .or_default()
            .insert(number, AnonymousConnection { opened: Instant::now(), evicted: Arc::clone(&evicted) });
        Arc::new(ClientConnection { peer, evicted, table: Arc::clone(self), number, payer: OnceLock::new() })
    }
}

impl ClientConnection {
    /// Says whether a request on this connection has shown a credential.
    pub fn is_authenticated(&self) -> bool {
        self.payer.get().is_some()
    }

    /// Returns the principal that the connection counts against.
    pub fn payer(&self) -> Option<&Principal> {
        self.payer.get().map(|(principal, _)| &**principal)
    }

    /// Counts the connection against the first principal that uses it, and fails if that principal has no room for it.
    pub fn charge_to(&self, principal: &Arc<Principal>) -> Result<(), ApiError> {
        if self.is_authenticated() {
            return Ok(());
        }
        let Some(permit) = self.table.authenticated.try_acquire(principal) else {
            let message =
                "this key, or the server, has too many connections; close some, and reuse the others";
            return Err(ApiError::overloaded(message));
        };
        self.payer.get_or_init(|| (Arc::clone(principal), permit));
        lock(&self.table.anonymous).remove(network_of(self.peer.ip()), self.number);
        Ok(())
    }
}

/// Returns where the request with these extensions is from. One with no connection is another node's query.
pub fn source_of(extensions: &Extensions) -> Source {
    let connection =
        extensions.get::<Arc<ClientConnection>>().filter(|_| extensions.get::<FromPeer>().is_none());
    let Some(connection) = connection else { return Source::Peer };
    match connection.payer() {
        Some(payer) => Source::Owner(payer.id().clone()),
        None => Source::Address(network_of(connection.peer.ip())),
    }
}

impl Drop for ClientConnection {
    fn drop(&mut self) {
        lock(&self.table.anonymous).remove(network_of(self.peer.ip()), self.number);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_flood_evicts_its_own_connections_and_not_an_older_one_from_elsewhere() {
        let table = ConnectionTable::new(8);
        let mut connections = vec![table.register(([10, 0, 0, 1], 1).into()).await];
        for port in 0..10 {
            connections.push(table.register(([10, 0, 0, 2], port).into()).await);
        }
        let is_evicted = |index: &usize| connections[*index].evicted.notified().now_or_never().is_some();
        assert_eq!((0..11).filter(is_evicted).collect::<Vec<_>>(), [1, 2, 3]);
        drop(connections);
        assert_eq!((table.anonymous_count(), lock(&table.anonymous).by_address.len()), (0, 0));
    }
}
