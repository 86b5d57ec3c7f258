//! Templates: images that a caller with a key builds, by E2B's calls. docs/templates.md has the limits.

mod archive;
mod base;
mod job;
mod journal;
mod name;
mod plan;
mod run;
mod shelf;
mod terms;
mod uploads;
mod work;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, SystemTime};

use flashpan_audit::Log;
use flashpan_runtime::{HostResources, Principal, Principals, Proxy, Quota, Runner, Tiers};
use flashpan_types::OwnerId;
use flashpan_types::policy::{InvalidRequest, Tier, quote};

pub use self::job::{Job, Status};
pub use self::name::Name;
use self::plan::Plan;
pub use self::plan::RequestedPlan;
pub use self::shelf::{Shelf, Tagged};
pub use self::terms::Size;
pub use self::uploads::MAX_UPLOAD;
use self::uploads::Uploads;
use super::steps::scope;

/// On the whole server.
const MAX_RUNNING: usize = 2;
/// These are for each key.
const MAX_STARTED: usize = 16;
const MAX_REMEMBERED: usize = 64;
const MAX_CACHED_STEPS: usize = 2048;
const MAX_CACHED_BYTES: u64 = 16 << 30;

/// How long a build that is not under way is remembered.
const MEMORY: Duration = Duration::from_secs(24 * 3600);
const ROUNDS: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Invalid(#[from] InvalidRequest),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Forbidden(String),
    #[error("{0}")]
    Taken(String),
    #[error("{0}")]
    Busy(String),
    #[error("the archive exceeds {} MiB; copy less in one step", MAX_UPLOAD >> 20)]
    TooLarge,
    #[error("{0:#}")]
    Broken(#[from] anyhow::Error),
}

#[derive(Debug)]
pub struct Templates {
    tiers: Tiers,
    tier: Tier,
    builds_missing_images: bool,
    principals: Arc<Principals>,
    resources: HostResources,
    log: Log,
    proxy: Proxy,
    pub uploads: Uploads,
    /// Oldest first.
    jobs: Mutex<Vec<Arc<Job>>>,
    turns: Quota,
}

pub fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time).to_string()
}

/// E2B's clients parse a build's id as one. `hex` has at least 32 digits.
fn uuid(hex: &str) -> String {
    [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..32]].join("-")
}

impl Templates {
    pub fn start(
        tiers: Tiers,
        runner: &Runner,
        principals: Arc<Principals>,
        resources: HostResources,
    ) -> Arc<Templates> {
        let uploads = Uploads::new(tiers.scratch_dir().join("uploads"));
        let templates = Arc::new(Templates {
            tiers,
            tier: runner.scheduler.default_tier(),
            builds_missing_images: runner.scheduler.capacity().builds_missing,
            principals,
            resources,
            log: runner.log.clone(),
            proxy: runner.proxy.clone(),
            uploads,
            jobs: Mutex::default(),
            turns: Quota::new(MAX_RUNNING),
        });
        tokio::spawn(Templates::make_rounds(Arc::downgrade(&templates)));
        templates
    }

    async fn make_rounds(templates: Weak<Templates>) {
        loop {
            tokio::time::sleep(ROUNDS).await;
            let Some(templates) = templates.upgrade() else { return };
            tokio::task::block_in_place(|| templates.uploads.expire());
            templates
                .jobs()
                .retain(|job| job.is_building() || job.created.elapsed().unwrap_or_default() < MEMORY);
        }
    }

    fn jobs(&self) -> MutexGuard<'_, Vec<Arc<Job>>> {
        self.jobs.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `owner` is a key's id. Its methods read and write files, so they block.
    pub fn shelf<'a>(&'a self, owner: &'a OwnerId) -> Shelf<'a> {
        Shelf { images: &self.tiers.images, owner }
    }

    /// Opens a build, which waits for its steps. `names` are tags of one template, and at least one.
    pub fn open(&self, caller: &Principal, names: Vec<Name>, size: Size) -> Result<Arc<Job>, Error> {
        let owner = caller.id();
        if !self.tiers.can_build(self.tier) {
            let message = "templates are built on tier vm, or on tier container without `container.runtime`; \
                           ask the operator to run `flashpan image build`";
            return Err(InvalidRequest::new("unenforceable", message).into());
        }
        let (limits, network) =
            terms::for_build(&caller.rules().map_err(anyhow::Error::from)?.constraints, size)?;
        self.shelf(owner).check(&names)?;
        let (job, mut jobs) = (Arc::new(Job::new(owner, names, size, limits, network)), self.jobs());
        if jobs.iter().filter(|job| job.owner == *owner).count() >= MAX_REMEMBERED
            && let Some(oldest) = jobs.iter().position(|job| job.owner == *owner && !job.is_building())
        {
            jobs.remove(oldest);
        }
        jobs.push(Arc::clone(&job));
        Ok(job)
    }

    /// The key's builds that are remembered, the newest first.
    pub fn builds(&self, owner: &OwnerId, template: &Name) -> Vec<Arc<Job>> {
        let is_meant = |job: &&Arc<Job>| job.owner == *owner && job.names[0].template == template.template;
        self.jobs().iter().rev().filter(is_meant).cloned().collect()
    }

    pub fn has_build(&self, owner: &OwnerId, id: &str) -> bool {
        self.jobs().iter().any(|job| job.owner == *owner && job.id == id)
    }

    /// How many are under way.
    pub fn building(&self) -> usize {
        self.jobs().iter().filter(|job| job.is_building()).count()
    }

    pub fn build(&self, owner: &OwnerId, template: &Name, id: &str) -> Result<Arc<Job>, Error> {
        self.builds(owner, template).into_iter().find(|job| job.id == id).ok_or_else(|| {
            Error::NotFound(format!(
                "{} has no build {}; old ones are forgotten, and all at a restart, so build it again",
                quote(&template.template),
                quote(id)
            ))
        })
    }

    /// As in E2B, it supersedes the builds under way that would take one of its tags.
    pub fn launch(self: &Arc<Self>, job: Arc<Job>, asked: RequestedPlan) -> Result<(), Error> {
        let plan = Plan::new(asked, |hash| self.uploads.get(&job.owner, hash))?;
        self.log.check()?;
        let jobs = self.jobs();
        let started: Vec<_> =
            jobs.iter().filter(|other| other.owner == job.owner && other.is_building()).collect();
        if job.state().status != Status::Waiting || !jobs.iter().any(|other| Arc::ptr_eq(other, &job)) {
            return Err(InvalidRequest::new(
                "already_started",
                "this build has had its steps; POST /v3/templates opens another",
            )
            .into());
        } else if started.len() >= MAX_STARTED {
            return Err(Error::Busy(format!(
                "this key has {MAX_STARTED} builds under way; retry when one has ended"
            )));
        }
        for other in started.iter().filter(|other| other.names.iter().any(|name| job.names.contains(name))) {
            other.cancelled.notify_one();
        }
        job.state().status = Status::Building;
        tokio::spawn(Arc::clone(self).work(job, plan));
        Ok(())
    }

    /// Removes those tags of a template that are meant, and cancels their builds. It blocks.
    pub fn remove(
        &self,
        owner: &OwnerId,
        template: &Name,
        is_meant: impl Fn(&Name) -> bool,
    ) -> Result<(), Error> {
        let mut builds = self.builds(owner, template);
        builds.retain(|job| job.is_building() && job.names.iter().any(&is_meant));
        builds.iter().for_each(|job| job.cancelled.notify_one());
        match self.shelf(owner).remove(template, is_meant) {
            Ok(true) => Ok(self.tidy(owner)?),
            Ok(false) | Err(Error::NotFound(_)) if !builds.is_empty() => Ok(()),
            Ok(false) => Err(Error::NotFound(format!("{} has no such tag", quote(&template.template)))),
            Err(error) => Err(error),
        }
    }

    /// For a key that has been revoked. Its builds are cancelled, and with `purge` its templates removed. It blocks.
    pub fn dismiss(&self, owner: &OwnerId, purge: bool) -> Result<(), Error> {
        let is_its = |job: &&Arc<Job>| job.owner == *owner && job.is_building();
        self.jobs().iter().filter(is_its).for_each(|job| job.cancelled.notify_one());
        if !purge {
            return Ok(());
        }
        self.tiers.images.store.trim_steps(&scope(owner), 0, 0)?;
        self.shelf(owner).all()?.values().try_for_each(|tags| self.remove(owner, &tags[0].name, |_| true))
    }

    /// Bounds the key's cached steps. If another build is using the store, that one will remove the blobs.
    fn tidy(&self, owner: &OwnerId) -> anyhow::Result<()> {
        let store = &self.tiers.images.store;
        store.trim_steps(&scope(owner), MAX_CACHED_STEPS, MAX_CACHED_BYTES)?;
        store.collect(false).map(drop)
    }
}
