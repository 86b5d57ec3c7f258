//! Writing a caller's file into the workspace.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result};
use flashpan_protocol::{USER_ID, WORKSPACE, WorkspacePath};
use rustix::fs::{Gid, Mode, OFlags, ResolveFlags, Uid};
use rustix::io::Errno;

#[derive(Debug)]
pub struct Upload(File);

impl Upload {
    pub fn create(path: &WorkspacePath, executable: bool) -> Result<Upload> {
        let create = || -> rustix::io::Result<Upload> {
            let mut dir = rustix::fs::open(WORKSPACE, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
            let mut names = path.as_str().split('/');
            let file = names.next_back().unwrap_or_default();
            for name in names {
                match rustix::fs::mkdirat(&dir, name, Mode::from_raw_mode(0o755)) {
                    Ok(()) | Err(Errno::EXIST) => dir = open_for_user(dir, name, OFlags::DIRECTORY, 0)?,
                    Err(error) => return Err(error),
                }
            }
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC | OFlags::NONBLOCK;
            Ok(Upload(open_for_user(dir, file, flags, if executable { 0o755 } else { 0o644 })?.into()))
        };
        create().with_context(|| format!("writing {:?}", path.as_str()))
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.0.write_all(bytes).context("writing a file")
    }
}

/// The agent is privileged, so it follows no link that an earlier program may have left.
fn open_for_user(dir: impl AsFd, name: &str, flags: OFlags, mode: u32) -> rustix::io::Result<OwnedFd> {
    let mode = Mode::from_raw_mode(mode);
    let opened = rustix::fs::openat2(dir, name, flags | OFlags::CLOEXEC, mode, ResolveFlags::NO_SYMLINKS)?;
    rustix::fs::fchown(&opened, Some(Uid::from_raw(USER_ID)), Some(Gid::from_raw(USER_ID)))?;
    Ok(opened)
}
