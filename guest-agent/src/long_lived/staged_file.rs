//! An upload is written to a staged file, and takes its destination's place only once it is whole.
//!
//! The staged file lies in the destination's directory and is renamed over the old file. Where that would change more
//! than the content, or is not permitted, the whole upload is copied into the old file instead.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use flashpan_protocol::User;
use rustix::fs::{
    Access, AtFlags, CWD, FallocateFlags, Mode, OFlags, Timespec, Timestamps, UTIME_NOW, UTIME_OMIT,
    XattrFlags,
};
use rustix::io::Errno;

use crate::sys::files::{self, StagedName, set_owner};

/// The kernel follows this many links in one path.
const MAX_LINKS: usize = 40;
const ACL_XATTR: &str = "system.posix_acl_access";

/// A `StagedFile` receives an upload. Dropping it leaves the destination as it was, and nothing else behind.
#[derive(Debug)]
pub struct StagedFile {
    file: File,
    /// The file has no name until it is committed, if the file system allows that. An overlay does from Linux 6.10.
    name: Option<PathBuf>,
    /// The path that the upload replaces or creates, which does not end in a link.
    destination: PathBuf,
    is_beside_destination: bool,
}

impl StagedFile {
    /// Prepares to write to `path`, which must be a regular file or missing. If the file can be written but its
    /// directory cannot, the upload is staged in the first of `spare_dirs` that can.
    pub fn create(path: &Path, spare_dirs: &[&Path]) -> io::Result<StagedFile> {
        let destination = follow_links(path)?;
        let exists = destination.try_exists()?;
        if exists {
            // A rename would not ask whether the old file may be written.
            rustix::fs::access(&destination, Access::WRITE_OK)?;
        }
        // A new file gets its mode from the umask or the directory's ACL, as any other does.
        let mode = if exists { 0o600 } else { 0o666 };
        let ((file, name), is_beside_destination) = match create_in(parent_of(&destination), mode) {
            Ok(created) => (created, true),
            Err(error) if exists => {
                (spare_dirs.iter().find_map(|dir| create_in(dir, mode).ok()).ok_or(error)?, false)
            }
            Err(error) => return Err(error),
        };
        Ok(StagedFile { file, name, destination, is_beside_destination })
    }

    /// Returns the file to write the content to.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// Puts the content in place. An old file's owner, mode and extended attributes stay, and a new file belongs to
    /// `creator`. `label` is called with the file that will be at the destination.
    pub fn commit(mut self, creator: User, label: impl Fn(&File) -> io::Result<()>) -> io::Result<()> {
        let old = match fs::metadata(&self.destination) {
            Ok(old) => Some(old),
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            Err(error) => return Err(error),
        };
        let can_rename = self.is_beside_destination
            && match &old {
                // The file's other names must get the new content too.
                Some(old) => old.is_file() && old.nlink() == 1 && self.take_attributes(old).is_ok(),
                None => set_owner(&self.file, Some(creator)).is_ok(),
            };
        if can_rename {
            label(&self.file)?;
            // This fails if the destination is a mount point, for one.
            if self.rename_into_place(old.is_some()).is_ok() {
                announce_write(&self.destination);
                return Ok(());
            }
        }
        self.copy_into_place(label)
    }

    /// Gives the staged file the attributes of the `old` one. As any write does, it drops the file's capabilities.
    fn take_attributes(&self, old: &Metadata) -> io::Result<()> {
        fchown(&self.file, Some(old.uid()), Some(old.gid()))?;
        // The staged file may have inherited an ACL from its directory.
        let _ = rustix::fs::fremovexattr(&self.file, ACL_XATTR);
        for (name, value) in
            files::read_xattrs(&open_without_blocking(File::options().read(true), &self.destination)?)?
        {
            if name.starts_with(b"user.") || name == ACL_XATTR.as_bytes() {
                rustix::fs::fsetxattr(&self.file, &name[..], &value, XattrFlags::empty())?;
            }
        }
        self.file.set_permissions(Permissions::from_mode(old.mode() & 0o7777))
    }

    fn rename_into_place(&mut self, replaces: bool) -> io::Result<()> {
        let dir = parent_of(&self.destination);
        let kind = if replaces { StagedName::Replacement } else { StagedName::New };
        let name = dir.join(kind.generate());
        match &self.name {
            Some(first_name) => fs::rename(first_name, &name)?,
            None => {
                let unnamed = format!("/proc/self/fd/{}", self.file.as_raw_fd());
                let link_to =
                    |path: &Path| rustix::fs::linkat(CWD, &unnamed, CWD, path, AtFlags::SYMLINK_FOLLOW);
                if !replaces && link_to(&self.destination).is_ok() {
                    return Ok(());
                }
                // A link cannot replace a file, so the staged file needs a name for an instant.
                link_to(&name)?;
            }
        }
        fs::rename(self.name.insert(name), &self.destination)?;
        self.name = None;
        Ok(())
    }

    /// Overwrites the destination. The room is reserved first, so that a full disk cannot stop the copy halfway.
    fn copy_into_place(&mut self, label: impl Fn(&File) -> io::Result<()>) -> io::Result<()> {
        let mut destination =
            open_without_blocking(File::options().write(true).create(true), &self.destination)?;
        if !destination.metadata()?.is_file() {
            return Err(Errno::INVAL.into());
        }
        let size = self.file.metadata()?.len();
        reserve(&destination, size)?;
        label(&destination)?;
        self.file.rewind()?;
        io::copy(&mut self.file, &mut destination)?;
        destination.set_len(size)
    }
}

impl Drop for StagedFile {
    fn drop(&mut self) {
        if let Some(name) = &self.name {
            // The sandbox's own code may have removed it.
            let _ = fs::remove_file(name);
        }
    }
}

/// Takes the room for `size` bytes of `file`. A failure leaves the file as it was.
fn reserve(file: &File, size: u64) -> io::Result<()> {
    match rustix::fs::fallocate(file, FallocateFlags::KEEP_SIZE, 0, size) {
        Ok(()) => Ok(()),
        Err(error @ (Errno::NOSPC | Errno::DQUOT | Errno::NOMEM | Errno::FBIG)) => Err(error.into()),
        // The size is 0, or the file system cannot reserve, as gVisor's cannot. Zeroes then take the room.
        Err(_) => {
            let mut end = file;
            let old_size = end.seek(SeekFrom::End(0))?;
            if let Err(error) = io::copy(&mut io::repeat(0).take(size.saturating_sub(old_size)), &mut end) {
                file.set_len(old_size)?;
                return Err(error);
            }
            end.rewind()
        }
    }
}

/// Opens a file without waiting, as opening a pipe or a device could.
pub fn open_without_blocking(options: &mut fs::OpenOptions, path: &Path) -> io::Result<File> {
    options.custom_flags((OFlags::NONBLOCK | OFlags::NOCTTY).bits().cast_signed()).open(path)
}

fn parent_of(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// Returns where the links at the end of `path` lead. Nothing need be there yet.
fn follow_links(path: &Path) -> io::Result<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..=MAX_LINKS {
        let Ok(target) = fs::read_link(&path) else { return Ok(path) };
        path = parent_of(&path).join(target);
    }
    Err(Errno::LOOP.into())
}

/// Creates an empty file in `dir`, and returns it with its name if it had to be given one.
fn create_in(dir: &Path, mode: u32) -> io::Result<(File, Option<PathBuf>)> {
    let flags = OFlags::RDWR | OFlags::CLOEXEC;
    let mode = Mode::from_raw_mode(mode);
    if let Ok(unnamed) = rustix::fs::open(dir, flags | OFlags::TMPFILE, mode) {
        return Ok((unnamed.into(), None));
    }
    let name = dir.join(StagedName::New.generate());
    Ok((rustix::fs::open(&name, flags | OFlags::CREATE | OFlags::EXCL, mode)?.into(), Some(name)))
}

/// Sets the modification time alone, which inotify reports as a write. Watchers that wait for one would not react to
/// the rename.
fn announce_write(path: &Path) {
    let times = Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        last_modification: Timespec { tv_sec: 0, tv_nsec: UTIME_NOW },
    };
    // The file may have been removed already.
    let _ = rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW);
}
