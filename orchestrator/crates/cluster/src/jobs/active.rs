//! Tracks the running jobs as one node sees them, and shares that node's workers fairly among them.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use async_nats::jetstream::consumer::PullConsumer;
use flashpan_eval::{JobOptions, ProblemCache};
use flashpan_host::lock;
use flashpan_types::OwnerId;
use tokio::sync::{OnceCell, watch};

use super::record::record_key;
use super::streams::JobStreams;
use crate::queries::NodeRequirements;
use crate::shared_state::SharedEntries;

/// With the extra workers of owners who have less than their share, this many times the limit may be at work.
pub const MAX_OVERCOMMIT: usize = 2;

/// An `ActiveJob` is this node's state for one job that has been announced.
#[derive(Debug)]
pub struct ActiveJob {
    pub id: String,
    pub requirements: NodeRequirements,
    pub streams: JobStreams,
    pub has_ended: watch::Sender<bool>,
    /// This is the revision of the job's start marker, once this node has read it.
    pub start_revision: OnceCell<u64>,
    /// This is set once this node has been found capable of the job.
    pub worker_inputs: OnceCell<WorkerInputs>,
    /// This caches the problems that have been fetched and parsed.
    pub problems: Mutex<ProblemCache>,
    /// This node has leased this many of the job's samples.
    pub lease_count: AtomicUsize,
}

/// `WorkerInputs` are what a worker needs to pull and grade a job's samples.
#[derive(Debug)]
pub struct WorkerInputs {
    pub options: JobOptions,
    pub consumer: PullConsumer,
}

impl ActiveJob {
    /// Returns the state for a job that has just been announced.
    pub fn new(id: String, requirements: NodeRequirements, streams: JobStreams) -> ActiveJob {
        ActiveJob {
            id,
            requirements,
            streams,
            has_ended: watch::Sender::new(false),
            start_revision: OnceCell::new(),
            worker_inputs: OnceCell::new(),
            problems: Mutex::default(),
            lease_count: AtomicUsize::new(0),
        }
    }

    /// Returns the key of the job's record.
    pub fn record_key(&self) -> String {
        record_key(self.requirements.is_api_key.then_some(&self.requirements.owner), &self.id)
    }
}

#[derive(Debug)]
struct ScheduledJob {
    job: Arc<ActiveJob>,
    workers: usize,
    /// This is true while this node meets the job's requirements.
    is_runnable: bool,
    /// The job last got a worker at this time, or if it is in the future, may have the next one then.
    eligible_at: Instant,
}

impl ScheduledJob {
    fn owner(&self) -> &OwnerId {
        &self.job.requirements.owner
    }

    fn wants_worker(&self, now: Instant) -> bool {
        self.is_runnable && self.eligible_at <= now && !*self.job.has_ended.borrow()
    }
}

/// `ActiveJobs` holds every [`ActiveJob`] by its id, and assigns workers to them.
#[derive(Debug, Default)]
pub struct ActiveJobs(Mutex<BTreeMap<String, ScheduledJob>>);

/// A `WorkerAssignment` counts one worker against one job until it is dropped.
#[derive(Debug)]
pub struct WorkerAssignment<'a> {
    active: &'a ActiveJobs,
    pub job: Arc<ActiveJob>,
}

impl Drop for WorkerAssignment<'_> {
    fn drop(&mut self) {
        self.active.update(&self.job.id, |scheduled| scheduled.workers -= 1);
    }
}

impl ActiveJobs {
    fn update(&self, id: &str, change: impl FnOnce(&mut ScheduledJob)) {
        if let Some(scheduled) = lock(&self.0).get_mut(id) {
            change(scheduled);
        }
    }

    /// Adds a job, which gets no worker until it is marked as runnable.
    pub fn insert(&self, job: Arc<ActiveJob>) {
        let id = job.id.clone();
        lock(&self.0)
            .insert(id, ScheduledJob { job, workers: 0, is_runnable: false, eligible_at: Instant::now() });
    }

    /// Removes a job. It must have no workers.
    pub fn remove(&self, id: &str) {
        lock(&self.0).remove(id);
    }

    /// Marks each job that is no longer `announced` as ended, and returns the announcements that are new.
    pub fn reconcile(&self, mut announced: SharedEntries) -> SharedEntries {
        for (id, scheduled) in lock(&self.0).iter() {
            if announced.remove(id).is_none() {
                scheduled.job.has_ended.send_replace(true);
            }
        }
        announced
    }

    /// Records whether this node meets the job's requirements.
    pub fn set_runnable(&self, id: &str, is_runnable: bool) {
        self.update(id, |scheduled| scheduled.is_runnable = is_runnable);
    }

    /// Assigns no more workers to the job until `delay` has passed.
    pub fn back_off(&self, id: &str, delay: Duration) {
        self.update(id, |scheduled| scheduled.eligible_at = Instant::now() + delay);
    }

    /// Returns whether any worker is assigned to the job.
    pub fn has_workers(&self, id: &str) -> bool {
        lock(&self.0).get(id).is_some_and(|scheduled| scheduled.workers > 0)
    }

    /// Returns the owner of each job, once for each job.
    pub fn owners(&self) -> Vec<OwnerId> {
        lock(&self.0).values().map(|scheduled| scheduled.owner().clone()).collect()
    }

    /// Assigns a worker to a job whose owner has fewer than `max_workers`, if there is such a job.
    ///
    /// The owner with the fewest workers comes first, then its job with the fewest, then the job that has waited longest.
    /// A sample is never preempted, so once `limit` workers are busy, an owner who has less than an even share of them
    /// still gets one, as it gets an extra slot from admission.
    pub fn assign_worker(
        &self,
        limit: usize,
        max_workers: impl Fn(&OwnerId) -> usize,
    ) -> Option<WorkerAssignment<'_>> {
        let mut jobs = lock(&self.0);
        let now = Instant::now();
        let mut workers_by_owner = BTreeMap::<OwnerId, usize>::new();
        for scheduled in
            jobs.values().filter(|scheduled| scheduled.workers > 0 || scheduled.wants_worker(now))
        {
            *workers_by_owner.entry(scheduled.owner().clone()).or_default() += scheduled.workers;
        }
        let busy: usize = workers_by_owner.values().sum();
        let fair_share = (limit / workers_by_owner.len().max(1)).max(1);
        let chosen = jobs
            .values_mut()
            .filter(|scheduled| {
                let Some(&held) = workers_by_owner.get(scheduled.owner()) else { return false };
                scheduled.wants_worker(now)
                    && (busy < limit || held < fair_share)
                    && held < max_workers(scheduled.owner())
            })
            .min_by_key(|scheduled| {
                (workers_by_owner[scheduled.owner()], scheduled.workers, scheduled.eligible_at)
            })?;
        chosen.workers += 1;
        chosen.eligible_at = now;
        Some(WorkerAssignment { active: self, job: Arc::clone(&chosen.job) })
    }
}
