//! The `container` tier: the host makes the cgroup, and a launcher forks the rest.

mod allowance;
mod launcher;

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use flashpan_confine::idmap::IdMap;
use flashpan_protocol::GuestLimits;
use rustix::event::{PollFd, PollFlags};
use rustix::process::Signal;

use self::launcher::Launcher;
use super::agent::Agent;
use crate::host::cgroups::Lease;
use crate::host::helper::{self, IDS};
use crate::host::{Obstacle, patience};
use crate::image::Image;
use crate::policy::Limits;
use crate::store::cache::Cache;
use crate::store::run_dir::RunDir;

#[derive(Debug)]
pub struct Containers {
    image: Image,
    launcher: Mutex<Option<Arc<Launcher>>>,
    made: AtomicU64,
    run_dir: Arc<RunDir>,
}

/// Dropping it blocks until all of it has gone; the fields are in the order that they must go in.
#[derive(Debug)]
pub struct Container {
    agent: OwnedFd,
    scratch: OwnedFd,
    cgroup: Option<Lease>,
    _launcher: Arc<Launcher>,
    backend: Arc<Containers>,
}

impl Containers {
    pub async fn open(cache: &Cache, run_dir: Arc<RunDir>) -> Result<Containers> {
        Ok(Containers {
            image: Image::base(cache).await?,
            launcher: Mutex::default(),
            made: 0.into(),
            run_dir,
        })
    }

    pub fn check(&self, limits: &Limits) -> Result<(), Obstacle> {
        let cause = "`limits.cpus` cannot be enforced, since this server has no cpu cgroup controller";
        match &self.run_dir.cgroups {
            _ if !limits.cpus_requested => Ok(()),
            Ok(cgroups) if cgroups.top.limits_cpu() => Ok(()),
            Ok(_) => Err(Obstacle::new(cause, "leave it out, or delegate that controller to the server")),
            Err(obstacle) => Err(Obstacle::new(cause, format!("leave it out, or {}", obstacle.cure))),
        }
    }

    pub async fn create(self: &Arc<Self>) -> Result<(Agent, Container)> {
        let backend = Arc::clone(self);
        // A failure retires the launcher, so the second try has a new one.
        let launch = move || backend.launch().or_else(|_| backend.launch());
        let (socket, container) = tokio::task::spawn_blocking(launch).await??;
        socket.set_nonblocking(true)?;
        Ok((Agent::new(tokio::net::UnixStream::from_std(socket)?), container))
    }

    fn launch(self: &Arc<Self>) -> Result<(UnixStream, Container)> {
        let launcher = self.launcher()?;
        let name = format!("container-{}", self.made.fetch_add(1, Ordering::Relaxed));
        let cgroup = self.run_dir.cgroups.as_ref().ok().map(|cgroups| cgroups.lease(&name)).transpose()?;
        let (ours, theirs) = UnixStream::pair()?;
        let [agent, scratch] = launcher.launch(theirs.as_fd(), cgroup.as_ref().map(|lease| &lease.0))?;
        Ok((ours, Container { agent, scratch, cgroup, _launcher: launcher, backend: Arc::clone(self) }))
    }

    /// The current launcher. One that is retired lives on until its last container has gone.
    fn launcher(&self) -> Result<Arc<Launcher>> {
        let mut current = self.launcher.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(launcher) = current.as_ref().filter(|launcher| !launcher.is_retired()) {
            return Ok(Arc::clone(launcher));
        }
        // The likeliest cause has a cure to name.
        let started = Launcher::start(&self.image)
            .map_err(|error| helper::check_namespaces().err().unwrap_or(error))?;
        Ok(Arc::clone(current.insert(Arc::new(started))))
    }
}

impl Container {
    pub fn enforced(&self) -> Vec<&'static str> {
        let mut controls = vec!["namespaces", "seccomp", "no_new_privs"];
        controls.push(if *IDS == IdMap::Single { "single_uid" } else { "uid_range" });
        controls.extend_from_slice(match &self.cgroup {
            Some(lease) if lease.0.limits_cpu() => &["cgroup", "cpu_quota"],
            Some(_) => &["cgroup"],
            None => &["rlimits", "memory_watchdog"],
        });
        controls.push("no_network");
        controls
    }

    pub fn default_memory_mib(&self) -> u32 {
        self.backend.image.memory_mib
    }

    pub fn limit(&self, limits: &Limits) -> Result<GuestLimits> {
        let guest = limits.for_guest(Some(self.default_memory_mib()));
        if let (Some(Lease(group)), Some(memory)) = (&self.cgroup, guest.memory_bytes) {
            group.set_memory(memory)?;
            group.set_processes(guest.processes)?;
            group.set_cpus(guest.cpus)?;
        }
        Ok(guest)
    }

    pub async fn out_of_memory(&self, limits: &GuestLimits) -> Result<()> {
        match (&self.cgroup, limits.memory_bytes) {
            (Some(Lease(group)), Some(memory)) => {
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
        let limit = patience(30).try_into().ok();
        let mut ended = [PollFd::new(&self.agent, PollFlags::IN)];
        if rustix::io::retry_on_intr(|| rustix::event::poll(&mut ended, limit.as_ref())) != Ok(1) {
            tracing::warn!("a container has been killed but has not ended");
        }
    }
}
