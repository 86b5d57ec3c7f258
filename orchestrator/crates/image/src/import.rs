//! Imports images into the store from an OCI layout, a `docker save` archive or a root tarball.

use std::collections::BTreeMap;
use std::io::{self, Read, Seek};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use flashpan_host::spawn_detached;
use flashpan_types::policy::null_as_default;
use serde::Deserialize;

use crate::archive::ImageArchive;
use crate::compression;
use crate::name::Reference;
use crate::oci::{self, Descriptor, Index};
use crate::origin::{ImageOrigin, store_image};
use crate::store::{ImageContents, ImageStore};
use crate::unpack_limit::UnpackLimit;

const MAX_IMAGES: usize = 64;
/// Docker and containerd keep the whole name here, since the standard annotation may hold only a tag.
const FULL_NAME_ANNOTATION: &str = "io.containerd.image.name";

/// A `DockerSaveEntry` is one image in `docker save`'s `manifest.json`.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DockerSaveEntry {
    config: String,
    #[serde(default, deserialize_with = "null_as_default")]
    repo_tags: Vec<String>,
    #[serde(deserialize_with = "null_as_default")]
    layers: Vec<String>,
}

/// An `ImportedImage` is a stored image with the names that its archive gives it.
struct ImportedImage {
    manifest: Descriptor,
    names: Vec<String>,
}

/// Stores the images in an archive or directory, and returns each name with its manifest's descriptor.
///
/// `name` replaces the archive's own names, and needs an archive with one image. The caller holds a `StoreGuard`.
pub async fn import(
    store: &ImageStore,
    path: &Path,
    name: Option<Reference>,
    unpack_limit: UnpackLimit,
) -> Result<Vec<(Reference, Descriptor)>> {
    let store = store.clone();
    let archive_path = path.to_owned();
    let importing = spawn_detached(move || {
        let stem = file_stem(&archive_path)?;
        let archive = ImageArchive::open(&archive_path, &store, unpack_limit)?;
        let images = store_images(&archive, &store, &stem, unpack_limit)?;
        let first = &images.first().context("it holds no image")?.manifest;
        let Some(name) = name else { return name_images(images, &stem) };
        ensure!(
            images.iter().all(|image| image.manifest.digest == first.digest),
            "it holds several images; leave --name out"
        );
        Ok(vec![(name, first.clone())])
    });
    importing.await.with_context(|| format!("importing {}", path.display()))
}

/// Returns the archive's file name in lower case and without its extensions, which names an image that has no name.
fn file_stem(path: &Path) -> Result<String> {
    let file_name =
        std::path::absolute(path)?.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let mut stem = file_name.as_str();
    for extension in [".gz", ".zst", ".xz", ".tgz", ".tar"] {
        stem = stem.strip_suffix(extension).unwrap_or(stem);
    }
    Ok(stem.to_owned())
}

/// Pairs each image with each of its own names, or with `stem` if it has none.
fn name_images(images: Vec<ImportedImage>, stem: &str) -> Result<Vec<(Reference, Descriptor)>> {
    let mut named: Vec<(Reference, Descriptor)> = Vec::new();
    for ImportedImage { manifest, mut names } in images {
        if names.is_empty() {
            names.push(stem.into());
        }
        for name in names {
            let name = name.parse().context("it needs a name; pass --name")?;
            let is_clash =
                named.iter().any(|(other, image)| *other == name && image.digest != manifest.digest);
            ensure!(
                !is_clash,
                "two of its images would be called {name}; save them with tags, or one at a time"
            );
            named.push((name, manifest.clone()));
        }
    }
    Ok(named)
}

/// Finds out which format the archive has, and stores its images.
fn store_images(
    archive: &ImageArchive,
    store: &ImageStore,
    stem: &str,
    unpack_limit: UnpackLimit,
) -> Result<Vec<ImportedImage>> {
    // A root tarball may have a `manifest.json` of its own. Docker's index may list platforms that it left out.
    let saved = archive
        .read("manifest.json")
        .and_then(|bytes| oci::parse::<Vec<DockerSaveEntry>>("manifest.json", &bytes));
    if let Some(saved) = saved.as_ref().ok().filter(|saved| !saved.is_empty()) {
        ensure!(saved.len() <= MAX_IMAGES, "it holds more than {MAX_IMAGES} images");
        return saved
            .iter()
            .map(|image| store_docker_save_entry(archive, store, image, unpack_limit))
            .collect();
    } else if archive.has("oci-layout") {
        return store_oci_layout(archive, store, stem, unpack_limit);
    }
    let ImageArchive::Tar { file, members } = archive else {
        bail!("it is no OCI layout; to import a directory as a root, pack it with `tar`");
    };
    let is_image_part = |name: &Path| {
        name.starts_with("blobs/sha256") || (name.ends_with("layer.tar") && name.iter().count() == 2)
    };
    if members.keys().any(|name| is_image_part(name)) {
        return Err(saved.err().unwrap_or_else(|| anyhow::anyhow!("it holds no image")));
    }
    let mut file = file;
    file.rewind()?;
    let layers = vec![store.put_tar(file)?];
    let manifest = store.put_image(&ImageContents { layers, ..ImageContents::default() })?;
    Ok(vec![ImportedImage { manifest, names: Vec::new() }])
}

fn store_oci_layout(
    archive: &ImageArchive,
    store: &ImageStore,
    stem: &str,
    unpack_limit: UnpackLimit,
) -> Result<Vec<ImportedImage>> {
    let bytes = archive.read("index.json")?;
    let index: Index = oci::parse("index.json", &bytes)?;
    let name_of = |entry: &Descriptor| {
        let name =
            entry.annotations.get(FULL_NAME_ANNOTATION).or(entry.annotations.get(oci::NAME_ANNOTATION))?;
        Some(if name.contains([':', '/']) { name.clone() } else { format!("{stem}:{name}") })
    };
    // The entries of one name are that image's platforms.
    let mut groups = BTreeMap::<_, Index>::new();
    for entry in index.manifests {
        groups.entry(name_of(&entry)).or_default().manifests.push(entry);
    }
    ensure!(groups.len() <= MAX_IMAGES, "it holds more than {MAX_IMAGES} images");
    // Beside named images, an unnamed entry is a signature or a leftover.
    if groups.len() > 1 {
        groups.remove(&None);
    }
    let mut images = Vec::new();
    for (name, group) in groups {
        let manifest = store_image(archive, store, serde_json::to_vec(&group)?, None, unpack_limit)?;
        images.push(ImportedImage { manifest, names: name.into_iter().collect() });
    }
    Ok(images)
}

fn store_docker_save_entry(
    archive: &ImageArchive,
    store: &ImageStore,
    image: &DockerSaveEntry,
    unpack_limit: UnpackLimit,
) -> Result<ImportedImage> {
    // The configuration's file name holds its digest. The layers' digests are in the configuration, and are
    // checked as the layers are unpacked.
    let named = Path::new(&image.config).file_stem().unwrap_or_default().to_string_lossy();
    let expected = format!("sha256:{}", named.trim_start_matches("sha256:")).try_into().ok();
    let config = store.put(oci::CONFIG, &archive.read(&image.config)?, expected.as_ref())?;
    let mut layers = Vec::new();
    let mut bytes_left = unpack_limit.total();
    ensure!(
        image.layers.len() <= oci::MAX_LAYERS,
        "it has more than {} layers; squash some",
        oci::MAX_LAYERS
    );
    for name in &image.layers {
        let member = archive.member(name)?;
        bytes_left = bytes_left
            .checked_sub(member.limit())
            .ok_or_else(|| UnpackLimit::exceeded(unpack_limit.total()))?;
        let (compression, member) = compression::sniff(member)?;
        layers.push(store_blob(store, member, &format!("{}{}", oci::LAYER, compression.suffix()), None)?);
    }
    Ok(ImportedImage { manifest: store.put_manifest(config, layers)?, names: image.repo_tags.clone() })
}

fn store_blob(
    store: &ImageStore,
    mut content: impl Read,
    media_type: &str,
    expected: Option<&Descriptor>,
) -> Result<Descriptor> {
    let mut staged = store.stage()?;
    io::copy(&mut content, staged.as_file_mut())?;
    store.commit_blob(staged, media_type, expected.map(|blob| &blob.digest))
}

fn blob_name(blob: &Descriptor) -> String {
    format!("blobs/sha256/{}", blob.digest.hex())
}

impl ImageOrigin for ImageArchive {
    fn document(&self, entry: &Descriptor) -> Result<Vec<u8>> {
        self.read(&blob_name(entry))
    }

    fn fetch(&self, store: &ImageStore, blobs: Vec<&Descriptor>) -> Result<()> {
        for blob in blobs {
            let content = self.member(&blob_name(blob))?.take(blob.size);
            store_blob(store, content, &blob.media_type, Some(blob))?;
        }
        Ok(())
    }
}
