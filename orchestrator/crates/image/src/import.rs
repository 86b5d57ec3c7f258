//! Bringing images into the store from an OCI layout, a `docker save` archive or a root tarball.

use std::io::{self, Read, Seek};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use flashpan_host::detached;
use flashpan_types::policy::null_as_default;
use serde::Deserialize;

use super::archive::Archive;
use super::compression;
use super::name::Reference;
use super::oci::{self, Descriptor, Index};
use super::pull::{Origin, take};
use super::store::{Contents, Store};
use super::tree::Allowance;

const MAX_IMAGES: usize = 64;
/// Where Docker and containerd keep the whole name, since the standard key may hold only a tag.
const FULL_NAME: &str = "io.containerd.image.name";

/// One entry of `docker save`'s `manifest.json`.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    #[serde(default, deserialize_with = "null_as_default")]
    repo_tags: Vec<String>,
    #[serde(deserialize_with = "null_as_default")]
    layers: Vec<String>,
}

/// An image's manifest, and what the archive calls it.
type Imported = (Descriptor, Vec<String>);

/// Returns each name with its manifest. The caller holds the store.
pub async fn import(
    store: &Store,
    path: &Path,
    name: Option<Reference>,
    allowance: Allowance,
) -> Result<Vec<(Reference, Descriptor)>> {
    let (store, owned) = (store.clone(), path.to_owned());
    let importing = detached(move || {
        let file_name =
            std::path::absolute(&owned)?.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let stem = [".gz", ".zst", ".xz", ".tgz", ".tar"]
            .iter()
            .fold(&*file_name, |stem, end| stem.strip_suffix(end).unwrap_or(stem));
        let images = read(&Archive::open(&owned, &store, allowance)?, &store, stem, allowance)?;
        match (name, &images[..]) {
            (_, []) => bail!("it holds no image"),
            (Some(name), [(first, _), rest @ ..]) => {
                ensure!(
                    rest.iter().all(|(other, _)| other.digest == first.digest),
                    "it holds several images; leave --name out"
                );
                return Ok(vec![(name, first.clone())]);
            }
            _ => {}
        }
        let mut named: Vec<(Reference, Descriptor)> = Vec::new();
        for (manifest, names) in images {
            for name in if names.is_empty() { vec![stem.into()] } else { names } {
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
    });
    importing.await.with_context(|| format!("importing {}", path.display()))
}

fn read(archive: &Archive, store: &Store, stem: &str, allowance: Allowance) -> Result<Vec<Imported>> {
    // A root tarball may have a `manifest.json` of its own. Docker's index may list platforms that it left out.
    let saved =
        archive.read("manifest.json").and_then(|bytes| oci::parse::<Vec<Saved>>("manifest.json", &bytes));
    if let Some(saved) = saved.as_ref().ok().filter(|saved| !saved.is_empty()) {
        ensure!(saved.len() <= MAX_IMAGES, "it holds more than {MAX_IMAGES} images");
        return saved.iter().map(|image| read_saved(archive, store, image, allowance)).collect();
    } else if archive.has("oci-layout") {
        return read_layout(archive, store, stem, allowance);
    }
    let Archive::Tar { file, members } = archive else {
        bail!("it is no OCI layout; to import a directory as a root, pack it with `tar`");
    };
    let is_part = |name: &Path| {
        name.starts_with("blobs/sha256") || (name.ends_with("layer.tar") && name.iter().count() == 2)
    };
    if members.keys().any(|name| is_part(name)) {
        return Err(saved.err().unwrap_or_else(|| anyhow::anyhow!("it holds no image")));
    }
    let mut file = file;
    file.rewind()?;
    let layers = vec![store.put_tar(file)?];
    Ok(vec![(store.put_image(&Contents { layers, ..Contents::default() })?, Vec::new())])
}

fn read_layout(archive: &Archive, store: &Store, stem: &str, allowance: Allowance) -> Result<Vec<Imported>> {
    let bytes = archive.read("index.json")?;
    let index: Index = oci::parse("index.json", &bytes)?;
    let name_of = |entry: &Descriptor| {
        let name = entry.annotations.get(FULL_NAME).or(entry.annotations.get(oci::NAME))?;
        Some(if name.contains([':', '/']) { name.clone() } else { format!("{stem}:{name}") })
    };
    // The entries of one name are that image's platforms.
    let mut groups = std::collections::BTreeMap::<_, Index>::new();
    for entry in index.manifests {
        groups.entry(name_of(&entry)).or_default().manifests.push(entry);
    }
    ensure!(groups.len() <= MAX_IMAGES, "it holds more than {MAX_IMAGES} images");
    // Beside named images, an unnamed entry is a signature or a leftover.
    if groups.len() > 1 {
        groups.remove(&None);
    }
    let take_group = |(name, group): (Option<String>, Index)| {
        Ok((take(archive, store, serde_json::to_vec(&group)?, None, allowance)?, name.into_iter().collect()))
    };
    groups.into_iter().map(take_group).collect()
}

fn read_saved(archive: &Archive, store: &Store, image: &Saved, allowance: Allowance) -> Result<Imported> {
    // Its name holds its digest. The layers' are in the configuration, and are checked as they are unpacked.
    let named = Path::new(&image.config).file_stem().unwrap_or_default().to_string_lossy();
    let expected = format!("sha256:{}", named.trim_start_matches("sha256:")).try_into().ok();
    let config = store.put(oci::CONFIG, &archive.read(&image.config)?, expected.as_ref())?;
    let (mut layers, mut room) = (Vec::new(), allowance.total());
    ensure!(
        image.layers.len() <= oci::MAX_LAYERS,
        "it has more than {} layers; squash some",
        oci::MAX_LAYERS
    );
    for name in &image.layers {
        let member = archive.member(name)?;
        room = room.checked_sub(member.limit()).ok_or_else(|| Allowance::exceeded(allowance.total()))?;
        let (compression, member) = compression::sniff(member)?;
        layers.push(keep(store, member, &format!("{}{}", oci::LAYER, compression.suffix()), None)?);
    }
    Ok((store.put_manifest(config, layers)?, image.repo_tags.clone()))
}

fn keep(
    store: &Store,
    mut content: impl Read,
    media_type: &str,
    expected: Option<&Descriptor>,
) -> Result<Descriptor> {
    let mut staged = store.stage()?;
    io::copy(&mut content, staged.as_file_mut())?;
    store.keep(staged, media_type, expected.map(|blob| &blob.digest))
}

fn blob_name(blob: &Descriptor) -> String {
    format!("blobs/sha256/{}", blob.digest.hex())
}

impl Origin for Archive {
    fn document(&self, entry: &Descriptor) -> Result<Vec<u8>> {
        self.read(&blob_name(entry))
    }

    fn fetch(&self, store: &Store, blobs: Vec<&Descriptor>) -> Result<()> {
        let copy = |blob| {
            keep(store, self.member(&blob_name(blob))?.take(blob.size), &blob.media_type, Some(blob))
                .map(drop)
        };
        blobs.into_iter().try_for_each(copy)
    }
}
