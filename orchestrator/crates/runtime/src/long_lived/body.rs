//! The wall and the agent that a long-lived sandbox has while it is in memory.

use std::sync::Arc;

use anyhow::{Context, Result};
use flashpan_backend::firecracker::saved::Revival;
use flashpan_backend::{Backend, Sandbox, SandboxSpec};
use flashpan_host::{HostError, random, scaled_timeout};
use flashpan_image::Images;
use flashpan_protocol::resident::{Ask, Settings};
use flashpan_protocol::{Reply, Request};
use flashpan_types::policy::{Control, RunSpec, Tier};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::base::Base;
use super::checkpoint::Checkpoint;
use super::uplink::Uplink;
use super::{Facts, LongLivedSandboxes, Record};
use crate::Error;
use crate::receipt::Enforced;
use crate::shares::Shares;

const CELL_CLIENT: &str = include_str!("../../../../../sdk/python/flashpan/cell.py");
const CELL_PATHS: [&str; 2] =
    ["/usr/local/bin/flashpan-cell", "/usr/lib/python3/dist-packages/flashpan_cell.py"];

#[derive(Debug, Clone, Copy)]
pub enum Origin<'a> {
    Template,
    Saved(&'a Checkpoint),
}

#[derive(Debug)]
pub struct Body {
    pub uplink: Uplink,
    pub sandbox: Sandbox,
    pub job: Arc<RunSpec>,
    pub base: Base,
    pub shares: Shares,
    /// An OCI runtime keeps the sandbox's changes out of the agent's reach.
    pub can_save: bool,
}

/// A wall with nothing of the caller's in it yet, unless it has its memory.
struct Bare {
    sandbox: Sandbox,
    job: RunSpec,
    base: Base,
    shares: Shares,
    can_save: bool,
    has_memory: bool,
}

/// What a sandbox that was saved may have under today's terms.
pub(super) fn job_now(
    residents: &LongLivedSandboxes,
    record: &Record,
    base: &Base,
) -> Result<RunSpec, Error> {
    let owner = residents.principals.resolve(&record.owner)?;
    let terms = &owner.rules()?.constraints;
    let mut job = record.plan.job(&base.source().name, terms)?;
    job.fit(base.memory_mib());
    let why = match job.policy.controls().find(|control| *control != Control::Proxy) {
        _ if record.plan.root != Some(true) => return Ok(job),
        Some(control) => format!("a ceiling now imposes `{}`", control.names().1),
        None if !residents.settings.root => "the server has `sandboxes.root` turned off".into(),
        None => return Ok(job),
    };
    let cause = format!("this sandbox has root, and {why}");
    Err(Error::Unenforceable(HostError::new(cause, "ask the operator to undo that, or create another")))
}

impl Body {
    /// Fills in what the record leaves open.
    pub async fn start(
        residents: &LongLivedSandboxes,
        record: &mut Record,
        origin: Origin<'_>,
    ) -> Result<Body, Error> {
        let tier = *record.plan.tier.insert(residents.scheduler.resolve_tier(record.plan.tier)?);
        if !tier.has_image() {
            let cause = format!("tier {tier} has no long-lived sandboxes");
            return Err(Error::Unenforceable(HostError::new(cause, "ask for tier container or vm")));
        }
        residents.log.check().map_err(Error::Unrecorded)?;
        let Bare { sandbox, job, base, shares, can_save, has_memory } = match origin {
            Origin::Template => Bare::of_template(residents, record, tier).await?,
            Origin::Saved(checkpoint) => Bare::of_saved(residents, record, checkpoint).await?,
        };
        let names =
            if let Origin::Saved(checkpoint) = origin { checkpoint.kept.names.clone() } else { Vec::new() };
        let mut body =
            Body { uplink: Uplink::knowing(names), sandbox, job: Arc::new(job), base, shares, can_save };
        body.sandbox.agent.close_promptly();
        let furnish = async {
            body.uplink
                .apply(&mut body.sandbox, &record.id, &body.job.policy.network, &residents.proxy)
                .await?;
            if has_memory { Ok(()) } else { body.settle(record.plan.root == Some(true), origin).await }
        };
        furnish.await.map_err(|error| body.sort(error))?;
        let limits = &body.job.limits;
        record.plan.limits.disk_mib = Some(limits.disk_mib);
        record.facts = Facts {
            cpus: limits.cpus,
            memory_mib: limits.memory_mib.unwrap_or(body.base.memory_mib()),
            disk_mib: limits.disk_mib,
            enforced: body.enforced(record).all().into_iter().map(String::from).collect(),
            restrictions: Some(Facts::restrictions_of(&body.job)),
            memory_kept: has_memory || matches!(origin, Origin::Template),
        };
        Ok(body)
    }

    pub fn sort(&self, error: anyhow::Error) -> Error {
        Error::sort(error, &self.job, |error| self.sandbox.explain(error))
    }

    pub fn enforced(&self, record: &Record) -> Enforced {
        Enforced::new(&self.sandbox, &self.job)
            .for_resident(self.sandbox.tier(), record.plan.root == Some(true))
    }

    /// For the audit log.
    pub fn describe(&self, record: &Record) -> Value {
        let (source, limits) = (self.base.source(), &self.job.limits);
        json!({
            "tier": self.sandbox.tier(), "image": {"name": source.name, "digest": source.digest}, "root": record.plan.root,
            "policy": self.job.policy, "enforced": self.enforced(record), "memory_kept": record.facts.memory_kept,
            "limits": {"memory_mib": record.facts.memory_mib, "disk_mib": limits.disk_mib, "processes": limits.processes},
        })
    }

    async fn settle(&mut self, root: bool, origin: Origin<'_>) -> Result<()> {
        let (limits, tier) = (self.sandbox.limit(&self.job.limits)?, self.sandbox.tier());
        if let (Origin::Saved(checkpoint), Tier::Container) = (origin, tier) {
            checkpoint.restore_files(&self.sandbox, limits.disk_bytes).await?;
        }
        let copying = self.shares.send(self.sandbox.agent.opener(), &self.job);
        timeout(scaled_timeout(60 + self.job.limits.disk_mib / 8), copying)
            .await
            .context("copying the shares in")??;
        let id = hex::encode(random::<16>());
        let settings = Settings {
            limits,
            restrictions: self.shares.restrictions(&self.job, tier),
            root,
            is_restored: matches!(origin, Origin::Saved(_)),
            boot_id: format!("{}-{}-{}-{}-{}\n", &id[..8], &id[8..12], &id[12..16], &id[16..20], &id[20..]),
            support: CELL_PATHS.map(|path| (path.into(), CELL_CLIENT.into())).into(),
        };
        let mut channel = self.sandbox.agent.open(Request::Resident(Ask::Settle(settings.into())));
        timeout(scaled_timeout(60), channel.expect(&Reply::Done)).await.context("setting the sandbox up")?
    }

    pub async fn freeze(&self) -> Result<()> {
        timeout(scaled_timeout(30), self.sandbox.freeze()).await.context("freezing the sandbox")?
    }

    /// After a checkpoint that was taken with or without `memory`.
    pub async fn go_on(&mut self, memory: bool) -> Result<()> {
        match self.sandbox.microvm() {
            Some((vmm, agent)) => vmm.go_on(agent, memory).await,
            None => timeout(scaled_timeout(30), self.sandbox.thaw(&self.job.limits))
                .await
                .context("thawing the sandbox")?,
        }
    }

    /// Ends its processes, then brings back their changes to writable shares. Returns what could not be written.
    pub async fn return_shares(&mut self) -> Result<Vec<flashpan_types::policy::Denial>> {
        if self.job.policy.shares.is_empty() {
            return Ok(Vec::new());
        }
        let returning = async {
            self.sandbox.agent.open(Request::Kill).expect(&Reply::Done).await?;
            std::mem::take(&mut self.shares).write_back(self.sandbox.agent.opener(), &self.job).await
        };
        timeout(scaled_timeout(60 + self.job.limits.disk_mib / 8), returning)
            .await
            .context("writing the shares back")?
    }
}

impl Bare {
    async fn of_template(
        residents: &LongLivedSandboxes,
        record: &mut Record,
        tier: Tier,
    ) -> Result<Bare, Error> {
        let (scheduler, tenant) = (&residents.scheduler, residents.principals.resolve(&record.owner)?);
        let terms = &tenant.rules()?.constraints;
        let name = if record.template == "code-interpreter-v1" { "datascience" } else { &record.template };
        // A request that could never be served starts no build.
        record.plan.job(name, terms)?;
        let key = scheduler.resolve_image(&tenant, tier, name)?;
        let pool = scheduler.pools.get(&key).await?;
        let backend = pool.backend();
        let (source, image) = key.source.zip(backend.image()).ok_or_else(|| Images::unknown(name))?;
        let limits = &mut record.plan.limits;
        limits.cpus = limits.cpus.or_else(|| image.labels.get("flashpan.cpus")?.parse().ok());
        let mut job = record.plan.job(name, terms)?;
        job.fit(backend.default_memory_mib());
        let shares = Shares::open(&mut job, tier, &terms.guarded)?;
        backend.check(&job).map_err(Error::Unenforceable)?;
        record.plan.root = Some(record.plan.grants_root(&job, backend, residents.settings.root)?);
        let network = job.policy.has_network() || record.plan.may_go_online(terms);
        let order = SandboxSpec { resident: true, network, ..(&job).into() };
        let place = residents.place(&tenant, backend.memory_mib(&order)).await?;
        let sandbox = scheduler.take_sandbox(&tenant, &pool, order, &job, place).await?;
        let (can_save, base) =
            (!matches!(**backend, Backend::Oci(_)), Base::InUse(Arc::clone(backend), source));
        Ok(Bare { sandbox, job, base, shares, can_save, has_memory: false })
    }

    async fn of_saved(
        residents: &LongLivedSandboxes,
        record: &Record,
        checkpoint: &Checkpoint,
    ) -> Result<Bare, Error> {
        let (tiers, Checkpoint { dir, kept, base }) = (&residents.scheduler.pools.tiers, checkpoint);
        let (tenant, job) = (residents.principals.resolve(&record.owner)?, job_now(residents, record, base)?);
        kept.shape.map(|_| residents.scheduler.resources.disk.in_cache(0)).transpose()?;
        let place = residents.place(&tenant, job.limits.memory_mib.unwrap_or(base.memory_mib())).await?;
        let start = async {
            if let (Some(shape), Some((root_disk, guest))) = (kept.shape, base.disk(tiers)) {
                let lineage = kept
                    .lineage
                    .as_deref()
                    .filter(|_| record.facts.memory_kept && record.facts.are_within(&job));
                let revival = Revival { dir: dir.path(), root_disk, shape, guest, lineage };
                let (microvm, has_memory) =
                    revival.start(&tiers.images.cache, &tiers.run_dir, &tiers.spare).await?;
                return anyhow::Ok((Sandbox::of_microvm(microvm, base.memory_mib()), has_memory));
            }
            let backend = base.containers(tiers).await?;
            let runtime = HostError::new(
                "an OCI runtime cannot restore a sandbox",
                "start the server without `container.runtime`",
            );
            anyhow::ensure!(!matches!(*backend, Backend::Oci(_)), runtime);
            backend.check(&job)?;
            Ok((backend.create(&SandboxSpec { resident: true, ..(&job).into() }).await?, false))
        };
        let (mut sandbox, has_memory) =
            start.await.map_err(|error| Error::sort(error, &job, |error| error))?;
        sandbox.hold_until_destroyed(place);
        residents.scheduler.resources.memory.watch(&mut sandbox, tenant.id().as_str());
        Ok(Bare { sandbox, job, base: base.clone(), shares: Shares::default(), can_save: true, has_memory })
    }
}
