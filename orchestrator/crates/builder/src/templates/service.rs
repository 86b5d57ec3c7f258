//! Keeps the list of template builds, and opens, starts and cancels them.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use flashpan_runtime::{HostResources, Principal, Principals, Quota, Runner, Tiers};
use flashpan_types::OwnerId;
use flashpan_types::policy::{InvalidRequest, quote};

use super::build::{BuildStatus, TemplateBuild};
use super::build_task;
use super::catalog::TemplateCatalog;
use super::environment::BuildEnvironment;
use super::error::TemplateError;
use super::limits::{StepConstraints, TemplateResources};
use super::name::TemplateName;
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
pub struct TemplateService {
    environment: Arc<BuildEnvironment>,
    pub uploads: UploadStore,
    /// These are the builds that are remembered, oldest first.
    all_builds: Mutex<Vec<Arc<TemplateBuild>>>,
}

impl TemplateService {
    /// Creates the service, and spawns the task that expires old uploads and builds.
    pub fn start(
        tiers: Tiers,
        runner: &Runner,
        principals: Arc<Principals>,
        resources: HostResources,
    ) -> Arc<TemplateService> {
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
            uncollected: Default::default(),
        });
        let templates = Arc::new(TemplateService { environment, uploads, all_builds: Mutex::default() });
        tokio::spawn(TemplateService::expire_periodically(Arc::downgrade(&templates)));
        templates
    }

    async fn expire_periodically(templates: Weak<TemplateService>) {
        loop {
            tokio::time::sleep(EXPIRY_INTERVAL).await;
            let Some(templates) = templates.upgrade() else { return };
            tokio::task::block_in_place(|| templates.uploads.expire());
            // Using a template unpacks it, so trimming after builds is not enough.
            if let Err(error) =
                tokio::task::block_in_place(|| templates.environment.trim_unpacked_templates())
            {
                tracing::warn!("trimming the unpacked templates: {error:#}");
            }
            templates.lock_builds().retain(|build| {
                build.is_building() || build.created.elapsed().unwrap_or_default() < BUILD_RETENTION
            });
        }
    }

    fn lock_builds(&self) -> MutexGuard<'_, Vec<Arc<TemplateBuild>>> {
        self.all_builds.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the templates as `owner` sees them.
    pub fn catalog<'a>(&'a self, owner: &'a OwnerId) -> TemplateCatalog<'a> {
        self.environment.catalog(owner)
    }

    /// Opens a build, which then waits for its steps. `names` are one or more tags of a single template.
    pub fn open_build(
        &self,
        caller: &Principal,
        names: Vec<TemplateName>,
        resources: TemplateResources,
    ) -> Result<Arc<TemplateBuild>, TemplateError> {
        let owner = caller.id();
        if !self.environment.tiers.can_build(self.environment.tier) {
            let message = "templates are built on tier vm, or on tier container without `container.runtime`; \
                           ask the operator to run `flashpan image build`";
            return Err(InvalidRequest::new("unenforceable", message).into());
        }
        let constraints =
            StepConstraints::new(&caller.rules().map_err(anyhow::Error::from)?.constraints, resources)?;
        self.catalog(owner).check_available(&names)?;
        let build = Arc::new(TemplateBuild::new(owner, names, resources, constraints));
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
    pub fn list_builds(&self, owner: &OwnerId, template: &TemplateName) -> Vec<Arc<TemplateBuild>> {
        let is_selected = |build: &&Arc<TemplateBuild>| {
            build.owner == *owner && build.names[0].template == template.template
        };
        self.lock_builds().iter().rev().filter(is_selected).cloned().collect()
    }

    /// Returns whether the owner has a remembered build with this id.
    pub fn has_build(&self, owner: &OwnerId, id: &str) -> bool {
        self.lock_builds().iter().any(|build| build.owner == *owner && build.id == id)
    }

    /// Returns how many builds are queued or running.
    pub fn active_build_count(&self) -> usize {
        self.lock_builds().iter().filter(|build| build.is_building()).count()
    }

    /// Returns the owner's build of `template` that has this id.
    pub fn find_build(
        &self,
        owner: &OwnerId,
        template: &TemplateName,
        id: &str,
    ) -> Result<Arc<TemplateBuild>, TemplateError> {
        self.list_builds(owner, template).into_iter().find(|build| build.id == id).ok_or_else(|| {
            TemplateError::NotFound(format!(
                "{} has no build {}; old ones are forgotten, and all at a restart, so build it again",
                quote(&template.template),
                quote(id)
            ))
        })
    }

    /// Gives an open build its steps, and queues it. As in E2B, the build supersedes those under way that would take
    /// one of its tags.
    pub fn start_build(
        &self,
        build: Arc<TemplateBuild>,
        requested: RequestedPlan,
    ) -> Result<(), TemplateError> {
        let plan = BuildPlan::new(requested, |hash| self.uploads.get(&build.owner, hash))?;
        self.environment.audit_log.check_writable()?;
        let builds = self.lock_builds();
        let active: Vec<_> =
            builds.iter().filter(|other| other.owner == build.owner && other.is_building()).collect();
        if build.state().status != BuildStatus::Waiting
            || !builds.iter().any(|other| Arc::ptr_eq(other, &build))
        {
            return Err(InvalidRequest::new(
                "already_started",
                "this build has had its steps; POST /v3/templates opens another",
            )
            .into());
        } else if active.len() >= MAX_ACTIVE_BUILDS {
            return Err(TemplateError::Busy(format!(
                "this key has {MAX_ACTIVE_BUILDS} builds under way; retry when one has ended"
            )));
        }
        for other in active.iter().filter(|other| other.names.iter().any(|name| build.names.contains(name))) {
            other.cancel();
        }
        build.state().status = BuildStatus::Building;
        tokio::spawn(build_task::run(Arc::clone(&self.environment), build, plan));
        Ok(())
    }

    /// Removes the selected tags of a template, and cancels their builds. This blocks.
    pub fn remove_tags(
        &self,
        owner: &OwnerId,
        template: &TemplateName,
        is_selected: impl Fn(&TemplateName) -> bool,
    ) -> Result<(), TemplateError> {
        let mut builds = self.list_builds(owner, template);
        builds.retain(|build| build.is_building() && build.names.iter().any(&is_selected));
        for build in &builds {
            build.cancel();
        }
        match self.catalog(owner).remove(template, is_selected) {
            Ok(true) => Ok(self.environment.trim_build_cache(owner)?),
            Ok(false) | Err(TemplateError::NotFound(_)) if !builds.is_empty() => Ok(()),
            Ok(false) => {
                Err(TemplateError::NotFound(format!("{} has no such tag", quote(&template.template))))
            }
            Err(error) => Err(error),
        }
    }

    /// Cancels the builds of a revoked API key. With `purge`, also removes the key's templates and build cache. This
    /// blocks.
    pub fn revoke_owner(&self, owner: &OwnerId, purge: bool) -> Result<(), TemplateError> {
        for build in self.lock_builds().iter() {
            if build.owner == *owner && build.is_building() {
                build.cancel();
            }
        }
        if !purge {
            return Ok(());
        }
        self.environment.tiers.images.store.trim_steps(&cache_key_prefix(owner), 0, 0)?;
        for tags in self.catalog(owner).list_own()?.values() {
            self.remove_tags(owner, &tags[0].name, |_| true)?;
        }
        Ok(())
    }
}
