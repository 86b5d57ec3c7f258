//! The host's side of a launcher: the process, with a loaded Python, that containers are forked from.

use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use flashpan_confine::cgroup::Group;
use flashpan_confine::idmap::IdMap;
use flashpan_confine::tube::Tube;
use flashpan_host::helper::{Helper, IDS};
use flashpan_host::process::Process;
use flashpan_host::{last_lines, scaled_timeout};
use flashpan_image::Image;
use flashpan_protocol::{Launch, LaunchResult, LauncherConfig};
use rustix::net::sockopt::{Timeout, set_socket_timeout};

/// Forks share their parent's address layout and hash secret, so no parent serves for long.
const LIFETIME: Duration = Duration::from_secs(3600);

#[derive(Debug)]
pub struct Launcher {
    process: Process,
    started: Instant,
    failed: AtomicBool,
}

impl Launcher {
    pub fn start(image: &Image, filtered: bool) -> Result<Launcher> {
        let (complaints, stderr) = std::io::pipe()?;
        let mut helper = Helper::new("launcher")?;
        helper.ids = Some(*IDS);
        helper.command.stderr(stderr);
        let process = helper.start()?;

        let tube = process.tube()?;
        set_socket_timeout(tube, Timeout::Send, Some(scaled_timeout(30)))?;
        let config = LauncherConfig {
            tree: image.tree(),
            single_id: *IDS == IdMap::Single,
            filtered,
            guest: image.guest.clone(),
        };
        if let Err(error) = tube.send(&config, &[]).and_then(|()| tube.receive::<()>()) {
            drop(process);
            let mut text = Vec::new();
            complaints.take(8192).read_to_end(&mut text)?;
            bail!("the container launcher did not start ({error}): {}", last_lines(&text, 10));
        }
        Ok(Launcher { process, started: Instant::now(), failed: false.into() })
    }

    pub fn is_retired(&self) -> bool {
        self.failed.load(Ordering::Relaxed) || self.started.elapsed() > LIFETIME
    }

    /// Blocks until the container is ready. Returns a pidfd of its agent, its scratch file system and its
    /// network namespace.
    pub fn launch(&self, socket: BorrowedFd<'_>, group: Option<&Group>, cells: bool) -> Result<[OwnedFd; 3]> {
        let gauges = group.map(Group::gauges).transpose()?;
        let entrances = group.map(Group::entrances).transpose()?.unwrap_or_default();
        let reopen = group.map_or(Ok(false), Group::lend_entrances)?;
        let (reply, theirs) = Tube::pair()?;
        set_socket_timeout(&reply, Timeout::Recv, Some(scaled_timeout(30)))?;

        let mut descriptors = vec![theirs.as_fd(), socket];
        descriptors.extend(gauges.iter().flat_map(|gauges| gauges.descriptors()));
        descriptors.extend(entrances.iter().map(AsFd::as_fd));
        let sent =
            self.process.tube()?.send(&Launch { cgroup: group.is_some(), reopen, cells }, &descriptors);
        drop(theirs);

        match sent.and_then(|()| reply.receive::<LaunchResult>()) {
            Ok((Ok(()), handles)) => handles.try_into().map_err(|_| anyhow!("its handles are missing")),
            Ok((Err(message), _)) => Err(anyhow!(message)),
            Err(error) => Err(error.into()),
        }
        .inspect_err(|_| self.failed.store(true, Ordering::Relaxed))
        .context("a container did not start")
    }
}
