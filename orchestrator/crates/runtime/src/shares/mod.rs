//! Host paths in a sandbox: copied in before the program starts, and their changes copied back after it.

mod fetch;
mod send;

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use flashpan_backend::agent::Opener;
use flashpan_protocol::{Access, GuestPath, Restrictions};
use flashpan_types::policy::{Denial, InvalidRequest, RunSpec, Share, Syscalls, Tier, quote};
use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

/// A job's shares, opened.
#[derive(Debug, Default)]
pub struct Shares {
    copied: Vec<Opened>,
    lent: Vec<Opened>,
}

#[derive(Debug)]
struct Opened {
    share: Share,
    /// The directory or the file itself.
    top: File,
    /// Its path without links.
    real: PathBuf,
    /// What was copied in, which is all that the program can remove.
    sent: BTreeSet<GuestPath>,
}

impl Opened {
    fn new(share: &Share, guarded: &[PathBuf]) -> Result<Opened, InvalidRequest> {
        let (name, field) = (quote(&share.host.to_string_lossy()), Share::field(share.access));
        let forbidden = |problem: &str| {
            InvalidRequest::new(
                InvalidRequest::CEILING,
                format!("the share {name} exceeds the ceiling `ceilings.policy.{field}`: {problem}"),
            )
        };
        let open = || -> io::Result<(File, PathBuf)> {
            let flags = OFlags::PATH | OFlags::CLOEXEC;
            let mut above = share.roots.first().unwrap_or(&share.host);
            let mut top = File::from(rustix::fs::open(above, flags, Mode::empty())?);
            for path in share.roots.iter().chain([&share.host]) {
                let rest =
                    path.strip_prefix(std::mem::replace(&mut above, path)).map_err(io::Error::other)?;
                if !rest.as_os_str().is_empty() {
                    let beneath = ResolveFlags::BENEATH | ResolveFlags::NO_MAGICLINKS;
                    top = rustix::fs::openat2(&top, rest, flags, Mode::empty(), beneath)?.into();
                }
            }
            let (kind, link) = (top.metadata()?.file_type(), format!("/proc/self/fd/{}", top.as_raw_fd()));
            if !kind.is_dir() && !kind.is_file() {
                return Err(io::Error::other("it is neither a directory nor a regular file"));
            }
            Ok((File::open(&link)?, fs::read_link(link)?))
        };
        let (top, real) = open().map_err(|error| match Errno::from_io_error(&error) {
            Some(Errno::XDEV) => {
                forbidden("a link leads it out of its root; name a path that stays below one")
            }
            _ => unusable(share, format!("cannot be opened ({error}); it must exist on the server's host")),
        })?;
        if guarded.iter().any(|own| own.starts_with(&real) || real.starts_with(own)) {
            return Err(forbidden(
                "it would expose Flashpan's own keys or files; share a directory apart from them",
            ));
        }
        Ok(Opened { share: share.clone(), top, real, sent: BTreeSet::new() })
    }
}

fn unusable(share: &Share, problem: String) -> InvalidRequest {
    InvalidRequest::new(
        "invalid_share",
        format!("the share {} {problem}", quote(&share.host.to_string_lossy())),
    )
}

/// Whether this path is the share's own, and not blocked or covered by a share inside it.
fn belongs(job: &RunSpec, share: &Share, path: &GuestPath) -> bool {
    let innermost = job.policy.shares.iter().rfind(|other| path.below(&other.guest).is_some());
    innermost == Some(share) && !job.policy.blocks(path)
}

impl Shares {
    /// Adds to the blocked paths the places where these shares put what the operator blocked.
    pub fn open(job: &mut RunSpec, tier: Tier, guarded: &[PathBuf]) -> Result<Shares, InvalidRequest> {
        let shares = job.policy.shares.iter().filter(|share| !job.policy.blocks(&share.guest));
        let opened = shares.map(|share| Opened::new(share, guarded)).collect::<Result<Vec<_>, _>>()?;
        for blocked in &job.policy.blocked_on_host {
            let real = fs::canonicalize(blocked).unwrap_or_else(|_| blocked.as_str().into());
            for Opened { share, real: top, .. } in &opened {
                let place =
                    real.strip_prefix(top).ok().and_then(|rest| share.guest.join(rest.to_str()?).ok());
                if top.starts_with(&real) {
                    let name = quote(&share.host.to_string_lossy());
                    let message = format!(
                        "the share {name} exceeds the ceiling `ceilings.policy.filesystem.blocked`; share another path"
                    );
                    return Err(InvalidRequest::new(InvalidRequest::CEILING, message));
                }
                let place = place.filter(|place| !job.policy.blocked.contains(place));
                job.policy.blocked.extend(place);
            }
        }
        let (lent, copied) = opened
            .into_iter()
            .partition(|opened| tier <= Tier::Process && flashpan_backend::is_lent(&opened.share));
        Ok(Shares { copied, lent })
    }

    /// The job's policy in the agent's terms.
    pub fn restrictions(&self, job: &RunSpec, tier: Tier) -> Restrictions {
        let policy = &job.policy;
        // On the host nothing can be hidden in a copy, so there it is enough that it was left out.
        let is_left_out = |path: &&GuestPath| {
            tier <= Tier::Process
                && path.below(&GuestPath::workspace()).is_some()
                && !self.lent.iter().any(|opened| path.below(&opened.share.guest).is_some())
        };
        Restrictions {
            copied: self
                .copied
                .iter()
                .map(|opened| (opened.share.guest.clone(), opened.share.access))
                .collect(),
            lent: self
                .lent
                .iter()
                .map(|opened| (opened.real.clone(), opened.share.guest.clone(), opened.share.access))
                .collect(),
            blocked: policy.blocked.iter().filter(|path| !is_left_out(path)).cloned().collect(),
            read_only_root: policy.read_only_root,
            commands: policy.commands.clone(),
            no_spawn: !policy.spawn,
            strict_filter: policy.syscalls == Syscalls::Strict,
            trace: policy.trace,
            suspects: Vec::new(),
        }
    }

    pub async fn send(&mut self, agent: Opener, job: &Arc<RunSpec>) -> Result<()> {
        if !self.copied.is_empty() {
            let (mut copied, job) = (std::mem::take(&mut self.copied), Arc::clone(job));
            self.copied =
                tokio::task::spawn_blocking(move || send::all(&mut copied, &agent, &job).map(|()| copied))
                    .await??;
        }
        Ok(())
    }

    /// Returns what could not be written.
    pub async fn write_back(self, agent: Opener, job: &Arc<RunSpec>) -> Result<Vec<Denial>> {
        let mut denials = Vec::new();
        for opened in self.copied.into_iter().filter(|opened| opened.share.access == Access::ReadWrite) {
            let (agent, job) = (agent.clone(), Arc::clone(job));
            denials
                .extend(tokio::task::spawn_blocking(move || fetch::changes(&opened, &agent, &job)).await??);
        }
        Ok(denials)
    }
}
