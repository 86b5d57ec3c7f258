//! Applying one layer to a tree.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, PermissionsExt, lchown, symlink};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps, XattrFlags};
use serde::{Deserialize, Serialize};
use tar::{Archive, Entry, EntryType, Header};

use crate::account::id_or_nobody;
use crate::pax::{self, Records};
use crate::resolve::{climbs_out, remove, resolve};
use crate::{OPAQUE, WHITEOUT, XATTR_KEY, is_carried};

/// Deeper trees outrun the stack of whatever walks them.
pub const MAX_DEPTH: usize = 256;
/// What an entry takes on disk besides its content, so that a flood of empty ones is bounded too.
const ENTRY_BYTES: u64 = 4096;

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Bounds {
    pub bytes: u64,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Applied {
    pub bytes: u64,
    /// It stopped at its bound.
    pub is_too_large: bool,
    /// How many of each kind of thing were not taken as they came.
    pub notes: BTreeMap<String, u64>,
}

/// Keeps a copy of what it reads while it has somewhere to put it, and that is only ever headers.
struct Recorded<'a, R>(R, &'a RefCell<Option<Vec<u8>>>);

impl<R: Read> Read for Recorded<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        if let Some(headers) = &mut *self.1.borrow_mut() {
            headers.extend(&buffer[..length]);
            if headers.len() as u64 > pax::MAX_BYTES {
                return Err(io::Error::other("an entry's headers exceed 1 MiB"));
            }
        }
        Ok(length)
    }
}

struct Unpacker<'a> {
    root: &'a Path,
    bounds: Bounds,
    applied: Applied,
    /// What this layer has put in, and the directories above that. Its whiteouts spare these.
    fresh: HashSet<PathBuf>,
    /// Filling a directory changes its time, so these are set last.
    times: Vec<(PathBuf, u64)>,
}

/// After an error the tree is half changed, and must be discarded.
pub fn apply(root: &Path, layer: impl Read, bounds: Bounds) -> Result<Applied> {
    let headers = RefCell::new(Some(Vec::new()));
    let mut archive = Archive::new(Recorded(layer, &headers));
    let mut unpacker =
        Unpacker { root, bounds, applied: Applied::default(), fresh: HashSet::new(), times: Vec::new() };
    for entry in archive.entries()? {
        let mut entry = entry.context("it is no whole tar archive")?;
        if !unpacker.charge(entry.size().saturating_add(ENTRY_BYTES)) {
            break;
        }
        let between = headers.take().unwrap_or_default();
        let records = Records::among(&between)?;
        let name = path_from(&records, "path").map_or_else(|| entry.path().map(Into::into), Ok)?;
        unpacker.take(&name, &mut entry, &records).with_context(|| format!("at {name:?}"))?;
        io::copy(&mut entry, &mut io::sink())?;
        headers.replace(Some(Vec::new()));
    }
    for (dir, time) in &unpacker.times {
        // A later entry may have put a link above it.
        if resolve(root, dir).is_ok_and(|real| real == *dir) && root.join(dir).is_dir() {
            set_time(&root.join(dir), *time)?;
        }
    }
    Ok(unpacker.applied)
}

/// Leaves a hole for each page of zeroes, so that a sparse file takes no more room than it did. Returns the size.
fn write_sparse(mut content: impl Read, file: &File) -> io::Result<u64> {
    const PAGE: usize = 4096;
    let (mut bytes, mut size) = (Vec::new(), 0);
    while content.by_ref().take(128 << 10).read_to_end(&mut bytes)? > 0 {
        let holes: Vec<_> = bytes.chunks(PAGE).map(|page| page == [0; PAGE]).collect();
        let mut start = 0;
        for run in holes.chunk_by(bool::eq) {
            let end = bytes.len().min(start + run.len() * PAGE);
            (!run[0]).then(|| file.write_all_at(&bytes[start..end], size + start as u64)).transpose()?;
            start = end;
        }
        size += bytes.len() as u64;
        bytes.clear();
    }
    file.set_len(size).map(|()| size)
}

impl Unpacker<'_> {
    fn charge(&mut self, bytes: u64) -> bool {
        self.applied.bytes = self.applied.bytes.saturating_add(bytes);
        self.applied.is_too_large = self.applied.bytes > self.bounds.bytes;
        !self.applied.is_too_large
    }

    fn note(&mut self, what: &str) {
        *self.applied.notes.entry(what.into()).or_default() += 1;
    }

    /// Where a name in the layer is in the tree. A link at its very end is not followed.
    fn locate(&self, name: &Path) -> Result<PathBuf> {
        ensure!(!climbs_out(0, name), "the path {name:?} leaves the root");
        let real = match (name.parent(), name.components().next_back()) {
            (Some(parent), Some(Component::Normal(last))) => resolve(self.root, parent)?.join(last),
            _ => resolve(self.root, name)?,
        };
        ensure!(real.components().count() <= MAX_DEPTH, "it lies more than {MAX_DEPTH} directories deep");
        Ok(real)
    }

    fn take(&mut self, name: &Path, entry: &mut Entry<'_, impl Read>, records: &Records) -> Result<()> {
        let kind = entry.header().entry_type();
        if kind == EntryType::XGlobalHeader {
            return Ok(());
        }
        ensure!(
            records.number("size").is_none_or(|size| size == entry.size()),
            "its headers disagree on its size"
        );
        let real = self.locate(name)?;
        let (place, parent) = (self.root.join(&real), real.parent().unwrap_or(&real));
        let last = real.file_name().unwrap_or_default().as_bytes();
        if last == OPAQUE.as_bytes() {
            self.make_parents(parent)?;
            return Ok(self.clear_older_below(parent)?);
        } else if let Some(hidden) = last.strip_prefix(WHITEOUT.as_bytes()) {
            ensure!(!matches!(hidden, b"" | b"." | b".."), "the whiteout names no file");
            return Ok(self.clear_older(&parent.join(OsStr::from_bytes(hidden)))?);
        }
        // Old archives mark a directory only by the slash.
        let is_dir = kind.is_dir() || (kind.is_file() && name.as_os_str().as_bytes().ends_with(b"/"));
        ensure!(is_dir || !last.is_empty(), "the root must be a directory");
        self.make_parents(parent)?;
        let target = path_from(records, "linkpath").unwrap_or(entry.link_name()?.unwrap_or_default().into());
        if kind.is_hard_link() && self.locate(&target)? == real {
            return Ok(());
        } else if !(is_dir && place.symlink_metadata().is_ok_and(|found| found.is_dir())) {
            remove(&place)?;
        }
        self.fresh.insert(real.clone());

        match kind {
            _ if is_dir => fs::create_dir_all(&place)?,
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                let size = write_sparse(&mut *entry, &File::create_new(&place)?)?;
                ensure!(size == entry.size(), "the archive ends inside it");
            }
            EntryType::Symlink if climbs_out(parent.components().count(), &target) => {
                self.note("links that leave the root were dropped");
                return Ok(());
            }
            EntryType::Symlink => symlink(&target, &place)?,
            EntryType::Link => return self.link(&target, &place),
            EntryType::Fifo => rustix::fs::mknodat(CWD, &place, FileType::Fifo, Mode::empty(), 0)?,
            EntryType::Char | EntryType::Block => {
                self.note("device nodes were dropped");
                return Ok(());
            }
            _ => bail!("it has the unknown type {:?}", char::from(kind.as_byte())),
        }
        self.set_attributes(entry.header(), records, &place)?;
        let time = entry.header().mtime().unwrap_or(0);
        if is_dir {
            self.times.push((real, time));
            return Ok(());
        }
        Ok(set_time(&place, time)?)
    }

    fn make_parents(&mut self, parent: &Path) -> Result<()> {
        fs::create_dir_all(self.root.join(parent)).context("making the directory that it lies in")?;
        let unseen: Vec<_> = parent.ancestors().take_while(|dir| !self.fresh.contains(*dir)).collect();
        self.applied.bytes = self.applied.bytes.saturating_add(unseen.len() as u64 * ENTRY_BYTES);
        self.fresh.extend(unseen.into_iter().map(Path::to_owned));
        Ok(())
    }

    fn link(&mut self, target: &Path, place: &Path) -> Result<()> {
        let real = self.locate(target)?;
        let source = self.root.join(&real);
        match source.symlink_metadata() {
            Err(_) if self.fresh.contains(&real) => self.note("hard links to dropped files were dropped"),
            // From its new place it could climb out.
            Ok(found) if found.is_symlink() && !fs::read_link(&source)?.is_absolute() => {
                let from_root =
                    Path::new("/").join(real.parent().unwrap_or(&real)).join(fs::read_link(&source)?);
                symlink(from_root, place)?;
            }
            _ => fs::hard_link(source, place).with_context(|| format!("linking it to {target:?}"))?,
        }
        Ok(())
    }

    /// In this order, because a change of owner clears setuid bits and capabilities.
    fn set_attributes(&mut self, header: &Header, records: &Records, place: &Path) -> Result<()> {
        let [uid, gid] = [("uid", header.uid()), ("gid", header.gid())]
            .map(|(key, id)| records.number(key).or(id.ok()).unwrap_or(0));
        let owner = [uid, gid].map(id_or_nobody);
        if owner.map(u64::from) != [uid, gid] {
            self.note("files with an owner above 65535 were given to nobody");
        }
        lchown(place, Some(owner[0]), Some(owner[1])).context("setting its owner")?;
        if !header.entry_type().is_symlink() {
            fs::set_permissions(place, Permissions::from_mode(header.mode()? & 0o7777))?;
        }
        for (key, value) in &records.0 {
            ensure!(!key.starts_with(b"GNU.sparse."), "it is a sparse file; pack it without `--sparse`");
            let set = |name| rustix::fs::lsetxattr(place, name, value, XattrFlags::empty());
            if let Some(name) = key.strip_prefix(XATTR_KEY.as_bytes())
                && !(is_carried(name) && set(name).is_ok())
            {
                self.note("extended attributes were dropped");
            }
        }
        Ok(())
    }

    /// Removes what earlier layers left at and below `real`.
    fn clear_older(&self, real: &Path) -> io::Result<()> {
        let place = self.root.join(real);
        if !self.fresh.contains(real) {
            remove(&place)
        } else if place.symlink_metadata().is_ok_and(|found| found.is_dir()) {
            self.clear_older_below(real)
        } else {
            Ok(())
        }
    }

    fn clear_older_below(&self, dir: &Path) -> io::Result<()> {
        fs::read_dir(self.root.join(dir))?
            .try_for_each(|entry| self.clear_older(&dir.join(entry?.file_name())))
    }
}

fn path_from(records: &Records, key: &str) -> Option<PathBuf> {
    records.get(key).map(|bytes| OsStr::from_bytes(bytes).into())
}

fn set_time(place: &Path, seconds: u64) -> io::Result<()> {
    let time = Timespec { tv_sec: seconds.try_into().unwrap_or(0), tv_nsec: 0 };
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(rustix::fs::utimensat(CWD, place, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}
