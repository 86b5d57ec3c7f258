//! Clears the cache of what was made from an image that has been replaced or removed.
//!
//! Sandboxes may still be using those entries. So the image is marked, and whichever Flashpan process finds the
//! entries unused removes them.

use std::fs;

use anyhow::Result;
use flashpan_host::store::cache::Cache;

use crate::cache_kinds::{DISKS, SNAPSHOTS, TREES};
use crate::name::Digest;

/// This directory of the cache has an empty file for each marked image.
const MARKS: &str = "stale";

/// Marks an image as stale, and removes its cache entries unless they are in use.
pub fn retire(cache: &Cache, digest: &Digest) -> Result<()> {
    fs::write(cache.kind_dir(MARKS)?.join(digest.short()), "")?;
    sweep(cache)
}

/// Removes the mark from an image that has a name again.
pub fn unmark(cache: &Cache, digest: &Digest) {
    // Nearly always there is no mark.
    let _ = fs::remove_file(cache.dir().join(MARKS).join(digest.short()));
}

/// Removes the cache entries of every marked image that is not in use.
pub fn sweep(cache: &Cache) -> Result<()> {
    for mark in fs::read_dir(cache.dir().join(MARKS)).into_iter().flatten().flatten() {
        let short_digest = mark.file_name().to_string_lossy().into_owned();
        if remove_entries(cache, &short_digest)? {
            // Another Flashpan process may have been quicker.
            let _ = fs::remove_file(mark.path());
        }
    }
    Ok(())
}

/// Removes what was made from one image, and returns whether all of it has gone.
fn remove_entries(cache: &Cache, short_digest: &str) -> Result<bool> {
    // The tree comes first, since whoever uses the image holds the tree.
    for kind in [TREES, DISKS, SNAPSHOTS] {
        if cache.remove_where(kind, |key| key.contains(short_digest))? > 0 {
            return Ok(false);
        }
    }
    Ok(true)
}
