//! What a program did to a writable share: the difference between two looks at it.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use flashpan_protocol::{GuestPath, MAX_SHARED_ENTRIES, Node, Reply};

use crate::collect::{Collection, Item};
use crate::guest::Guest;
use crate::tree;

/// A share as it was at one moment.
#[derive(Debug)]
pub struct Look(BTreeMap<PathBuf, Stamp>);

#[derive(Debug, PartialEq)]
enum Stamp {
    Dir {
        mode: u32,
    },
    /// A program can put back the time of modification, but not that of the last change.
    File {
        mode: u32,
        size: u64,
        modified: Duration,
        changed: (i64, i64),
    },
    Link(PathBuf),
}

impl Stamp {
    /// Pipes and sockets have none, and are not carried.
    fn of(path: &Path, metadata: &Metadata) -> Option<Stamp> {
        let mode = metadata.mode() & 0o777;
        if metadata.is_dir() {
            return Some(Stamp::Dir { mode });
        } else if !metadata.is_file() {
            return fs::read_link(path).ok().map(Stamp::Link);
        }
        let modified = metadata.modified().ok()?.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        Some(Stamp::File {
            mode,
            size: metadata.len(),
            modified,
            changed: (metadata.ctime(), metadata.ctime_nsec()),
        })
    }

    fn node(&self) -> Option<Node> {
        Some(match *self {
            Stamp::Dir { mode } => Node::Dir { mode },
            Stamp::File { mode, modified, .. } => Node::File { mode, modified },
            Stamp::Link(ref target) => Node::Link { target: target.to_str()?.into() },
        })
    }
}

impl Look {
    pub fn at(guest: &Guest, share: &GuestPath) -> Result<Look> {
        let mut stamps = BTreeMap::new();
        // The request's own files may lie in it too.
        tree::walk(&guest.locate(share), 2 * MAX_SHARED_ENTRIES, |path, metadata| {
            stamps.extend(Stamp::of(path, metadata).map(|stamp| (path.to_owned(), stamp)));
        })
        .with_context(|| format!("reading {}", share.as_str()))?;
        Ok(Look(stamps))
    }

    /// The changes since, ready to send.
    pub fn changes(&self, guest: &Guest, share: &GuestPath) -> Result<Collection> {
        let (root, top) = (File::open(guest.root())?, guest.locate(share));
        // What could not be read must not be taken for removed.
        let Ok(Look(now)) = Look::at(guest, share) else {
            return Ok(Collection::new(root, Vec::new(), true));
        };
        let is_gone = |(path, was): &(&PathBuf, &Stamp)| {
            now.get(*path)
                .is_none_or(|is| matches!(is, Stamp::Dir { .. }) != matches!(was, Stamp::Dir { .. }))
        };
        let removed = self.0.iter().rev().filter(is_gone).map(|(path, _)| (path, None));
        let changed =
            now.iter().filter(|(path, is)| self.0.get(*path) != Some(is)).map(|(path, is)| (path, Some(is)));

        let describe = |(path, stamp): (&PathBuf, Option<&Stamp>)| {
            let name = path.strip_prefix(guest.root()).ok()?.to_str()?;
            let node = if let Some(stamp) = stamp { Some(stamp.node()?) } else { None };
            let content = if let Some(Stamp::File { size, .. }) = stamp {
                Some((name.to_owned(), *size))
            } else {
                None
            };
            let path = share.join(path.strip_prefix(&top).ok()?.to_str()?).ok()?;
            Some(Item { heading: Reply::Changed { path, node }, content })
        };
        let items: Vec<_> = removed.chain(changed).map(describe).collect();
        let left_out = items.iter().any(Option::is_none);
        Ok(Collection::new(root, items.into_iter().flatten().collect(), left_out))
    }
}
