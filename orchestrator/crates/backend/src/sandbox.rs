//! One running sandbox, of any backend.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use flashpan_confine::cgroup::ControlGroup;
use flashpan_host::HostError;
use flashpan_host::gateway::Gateway;
use flashpan_host::store::disk_reserve::free_bytes;
use flashpan_protocol::GuestLimits;
use flashpan_types::policy::{Limits, NetworkPolicy, Tier};

use crate::agent::AgentClient;
use crate::capabilities::Capabilities;
use crate::checkpoint::{CheckpointInfo, Keep};
use crate::container::Container;
#[cfg(feature = "fake")]
use crate::fake::FakeIsolation;
use crate::file_archive;
use crate::firecracker::{self, Vmm};
use crate::oci::OciContainer;
use crate::process::ProcessSandbox;

/// A `TeardownGuard` is any value that must not be dropped until a sandbox has been destroyed.
pub type TeardownGuard = Arc<dyn std::fmt::Debug + Send + Sync>;

/// A `Sandbox` is a connected agent and the isolation around it. Dropping it destroys it, off the caller's thread.
#[derive(Debug)]
pub struct Sandbox {
    pub agent: AgentClient,
    /// It is `None` only while the sandbox is being dropped.
    isolation: Option<Isolation>,
    tier: Tier,
    capabilities: Capabilities,
    image_memory_mib: u32,
    /// They are released after the isolation, so that whatever counts sandboxes counts dying ones too.
    guards: Vec<TeardownGuard>,
}

/// `Isolation` owns the host's resources for one sandbox. Dropping it blocks until they are gone.
#[derive(Debug)]
pub(crate) enum Isolation {
    Process(ProcessSandbox),
    Container(Container),
    Oci(OciContainer),
    MicroVm(Box<Vmm>),
    #[cfg(feature = "fake")]
    Fake(FakeIsolation),
}

const ONLY_DROP_TAKES: &str = "only dropping a sandbox takes its isolation";

impl Sandbox {
    /// Joins an agent to its isolation. `image_memory_mib` is the image's default memory limit.
    pub(crate) fn new(
        agent: AgentClient,
        isolation: Isolation,
        tier: Tier,
        capabilities: Capabilities,
        image_memory_mib: u32,
    ) -> Sandbox {
        Sandbox {
            agent,
            isolation: Some(isolation),
            tier,
            capabilities,
            image_memory_mib,
            guards: Vec::new(),
        }
    }

    /// Returns a sandbox with no isolation, for a test that plays the other end of `agent` itself.
    #[cfg(feature = "fake")]
    pub fn with_agent(agent: AgentClient) -> Sandbox {
        let isolation = Isolation::Fake(FakeIsolation::unattached());
        let memory_mib = flashpan_types::policy::DEFAULT_MEMORY_MIB;
        Sandbox::new(agent, isolation, Tier::None, Capabilities::NO_ISOLATION, memory_mib)
    }

    fn isolation(&self) -> &Isolation {
        self.isolation.as_ref().expect(ONLY_DROP_TAKES)
    }

    /// Returns the tier, for reports. Decisions are made on [`Sandbox::capabilities`].
    pub fn tier(&self) -> Tier {
        self.tier
    }

    /// Returns what this sandbox's backend can do.
    pub fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    /// Keeps `guard` until the sandbox has been destroyed.
    pub fn hold_until_destroyed(&mut self, guard: TeardownGuard) {
        self.guards.push(guard);
    }

    /// Returns the names of the controls that the host enforces on this sandbox, whatever its policy.
    pub fn enforced(&self) -> Vec<&'static str> {
        match self.isolation() {
            Isolation::Process(process) => process.enforced(),
            Isolation::Container(container) => container.enforced(),
            Isolation::Oci(container) => container.enforced(),
            Isolation::MicroVm(vmm) => vmm.enforced(),
            #[cfg(feature = "fake")]
            Isolation::Fake(_) => Vec::new(),
        }
    }

    /// Does what the backend has put off until the next command.
    pub(crate) async fn before_command(&self) -> Result<()> {
        match self.isolation() {
            Isolation::MicroVm(vmm) => vmm.before_command(&self.agent).await,
            _ => Ok(()),
        }
    }

    /// Sets the limits that the host enforces, and returns the limits to give the agent.
    pub fn apply_limits(&self, limits: &Limits) -> Result<GuestLimits> {
        let guest_limits = limits.for_guest(self.default_memory_mib());
        match self.isolation() {
            Isolation::Process(process) => process.apply_limits(&guest_limits)?,
            Isolation::Container(container) => container.apply_limits(&guest_limits)?,
            Isolation::Oci(container) => container.apply_limits(&guest_limits)?,
            _ => {}
        }
        Ok(guest_limits)
    }

    /// Returns the memory limit of a program that names none. `None` means all that the guest can spare, which is what
    /// a microVM of the image's own size gives. One that was made larger for a compiler gives the image's default.
    fn default_memory_mib(&self) -> Option<u32> {
        match self.isolation() {
            Isolation::MicroVm(vmm) if vmm.machine().usable_memory_mib() < self.image_memory_mib => None,
            _ => Some(self.image_memory_mib),
        }
    }

    /// Returns the memory that a program gets under `limits`. In a microVM of the default size, that is a little less
    /// than the image's default.
    pub fn program_memory_mib(&self, limits: &Limits) -> u32 {
        let default_mib = match self.isolation() {
            Isolation::MicroVm(vmm) => self.image_memory_mib.min(vmm.machine().usable_memory_mib()),
            _ => self.image_memory_mib,
        };
        limits.memory_mib.unwrap_or(default_mib)
    }

    /// Returns the directory in which a program finds Flashpan's support files.
    pub fn support_dir(&self) -> String {
        match self.isolation() {
            Isolation::Process(process) => process.support_dir().display().to_string(),
            _ => flashpan_image::SUPPORT_DIR.into(),
        }
    }

    /// Returns whether a long-lived sandbox needs a gateway under these network rules, or why it cannot follow them.
    ///
    /// A microVM that has a network interface always needs one, and any other can never get one. A container can be
    /// given a gateway at any time.
    pub fn needs_gateway(&self, network: &NetworkPolicy) -> Result<bool, HostError> {
        let allows_hosts = !network.allow.is_empty();
        let Isolation::MicroVm(vmm) = self.isolation() else { return Ok(allows_hosts) };
        let has_interface = vmm.machine().has_network;
        if allows_hosts && !has_interface {
            let cure = "create it with some host allowed, or with `allow_internet_access` given";
            return Err(HostError::new("this microVM was made without a network interface", cure));
        }
        Ok(has_interface)
    }

    /// Opens the host's sockets that receive the sandbox's traffic. The sandbox's spec must have asked for a network.
    pub async fn open_gateway(&mut self) -> Result<Gateway> {
        let namespace = match self.isolation.as_mut().expect(ONLY_DROP_TAKES) {
            Isolation::Container(container) => container.network_namespace.try_clone()?,
            Isolation::Oci(container) => container.network_namespace.try_clone()?,
            Isolation::MicroVm(vmm) => {
                return vmm.take_gateway().context("this microVM has no network interface");
            }
            _ => bail!("this sandbox has no network of its own"),
        };
        tokio::task::spawn_blocking(move || Gateway::open(namespace.as_fd(), None)).await?
    }

    /// Watches a running program's memory, and returns only if the program must be killed for exceeding its limit.
    pub async fn out_of_memory(&self, limits: &GuestLimits) -> Result<()> {
        match self.isolation() {
            Isolation::Container(container) => container.out_of_memory(limits).await,
            _ => std::future::pending().await,
        }
    }

    /// Returns whether the kernel has killed part of the sandbox, perhaps the agent, because of the program's memory.
    pub fn was_oom_killed(&self) -> bool {
        matches!(self.isolation(), Isolation::Oci(container) if container.was_oom_killed())
    }

    /// Returns the host's count of the sandbox's CPU time, on a backend where the agent's own count is inflated.
    pub fn host_cpu_time(&self) -> Option<Duration> {
        match self.isolation() {
            Isolation::Oci(container) => container.host_cpu_time(),
            _ => None,
        }
    }

    /// Returns the cgroup that is charged for the sandbox's memory, if the host has cgroups.
    pub fn cgroup(&self) -> Option<&ControlGroup> {
        let cgroup = match self.isolation() {
            Isolation::Process(process) => &process.cgroup,
            Isolation::Container(container) => &container.cgroup,
            Isolation::Oci(container) => &container.cgroup,
            Isolation::MicroVm(vmm) => return vmm.cgroup(),
            #[cfg(feature = "fake")]
            Isolation::Fake(_) => return None,
        };
        cgroup.as_ref().map(|cgroup| &cgroup.0)
    }

    /// Returns the file system in the host's memory that has the sandbox's files, if its agent writes to that from
    /// outside of [`Sandbox::cgroup`].
    pub fn files_in_memory(&self) -> Option<BorrowedFd<'_>> {
        match self.isolation() {
            Isolation::Container(container) => Some(container.scratch()),
            _ => None,
        }
    }

    /// Returns whether the host's disk is so full that it may have failed writes that the program's limit allowed.
    pub fn is_host_disk_full(&self) -> bool {
        let free = match self.isolation() {
            Isolation::Process(process) => free_bytes(&process.support_dir()),
            Isolation::MicroVm(vmm) => vmm.free_disk_bytes(),
            _ => None,
        };
        free.is_some_and(|bytes| bytes < 1 << 20)
    }

    /// Adds to `error` what the backend knows about the failure, such as the end of a microVM's console.
    pub fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        match self.isolation() {
            Isolation::MicroVm(vmm) => vmm.explain(error),
            _ => error,
        }
    }

    /// Returns how much disk a checkpoint is known to need before it is written.
    pub fn checkpoint_size_mib(&self) -> u32 {
        match self.isolation() {
            Isolation::MicroVm(vmm) => vmm.machine().memory_mib,
            _ => 0,
        }
    }

    /// Suspends a long-lived sandbox that runs under `limits`, and writes its checkpoint to `dir`, which must be in the
    /// cache. Memory is kept only if the backend supports that.
    ///
    /// Whether or not this fails, the sandbox stays suspended until [`Sandbox::resume`].
    pub async fn checkpoint(&mut self, dir: &Path, keep: Keep, limits: &Limits) -> Result<CheckpointInfo> {
        match self.isolation.as_mut().expect(ONLY_DROP_TAKES) {
            Isolation::MicroVm(vmm) => {
                let compatibility_key =
                    firecracker::checkpoint::save(vmm, &mut self.agent, dir, keep.has_memory()).await?;
                Ok(CheckpointInfo { machine: Some(vmm.machine()), compatibility_key })
            }
            Isolation::Container(container) => {
                container.freeze(&self.agent).await?;
                file_archive::save(&self.agent, dir, limits.disk_bytes()).await?;
                Ok(CheckpointInfo::default())
            }
            Isolation::Process(_) | Isolation::Oci(_) => bail!("this sandbox cannot be checkpointed"),
            #[cfg(feature = "fake")]
            Isolation::Fake(fake) => fake.checkpoint(dir, keep).await,
        }
    }

    /// Lets the sandbox run on under `limits` after [`Sandbox::checkpoint`]. One that fails to is of no more use.
    pub async fn resume(&mut self, limits: &Limits) -> Result<()> {
        match self.isolation.as_mut().expect(ONLY_DROP_TAKES) {
            Isolation::MicroVm(vmm) => firecracker::checkpoint::resume(vmm, &mut self.agent).await,
            Isolation::Container(container) => container.thaw(&self.agent, limits).await,
            Isolation::Process(_) | Isolation::Oci(_) => Ok(()),
            #[cfg(feature = "fake")]
            Isolation::Fake(fake) => fake.resume().await,
        }
    }

    /// Finishes a restore without memory, by giving the sandbox the files of the checkpoint in `dir`. Call it once the
    /// network and the limits are in place. A microVM has had its disk from the start.
    pub async fn restore_files(&self, dir: &Path, limits: &GuestLimits) -> Result<()> {
        match self.isolation() {
            Isolation::Container(_) => file_archive::restore(&self.agent, dir, limits.disk_bytes).await,
            _ => Ok(()),
        }
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        #[cfg(feature = "fake")]
        if let Isolation::Fake(_) = self.isolation() {
            return;
        }
        let isolation = self.isolation.take();
        let guards = std::mem::take(&mut self.guards);
        // A tuple drops its fields in order.
        let remains = (isolation, guards);
        // A runtime that is shutting down drops the closure instead of running it, which has the same effect.
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn_blocking(move || drop(remains));
        }
    }
}
