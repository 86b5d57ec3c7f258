//! The backend of one tenant, one tier and one image, which starts sandboxes.

use std::sync::Arc;

use anyhow::Result;
use flashpan_host::HostError;
use flashpan_host::store::process_dir::ProcessDir;
use flashpan_image::Image;
use flashpan_types::policy::{DEFAULT_MEMORY_MIB, Limits, Policy, RunSpec, Tier};
use futures_util::future::BoxFuture;
use serde_json::{Value, json};

use crate::capabilities::Capabilities;
use crate::container::ContainerBackend;
#[cfg(feature = "fake")]
use crate::fake::FakeBackend;
use crate::firecracker::FirecrackerBackend;
use crate::oci::OciBackend;
use crate::process::ProcessBackend;
use crate::sandbox::{Isolation, Sandbox};
use crate::spec::SandboxSpec;
use crate::tenant::Tenant;

/// A `Backend` starts one tenant's sandboxes of one tier from one image.
#[derive(Debug)]
pub struct Backend {
    pub(crate) kind: BackendKind,
    pub(crate) tier: Tier,
    pub(crate) capabilities: Capabilities,
    pub(crate) tenant: Arc<Tenant>,
}

/// `BackendKind` is the implementation behind a [`Backend`].
#[derive(Debug)]
pub(crate) enum BackendKind {
    Process(Arc<ProcessBackend>),
    Container(Arc<ContainerBackend>),
    Oci(Arc<OciBackend>),
    Firecracker(Box<FirecrackerBackend>),
    #[cfg(feature = "fake")]
    Fake(FakeBackend),
}

/// A `RunPlatform` names what a backend's programs run on, in the form that receipts record.
#[derive(Debug)]
pub struct RunPlatform {
    pub image: Value,
    pub kernel: Value,
}

impl Backend {
    /// Returns what this backend can do.
    pub fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    /// Returns the image that sandboxes start from, if the backend uses images.
    pub fn image(&self) -> Option<&Image> {
        match &self.kind {
            BackendKind::Process(_) => None,
            BackendKind::Container(backend) => Some(&backend.image),
            BackendKind::Oci(backend) => Some(&backend.image),
            BackendKind::Firecracker(backend) => Some(&backend.image),
            #[cfg(feature = "fake")]
            BackendKind::Fake(_) => None,
        }
    }

    /// Returns the memory that a program gets if its limits name none.
    pub fn default_memory_mib(&self) -> u32 {
        self.image().map_or(DEFAULT_MEMORY_MIB, |image| image.memory_mib)
    }

    /// Returns the most memory that the programs in a sandbox of `spec` can take. A container's files come on top.
    pub fn memory_mib(&self, spec: &SandboxSpec) -> u32 {
        if let BackendKind::Firecracker(backend) = &self.kind {
            return backend.machine_for(spec).memory_mib;
        }
        let memory_of = |limits: &Limits| limits.memory_mib.unwrap_or(self.default_memory_mib());
        memory_of(&spec.limits).max(spec.compile.as_ref().map_or(0, memory_of))
    }

    /// Returns false once the cached files that the backend was opened on have been damaged or replaced.
    pub fn is_intact(&self) -> bool {
        match &self.kind {
            BackendKind::Firecracker(backend) => backend.is_intact(),
            _ => true,
        }
    }

    /// Returns whether a sandbox that was started with the spec `started` can serve a caller who has `asked`.
    pub fn can_serve(&self, started: &SandboxSpec, asked: &SandboxSpec) -> bool {
        if started.cells != asked.cells {
            return false;
        }
        match &self.kind {
            BackendKind::Process(_) => true,
            BackendKind::Container(_) => {
                started.trace == asked.trace && started.long_lived == asked.long_lived
            }
            BackendKind::Oci(backend) => backend.can_serve(started, asked),
            BackendKind::Firecracker(backend) => backend.machine_for(started) == backend.machine_for(asked),
            #[cfg(feature = "fake")]
            BackendKind::Fake(_) => started.limits.memory_mib == asked.limits.memory_mib,
        }
    }

    /// Refuses limits or a policy that this backend cannot enforce on this host.
    pub fn check(&self, limits: &Limits, policy: &Policy) -> Result<(), HostError> {
        match &self.kind {
            BackendKind::Process(backend) => {
                backend.check(limits, policy)?;
                check_cpu_limit(&backend.resources.process_dir, limits)
            }
            BackendKind::Container(backend) => check_cpu_limit(&backend.resources.process_dir, limits),
            BackendKind::Oci(backend) => {
                backend.check(policy)?;
                check_cpu_limit(&backend.resources.process_dir, limits)
            }
            BackendKind::Firecracker(_) => Ok(()),
            #[cfg(feature = "fake")]
            BackendKind::Fake(_) => Ok(()),
        }
    }

    /// Refuses a run whose limits or policy this backend cannot enforce, or whose program it does not have.
    pub fn check_run(&self, run: &RunSpec) -> Result<(), HostError> {
        self.check(&run.limits, &run.policy)?;
        match &self.kind {
            BackendKind::Process(backend) => backend.check_program(run),
            _ => Ok(()),
        }
    }

    /// Returns the image and the kernel that programs run on.
    pub fn platform(&self) -> RunPlatform {
        let host_release = rustix::system::uname().release().to_string_lossy().into_owned();
        let kernel = match &self.kind {
            BackendKind::Oci(backend) => json!({"host_release": host_release, "runtime": backend.version}),
            BackendKind::Firecracker(backend) => json!({"digest": backend.kernel_digest}),
            _ => json!({"host_release": host_release}),
        };
        let image = json!(self.image().map(|image| json!({"name": image.name, "digest": image.digest})));
        RunPlatform { image, kernel }
    }

    /// Starts a sandbox, and returns once its agent is connected.
    pub fn create<'a>(&'a self, spec: &'a SandboxSpec) -> BoxFuture<'a, Result<Sandbox>> {
        Box::pin(async move {
            let (agent, isolation) = match &self.kind {
                BackendKind::Process(backend) => {
                    let (agent, process) = backend.create().await?;
                    (agent, Isolation::Process(process))
                }
                BackendKind::Container(backend) => {
                    let (agent, container) = backend.create(spec).await?;
                    (agent, Isolation::Container(container))
                }
                BackendKind::Oci(backend) => {
                    let (agent, container) = backend.create(spec).await?;
                    (agent, Isolation::Oci(container))
                }
                BackendKind::Firecracker(backend) => {
                    let (agent, vmm) = backend.create(spec).await?;
                    (agent, Isolation::MicroVm(Box::new(vmm)))
                }
                #[cfg(feature = "fake")]
                BackendKind::Fake(backend) => {
                    let (agent, guest) = backend.create().await?;
                    (agent, Isolation::Fake(guest))
                }
            };
            let mut sandbox =
                Sandbox::new(agent, isolation, self.tier, self.capabilities, self.default_memory_mib());
            sandbox.hold_until_destroyed(self.tenant.clone());
            Ok(sandbox)
        })
    }

    /// Pays the first-use costs of a new sandbox of `spec`, so that the caller who takes it from a pool does not.
    pub async fn warm_up(&self, sandbox: &Sandbox, spec: &SandboxSpec) -> Result<()> {
        match &self.kind {
            BackendKind::Firecracker(backend) if !spec.cells => backend.warm_up(sandbox, spec).await,
            _ => Ok(()),
        }
    }
}

/// Refuses a CPU limit that the caller named, unless this process has the cgroup controller to enforce it.
fn check_cpu_limit(process_dir: &ProcessDir, limits: &Limits) -> Result<(), HostError> {
    if !limits.cpus_requested {
        return Ok(());
    }
    let cause = "`limits.cpus` cannot be enforced, since this server has no cpu cgroup controller";
    match &process_dir.cgroups {
        Ok(cgroups) if cgroups.top.limits_cpu() => Ok(()),
        Ok(_) => Err(HostError::new(cause, "leave it out, or delegate that controller to the server")),
        Err(error) => Err(HostError::new(cause, format!("leave it out, or {}", error.cure))),
    }
}
