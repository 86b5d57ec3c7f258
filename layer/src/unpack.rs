//! This module applies one layer to a tree.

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
use crate::format::{OPAQUE_WHITEOUT, WHITEOUT_PREFIX, XATTR_KEY_PREFIX, is_preserved_xattr};
use crate::pax::{self, PaxRecords};
use crate::resolve::{climbs_out, remove, resolve};

/// A tree is at most this many directories deep, since a deeper one would overflow the stack of whatever walks it.
pub const MAX_DEPTH: usize = 256;

/// Each entry counts as this many bytes besides its content, so that a flood of empty entries is bounded too.
const ENTRY_BYTES: u64 = 4096;

/// `UnpackLimits` bounds the disk space that one layer may take.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct UnpackLimits {
    pub bytes: u64,
}

/// An `UnpackReport` says what applying a layer did.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct UnpackReport {
    /// This many bytes were counted against the limit.
    pub bytes: u64,
    /// Unpacking stopped early, because the layer exceeds the limit.
    pub is_too_large: bool,
    /// This counts the entries that were dropped or altered, by a description of what was done to them.
    pub notes: BTreeMap<String, u64>,
}

/// A `HeaderRecorder` is a reader that keeps a copy of a tar's raw headers, so that [`PaxRecords`] can parse them.
struct HeaderRecorder<'a, R> {
    inner: R,
    /// This is `None` while an entry's content is being read, so that only headers are copied.
    headers: &'a RefCell<Option<Vec<u8>>>,
}

impl<R: Read> Read for HeaderRecorder<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.inner.read(buffer)?;
        if let Some(headers) = &mut *self.headers.borrow_mut() {
            headers.extend(&buffer[..length]);
            if headers.len() as u64 > pax::MAX_HEADER_BYTES {
                return Err(io::Error::other("an entry's headers exceed 1 MiB"));
            }
        }
        Ok(length)
    }
}

/// An `Unpacker` holds the state of applying one layer.
struct Unpacker<'a> {
    root: &'a Path,
    limits: UnpackLimits,
    report: UnpackReport,
    /// These are the paths that this layer has added, and the directories above them. Its whiteouts spare these.
    added: HashSet<PathBuf>,
    /// Filling a directory changes its time, so these are set last.
    dir_times: Vec<DirTime>,
}

/// A `DirTime` is a directory's modification time, in seconds from the Unix epoch.
struct DirTime {
    dir: PathBuf,
    mtime: u64,
}

/// Applies the tar in `layer` to the tree at `root`. After an error the tree is half changed, and must be discarded.
pub fn apply(root: &Path, layer: impl Read, limits: UnpackLimits) -> Result<UnpackReport> {
    let headers = RefCell::new(Some(Vec::new()));
    let mut archive = Archive::new(HeaderRecorder { inner: layer, headers: &headers });
    let mut unpacker = Unpacker {
        root,
        limits,
        report: UnpackReport::default(),
        added: HashSet::new(),
        dir_times: Vec::new(),
    };
    for entry in archive.entries()? {
        let mut entry = entry.context("it is no whole tar archive")?;
        if !unpacker.charge(entry.size().saturating_add(ENTRY_BYTES)) {
            break;
        }
        let raw_headers = headers.take().unwrap_or_default();
        let records = PaxRecords::find_in_headers(&raw_headers)?;
        let name = match path_from(&records, "path") {
            Some(name) => name,
            None => entry.path()?.into(),
        };
        unpacker.unpack_entry(&name, &mut entry, &records).with_context(|| format!("at {name:?}"))?;
        io::copy(&mut entry, &mut io::sink())?;
        headers.replace(Some(Vec::new()));
    }
    for DirTime { dir, mtime } in &unpacker.dir_times {
        // A later entry may have put a link above the directory.
        if resolve(root, dir).is_ok_and(|resolved| resolved == *dir) && root.join(dir).is_dir() {
            set_time(&root.join(dir), *mtime)?;
        }
    }
    Ok(unpacker.report)
}

/// Writes `content` to `file` and returns its size. Each page of zeroes becomes a hole, so that a sparse file takes no
/// more room than it did.
fn write_sparse(mut content: impl Read, file: &File) -> io::Result<u64> {
    const PAGE: usize = 4096;
    let mut bytes = Vec::new();
    let mut size = 0;
    while content.by_ref().take(128 << 10).read_to_end(&mut bytes)? > 0 {
        let holes: Vec<_> = bytes.chunks(PAGE).map(|page| page == [0; PAGE]).collect();
        let mut start = 0;
        for run in holes.chunk_by(bool::eq) {
            let end = bytes.len().min(start + run.len() * PAGE);
            let is_hole = run[0];
            if !is_hole {
                file.write_all_at(&bytes[start..end], size + start as u64)?;
            }
            start = end;
        }
        size += bytes.len() as u64;
        bytes.clear();
    }
    file.set_len(size)?;
    Ok(size)
}

impl Unpacker<'_> {
    /// Counts `bytes` against the limit, and returns whether the layer is still within it.
    fn charge(&mut self, bytes: u64) -> bool {
        self.report.bytes = self.report.bytes.saturating_add(bytes);
        self.report.is_too_large = self.report.bytes > self.limits.bytes;
        !self.report.is_too_large
    }

    fn note(&mut self, what: &str) {
        *self.report.notes.entry(what.into()).or_default() += 1;
    }

    /// Resolves a name in the layer to a path in the tree. A link in its last component is not followed.
    fn locate(&self, name: &Path) -> Result<PathBuf> {
        ensure!(!climbs_out(0, name), "the path {name:?} leaves the root");
        let resolved = match (name.parent(), name.components().next_back()) {
            (Some(parent), Some(Component::Normal(last))) => resolve(self.root, parent)?.join(last),
            _ => resolve(self.root, name)?,
        };
        ensure!(resolved.components().count() <= MAX_DEPTH, "it lies more than {MAX_DEPTH} directories deep");
        Ok(resolved)
    }

    /// Applies one entry: a whiteout, or a file that replaces whatever has its name.
    fn unpack_entry(
        &mut self,
        name: &Path,
        entry: &mut Entry<'_, impl Read>,
        records: &PaxRecords,
    ) -> Result<()> {
        let kind = entry.header().entry_type();
        if kind == EntryType::XGlobalHeader {
            return Ok(());
        }
        ensure!(
            records.number("size").is_none_or(|size| size == entry.size()),
            "its headers disagree on its size"
        );
        let resolved = self.locate(name)?;
        let full_path = self.root.join(&resolved);
        let parent = resolved.parent().unwrap_or(&resolved);
        let last = resolved.file_name().unwrap_or_default().as_bytes();
        if last == OPAQUE_WHITEOUT.as_bytes() {
            self.make_parents(parent)?;
            return Ok(self.remove_older_below(parent)?);
        }
        if let Some(hidden) = last.strip_prefix(WHITEOUT_PREFIX.as_bytes()) {
            ensure!(!matches!(hidden, b"" | b"." | b".."), "the whiteout names no file");
            return Ok(self.remove_older(&parent.join(OsStr::from_bytes(hidden)))?);
        }
        // Old archives mark a directory only by the slash.
        let is_dir = kind.is_dir() || (kind.is_file() && name.as_os_str().as_bytes().ends_with(b"/"));
        ensure!(is_dir || !last.is_empty(), "the root must be a directory");
        self.make_parents(parent)?;
        let target = path_from(records, "linkpath").unwrap_or(entry.link_name()?.unwrap_or_default().into());
        if kind.is_hard_link() && self.locate(&target)? == resolved {
            return Ok(());
        }
        let merges_dirs = is_dir && full_path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir());
        if !merges_dirs {
            remove(&full_path)?;
        }
        self.added.insert(resolved.clone());

        match kind {
            _ if is_dir => fs::create_dir_all(&full_path)?,
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                let size = write_sparse(&mut *entry, &File::create_new(&full_path)?)?;
                ensure!(size == entry.size(), "the archive ends inside it");
            }
            EntryType::Symlink if climbs_out(parent.components().count(), &target) => {
                self.note("links that leave the root were dropped");
                return Ok(());
            }
            EntryType::Symlink => symlink(&target, &full_path)?,
            EntryType::Link => return self.make_hard_link(&target, &full_path),
            EntryType::Fifo => rustix::fs::mknodat(CWD, &full_path, FileType::Fifo, Mode::empty(), 0)?,
            EntryType::Char | EntryType::Block => {
                self.note("device nodes were dropped");
                return Ok(());
            }
            _ => bail!("it has the unknown type {:?}", char::from(kind.as_byte())),
        }
        self.set_attributes(entry.header(), records, &full_path)?;
        let mtime = entry.header().mtime().unwrap_or(0);
        if is_dir {
            self.dir_times.push(DirTime { dir: resolved, mtime });
            return Ok(());
        }
        Ok(set_time(&full_path, mtime)?)
    }

    /// Makes the directories above an entry, and counts those that are new to this layer against the limit.
    fn make_parents(&mut self, parent: &Path) -> Result<()> {
        fs::create_dir_all(self.root.join(parent)).context("making the directory that it lies in")?;
        let unseen: Vec<_> = parent.ancestors().take_while(|dir| !self.added.contains(*dir)).collect();
        self.report.bytes = self.report.bytes.saturating_add(unseen.len() as u64 * ENTRY_BYTES);
        self.added.extend(unseen.into_iter().map(Path::to_owned));
        Ok(())
    }

    fn make_hard_link(&mut self, target: &Path, full_path: &Path) -> Result<()> {
        let resolved = self.locate(target)?;
        let source = self.root.join(&resolved);
        match source.symlink_metadata() {
            Err(_) if self.added.contains(&resolved) => self.note("hard links to dropped files were dropped"),
            // A relative symbolic link could climb out of the root from its new directory, so it is made absolute.
            Ok(metadata) if metadata.is_symlink() && !fs::read_link(&source)?.is_absolute() => {
                let from_root =
                    Path::new("/").join(resolved.parent().unwrap_or(&resolved)).join(fs::read_link(&source)?);
                symlink(from_root, full_path)?;
            }
            _ => fs::hard_link(source, full_path).with_context(|| format!("linking it to {target:?}"))?,
        }
        Ok(())
    }

    /// Sets the owner, then the mode, then the extended attributes, because a change of owner clears setuid bits and
    /// capabilities.
    fn set_attributes(&mut self, header: &Header, records: &PaxRecords, full_path: &Path) -> Result<()> {
        let stated_uid = records.number("uid").or(header.uid().ok()).unwrap_or(0);
        let stated_gid = records.number("gid").or(header.gid().ok()).unwrap_or(0);
        let uid = id_or_nobody(stated_uid);
        let gid = id_or_nobody(stated_gid);
        if u64::from(uid) != stated_uid || u64::from(gid) != stated_gid {
            self.note("files with an owner above 65535 were given to nobody");
        }
        lchown(full_path, Some(uid), Some(gid)).context("setting its owner")?;
        if !header.entry_type().is_symlink() {
            fs::set_permissions(full_path, Permissions::from_mode(header.mode()? & 0o7777))?;
        }
        for (key, value) in records.iter() {
            ensure!(!key.starts_with(b"GNU.sparse."), "it is a sparse file; pack it without `--sparse`");
            let set = |name| rustix::fs::lsetxattr(full_path, name, value, XattrFlags::empty());
            if let Some(name) = key.strip_prefix(XATTR_KEY_PREFIX.as_bytes())
                && !(is_preserved_xattr(name) && set(name).is_ok())
            {
                self.note("extended attributes were dropped");
            }
        }
        Ok(())
    }

    /// Removes what earlier layers left at and below `resolved`.
    fn remove_older(&self, resolved: &Path) -> io::Result<()> {
        let full_path = self.root.join(resolved);
        if !self.added.contains(resolved) {
            remove(&full_path)
        } else if full_path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir()) {
            self.remove_older_below(resolved)
        } else {
            Ok(())
        }
    }

    fn remove_older_below(&self, dir: &Path) -> io::Result<()> {
        for entry in fs::read_dir(self.root.join(dir))? {
            self.remove_older(&dir.join(entry?.file_name()))?;
        }
        Ok(())
    }
}

fn path_from(records: &PaxRecords, key: &str) -> Option<PathBuf> {
    records.get(key).map(|bytes| OsStr::from_bytes(bytes).into())
}

fn set_time(full_path: &Path, seconds: u64) -> io::Result<()> {
    let time = Timespec { tv_sec: seconds.try_into().unwrap_or(0), tv_nsec: 0 };
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(rustix::fs::utimensat(CWD, full_path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}
