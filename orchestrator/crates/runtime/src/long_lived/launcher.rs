//! Starting an instance, from a template or from a checkpoint.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use flashpan_audit::AuditLog;
use flashpan_backend::{
    CheckpointSupport, Keep, Restore, Restored, Sandbox, SandboxImage, SandboxSpec, TeardownGuard,
    run_blocking,
};
use flashpan_host::{HostError, scaled_timeout};
use flashpan_image::ImageCatalog;
use flashpan_types::OwnerId;
use flashpan_types::policy::Tier;
use tokio::time::{Instant, sleep, timeout};

use super::checkpoint::Checkpoint;
use super::clock::now_millis;
use super::instance::Instance;
use super::plan::InstanceSpec;
use super::proxy_link::ProxyLink;
use super::record::{CODE_INTERPRETER_TEMPLATE, Granted, SandboxRecord};
use super::registry::SandboxRegistry;
use super::settings::LongLivedSettings;
use super::state::LifecycleState;
use crate::error::RuntimeError;
use crate::memory_monitor::MemoryMonitor;
use crate::principal::Principal;
use crate::principals::Principals;
use crate::proxy::Proxy;
use crate::quota::{Permit, Quota};
use crate::run::Runner;
use crate::scheduler::Scheduler;
use crate::shares::{self, Shares};

/// How long a start waits for a sandbox that has just been killed, before it takes a frozen one's place.
const TEARDOWN_GRACE: Duration = Duration::from_millis(50);

/// An `Origin` is what an instance starts from.
#[derive(Debug, Clone, Copy)]
pub enum Origin<'a> {
    /// The image that the record names as its template.
    Template,
    Checkpoint(&'a Checkpoint),
}

/// An `InstanceLauncher` starts instances, within the limits on how many may run.
#[derive(Debug)]
pub struct InstanceLauncher {
    scheduler: Arc<Scheduler>,
    principals: Arc<Principals>,
    log: AuditLog,
    proxy: Proxy,
    settings: LongLivedSettings,
    /// It counts the instances, each until it has been destroyed.
    running: Quota,
    registry: Arc<SandboxRegistry>,
    stopping_since: OnceLock<u64>,
}

/// A `StartedSandbox` is a sandbox that is not yet connected to the proxy or, unless it has its memory, set up.
struct StartedSandbox {
    sandbox: Sandbox,
    spec: InstanceSpec,
    image: SandboxImage,
    shares: Shares,
    has_memory: bool,
}

impl InstanceLauncher {
    /// Returns a launcher that takes its sandboxes from `runner`'s scheduler.
    pub fn new(
        runner: Runner,
        principals: Arc<Principals>,
        registry: Arc<SandboxRegistry>,
        settings: LongLivedSettings,
    ) -> InstanceLauncher {
        let Runner { scheduler, log, proxy } = runner;
        let running = Quota::new(settings.max_running.into());
        let stopping_since = OnceLock::new();
        InstanceLauncher { scheduler, principals, log, proxy, settings, running, registry, stopping_since }
    }

    /// Refuses to start any more instances.
    pub fn stop(&self) {
        self.stopping_since.get_or_init(now_millis);
    }

    /// Returns when the server began to stop, if it has.
    pub fn stopping_since(&self) -> Option<u64> {
        self.stopping_since.get().copied()
    }

    /// Returns the monitor that watches the instances' memory.
    pub fn memory_monitor(&self) -> &MemoryMonitor {
        &self.scheduler.resources.memory
    }

    /// Refuses to let a sandbox run while the server is stopping, or once its key has been revoked.
    pub fn check_may_start(&self, record: &SandboxRecord) -> Result<(), RuntimeError> {
        if self.stopping_since().is_some() {
            return Err(RuntimeError::Full("the server is stopping; retry shortly".into()));
        }
        if self.principals.resolve(&record.owner)?.is_revoked() {
            return Err(RuntimeError::KeyUnavailable("the sandbox's key has been revoked".into()));
        }
        Ok(())
    }

    /// Starts an instance for `record`. It fills in what the request leaves open, and what the instance got.
    pub async fn launch(
        &self,
        record: &mut SandboxRecord,
        origin: Origin<'_>,
    ) -> Result<Instance, RuntimeError> {
        self.check_may_start(record)?;
        let tier = self.scheduler.resolve_tier(record.requested.tier)?;
        record.requested.tier = Some(tier);
        if !self.scheduler.backends().capabilities(tier).has_long_lived {
            let cause = format!("tier {tier} has no long-lived sandboxes");
            return Err(RuntimeError::Unenforceable(HostError::new(cause, "ask for tier container or vm")));
        }
        self.log.check_writable().map_err(RuntimeError::AuditLogFailed)?;
        let (started, checkpoint) = match origin {
            Origin::Template => (self.start_from_template(record, tier).await?, None),
            Origin::Checkpoint(checkpoint) => {
                (self.restore(record, tier, checkpoint).await?, Some(checkpoint))
            }
        };

        let StartedSandbox { sandbox, spec, image, shares, has_memory } = started;
        sandbox.agent.make_long_lived();
        let names =
            checkpoint.map(|checkpoint| checkpoint.manifest.resolved_names.clone()).unwrap_or_default();
        let proxy = ProxyLink::new(self.proxy.clone(), record.id.clone(), names);
        let mut instance =
            Instance { proxy, sandbox, spec: Arc::new(spec), image, shares, eviction_cause: Arc::default() };
        instance.connect_proxy().await.map_err(|error| instance.classify(error))?;
        if !has_memory {
            instance.set_up(record, checkpoint).await.map_err(|error| instance.classify(error))?;
        }

        let InstanceSpec { limits, policy } = &*instance.spec;
        record.requested.limits.disk_mib = Some(limits.disk_mib);
        record.granted = Granted {
            cpus: limits.cpus,
            memory_mib: limits.memory_mib.unwrap_or(instance.image.default_memory_mib()),
            disk_mib: limits.disk_mib,
            enforced: instance.enforced_names(record),
            restrictions: Some(shares::policy_restrictions(policy)),
            memory_kept: has_memory || checkpoint.is_none(),
        };
        Ok(instance)
    }

    async fn start_from_template(
        &self,
        record: &mut SandboxRecord,
        tier: Tier,
    ) -> Result<StartedSandbox, RuntimeError> {
        let owner = self.principals.resolve(&record.owner)?;
        let constraints = &owner.rules()?.constraints;
        let name =
            if record.template == CODE_INTERPRETER_TEMPLATE { "datascience" } else { &record.template };
        // A request that could never be served must not start an image's build.
        record.requested.resolve(constraints)?;
        let pool_key = self.scheduler.resolve_image(&owner, tier, name)?;
        let pool = self.scheduler.pools.get(&pool_key).await?;
        let backend = pool.backend();
        let image = SandboxImage::of(backend, pool_key.source).ok_or_else(|| ImageCatalog::unknown(name))?;

        let requested = &mut record.requested;
        requested.limits.cpus = requested.limits.cpus.or_else(|| image.label("flashpan.cpus")?.parse().ok());
        let mut spec = requested.resolve(constraints)?;
        spec.limits.cap_default_memory(image.default_memory_mib());
        let shares = Shares::open(&mut spec.policy, backend.capabilities(), &constraints.unshareable_paths)?;
        backend.check(&spec.limits, &spec.policy).map_err(RuntimeError::Unenforceable)?;
        requested.root = Some(requested.decide_root(&spec, backend.capabilities(), &self.settings)?);

        let sandbox_spec = SandboxSpec {
            long_lived: true,
            network: spec.policy.has_network() || requested.may_go_online(constraints),
            ..SandboxSpec::new(&spec.limits, &spec.policy)
        };
        let permit = self.admit(&owner, &record.id, backend.memory_mib(&sandbox_spec)).await?;
        let sandbox = self.scheduler.take_sandbox(&owner, &pool, sandbox_spec, permit).await?;
        Ok(StartedSandbox { sandbox, spec, image, shares, has_memory: false })
    }

    async fn restore(
        &self,
        record: &SandboxRecord,
        tier: Tier,
        checkpoint: &Checkpoint,
    ) -> Result<StartedSandbox, RuntimeError> {
        let owner = self.principals.resolve(&record.owner)?;
        let image = checkpoint.image.clone();
        let mut spec = self.spec_for_restore(record, &image)?;
        let backends = self.scheduler.backends();
        let mut shares = Shares::default();
        if checkpoint.manifest.has_shares {
            let guarded = &owner.rules()?.constraints.unshareable_paths;
            shares = Shares::open(&mut spec.policy, backends.capabilities(tier), guarded)?;
            shares
                .restore(run_blocking(|| checkpoint.share_baselines()).map_err(RuntimeError::SandboxFailed)?);
        }
        self.scheduler.check_disk_for(backends.capabilities(tier))?;
        // A backend that keeps only files unpacks them into memory.
        let has_files_in_memory = backends.capabilities(tier).checkpoints == CheckpointSupport::Files;
        let files_mib = if has_files_in_memory { checkpoint.size_mib() } else { 0 };
        let memory_mib = spec.limits.memory_mib.unwrap_or(image.default_memory_mib());
        let permit = self.admit(&owner, &record.id, memory_mib.saturating_add(files_mib)).await?;

        let restore = Restore {
            tenant: &owner.tenant(),
            dir: checkpoint.dir.path(),
            info: &checkpoint.manifest.info,
            image: &image,
            limits: &spec.limits,
            policy: &spec.policy,
            keep: Keep::with_memory(record.granted.memory_kept && record.granted.are_within(&spec)),
        };
        let restored = backends.restore(tier, restore).await;
        let Restored { mut sandbox, kept } =
            restored.map_err(|error| RuntimeError::from_sandbox(error, |error| error))?;
        sandbox.hold_until_destroyed(permit);
        self.scheduler.resources.memory.watch(&mut sandbox, owner.id().as_str());
        Ok(StartedSandbox { sandbox, spec, image, shares, has_memory: kept.has_memory() })
    }

    /// Returns what a sandbox that has run before may have under its owner's present ceilings.
    pub fn spec_for_restore(
        &self,
        record: &SandboxRecord,
        image: &SandboxImage,
    ) -> Result<InstanceSpec, RuntimeError> {
        let owner = self.principals.resolve(&record.owner)?;
        let mut spec = record.requested.resolve(&owner.rules()?.constraints)?;
        spec.limits.cap_default_memory(image.default_memory_mib());
        record.requested.check_root_still_allowed(&spec, &self.settings)?;
        Ok(spec)
    }

    /// Admits one more instance of `owner`, and returns the permit that it holds until it has been destroyed.
    async fn admit(
        &self,
        owner: &Principal,
        id: &str,
        memory_mib: u32,
    ) -> Result<TeardownGuard, RuntimeError> {
        let server_limit = usize::from(self.settings.max_running);
        let is_carried_over = self.registry.get(id).is_some_and(|sandbox| {
            !sandbox.is_created_here && sandbox.lifecycle_state() == LifecycleState::Waking
        });
        let share = || {
            // It had a place before the restart, and gets that back in whatever order the keys' sandboxes wake.
            if is_carried_over {
                return owner.share_of(server_limit).max(1);
            }
            // Frozen sandboxes give their places up, so those count as free. With none free, one may be soon.
            let own_or_free = self.running.held_by(owner.id()) + self.registry.frozen_except(owner.id());
            owner.share_beside(server_limit, self.running.in_use().saturating_sub(own_or_free)).max(1)
        };
        let owner_limit = owner.limits().max_sandboxes.map_or_else(share, |limit| limit as usize);
        let mut permit = self.running.open(owner, owner_limit);
        let has_permit = self.wait_for_place(&mut permit, owner.id(), owner_limit).await;
        let has_memory = has_permit && self.wait_for_memory(owner.id(), memory_mib).await;

        let refusal = if !has_permit && owner_limit < server_limit && self.running.in_use() < server_limit {
            format!(
                "this key may have {owner_limit} running sandboxes; kill or pause one, or have `--max-sandboxes` raised"
            )
        } else if !has_permit {
            format!(
                "the server has {server_limit} running sandboxes; kill or pause one, or raise `sandboxes.max_running`"
            )
        } else if !has_memory {
            format!(
                "the host does not have {memory_mib} MiB of memory free; kill or pause a sandbox, or retry later"
            )
        } else {
            return Ok(Arc::new(permit));
        };
        Err(RuntimeError::Full(refusal))
    }

    /// Adds a place to `permit`, and returns whether there was one. Frozen sandboxes give theirs up for it: the owner's
    /// own if the owner is at its limit, and otherwise those of the owner who holds the most places.
    ///
    /// An instance keeps its place until it has gone, so this waits a moment for one that was just killed or unloaded.
    async fn wait_for_place(&self, permit: &mut Permit, owner: &OwnerId, owner_limit: usize) -> bool {
        let mut wait = TEARDOWN_GRACE;
        while timeout(wait, permit.grow_by_one()).await.is_err() {
            let is_at_own_limit = self.running.held_by(owner) >= owner_limit;
            let rank =
                |other: &OwnerId| (!is_at_own_limit || other == owner).then(|| self.running.held_by(other));
            if !self.registry.unload_one_frozen(rank) {
                return timeout(scaled_timeout(1), permit.grow_by_one()).await.is_ok();
            }
            wait = scaled_timeout(2);
        }
        true
    }

    /// Returns whether the host has memory for an instance of this size, after a moment's wait. Frozen sandboxes give
    /// theirs up if that is enough, and else the running ones of an owner who has more than its share.
    async fn wait_for_memory(&self, owner: &OwnerId, memory_mib: u32) -> bool {
        let admission = &self.scheduler.admission;
        let reservation = self.memory_monitor().reservation_for(memory_mib);
        let started = Instant::now();
        let mut patience = scaled_timeout(1);
        while !admission.has_memory_for(owner, reservation) {
            if started.elapsed() >= patience {
                return false;
            }
            let monitor = self.memory_monitor();
            if monitor.make_room_for(admission.load().reserved_mib + reservation)
                || monitor.claim_for(owner.as_str(), reservation)
            {
                patience = scaled_timeout(10);
            }
            sleep(Duration::from_millis(50)).await;
        }
        true
    }
}
