//! Clearing the cache of what was made from an image that has been replaced or removed.
//!
//! Sandboxes may still be using it. So it is marked, and whichever Flashpan finds it unused removes it.

use std::fs;

use anyhow::Result;
use flashpan_host::store::cache::Cache;

use super::name::Digest;
use super::{DISKS, SNAPSHOTS, TREES};

const MARKS: &str = "stale";

pub fn retire(cache: &Cache, digest: &Digest) -> Result<()> {
    fs::write(cache.shelf(MARKS)?.join(digest.short()), "")?;
    sweep(cache)
}

/// For an image that has a name again.
pub fn spare(cache: &Cache, digest: &Digest) {
    // Nearly always there is no mark.
    let _ = fs::remove_file(cache.dir().join(MARKS).join(digest.short()));
}

pub fn sweep(cache: &Cache) -> Result<()> {
    for mark in fs::read_dir(cache.dir().join(MARKS)).into_iter().flatten().flatten() {
        let short = mark.file_name().to_string_lossy().into_owned();
        // The tree comes first, since whoever uses the image holds that.
        if [TREES, DISKS, SNAPSHOTS].into_iter().try_fold(true, |is_free, shelf| {
            anyhow::Ok(is_free && cache.remove_where(shelf, |key| key.contains(&short))? == 0)
        })? {
            // Another Flashpan may have been quicker.
            let _ = fs::remove_file(mark.path());
        }
    }
    Ok(())
}
