//! Defines the pace of the cluster's heartbeats.

use std::time::Duration;

/// A node shows this often that it, its samples and its tunnels are alive. Most retries and polls use the same pace.
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
