//! Which tiers work on this host, shown by making a sandbox, and which to take when none is named.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};

use crate::backend::firecracker::probe::{self, Verdict};
use crate::backend::{Backend, Order, Sandbox, Settings};
use crate::host::Obstacle;
use crate::policy::Tier;
use crate::store::cache::Cache;
use crate::store::run_dir::RunDir;

#[derive(Debug, Clone)]
pub struct Tiers {
    cache: Cache,
    run_dir: Arc<RunDir>,
    settings: Settings,
}

/// A backend, and the first sandbox that it made.
#[derive(Debug)]
pub struct Proven {
    pub sandbox: Sandbox,
    pub backend: Backend,
}

#[derive(Debug)]
pub struct Choice {
    pub tier: Tier,
    /// Why no stronger tier was taken, if one was tried.
    pub passed_over: Option<anyhow::Error>,
    pub(super) proven: Proven,
}

impl Tiers {
    pub fn new(cache: Cache, settings: Settings) -> Result<Tiers> {
        Ok(Tiers { run_dir: Arc::new(RunDir::create(&cache)?), cache, settings })
    }

    /// What `tier` cannot enforce on this host, if anything.
    pub fn shortfall(&self, tier: Tier) -> Option<Obstacle> {
        match &self.run_dir.cgroups {
            Err(obstacle) => Some(obstacle.clone()),
            Ok(cgroups) if cgroups.top.limits_cpu() || tier == Tier::Vm => None,
            Ok(_) => Some(Obstacle::new(
                "the cpu cgroup controller is missing, so a program may use every CPU",
                "delegate it to Flashpan (`Delegate=cpu memory pids` in its systemd unit or in user@.service)",
            )),
        }
    }

    /// The `named` tier, or else the strongest that works, provided that it is at least `floor`.
    pub async fn choose(&self, named: Option<Tier>, floor: Option<Tier>) -> Result<Choice> {
        if let Some(tier) = named {
            let proven = self.prove(tier).await.with_context(|| format!("tier {tier} does not work here"))?;
            return Ok(Choice { tier, passed_over: None, proven });
        }
        let attempt = if floor == Some(Tier::Vm) { self.prove(Tier::Vm).await } else { self.try_vm().await };
        let vm = match attempt {
            Ok(proven) => return Ok(Choice { tier: Tier::Vm, passed_over: None, proven }),
            Err(error) => error,
        };
        if floor == Some(Tier::Vm) {
            bail!(
                "this server has run on tier vm, and will not start on less unless `--tier container` says so. \
                 Tier vm does not work now: {vm:#}"
            );
        }
        let container = self.prove(Tier::Container).await;
        let proven =
            container.map_err(|error| anyhow!("no tier works here.\nvm: {vm:#}\ncontainer: {error:#}"))?;
        Ok(Choice { tier: Tier::Container, passed_over: Some(vm), proven })
    }

    /// Like proving `vm`, but takes an earlier failure's word for it.
    pub(super) async fn try_vm(&self) -> Result<Proven> {
        probe::check_host()?;
        match Verdict::open(&self.cache)?.and_then(|verdict| verdict.failure()) {
            Some(failure) => Err(failure.into()),
            None => self.prove(Tier::Vm).await,
        }
    }

    pub(super) async fn prove(&self, tier: Tier) -> Result<Proven> {
        let backend = Backend::open(tier, &self.cache, Arc::clone(&self.run_dir), &self.settings).await?;
        let sandbox = backend.create(&Order::default()).await;
        if tier == Tier::Vm
            && let Some(verdict) = Verdict::open(&self.cache)?
        {
            verdict.record(sandbox.as_ref().err())?;
        }
        Ok(Proven { sandbox: sandbox?, backend })
    }
}
