//! Tracks this node's ends of its open tunnels, so that each incoming frame finds its tunnel.

use std::collections::HashMap;
use std::sync::Mutex;

use anyhow::{Result, ensure};
use flashpan_host::lock;
use tokio::sync::mpsc;

const MAX_TUNNELS: usize = 16_384;

/// A `TunnelRegistry` maps the name of each endpoint on this node to the queue of its incoming frames.
#[derive(Debug, Default)]
pub struct TunnelRegistry(Mutex<HashMap<String, mpsc::Sender<Vec<u8>>>>);

impl TunnelRegistry {
    /// Adds an endpoint, unless the node has as many as it may.
    pub fn insert(&self, name: String, frames: mpsc::Sender<Vec<u8>>) -> Result<()> {
        let mut endpoints = lock(&self.0);
        ensure!(endpoints.len() < MAX_TUNNELS, "this node has {MAX_TUNNELS} connections to others already");
        endpoints.insert(name, frames);
        Ok(())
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
