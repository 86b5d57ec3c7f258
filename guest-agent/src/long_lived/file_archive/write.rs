//! This module writes a tree to an archive.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{File, Metadata};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{OFlags, SeekFrom, Timespec};
use rustix::io::Errno;

use super::record::{Attributes, Record};
use super::{DirCursor, is_kept_xattr, names_in, open_in};
use crate::sys::files::{self, StagedName, Xattr};

/// An overlay keeps its own marks in extended attributes with this prefix. It stores those that a program sets with
/// the same prefix under `ESCAPED_XATTR_PREFIX`.
const OVERLAY_XATTR_PREFIX: &[u8] = b"user.overlay.";
const ESCAPED_XATTR_PREFIX: &[u8] = b"user.overlay.overlay.";
const OPAQUE_XATTR: &[u8] = b"user.overlay.opaque";

/// Writes the tree below `top` to `archive`, without the `excluded` paths and the uploads in progress. The tree may be
/// the upper directory of an overlay, whose marks of removal are understood.
pub fn save_tree(top: &File, excluded: &[&str], archive: &mut impl Write) -> Result<()> {
    let mut saver = TreeSaver {
        archive,
        cursor: DirCursor::new(top)?,
        path: PathBuf::new(),
        unsaved: Vec::new(),
        inodes_saved: 0,
        numbers: HashMap::new(),
    };
    saver.begin_dir(Vec::new())?;
    while let Some(names) = saver.unsaved.last_mut() {
        let Some(name) = names.pop() else {
            saver.end_dir()?;
            continue;
        };
        let path = saver.path.join(OsStr::from_bytes(&name));
        if StagedName::of(&path).is_none() && !excluded.iter().any(|excluded| path == Path::new(excluded)) {
            saver.save_entry(name).with_context(|| format!("saving {:.200}", path.to_string_lossy()))?;
        }
    }
    Ok(())
}

struct TreeSaver<'a, W> {
    archive: &'a mut W,
    cursor: DirCursor,
    /// This is the cursor's path from the top.
    path: PathBuf,
    /// For each directory from the top down to the cursor, these are the names that are still to be saved.
    unsaved: Vec<Vec<Vec<u8>>>,
    /// This many inodes other than directories have been saved.
    inodes_saved: u64,
    /// For each saved inode that has several names, this has its number in the archive.
    numbers: HashMap<u64, u64>,
}

impl<W: Write> TreeSaver<'_, W> {
    /// Starts to save the directory that the cursor is in.
    fn begin_dir(&mut self, name: Vec<u8>) -> io::Result<()> {
        let dir = &self.cursor.dir;
        let xattrs = files::read_xattrs(dir)?;
        let is_opaque = xattrs.iter().any(|(name, value)| name == OPAQUE_XATTR && value == b"y");
        let attributes = attributes_of(&dir.metadata()?, xattrs);
        self.unsaved.push(names_in(dir)?);
        Record::Dir { name, attributes, is_opaque }.write(self.archive)
    }

    fn end_dir(&mut self) -> io::Result<()> {
        self.unsaved.pop();
        self.path.pop();
        self.cursor.ascend()?;
        Record::End.write(self.archive)
    }

    fn save_entry(&mut self, name: Vec<u8>) -> io::Result<()> {
        let metadata = open_in(&self.cursor.dir, &name, OFlags::PATH)?.metadata()?;
        let kind = metadata.file_type();
        if kind.is_dir() {
            self.cursor.descend(&name)?;
            self.path.push(OsStr::from_bytes(&name));
            return self.begin_dir(name);
        }
        // A sandbox can make no device, so this is the one with which an overlay marks a removed file.
        if kind.is_char_device() {
            return Record::Removed { name }.write(self.archive);
        }
        if let Some(&number) = self.numbers.get(&metadata.ino()) {
            return Record::HardLink { name, number }.write(self.archive);
        }
        if metadata.nlink() > 1 {
            self.numbers.insert(metadata.ino(), self.inodes_saved);
        }
        self.inodes_saved += 1;
        if kind.is_file() {
            let file = open_in(&self.cursor.dir, &name, OFlags::RDONLY)?;
            let attributes = attributes_of(&metadata, files::read_xattrs(&file)?);
            Record::File { name, attributes, size: metadata.len() }.write(self.archive)?;
            return self.save_extents(&file, metadata.len());
        }
        let attributes = attributes_of(&metadata, Vec::new());
        if kind.is_symlink() {
            let target = rustix::fs::readlinkat(&self.cursor.dir, &name[..], Vec::new())?.into_bytes();
            return Record::Symlink { name, attributes, target }.write(self.archive);
        }
        Record::Node { name, attributes }.write(self.archive)
    }

    /// Saves the parts of `file` that are not holes, so that its size costs neither time nor room.
    fn save_extents(&mut self, file: &File, size: u64) -> io::Result<()> {
        let mut end = 0;
        while end < size {
            let offset = match rustix::fs::seek(file, SeekFrom::Data(end)) {
                Ok(offset) if offset < size => offset,
                Ok(_) | Err(Errno::NXIO) => break,
                Err(error) => return Err(error.into()),
            };
            end = rustix::fs::seek(file, SeekFrom::Hole(offset))?.min(size);
            let length = end.saturating_sub(offset);
            Record::Extent { offset, length }.write(self.archive)?;
            rustix::fs::seek(file, SeekFrom::Start(offset))?;
            if io::copy(&mut file.take(length), self.archive)? < length {
                return Err(io::Error::other("it shrank while it was read"));
            }
        }
        Record::End.write(self.archive)
    }
}

/// Returns an inode's attributes as the sandbox's programs see them.
fn attributes_of(metadata: &Metadata, xattrs: Vec<Xattr>) -> Attributes {
    let as_seen = |(name, value): Xattr| match name.strip_prefix(ESCAPED_XATTR_PREFIX) {
        Some(rest) => Some(([OVERLAY_XATTR_PREFIX, rest].concat(), value)),
        None if is_kept_xattr(&name) && !name.starts_with(OVERLAY_XATTR_PREFIX) => Some((name, value)),
        None => None,
    };
    Attributes {
        mode: metadata.mode(),
        uid: metadata.uid(),
        gid: metadata.gid(),
        accessed: Timespec { tv_sec: metadata.atime(), tv_nsec: metadata.atime_nsec() },
        modified: Timespec { tv_sec: metadata.mtime(), tv_nsec: metadata.mtime_nsec() },
        xattrs: xattrs.into_iter().filter_map(as_seen).collect(),
    }
}
