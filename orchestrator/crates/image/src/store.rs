//! The image store, `FLASHPAN_HOME/images`. It is an OCI image layout, which other tools can read too.
//!
//! A blob is complete and checked before it gets its name. Whoever adds or reads blobs holds `blobs` with a shared
//! lock, and unused ones are removed only under an exclusive one.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind, PipeWriter, Read, Seek, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use flashpan_host::durable::{self, FileSync};
use flashpan_host::file_lock::FileLock;
use flashpan_host::spawn_detached;
use flashpan_host::store::copy::link_or_copy;
use flashpan_host::store::{make_private_dir, remove_tree};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use crate::name::{Digest, HashingReader};
use crate::oci::{self, Descriptor, Document, ImageConfig, Index, Manifest};
use crate::template;

const VERSION_KEY: &str = "flashpan.store.version";
/// In version 1, a template's name did not say whose it was.
const VERSION: u32 = 2;
const MAX_NAMES: usize = 4096;

/// An `ImageStore` holds blobs by digest, the index of named images, and the layers that build steps made.
#[derive(Debug, Clone)]
pub struct ImageStore {
    dir: PathBuf,
}

/// A `Layer` is one stored layer of an image.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Layer {
    pub blob: Descriptor,
    /// This is the digest of the decompressed tar.
    pub diff_id: Digest,
}

/// An `ImageContents` is an image's configuration and its layers. The configuration's own list of layers is set when
/// the image is stored.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ImageContents {
    pub config: ImageConfig,
    pub layers: Vec<Layer>,
}

/// A `StoreGuard` keeps every blob from being removed while it lives.
#[derive(Debug)]
pub struct StoreGuard {
    _lock: FileLock,
}

impl ImageStore {
    /// Returns the store in `dir`, which need not exist yet.
    pub fn at(dir: PathBuf) -> ImageStore {
        ImageStore { dir }
    }

    /// Returns the path of the index of named images.
    pub fn index_path(&self) -> PathBuf {
        self.dir.join("index.json")
    }

    fn make_dir(&self, name: &str) -> Result<PathBuf> {
        let dir = self.dir.join(name);
        make_private_dir(&dir).context("FLASHPAN_HOME must be a directory that you can write to")?;
        Ok(dir)
    }

    /// Returns the path that the blob with this digest has, if it is stored.
    pub fn blob_path(&self, digest: &Digest) -> PathBuf {
        self.dir.join("blobs/sha256").join(digest.hex())
    }

    /// Keeps blobs from being removed until the guard is dropped. It fails if the index is damaged or too new.
    pub fn hold(&self) -> Result<StoreGuard> {
        self.index()?;
        Ok(StoreGuard { _lock: FileLock::wait(&self.make_dir("blobs")?, File::try_lock_shared)? })
    }

    /// Returns whether the blob is stored, with the right size.
    pub fn has(&self, blob: &Descriptor) -> bool {
        self.blob_path(&blob.digest).metadata().is_ok_and(|file| file.len() == blob.size)
    }

    /// Opens a blob.
    pub fn open(&self, digest: &Digest) -> Result<File> {
        let path = self.blob_path(digest);
        File::open(&path)
            .with_context(|| format!("{} is lost; pull, import or build the image again", path.display()))
    }

    /// Reads a blob that is a JSON document, and checks its digest.
    pub fn read(&self, blob: &Descriptor) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.open(&blob.digest)?.take(oci::MAX_DOCUMENT_BYTES + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= oci::MAX_DOCUMENT_BYTES, "its configuration exceeds 4 MiB");
        ensure!(
            Digest::of(&bytes) == blob.digest,
            "{} is damaged; remove the image, and get it again",
            self.blob_path(&blob.digest).display()
        );
        Ok(bytes)
    }

    /// Creates a file that is no part of the store until it is passed to `commit_blob`.
    pub fn stage(&self) -> Result<NamedTempFile> {
        Ok(durable::stage_in(&self.make_dir("incoming")?)?)
    }

    /// Stores a staged file as a blob. It is refused unless it has the `expected` digest, if there is one.
    pub fn commit_blob(
        &self,
        mut staged: NamedTempFile,
        media_type: &str,
        expected: Option<&Digest>,
    ) -> Result<Descriptor> {
        staged.rewind()?;
        let mut content = HashingReader::new(staged.as_file());
        io::copy(&mut content, &mut io::BufWriter::with_capacity(256 << 10, io::sink()))?;
        let blob = Descriptor::new(media_type, content.digest(), content.bytes);
        if let Some(expected) = expected.filter(|expected| **expected != blob.digest) {
            bail!("the content of {expected} does not match that digest, so it is damaged or forged");
        }
        self.make_dir("blobs/sha256")?;
        commit(staged, &self.blob_path(&blob.digest))?;
        Ok(blob)
    }

    /// Puts back a blob of which a copy was `kept` elsewhere. Unpacking checks its digest.
    pub(crate) fn restore_blob(&self, kept: &Path, digest: &Digest) -> Result<()> {
        self.make_dir("blobs/sha256")?;
        link_or_copy(kept, &self.blob_path(digest))
    }

    /// Stores `bytes` as a blob, as `commit_blob` does.
    pub fn put(&self, media_type: &str, bytes: &[u8], expected: Option<&Digest>) -> Result<Descriptor> {
        let mut staged = self.stage()?;
        staged.write_all(bytes)?;
        self.commit_blob(staged, media_type, expected)
    }

    /// Compresses a tar and stores it as a layer.
    pub fn put_tar(&self, tar: impl Read) -> Result<Layer> {
        let mut tar = HashingReader::new(tar);
        let mut staged = self.stage()?;
        zstd::stream::copy_encode(&mut tar, &mut staged, 1)?;
        Ok(Layer {
            blob: self.commit_blob(staged, &format!("{}+zstd", oci::LAYER), None)?,
            diff_id: tar.digest(),
        })
    }

    /// Stores, as a layer, the tar that `write` puts into a pipe.
    pub async fn put_written(&self, write: impl AsyncFnOnce(PipeWriter) -> Result<()>) -> Result<Layer> {
        let (reader, writer) = io::pipe()?;
        let store = self.clone();
        let storing = spawn_detached(move || store.put_tar(reader));
        let written = write(writer).await;
        // If the storing failed, the writer saw only a broken pipe.
        let layer = storing.await?;
        written?;
        Ok(layer)
    }

    /// Stores an image's configuration and manifest, and returns the manifest's descriptor. The layers are stored
    /// already.
    pub fn put_image(&self, ImageContents { config, layers }: &ImageContents) -> Result<Descriptor> {
        let mut config = config.clone();
        config.rootfs.diff_ids = layers.iter().map(|layer| layer.diff_id.clone()).collect();
        let config = self.put(oci::CONFIG, &serde_json::to_vec(&config)?, None)?;
        self.put_manifest(config, layers.iter().map(|layer| layer.blob.clone()).collect())
    }

    /// Stores a manifest of these blobs, and returns its descriptor.
    pub fn put_manifest(&self, config: Descriptor, layers: Vec<Descriptor>) -> Result<Descriptor> {
        let manifest = Manifest { schema_version: 2, media_type: oci::MANIFEST.into(), config, layers };
        self.put(oci::MANIFEST, &serde_json::to_vec(&manifest)?, None)
    }

    /// Reads the manifest that has this digest.
    pub fn manifest(&self, digest: &Digest) -> Result<Manifest> {
        match Document::parse(&self.read(&Descriptor::new("", digest.clone(), 0))?)? {
            Document::Manifest(manifest) => Ok(*manifest),
            Document::Index(_) => bail!("{digest} is an index, and no image"),
        }
    }

    /// Reads the image whose manifest has this digest. It refuses an image that could not run on this host.
    pub fn contents(&self, digest: &Digest) -> Result<ImageContents> {
        let manifest = self.manifest(digest)?;
        let config: ImageConfig = oci::parse("configuration", &self.read(&manifest.config)?)?;
        config.check()?;
        let ids = config.rootfs.diff_ids.clone();
        ensure!(
            ids.len() == manifest.layers.len(),
            "its manifest and its configuration list different layers"
        );
        let layers =
            manifest.layers.into_iter().zip(ids).map(|(blob, diff_id)| Layer { blob, diff_id }).collect();
        Ok(ImageContents { config, layers })
    }

    /// Reads the index of named images, which is empty in a new store.
    pub fn index(&self) -> Result<Index> {
        let path = self.index_path();
        let mut index: Index = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Index::default()),
            bytes => oci::parse("content", &bytes?).with_context(|| {
                format!("{} is damaged; restore it, or remove it to forget every image", path.display())
            })?,
        };
        let version = index.annotations.get(VERSION_KEY).map_or(Ok(VERSION), |text| text.parse());
        ensure!(
            version.is_ok_and(|version| version <= VERSION),
            "{} is from a newer Flashpan; upgrade this one",
            path.display()
        );
        // The file itself is upgraded by the next change.
        index.manifests.iter_mut().for_each(template::upgrade_entry);
        Ok(index)
    }

    /// Applies `change` to the list of named images, under a lock that other processes respect.
    pub fn edit<T>(&self, change: impl FnOnce(&mut Vec<Descriptor>) -> T) -> Result<T> {
        let _lock = FileLock::wait(&self.make_dir("")?, File::try_lock)?;
        let mut index = Index { schema_version: 2, ..self.index()? };
        let outcome = change(&mut index.manifests);
        ensure!(index.manifests.len() <= MAX_NAMES, "there are {MAX_NAMES} images already; remove some");
        index.annotations.insert(VERSION_KEY.into(), VERSION.to_string());
        self.write_json(&self.dir.join("oci-layout"), &serde_json::json!({"imageLayoutVersion": "1.0.0"}))?;
        self.write_json(&self.index_path(), &index)?;
        Ok(outcome)
    }

    fn write_json(&self, path: &Path, value: &impl Serialize) -> Result<()> {
        let mut staged = self.stage()?;
        staged.write_all(&serde_json::to_vec_pretty(value)?)?;
        commit(staged, path)
    }

    /// Returns the layer that a build step with this key made before, if it is still stored.
    pub fn cached_step(&self, key: &str) -> Option<Layer> {
        let layer: Layer = serde_json::from_slice(&fs::read(self.dir.join("steps").join(key)).ok()?).ok()?;
        self.has(&layer.blob).then_some(layer)
    }

    /// Records the layer that the build step with this key made.
    pub fn remember_step(&self, key: &str, layer: &Layer) -> Result<()> {
        self.write_json(&self.make_dir("steps")?.join(key), layer)
    }

    /// Returns the keys of the remembered steps that have this prefix, the newest first.
    pub fn step_keys(&self, prefix: &str) -> Vec<String> {
        let files = fs::read_dir(self.dir.join("steps")).into_iter().flatten().flatten();
        let mut steps: Vec<_> = files
            .filter_map(|file| {
                Some((file.metadata().ok()?.modified().ok()?, file.file_name().into_string().ok()?))
            })
            .filter(|(_, key)| key.starts_with(prefix))
            .collect();
        steps.sort();
        steps.into_iter().rev().map(|(_, key)| key).collect()
    }

    /// Keeps the newest steps with this prefix that fit both bounds, and forgets the rest.
    pub fn trim_steps(&self, prefix: &str, count: usize, mut bytes: u64) -> Result<()> {
        for (newer, key) in self.step_keys(prefix).iter().enumerate() {
            match self.cached_step(key).and_then(|layer| bytes.checked_sub(layer.blob.size)) {
                Some(left) if newer < count => bytes = left,
                _ => remove_if_present(&self.dir.join("steps").join(key))?,
            }
        }
        Ok(())
    }

    /// Removes the blobs that no image or remembered step uses, and returns their size. It returns `None` if the store
    /// is in use.
    pub fn collect_garbage(&self, forget_steps: bool) -> Result<Option<u64>> {
        let Ok(blobs) = File::open(self.dir.join("blobs")) else { return Ok(Some(0)) };
        let Ok(_exclusive) = FileLock::on(blobs, File::try_lock) else { return Ok(None) };
        remove_tree(&self.dir.join("incoming"))?;
        if forget_steps {
            remove_tree(&self.dir.join("steps"))?;
        }
        let files = |name| fs::read_dir(self.dir.join(name)).into_iter().flatten().flatten();
        let steps = files("steps").filter_map(|file| self.cached_step(file.file_name().to_str()?));
        let mut used: HashSet<_> = steps.map(|layer| self.blob_path(&layer.blob.digest)).collect();
        for image in self.index()?.manifests {
            let Manifest { config, layers, .. } = self.manifest(&image.digest)?;
            used.extend(layers.iter().chain([&config, &image]).map(|blob| self.blob_path(&blob.digest)));
        }
        let mut freed = 0;
        for file in files("blobs/sha256").filter(|file| !used.contains(&file.path())) {
            freed += file.metadata()?.len();
            fs::remove_file(file.path())?;
        }
        Ok(Some(freed))
    }
}

fn remove_if_present(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result,
    }
}

/// Gives a staged file its name. The name is flushed too, or a power cut could keep an index and lose its blobs.
fn commit(staged: NamedTempFile, path: &Path) -> Result<()> {
    Ok(durable::commit_file(staged, path, FileSync::ContentAndName)?)
}
