//! The bounds on the base snapshots in the cache. Whoever has the most there gives way first.

use std::collections::HashMap;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use flashpan_host::store::cache::{self, Cache};
use flashpan_image::SNAPSHOTS;

use crate::tenant::TenantId;

const MAX_SNAPSHOTS_PER_TENANT: usize = 16;
const MAX_SNAPSHOTS: usize = 128;
const MAX_SNAPSHOT_BYTES: u64 = 16 << 30;

/// Clones share their snapshot's address layout and hash secret, so no snapshot serves for long.
pub const SNAPSHOT_LIFETIME: Duration = Duration::from_secs(24 * 3600);

/// A `CachedSnapshot` is a base snapshot's key in the cache, and the disk space that it takes.
#[derive(Debug)]
struct CachedSnapshot {
    key: String,
    bytes: u64,
}

/// Returns the cache key of `tenant`'s own snapshot of what `key` describes.
pub fn key_for(tenant: &TenantId, key: &str) -> String {
    match tenant {
        TenantId::Operator => format!("{key}-operator"),
        TenantId::Key(id) => format!("{key}-{}", cache::key(&[id.as_str()])),
    }
}

impl CachedSnapshot {
    /// Returns the part of the key that [`key_for`] added.
    fn tenant(&self) -> &str {
        self.key.rsplit('-').next().unwrap_or_default()
    }
}

/// Removes the snapshots that have expired or are beyond the bounds, unless they are in use.
pub fn trim(cache: &Cache) -> Result<()> {
    let mut snapshots = Vec::new();
    for key in cache.keys(SNAPSHOTS)? {
        match size_if_current(&cache.dir().join(SNAPSHOTS).join(&key)) {
            // A snapshot that cannot be read just now is left for the next time.
            Err(error) if error.kind() != ErrorKind::NotFound => {}
            // A snapshot that is too large by itself does not push out the rest.
            Ok(Some(bytes)) if bytes <= MAX_SNAPSHOT_BYTES => snapshots.push(CachedSnapshot { key, bytes }),
            _ => {
                cache.remove(SNAPSHOTS, &key)?;
            }
        }
    }
    while let Some(index) = next_to_evict(&snapshots) {
        cache.remove(SNAPSHOTS, &snapshots.remove(index).key)?;
    }
    Ok(())
}

/// Returns the size of the snapshot in `dir`, unless it has not been used for a whole lifetime.
fn size_if_current(dir: &Path) -> io::Result<Option<u64>> {
    if fs::metadata(dir)?.modified()?.elapsed().unwrap_or_default() > SNAPSHOT_LIFETIME {
        return Ok(None);
    }
    Ok(Some(fs::read_dir(dir)?.flatten().filter_map(|file| Some(file.metadata().ok()?.blocks() * 512)).sum()))
}

/// Returns the index of the snapshot that must go next, if any must. `snapshots` starts with the most recently used.
fn next_to_evict(snapshots: &[CachedSnapshot]) -> Option<usize> {
    let mut counts: HashMap<&str, usize> = HashMap::new();
    let mut bytes: HashMap<&str, u64> = HashMap::new();
    for snapshot in snapshots {
        *counts.entry(snapshot.tenant()).or_default() += 1;
        *bytes.entry(snapshot.tenant()).or_default() += snapshot.bytes;
    }
    if let Some(index) =
        snapshots.iter().rposition(|snapshot| counts[snapshot.tenant()] > MAX_SNAPSHOTS_PER_TENANT)
    {
        return Some(index);
    }
    if snapshots.len() <= MAX_SNAPSHOTS && bytes.values().sum::<u64>() <= MAX_SNAPSHOT_BYTES {
        return None;
    }
    // Snapshots of one shape differ by a few blocks, which must not outweigh their age. Of equals, the last is chosen.
    (0..snapshots.len()).max_by_key(|&index| bytes[snapshots[index].tenant()] / (128 << 20))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Takes each snapshot's tenant and MiB, newest first, and returns the positions of those that are evicted.
    fn evicted(sizes: impl IntoIterator<Item = (usize, u64)>) -> Vec<usize> {
        let snapshot = |(position, (tenant, mib)): (usize, (usize, u64))| CachedSnapshot {
            key: key_for(&TenantId::Key(tenant.to_string().as_str().into()), &position.to_string()),
            bytes: mib << 20,
        };
        let mut snapshots: Vec<_> = sizes.into_iter().enumerate().map(snapshot).collect();
        let next = || Some(next_to_evict(&snapshots).map(|index| snapshots.remove(index))?.key);
        std::iter::from_fn(next).map(|key| key.split('-').next().unwrap().parse().unwrap()).collect()
    }

    #[test]
    fn a_tenant_with_many_shapes_loses_its_own_oldest() {
        assert_eq!(evicted([(0, 256); 17].into_iter().chain([(1, 256)])), [16]);
    }

    #[test]
    fn a_tenant_with_large_shapes_gives_way_before_an_older_small_one() {
        assert_eq!(evicted([(0, 8192), (0, 8192), (1, 256)]), [1]);
    }

    #[test]
    fn hundreds_of_tenants_stay_within_the_bound_and_the_oldest_go() {
        assert_eq!(evicted((0..300).map(|tenant| (tenant, 256))), (64..300).rev().collect::<Vec<_>>());
    }
}
