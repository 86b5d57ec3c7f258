//! Runs jobs that belong to no single node.
//!
//! ```text
//!   any node ──▶ work queue ──▶ workers on every capable node ──▶ results ──▶ aggregator ──▶ the job's record
//!   submit       streams        worker, puller, lease, attempts   streams     aggregator     record, read
//! ```
//!
//! A job's announcement in the shared state says that it is running, and what a node needs for it. Each node's
//! `supervisor` follows the announcements, and withdrawing one stops every worker on that job. `space` shares
//! NATS's storage among keys, and `sweeper` and `gc` give it back.

mod active;
mod aggregator;
mod attempts;
mod cancel;
mod gc;
#[cfg(test)]
mod golden_tests;
mod lease;
mod messages;
mod migration;
mod puller;
mod read;
mod record;
mod service;
mod space;
mod start;
mod streams;
mod submit;
mod supervisor;
mod sweeper;
mod worker;

pub(crate) use self::migration::migrate_jobs;
pub use self::record::{ClusterJob, StoredJob};
pub use self::service::ClusterJobs;
