//! Keeps the list of template builds, and opens, starts and cancels them.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use flashpan_runtime::{HostResources, Principal, Principals, Quota, Runner, Tiers};
use flashpan_types::OwnerId;
use flashpan_types::policy::{InvalidRequest, quote};

use super::build::{Job, Status};
use super::build_task;
use super::catalog::TemplateCatalog;
use super::environment::BuildEnvironment;
use super::error::Error;
use super::limits::{Size, StepConstraints};
use super::name::Name;
use super::plan::{BuildPlan, RequestedPlan};
use super::uploads::UploadStore;
use crate::step_executor::cache_key_prefix;

/// This many builds may run at once on the whole server.
const MAX_RUNNING_BUILDS: usize = 2;
/// Each owner may have this many builds queued or running.
const MAX_ACTIVE_BUILDS: usize = 16;
/// Beyond this many builds of one owner, the oldest that is not under way is forgotten.
const MAX_RETAINED_BUILDS: usize = 64;

/// A build that is not under way is forgotten this long after it was opened.
const BUILD_RETENTION: Duration = Duration::from_secs(24 * 3600);
const EXPIRY_INTERVAL: Duration = Duration::from_secs(60);

/// The `TemplateService` builds and keeps the templates of all owners on this server.
#[derive(Debug)]
// RENAME: TemplateService
pub struct Templates {
    environment: Arc<BuildEnvironment>,
    pub uploads: UploadStore,
    /// These are the builds that are remembered, oldest first.
    all_builds: Mutex<Vec<Arc<Job>>>,
}

impl Templates {
    /// Creates the service, and spawns the task that expires old uploads and builds.
    pub fn start(
        tiers: Tiers,
        runner: &Runner,
        principals: Arc<Principals>,
        resources: HostResources,
    ) -> Arc<Templates> {
        let uploads = UploadStore::new(tiers.scratch_dir().join("uploads"));
        let environment = Arc::new(BuildEnvironment {
            tiers,
            tier: runner.scheduler.default_tier(),
            builds_missing_images: runner.scheduler.capacity().builds_missing,
            principals,
            resources,
            audit_log: runner.log.clone(),
            proxy: runner.proxy.clone(),
            running_builds: Quota::new(MAX_RUNNING_BUILDS),
        });
        let templates = Arc::new(Templates { environment, uploads, all_builds: Mutex::default() });
        tokio::spawn(Templates::expire_periodically(Arc::downgrade(&templates)));
        templates
    }

    async fn expire_periodically(templates: Weak<Templates>) {
        loop {
            tokio::time::sleep(EXPIRY_INTERVAL).await;
            let Some(templates) = templates.upgrade() else { return };
            tokio::task::block_in_place(|| templates.uploads.expire());
            templates.lock_builds().retain(|build| {
                build.is_building() || build.created.elapsed().unwrap_or_default() < BUILD_RETENTION
            });
        }
    }

    fn lock_builds(&self) -> MutexGuard<'_, Vec<Arc<Job>>> {
        self.all_builds.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the templates as `owner` sees them.
    // RENAME: catalog
    pub fn shelf<'a>(&'a self, owner: &'a OwnerId) -> TemplateCatalog<'a> {
        self.environment.catalog(owner)
    }

    /// Opens a build, which then waits for its steps. `names` are one or more tags of a single template.
    // RENAME: open_build
    pub fn open(&self, caller: &Principal, names: Vec<Name>, size: Size) -> Result<Arc<Job>, Error> {
        let owner = caller.id();
        if !self.environment.tiers.can_build(self.environment.tier) {
            let message = "templates are built on tier vm, or on tier container without `container.runtime`; \
                           ask the operator to run `flashpan image build`";
            return Err(InvalidRequest::new("unenforceable", message).into());
        }
        let constraints =
            StepConstraints::new(&caller.rules().map_err(anyhow::Error::from)?.constraints, size)?;
        self.shelf(owner).check_available(&names)?;
        let build = Arc::new(Job::new(owner, names, size, constraints));
        let mut builds = self.lock_builds();
        if builds.iter().filter(|build| build.owner == *owner).count() >= MAX_RETAINED_BUILDS
            && let Some(oldest) =
                builds.iter().position(|build| build.owner == *owner && !build.is_building())
        {
            builds.remove(oldest);
        }
        builds.push(Arc::clone(&build));
        Ok(build)
    }

    /// Returns the owner's remembered builds of a template, newest first.
    // RENAME: list_builds
    pub fn builds(&self, owner: &OwnerId, template: &Name) -> Vec<Arc<Job>> {
        let is_selected =
            |build: &&Arc<Job>| build.owner == *owner && build.names[0].template == template.template;
        self.lock_builds().iter().rev().filter(is_selected).cloned().collect()
    }

    /// Returns whether the owner has a remembered build with this id.
    pub fn has_build(&self, owner: &OwnerId, id: &str) -> bool {
        self.lock_builds().iter().any(|build| build.owner == *owner && build.id == id)
    }

    /// Returns how many builds are queued or running.
    // RENAME: active_build_count
    pub fn building(&self) -> usize {
        self.lock_builds().iter().filter(|build| build.is_building()).count()
    }

    /// Returns the owner's build of `template` that has this id.
    // RENAME: find_build
    pub fn build(&self, owner: &OwnerId, template: &Name, id: &str) -> Result<Arc<Job>, Error> {
        self.builds(owner, template).into_iter().find(|build| build.id == id).ok_or_else(|| {
            Error::NotFound(format!(
                "{} has no build {}; old ones are forgotten, and all at a restart, so build it again",
                quote(&template.template),
                quote(id)
            ))
        })
    }

    /// Gives an open build its steps, and queues it. As in E2B, the build supersedes those under way that would take
    /// one of its tags.
    // RENAME: start_build
    pub fn launch(&self, build: Arc<Job>, requested: RequestedPlan) -> Result<(), Error> {
        let plan = BuildPlan::new(requested, |hash| self.uploads.get(&build.owner, hash))?;
        self.environment.audit_log.check()?;
        let builds = self.lock_builds();
        let active: Vec<_> =
            builds.iter().filter(|other| other.owner == build.owner && other.is_building()).collect();
        if build.state().status != Status::Waiting || !builds.iter().any(|other| Arc::ptr_eq(other, &build)) {
            return Err(InvalidRequest::new(
                "already_started",
                "this build has had its steps; POST /v3/templates opens another",
            )
            .into());
        } else if active.len() >= MAX_ACTIVE_BUILDS {
            return Err(Error::Busy(format!(
                "this key has {MAX_ACTIVE_BUILDS} builds under way; retry when one has ended"
            )));
        }
        for other in active.iter().filter(|other| other.names.iter().any(|name| build.names.contains(name))) {
            other.cancel();
        }
        build.state().status = Status::Building;
        tokio::spawn(build_task::run(Arc::clone(&self.environment), build, plan));
        Ok(())
    }

    /// Removes the selected tags of a template, and cancels their builds. This blocks.
    // RENAME: remove_tags
    pub fn remove(
        &self,
        owner: &OwnerId,
        template: &Name,
        is_selected: impl Fn(&Name) -> bool,
    ) -> Result<(), Error> {
        let mut builds = self.builds(owner, template);
        builds.retain(|build| build.is_building() && build.names.iter().any(&is_selected));
        for build in &builds {
            build.cancel();
        }
        match self.shelf(owner).remove(template, is_selected) {
            Ok(true) => Ok(self.environment.trim_build_cache(owner)?),
            Ok(false) | Err(Error::NotFound(_)) if !builds.is_empty() => Ok(()),
            Ok(false) => Err(Error::NotFound(format!("{} has no such tag", quote(&template.template)))),
            Err(error) => Err(error),
        }
    }

    /// Cancels the builds of a revoked API key. With `purge`, also removes the key's templates and build cache. This
    /// blocks.
    // RENAME: revoke_owner
    pub fn dismiss(&self, owner: &OwnerId, purge: bool) -> Result<(), Error> {
        for build in self.lock_builds().iter() {
            if build.owner == *owner && build.is_building() {
                build.cancel();
            }
        }
        if !purge {
            return Ok(());
        }
        self.environment.tiers.images.store.trim_steps(&cache_key_prefix(owner), 0, 0)?;
        for tags in self.shelf(owner).all()?.values() {
            self.remove(owner, &tags[0].name, |_| true)?;
        }
        Ok(())
    }
}
