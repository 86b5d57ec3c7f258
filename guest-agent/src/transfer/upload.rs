//! An upload puts one of a caller's files, directories or links into the sandbox.
//!
//! The agent is privileged, so it follows no link that a share or an earlier program may have left.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use flashpan_protocol::{GuestPath, ShareEntry};
use rustix::fs::{AtFlags, Gid, Mode, OFlags, Uid};
use rustix::io::Errno;

use crate::error::GuestError;
use crate::guest::Guest;
use crate::sys::files::set_owner;

const OPEN_DIRECTORY: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

/// A `FileUpload` is a directory entry that has been created. If it is a file, it waits for its content.
#[derive(Debug)]
pub struct FileUpload {
    file: Option<File>,
    /// The modification time to set once the content is written, counted from the epoch.
    modified: Option<Duration>,
}

impl FileUpload {
    /// Creates an entry and its missing parents, owned by the program's user. It replaces what is at `path`,
    /// unless that is a directory. A file's modification time of zero stands for now.
    pub fn create(guest: &Guest, path: &GuestPath, entry: &ShareEntry) -> Result<FileUpload> {
        FileUpload::create_relative(guest, &guest.relative_path(path), entry).map_err(|error| match error {
            Errno::NOTDIR | Errno::LOOP | Errno::EXIST | Errno::ROFS => GuestError::policy(format!(
                "{:?} cannot be made in the sandbox, since something else is at or above it; choose another path",
                path.as_str()
            ))
            .into(),
            error => anyhow::Error::new(error).context(format!("writing {:?}", path.as_str())),
        })
    }

    /// Does what [`FileUpload::create`] does, for a path that is relative to [`Guest::root`].
    pub fn create_relative(guest: &Guest, path: &Path, entry: &ShareEntry) -> rustix::io::Result<FileUpload> {
        let owner = guest.program_user();
        let mut components = path.iter();
        let name = components.next_back().unwrap_or_default();
        let dir = open_or_create_dirs(guest, components)?;
        if !matches!(entry, ShareEntry::Dir { .. }) {
            // If something stays in the way, the next call reports it.
            let _ = rustix::fs::unlinkat(&dir, name, AtFlags::empty());
        }
        match *entry {
            ShareEntry::Link { ref target } => {
                rustix::fs::symlinkat(target, &dir, name)?;
                let uid = owner.map(|user| Uid::from_raw(user.uid));
                let gid = owner.map(|user| Gid::from_raw(user.gid));
                rustix::fs::chownat(&dir, name, uid, gid, AtFlags::SYMLINK_NOFOLLOW)?;
                Ok(FileUpload { file: None, modified: None })
            }
            ShareEntry::Dir { mode } => {
                create_dir_if_missing(&dir, name)?;
                let created = rustix::fs::openat(dir, name, OPEN_DIRECTORY, Mode::empty())?;
                rustix::fs::fchmod(&created, Mode::from_raw_mode((mode & 0o777) | 0o700))?;
                set_owner(created, owner)?;
                Ok(FileUpload { file: None, modified: None })
            }
            ShareEntry::File { mode, modified } => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let file = rustix::fs::openat(dir, name, flags, Mode::empty())?;
                rustix::fs::fchmod(&file, Mode::from_raw_mode(mode & 0o777))?;
                set_owner(&file, owner)?;
                let modified = if modified.is_zero() { None } else { Some(modified) };
                Ok(FileUpload { file: Some(file.into()), modified })
            }
        }
    }

    /// Appends to the file's content.
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.as_ref().context("only a file has content")?.write_all(bytes).context("writing a file")
    }

    /// Sets the file's modification time. Call it after the last write.
    pub fn finish(&self) -> Result<()> {
        if let (Some(file), Some(modified)) = (&self.file, self.modified) {
            file.set_modified(SystemTime::UNIX_EPOCH + modified)?;
        }
        Ok(())
    }
}

/// Descends from the guest's root one name at a time, and returns the last directory.
fn open_or_create_dirs<'a>(
    guest: &Guest,
    names: impl Iterator<Item = &'a OsStr>,
) -> rustix::io::Result<OwnedFd> {
    let mut dir = rustix::fs::open(guest.root(), OPEN_DIRECTORY, Mode::empty())?;
    for name in names {
        let is_new = create_dir_if_missing(&dir, name)?;
        dir = rustix::fs::openat(dir, name, OPEN_DIRECTORY, Mode::empty())?;
        if is_new {
            set_owner(&dir, guest.program_user())?;
        }
    }
    Ok(dir)
}

/// Returns whether the directory had to be created.
fn create_dir_if_missing(parent: &OwnedFd, name: &OsStr) -> rustix::io::Result<bool> {
    match rustix::fs::mkdirat(parent, name, Mode::from_raw_mode(0o755)) {
        Ok(()) => Ok(true),
        Err(Errno::EXIST) => Ok(false),
        Err(error) => Err(error),
    }
}
