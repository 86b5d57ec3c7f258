//! Bringing an image from a registry into the store.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use flashpan_host::detached;
use flashpan_host::progress::Step;
use indicatif::HumanBytes;

use super::name::{Digest, Reference};
use super::oci::{self, Descriptor, Document};
use super::registry::RegistryClient;
pub use super::registry::Stranger;
use super::store::Store;
use super::tree::Allowance;

const AT_ONCE: usize = 3;
const MAX_INDEXES: usize = 4;

/// Where an image's parts come from: a registry, or an archive.
pub(super) trait Origin {
    fn document(&self, entry: &Descriptor) -> Result<Vec<u8>>;
    /// Puts them in the store, checked.
    fn fetch(&self, store: &Store, blobs: Vec<&Descriptor>) -> Result<()>;

    /// Whether a blob need not be fetched.
    fn is_here(&self, store: &Store, blob: &Descriptor) -> bool {
        store.has(blob)
    }
}

/// Returns its manifest's descriptor. The caller holds the store.
pub async fn pull(
    store: &Store,
    reference: &Reference,
    plain_http: bool,
    allowance: Allowance,
) -> Result<Descriptor> {
    pull_as(None, store, reference, plain_http, allowance).await
}

pub async fn pull_as(
    stranger: Option<Stranger>,
    store: &Store,
    reference: &Reference,
    plain_http: bool,
    allowance: Allowance,
) -> Result<Descriptor> {
    let (store, owned) = (store.clone(), reference.clone());
    let pulling = detached(move || {
        let registry = RegistryClient::connect(&owned, plain_http, stranger)?;
        let top = registry.fetch_manifest(owned.target())?;
        take(&registry, &store, top, owned.digest, allowance)
    });
    pulling.await.with_context(|| format!("pulling {reference}"))
}

/// Follows an index to this host's image, and stores that.
pub(super) fn take(
    origin: &impl Origin,
    store: &Store,
    mut bytes: Vec<u8>,
    mut expected: Option<Digest>,
    allowance: Allowance,
) -> Result<Descriptor> {
    for _ in 0..=MAX_INDEXES {
        if let Some(digest) = expected.filter(|digest| *digest != Digest::of(&bytes)) {
            bail!("the content of {digest} does not match that digest, so it is damaged or forged");
        }
        let manifest = match Document::parse(&bytes)? {
            Document::Manifest(manifest) => manifest,
            Document::Index(index) => {
                let entry = index.choose()?;
                (bytes, expected) = (origin.document(entry)?, Some(entry.digest.clone()));
                continue;
            }
        };
        ensure!(manifest.config.size <= oci::MAX_DOCUMENT, "its configuration exceeds 4 MiB");
        let size = manifest.layers.iter().fold(0u64, |sum, layer| sum.saturating_add(layer.size));
        ensure!(size <= allowance.total(), Allowance::exceeded(allowance.total()));
        let missing = |blobs: &[Descriptor]| {
            let mut missing: Vec<_> = blobs.iter().filter(|blob| !origin.is_here(store, blob)).collect();
            missing.sort_by(|a, b| (b.size, &b.digest).cmp(&(a.size, &a.digest)));
            missing.dedup_by_key(|blob| &blob.digest);
            origin.fetch(store, missing)
        };
        // An image for another machine is refused before its layers are fetched.
        missing(std::slice::from_ref(&manifest.config))?;
        let kind = if manifest.media_type.is_empty() { oci::MANIFEST } else { &manifest.media_type };
        let stored = store.put(kind, &bytes, None)?;
        store.contents(&stored.digest)?;
        return missing(&manifest.layers).map(|()| stored);
    }
    bail!("its indexes are nested more than {MAX_INDEXES} deep")
}

impl Origin for RegistryClient {
    fn document(&self, entry: &Descriptor) -> Result<Vec<u8>> {
        self.fetch_manifest(&entry.digest.to_string())
    }

    fn is_here(&self, store: &Store, blob: &Descriptor) -> bool {
        store.has(blob)
            && self.restriction.as_ref().is_none_or(|stranger| stranger.proven.contains(&blob.digest))
    }

    fn fetch(&self, store: &Store, blobs: Vec<&Descriptor>) -> Result<()> {
        let total = blobs.iter().map(|blob| blob.size).sum();
        let is_shown = total > 1 << 20 && self.restriction.is_none();
        let mut step = is_shown.then(|| Step::start(&format!("downloading {}", HumanBytes(total))));
        let (waiting, moved) = (Mutex::new(blobs.into_iter()), AtomicU64::new(0));
        let download = |blob: &Descriptor| {
            let staged = store.stage()?;
            self.fetch_blob(blob, staged.as_file(), &moved)?;
            store.keep(staged, &blob.media_type, Some(&blob.digest)).map(drop)
        };
        let next = || waiting.lock().ok()?.next();
        // One failure empties the queue.
        let work = || {
            std::iter::from_fn(next)
                .try_for_each(download)
                .inspect_err(|_| std::iter::from_fn(next).for_each(drop))
        };
        std::thread::scope(|scope| {
            let workers = [(); AT_ONCE].map(|()| scope.spawn(work));
            while let Some(step) =
                step.as_mut().filter(|_| !workers.iter().all(|worker| worker.is_finished()))
            {
                step.report(format!(
                    "{} of {}",
                    HumanBytes(moved.load(Ordering::Relaxed)),
                    HumanBytes(total)
                ));
                std::thread::sleep(Duration::from_millis(50));
            }
            workers
                .into_iter()
                .try_for_each(|worker| worker.join().map_err(|_| anyhow!("a download broke off"))?)
        })
    }
}
