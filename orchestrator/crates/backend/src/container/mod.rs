//! The `container` tier: the host makes the cgroup, and a launcher forks the rest.

mod allowance;
mod launcher;

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use flashpan_confine::idmap::IdMap;
use flashpan_host::cgroups::Lease;
use flashpan_host::helper::{self, IDS};
use flashpan_host::store::run_dir::RunDir;
use flashpan_host::{label, scaled_timeout};
use flashpan_image::Image;
use flashpan_protocol::GuestLimits;
use rustix::event::{PollFd, PollFlags};
use rustix::process::Signal;

use self::launcher::Launcher;
use super::SandboxSpec;
use super::agent::Agent;

#[derive(Debug)]
pub struct Containers {
    pub image: Image,
    /// The usual one, and the one for traced runs and long-lived sandboxes.
    launchers: [Mutex<Option<Arc<Launcher>>>; 2],
    pub run_dir: Arc<RunDir>,
}

/// Dropping it blocks until all of it has gone; the fields are in the order that they must go in.
#[derive(Debug)]
pub struct Container {
    agent: OwnedFd,
    scratch: OwnedFd,
    pub network: OwnedFd,
    pub cgroup: Option<Lease>,
    /// A cell's files are its own memory, so then the limits stay as they are set.
    has_cells: bool,
    /// Following its files for hours would cost too much, so it has room for them all and the agent watches the rest.
    is_resident: bool,
    limits: Mutex<Option<GuestLimits>>,
    _launcher: Arc<Launcher>,
    pub backend: Arc<Containers>,
}

impl Containers {
    pub fn new(image: Image, run_dir: Arc<RunDir>) -> Containers {
        Containers { image, launchers: Default::default(), run_dir }
    }

    pub async fn create(self: &Arc<Self>, order: &SandboxSpec) -> Result<(Agent, Container)> {
        let (backend, order) = (Arc::clone(self), order.clone());
        // A failure retires the launcher, so the second try has a new one.
        Agent::launch(move || backend.launch(&order).or_else(|_| backend.launch(&order))).await
    }

    fn launch(self: &Arc<Self>, order: &SandboxSpec) -> Result<(UnixStream, Container)> {
        // A step of a build may run `sudo` too.
        let launcher =
            self.launcher(order.is_unfiltered() || (self.image.guest.is_build && *IDS != IdMap::Single))?;
        let cgroup = self.run_dir.lease_cgroup("container")?;
        let (ours, theirs) = UnixStream::pair()?;
        let [agent, scratch, network] =
            launcher.launch(theirs.as_fd(), cgroup.as_ref().map(|lease| &lease.0), order.cells)?;
        Ok((
            ours,
            Container {
                agent,
                scratch,
                network,
                cgroup,
                has_cells: order.cells,
                is_resident: order.resident,
                limits: Mutex::default(),
                _launcher: launcher,
                backend: Arc::clone(self),
            },
        ))
    }

    /// The current launcher. One that is retired lives on until its last container has gone.
    fn launcher(&self, unfiltered: bool) -> Result<Arc<Launcher>> {
        let mut current =
            self.launchers[usize::from(unfiltered)].lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(launcher) = current.as_ref().filter(|launcher| !launcher.is_retired()) {
            return Ok(Arc::clone(launcher));
        }
        // The likeliest cause has a cure to name.
        let started = Launcher::start(&self.image, !unfiltered)
            .map_err(|error| helper::check_namespaces().err().unwrap_or(error))?;
        Ok(Arc::clone(current.insert(Arc::new(started))))
    }
}

impl Container {
    pub fn enforced(&self) -> Vec<&'static str> {
        let mut controls = vec!["namespaces", "seccomp", "no_new_privs"];
        controls.push(if *IDS == IdMap::Single { "single_uid" } else { "uid_range" });
        controls.extend(Lease::controls(self.cgroup.as_ref()));
        controls.extend(self.backend.image.guest.label.as_ref().map(label::name));
        controls
    }

    /// The files that a compiler wrote are charged to the cgroup, and are not the program's memory.
    pub fn limit(&self, limits: &GuestLimits) -> Result<()> {
        let Some(lease) = &self.cgroup else { return Ok(()) };
        let before = self.limits.lock().unwrap_or_else(PoisonError::into_inner).replace(*limits);
        if self.has_cells && before == Some(*limits) {
            return Ok(());
        }
        let has_run = before.is_some() && !self.has_cells;
        let files = if has_run { allowance::charged(&lease.0, self.scratch.as_fd())? } else { 0 };
        let files = if self.is_resident { limits.disk_bytes } else { files };
        lease.limit(&GuestLimits { memory_bytes: limits.memory_bytes.map(|bytes| bytes + files), ..*limits })
    }

    pub async fn out_of_memory(&self, limits: &GuestLimits) -> Result<()> {
        match (&self.cgroup, limits.memory_bytes) {
            (Some(Lease(group)), Some(memory)) if !self.has_cells => {
                allowance::follow(group, self.scratch.as_fd(), memory, limits.disk_bytes).await
            }
            _ => std::future::pending().await,
        }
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
        }
    }
}
