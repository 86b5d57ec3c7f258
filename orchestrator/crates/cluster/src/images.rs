//! Named images, on every node. The board has each name's digest, and the object store has the blobs by theirs.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use async_nats::jetstream::object_store::{self, ObjectStore};
use flashpan_host::lock;
use flashpan_image::name::Reference;
use flashpan_image::oci::{self, Descriptor};
use flashpan_image::shipped;
use futures_util::TryStreamExt;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::task::block_in_place;

use super::Cluster;
use super::mirror::{Mirror, Step, digest, plan};
use super::table::Entry;

const BUCKET: &str = "flashpan-images";
/// A blob is stored before the name that leads to it.
const GRACE: Duration = Duration::from_secs(3600);
const STALLED: Duration = Duration::from_secs(120);

fn name_of(entry: &Descriptor) -> String {
    let name = entry.annotations.get(oci::NAME).cloned().unwrap_or_else(|| entry.digest.to_string());
    // A name may have dots, and a subject's part may not.
    flashpan_audit::digest(name)
}

impl Cluster {
    pub(super) async fn bucket(&self, name: &str) -> Result<ObjectStore> {
        if let Ok(bucket) = self.jetstream.get_object_store(name).await {
            return Ok(bucket);
        }
        let config =
            object_store::Config { bucket: name.into(), num_replicas: self.replicas, ..Default::default() };
        Ok(self.jetstream.create_object_store(config).await?)
    }
}

impl Mirror {
    /// Of the image, with its manifest first.
    fn blobs(&self, image: &Descriptor) -> Result<Vec<Descriptor>> {
        let manifest = block_in_place(|| self.images.store.manifest(&image.digest))?;
        Ok([image.clone(), manifest.config].into_iter().chain(manifest.layers).collect())
    }

    async fn upload(&self, image: &Descriptor) -> Result<()> {
        let bucket = self.cluster.bucket(BUCKET).await?;
        for blob in self.blobs(image)? {
            if !bucket.info(blob.digest.hex()).await.is_ok_and(|stored| !stored.deleted) {
                let mut file = tokio::fs::File::from_std(self.images.store.open(&blob.digest)?);
                bucket.put(blob.digest.hex(), &mut file).await?;
            }
        }
        Ok(())
    }

    /// Nothing is kept that does not match its digest.
    async fn download(&self, bucket: &ObjectStore, blob: &Descriptor) -> Result<()> {
        let store = &self.images.store;
        if store.has(blob) {
            return Ok(());
        }
        self.room.in_home(blob.size >> 20)?;
        let (object, staged) = (bucket.get(blob.digest.hex()).await?, store.stage()?);
        let mut file = tokio::fs::File::from_std(staged.reopen()?);
        // Even a slow link does a mebibyte a second.
        let limit = self.cluster.lost * 4 + Duration::from_secs(blob.size >> 20);
        let mut content = tokio::io::AsyncReadExt::take(object, blob.size + 1);
        tokio::time::timeout(limit, tokio::io::copy(&mut content, &mut file)).await??;
        file.flush().await?;
        block_in_place(|| store.keep(staged, &blob.media_type, Some(&blob.digest))).map(drop)
    }

    async fn take_step(&self, name: &str, step: Step, [ours, theirs]: [&Value; 2]) -> Result<Option<String>> {
        let _hold = block_in_place(|| self.images.store.hold())?;
        let read = |value: &Value| serde_json::from_value::<Option<Descriptor>>(value.clone());
        match step {
            Step::Note => Ok(Some(digest(ours))),
            Step::Push(revision) => {
                // The second finds what was there at the first, and has been collected during it.
                for image in read(ours)?.iter().cycle().take(2) {
                    self.upload(image).await?;
                }
                Ok(self
                    .cluster
                    .post(&format!("image.{name}"), ours, Some(revision))
                    .await?
                    .then(|| digest(ours)))
            }
            Step::Pull => {
                let image = read(theirs)?;
                if let Some(image) = &image {
                    let bucket = self.cluster.bucket(BUCKET).await?;
                    self.download(&bucket, image).await?;
                    for blob in self.blobs(image)? {
                        self.download(&bucket, &blob).await?;
                    }
                }
                block_in_place(|| self.images.mirror(|entry| name_of(entry) == name, image))?;
                Ok(Some(digest(theirs)))
            }
        }
    }

    /// One that fails does not keep the others back.
    pub(super) async fn settle_images(&self, shared: &BTreeMap<String, Entry<Value>>) -> Result<()> {
        let index = block_in_place(|| self.images.store.index())?.manifests;
        let own: BTreeMap<_, _> = index.iter().map(|entry| (name_of(entry), json!(entry))).collect();
        // A list that has been lost must not pass for the removal of every image.
        if !self.images.store.index_path().exists() {
            lock(&self.agreed).images.clear();
            self.save()?;
        }
        let agreed = lock(&self.agreed).images.clone();
        let (mut outcome, mut has_pulled) = (Ok(()), false);
        for (name, step) in plan(&own, shared, &agreed) {
            let sides = [own.get(&name), shared.get(&name).map(|entry| &entry.value)]
                .map(|side| side.unwrap_or(&Value::Null));
            let called =
                sides.iter().find_map(|side| side["annotations"][oci::NAME].as_str()).unwrap_or_default();
            has_pulled |= step == Step::Pull;
            match self.take_step(&name, step, sides).await.with_context(|| format!("the image {called}")) {
                Ok(agreed) => {
                    lock(&self.agreed).images.extend(agreed.map(|digest| (name, digest)));
                    self.save()?;
                }
                Err(error) => outcome = Err(error),
            }
        }
        has_pulled.then(|| block_in_place(|| self.images.store.collect(false))).transpose()?;
        outcome
    }

    /// Waits for what the cluster has by that name, if it has anything. Without NATS, what is here has to do.
    pub async fn has_image(&self, name: &str, limit: Duration) -> bool {
        if shipped::find(name).is_some() {
            return true;
        } else if self.cluster.is_connected() && !limit.is_zero() {
            drop(tokio::time::timeout(limit, self.cluster.board.catch_up()).await);
        }
        let name =
            flashpan_audit::digest(name.parse::<Reference>().map_or(name.into(), |name| name.to_string()));
        let deadline = Instant::now() + limit;
        loop {
            let shared = self.cluster.board.get::<Value>(&format!("image.{name}"));
            let own = lock(&self.agreed).images.get(&name).cloned().unwrap_or_else(|| digest(&Value::Null));
            let has_it = shared.is_none_or(|shared| digest(&shared) == own);
            if has_it || Instant::now() >= deadline {
                return has_it;
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    /// Removes the blobs that no name has led to for long, and what failed uploads left. `unnamed` is since when.
    pub(super) async fn collect_blobs(&self, unnamed: &mut HashMap<String, Instant>) -> Result<()> {
        let Ok(bucket) = self.cluster.jetstream.get_object_store(BUCKET).await else { return Ok(()) };
        let objects: Vec<_> = bucket.list().await?.try_collect().await?;
        let stream = self.cluster.jetstream.get_stream_no_info(format!("OBJ_{BUCKET}")).await?;
        let chunks: Vec<_> =
            stream.info_with_subjects(format!("$O.{BUCKET}.C.*")).await?.try_collect().await?;
        let whole: HashSet<_> =
            objects.iter().map(|object| format!("$O.{BUCKET}.C.{}", object.nuid)).collect();
        for (subject, _) in chunks.iter().filter(|(subject, _)| !whole.contains(subject)) {
            let last = SystemTime::from(stream.get_last_raw_message_by_subject(subject).await?.time);
            if last.elapsed().is_ok_and(|age| age > STALLED.max(4 * self.cluster.lost)) {
                stream.purge().filter(subject).await?;
            }
        }

        let mut used = HashSet::new();
        for entry in self.cluster.board.below("image.").into_values() {
            if let Some(image) = serde_json::from_value::<Option<Descriptor>>(entry.value)? {
                used.extend(self.blobs(&image)?.into_iter().map(|blob| blob.digest.hex().to_owned()));
            }
        }
        let names = objects.into_iter().map(|object| object.name).filter(|name| !used.contains(name));
        *unnamed = names
            .map(|name| (name.clone(), unnamed.get(&name).copied().unwrap_or_else(Instant::now)))
            .collect();
        for (name, _) in unnamed.iter().filter(|(_, since)| since.elapsed() > GRACE) {
            bucket.delete(name).await?;
        }
        Ok(())
    }
}
