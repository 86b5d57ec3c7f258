//! Stores an image from wherever its parts come from. Pulling and importing share this.

use anyhow::{Result, bail, ensure};

use crate::name::Digest;
use crate::oci::{self, Descriptor, Document, Manifest};
use crate::store::ImageStore;
use crate::unpack_limit::UnpackLimit;

const MAX_NESTED_INDEXES: usize = 4;

/// An `ImageOrigin` supplies the parts of images. It is a registry or an archive.
pub trait ImageOrigin {
    /// Returns the manifest or index that `entry` describes. The caller checks its digest.
    fn document(&self, entry: &Descriptor) -> Result<Vec<u8>>;

    /// Puts the blobs in the store, checking each against its digest.
    fn fetch(&self, store: &ImageStore, blobs: Vec<&Descriptor>) -> Result<()>;

    /// Returns whether the store's copy of a blob may be used without fetching it.
    fn can_reuse(&self, store: &ImageStore, blob: &Descriptor) -> bool {
        store.has(blob)
    }
}

/// Stores the image that `document` leads to, and returns its manifest's descriptor.
///
/// `document` is a manifest, or an index that is followed to this host's image. It must have the `expected` digest.
pub fn store_image(
    origin: &impl ImageOrigin,
    store: &ImageStore,
    mut document: Vec<u8>,
    mut expected: Option<Digest>,
    unpack_limit: UnpackLimit,
) -> Result<Descriptor> {
    for _ in 0..=MAX_NESTED_INDEXES {
        if let Some(digest) = expected.filter(|digest| *digest != Digest::of(&document)) {
            bail!("the content of {digest} does not match that digest, so it is damaged or forged");
        }
        match Document::parse(&document)? {
            Document::Manifest(manifest) => {
                return store_parts(origin, store, &manifest, &document, unpack_limit);
            }
            Document::Index(index) => {
                let entry = index.choose()?;
                document = origin.document(entry)?;
                expected = Some(entry.digest.clone());
            }
        }
    }
    bail!("its indexes are nested more than {MAX_NESTED_INDEXES} deep")
}

/// Stores a manifest, whose exact bytes are `document`, with its configuration and layers.
fn store_parts(
    origin: &impl ImageOrigin,
    store: &ImageStore,
    manifest: &Manifest,
    document: &[u8],
    unpack_limit: UnpackLimit,
) -> Result<Descriptor> {
    ensure!(manifest.config.size <= oci::MAX_DOCUMENT_BYTES, "its configuration exceeds 4 MiB");
    let size = manifest.layers.iter().fold(0u64, |sum, layer| sum.saturating_add(layer.size));
    ensure!(size <= unpack_limit.total(), UnpackLimit::exceeded(unpack_limit.total()));
    fetch_missing(origin, store, std::slice::from_ref(&manifest.config))?;
    let media_type = if manifest.media_type.is_empty() { oci::MANIFEST } else { &manifest.media_type };
    let stored = store.put(media_type, document, None)?;
    // An image for another machine is refused before its layers are fetched.
    store.contents(&stored.digest)?;
    fetch_missing(origin, store, &manifest.layers)?;
    Ok(stored)
}

/// Fetches each blob that cannot be reused, once, and the largest first.
fn fetch_missing(origin: &impl ImageOrigin, store: &ImageStore, blobs: &[Descriptor]) -> Result<()> {
    let mut missing: Vec<_> = blobs.iter().filter(|blob| !origin.can_reuse(store, blob)).collect();
    missing.sort_by(|a, b| (b.size, &b.digest).cmp(&(a.size, &a.digest)));
    missing.dedup_by_key(|blob| &blob.digest);
    origin.fetch(store, missing)
}
