//! `FLASHPAN_HOME/images`: an OCI image layout, which other tools can read too.
//!
//! A blob is whole and checked before it gets its name. Whoever adds or reads blobs holds `blobs` with a shared
//! lock, and unused ones are removed only under an exclusive one.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind, PipeWriter, Read, Seek, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use flashpan_host::detached;
use flashpan_host::file_lock::FileLock;
use flashpan_host::store::copy::link_or_copy;
use flashpan_host::store::{make_private_dir, remove_tree};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use super::name::{Digest, Hashed};
use super::oci::{self, Config, Descriptor, Document, Index, Manifest};

const VERSION_KEY: &str = "flashpan.store.version";
const VERSION: u32 = 1;
const MAX_NAMES: usize = 4096;

#[derive(Debug, Clone)]
pub struct Store {
    dir: PathBuf,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Layer {
    pub blob: Descriptor,
    pub diff_id: Digest,
}

/// An image's configuration and its layers. The configuration's own list of them is set as it is stored.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Contents {
    pub config: Config,
    pub layers: Vec<Layer>,
}

/// While it lives, no blob is removed.
#[derive(Debug)]
pub struct Hold {
    _lock: FileLock,
}

impl Store {
    pub fn at(dir: PathBuf) -> Store {
        Store { dir }
    }

    pub fn index_path(&self) -> PathBuf {
        self.dir.join("index.json")
    }

    fn part(&self, name: &str) -> Result<PathBuf> {
        let dir = self.dir.join(name);
        make_private_dir(&dir).context("FLASHPAN_HOME must be a directory that you can write to")?;
        Ok(dir)
    }

    pub fn path(&self, digest: &Digest) -> PathBuf {
        self.dir.join("blobs/sha256").join(digest.hex())
    }

    pub fn hold(&self) -> Result<Hold> {
        self.index()?;
        Ok(Hold { _lock: FileLock::at(&self.part("blobs")?, File::lock_shared)? })
    }

    pub fn has(&self, blob: &Descriptor) -> bool {
        self.path(&blob.digest).metadata().is_ok_and(|file| file.len() == blob.size)
    }

    pub fn open(&self, digest: &Digest) -> Result<File> {
        let path = self.path(digest);
        File::open(&path)
            .with_context(|| format!("{} is lost; pull, import or build the image again", path.display()))
    }

    pub fn read(&self, blob: &Descriptor) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.open(&blob.digest)?.take(oci::MAX_DOCUMENT + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= oci::MAX_DOCUMENT, "its configuration exceeds 4 MiB");
        ensure!(
            Digest::of(&bytes) == blob.digest,
            "{} is damaged; remove the image, and get it again",
            self.path(&blob.digest).display()
        );
        Ok(bytes)
    }

    /// A file that is no part of the store until it is kept.
    pub fn stage(&self) -> Result<NamedTempFile> {
        Ok(NamedTempFile::new_in(self.part("incoming")?)?)
    }

    /// Refuses it unless it has the `expected` digest, if there is one.
    pub fn keep(
        &self,
        mut staged: NamedTempFile,
        media_type: &str,
        expected: Option<&Digest>,
    ) -> Result<Descriptor> {
        staged.rewind()?;
        let mut content = Hashed::new(staged.as_file());
        io::copy(&mut content, &mut io::BufWriter::with_capacity(256 << 10, io::sink()))?;
        let blob = Descriptor::new(media_type, content.digest(), content.bytes);
        if let Some(expected) = expected.filter(|expected| **expected != blob.digest) {
            bail!("the content of {expected} does not match that digest, so it is damaged or forged");
        }
        self.part("blobs/sha256")?;
        settle(staged, &self.path(&blob.digest)).map(|()| blob)
    }

    /// Takes back a blob that was kept elsewhere. Unpacking checks it.
    pub fn take_back(&self, kept: &Path, digest: &Digest) -> Result<()> {
        self.part("blobs/sha256").and_then(|_| link_or_copy(kept, &self.path(digest)))
    }

    pub fn put(&self, media_type: &str, bytes: &[u8], expected: Option<&Digest>) -> Result<Descriptor> {
        let mut staged = self.stage()?;
        staged.write_all(bytes)?;
        self.keep(staged, media_type, expected)
    }

    pub fn put_tar(&self, tar: impl Read) -> Result<Layer> {
        let (mut tar, mut staged) = (Hashed::new(tar), self.stage()?);
        zstd::stream::copy_encode(&mut tar, &mut staged, 1)?;
        Ok(Layer { blob: self.keep(staged, &format!("{}+zstd", oci::LAYER), None)?, diff_id: tar.digest() })
    }

    /// Stores the tar that `write` produces.
    pub async fn put_written(&self, write: impl AsyncFnOnce(PipeWriter) -> Result<()>) -> Result<Layer> {
        let ((reader, writer), store) = (io::pipe()?, self.clone());
        let storing = detached(move || store.put_tar(reader));
        let written = write(writer).await;
        // If the storing failed, the writer saw only a broken pipe.
        storing.await.and_then(|layer| written.map(|()| layer))
    }

    /// Returns its manifest's descriptor.
    pub fn put_image(&self, Contents { config, layers }: &Contents) -> Result<Descriptor> {
        let mut config = config.clone();
        config.rootfs.diff_ids = layers.iter().map(|layer| layer.diff_id.clone()).collect();
        let config = self.put(oci::CONFIG, &serde_json::to_vec(&config)?, None)?;
        self.put_manifest(config, layers.iter().map(|layer| layer.blob.clone()).collect())
    }

    pub fn put_manifest(&self, config: Descriptor, layers: Vec<Descriptor>) -> Result<Descriptor> {
        let manifest = Manifest { schema_version: 2, media_type: oci::MANIFEST.into(), config, layers };
        self.put(oci::MANIFEST, &serde_json::to_vec(&manifest)?, None)
    }

    pub fn manifest(&self, digest: &Digest) -> Result<Manifest> {
        match Document::parse(&self.read(&Descriptor::new("", digest.clone(), 0))?)? {
            Document::Manifest(manifest) => Ok(*manifest),
            Document::Index(_) => bail!("{digest} is an index, and no image"),
        }
    }

    /// Refuses an image that could not run here.
    pub fn contents(&self, digest: &Digest) -> Result<Contents> {
        let manifest = self.manifest(digest)?;
        let config: Config = oci::parse("configuration", &self.read(&manifest.config)?)?;
        config.check()?;
        let ids = config.rootfs.diff_ids.clone();
        ensure!(
            ids.len() == manifest.layers.len(),
            "its manifest and its configuration list different layers"
        );
        let layers =
            manifest.layers.into_iter().zip(ids).map(|(blob, diff_id)| Layer { blob, diff_id }).collect();
        Ok(Contents { config, layers })
    }

    pub fn index(&self) -> Result<Index> {
        let path = self.index_path();
        let index: Index = match fs::read(&path) {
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
        Ok(index)
    }

    /// One process at a time changes the list of named images.
    pub fn edit<T>(&self, change: impl FnOnce(&mut Vec<Descriptor>) -> T) -> Result<T> {
        let _turn = FileLock::at(&self.part("")?, File::lock)?;
        let mut index = Index { schema_version: 2, ..self.index()? };
        let outcome = change(&mut index.manifests);
        ensure!(index.manifests.len() <= MAX_NAMES, "there are {MAX_NAMES} images already; remove some");
        index.annotations.insert(VERSION_KEY.into(), VERSION.to_string());
        self.write(&self.dir.join("oci-layout"), &serde_json::json!({"imageLayoutVersion": "1.0.0"}))?;
        self.write(&self.index_path(), &index).map(|()| outcome)
    }

    fn write(&self, path: &Path, value: &impl Serialize) -> Result<()> {
        let mut staged = self.stage()?;
        staged.write_all(&serde_json::to_vec_pretty(value)?)?;
        settle(staged, path)
    }

    /// The layer that a build step with this key made before.
    pub fn step(&self, key: &str) -> Option<Layer> {
        let layer: Layer = serde_json::from_slice(&fs::read(self.dir.join("steps").join(key)).ok()?).ok()?;
        self.has(&layer.blob).then_some(layer)
    }

    pub fn remember_step(&self, key: &str, layer: &Layer) -> Result<()> {
        self.write(&self.part("steps")?.join(key), layer)
    }

    /// The keys that have this prefix, the newest first.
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

    /// Of the steps whose keys have this prefix, keeps the newest that fit both bounds.
    pub fn trim_steps(&self, prefix: &str, count: usize, mut bytes: u64) -> Result<()> {
        for (newer, key) in self.step_keys(prefix).iter().enumerate() {
            match self.step(key).and_then(|layer| bytes.checked_sub(layer.blob.size)) {
                Some(left) if newer < count => bytes = left,
                _ => remove_if_present(&self.dir.join("steps").join(key))?,
            }
        }
        Ok(())
    }

    /// Removes the blobs that no image or remembered step uses, and returns their size. `None` says that
    /// another process is using the store.
    pub fn collect(&self, forget_steps: bool) -> Result<Option<u64>> {
        let Ok(blobs) = File::open(self.dir.join("blobs")) else { return Ok(Some(0)) };
        let Ok(_alone) = FileLock::on(blobs, File::try_lock) else { return Ok(None) };
        remove_tree(&self.dir.join("incoming"))?;
        if forget_steps {
            remove_tree(&self.dir.join("steps"))?;
        }
        let files = |name| fs::read_dir(self.dir.join(name)).into_iter().flatten().flatten();
        let steps = files("steps").filter_map(|file| self.step(file.file_name().to_str()?));
        let mut used: HashSet<_> = steps.map(|layer| self.path(&layer.blob.digest)).collect();
        for image in self.index()?.manifests {
            let Manifest { config, layers, .. } = self.manifest(&image.digest)?;
            used.extend(layers.iter().chain([&config, &image]).map(|blob| self.path(&blob.digest)));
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
    fs::remove_file(path)
        .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// Otherwise a power cut could keep the name and lose the content, or keep an index and lose its blobs.
fn settle(staged: NamedTempFile, path: &Path) -> Result<()> {
    staged.as_file().sync_all()?;
    staged.persist(path)?;
    Ok(path.parent().map_or(Ok(()), |dir| File::open(dir)?.sync_all())?)
}
