//! Keeps a directory that keys share within a size, at the cost of the key that holds the most.

use std::collections::{BinaryHeap, HashMap};
use std::path::PathBuf;

use crate::record::sha256_hex;

/// A file counts for whole blocks, which also bounds the number of files.
pub const BLOCK_BYTES: u64 = 4096;

/// Returns the name that stands for a key's id in file names.
pub fn owner_tag(key: &str) -> String {
    sha256_hex(key)[..16].into()
}

/// Returns the files to remove so that the rest fit in `max_bytes`: again and again, the oldest file of the owner who
/// holds the most. `files` pairs each path with its owner, and paths must sort from the oldest to the newest.
pub fn excess_files(files: impl Iterator<Item = (String, PathBuf)>, max_bytes: u64) -> Vec<PathBuf> {
    let mut by_owner = HashMap::<_, Vec<_>>::new();
    for (owner, path) in files {
        let size = path.metadata().map_or(0, |file| file.len().next_multiple_of(BLOCK_BYTES));
        by_owner.entry(owner).or_default().push((path, size));
    }
    let mut holdings = BinaryHeap::new();
    for mut files in by_owner.into_values() {
        files.sort_unstable_by(|one, other| other.cmp(one));
        holdings.push((files.iter().map(|(_, size)| size).sum::<u64>(), files));
    }

    let mut total: u64 = holdings.iter().map(|(held, _)| held).sum();
    let mut excess = Vec::new();
    while total > max_bytes
        && let Some((held, mut files)) = holdings.pop()
        && let Some((oldest, size)) = files.pop()
    {
        excess.push(oldest);
        total -= size;
        holdings.push((held - size, files));
    }
    excess
}
