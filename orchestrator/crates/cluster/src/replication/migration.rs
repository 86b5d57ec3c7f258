//! Renames the templates of format 1, in which all keys shared one set of names.

use anyhow::Result;
use flashpan_host::lock;
use flashpan_image::oci::{self, Descriptor};
use flashpan_image::template;
use serde_json::json;
use tokio::task::block_in_place;

use super::images::{IMAGE_PREFIX, shared_name};
use super::plan::digest;
use super::replicator::Replicator;
use crate::cluster::Cluster;
use crate::kv::NEW_KEY;

/// Returns the images in the shared state, each with the revision of its entry.
fn shared_images(cluster: &Cluster) -> Vec<(Descriptor, u64)> {
    let entries = cluster.shared.with_prefix(IMAGE_PREFIX).into_values();
    entries.filter_map(|entry| Some((serde_json::from_value(entry.value).ok()?, entry.revision))).collect()
}

fn shared_key(image: &Descriptor) -> String {
    format!("{IMAGE_PREFIX}{}", shared_name(image))
}

/// Returns a template's entry as format 1 had it, or `None` if `image` is no template.
fn as_in_format_1(image: &Descriptor) -> Option<Descriptor> {
    let mut old = image.clone();
    let name = old.annotations.get_mut(oci::NAME_ANNOTATION)?;
    template::key_of(name)?;
    *name = template::unqualified(name).into();
    Some(old)
}

/// Renames the cluster's templates. The new entry is stored first, so this can be interrupted, and run by many nodes.
pub async fn migrate_templates(cluster: &Cluster) -> Result<()> {
    for (old, revision) in shared_images(cluster) {
        let mut new = old.clone();
        template::upgrade_entry(&mut new);
        if new.annotations != old.annotations {
            cluster.put_shared(&shared_key(&new), &new, Some(NEW_KEY)).await?;
            cluster.put_shared(&shared_key(&old), &(), Some(revision)).await?;
        }
    }
    Ok(())
}

impl Replicator {
    /// Carries what the home and the cluster last agreed on over to the new names, so that a template that one side has
    /// replaced or deleted since then does not come back.
    pub(super) async fn migrate_sync_state(&self) -> Result<()> {
        let local = block_in_place(|| self.images.store.index())?.manifests;
        let shared = shared_images(&self.cluster).into_iter().map(|(image, _)| image);
        for new in local.into_iter().chain(shared) {
            let Some(old) = as_in_format_1(&new) else { continue };
            if lock(&self.synced).images.get(&shared_name(&old)) != Some(&digest(&json!(old))) {
                continue;
            }
            // A template that the cluster had deleted has no entry under its new name, and needs one that says so.
            if self.cluster.shared.get::<serde_json::Value>(&shared_key(&old)).is_some() {
                self.cluster.put_shared(&shared_key(&new), &(), Some(NEW_KEY)).await?;
            }
            let mut synced = lock(&self.synced);
            synced.images.remove(&shared_name(&old));
            synced.images.insert(shared_name(&new), digest(&json!(new)));
        }
        Ok(())
    }
}
