//! Opening one share on the host, without following a link out of the roots that the operator allows.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use flashpan_protocol::GuestPath;
use flashpan_types::policy::{InvalidRequest, Policy, Share, quote};
use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use super::version::EntryVersion;

/// An `OpenedShare` is a share whose host path has been opened and checked.
#[derive(Debug)]
pub struct OpenedShare {
    pub share: Share,
    /// The shared directory or file itself.
    pub top: File,
    /// Its path with no links in it.
    pub real_path: PathBuf,
    /// What was copied into a writable share. It is all that the program can replace or remove on the host.
    pub copied_in: BTreeMap<GuestPath, EntryVersion>,
    /// The share was copied into an earlier instance of the sandbox.
    pub is_restored: bool,
}

impl OpenedShare {
    /// Opens `share`. It is refused if it contains, or lies in, one of Flashpan's own `guarded` paths.
    pub fn open(share: &Share, guarded: &[PathBuf]) -> Result<OpenedShare, InvalidRequest> {
        let opened = open_beneath_roots(share).map_err(|error| match Errno::from_io_error(&error) {
            Some(Errno::XDEV) => {
                exceeds_ceiling(share, "a link leads it out of its root; name a path that stays below one")
            }
            _ => invalid_share(
                share,
                format!("cannot be opened ({error}); it must exist on the server's host"),
            ),
        })?;
        if guarded.iter().any(|own| own.starts_with(&opened.real_path) || opened.real_path.starts_with(own)) {
            let problem = "it would expose Flashpan's own keys or files; share a directory apart from them";
            return Err(exceeds_ceiling(share, problem));
        }
        Ok(opened)
    }
}

/// Opens each of the share's roots beneath the one before, and the share beneath the last.
fn open_beneath_roots(share: &Share) -> io::Result<OpenedShare> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let mut parent = share.roots.first().unwrap_or(&share.host);
    let mut top = File::from(rustix::fs::open(parent, flags, Mode::empty())?);
    for path in share.roots.iter().chain([&share.host]) {
        let relative = path.strip_prefix(parent).map_err(io::Error::other)?;
        if !relative.as_os_str().is_empty() {
            let beneath = ResolveFlags::BENEATH | ResolveFlags::NO_MAGICLINKS;
            top = rustix::fs::openat2(&top, relative, flags, Mode::empty(), beneath)?.into();
        }
        parent = path;
    }
    let kind = top.metadata()?.file_type();
    if !kind.is_dir() && !kind.is_file() {
        return Err(io::Error::other("it is neither a directory nor a regular file"));
    }
    // A descriptor that was opened with `O_PATH` cannot be read, so it is opened again through `/proc`.
    let link = format!("/proc/self/fd/{}", top.as_raw_fd());
    Ok(OpenedShare {
        share: share.clone(),
        top: File::open(&link)?,
        real_path: fs::read_link(link)?,
        copied_in: BTreeMap::new(),
        is_restored: false,
    })
}

fn exceeds_ceiling(share: &Share, problem: &str) -> InvalidRequest {
    let name = quote(&share.host.to_string_lossy());
    let field = Share::policy_field(share.access);
    let message = format!("the share {name} exceeds the ceiling `ceilings.policy.{field}`: {problem}");
    InvalidRequest::new(InvalidRequest::CEILING_EXCEEDED, message)
}

/// Returns the error for a share that cannot be used. `problem` completes the sentence "the share NAME …".
pub fn invalid_share(share: &Share, problem: String) -> InvalidRequest {
    InvalidRequest::new(
        "invalid_share",
        format!("the share {} {problem}", quote(&share.host.to_string_lossy())),
    )
}

/// Returns whether `path` is part of `share`, and is neither blocked nor covered by another share inside it.
pub fn belongs_to(policy: &Policy, share: &Share, path: &GuestPath) -> bool {
    let innermost = policy.shares.iter().rfind(|other| path.relative_to(&other.guest).is_some());
    innermost == Some(share) && !policy.blocks(path)
}
