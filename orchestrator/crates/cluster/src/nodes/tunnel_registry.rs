//! Tracks this node's ends of its open tunnels, so that each incoming frame finds its tunnel.

use std::collections::HashMap;
use std::sync::Mutex;

use flashpan_host::lock;
use tokio::sync::mpsc;

/// A `TunnelRegistry` maps the name of each endpoint on this node to the queue of its incoming frames.
///
/// It needs no limit of its own, since the server counts each tunnel against a key's connections or lists.
#[derive(Debug, Default)]
pub struct TunnelRegistry(Mutex<HashMap<String, mpsc::Sender<Vec<u8>>>>);

impl TunnelRegistry {
    /// Adds an endpoint.
    pub fn insert(&self, name: String, frames: mpsc::Sender<Vec<u8>>) {
        lock(&self.0).insert(name, frames);
    }

    /// Returns the queue of the endpoint with this name.
    pub fn get(&self, name: &str) -> Option<mpsc::Sender<Vec<u8>>> {
        lock(&self.0).get(name).cloned()
    }

    /// Removes an endpoint. Later frames for it are dropped.
    pub fn remove(&self, name: &str) {
        lock(&self.0).remove(name);
    }
}
