//! Which tiers work on this host, shown by making a sandbox, and which to take when none is named.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use flashpan_backend::firecracker::Spare;
use flashpan_backend::firecracker::probe::{self, Verdict};
use flashpan_backend::{Backend, Sandbox, SandboxSpec, Settings};
use flashpan_host::store::run_dir::RunDir;
use flashpan_host::{HostError, cpus};
use flashpan_image::{BASE, Image, Images};
use flashpan_types::policy::Tier;

use super::pools::Key;

#[derive(Debug, Clone)]
pub struct Tiers {
    pub images: Arc<Images>,
    pub(super) run_dir: Arc<RunDir>,
    pub(super) spare: Arc<Spare>,
    pub(super) settings: Settings,
}

/// A backend, and the first sandbox that it made.
#[derive(Debug)]
pub struct Proven {
    pub key: Key,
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

impl Choice {
    /// How many samples to run at once. A second for each CPU fills the first's pauses, and is fair to both
    /// only where the agent can see how long each waited.
    pub fn usual_workers(&self) -> usize {
        let sees_waiting = matches!(self.proven.backend, Backend::Container(_) | Backend::Process(_))
            && Path::new("/proc/self/schedstat").exists();
        cpus() * if sees_waiting { 2 } else { 1 }
    }
}

impl Tiers {
    pub fn new(images: Arc<Images>, settings: Settings) -> Result<Tiers> {
        Ok(Tiers {
            run_dir: Arc::new(RunDir::create(&images.cache)?),
            spare: Arc::default(),
            images,
            settings,
        })
    }

    /// A directory in the cache that is removed when this process ends, however it ends.
    pub fn scratch_dir(&self) -> &Path {
        &self.run_dir.dir
    }

    /// What `tier` cannot enforce on this host, if anything.
    pub fn shortfall(&self, tier: Tier) -> Option<HostError> {
        match &self.run_dir.cgroups {
            Err(obstacle) => Some(obstacle.clone()),
            Ok(cgroups) if cgroups.top.limits_cpu() || tier == Tier::Vm => None,
            Ok(_) => Some(HostError::new(
                "the cpu cgroup controller is missing, so a program may use every CPU",
                "delegate it to Flashpan (`Delegate=cpu memory pids` in its systemd unit or in user@.service)",
            )),
        }
    }

    /// The `named` tier, or else the strongest that works, provided that it is at least `floor`.
    pub async fn choose(&self, named: Option<Tier>, floor: Option<Tier>, image: &str) -> Result<Choice> {
        if let Some(tier) = named {
            let proven =
                self.prove(tier, image).await.with_context(|| format!("tier {tier} does not work here"))?;
            return Ok(Choice { tier, passed_over: None, proven });
        }
        let attempt = async |image| {
            (floor != Some(Tier::Vm)).then(|| self.recall_failure(Tier::Vm)).transpose()?;
            self.prove(Tier::Vm, image).await
        };
        let vm = match attempt(image).await {
            Ok(proven) => return Ok(Choice { tier: Tier::Vm, passed_over: None, proven }),
            // An image that is at fault must not get itself a weaker wall.
            Err(error) if image != BASE && attempt(BASE).await.is_ok() => return Err(error),
            Err(error) => error,
        };
        if floor == Some(Tier::Vm) {
            bail!(
                "this server has run on tier vm, and will not start on less unless `--tier container` says so. \
                 Tier vm does not work now: {vm:#}"
            );
        }
        let container = self.prove(Tier::Container, image).await;
        let proven =
            container.map_err(|error| anyhow!("no tier works here.\nvm: {vm:#}\ncontainer: {error:#}"))?;
        Ok(Choice { tier: Tier::Container, passed_over: Some(vm), proven })
    }

    /// For work that has no image yet to prove a tier with. Also returns why that is not `vm`.
    pub fn likeliest(&self) -> (Tier, Option<anyhow::Error>) {
        self.recall_failure(Tier::Vm).map_or_else(|why| (Tier::Container, Some(why)), |()| (Tier::Vm, None))
    }

    /// Takes an earlier failure's word for it that the tier does not work.
    pub(super) fn recall_failure(&self, tier: Tier) -> Result<()> {
        if tier != Tier::Vm {
            return Ok(());
        }
        probe::check_host()?;
        Verdict::open(&self.images.cache)?
            .and_then(|verdict| verdict.failure())
            .map_or(Ok(()), |failure| Err(failure.into()))
    }

    /// Builds a shipped image that is missing.
    pub(super) async fn prove(&self, tier: Tier, image: &str) -> Result<Proven> {
        (tier == Tier::Vm).then(probe::check_host).transpose()?;
        let source = if tier.has_image() { Some(self.images.source(image).await?) } else { None };
        self.open(Key { tier, source }).await
    }

    pub(super) async fn open(&self, key: Key) -> Result<Proven> {
        let image = if let Some(source) = &key.source { Some(self.images.get(source).await?) } else { None };
        let backend = self.backend(key.tier, image).await?;
        let sandbox = backend.create(&SandboxSpec::default()).await;
        // Any other image may fail for reasons of its own.
        if key.tier == Tier::Vm
            && backend.image().is_some_and(|image| image.name == BASE)
            && let Some(verdict) = Verdict::open(&self.images.cache)?
        {
            verdict.record(sandbox.as_ref().err())?;
        }
        Ok(Proven { key, sandbox: sandbox?, backend })
    }

    pub(super) async fn backend(&self, tier: Tier, image: Option<Image>) -> Result<Backend> {
        Backend::open(
            tier,
            image,
            &self.images.cache,
            Arc::clone(&self.run_dir),
            Arc::clone(&self.spare),
            &self.settings,
        )
        .await
    }
}
