//! The walls. A backend builds one and hands back a connected agent; all else is written above it, once.

pub mod agent;
pub mod container;
pub mod firecracker;

use std::sync::Arc;

use anyhow::Result;
use flashpan_protocol::GuestLimits;

use self::agent::Agent;
use self::container::{Container, Containers};
use self::firecracker::{Firecracker, Vmm};
use crate::host::Obstacle;
use crate::policy::{Limits, Tier};
use crate::store::cache::Cache;
use crate::store::run_dir::RunDir;

#[derive(Debug)]
pub enum Backend {
    Container(Arc<Containers>),
    Vm(Box<Firecracker>),
}

/// A clean sandbox that has run nothing. Dropping it destroys it, off the caller's thread.
#[derive(Debug)]
pub struct Sandbox {
    pub agent: Agent,
    wall: Option<Wall>,
    /// Released once the wall is gone, so that whatever counts sandboxes counts dying ones too.
    keepsakes: Vec<tokio::sync::OwnedSemaphorePermit>,
}

#[derive(Debug)]
enum Wall {
    Container(Container),
    Vm(Vmm),
}

impl Backend {
    /// Finds or builds what the tier needs. Only a first sandbox shows that the tier works.
    pub async fn open(tier: Tier, cache: &Cache, run_dir: Arc<RunDir>) -> Result<Backend> {
        Ok(match tier {
            Tier::Container => Backend::Container(Arc::new(Containers::open(cache, run_dir).await?)),
            Tier::Vm => Backend::Vm(Box::new(Firecracker::open(cache, run_dir).await?)),
        })
    }

    /// Whether a sandbox made for the default limits can be given these.
    pub fn default_fits(&self, limits: &Limits) -> bool {
        match self {
            Backend::Container(_) => true,
            Backend::Vm(vms) => vms.shape(limits) == vms.shape(&Limits::default()),
        }
    }

    /// Refuses limits that the caller named and this host cannot enforce.
    pub fn check(&self, limits: &Limits) -> Result<(), Obstacle> {
        match self {
            Backend::Container(containers) => containers.check(limits),
            Backend::Vm(_) => Ok(()),
        }
    }

    pub async fn create(&self, limits: &Limits) -> Result<Sandbox> {
        let (agent, wall) = match self {
            Backend::Container(containers) => {
                containers.create().await.map(|(agent, container)| (agent, Wall::Container(container)))?
            }
            Backend::Vm(vms) => {
                vms.create(vms.shape(limits)).await.map(|(agent, vmm)| (agent, Wall::Vm(vmm)))?
            }
        };
        Ok(Sandbox { agent, wall: Some(wall), keepsakes: Vec::new() })
    }
}

impl Sandbox {
    fn wall(&self) -> &Wall {
        self.wall.as_ref().expect("only dropping takes the wall")
    }

    pub fn tier(&self) -> Tier {
        match self.wall() {
            Wall::Container(_) => Tier::Container,
            Wall::Vm(_) => Tier::Vm,
        }
    }

    pub fn hold_until_destroyed(&mut self, permit: tokio::sync::OwnedSemaphorePermit) {
        self.keepsakes.push(permit);
    }

    /// The names of the controls that hold for this sandbox.
    pub fn enforced(&self) -> Vec<&'static str> {
        match self.wall() {
            Wall::Container(container) => container.enforced(),
            Wall::Vm(vmm) => vmm.enforced(),
        }
    }

    /// Sets the limits that the host enforces, and returns those for the agent.
    pub fn limit(&self, limits: &Limits) -> Result<GuestLimits> {
        match self.wall() {
            Wall::Container(container) => container.limit(limits),
            Wall::Vm(_) => Ok(limits.for_guest(None)),
        }
    }

    /// What the program gets, or in a microVM of the default size a little less than that.
    pub fn program_memory_mib(&self, limits: &Limits) -> u32 {
        limits.memory_mib.unwrap_or(match self.wall() {
            Wall::Container(container) => container.default_memory_mib(),
            Wall::Vm(vmm) => vmm.shape().spare_mib(),
        })
    }

    /// To be polled while a program runs. It ends only if the program must be killed for its memory.
    pub async fn out_of_memory(&self, limits: &GuestLimits) -> Result<()> {
        match self.wall() {
            Wall::Container(container) => container.out_of_memory(limits).await,
            Wall::Vm(_) => std::future::pending().await,
        }
    }

    /// Adds what the wall knows about a failure.
    pub fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        match self.wall() {
            Wall::Container(_) => error,
            Wall::Vm(vmm) => vmm.explain(error),
        }
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        let remains = (self.wall.take(), std::mem::take(&mut self.keepsakes));
        // A runtime that is shutting down drops the closure instead, which does the same at once.
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn_blocking(move || drop(remains));
        }
    }
}
