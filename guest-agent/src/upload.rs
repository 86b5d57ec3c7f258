//! Putting a caller's files, directories and links into the sandbox.
//!
//! The agent is privileged, so it follows no link that a share or an earlier program may have left.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use flashpan_protocol::{GuestPath, Node, User, network};
use rustix::fs::{AtFlags, Gid, Mode, OFlags, Uid};
use rustix::io::Errno;

use crate::fault::misfit;
use crate::guest::Guest;

const DIRECTORY: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

/// An entry that is being made. Only a file takes content.
#[derive(Debug)]
pub struct Upload {
    file: Option<File>,
    modified: Option<Duration>,
}

impl Upload {
    /// Replaces what is there, unless that is a directory. A file's time of zero stands for now.
    pub fn create(guest: &Guest, path: &GuestPath, node: &Node) -> Result<Upload> {
        Upload::create_at(guest, &guest.relative(path), node).map_err(|error| match error {
            Errno::NOTDIR | Errno::LOOP | Errno::EXIST | Errno::ROFS => anyhow::Error::msg(misfit(format!(
                "{:?} cannot be made in the sandbox, since something else is at or above it; choose another path",
                path.as_str()
            ))),
            error => anyhow::Error::new(error).context(format!("writing {:?}", path.as_str())),
        })
    }

    /// `path` is from the guest's root.
    pub fn create_at(guest: &Guest, path: &Path, node: &Node) -> rustix::io::Result<Upload> {
        let mut dir = rustix::fs::open(guest.root(), DIRECTORY, Mode::empty())?;
        let mut names = path.iter();
        let name = names.next_back().unwrap_or_default();
        for parent in names {
            let is_new = make_dir(&dir, parent)?;
            dir = rustix::fs::openat(dir, parent, DIRECTORY, Mode::empty())?;
            if is_new {
                hand_over(guest, &dir)?;
            }
        }
        if !matches!(node, Node::Dir { .. }) {
            // If something stays in the way, the next step says so.
            let _ = rustix::fs::unlinkat(&dir, name, AtFlags::empty());
        }
        let mut upload = Upload { file: None, modified: None };
        match *node {
            Node::Link { ref target } => {
                rustix::fs::symlinkat(target, &dir, name)?;
                let (uid, gid) = ids(guest.user()).unzip();
                rustix::fs::chownat(&dir, name, uid, gid, AtFlags::SYMLINK_NOFOLLOW)?;
            }
            Node::Dir { mode } => {
                make_dir(&dir, name)?;
                let made = rustix::fs::openat(dir, name, DIRECTORY, Mode::empty())?;
                rustix::fs::fchmod(&made, Mode::from_raw_mode(mode & 0o777 | 0o700))?;
                hand_over(guest, made)?;
            }
            Node::File { mode, modified } => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let file = rustix::fs::openat(dir, name, flags, Mode::empty())?;
                rustix::fs::fchmod(&file, Mode::from_raw_mode(mode & 0o777))?;
                hand_over(guest, &file)?;
                upload = Upload {
                    file: Some(file.into()),
                    modified: Some(modified).filter(|time| !time.is_zero()),
                };
            }
        }
        Ok(upload)
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.as_ref().context("only a file has content")?.write_all(bytes).context("writing a file")
    }

    pub fn finish(&self) -> Result<()> {
        if let (Some(file), Some(modified)) = (&self.file, self.modified) {
            file.set_modified(SystemTime::UNIX_EPOCH + modified)?;
        }
        Ok(())
    }
}

/// Returns whether it is new.
fn make_dir(parent: &OwnedFd, name: &OsStr) -> rustix::io::Result<bool> {
    match rustix::fs::mkdirat(parent, name, Mode::from_raw_mode(0o755)) {
        Err(Errno::EXIST) => Ok(false),
        made => made.map(|()| true),
    }
}

/// Makes a file the program's.
pub fn hand_over(guest: &Guest, file: impl AsFd) -> rustix::io::Result<()> {
    give(guest.user(), file)
}

pub fn give(user: Option<User>, file: impl AsFd) -> rustix::io::Result<()> {
    ids(user).map_or(Ok(()), |(uid, gid)| rustix::fs::fchown(file, Some(uid), Some(gid)))
}

fn ids(user: Option<User>) -> Option<(Uid, Gid)> {
    user.map(|user| (Uid::from_raw(user.uid), Gid::from_raw(user.gid)))
}

/// Puts a file in the place of whatever the image has there, a link too.
pub fn replace(path: &str, text: &str) -> std::io::Result<()> {
    // If something stays in the way, the writing says so.
    let _ = fs::remove_file(path);
    Path::new(path).parent().map(fs::create_dir_all).transpose()?;
    fs::write(path, text)
}

pub fn use_proxy(authority: Option<&str>) -> Result<()> {
    replace("/etc/resolv.conf", &format!("nameserver {}\n", network::IPV4.gateway))
        .context("setting the resolver")?;
    let Some(authority) = authority else { return Ok(()) };
    let trusted = Path::new(network::TRUSTED).is_file().then(|| fs::read(network::TRUSTED)).transpose()?;
    let trusted = format!("{}\n{authority}", String::from_utf8_lossy(&trusted.unwrap_or_default()));
    replace(network::AUTHORITY, authority)
        .and_then(|()| replace(network::TRUSTED, &trusted))
        .context("trusting the proxy's certificate")
}
