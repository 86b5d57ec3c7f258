//! Runs jobs that belong to no single node.
//!
//! ```text
//!   any node ──▶ work queue ──▶ workers on every capable node ──▶ results ──▶ aggregator ──▶ the job's record
//!   submit       streams        worker, puller, lease, attempts   streams     aggregator     record, read
//! ```
//!
//! A job's announcement in the shared state says that it is running, and what a node needs for it. Each node's
//! `supervisor` follows the announcements, and withdrawing one stops every worker on that job.

mod active;
mod aggregator;
mod attempts;
mod cancel;
mod gc;
#[cfg(test)]
mod golden_tests;
mod lease;
mod messages;
mod puller;
mod read;
mod record;
mod service;
mod start;
mod streams;
mod submit;
mod supervisor;
mod worker;

pub use self::record::{ClusterJob, StoredJob};
pub use self::service::ClusterJobs;
