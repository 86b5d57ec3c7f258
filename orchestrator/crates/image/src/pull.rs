//! Pulls an image from a registry into the store.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use flashpan_host::progress::ProgressStep;
use flashpan_host::{lock, spawn_detached};
use indicatif::HumanBytes;

use crate::name::Reference;
use crate::oci::Descriptor;
use crate::origin::{ImageOrigin, store_image};
use crate::registry::RegistryClient;
pub use crate::registry::RestrictedAccess;
use crate::store::ImageStore;
use crate::unpack_limit::UnpackLimit;

const PARALLEL_DOWNLOADS: usize = 3;

/// Pulls an image for the operator, and returns its manifest's descriptor. The caller holds a `StoreGuard`.
pub async fn pull(
    store: &ImageStore,
    reference: &Reference,
    allow_plain_http: bool,
    unpack_limit: UnpackLimit,
) -> Result<Descriptor> {
    pull_as(None, store, reference, allow_plain_http, unpack_limit).await
}

/// Pulls an image as [`pull`] does, but with a caller's `restriction` if there is one.
pub async fn pull_as(
    restriction: Option<RestrictedAccess>,
    store: &ImageStore,
    reference: &Reference,
    allow_plain_http: bool,
    unpack_limit: UnpackLimit,
) -> Result<Descriptor> {
    let store = store.clone();
    let wanted = reference.clone();
    let pulling = spawn_detached(move || {
        let registry = RegistryClient::connect(&wanted, allow_plain_http, restriction)?;
        let document = registry.fetch_manifest(wanted.tag_or_digest())?;
        store_image(&registry, &store, document, wanted.digest, unpack_limit)
    });
    pulling.await.with_context(|| format!("pulling {reference}"))
}

impl ImageOrigin for RegistryClient {
    fn document(&self, entry: &Descriptor) -> Result<Vec<u8>> {
        self.fetch_manifest(&entry.digest.to_string())
    }

    fn can_reuse(&self, store: &ImageStore, blob: &Descriptor) -> bool {
        store.has(blob)
            && self.restriction.as_ref().is_none_or(|access| access.fetched_before.contains(&blob.digest))
    }

    fn fetch(&self, store: &ImageStore, blobs: Vec<&Descriptor>) -> Result<()> {
        let total = HumanBytes(blobs.iter().map(|blob| blob.size).sum());
        let mut step = None;
        if total.0 > 1 << 20 && self.restriction.is_none() {
            step = Some(ProgressStep::start(&format!("downloading {total}")));
        }
        let downloads = Downloads {
            registry: self,
            store,
            queue: Mutex::new(blobs.into_iter()),
            bytes: AtomicU64::new(0),
        };
        std::thread::scope(|scope| {
            let workers = [(); PARALLEL_DOWNLOADS].map(|()| scope.spawn(|| downloads.work()));
            if let Some(step) = &mut step {
                while !workers.iter().all(|worker| worker.is_finished()) {
                    step.report(format!(
                        "{} of {total}",
                        HumanBytes(downloads.bytes.load(Ordering::Relaxed))
                    ));
                    std::thread::sleep(Duration::from_millis(50));
                }
            }
            for worker in workers {
                worker.join().map_err(|_| anyhow!("a download broke off"))??;
            }
            Ok(())
        })
    }
}

/// A `Downloads` is a queue of blobs that several threads fetch.
struct Downloads<'a> {
    registry: &'a RegistryClient,
    store: &'a ImageStore,
    queue: Mutex<std::vec::IntoIter<&'a Descriptor>>,
    /// This counts the bytes that have arrived.
    bytes: AtomicU64,
}

impl Downloads<'_> {
    /// Downloads blobs until the queue is empty. A failure empties the queue, so that the other threads stop too.
    fn work(&self) -> Result<()> {
        loop {
            let Some(blob) = lock(&self.queue).next() else { return Ok(()) };
            if let Err(error) = self.download(blob) {
                *lock(&self.queue) = Vec::new().into_iter();
                return Err(error);
            }
        }
    }

    fn download(&self, blob: &Descriptor) -> Result<()> {
        let staged = self.store.stage()?;
        self.registry.fetch_blob(blob, staged.as_file(), &self.bytes)?;
        self.store.commit_blob(staged, &blob.media_type, Some(&blob.digest))?;
        Ok(())
    }
}
