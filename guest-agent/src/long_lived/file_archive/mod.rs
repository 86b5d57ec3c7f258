//! A file archive holds the files of a stored container: all that differs from its image, and `/dev/shm`.
//!
//! It is not a tar, which has no sockets, needs a path for each entry however deep it lies, and takes some names for
//! whiteouts. Both sides go from one directory to the next by descriptor, so no name, depth or link is special.
//!
//! The archive is [`MAGIC`], the tree of `/`, a byte that says whether the tree of `/dev/shm` follows, and that tree.
//! A tree is a `Dir` record and all up to the matching `End`.

mod read;
mod record;
#[cfg(test)]
mod tests;
mod write;

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;

use rustix::fs::{Mode, OFlags};

pub use self::read::restore_tree;
pub use self::write::save_tree;

/// An archive starts with this, which gives its version. Version 1 is an image layer's tar, and has no such mark.
pub const MAGIC: &[u8] = b"\0flashpan files 2\n";

/// Opens an entry of `dir` for reading. It neither follows a link nor waits for a pipe.
fn open_in(dir: &File, name: &[u8], flags: OFlags) -> io::Result<File> {
    let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    Ok(rustix::fs::openat(dir, name, flags, Mode::empty())?.into())
}

/// A `DirCursor` is a place in a tree. It holds one descriptor at any depth.
struct DirCursor {
    dir: File,
    /// These are the inode numbers of the directories above, by which each is recognised on the way back up.
    ancestors: Vec<u64>,
}

impl DirCursor {
    fn new(top: &File) -> io::Result<DirCursor> {
        Ok(DirCursor { dir: top.try_clone()?, ancestors: Vec::new() })
    }

    fn descend(&mut self, name: &[u8]) -> io::Result<()> {
        let below = open_in(&self.dir, name, OFlags::DIRECTORY)?;
        self.ancestors.push(self.dir.metadata()?.ino());
        self.dir = below;
        Ok(())
    }

    /// Goes up one directory. At the top it stays there.
    fn ascend(&mut self) -> io::Result<()> {
        let Some(expected) = self.ancestors.pop() else { return Ok(()) };
        self.dir = open_in(&self.dir, b"..", OFlags::DIRECTORY)?;
        if self.dir.metadata()?.ino() != expected {
            return Err(io::Error::other("a directory was moved meanwhile"));
        }
        Ok(())
    }
}

/// Returns the names in `dir`, in descending order.
fn names_in(dir: &File) -> io::Result<Vec<Vec<u8>>> {
    let mut names = Vec::new();
    for entry in rustix::fs::Dir::read_from(dir)? {
        let name = entry?.file_name().to_bytes().to_vec();
        if !matches!(&name[..], b"." | b"..") {
            names.push(name);
        }
    }
    names.sort_unstable_by(|first, second| second.cmp(first));
    Ok(names)
}

/// Returns whether the sandbox's own code can set this extended attribute. The others belong to the host's security
/// modules.
fn is_kept_xattr(name: &[u8]) -> bool {
    name == b"security.capability" || name.starts_with(b"system.posix_acl_") || name.starts_with(b"user.")
}
