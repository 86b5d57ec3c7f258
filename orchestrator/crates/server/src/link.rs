//! The server's connections. Each is a stranger's until a request on it shows a credential.
//!
//! Strangers have a table of their own, in which the oldest makes way for a new one. So however many connect and say
//! nothing, `/health` and callers with a key get through.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use flashpan_host::{lock, scaled_timeout};
use flashpan_runtime::{Permit, Principal, Quota};
use tokio::sync::Notify;
use tokio::time::Instant;

const MAX_STRANGERS: usize = 1024;
pub const FULL: &str = "this key, or the server, has too many connections; close some, and reuse the others";

/// By number, each one's start and the way to close it.
type Strangers = BTreeMap<u64, (Instant, Arc<Notify>)>;

#[derive(Debug)]
pub struct Links {
    pub known: Quota,
    most_strangers: usize,
    /// With the last one's number.
    strangers: Mutex<(u64, Strangers)>,
}

/// Whatever outlasts a connection's last request, such as a WebSocket, holds this.
#[derive(Debug)]
pub struct Link {
    pub peer: SocketAddr,
    pub evicted: Arc<Notify>,
    links: Arc<Links>,
    number: u64,
    ticket: OnceLock<Permit>,
}

impl Links {
    pub fn new(most: usize) -> Arc<Links> {
        Arc::new(Links {
            known: Quota::new(most),
            most_strangers: MAX_STRANGERS.min(most),
            strangers: Mutex::default(),
        })
    }

    pub fn strangers(&self) -> usize {
        lock(&self.strangers).1.len()
    }

    /// One that has only just come has not had the time to show its key.
    pub fn evict_oldest(&self) -> bool {
        let (_, strangers) = &mut *lock(&self.strangers);
        let oldest =
            strangers.first_entry().filter(|oldest| oldest.get().0.elapsed() > scaled_timeout(1) / 2);
        oldest.map(|oldest| oldest.remove().1.notify_one()).is_some()
    }

    pub async fn open(self: &Arc<Self>, peer: SocketAddr) -> Arc<Link> {
        while self.strangers() >= self.most_strangers && !self.evict_oldest() {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        let (evicted, (last, strangers)) = (Arc::new(Notify::new()), &mut *lock(&self.strangers));
        *last += 1;
        strangers.insert(*last, (Instant::now(), Arc::clone(&evicted)));
        Arc::new(Link { peer, evicted, links: Arc::clone(self), number: *last, ticket: OnceLock::new() })
    }
}

impl Link {
    pub fn is_known(&self) -> bool {
        self.ticket.get().is_some()
    }

    /// It counts against the first key that uses it. False if that key has no room for it.
    pub fn claim(&self, key: &Principal) -> bool {
        if !self.is_known()
            && let Some(ticket) = self.links.known.try_acquire(key)
        {
            self.ticket.get_or_init(|| ticket);
            lock(&self.links.strangers).1.remove(&self.number);
        }
        self.is_known()
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        lock(&self.links.strangers).1.remove(&self.number);
    }
}
