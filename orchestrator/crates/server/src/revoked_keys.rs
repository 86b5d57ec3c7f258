//! Ending what a revoked key has left running. The key's requests are refused without this, from the moment of revoking.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::Result;
use flashpan_builder::templates::TemplateService;
use flashpan_eval::LocalJobs;
use flashpan_runtime::long_lived::{self, LongLivedSandboxes};
use flashpan_runtime::{Principal, Principals};
use flashpan_types::OwnerId;
use tokio::task::block_in_place;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const RETRY_DELAY: Duration = Duration::from_secs(60);

/// The `RevokedKeyCleaner` stops the jobs, builds and sandboxes of revoked keys, and deletes those of purged keys.
#[derive(Debug)]
pub struct RevokedKeyCleaner {
    pub principals: Arc<Principals>,
    pub jobs: Arc<LocalJobs>,
    pub cluster_jobs: Option<Arc<flashpan_cluster::jobs::ClusterJobs>>,
    pub sandboxes: Arc<LongLivedSandboxes>,
    pub templates: Option<Arc<TemplateService>>,
}

/// A key that is purged after it was revoked counts as a second `Revocation`.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Revocation {
    owner: OwnerId,
    is_purged: bool,
}

#[derive(Debug)]
enum Cleanup {
    DueAt(Instant),
    Done,
}

impl RevokedKeyCleaner {
    /// Starts checking in the background, until the returned handle is dropped.
    pub fn start(self) -> Arc<RevokedKeyCleaner> {
        let cleaner = Arc::new(self);
        tokio::spawn(keep_checking(Arc::downgrade(&cleaner)));
        cleaner
    }

    async fn check(&self, cleanups: &mut HashMap<Revocation, Cleanup>) {
        // `refresh` logs its own failure.
        let _ = self.principals.refresh();
        let revoked = self.principals.revoked();
        if revoked.is_empty() {
            return;
        }
        // A request that was let in just before the revocation may have started something since the last check.
        let busy_owners = self.busy_owners();
        for principal in revoked {
            let is_purged = principal.key().is_some_and(|key| key.is_purged);
            let revocation = Revocation { owner: principal.id().clone(), is_purged };
            let cleanup = cleanups.entry(revocation).or_insert_with(|| Cleanup::DueAt(Instant::now()));
            let is_due = matches!(cleanup, Cleanup::DueAt(time) if *time <= Instant::now());
            if is_due || busy_owners.contains(principal.id()) {
                *cleanup = match self.clean_up(&principal, is_purged).await {
                    Ok(()) => Cleanup::Done,
                    Err(error) => {
                        tracing::warn!("clearing up after the revoked key {}: {error:#}", principal.id());
                        Cleanup::DueAt(Instant::now() + RETRY_DELAY)
                    }
                };
            }
        }
    }

    /// A failure with the jobs or the templates is reported last, so that it does not keep the sandboxes running.
    async fn clean_up(&self, principal: &Principal, purge: bool) -> Result<()> {
        let owner = principal.id();
        let jobs_result = block_in_place(|| self.jobs.cancel_all_of(owner, purge));
        let templates_result = match &self.templates {
            Some(templates) => block_in_place(|| templates.revoke_owner(owner, purge)),
            None => Ok(()),
        };
        self.sandboxes.revoke(owner, purge).await?;
        if let Some(cluster_jobs) = &self.cluster_jobs {
            cluster_jobs.cancel_all_of(principal, purge).await?;
        }
        jobs_result?;
        Ok(templates_result?)
    }

    /// Returns the owners that have a job or a sandbox running.
    fn busy_owners(&self) -> HashSet<OwnerId> {
        let mut owners = HashSet::new();
        for job in self.jobs.all() {
            if job.watch().borrow().state == flashpan_eval::JobState::Running {
                owners.insert(job.submission.owner.clone());
            }
        }
        if let Some(cluster_jobs) = &self.cluster_jobs {
            owners.extend(cluster_jobs.running_job_owners());
        }
        for sandbox in self.sandboxes.known() {
            if sandbox.state() == long_lived::ReportedState::Running {
                owners.insert(sandbox.record().owner.clone());
            }
        }
        owners
    }
}

async fn keep_checking(cleaner: Weak<RevokedKeyCleaner>) {
    let mut cleanups = HashMap::new();
    while let Some(cleaner) = cleaner.upgrade() {
        cleaner.check(&mut cleanups).await;
        drop(cleaner);
        tokio::time::sleep(CHECK_INTERVAL).await;
    }
}
