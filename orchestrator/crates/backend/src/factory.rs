//! Opening backends, and restoring checkpoints, which may outlive the backend that wrote them.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use flashpan_confine::idmap::IdMap;
use flashpan_host::helper::IMAGE_ID_MAP;
use flashpan_host::store::cache;
use flashpan_host::store::copy::link_or_copy;
use flashpan_host::store::process_dir::ProcessDir;
use flashpan_host::tenant::TenantResources;
use flashpan_host::{HostError, label};
use flashpan_image::{BASE, Image, ImageCatalog};
use flashpan_protocol::GuestConfig;
use flashpan_types::policy::{Limits, Policy, Tier};

use crate::backend::{Backend, BackendKind};
use crate::capabilities::{Capabilities, CheckpointSupport};
use crate::checkpoint::{CheckpointInfo, Keep};
use crate::container::ContainerBackend;
#[cfg(feature = "fake")]
use crate::fake::FakeBackend;
use crate::firecracker::checkpoint::SavedMicroVm;
use crate::firecracker::probe::{self, BootFailureRecord};
use crate::firecracker::{DiskBudget, FirecrackerBackend};
use crate::oci::OciBackend;
use crate::pinned_files::PinnedFiles;
use crate::process::ProcessBackend;
use crate::run_blocking;
use crate::sandbox::{Isolation, Sandbox};
use crate::sandbox_image::{ImageLocation, PinnedForm, PinnedImage, SandboxImage};
use crate::settings::BackendSettings;
use crate::spec::SandboxSpec;
use crate::tenant::{Tenant, TenantId, TenantRegistry};

/// A `BackendFactory` holds what all of a process's backends share.
#[derive(Debug)]
pub struct BackendFactory {
    images: Arc<ImageCatalog>,
    provider: Provider,
    tenants: TenantRegistry,
    pinned_files: Arc<PinnedFiles>,
    /// A shipped image is packed into a layer once, while any others who need that layer wait.
    packing: tokio::sync::Mutex<()>,
}

#[derive(Debug)]
enum Provider {
    Host(HostProvider),
    #[cfg(feature = "fake")]
    Fake(FakeBackend, tempfile::TempDir),
}

#[derive(Debug)]
struct HostProvider {
    process_dir: Arc<ProcessDir>,
    settings: BackendSettings,
    disk_budget: Arc<DiskBudget>,
}

/// `Restore` holds the arguments of [`BackendFactory::restore`].
#[derive(Debug, Clone, Copy)]
pub struct Restore<'a> {
    pub tenant: &'a TenantId,
    /// The checkpoint's directory, which must be in the cache.
    pub dir: &'a Path,
    pub info: &'a CheckpointInfo,
    pub image: &'a SandboxImage,
    /// The limits and the policy that the new sandbox is to run under.
    pub limits: &'a Limits,
    pub policy: &'a Policy,
    /// Whether the saved memory is wanted.
    pub keep: Keep,
}

/// `Restored` is a sandbox that was started from a checkpoint.
#[derive(Debug)]
pub struct Restored {
    pub sandbox: Sandbox,
    /// With its memory, the sandbox runs on as it was. Without, it is new, and needs [`Sandbox::restore_files`].
    pub kept: Keep,
}

impl BackendFactory {
    /// Claims a directory in the cache and a cgroup for this process's sandboxes.
    pub fn new(images: Arc<ImageCatalog>, settings: BackendSettings) -> Result<BackendFactory> {
        let process_dir = Arc::new(ProcessDir::create(&images.cache)?);
        let disk_budget = Arc::new(DiskBudget::new(settings.vm_disk_mib_per_second));
        let provider = Provider::Host(HostProvider { process_dir, settings, disk_budget });
        Ok(BackendFactory {
            images,
            provider,
            tenants: Default::default(),
            pinned_files: Arc::default(),
            packing: Default::default(),
        })
    }

    /// Returns a factory that opens `backend` for every tier. It keeps its files in a temporary directory.
    #[cfg(feature = "fake")]
    pub fn fake(backend: FakeBackend) -> Result<BackendFactory> {
        let dir = tempfile::tempdir()?;
        let home = flashpan_host::store::home::Home::at(dir.path().join("home"))?;
        let images = ImageCatalog::new(&home, cache::Cache::at(dir.path())?);
        Ok(BackendFactory {
            images,
            provider: Provider::Fake(backend, dir),
            tenants: Default::default(),
            pinned_files: Arc::default(),
            packing: Default::default(),
        })
    }

    /// Returns the images that backends are opened on.
    pub fn images(&self) -> &Arc<ImageCatalog> {
        &self.images
    }

    /// Returns a directory in the cache that is removed when this process ends, however it ends.
    pub fn scratch_dir(&self) -> &Path {
        match &self.provider {
            Provider::Host(host) => &host.process_dir.dir,
            #[cfg(feature = "fake")]
            Provider::Fake(_, dir) => dir.path(),
        }
    }

    /// Returns what the backends of `tier` can do on this host.
    pub fn capabilities(&self, tier: Tier) -> Capabilities {
        match &self.provider {
            Provider::Host(host) => host.capabilities(tier),
            #[cfg(feature = "fake")]
            Provider::Fake(backend, _) => backend.capabilities(),
        }
    }

    /// Returns why `tier` cannot enforce all limits on this host, if it cannot.
    pub fn missing_enforcement(&self, tier: Tier) -> Option<HostError> {
        match &self.provider {
            Provider::Host(host) => host.missing_enforcement(tier),
            #[cfg(feature = "fake")]
            Provider::Fake(..) => None,
        }
    }

    /// Returns whether `tier` is one that only a boot can prove to work, so that a failure is worth remembering.
    fn boots_microvms(&self, tier: Tier) -> bool {
        tier == Tier::Vm && matches!(self.provider, Provider::Host(_))
    }

    /// Makes the cheap checks that `tier` can work on this host.
    pub fn check_host(&self, tier: Tier) -> Result<(), HostError> {
        if self.boots_microvms(tier) { probe::check_host() } else { Ok(()) }
    }

    /// Fails as [`BackendFactory::check_host`] does, and also if `tier` has recently failed its first sandbox.
    pub fn check_recent_failure(&self, tier: Tier) -> Result<()> {
        self.check_host(tier)?;
        if self.boots_microvms(tier)
            && let Some(failure) =
                BootFailureRecord::open(&self.images.cache)?.and_then(|record| record.failure())
        {
            return Err(failure.into());
        }
        Ok(())
    }

    /// Returns the tenant that `id` has, or else a new one.
    pub fn tenant(&self, id: &TenantId) -> Arc<Tenant> {
        self.tenants.get_or_claim(id, || self.unclaimed_tenant())
    }

    /// Returns a tenant whose backends can be opened before it is known whom they will serve.
    pub fn unclaimed_tenant(&self) -> Arc<Tenant> {
        match &self.provider {
            Provider::Host(host) => {
                let resources = Arc::new(TenantResources::new(Arc::clone(&host.process_dir)));
                Tenant::new(Some(resources), host.disk_budget.share())
            }
            #[cfg(feature = "fake")]
            Provider::Fake(..) => Tenant::new(None, Arc::new(DiskBudget::new(None)).share()),
        }
    }

    /// Gives an `unclaimed` tenant to `id` for good, unless `id` has one already. Returns whether it did.
    pub fn claim_tenant(&self, id: &TenantId, unclaimed: &Arc<Tenant>) -> bool {
        Arc::ptr_eq(&self.tenants.get_or_claim(id, || Arc::clone(unclaimed)), unclaimed)
    }

    /// Opens a backend, finding or building what it needs. `image` is `None` for a tier that uses no images.
    pub async fn open(&self, tenant: Arc<Tenant>, tier: Tier, image: Option<Image>) -> Result<Backend> {
        let kind = match &self.provider {
            Provider::Host(host) => host.open(&tenant, tier, image, &self.images.cache).await?,
            #[cfg(feature = "fake")]
            Provider::Fake(backend, _) => BackendKind::Fake(backend.clone()),
        };
        Ok(Backend { kind, tier, capabilities: self.capabilities(tier), tenant })
    }

    /// Starts a backend's first sandbox, which alone shows that the backend works, and remembers a failed boot.
    pub async fn create_first(&self, backend: &Backend) -> Result<Sandbox> {
        let sandbox = backend.create(&SandboxSpec::default()).await;
        // Any other image may fail for reasons of its own, and a key's first boot may meet a busy host.
        if self.boots_microvms(backend.tier)
            && backend.tenant.id() == Some(&TenantId::Operator)
            && backend.image().is_some_and(|image| image.name == BASE)
            && let Some(record) = BootFailureRecord::open(&self.images.cache)?
        {
            record.record(sandbox.as_ref().err())?;
        }
        sandbox
    }

    /// Starts a long-lived sandbox of `tier` from a checkpoint. If its memory cannot be loaded on this host, the sandbox
    /// starts on its files alone.
    pub async fn restore(&self, tier: Tier, restore: Restore<'_>) -> Result<Restored> {
        let tenant = self.tenant(restore.tenant);
        match &self.provider {
            Provider::Host(_) => match (restore.info.machine, self.root_disk(restore.image)) {
                (Some(machine), Some(RootDisk { path, guest })) => {
                    let compatibility_key =
                        restore.info.compatibility_key.as_deref().filter(|_| restore.keep.has_memory());
                    let saved =
                        SavedMicroVm { dir: restore.dir, root_disk: path, machine, guest, compatibility_key };
                    let vm = saved.restore(&self.images.cache, host_resources(&tenant)?, &tenant).await?;
                    let isolation = Isolation::MicroVm(Box::new(vm.vmm));
                    let memory_mib = restore.image.default_memory_mib();
                    let mut sandbox =
                        Sandbox::new(vm.agent, isolation, tier, Capabilities::MICROVM, memory_mib);
                    sandbox.hold_until_destroyed(tenant);
                    Ok(Restored { sandbox, kept: Keep::with_memory(vm.has_memory) })
                }
                _ => self.restore_container(tenant, restore).await,
            },
            #[cfg(feature = "fake")]
            Provider::Fake(backend, _) => {
                let has_memory = restore.keep.has_memory() && restore.info.compatibility_key.is_some();
                let (agent, fake) = backend.restore(restore.dir).await?;
                let memory_mib = restore.image.default_memory_mib();
                let sandbox =
                    Sandbox::new(agent, Isolation::Fake(fake), tier, backend.capabilities(), memory_mib);
                Ok(Restored { sandbox, kept: Keep::with_memory(has_memory) })
            }
        }
    }

    async fn restore_container(&self, tenant: Arc<Tenant>, restore: Restore<'_>) -> Result<Restored> {
        let backend = match &restore.image.0 {
            ImageLocation::Open { backend, .. } => Arc::clone(backend),
            ImageLocation::Pinned { pinned, .. } => {
                let PinnedForm::Layers(contents) = &pinned.form else { bail!("it is a microVM's") };
                let image =
                    self.images.open_from_copies(&pinned.source, contents, &self.pinned_files_dir()).await?;
                Arc::new(self.open(tenant, Tier::Container, Some(image)).await?)
            }
        };
        ensure!(backend.tenant.id() == Some(restore.tenant), "the image was opened for another key");
        ensure!(
            backend.capabilities.checkpoints != CheckpointSupport::Unsupported,
            HostError::new(
                "an OCI runtime cannot restore a sandbox",
                "start the server without `container.runtime`"
            )
        );
        backend.check(restore.limits, restore.policy)?;
        let spec = SandboxSpec { long_lived: true, ..SandboxSpec::new(restore.limits, restore.policy) };
        Ok(Restored { sandbox: backend.create(&spec).await?, kept: Keep::Files })
    }

    /// Returns the directory that pinned images are linked into for use, since a jail can link only to files on the
    /// cache's file system.
    fn pinned_files_dir(&self) -> PathBuf {
        self.scratch_dir().join("pins")
    }

    /// Returns the image's root disk, if it is a microVM's image.
    fn root_disk<'a>(&self, image: &'a SandboxImage) -> Option<RootDisk<'a>> {
        match &image.0 {
            ImageLocation::Open { backend, .. } => {
                let BackendKind::Firecracker(backend) = &backend.kind else { return None };
                Some(RootDisk { path: backend.root_disk.path.clone(), guest: &backend.image.guest })
            }
            ImageLocation::Pinned { pinned, .. } => {
                let PinnedForm::Disk { file, guest } = &pinned.form else { return None };
                Some(RootDisk { path: self.pinned_files_dir().join(file), guest })
            }
        }
    }

    /// Puts the files of `image` in `dir`, which is a stored checkpoint's directory.
    ///
    /// `other_dirs` lists the other stored checkpoints. A file that one of them has is linked from there, so that one
    /// copy serves all even where the home and the cache are on different file systems.
    pub async fn pin_image(
        &self,
        image: &SandboxImage,
        dir: &Path,
        other_dirs: impl FnOnce() -> Vec<PathBuf>,
    ) -> Result<PinnedImage> {
        let _hold = self.images.store.hold()?;
        let (form, paths) = self.image_files(image).await?;
        let pinned =
            PinnedImage { source: image.source().clone(), memory_mib: image.default_memory_mib(), form };
        let other_dirs = other_dirs();
        for (name, path) in pinned.file_names().into_iter().zip(paths) {
            let target = dir.join(name);
            if !other_dirs.iter().any(|other| std::fs::hard_link(other.join(name), &target).is_ok()) {
                run_blocking(|| link_or_copy(&path, &target))?;
            }
        }
        Ok(pinned)
    }

    /// Returns the form in which `image` is pinned, and where each file of that form is now.
    async fn image_files(&self, image: &SandboxImage) -> Result<(PinnedForm, Vec<PathBuf>)> {
        #[cfg(feature = "fake")]
        if let Provider::Fake(..) = self.provider {
            return Ok((PinnedForm::Fake, Vec::new()));
        }
        if let ImageLocation::Pinned { pinned, .. } = &image.0 {
            let paths = pinned.file_names().iter().map(|name| self.pinned_files_dir().join(name)).collect();
            return Ok((pinned.form.clone(), paths));
        }
        if let Some(RootDisk { path, guest }) = self.root_disk(image) {
            let file = format!("root-{}.ext4", cache::key(&[&cache::file_identity(&path)?]));
            return Ok((PinnedForm::Disk { file, guest: guest.clone() }, vec![path]));
        }
        let _packing = self.packing.lock().await;
        let contents = self.images.contents(image.source()).await.context("keeping the sandbox's image")?;
        let paths =
            contents.layers.iter().map(|layer| self.images.store.blob_path(&layer.blob.digest)).collect();
        Ok((PinnedForm::Layers(contents), paths))
    }

    /// Opens the image that [`BackendFactory::pin_image`] put in `dir`. It stays usable after `dir` has been removed.
    pub fn open_pinned_image(&self, pinned: &PinnedImage, dir: &Path) -> Result<SandboxImage> {
        let pinned_dir = self.pinned_files_dir();
        let hold = |name| run_blocking(|| self.pinned_files.hold(name, dir, &pinned_dir));
        let files = pinned.file_names().into_iter().map(hold).collect::<Result<_>>()?;
        Ok(SandboxImage(ImageLocation::Pinned { pinned: Arc::new(pinned.clone()), _files: files }))
    }
}

/// A `RootDisk` is an image in the form that a microVM boots.
struct RootDisk<'a> {
    path: PathBuf,
    guest: &'a GuestConfig,
}

fn host_resources(tenant: &Tenant) -> Result<&Arc<TenantResources>> {
    tenant.resources.as_ref().context("the tenant is the fake backend's")
}

impl HostProvider {
    fn capabilities(&self, tier: Tier) -> Capabilities {
        match tier {
            Tier::None => Capabilities::NO_ISOLATION,
            Tier::Process => Capabilities::PROCESS,
            Tier::Container if self.settings.runtime.is_some() => Capabilities::OCI,
            Tier::Container => {
                Capabilities { has_root: *IMAGE_ID_MAP != IdMap::Single, ..Capabilities::CONTAINER }
            }
            Tier::Vm => Capabilities::MICROVM,
        }
    }

    fn missing_enforcement(&self, tier: Tier) -> Option<HostError> {
        match &self.process_dir.cgroups {
            Err(error) => Some(error.clone()),
            Ok(cgroups) if cgroups.top.limits_cpu() || tier == Tier::Vm => None,
            Ok(_) => Some(HostError::new(
                "the cpu cgroup controller is missing, so a program may use every CPU",
                "delegate it to Flashpan (`Delegate=cpu memory pids` in its systemd unit or in user@.service)",
            )),
        }
    }

    async fn open(
        &self,
        tenant: &Arc<Tenant>,
        tier: Tier,
        image: Option<Image>,
        cache: &cache::Cache,
    ) -> Result<BackendKind> {
        let settings = &self.settings;
        if let (Tier::Process | Tier::Container, Some(label)) = (tier, &settings.label) {
            label::check(label)?;
        }
        let image = image.context("this tier needs an image");
        let resources = Arc::clone(host_resources(tenant)?);
        Ok(match tier {
            Tier::None | Tier::Process => {
                BackendKind::Process(Arc::new(ProcessBackend::open(tier, resources, settings)?))
            }
            Tier::Container => {
                let mut image = image?;
                image.guest.label.clone_from(&settings.label);
                match &settings.runtime {
                    Some(runtime) => BackendKind::Oci(Arc::new(OciBackend::open(image, runtime, resources)?)),
                    None => BackendKind::Container(Arc::new(ContainerBackend::new(image, resources))),
                }
            }
            Tier::Vm => {
                let backend = FirecrackerBackend::open(image?, cache, Arc::clone(tenant), resources).await?;
                BackendKind::Firecracker(Box::new(backend))
            }
        })
    }
}
