//! Writes the files that a guest made into one host directory, and nowhere else.
//!
//! The kernel resolves every parent below that directory without following a link, and the last name is
//! only ever replaced or removed. So no link, the guest's or anyone's, leads a write out.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::fs::{AtFlags, CWD, Gid, Mode, OFlags, ResolveFlags, Uid};
use rustix::io::Errno;
use tempfile::TempDir;

use crate::environment::is_root;

/// This starts the name of the directory where files wait until they are complete.
pub const STAGING_PREFIX: &str = ".flashpan-staging-";

/// An `OutputDir` is a host directory that receives a guest's files. Each is staged first, and then renamed into place.
#[derive(Debug)]
pub struct OutputDir {
    // This is dropped first, since its path leads through the descriptor `dir`.
    staging: TempDir,
    dir: OwnedFd,
    staged_count: u64,
}

/// A `StagedOutput` is a file or link in the staging directory that has yet to get its final path.
#[derive(Debug)]
pub struct StagedOutput(PathBuf);

impl OutputDir {
    /// Makes a staging directory in `dir`, which is removed when this is dropped.
    pub fn new(dir: OwnedFd) -> io::Result<OutputDir> {
        let mut staging = tempfile::Builder::new();
        staging.prefix(STAGING_PREFIX).permissions(Permissions::from_mode(0o700));
        Ok(OutputDir {
            staging: staging.tempdir_in(format!("/proc/self/fd/{}", dir.as_raw_fd()))?,
            dir,
            staged_count: 0,
        })
    }

    fn next_name(&mut self) -> PathBuf {
        self.staged_count += 1;
        self.staging.path().join(self.staged_count.to_string())
    }

    /// Creates an empty staged file. It gets no setuid, setgid or sticky bit, whatever `mode` says.
    pub fn stage_file(&mut self, mode: u32) -> io::Result<(StagedOutput, File)> {
        let name = self.next_name();
        let file = File::create_new(&name)?;
        file.set_permissions(Permissions::from_mode(mode & 0o777))?;
        Ok((StagedOutput(name), file))
    }

    /// Creates a staged symbolic link.
    pub fn stage_link(&mut self, target: &str) -> io::Result<StagedOutput> {
        let name = self.next_name();
        symlink(target, &name)?;
        Ok(StagedOutput(name))
    }

    /// Renames a staged file to `path` in one step, making missing parents. `modified` counts from the Unix epoch, and
    /// a time in the future is not kept.
    ///
    /// As root, it gives the file the owner of the file that it replaces, or else of its directory.
    pub fn commit(&self, path: &str, staged: &StagedOutput, modified: Option<Duration>) -> io::Result<()> {
        let (parent, name) = self.make_parent(path)?;
        if let Some(time) = modified.and_then(|time| SystemTime::UNIX_EPOCH.checked_add(time)) {
            let time = time.min(SystemTime::now()).duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
            let time = time.try_into().map_err(io::Error::other)?;
            let times = rustix::fs::Timestamps { last_access: time, last_modification: time };
            rustix::fs::utimensat(CWD, &staged.0, &times, AtFlags::SYMLINK_NOFOLLOW)?;
        }
        if is_root() {
            let owner = rustix::fs::statat(&parent, name, AtFlags::SYMLINK_NOFOLLOW)
                .or_else(|_| rustix::fs::fstat(&parent))?;
            let uid = Uid::from_raw(owner.st_uid);
            let gid = Gid::from_raw(owner.st_gid);
            rustix::fs::chownat(CWD, &staged.0, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?;
        }
        match rustix::fs::renameat(CWD, &staged.0, &parent, name) {
            // Another file system is mounted there, so it needs a staging directory of its own.
            Err(Errno::XDEV) if name != path => {
                let mut inner = OutputDir::new(parent)?;
                let copy = StagedOutput(inner.next_name());
                match fs::read_link(&staged.0) {
                    Ok(target) => symlink(target, &copy.0)?,
                    Err(_) => {
                        fs::copy(&staged.0, &copy.0)?;
                    }
                }
                inner.commit(name, &copy, modified)
            }
            moved => Ok(moved?),
        }
    }

    /// Makes a directory and its missing parents. With no `mode`, an existing directory keeps its own.
    pub fn make_dir(&self, path: &str, mode: Option<u32>) -> io::Result<()> {
        let (parent, name) = self.make_parent(path)?;
        let made = rustix::fs::mkdirat(&parent, name, Mode::from_raw_mode(0o755));
        let dir = open_below(&parent, name).map_err(|error| made.err().unwrap_or(error))?;
        if made.is_ok() && is_root() {
            let owner = rustix::fs::fstat(&parent)?;
            rustix::fs::fchown(&dir, Some(Uid::from_raw(owner.st_uid)), Some(Gid::from_raw(owner.st_gid)))?;
        }
        if let Some(mode) = mode {
            // The owner keeps the means to fill the directory, and to clear it away.
            rustix::fs::fchmod(&dir, Mode::from_raw_mode(mode & 0o777 | 0o700))?;
        }
        Ok(())
    }

    /// Removes a file, a link or an empty directory. A missing last component is no error.
    pub fn remove(&self, path: &str) -> io::Result<()> {
        let (parent, name) = self.open_parent(path)?;
        let removed = match rustix::fs::unlinkat(&parent, name, AtFlags::empty()) {
            Err(Errno::ISDIR) => rustix::fs::unlinkat(&parent, name, AtFlags::REMOVEDIR),
            other => other,
        };
        match removed {
            Ok(()) | Err(Errno::NOENT) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// Does what `open_parent` does, after making the directories that are missing.
    fn make_parent<'a>(&self, path: &'a str) -> io::Result<(OwnedFd, &'a str)> {
        match (self.open_parent(path), path.rsplit_once('/')) {
            (Err(error), Some((parent, _))) if error.kind() == io::ErrorKind::NotFound => {
                self.make_dir(parent, None)?;
                self.open_parent(path)
            }
            (opened, _) => opened,
        }
    }

    /// Opens the directory that holds `path`, and returns it with the path's last component.
    fn open_parent<'a>(&self, path: &'a str) -> io::Result<(OwnedFd, &'a str)> {
        let (parent, name) = path.rsplit_once('/').unwrap_or((".", path));
        if matches!(name, "" | "." | "..") || path.split('/').any(|part| part.starts_with(STAGING_PREFIX)) {
            return Err(io::ErrorKind::InvalidFilename.into());
        }
        Ok((open_below(&self.dir, parent)?, name))
    }
}

fn open_below(dir: &OwnedFd, path: &str) -> rustix::io::Result<OwnedFd> {
    let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
    rustix::fs::openat2(dir, path, flags, Mode::empty(), ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS)
}

/// Returns whether a link at `path` that points to `target` stays inside the directory.
///
/// `..` may only lead the target: after a name, which may be a link itself, nobody can tell where it goes.
pub fn link_stays_inside(path: &str, target: &str) -> bool {
    let mut parts = Path::new(target).components().skip_while(|part| *part == Component::CurDir).peekable();
    let ups = std::iter::from_fn(|| parts.next_if_eq(&Component::ParentDir)).count();
    !target.is_empty()
        && ups <= path.matches('/').count()
        && parts.all(|part| matches!(part, Component::Normal(_)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_link_leads_a_write_or_a_removal_out() {
        let outer = tempfile::tempdir().unwrap();
        let inner = outer.path().join("inner");
        let canary = outer.path().join("canary");
        fs::create_dir(&inner).unwrap();
        symlink("..", inner.join("up")).unwrap();
        symlink("../canary", inner.join("soft")).unwrap();
        fs::write(inner.join("up/canary"), "reached without the landing").unwrap();
        fs::hard_link(&canary, inner.join("hard")).unwrap();

        let mut output = OutputDir::new(File::open(&inner).unwrap().into()).unwrap();
        let mut put = |path| {
            output.stage_file(0o4755).and_then(|(staged, _)| output.commit(path, &staged, None)).is_ok()
        };
        assert_eq!(
            ["up/canary", "../canary", "/canary", "soft", "hard"].map(&mut put),
            [false, false, false, true, true]
        );
        output.remove("up/canary").unwrap_err();
        output.make_dir("up", Some(0o777)).unwrap_err();

        assert_eq!(fs::read_to_string(canary).unwrap(), "reached without the landing");
        assert_eq!(fs::symlink_metadata(inner.join("soft")).unwrap().permissions().mode(), 0o100755);
    }

    #[test]
    fn only_links_that_plainly_stay_inside_are_kept() {
        for (path, target) in [("a", "b"), ("a", "./b/c"), ("d/a", "../b"), ("a", ".")] {
            assert!(link_stays_inside(path, target), "{target}");
        }
        for (path, target) in [("a", "/etc"), ("a", "../b"), ("d/a", "../../b"), ("d/a", "b/../c"), ("a", "")]
        {
            assert!(!link_stays_inside(path, target), "{target}");
        }
    }
}
