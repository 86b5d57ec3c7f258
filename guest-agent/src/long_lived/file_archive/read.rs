//! This module restores a tree from an archive. Nothing else may change the tree meanwhile.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};

use anyhow::{Context, Result, bail};
use rustix::fs::{AtFlags, FileType, Gid, Mode, OFlags, Uid, XattrFlags};
use rustix::io::Errno;

use super::record::{Attributes, Record, damaged};
use super::{is_kept_xattr, names_in, open_in};
use crate::sys::files;

/// Reads the next tree of `archive`, and lays it over what is in `top`.
pub fn restore_tree(top: &File, archive: &mut impl Read) -> Result<()> {
    let Record::Dir { attributes, .. } = Record::read(archive)? else { bail!(damaged()) };
    let mut restorer = TreeRestorer {
        top,
        dir: top.try_clone()?,
        open_dirs: vec![OpenDir { index: None, attributes }],
        dirs: Vec::new(),
        inodes: Vec::new(),
    };
    while !restorer.open_dirs.is_empty() {
        let record = Record::read(archive).context("reading the stored files")?;
        restorer.restore(record, archive)?;
    }
    Ok(())
}

struct TreeRestorer<'a> {
    top: &'a File,
    /// This is the directory that is being filled, which is the last of `open_dirs`.
    dir: File,
    open_dirs: Vec<OpenDir>,
    /// These are the places of the directories so far.
    dirs: Vec<Place>,
    /// These are the places of the other inodes so far, which is how a hard link finds its file.
    inodes: Vec<Place>,
}

/// An `OpenDir` gets its attributes last. Filling it would change its times, and pass its default ACL on.
struct OpenDir {
    /// This is its index in [`TreeRestorer::dirs`], or `None` for the top.
    index: Option<usize>,
    attributes: Attributes,
}

/// A `Place` is a name in the directory whose [`OpenDir::index`] is `parent`.
struct Place {
    parent: Option<usize>,
    name: Vec<u8>,
}

impl TreeRestorer<'_> {
    fn restore(&mut self, record: Record, archive: &mut impl Read) -> Result<()> {
        let name = match &record {
            Record::End => return self.end_dir().context("restoring a directory"),
            Record::Extent { .. } => bail!(damaged()),
            Record::Dir { name, .. }
            | Record::File { name, .. }
            | Record::Symlink { name, .. }
            | Record::Node { name, .. }
            | Record::HardLink { name, .. }
            | Record::Removed { name } => name.clone(),
        };
        if matches!(&name[..], b"" | b"." | b"..") || name.contains(&b'/') {
            bail!(damaged());
        }
        self.restore_entry(&name, record, archive)
            .with_context(|| format!("restoring {:?}", String::from_utf8_lossy(&name)))
    }

    fn restore_entry(&mut self, name: &[u8], record: Record, archive: &mut impl Read) -> io::Result<()> {
        let place = Place { parent: self.open_dirs.last().and_then(|dir| dir.index), name: name.to_vec() };
        let merges = matches!(record, Record::Dir { is_opaque: false, .. })
            && open_in(&self.dir, name, OFlags::DIRECTORY).is_ok();
        if !merges {
            remove_all(&self.dir, name)?;
        }
        match record {
            Record::Dir { attributes, .. } => {
                if !merges {
                    rustix::fs::mkdirat(&self.dir, name, Mode::RWXU)?;
                }
                self.dir = open_in(&self.dir, name, OFlags::DIRECTORY)?;
                self.open_dirs.push(OpenDir { index: Some(self.dirs.len()), attributes });
                self.dirs.push(place);
                return Ok(());
            }
            Record::File { attributes, size, .. } => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let file = File::from(rustix::fs::openat(&self.dir, name, flags, Mode::RUSR | Mode::WUSR)?);
                restore_extents(&file, archive)?;
                file.set_len(size)?;
                set_attributes(&file, &attributes)?;
            }
            Record::Symlink { attributes, target, .. } => {
                rustix::fs::symlinkat(&target[..], &self.dir, name)?;
                set_attributes_by_name(&self.dir, name, &attributes)?;
            }
            Record::Node { attributes, .. } => {
                rustix::fs::mknodat(
                    &self.dir,
                    name,
                    FileType::from_raw_mode(attributes.mode),
                    Mode::empty(),
                    0,
                )?;
                set_attributes_by_name(&self.dir, name, &attributes)?;
            }
            Record::HardLink { number, .. } => return self.make_hard_link(name, number),
            Record::Removed { .. } | Record::Extent { .. } | Record::End => return Ok(()),
        }
        self.inodes.push(place);
        Ok(())
    }

    fn end_dir(&mut self) -> io::Result<()> {
        let OpenDir { index, attributes } = self.open_dirs.pop().ok_or_else(damaged)?;
        let parent = index.map(|_| open_in(&self.dir, b"..", OFlags::DIRECTORY)).transpose()?;
        set_attributes(&self.dir, &attributes)?;
        if let Some(parent) = parent {
            self.dir = parent;
        }
        Ok(())
    }

    fn make_hard_link(&self, name: &[u8], number: u64) -> io::Result<()> {
        let first =
            usize::try_from(number).ok().and_then(|number| self.inodes.get(number)).ok_or_else(damaged)?;
        let upwards: Vec<_> = std::iter::successors(first.parent, |&index| self.dirs[index].parent).collect();
        let mut dir = self.top.try_clone()?;
        for index in upwards.into_iter().rev() {
            dir = open_in(&dir, &self.dirs[index].name, OFlags::DIRECTORY)?;
        }
        Ok(rustix::fs::linkat(dir, &first.name[..], &self.dir, name, AtFlags::empty())?)
    }
}

fn restore_extents(mut file: &File, archive: &mut impl Read) -> io::Result<()> {
    loop {
        match Record::read(archive)? {
            Record::End => return Ok(()),
            Record::Extent { offset, length } => {
                file.seek(SeekFrom::Start(offset))?;
                // If the archive ends early, the next record is found missing.
                io::copy(&mut archive.by_ref().take(length), &mut file)?;
            }
            _ => return Err(damaged()),
        }
    }
}

/// Removes what the image has at `name`. An image's depth is bounded, and so the recursion is.
fn remove_all(dir: &File, name: &[u8]) -> io::Result<()> {
    match rustix::fs::unlinkat(dir, name, AtFlags::empty()) {
        Ok(()) | Err(Errno::NOENT) => Ok(()),
        Err(Errno::ISDIR) => {
            let below = open_in(dir, name, OFlags::DIRECTORY)?;
            for child in names_in(&below)? {
                remove_all(&below, &child)?;
            }
            Ok(rustix::fs::unlinkat(dir, name, AtFlags::REMOVEDIR)?)
        }
        Err(error) => Err(error.into()),
    }
}

/// Sets the owner first, because a change of owner clears setuid bits and capabilities.
fn set_attributes(file: &File, attributes: &Attributes) -> io::Result<()> {
    rustix::fs::fchown(file, Some(Uid::from_raw(attributes.uid)), Some(Gid::from_raw(attributes.gid)))?;
    // A directory of the image may have had others, and a new file may have inherited an ACL.
    for (name, _) in files::read_xattrs(file)? {
        if is_kept_xattr(&name) {
            rustix::fs::fremovexattr(file, &name[..])?;
        }
    }
    for (name, value) in &attributes.xattrs {
        match rustix::fs::fsetxattr(file, &name[..], value, XattrFlags::empty()) {
            // An older kernel than the one that saved the file must still open the sandbox.
            Ok(()) | Err(Errno::OPNOTSUPP) => {}
            Err(error) => return Err(error.into()),
        }
    }
    rustix::fs::fchmod(file, Mode::from_raw_mode(attributes.mode))?;
    Ok(rustix::fs::futimens(file, &attributes.times())?)
}

/// Does what [`set_attributes`] does, for an entry that cannot be opened.
fn set_attributes_by_name(dir: &File, name: &[u8], attributes: &Attributes) -> io::Result<()> {
    let uid = Uid::from_raw(attributes.uid);
    let gid = Gid::from_raw(attributes.gid);
    rustix::fs::chownat(dir, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?;
    if FileType::from_raw_mode(attributes.mode) != FileType::Symlink {
        rustix::fs::chmodat(dir, name, Mode::from_raw_mode(attributes.mode), AtFlags::empty())?;
    }
    Ok(rustix::fs::utimensat(dir, name, &attributes.times(), AtFlags::SYMLINK_NOFOLLOW)?)
}
