//! Holds one node's state for the cluster's jobs, and announces and withdraws jobs.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::Result;
use flashpan_host::scaled_timeout;
use flashpan_types::OwnerId;
use tokio::sync::{Notify, RwLock, watch};

use super::active::ActiveJobs;
use super::record::ClusterJob;
use super::streams::JobStreams;
use super::sweeper::Sweeper;
use crate::node_services::NodeServices;
use crate::nodes::Node;
use crate::queries::NodeRequirements;

/// The shared state holds each running job's announcement under this prefix.
pub(super) const ANNOUNCEMENT_PREFIX: &str = "job.";

/// `ClusterJobs` accepts, grades and serves the cluster's jobs on one node.
#[derive(Debug)]
pub struct ClusterJobs {
    pub(super) node: Arc<Node>,
    pub(super) services: NodeServices,
    pub(super) active: ActiveJobs,
    pub(super) sweeper: Sweeper,
    /// This wakes the idle workers when a job may have become available.
    pub(super) wake_workers: Notify,
    /// This lock is shared while a sample runs, and is taken exclusively for a sample that must run alone.
    pub(super) run_lock: RwLock<()>,
    pub(super) lease_count: AtomicUsize,
    pub(super) stopping: watch::Sender<bool>,
}

impl ClusterJobs {
    /// Returns how many samples this node is grading, or has results of to store.
    pub fn leased_samples(&self) -> usize {
        self.lease_count.load(Ordering::Relaxed)
    }

    /// Returns the owner of each job that is running in the cluster, once for each job.
    pub fn running_job_owners(&self) -> Vec<OwnerId> {
        self.active.owners()
    }

    /// Returns whether this node is shutting down.
    pub fn is_stopping(&self) -> bool {
        *self.stopping.borrow()
    }

    /// Returns whether this node takes new work.
    pub fn accepts_work(&self) -> bool {
        // A full disk would otherwise show only after a run, when its receipt cannot be written.
        !self.node.is_draining() && !self.is_stopping() && self.has_disk_space()
    }

    /// Returns whether the disk of this node's home has room.
    pub(super) fn has_disk_space(&self) -> bool {
        self.services.grading.disk.check_home(0).is_ok()
    }

    /// Returns how many of this node's workers a lone owner may keep busy.
    pub(super) fn worker_count(&self) -> usize {
        self.services.scheduler().capacity().workers
    }

    /// Stops the workers, and waits briefly for them to return their samples to the queues.
    pub async fn stop(&self) {
        self.stopping.send_replace(true);
        let released = async {
            while self.leased_samples() > 0 {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            self.node.cluster.client.flush().await
        };
        let _ = tokio::time::timeout(scaled_timeout(2), released).await;
    }

    /// Returns a handle to the streams of `job`.
    pub(super) fn streams_of(&self, job: &ClusterJob) -> JobStreams {
        JobStreams::new(&self.node.cluster, &job.value.record.id)
    }

    /// Tells every node that the job is running, and what it requires.
    pub(super) async fn announce(&self, job_id: &str, requirements: &NodeRequirements) -> Result<()> {
        self.node.cluster.put_shared(&announcement_key(job_id), requirements, None).await?;
        Ok(())
    }

    /// Returns whether the job is announced, by the latest shared state.
    pub(super) async fn is_announced(&self, job_id: &str) -> Result<bool> {
        let shared = &self.node.cluster.shared;
        shared.catch_up().await?;
        Ok(shared.get::<NodeRequirements>(&announcement_key(job_id)).is_some())
    }

    /// Withdraws the job's announcement, if it has one, which stops its workers on every node.
    pub(super) async fn withdraw(&self, job_id: &str) -> Result<()> {
        if self.is_announced(job_id).await? {
            self.node.cluster.put_shared(&announcement_key(job_id), &(), None).await?;
        }
        Ok(())
    }
}

fn announcement_key(job_id: &str) -> String {
    format!("{ANNOUNCEMENT_PREFIX}{job_id}")
}
