//! One sandbox, whichever wall it has.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use flashpan_confine::cgroup::Group;
use flashpan_host::gateway::Gateway;
use flashpan_host::store::room::free_bytes;
use flashpan_protocol::resident::Ask;
use flashpan_protocol::{GuestLimits, Reply, Request};
use flashpan_types::policy::{Limits, Tier};

use super::agent::Agent;
use super::container::Container;
use super::firecracker::Vmm;
use super::oci::OciContainer;
use super::process::Supervised;

/// Whatever is to last as long as a sandbox does.
pub type Keepsake = Arc<dyn std::fmt::Debug + Send + Sync>;

/// A clean sandbox that has run nothing. Dropping it destroys it, off the caller's thread.
#[derive(Debug)]
pub struct Sandbox {
    pub agent: Agent,
    wall: Option<Wall>,
    image_memory_mib: u32,
    /// Released once the wall is gone, so that whatever counts sandboxes counts dying ones too.
    keepsakes: Vec<Keepsake>,
}

#[derive(Debug)]
pub(super) enum Wall {
    Process(Supervised),
    Container(Container),
    Oci(OciContainer),
    Vm(Box<Vmm>),
    #[cfg(feature = "fake")]
    StandIn,
}

impl Sandbox {
    pub(super) fn new(agent: Agent, wall: Wall, image_memory_mib: u32) -> Sandbox {
        Sandbox { agent, wall: Some(wall), image_memory_mib, keepsakes: Vec::new() }
    }

    /// With no wall, for a test that plays the agent.
    #[cfg(feature = "fake")]
    pub fn stand_in(agent: Agent) -> Sandbox {
        Sandbox::new(agent, Wall::StandIn, flashpan_types::policy::DEFAULT_MEMORY_MIB)
    }

    fn wall(&self) -> &Wall {
        self.wall.as_ref().expect("only dropping takes the wall")
    }

    pub fn tier(&self) -> Tier {
        match self.wall() {
            Wall::Process(supervised) => supervised.tier(),
            Wall::Container(_) | Wall::Oci(_) => Tier::Container,
            Wall::Vm(_) => Tier::Vm,
            #[cfg(feature = "fake")]
            Wall::StandIn => Tier::None,
        }
    }

    pub fn hold_until_destroyed(&mut self, keepsake: Keepsake) {
        self.keepsakes.push(keepsake);
    }

    /// The names of the controls that the host holds this sandbox to, whatever its policy.
    pub fn enforced(&self) -> Vec<&'static str> {
        match self.wall() {
            Wall::Process(supervised) => supervised.enforced(),
            Wall::Container(container) => container.enforced(),
            Wall::Oci(container) => container.enforced(),
            Wall::Vm(vmm) => vmm.enforced(),
            #[cfg(feature = "fake")]
            Wall::StandIn => Vec::new(),
        }
    }

    /// Sets the limits that the host enforces, and returns those for the agent.
    pub fn limit(&self, limits: &Limits) -> Result<GuestLimits> {
        let guest = limits.for_guest(self.default_memory_mib());
        match self.wall() {
            Wall::Process(supervised) => {
                supervised.cgroup.iter().try_for_each(|lease| lease.limit(&guest))?
            }
            Wall::Container(container) => container.limit(&guest)?,
            Wall::Oci(container) => container.limit(&guest)?,
            _ => {}
        }
        Ok(guest)
    }

    /// `None` is all that a microVM of the image's own size can spare.
    fn default_memory_mib(&self) -> Option<u32> {
        match self.wall() {
            // It may have been made larger, for a compiler.
            Wall::Vm(vmm) if vmm.shape().spare_mib() < self.image_memory_mib => None,
            _ => Some(self.image_memory_mib),
        }
    }

    /// What the program gets, or in a microVM of the default size a little less than that.
    pub fn program_memory_mib(&self, limits: &Limits) -> u32 {
        let spare = if let Wall::Vm(vmm) = self.wall() { vmm.shape().spare_mib() } else { u32::MAX };
        limits.memory_mib.unwrap_or(self.image_memory_mib.min(spare))
    }

    /// Where a program finds Flashpan's own files.
    pub fn support_dir(&self) -> String {
        match self.wall() {
            Wall::Process(supervised) => supervised.support_dir().display().to_string(),
            _ => flashpan_image::SUPPORT.into(),
        }
    }

    /// Leads the sandbox's traffic to sockets of the host's. It must have been ordered with a network.
    pub async fn open_gateway(&mut self) -> Result<Gateway> {
        let namespace = match self.wall.as_mut() {
            Some(Wall::Container(container)) => container.network.try_clone()?,
            Some(Wall::Oci(container)) => container.network.try_clone()?,
            Some(Wall::Vm(vmm)) => {
                return vmm.take_gateway().context("this microVM has no network interface");
            }
            _ => bail!("this sandbox has no network of its own"),
        };
        tokio::task::spawn_blocking(move || Gateway::open(namespace.as_fd(), None)).await?
    }

    /// To be polled while a program runs. It ends only if the program must be killed for its memory.
    pub async fn out_of_memory(&self, limits: &GuestLimits) -> Result<()> {
        match self.wall() {
            Wall::Container(container) => container.out_of_memory(limits).await,
            _ => std::future::pending().await,
        }
    }

    /// Whether the kernel killed part of the sandbox, perhaps the agent, for the program's memory.
    pub fn died_of_memory(&self) -> bool {
        matches!(self.wall(), Wall::Oci(container) if container.died_of_memory())
    }

    /// The host's count of the CPU time that the sandbox has used under its quota, where the agent's own is inflated.
    pub fn hosts_cpu(&self) -> Option<Duration> {
        if let Wall::Oci(container) = self.wall() { container.hosts_cpu() } else { None }
    }

    fn cgroup(&self) -> Option<&Group> {
        let lease = match self.wall() {
            Wall::Container(container) => &container.cgroup,
            Wall::Oci(container) => &container.cgroup,
            _ => &None,
        };
        lease.as_ref().map(|lease| &lease.0)
    }

    /// The group that is charged for the sandbox's memory.
    pub fn account(&self) -> Option<&Group> {
        match self.wall() {
            Wall::Process(supervised) => supervised.cgroup.as_ref().map(|lease| &lease.0),
            Wall::Vm(vmm) => vmm.cgroup(),
            _ => self.cgroup(),
        }
    }

    /// Whether the host's disk may have failed the program's writes, short of its own limit.
    pub fn is_starved_of_disk(&self) -> bool {
        match self.wall() {
            Wall::Process(supervised) => free_bytes(&supervised.support_dir()),
            Wall::Vm(vmm) => vmm.free_bytes(),
            _ => None,
        }
        .is_some_and(|bytes| bytes < 1 << 20)
    }

    /// A runtime's cgroup holds the agent too.
    fn freezer(&self) -> Option<&Group> {
        self.cgroup().filter(|group| group.can_freeze() && matches!(self.wall(), Wall::Container(_)))
    }

    /// Holds a container's processes still. Without a freezer the agent stops them, which they could undo, so they also
    /// lose nearly all of their CPU.
    pub async fn freeze(&self) -> Result<()> {
        let ask = Ask::Freeze { stop: self.freezer().is_none() };
        self.agent.open(Request::Resident(ask)).expect(&Reply::Done).await?;
        match (self.freezer(), self.cgroup()) {
            (Some(group), _) => group.set_frozen(true),
            (None, group) => group.map_or(Ok(()), |group| group.set_cpus(0.01)),
        }
    }

    pub async fn thaw(&self, limits: &Limits) -> Result<()> {
        self.freezer().map(|group| group.set_frozen(false)).transpose()?;
        self.cgroup().map(|group| group.set_cpus(limits.cpus)).transpose()?;
        self.agent.open(Request::Resident(Ask::Thaw)).expect(&Reply::Done).await
    }

    pub fn microvm(&mut self) -> Option<(&mut Vmm, &mut Agent)> {
        let Some(Wall::Vm(vmm)) = &mut self.wall else { return None };
        Some((vmm, &mut self.agent))
    }

    pub fn of_microvm((agent, vmm): (Agent, Vmm), image_memory_mib: u32) -> Sandbox {
        Sandbox::new(agent, Wall::Vm(Box::new(vmm)), image_memory_mib)
    }

    /// Adds what the wall knows about a failure.
    pub fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        match self.wall() {
            Wall::Vm(vmm) => vmm.explain(error),
            _ => error,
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
