//! The host ids and the user namespace of one tenant's containers.
//!
//! The kernel has two kinds of per-user quota. Pipe buffers, epoll watches and descriptors in flight are charged to the
//! host uid of the process. So under root each tenant leases a range of ids, and sees images through id-mapped mounts.
//! The rest are charged to the owner of the outermost user namespace, so each tenant has such a namespace too.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, Once};

use anyhow::{Context, Result};
use flashpan_confine::idmap::{self, IdMap, RANGE_SIZE, ROOT_BASE, TENANT_BASE, TENANT_RANGES};
use flashpan_confine::mount;
use flashpan_protocol::UserNamespaceConfig;
use rustix::io::Errno;

use crate::environment::is_root;
use crate::helper::{Helper, IMAGE_ID_MAP, user_namespace_error, wait_for_user_namespace};
use crate::uid::LeasedUid;

/// Overlayfs accepts an id-mapped layer from this release of Linux on.
const FIRST_WITH_ID_MAPPED_LAYERS: (u32, u32) = (5, 19);

/// `TenantIds` holds a tenant's lease and user namespaces, each from its first use on.
#[derive(Debug, Default)]
pub(crate) struct TenantIds {
    /// Only root can lease a range.
    range: Option<LeasedUid>,
    /// This maps the owners of images' files to the leased range. It serves only to make mounts.
    image_mapping: Option<Arc<OwnedFd>>,
    /// The tenant's containers nest in this where they can have the leased range.
    with_leased_ids: Option<Arc<OwnedFd>>,
    /// Otherwise they nest in this, which has the ids of the images' files.
    with_image_ids: Option<Arc<OwnedFd>>,
}

/// An `ImageAccess` is what a helper needs to make a tenant's containers of one image.
#[derive(Debug)]
pub(crate) struct ImageAccess {
    pub user_namespace: Arc<OwnedFd>,
    /// This is a detached mount of the image, if the image's own directory would show the wrong owners.
    pub mount: Option<OwnedFd>,
}

impl TenantIds {
    /// Returns the user namespace for the containers of the image in `tree`, and the mount that goes with it.
    pub fn access_to(&mut self, tree: &Path) -> Result<ImageAccess> {
        if is_root() && self.range.is_none() {
            self.range = Some(LeasedUid::take_range()?);
        }
        let first_id = self.range.as_ref().map(|range| range.id);
        let mount = first_id.map(|first_id| self.mount_for_range(tree, first_id)).transpose()?.flatten();
        let (namespace, ids) = match first_id.filter(|_| mount.is_some()) {
            Some(first_id) => (&mut self.with_leased_ids, IdMap::Range { uid: first_id, gid: first_id }),
            None => (&mut self.with_image_ids, *IMAGE_ID_MAP),
        };
        // A helper can make a namespace in this one only if its own ids are mapped here. It does not pass them on.
        let user_namespace =
            get_or_make(namespace, first_id.map(namespace_owner), |pid| ids.apply(pid, true))?;
        Ok(ImageAccess { user_namespace, mount })
    }

    /// Returns a mount of `tree` whose files belong to the range from `first_id`, if this host can make one.
    fn mount_for_range(&mut self, tree: &Path, first_id: u32) -> Result<Option<OwnedFd>> {
        let release = rustix::system::uname().release().to_string_lossy().into_owned();
        if kernel_version(&release) >= Some(FIRST_WITH_ID_MAPPED_LAYERS) {
            let map = format!("{ROOT_BASE} {first_id} {RANGE_SIZE}");
            let mapping = get_or_make(&mut self.image_mapping, Some(namespace_owner(first_id)), |pid| {
                idmap::write_maps(pid, &map, &map)
            })?;
            match mount::id_mapped(tree, mapping.as_fd()) {
                Err(error) if is_unsupported(&error) => {}
                mounted => return mounted.map(Some).context("mounting the image"),
            }
        }
        static WARNED: Once = Once::new();
        WARNED.call_once(|| {
            tracing::warn!(
                "all keys' containers share one quota of pipe buffers, since images cannot have id-mapped mounts here; \
                 use Linux 5.19 or later, and keep the cache on ext4, XFS or Btrfs"
            );
        });
        Ok(None)
    }
}

/// Returns the uid that owns the namespaces of the range from `first_id`. An owner has every capability in its
/// namespace, in which the host's root is mapped, so it is a uid beyond all the ranges, which no process has.
fn namespace_owner(first_id: u32) -> u32 {
    TENANT_BASE + TENANT_RANGES * RANGE_SIZE + (first_id - TENANT_BASE) / RANGE_SIZE
}

fn is_unsupported(error: &std::io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::INVAL | Errno::PERM | Errno::NOSYS | Errno::OPNOTSUPP))
}

/// Returns the major and minor version in a kernel's release.
fn kernel_version(release: &str) -> Option<(u32, u32)> {
    let mut numbers = release.split(|character: char| !character.is_ascii_digit());
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}

/// Returns the user namespace in `slot`, first making it for `owner` if the slot is empty. `map` writes the id maps of
/// the process with the given pid.
fn get_or_make(
    slot: &mut Option<Arc<OwnedFd>>,
    owner: Option<u32>,
    map: impl FnOnce(u32) -> Result<()>,
) -> Result<Arc<OwnedFd>> {
    if let Some(namespace) = slot {
        return Ok(Arc::clone(namespace));
    }
    let helper = Helper::new("userns")?.start()?;
    helper.ipc_socket()?.send(&UserNamespaceConfig { owner }, &[])?;
    wait_for_user_namespace(&helper)?;
    map(helper.id()).map_err(|error| user_namespace_error(&error))?;
    let namespace =
        File::open(format!("/proc/{}/ns/user", helper.id())).context("opening a user namespace")?;
    Ok(Arc::clone(slot.insert(Arc::new(namespace.into()))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kernel_versions_are_compared_as_numbers() {
        let is_recent = |release| kernel_version(release) >= Some(FIRST_WITH_ID_MAPPED_LAYERS);
        assert_eq!(
            ["5.19-rc1", "6.1.0-18-amd64", "5.4.0", "5.18.19", "?"].map(is_recent),
            [true, true, false, false, false]
        );
    }
}
