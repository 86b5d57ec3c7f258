//! Writes the files that a guest made into one host directory, and nowhere else.
//!
//! The kernel resolves every parent below that directory without following a link, and the last name is
//! only ever replaced or removed. So no link, the guest's or anyone's, leads a write out.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use rustix::fs::{AtFlags, CWD, FileType, Gid, Mode, OFlags, RenameFlags, ResolveFlags, Uid, XattrFlags};
use rustix::io::Errno;
use tempfile::TempDir;

use crate::environment::is_root;

/// This starts the name of the directory where files wait until they are complete.
pub const STAGING_PREFIX: &str = ".flashpan-staging-";

/// Anyone can lock a directory, so a writer waits no longer than this for its turn.
const MAX_LOCK_WAIT: Duration = Duration::from_secs(10);

/// Linux allows this many bytes for one extended attribute, and for the list of their names.
const MAX_XATTR_BYTES: usize = 64 << 10;

/// An `OutputDir` is a host directory that receives a guest's files. Each is staged first, and then renamed into place.
#[derive(Debug)]
pub struct OutputDir {
    // This is dropped first, since its path leads through the descriptor `dir`.
    staging: TempDir,
    /// The lock on this tells others that the staging directory is in use.
    _staging_lock: File,
    dir: File,
    staged_count: u64,
}

/// A `StagedOutput` is a file or link in the staging directory that has yet to get its final path.
#[derive(Debug)]
pub struct StagedOutput(PathBuf);

impl StagedOutput {
    /// Changes a staged file's mode.
    pub fn set_mode(&self, mode: u32) -> io::Result<()> {
        fs::set_permissions(&self.0, Permissions::from_mode(mode & 0o777))
    }
}

impl Drop for StagedOutput {
    fn drop(&mut self) {
        // It has gone already if it was committed.
        let _ = fs::remove_file(&self.0);
    }
}

/// `Expected` is what must be at a path for a change to that path to go ahead.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Expected {
    Anything,
    Nothing,
    /// This inode must be there, and must not have been written to.
    Inode {
        number: u64,
        mode: u32,
        size: u64,
        modified: (i64, i64),
    },
}

impl Expected {
    /// Returns the expectation that `name` in `dir` stays as it is now.
    pub fn as_it_is(dir: impl AsFd, name: impl AsRef<Path>) -> io::Result<Expected> {
        Ok(metadata_at(dir, name.as_ref())?.map_or(Expected::Nothing, |found| Expected::Inode {
            number: found.ino(),
            mode: found.mode(),
            size: found.len(),
            modified: (found.mtime(), found.mtime_nsec()),
        }))
    }

    fn holds(self, dir: impl AsFd, name: impl AsRef<Path>) -> io::Result<bool> {
        Ok(self == Expected::Anything || self == Expected::as_it_is(dir, name)?)
    }
}

impl OutputDir {
    /// Makes a staging directory in `dir`, which is removed when this is dropped. It also removes any that a killed
    /// process has left there.
    pub fn new(dir: OwnedFd) -> io::Result<OutputDir> {
        // The directory is opened anew, so that its lock ends with this value.
        let dir = File::from(open_below(&dir, ".")?);
        for entry in fs::read_dir(path_through(&dir))?.flatten() {
            remove_if_abandoned(&dir, &entry.file_name().to_string_lossy());
        }
        let mut builder = tempfile::Builder::new();
        builder.prefix(STAGING_PREFIX).permissions(Permissions::from_mode(0o700));
        loop {
            let staging = builder.tempdir_in(path_through(&dir))?;
            // Until it is locked, another process may take it for abandoned and remove it.
            let lock = match File::open(staging.path()) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                opened => opened?,
            };
            let is_taken = matches!(lock.try_lock(), Err(fs::TryLockError::WouldBlock));
            if !is_taken && staging.path().exists() {
                return Ok(OutputDir { staging, _staging_lock: lock, dir, staged_count: 0 });
            }
        }
    }

    /// Waits until no other `OutputDir` that has called this is left in the directory, so that each makes its changes
    /// as a whole. No file is lost without it, so it gives up where the directory cannot be locked.
    pub fn wait_for_other_writers(&self) {
        let started = Instant::now();
        while matches!(self.dir.try_lock(), Err(fs::TryLockError::WouldBlock))
            && started.elapsed() < MAX_LOCK_WAIT
        {
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    /// Returns the permissions of the regular file at `path`, if there is one.
    pub fn file_mode(&self, path: &str) -> Option<u32> {
        let (parent, name) = self.open_parent(path).ok()?;
        Some(metadata_at(parent, name.as_ref()).ok()?.filter(fs::Metadata::is_file)?.mode() & 0o777)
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
    /// The file gets the owner and the extended attributes of the file that it replaces, as far as this user can give
    /// them. Under root, a new file gets the owner of its directory.
    pub fn commit(&self, path: &str, staged: &StagedOutput, modified: Option<Duration>) -> io::Result<()> {
        self.commit_if(path, staged, modified, Expected::Anything)?;
        Ok(())
    }

    /// Does what [`OutputDir::commit`] does if `path` has what is `expected`, and returns whether it had.
    pub fn commit_if(
        &self,
        path: &str,
        staged: &StagedOutput,
        modified: Option<Duration>,
        expected: Expected,
    ) -> io::Result<bool> {
        let (parent, name) = self.make_parent(path)?;
        if let Some(time) = modified.and_then(|time| SystemTime::UNIX_EPOCH.checked_add(time)) {
            let time = time.min(SystemTime::now()).duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
            let time = time.try_into().map_err(io::Error::other)?;
            let times = rustix::fs::Timestamps { last_access: time, last_modification: time };
            rustix::fs::utimensat(CWD, &staged.0, &times, AtFlags::SYMLINK_NOFOLLOW)?;
        }
        // Unlike a plain rename, an exchange would take a whole directory away.
        let is_dir =
            matches!(expected, Expected::Inode { mode, .. } if FileType::from_raw_mode(mode).is_dir());
        if is_dir || !expected.holds(&parent, name)? {
            return Ok(false);
        }
        inherit_attributes(staged, &parent, name)?;
        match rename_if(&staged.0, &parent, name, expected) {
            // Another file system is mounted there, so it needs a staging directory of its own.
            Err(error) if error.kind() == io::ErrorKind::CrossesDevices && name != path => {
                let mut inner = OutputDir::new(parent)?;
                let copy = StagedOutput(inner.next_name());
                match fs::read_link(&staged.0) {
                    Ok(target) => symlink(target, &copy.0)?,
                    Err(_) => {
                        fs::copy(&staged.0, &copy.0)?;
                    }
                }
                inner.commit_if(name, &copy, modified, expected)
            }
            moved => moved,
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

    /// Removes an empty directory, or a file or link that is as `expected`. Returns whether `path` is gone.
    pub fn remove(&self, path: &str, expected: Expected) -> io::Result<bool> {
        let (parent, name) = self.open_parent(path)?;
        match rustix::fs::unlinkat(&parent, name, AtFlags::REMOVEDIR) {
            Ok(()) | Err(Errno::NOENT) => return Ok(true),
            Err(Errno::NOTEMPTY | Errno::EXIST) => return Ok(false),
            Err(Errno::NOTDIR) => {}
            Err(error) => return Err(error.into()),
        }
        if !expected.holds(&parent, name)? {
            return Ok(false);
        }
        // The file is moved aside and checked again, since it may have been replaced after that check.
        let aside = StagedOutput(self.staging.path().join("removed"));
        match rustix::fs::renameat(&parent, name, CWD, &aside.0) {
            Ok(()) if expected.holds(CWD, &aside.0)? => {}
            Ok(()) => return rename_if(&aside.0, &parent, name, Expected::Nothing).map(|_| false),
            Err(Errno::NOENT) => {}
            Err(_) => rustix::fs::unlinkat(&parent, name, AtFlags::empty())?,
        }
        Ok(true)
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
    pub fn open_parent<'a>(&self, path: &'a str) -> io::Result<(OwnedFd, &'a str)> {
        let (parent, name) = path.rsplit_once('/').unwrap_or((".", path));
        if matches!(name, "" | "." | "..") || path.split('/').any(|part| part.starts_with(STAGING_PREFIX)) {
            return Err(io::ErrorKind::InvalidFilename.into());
        }
        Ok((open_below(&self.dir, parent)?, name))
    }
}

/// Renames `staged` to `name` in `parent`, unless that has ceased to be as `expected`. Returns whether it did.
fn rename_if(staged: &Path, parent: &OwnedFd, name: &str, expected: Expected) -> io::Result<bool> {
    let rename = |flags| rustix::fs::renameat_with(CWD, staged, parent, name, flags);
    let flags = match expected {
        Expected::Anything => RenameFlags::empty(),
        Expected::Nothing => RenameFlags::NOREPLACE,
        // What an exchange displaces can be checked afterwards, when nobody can replace it any more.
        Expected::Inode { .. } => RenameFlags::EXCHANGE,
    };
    match rename(flags) {
        Ok(()) if flags == RenameFlags::EXCHANGE && !expected.holds(CWD, staged)? => {
            rename(flags)?;
            Ok(false)
        }
        Ok(()) => Ok(true),
        Err(Errno::EXIST | Errno::NOENT) if !flags.is_empty() => Ok(false),
        // NFS has neither flag, so there the caller's check has to do.
        Err(Errno::INVAL) => Ok(rename(RenameFlags::empty()).map(|()| true)?),
        Err(error) => Err(error.into()),
    }
}

/// Gives `staged` the owner and the extended attributes that it is to have at `name` in `parent`.
fn inherit_attributes(staged: &StagedOutput, parent: &OwnedFd, name: &str) -> io::Result<()> {
    let chown = |uid: Option<u32>, gid| {
        let (uid, gid) = (uid.map(Uid::from_raw), Some(Gid::from_raw(gid)));
        rustix::fs::chownat(CWD, &staged.0, uid, gid, AtFlags::SYMLINK_NOFOLLOW)
    };
    let Some(old) = metadata_at(parent, name.as_ref())? else {
        if is_root() {
            let owner = rustix::fs::fstat(parent)?;
            chown(Some(owner.st_uid), owner.st_gid)?;
        }
        return Ok(());
    };
    let new = fs::symlink_metadata(&staged.0)?;
    if old.is_file() && new.is_file() {
        copy_xattrs(&path_through(parent).join(name), &staged.0);
        // An ACL includes a mode.
        staged.set_mode(new.mode())?;
    }
    if is_root() {
        return Ok(chown(Some(old.uid()), old.gid())?);
    }
    // A user can give a file only to its own groups.
    let _ = chown(None, old.gid());
    Ok(())
}

/// Copies a file's ACL and its users' own attributes, as far as they can be read and set.
fn copy_xattrs(from: &Path, to: &Path) {
    let mut names = vec![0; rustix::fs::llistxattr_query(from).unwrap_or(0)];
    let length = rustix::fs::llistxattr(from, &mut names[..]).unwrap_or(0);
    let is_kept = |name: &&[u8]| name.starts_with(b"user.") || *name == b"system.posix_acl_access";
    for name in names[..length].split(|&byte| byte == 0).filter(is_kept) {
        let mut value = vec![0; MAX_XATTR_BYTES];
        if let Ok(length) = rustix::fs::lgetxattr(from, name, &mut value[..]) {
            let _ = rustix::fs::lsetxattr(to, name, &value[..length], XattrFlags::empty());
        }
    }
}

/// Removes the entry `name` of `dir` if it is a staging directory whose process has died.
pub fn remove_if_abandoned(dir: &File, name: &str) {
    if name.starts_with(STAGING_PREFIX)
        && let Ok(staging) = open_below(dir, name).map(File::from)
        && staging.metadata().is_ok_and(|found| found.uid() == rustix::process::geteuid().as_raw())
        && staging.try_lock().is_ok()
    {
        // What cannot be removed now is tried again by the next writer.
        let _ = fs::remove_dir_all(path_through(dir).join(name));
    }
}

/// Returns a path that leads to `dir` wherever it is moved.
fn path_through(dir: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", dir.as_fd().as_raw_fd()).into()
}

/// Describes the entry at `name` in `dir` itself, even if it is a link.
fn metadata_at(dir: impl AsFd, name: &Path) -> io::Result<Option<fs::Metadata>> {
    match rustix::fs::openat(dir, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty()) {
        Err(Errno::NOENT) => Ok(None),
        opened => File::from(opened?).metadata().map(Some),
    }
}

fn open_below(dir: impl AsFd, path: &str) -> rustix::io::Result<OwnedFd> {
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
        output.remove("up/canary", Expected::Anything).unwrap_err();
        output.make_dir("up", Some(0o777)).unwrap_err();

        assert_eq!(fs::read_to_string(canary).unwrap(), "reached without the landing");
        assert_eq!(fs::symlink_metadata(inner.join("soft")).unwrap().permissions().mode(), 0o100755);
    }

    #[test]
    fn a_file_that_changes_after_it_was_checked_is_put_back() {
        let dir = tempfile::tempdir().unwrap();
        let parent = OwnedFd::from(File::open(dir.path()).unwrap());
        let staged = dir.path().join("staged");
        let read = |name| fs::read_to_string(dir.path().join(name)).unwrap();
        fs::write(&staged, "ours").unwrap();
        fs::write(dir.path().join("file"), "old").unwrap();
        let checked = Expected::as_it_is(&parent, "file").unwrap();
        fs::write(dir.path().join("file"), "theirs").unwrap();

        for expected in [checked, Expected::Nothing] {
            assert!(!rename_if(&staged, &parent, "file", expected).unwrap());
            assert_eq!([read("file"), read("staged")], ["theirs", "ours"]);
        }
        assert!(rename_if(&staged, &parent, "file", Expected::as_it_is(&parent, "file").unwrap()).unwrap());
        assert_eq!(read("file"), "ours");
    }

    #[test]
    fn an_abandoned_staging_directory_is_removed_and_one_in_use_is_not() {
        let dir = tempfile::tempdir().unwrap();
        let open = || OutputDir::new(File::open(dir.path()).unwrap().into()).unwrap();
        let in_use = open();
        let abandoned = dir.path().join(format!("{STAGING_PREFIX}left"));
        fs::create_dir_all(abandoned.join("1")).unwrap();
        drop(open());
        assert!(in_use.staging.path().exists() && !abandoned.exists());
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
