//! Replicates named images. The shared state maps each name to a manifest, and an object store holds the blobs by digest.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use flashpan_host::lock;
use flashpan_image::name::canonical_name;
use flashpan_image::oci::{self, Descriptor};
use flashpan_image::{shipped, template};
use flashpan_types::OwnerId;
use serde_json::{Value, json};
use tokio::task::block_in_place;

use super::plan::{SyncAction, digest, plan_sync};
use super::replicator::Replicator;

/// The shared state holds each named image under this prefix.
pub(super) const IMAGE_PREFIX: &str = "image.";
/// A blob is stored before the name that refers to it, so an unreferenced blob is kept this long.
const UNREFERENCED_GRACE: Duration = Duration::from_secs(3600);
/// An upload that has stored no chunk for this long has failed.
const STALLED_UPLOAD_AGE: Duration = Duration::from_secs(120);

/// An `ImageOwner` is the digits that identify a template's key, or `None` for the operator's images.
pub(super) type ImageOwner = Option<String>;

/// A `ChangedImage` is a name on which the home and the cluster have yet to agree. Null stands for no image.
pub(super) struct ChangedImage {
    pub owner: ImageOwner,
    shared_name: String,
    display_name: String,
    action: SyncAction,
    local: Value,
    shared: Value,
}

/// Returns the image's key in the shared state, without its prefix.
pub(super) fn shared_name(image: &Descriptor) -> String {
    let name =
        image.annotations.get(oci::NAME_ANNOTATION).cloned().unwrap_or_else(|| image.digest.to_string());
    // A name may have dots, and a token of a subject may not.
    flashpan_audit::sha256_hex(name)
}

/// Returns `name` with the tag under which an image that has lost that name is kept.
fn kept_name(name: &str, short_digest: &str) -> String {
    let name = name.split('@').next().unwrap_or(name);
    let repository =
        name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).map_or(name, |(rest, _)| rest);
    format!("{repository}:kept-{short_digest}")
}

/// Parses an image's entry, in which null stands for an image that has been removed.
fn parse_image(value: &Value) -> serde_json::Result<Option<Descriptor>> {
    serde_json::from_value(value.clone())
}

impl Replicator {
    /// Compares the home's images with the cluster's.
    pub(super) fn changed_images(&self) -> Result<Vec<ChangedImage>> {
        let index = block_in_place(|| self.images.store.index())?.manifests;
        let mut local: BTreeMap<_, _> =
            index.iter().map(|image| (shared_name(image), json!(image))).collect();
        // An index that has been lost must not pass for the removal of every image.
        if !self.images.store.index_path().exists() {
            let absent = digest(&Value::Null);
            lock(&self.synced).images.retain(|_, synced| *synced == absent);
            self.save_sync_state()?;
        }
        let mut shared = self.cluster.shared.with_prefix(IMAGE_PREFIX);
        let actions = plan_sync(&local, &shared, &lock(&self.synced).images);
        let describe = |(shared_name, action): (String, SyncAction)| {
            let local = local.remove(&shared_name).unwrap_or_default();
            let shared = shared.remove(&shared_name).map(|entry| entry.value).unwrap_or_default();
            let names = [&local, &shared].map(|value| value["annotations"][oci::NAME_ANNOTATION].as_str());
            let display_name = names[0].or(names[1]).unwrap_or_default().to_owned();
            let owner = template::key_of(&display_name).map(String::from);
            ChangedImage { owner, shared_name, display_name, action, local, shared }
        };
        Ok(actions.into_iter().map(describe).collect())
    }

    /// Makes one pass that brings the home and the cluster into agreement on one owner's images.
    ///
    /// An image that fails does not keep the others back.
    pub(super) async fn sync_images(&self, owner: &ImageOwner) -> Result<()> {
        let mut result = Ok(());
        let mut has_pulled = false;
        for image in self.changed_images()?.into_iter().filter(|image| image.owner == *owner) {
            let ChangedImage { shared_name: name, display_name, action, local, shared, .. } = image;
            has_pulled |= action == SyncAction::Pull;
            let applied = self.apply_image_action(&name, action, &local, &shared).await;
            match applied.with_context(|| format!("the image {display_name}")) {
                Ok(synced_digest) => {
                    if let Some(digest) = synced_digest {
                        lock(&self.synced).images.insert(name, digest);
                    }
                    self.save_sync_state()?;
                }
                Err(error) => result = Err(error),
            }
        }
        if has_pulled {
            block_in_place(|| self.images.store.collect_garbage(false))?;
        }
        result
    }

    /// Returns the digest on which both sides now agree, or `None` if another node changed the entry first.
    async fn apply_image_action(
        &self,
        name: &str,
        action: SyncAction,
        local: &Value,
        shared: &Value,
    ) -> Result<Option<String>> {
        let _collection_guard = block_in_place(|| self.images.store.hold())?;
        match action {
            SyncAction::MarkSynced => Ok(Some(digest(local))),
            SyncAction::Push(revision) => {
                if let Some(image) = parse_image(local)? {
                    self.upload_image(&image).await?;
                    // A blob that the first pass found in the bucket may have been collected while that pass ran.
                    self.upload_image(&image).await?;
                }
                let key = format!("{IMAGE_PREFIX}{name}");
                let is_stored = self.cluster.put_shared(&key, local, Some(revision)).await?;
                Ok(is_stored.then(|| digest(local)))
            }
            SyncAction::Pull => {
                let image = parse_image(shared)?;
                if let Some(image) = &image {
                    self.download_image(image).await?;
                }
                block_in_place(|| {
                    self.keep_unshared_image(name, image.as_ref())?;
                    self.images.mirror(|entry| shared_name(entry) == name, image)
                })?;
                Ok(Some(digest(shared)))
            }
        }
    }

    /// Gives another tag to the home's image of this name, if the cluster has never had it and `winner` is to replace it.
    fn keep_unshared_image(&self, name: &str, winner: Option<&Descriptor>) -> Result<()> {
        let local = self.images.store.index()?.manifests.into_iter().find(|entry| shared_name(entry) == name);
        let Some(mut local) = local.filter(|local| {
            winner.is_none_or(|winner| winner.digest != local.digest)
                && lock(&self.synced).images.get(name) != Some(&digest(&json!(local)))
        }) else {
            return Ok(());
        };
        let Some(old_name) = local.annotations.get(oci::NAME_ANNOTATION) else { return Ok(()) };
        let new_name = kept_name(old_name, local.digest.short());
        tracing::warn!("the cluster has another {old_name}, so this node's image is now {new_name}");
        local.annotations.insert(oci::NAME_ANNOTATION.into(), new_name);
        template::upgrade_entry(&mut local);
        let kept = shared_name(&local);
        self.images.mirror(|entry| shared_name(entry) == kept, Some(local))
    }

    /// Returns the blobs of `image`, with its manifest first. The manifest must be in the local store.
    fn blobs_of(&self, image: &Descriptor) -> Result<Vec<Descriptor>> {
        let manifest = block_in_place(|| self.images.store.manifest(&image.digest))?;
        Ok([image.clone(), manifest.config].into_iter().chain(manifest.layers).collect())
    }

    /// Uploads each blob of `image` that the bucket lacks.
    async fn upload_image(&self, image: &Descriptor) -> Result<()> {
        let bucket = &self.cluster.image_blobs;
        for blob in self.blobs_of(image)? {
            if !bucket.has(blob.digest.hex()).await? {
                let file = tokio::fs::File::from_std(self.images.store.open(&blob.digest)?);
                bucket.put(blob.digest.hex(), file, self.cluster.client.max_payload()).await?;
            }
        }
        Ok(())
    }

    async fn download_image(&self, image: &Descriptor) -> Result<()> {
        self.download_blob(image).await?;
        for blob in self.blobs_of(image)? {
            self.download_blob(&blob).await?;
        }
        Ok(())
    }

    /// Downloads a blob that the local store lacks. Nothing is kept that does not match its digest.
    async fn download_blob(&self, blob: &Descriptor) -> Result<()> {
        let store = &self.images.store;
        if store.has(blob) {
            return Ok(());
        }
        self.disk.check_home(blob.size >> 20)?;
        let staged = store.stage()?;
        let mut file = tokio::fs::File::from_std(staged.reopen()?);
        let is_whole = self.cluster.image_blobs.read(blob.digest.hex(), &mut file, blob.size).await?;
        ensure!(is_whole, "NATS lacks its blob {}", blob.digest);
        block_in_place(|| store.commit_blob(staged, &blob.media_type, Some(&blob.digest)))?;
        Ok(())
    }

    /// Waits until this node has the image that `owner` means by this name, and returns whether it did so within `time_limit`.
    ///
    /// A name that the cluster does not know needs no wait. While NATS is unreachable, the cached state decides.
    pub async fn wait_for_image(&self, owner: &OwnerId, name: &str, time_limit: Duration) -> bool {
        if shipped::find(name).is_some() {
            return true;
        }
        if self.cluster.is_connected() && !time_limit.is_zero() {
            let _ = tokio::time::timeout(time_limit, self.cluster.shared.catch_up()).await;
        }
        // A key that spells out another's template must learn nothing from the wait.
        let name = canonical_name(template::unqualified(name));
        let names = [template::qualify(&name, owner), name].map(flashpan_audit::sha256_hex);
        let deadline = Instant::now() + time_limit;
        loop {
            let is_current = names.iter().all(|name| self.has_current_image(name));
            if is_current || Instant::now() >= deadline {
                return is_current;
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    fn has_current_image(&self, shared_name: &str) -> bool {
        let shared = self.cluster.shared.get::<Value>(&format!("{IMAGE_PREFIX}{shared_name}"));
        let synced =
            lock(&self.synced).images.get(shared_name).cloned().unwrap_or_else(|| digest(&Value::Null));
        shared.is_none_or(|shared| digest(&shared) == synced)
    }

    /// Removes from the bucket what failed uploads left, and the blobs that no name has referred to for long.
    ///
    /// `unreferenced_since` carries, from one call to the next, when each blob was first seen without a name.
    pub(crate) async fn collect_blobs(
        &self,
        unreferenced_since: &mut HashMap<String, Instant>,
    ) -> Result<()> {
        let bucket = &self.cluster.image_blobs;
        // The time is taken before the listing, so that an upload that ends after it is kept however long the removals take.
        let cutoff = SystemTime::now() - STALLED_UPLOAD_AGE.max(4 * self.cluster.node_timeout);
        let mut blobs = bucket.list().await?;
        bucket.remove_stray_chunks(&blobs, cutoff).await?;

        let referenced = self.referenced_blobs()?;
        blobs.retain(|blob| !referenced.contains(&blob.name));
        let since = |name: &String| unreferenced_since.get(name).copied().unwrap_or_else(Instant::now);
        *unreferenced_since = blobs.iter().map(|blob| (blob.name.clone(), since(&blob.name))).collect();
        for blob in &blobs {
            if unreferenced_since[&blob.name].elapsed() > UNREFERENCED_GRACE {
                bucket.remove(blob).await?;
            }
        }
        Ok(())
    }

    /// Returns the object names of the blobs of all the cluster's images.
    fn referenced_blobs(&self) -> Result<HashSet<String>> {
        let mut referenced = HashSet::new();
        for entry in self.cluster.shared.with_prefix(IMAGE_PREFIX).into_values() {
            if let Some(image) = parse_image(&entry.value)? {
                referenced
                    .extend(self.blobs_of(&image)?.into_iter().map(|blob| blob.digest.hex().to_owned()));
            }
        }
        Ok(referenced)
    }
}
