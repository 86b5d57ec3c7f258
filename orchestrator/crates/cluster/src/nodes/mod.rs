//! Tracks which nodes are in the cluster, and lets them talk to each other.
//!
//! A node is up for as long as JetStream holds its last load report, which is its heartbeat and expires by itself.

pub(crate) mod membership;
mod node;
mod rendezvous;
mod rpc;
pub(crate) mod tunnel;
mod tunnel_registry;

pub use self::membership::{LoadReport, NodeStatus};
pub use self::node::Node;
pub use self::rendezvous::responsible_node;
