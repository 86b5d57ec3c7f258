//! The walls. A backend builds one and hands back a connected agent; all else is written above it, once.

#![forbid(unsafe_code)]

pub mod agent;
mod command;
mod container;
pub mod firecracker;
mod oci;
mod process;
mod sandbox;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use flashpan_confine::idmap::IdMap;
use flashpan_host::helper::IDS;
use flashpan_host::store::cache::Cache;
use flashpan_host::store::run_dir::RunDir;
use flashpan_host::{HostError, label};
use flashpan_image::Image;
use flashpan_protocol::Label;
use flashpan_types::policy::{DEFAULT_MEMORY_MIB, Limits, RunSpec, Tier};
use serde_json::{Value, json};

pub use self::command::{CommandRequest, CommandResult, OutputSink, Stdin};
use self::container::Containers;
use self::firecracker::{Firecracker, Spare};
use self::oci::OciContainers;
pub use self::oci::Runtime;
use self::process::Processes;
pub use self::process::is_lent;
use self::sandbox::Isolation;
pub use self::sandbox::{Sandbox, TeardownGuard};

/// What the operator says about walls.
#[derive(Debug, Clone, Default)]
pub struct Settings {
    /// Builds containers in Flashpan's place.
    pub runtime: Option<Runtime>,
    /// For the tiers that run programs on the host's kernel.
    pub label: Option<Label>,
    /// Flashpan's own files, which a program on the host must not read.
    pub private: Vec<PathBuf>,
}

/// What must be known when a sandbox is made. The default is what pools hold.
#[derive(Debug, Clone, Default)]
pub struct SandboxSpec {
    pub limits: Limits,
    pub compile: Option<Limits>,
    pub network: bool,
    pub trace: bool,
    /// It is to serve in one cell after another. Only for a backend that [`Backend::has_cells`].
    pub cells: bool,
    /// It is to live long.
    pub resident: bool,
    /// A caller is waiting for it.
    pub is_awaited: bool,
}

impl SandboxSpec {
    /// A container that inherited the default filter could neither hear of refused calls nor run `sudo`.
    fn is_unfiltered(&self) -> bool {
        self.trace || self.resident
    }
}

impl From<&RunSpec> for SandboxSpec {
    fn from(job: &RunSpec) -> SandboxSpec {
        SandboxSpec {
            limits: job.limits.clone(),
            compile: job.compile.clone(),
            network: job.policy.has_network(),
            trace: job.policy.trace,
            cells: false,
            resident: false,
            is_awaited: false,
        }
    }
}

#[derive(Debug)]
pub enum Backend {
    Process(Arc<Processes>),
    Container(Arc<Containers>),
    Oci(Arc<OciContainers>),
    Vm(Box<Firecracker>),
}

impl Backend {
    /// Finds or builds what the tier needs. Only a first sandbox shows that the tier works. The tiers that use
    /// the host's own files take no `image`.
    pub async fn open(
        tier: Tier,
        image: Option<Image>,
        cache: &Cache,
        run_dir: Arc<RunDir>,
        spare: Arc<Spare>,
        settings: &Settings,
    ) -> Result<Backend> {
        if let (Tier::Process | Tier::Container, Some(label)) = (tier, &settings.label) {
            label::check(label)?;
        }
        let image = image.context("this tier needs an image");
        Ok(match tier {
            Tier::None | Tier::Process => {
                Backend::Process(Arc::new(Processes::open(tier, run_dir, settings)?))
            }
            Tier::Container => {
                let mut image = image?;
                image.guest.label.clone_from(&settings.label);
                match &settings.runtime {
                    Some(runtime) => Backend::Oci(Arc::new(OciContainers::open(image, runtime, run_dir)?)),
                    None => Backend::Container(Arc::new(Containers::new(image, run_dir))),
                }
            }
            Tier::Vm => Backend::Vm(Box::new(Firecracker::open(image?, cache, run_dir, spare).await?)),
        })
    }

    pub fn image(&self) -> Option<&Image> {
        match self {
            Backend::Process(_) => None,
            Backend::Container(containers) => Some(&containers.image),
            Backend::Oci(containers) => Some(&containers.image),
            Backend::Vm(vms) => Some(&vms.image),
        }
    }

    pub fn default_memory_mib(&self) -> u32 {
        self.image().map_or(DEFAULT_MEMORY_MIB, |image| image.memory_mib)
    }

    /// The most that a sandbox's programs can take. A container's files come on top.
    pub fn memory_mib(&self, order: &SandboxSpec) -> u32 {
        if let Backend::Vm(vms) = self {
            return vms.shape(order).memory_mib;
        }
        let of = |limits: &Limits| limits.memory_mib.unwrap_or(self.default_memory_mib());
        of(&order.limits).max(order.compile.as_ref().map_or(0, of))
    }

    /// False once the files that it was opened on have been damaged or replaced.
    pub fn is_whole(&self) -> bool {
        !matches!(self, Backend::Vm(vms) if !vms.is_whole())
    }

    /// Whether a sandbox's user can be let become its root.
    pub fn has_root(&self) -> bool {
        matches!(self, Backend::Vm(_)) || (matches!(self, Backend::Container(_)) && *IDS != IdMap::Single)
    }

    pub fn has_cells(&self) -> bool {
        matches!(self, Backend::Container(_) | Backend::Vm(_))
    }

    /// Whether a sandbox that was made for one order can fill the other.
    pub fn fits(&self, made: &SandboxSpec, asked: &SandboxSpec) -> bool {
        made.cells == asked.cells
            && match self {
                Backend::Process(_) => true,
                Backend::Container(_) => (made.trace, made.resident) == (asked.trace, asked.resident),
                Backend::Oci(containers) => containers.fits(made, asked),
                Backend::Vm(vms) => vms.shape(made) == vms.shape(asked),
            }
    }

    /// Refuses what the job asks for and this wall cannot enforce here.
    pub fn check(&self, job: &RunSpec) -> Result<(), HostError> {
        let run_dir = match self {
            Backend::Process(processes) => processes.check(job).map(|()| &processes.run_dir)?,
            Backend::Container(containers) => &containers.run_dir,
            Backend::Oci(containers) => containers.check(job).map(|()| &containers.run_dir)?,
            Backend::Vm(_) => return Ok(()),
        };
        let cause = "`limits.cpus` cannot be enforced, since this server has no cpu cgroup controller";
        match &run_dir.cgroups {
            _ if !job.limits.cpus_requested => Ok(()),
            Ok(cgroups) if cgroups.top.limits_cpu() => Ok(()),
            Ok(_) => Err(HostError::new(cause, "leave it out, or delegate that controller to the server")),
            Err(obstacle) => Err(HostError::new(cause, format!("leave it out, or {}", obstacle.cure))),
        }
    }

    /// The image and the kernel that programs run on, for receipts.
    pub fn platform(&self) -> [Value; 2] {
        let host = json!({"host_release": rustix::system::uname().release().to_string_lossy()});
        let kernel = match self {
            Backend::Process(_) | Backend::Container(_) => host,
            Backend::Oci(containers) => {
                json!({"host_release": host["host_release"], "runtime": containers.version})
            }
            Backend::Vm(vms) => json!({"digest": vms.kernel_digest}),
        };
        [json!(self.image().map(|image| json!({"name": image.name, "digest": image.digest}))), kernel]
    }

    pub async fn create(&self, order: &SandboxSpec) -> Result<Sandbox> {
        let (agent, wall) = match self {
            Backend::Process(processes) => {
                processes.create().await.map(|(agent, made)| (agent, Isolation::Process(made)))?
            }
            Backend::Container(containers) => {
                containers.create(order).await.map(|(agent, made)| (agent, Isolation::Container(made)))?
            }
            Backend::Oci(containers) => {
                containers.create(order).await.map(|(agent, made)| (agent, Isolation::Oci(made)))?
            }
            Backend::Vm(vms) => {
                vms.create(order).await.map(|(agent, vmm)| (agent, Isolation::Vm(Box::new(vmm))))?
            }
        };
        Ok(Sandbox::new(agent, wall, self.default_memory_mib()))
    }
}

fn cannot_enforce(wall: &str, field: &str, instead: &str) -> HostError {
    HostError::new(format!("{wall} cannot enforce `{field}`"), format!("leave that out, or use {instead}"))
}
