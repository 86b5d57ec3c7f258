//! The host's side of a launcher, which is the process that containers are forked from. It has Python loaded.

use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use flashpan_confine::idmap::IdMap;
use flashpan_confine::ipc::IpcSocket;
use flashpan_host::helper::{Helper, IMAGE_ID_MAP};
use flashpan_host::process::ChildProcess;
use flashpan_host::shortage::FlatError;
use flashpan_host::tenant::TenantResources;
use flashpan_host::{last_lines, scaled_timeout};
use flashpan_image::Image;
use flashpan_protocol::{LaunchRequest, LaunchResult, LauncherConfig};
use rustix::net::sockopt::{Timeout, set_socket_timeout};

use super::cgroup_pool::CgroupFiles;

/// Forks share their parent's address layout and hash secret, so no parent serves for long.
const LIFETIME: Duration = Duration::from_secs(3600);

/// A `Launcher` is a running launcher process.
#[derive(Debug)]
pub struct Launcher {
    process: ChildProcess,
    started: Instant,
    failed: AtomicBool,
}

/// `Seccomp` says whether a launcher installs the default filter, which all its containers then inherit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Seccomp {
    Filtered,
    Unfiltered,
}

/// `Launched` holds the descriptors of a container that has started.
#[derive(Debug)]
pub struct Launched {
    /// A pidfd of the agent.
    pub agent: OwnedFd,
    /// The file system that holds all that the container writes.
    pub scratch: OwnedFd,
    pub network_namespace: OwnedFd,
}

impl Launched {
    fn from_descriptors(descriptors: Vec<OwnedFd>) -> Result<Launched> {
        let Ok([agent, scratch, network_namespace]) = <[OwnedFd; 3]>::try_from(descriptors) else {
            bail!("its handles are missing")
        };
        Ok(Launched { agent, scratch, network_namespace })
    }
}

impl Launcher {
    /// Starts a launcher for `image`, and blocks until it is ready.
    pub fn start(image: &Image, seccomp: Seccomp, resources: &TenantResources) -> Result<Launcher> {
        let (stderr_reader, stderr) = std::io::pipe()?;
        let mut helper = Helper::new("launcher")?;
        helper.confinement.cgroup = resources.helper_join_files()?;
        helper.command.stderr(stderr);
        let process = resources.start_container_helper(helper, &image.tree())?;

        let socket = process.ipc_socket()?;
        set_socket_timeout(socket, Timeout::Send, Some(scaled_timeout(30)))?;
        let config = LauncherConfig {
            tree: image.tree(),
            single_id: *IMAGE_ID_MAP == IdMap::Single,
            inherits_filter: seccomp == Seccomp::Filtered,
            guest: image.guest.clone(),
        };
        if let Err(error) = socket.send(&config, &[]).and_then(|()| socket.receive::<()>()) {
            drop(process);
            let mut text = Vec::new();
            stderr_reader.take(8192).read_to_end(&mut text)?;
            let message =
                format!("the container launcher did not start ({error}): {}", last_lines(&text, 10));
            bail!(FlatError::from_other_process(message));
        }
        Ok(Launcher { process, started: Instant::now(), failed: false.into() })
    }

    /// Returns whether the launcher has failed or grown too old to start more containers.
    pub fn is_retired(&self) -> bool {
        self.failed.load(Ordering::Relaxed) || self.started.elapsed() > LIFETIME
    }

    /// Starts a container in this `cgroup`, whose agent serves `socket`. It blocks until the container is ready.
    pub fn launch(
        &self,
        socket: BorrowedFd<'_>,
        cgroup: Option<&CgroupFiles>,
        cells: bool,
    ) -> Result<Launched> {
        let reopen = cgroup.is_some_and(|files| files.must_reopen);
        let (reply, theirs) = IpcSocket::pair()?;
        set_socket_timeout(&reply, Timeout::Recv, Some(scaled_timeout(30)))?;

        let mut descriptors = vec![theirs.as_fd(), socket];
        descriptors.extend(cgroup.into_iter().flat_map(CgroupFiles::descriptors));
        let sent = self
            .process
            .ipc_socket()?
            .send(&LaunchRequest { cgroup: cgroup.is_some(), reopen, cells }, &descriptors);
        drop(theirs);

        match sent.and_then(|()| reply.receive::<LaunchResult>()) {
            Ok((Ok(()), handles)) => Launched::from_descriptors(handles),
            Ok((Err(message), _)) => Err(FlatError::from_other_process(message).into()),
            Err(error) => Err(anyhow!(error)),
        }
        .inspect_err(|_| self.failed.store(true, Ordering::Relaxed))
        .context("a container did not start")
    }
}
