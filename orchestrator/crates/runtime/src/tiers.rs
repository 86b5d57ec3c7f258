//! Choosing a tier: the one that was named, or else the strongest that works on this host.
//!
//! A tier counts as working only once it has started a sandbox.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use flashpan_backend::{Backend, BackendFactory, BackendSettings, Sandbox, Tenant, TenantId};
use flashpan_host::with_cure;
use flashpan_host::{HostError, cpus};
use flashpan_image::{BASE, ImageCatalog, ResolvedImage};
use flashpan_types::policy::Tier;
use futures_util::future::BoxFuture;

/// `Tiers` opens the backends of this host's tiers. Its clones share one directory in the cache and one cgroup.
#[derive(Debug, Clone)]
pub struct Tiers {
    pub images: Arc<ImageCatalog>,
    pub(crate) backends: Arc<BackendFactory>,
}

/// A `BackendKey` names a backend by its tenant, its tier and its image. Each has its own pool.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct BackendKey {
    pub tenant: TenantId,
    pub tier: Tier,
    /// It is `None` on the tiers that use no images.
    pub source: Option<ResolvedImage>,
}

/// A `ProvenBackend` is a backend together with the first sandbox that it started.
#[derive(Debug)]
pub(crate) struct ProvenBackend {
    pub source: Option<ResolvedImage>,
    pub sandbox: Sandbox,
    pub backend: Backend,
}

/// A `TierChoice` is the tier that was chosen, with the proof that it works.
#[derive(Debug)]
pub struct TierChoice {
    pub tier: Tier,
    /// Why no stronger tier was chosen, if one was tried.
    pub vm_error: Option<anyhow::Error>,
    pub(crate) proven: ProvenBackend,
}

impl TierChoice {
    /// Returns how many samples to run at once by default. A second sample for each CPU fills the first one's pauses,
    /// but that is fair to both only where the agent can see how long each has waited.
    pub fn default_workers(&self) -> usize {
        let sees_waits =
            self.proven.backend.capabilities().sees_cpu_waits && Path::new("/proc/self/schedstat").exists();
        cpus() * if sees_waits { 2 } else { 1 }
    }
}

impl Tiers {
    /// Claims a directory in the cache and a cgroup for this process's sandboxes.
    pub fn new(images: Arc<ImageCatalog>, settings: BackendSettings) -> Result<Tiers> {
        Ok(Tiers::on(BackendFactory::new(images, settings)?))
    }

    /// Returns the tiers that `backends` opens.
    pub(crate) fn on(backends: BackendFactory) -> Tiers {
        Tiers { images: Arc::clone(backends.images()), backends: Arc::new(backends) }
    }

    /// Returns a directory in the cache that is removed when this process ends, however it ends.
    pub fn scratch_dir(&self) -> &Path {
        self.backends.scratch_dir()
    }

    /// Returns why `tier` cannot enforce all limits on this host, if it cannot.
    pub fn missing_enforcement(&self, tier: Tier) -> Option<HostError> {
        self.backends.missing_enforcement(tier)
    }

    /// Returns whether `tier` can run the steps of an image's build.
    pub fn can_build(&self, tier: Tier) -> bool {
        self.backends.capabilities(tier).exports_layers
    }

    /// Says whether a user in a sandbox of `tier` can become its root.
    pub fn has_root(&self, tier: Tier) -> bool {
        self.backends.capabilities(tier).has_root
    }

    /// Chooses the `named` tier, or else the strongest that works with `image`, provided that it is at least `floor`.
    pub fn choose<'a>(
        &'a self,
        named: Option<Tier>,
        floor: Option<Tier>,
        image: &'a str,
    ) -> BoxFuture<'a, Result<TierChoice>> {
        Box::pin(async move {
            if let Some(tier) = named {
                let proven = self
                    .prove(tier, image)
                    .await
                    .with_context(|| format!("tier {tier} does not work here"))?;
                return Ok(TierChoice { tier, vm_error: None, proven });
            }
            let requires_vm = floor == Some(Tier::Vm);
            let prove_vm = async |image| {
                if !requires_vm {
                    self.backends.check_recent_failure(Tier::Vm)?;
                }
                self.prove(Tier::Vm, image).await
            };
            let vm_error = match prove_vm(image).await {
                Ok(proven) => return Ok(TierChoice { tier: Tier::Vm, vm_error: None, proven }),
                // An image that is at fault must not get itself weaker isolation.
                Err(error) if image != BASE && prove_vm(BASE).await.is_ok() => return Err(error),
                Err(error) => error,
            };
            if requires_vm {
                bail!(
                    "this server has run on tier vm, and will not start on less unless `--tier container` says so. \
                 Tier vm does not work now: {vm_error:#}"
                );
            }
            match self.prove(Tier::Container, image).await {
                Ok(proven) => Ok(TierChoice { tier: Tier::Container, vm_error: Some(vm_error), proven }),
                Err(error) => Err(anyhow!(
                    "no tier works here.\nvm: {}\ncontainer: {}",
                    with_cure(&vm_error),
                    with_cure(&error)
                )),
            }
        })
    }

    /// Returns the tier that most likely works, for a build that has no image yet to prove one with. If that is not
    /// `vm`, it also returns why.
    pub fn likeliest(&self) -> (Tier, Option<anyhow::Error>) {
        match self.backends.check_recent_failure(Tier::Vm) {
            Ok(()) => (Tier::Vm, None),
            Err(error) => (Tier::Container, Some(error)),
        }
    }

    /// Opens the operator's backend of `tier` and the named image, and starts a sandbox. A shipped image is built if it is missing.
    pub(crate) async fn prove(&self, tier: Tier, image: &str) -> Result<ProvenBackend> {
        self.backends.check_host(tier)?;
        let uses_images = self.backends.capabilities(tier).uses_images;
        let source = if uses_images { Some(self.images.resolve_or_build(image).await?) } else { None };
        self.open(self.backends.tenant(&TenantId::Operator), tier, source).await
    }

    /// Opens a backend, and starts its first sandbox.
    pub(crate) async fn open(
        &self,
        tenant: Arc<Tenant>,
        tier: Tier,
        source: Option<ResolvedImage>,
    ) -> Result<ProvenBackend> {
        let image = match &source {
            Some(source) => Some(self.images.get(source).await?),
            None => None,
        };
        let backend = self.backends.open(tenant, tier, image).await?;
        let sandbox = self.backends.create_first(&backend).await?;
        Ok(ProvenBackend { source, sandbox, backend })
    }
}
