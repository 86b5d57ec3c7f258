//! Starting, limiting, freezing and destroying containers.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use flashpan_confine::cgroup::ControlGroup;
use flashpan_confine::idmap::IdMap;
use flashpan_host::cgroups::SandboxCgroup;
use flashpan_host::helper::{self, IMAGE_ID_MAP};
use flashpan_host::tenant::TenantResources;
use flashpan_host::{label, lock, scaled_timeout};
use flashpan_image::Image;
use flashpan_protocol::long_lived::LongLivedRequest;
use flashpan_protocol::{GuestLimits, Reply, Request};
use flashpan_types::policy::Limits;
use rustix::event::{PollFd, PollFlags};
use rustix::process::Signal;
use tokio::time::timeout;

use super::cgroup_pool::{CgroupFiles, CgroupPool};
use super::launcher::{Launched, Launcher, Seccomp};
use super::memory_limit;
use crate::agent::AgentClient;
use crate::spec::SandboxSpec;

/// A `ContainerBackend` starts one tenant's containers of one image.
#[derive(Debug)]
pub struct ContainerBackend {
    pub image: Image,
    filtered_launcher: Mutex<Option<Arc<Launcher>>>,
    unfiltered_launcher: Mutex<Option<Arc<Launcher>>>,
    spare_cgroups: CgroupPool,
    pub resources: Arc<TenantResources>,
}

/// A `Container` owns one container's processes, files and cgroup. Dropping it blocks until all of it has gone; the
/// fields are in the order that they must be dropped in.
#[derive(Debug)]
pub struct Container {
    /// A pidfd of the agent, which is the container's init.
    agent: OwnedFd,
    /// The tmpfs that holds all that the container writes.
    scratch: OwnedFd,
    pub network_namespace: OwnedFd,
    pub cgroup: Option<SandboxCgroup>,
    /// These are kept only if the cgroup may serve another container afterwards.
    cgroup_files: Option<CgroupFiles>,
    /// A cell's files count as its memory, so with cells the limits stay as they are set.
    has_cells: bool,
    /// Following a long-lived container's files for hours would cost too much. Its cgroup has room for a full disk, and
    /// the agent watches the memory of its processes.
    is_long_lived: bool,
    limits: Mutex<Option<GuestLimits>>,
    _launcher: Arc<Launcher>,
    pub backend: Arc<ContainerBackend>,
}

impl ContainerBackend {
    /// Returns a backend whose launchers start when they are first needed.
    pub fn new(image: Image, resources: Arc<TenantResources>) -> ContainerBackend {
        ContainerBackend {
            image,
            filtered_launcher: Mutex::default(),
            unfiltered_launcher: Mutex::default(),
            spare_cgroups: CgroupPool::default(),
            resources,
        }
    }

    /// Starts a container, and connects to its agent.
    pub async fn create(self: &Arc<Self>, spec: &SandboxSpec) -> Result<(AgentClient, Container)> {
        let backend = Arc::clone(self);
        let spec = spec.clone();
        // A failure retires the launcher, so the second try has a new one.
        AgentClient::launch(move || backend.launch(&spec).or_else(|_| backend.launch(&spec))).await
    }

    fn launch(self: &Arc<Self>, spec: &SandboxSpec) -> Result<(UnixStream, Container)> {
        // A container that inherited the default filter could neither trace refused calls nor run `sudo`, which
        // long-lived sandboxes and build steps may.
        let may_run_sudo = spec.long_lived || (self.image.guest.is_build && *IMAGE_ID_MAP != IdMap::Single);
        let seccomp = if spec.trace || may_run_sudo { Seccomp::Unfiltered } else { Seccomp::Filtered };
        let launcher = self.launcher(seccomp)?;
        // Only a single run is over so soon that the cost of its cgroup matters.
        let is_single_run = !spec.long_lived && !spec.cells;
        let spare = if is_single_run { self.spare_cgroups.take() } else { None };
        let (cgroup, cgroup_files) = match spare {
            Some(spare) => Some(spare),
            None => self.create_cgroup()?,
        }
        .unzip();
        let (ours, theirs) = UnixStream::pair()?;
        let Launched { agent, scratch, network_namespace } =
            launcher.launch(theirs.as_fd(), cgroup_files.as_ref(), spec.cells)?;
        Ok((
            ours,
            Container {
                agent,
                scratch,
                network_namespace,
                cgroup,
                cgroup_files: cgroup_files.filter(|_| is_single_run),
                has_cells: spec.cells,
                is_long_lived: spec.long_lived,
                limits: Mutex::default(),
                _launcher: launcher,
                backend: Arc::clone(self),
            },
        ))
    }

    /// Returns a new cgroup with its open files, or `None` if this process has no cgroups.
    fn create_cgroup(&self) -> Result<Option<(SandboxCgroup, CgroupFiles)>> {
        let Some(cgroup) = self.resources.create_cgroup("container")? else { return Ok(None) };
        let files = CgroupFiles::open(&cgroup.0)?;
        Ok(Some((cgroup, files)))
    }

    /// Returns the current launcher, starting one if needed. A retired launcher lives on until its last container has
    /// gone.
    fn launcher(&self, seccomp: Seccomp) -> Result<Arc<Launcher>> {
        let mut current = lock(match seccomp {
            Seccomp::Filtered => &self.filtered_launcher,
            Seccomp::Unfiltered => &self.unfiltered_launcher,
        });
        if let Some(launcher) = current.as_ref().filter(|launcher| !launcher.is_retired()) {
            return Ok(Arc::clone(launcher));
        }
        // The likeliest cause of a failure is that user namespaces are forbidden, and that error names its cure.
        let started = Launcher::start(&self.image, seccomp, &self.resources)
            .map_err(|error| helper::check_namespaces().err().unwrap_or(error))?;
        Ok(Arc::clone(current.insert(Arc::new(started))))
    }
}

impl Container {
    /// Returns the names of the controls that the host enforces.
    pub fn enforced(&self) -> Vec<&'static str> {
        let mut controls = vec!["namespaces", "seccomp", "no_new_privs"];
        controls.push(if *IMAGE_ID_MAP == IdMap::Single { "single_uid" } else { "uid_range" });
        controls.extend(SandboxCgroup::enforced_controls(self.cgroup.as_ref()));
        controls.extend(self.backend.image.guest.label.as_ref().map(label::name));
        controls
    }

    /// Sets the cgroup's limits. The files that a compiler wrote are charged to the cgroup, but are not the program's
    /// memory, so they are added to the limit.
    pub fn apply_limits(&self, limits: &GuestLimits) -> Result<()> {
        let Some(cgroup) = &self.cgroup else { return Ok(()) };
        let before = lock(&self.limits).replace(*limits);
        if self.has_cells && before == Some(*limits) {
            return Ok(());
        }
        let has_run = before.is_some() && !self.has_cells;
        let files =
            if has_run { memory_limit::charged_for_files(&cgroup.0, self.scratch.as_fd())? } else { 0 };
        let files = if self.is_long_lived { limits.disk_bytes } else { files };
        cgroup.set_limits(&GuestLimits {
            memory_bytes: limits.memory_bytes.map(|bytes| bytes + files),
            ..*limits
        })
    }

    /// Keeps the memory limit in step with the container's files, and returns only if the program exceeds it.
    pub async fn out_of_memory(&self, limits: &GuestLimits) -> Result<()> {
        match (&self.cgroup, limits.memory_bytes) {
            (Some(SandboxCgroup(group)), Some(memory)) if !self.has_cells => {
                memory_limit::follow_files(group, self.scratch.as_fd(), memory, limits.disk_bytes).await
            }
            _ => std::future::pending().await,
        }
    }

    /// Returns the tmpfs that holds all that the container writes.
    pub fn scratch(&self) -> BorrowedFd<'_> {
        self.scratch.as_fd()
    }

    fn group(&self) -> Option<&ControlGroup> {
        self.cgroup.as_ref().map(|cgroup| &cgroup.0)
    }

    fn freezer(&self) -> Option<&ControlGroup> {
        self.group().filter(|group| group.can_freeze())
    }

    /// Suspends the container's processes, though not its agent. Without a cgroup freezer the agent stops them with a
    /// signal. They could undo that, so they also lose nearly all of their CPU.
    pub async fn freeze(&self, agent: &AgentClient) -> Result<()> {
        let mut channel =
            agent.open(Request::LongLived(LongLivedRequest::Freeze { stop: self.freezer().is_none() }));
        timeout(scaled_timeout(30), channel.expect(&Reply::Done)).await.context("freezing the sandbox")??;
        match (self.freezer(), self.group()) {
            (Some(freezer), _) => freezer.set_frozen(true),
            (None, Some(group)) => group.set_cpus(0.01),
            (None, None) => Ok(()),
        }
    }

    /// Lets the container's processes run again under `limits`.
    pub async fn thaw(&self, agent: &AgentClient, limits: &Limits) -> Result<()> {
        if let Some(freezer) = self.freezer() {
            freezer.set_frozen(false)?;
        }
        if let Some(group) = self.group() {
            group.set_cpus(limits.cpus)?;
        }
        let mut channel = agent.open(Request::LongLived(LongLivedRequest::Thaw));
        timeout(scaled_timeout(30), channel.expect(&Reply::Done)).await.context("thawing the sandbox")?
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        // A PID namespace's init is the last of its processes to go. It may have gone already.
        let _ = rustix::process::pidfd_send_signal(&self.agent, Signal::KILL);
        let limit = scaled_timeout(30).try_into().ok();
        let mut ended = [PollFd::new(&self.agent, PollFlags::IN)];
        if rustix::io::retry_on_intr(|| rustix::event::poll(&mut ended, limit.as_ref())) != Ok(1) {
            tracing::warn!("a container has been killed but has not ended");
        } else if let Some(files) = self.cgroup_files.take()
            && let Some(cgroup) = self.cgroup.take()
        {
            self.backend.spare_cgroups.put(cgroup, files);
        }
    }
}
