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
pub type TeardownGuard = Arc<dyn std::fmt::Debug + Send + Sync>;

/// A clean sandbox that has run nothing. Dropping it destroys it, off the caller's thread.
#[derive(Debug)]
pub struct Sandbox {
    pub agent: Agent,
    wall: Option<Isolation>,
    image_memory_mib: u32,
    /// Released once the wall is gone, so that whatever counts sandboxes counts dying ones too.
    keepsakes: Vec<TeardownGuard>,
}

#[derive(Debug)]
pub(super) enum Isolation {
    Process(Supervised),
    Container(Container),
    Oci(OciContainer),
    Vm(Box<Vmm>),
    #[cfg(feature = "fake")]
    StandIn,
}

impl Sandbox {
    pub(super) fn new(agent: Agent, wall: Isolation, image_memory_mib: u32) -> Sandbox {
        Sandbox { agent, wall: Some(wall), image_memory_mib, keepsakes: Vec::new() }
    }

    /// With no wall, for a test that plays the agent.
    #[cfg(feature = "fake")]
    pub fn stand_in(agent: Agent) -> Sandbox {
        Sandbox::new(agent, Isolation::StandIn, flashpan_types::policy::DEFAULT_MEMORY_MIB)
    }

    fn wall(&self) -> &Isolation {
        self.wall.as_ref().expect("only dropping takes the wall")
    }

    pub fn tier(&self) -> Tier {
        match self.wall() {
            Isolation::Process(supervised) => supervised.tier(),
            Isolation::Container(_) | Isolation::Oci(_) => Tier::Container,
            Isolation::Vm(_) => Tier::Vm,
            #[cfg(feature = "fake")]
            Isolation::StandIn => Tier::None,
        }
    }

    pub fn hold_until_destroyed(&mut self, keepsake: TeardownGuard) {
        self.keepsakes.push(keepsake);
    }

    /// The names of the controls that the host holds this sandbox to, whatever its policy.
    pub fn enforced(&self) -> Vec<&'static str> {
        match self.wall() {
            Isolation::Process(supervised) => supervised.enforced(),
            Isolation::Container(container) => container.enforced(),
            Isolation::Oci(container) => container.enforced(),
            Isolation::Vm(vmm) => vmm.enforced(),
            #[cfg(feature = "fake")]
            Isolation::StandIn => Vec::new(),
        }
    }

    /// Sets the limits that the host enforces, and returns those for the agent.
    pub fn limit(&self, limits: &Limits) -> Result<GuestLimits> {
        let guest = limits.for_guest(self.default_memory_mib());
        match self.wall() {
            Isolation::Process(supervised) => {
                supervised.cgroup.iter().try_for_each(|lease| lease.limit(&guest))?
            }
            Isolation::Container(container) => container.limit(&guest)?,
            Isolation::Oci(container) => container.limit(&guest)?,
            _ => {}
        }
        Ok(guest)
    }

    /// `None` is all that a microVM of the image's own size can spare.
    fn default_memory_mib(&self) -> Option<u32> {
        match self.wall() {
            // It may have been made larger, for a compiler.
            Isolation::Vm(vmm) if vmm.shape().spare_mib() < self.image_memory_mib => None,
            _ => Some(self.image_memory_mib),
        }
    }

    /// What the program gets, or in a microVM of the default size a little less than that.
    pub fn program_memory_mib(&self, limits: &Limits) -> u32 {
        let spare = if let Isolation::Vm(vmm) = self.wall() { vmm.shape().spare_mib() } else { u32::MAX };
        limits.memory_mib.unwrap_or(self.image_memory_mib.min(spare))
    }

    /// Where a program finds Flashpan's own files.
    pub fn support_dir(&self) -> String {
        match self.wall() {
            Isolation::Process(supervised) => supervised.support_dir().display().to_string(),
            _ => flashpan_image::SUPPORT.into(),
        }
    }

    /// Leads the sandbox's traffic to sockets of the host's. It must have been ordered with a network.
    pub async fn open_gateway(&mut self) -> Result<Gateway> {
        let namespace = match self.wall.as_mut() {
            Some(Isolation::Container(container)) => container.network.try_clone()?,
            Some(Isolation::Oci(container)) => container.network.try_clone()?,
            Some(Isolation::Vm(vmm)) => {
                return vmm.take_gateway().context("this microVM has no network interface");
            }
            _ => bail!("this sandbox has no network of its own"),
        };
        tokio::task::spawn_blocking(move || Gateway::open(namespace.as_fd(), None)).await?
    }

    /// To be polled while a program runs. It ends only if the program must be killed for its memory.
    pub async fn out_of_memory(&self, limits: &GuestLimits) -> Result<()> {
        match self.wall() {
            Isolation::Container(container) => container.out_of_memory(limits).await,
            _ => std::future::pending().await,
        }
    }

    /// Whether the kernel killed part of the sandbox, perhaps the agent, for the program's memory.
    pub fn died_of_memory(&self) -> bool {
        matches!(self.wall(), Isolation::Oci(container) if container.died_of_memory())
    }

    /// The host's count of the CPU time that the sandbox has used under its quota, where the agent's own is inflated.
    pub fn hosts_cpu(&self) -> Option<Duration> {
        if let Isolation::Oci(container) = self.wall() { container.hosts_cpu() } else { None }
    }

    fn cgroup(&self) -> Option<&Group> {
        let lease = match self.wall() {
            Isolation::Container(container) => &container.cgroup,
            Isolation::Oci(container) => &container.cgroup,
            _ => &None,
        };
        lease.as_ref().map(|lease| &lease.0)
    }

    /// The group that is charged for the sandbox's memory.
    pub fn account(&self) -> Option<&Group> {
        match self.wall() {
            Isolation::Process(supervised) => supervised.cgroup.as_ref().map(|lease| &lease.0),
            Isolation::Vm(vmm) => vmm.cgroup(),
            _ => self.cgroup(),
        }
    }

    /// Whether the host's disk may have failed the program's writes, short of its own limit.
    pub fn is_starved_of_disk(&self) -> bool {
        match self.wall() {
            Isolation::Process(supervised) => free_bytes(&supervised.support_dir()),
            Isolation::Vm(vmm) => vmm.free_bytes(),
            _ => None,
        }
        .is_some_and(|bytes| bytes < 1 << 20)
    }

    /// A runtime's cgroup holds the agent too.
    fn freezer(&self) -> Option<&Group> {
        self.cgroup().filter(|group| group.can_freeze() && matches!(self.wall(), Isolation::Container(_)))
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
        let Some(Isolation::Vm(vmm)) = &mut self.wall else { return None };
        Some((vmm, &mut self.agent))
    }

    pub fn of_microvm((agent, vmm): (Agent, Vmm), image_memory_mib: u32) -> Sandbox {
        Sandbox::new(agent, Isolation::Vm(Box::new(vmm)), image_memory_mib)
    }

    /// Adds what the wall knows about a failure.
    pub fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        match self.wall() {
            Isolation::Vm(vmm) => vmm.explain(error),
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
