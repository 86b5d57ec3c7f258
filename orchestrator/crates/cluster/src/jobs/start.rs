//! Starts the tasks that run the cluster's jobs on this node.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use tokio::sync::{Notify, RwLock, watch};

use super::active::{ActiveJobs, MAX_OVERCOMMIT};
use super::service::ClusterJobs;
use super::sweeper::Sweeper;
use crate::node_services::NodeServices;
use crate::nodes::Node;

impl ClusterJobs {
    /// Starts the supervisor, the garbage collector and the workers. A job is kept for `retention` after it ends.
    pub fn start(node: Arc<Node>, services: NodeServices, retention: Duration) -> Arc<ClusterJobs> {
        let jobs = Arc::new(ClusterJobs {
            sweeper: Sweeper::new(&node.cluster),
            node,
            services,
            active: ActiveJobs::default(),
            wake_workers: Notify::new(),
            run_lock: RwLock::new(()),
            lease_count: AtomicUsize::new(0),
            stopping: watch::Sender::new(false),
        });
        tokio::spawn(Arc::clone(&jobs).follow_announcements());
        tokio::spawn(Arc::clone(&jobs).run_garbage_collector(retention));
        for _ in 0..MAX_OVERCOMMIT * jobs.worker_count() {
            tokio::spawn(Arc::clone(&jobs).run_worker());
        }
        jobs
    }
}
