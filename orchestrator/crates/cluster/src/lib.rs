//! Joins many servers into one service. NATS JetStream does the queueing, the replication and the failure detection.
//!
//! ```text
//!   Stream or subject   What it holds                                                  Module
//!   FLASHPAN_SHARED     keys, images, nodes and running jobs; every node caches it     shared_state, replication
//!   FLASHPAN_ALIVE      each node's heartbeat, which expires unless it is renewed      nodes
//!   FLASHPAN_JOBS       each job's record, and the space that it takes                 jobs
//!   FLASHPAN_QUEUE_N    one shard's samples that have no result, as a work queue       jobs
//!   FLASHPAN_DATA_N     that shard's problems and results                              jobs
//!   OBJ_flashpan-images the blobs of the named images                                  blob_store, replication
//!   flashpan.node.ID.>  queries and tunnels to one node, which are not stored          calls, nodes
//! ```

#![forbid(unsafe_code)]

mod blob_store;
mod cipher;
mod cluster;
#[cfg(test)]
mod golden_tests;
mod heartbeat;
pub mod jobs;
mod kv;
mod layout;
mod node_services;
pub mod nodes;
pub mod queries;
mod replication;
mod scan;
mod settings;
mod shared_state;
mod throttled_log;

pub use self::cluster::Cluster;
pub use self::node_services::NodeServices;
pub use self::replication::{Replicator, wait_for_key_replication};
pub use self::settings::ClusterSettings;
