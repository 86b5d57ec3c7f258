//! What a program did to a writable share is found by listing the share before and after.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use flashpan_protocol::{GuestPath, MAX_SHARED_ENTRIES, Reply, Restrictions, ShareAccess, ShareEntry};

use super::download::{DownloadContent, DownloadEntry, FileDownload};
use crate::guest::Guest;
use crate::sys::files::{self, StagedName};

/// Holes are sent as zeroes. Files with more than this between them are left out, so that the rest arrive in time.
const MAX_HOLE_BYTES: u64 = 2 << 30;

/// A `ShareListing` maps every path in a share to its state at one moment.
type ShareListing = BTreeMap<PathBuf, EntryState>;

/// A `ShareBaselines` holds the writable shares as they were when the program started.
#[derive(Debug, Default)]
pub struct ShareBaselines {
    baselines: Vec<ShareBaseline>,
}

#[derive(Debug)]
struct ShareBaseline {
    share: GuestPath,
    listing: ShareListing,
}

impl ShareBaselines {
    /// Lists the writable shares that `restrictions` name.
    pub fn record(guest: &Guest, restrictions: &Restrictions) -> Result<ShareBaselines> {
        let mut baselines = Vec::new();
        for (share, access) in &restrictions.copied_shares {
            if *access == ShareAccess::ReadWrite {
                baselines.push(ShareBaseline { share: share.clone(), listing: list_share(guest, share)? });
            }
        }
        Ok(ShareBaselines { baselines })
    }

    /// Returns a download of what has changed in `share`, or of `everything` in it. Removals come first, and
    /// deepest first.
    pub fn changes(&self, guest: &Guest, share: &GuestPath, everything: bool) -> Result<FileDownload> {
        let baseline = self.baselines.iter().find(|baseline| baseline.share == *share);
        let nothing = ShareListing::new();
        let before = if everything { &nothing } else { &baseline.context("no such share")?.listing };
        let root = File::open(guest.root())?;
        // What could not be read must not be taken for removed.
        let Ok(after) = list_share(guest, share) else {
            return Ok(FileDownload::new(root, Vec::new(), true));
        };
        // A directory that has replaced a file, or the reverse, is a removal and then a change.
        let removed = before
            .iter()
            .rev()
            .filter(|(path, old)| after.get(*path).is_none_or(|new| new.is_dir() != old.is_dir()))
            .map(|(path, _)| (path, None));
        let changed = after
            .iter()
            .filter(|(path, new)| before.get(*path) != Some(new))
            .map(|(path, new)| (path, Some(new)));

        let share_dir = guest.resolve(share);
        let mut entries = Vec::new();
        let mut truncated = false;
        let mut holes_left = MAX_HOLE_BYTES;
        // gVisor counts a file's holes among its blocks, but what exceeds the whole disk can only be holes.
        let disk_bytes = rustix::fs::statvfs(&share_dir)
            .map_or(u64::MAX, |space| space.f_blocks.saturating_mul(space.f_frsize));
        for (path, state) in removed.chain(changed) {
            if let Some(&EntryState::File { size, hole_bytes, .. }) = state {
                let hole_bytes = hole_bytes.max(size.saturating_sub(disk_bytes));
                if hole_bytes > holes_left {
                    truncated = true;
                    continue;
                }
                holes_left -= hole_bytes;
            }
            match describe_change(guest, share, &share_dir, path, state) {
                Some(entry) => entries.push(entry),
                None => truncated = true,
            }
        }
        Ok(FileDownload::new(root, entries, truncated))
    }
}

fn list_share(guest: &Guest, share: &GuestPath) -> Result<ShareListing> {
    let mut listing = ShareListing::new();
    // The limit is doubled because the request's own files may lie in the share too.
    files::walk(&guest.resolve(share), 2 * MAX_SHARED_ENTRIES, |path, metadata| {
        if let Some(state) = EntryState::of(path, metadata).filter(|_| StagedName::of(path).is_none()) {
            listing.insert(path.to_owned(), state);
        }
    })
    .with_context(|| format!("reading {}", share.as_str()))?;
    Ok(listing)
}

/// Describes the new `state` of `path`, or with `None` its removal. Returns `None` if the protocol cannot
/// carry the name or the link's target.
fn describe_change(
    guest: &Guest,
    share: &GuestPath,
    share_dir: &Path,
    path: &Path,
    state: Option<&EntryState>,
) -> Option<DownloadEntry> {
    let from_root = path.strip_prefix(guest.root()).ok()?.to_str()?;
    let entry = match state {
        Some(state) => Some(state.to_share_entry()?),
        None => None,
    };
    let content = match state {
        Some(&EntryState::File { size, .. }) => Some(DownloadContent { path: from_root.to_owned(), size }),
        _ => None,
    };
    let path = share.join(path.strip_prefix(share_dir).ok()?.to_str()?).ok()?;
    Some(DownloadEntry { header: Reply::Changed { path, entry }, content })
}

/// An `EntryState` holds enough about a directory entry to tell whether it has changed.
#[derive(Debug, PartialEq)]
enum EntryState {
    Dir {
        mode: u32,
    },
    /// A program can put back a file's modification time, but not its ctime.
    File {
        mode: u32,
        size: u64,
        hole_bytes: u64,
        modified: Duration,
        ctime_seconds: i64,
        ctime_nanoseconds: i64,
    },
    Link {
        target: PathBuf,
    },
}

impl EntryState {
    /// Returns `None` for pipes and sockets, which shares do not carry.
    fn of(path: &Path, metadata: &Metadata) -> Option<EntryState> {
        let mode = metadata.mode() & 0o777;
        if metadata.is_dir() {
            return Some(EntryState::Dir { mode });
        }
        if !metadata.is_file() {
            return Some(EntryState::Link { target: fs::read_link(path).ok()? });
        }
        Some(EntryState::File {
            mode,
            size: metadata.len(),
            hole_bytes: metadata.len().saturating_sub(metadata.blocks() * 512),
            modified: metadata.modified().ok()?.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default(),
            ctime_seconds: metadata.ctime(),
            ctime_nanoseconds: metadata.ctime_nsec(),
        })
    }

    fn is_dir(&self) -> bool {
        matches!(self, EntryState::Dir { .. })
    }

    fn to_share_entry(&self) -> Option<ShareEntry> {
        Some(match *self {
            EntryState::Dir { mode } => ShareEntry::Dir { mode },
            EntryState::File { mode, modified, .. } => ShareEntry::File { mode, modified },
            EntryState::Link { ref target } => ShareEntry::Link { target: target.to_str()?.into() },
        })
    }
}
