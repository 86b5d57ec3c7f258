//! The images that have names: the shipped ones, and those in the store.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex, Weak};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use flashpan_host::store::cache::{self, Cache, CacheClaim, CacheEntry};
use flashpan_host::store::home::Home;
use flashpan_host::{lock, spawn_detached};
use flashpan_types::OwnerId;
use flashpan_types::policy::{InvalidRequest, quote};
use serde::Serialize;

use crate::cache_kinds::{DISKS, SNAPSHOTS, TREES};
use crate::image::Image;
use crate::name::{Digest, Reference, canonical_name};
use crate::oci::{self, Descriptor};
use crate::open_layers::OpenLayers;
use crate::shipped::{self, RECIPES, Recipe, SHIPPED};
use crate::source::ResolvedImage;
use crate::stale;
use crate::store::{ImageContents, ImageStore, Layer};
use crate::template::{self, UnpackedTemplate};
use crate::tree::{self, Tree, TreeInfo};
use crate::unpack_limit::UnpackLimit;

const TRUSTED_ANNOTATION: &str = "flashpan.trusted";
const ADDED_ANNOTATION: &str = "flashpan.added";

/// An `ImageLookup` is what a name leads to: an image, or the recipe of a shipped image that has yet to be built.
#[derive(Debug)]
pub enum ImageLookup {
    Built(ResolvedImage),
    Unbuilt(&'static Recipe),
}

/// An `ImageListing` is one row of `flashpan image list`.
#[derive(Debug, Serialize)]
pub struct ImageListing {
    pub name: String,
    /// This is the id of the API key whose template this is.
    pub key: Option<OwnerId>,
    /// This is `None` for a shipped image that is not built.
    pub digest: Option<Digest>,
    pub shipped: bool,
    pub trusted: bool,
    /// This is `None` unless the image is unpacked in the cache.
    pub unpacked_bytes: Option<u64>,
    pub memory_mib: Option<u32>,
    /// This is when a stored image got its name, in RFC 3339.
    pub added: Option<String>,
}

/// An `ImageCatalog` finds images by name, unpacks them on demand, and adds and removes names.
#[derive(Debug)]
pub struct ImageCatalog {
    pub store: ImageStore,
    pub cache: Cache,
    index: Mutex<CachedIndex>,
    /// This remembers each image's owner label, until the index changes.
    owners: Mutex<HashMap<Digest, Option<String>>>,
    /// These are the layers of the stored images that are open.
    open_layers: Mutex<HashMap<Digest, Weak<OpenLayers>>>,
}

/// A `CachedIndex` is the store's index as it was last read.
#[derive(Debug, Default)]
struct CachedIndex {
    /// This changes whenever the file does. It is `None` if there is no file.
    file_identity: Option<String>,
    images: Arc<[ResolvedImage]>,
}

impl ResolvedImage {
    fn stored(entry: &Descriptor) -> ResolvedImage {
        let name =
            entry.annotations.get(oci::NAME_ANNOTATION).cloned().unwrap_or_else(|| entry.digest.to_string());
        ResolvedImage {
            name,
            digest: entry.digest.clone(),
            is_trusted: entry.annotations.contains_key(TRUSTED_ANNOTATION),
        }
    }

    fn shipped(recipe: &Recipe, digest: Digest) -> ResolvedImage {
        ResolvedImage { name: recipe.name.into(), digest, is_trusted: true }
    }
}

impl ImageCatalog {
    /// Returns the catalog of this home and this cache.
    pub fn new(home: &Home, cache: Cache) -> Arc<ImageCatalog> {
        Arc::new(ImageCatalog {
            store: ImageStore::at(home.images_dir()),
            cache,
            index: Mutex::default(),
            owners: Mutex::default(),
            open_layers: Mutex::default(),
        })
    }

    /// Returns the catalog of the home and the cache that the environment names.
    pub fn open() -> Result<Arc<ImageCatalog>> {
        Ok(ImageCatalog::new(&Home::open()?, Cache::open()?))
    }

    /// Returns the store's named images, reading the index only if it has changed.
    fn stored(&self) -> Result<Arc<[ResolvedImage]>> {
        let file_identity = cache::file_identity(&self.store.index_path()).ok();
        let mut index = lock(&self.index);
        if index.file_identity != file_identity {
            lock(&self.owners).clear();
            let images = self.store.index()?.manifests.iter().map(ResolvedImage::stored).collect();
            *index = CachedIndex { file_identity, images };
        }
        Ok(Arc::clone(&index.images))
    }

    /// Returns the shipped images that are built, and the stored images.
    fn built(&self) -> Result<Vec<ResolvedImage>> {
        let mut all = Vec::new();
        for recipe in RECIPES.iter() {
            if let Some(digest) = recipe.current(&self.cache)? {
                all.push(ResolvedImage::shipped(recipe, digest));
            }
        }
        all.extend_from_slice(&self.stored()?);
        Ok(all)
    }

    /// Looks an image up by name, in any of Docker's spellings, or by digest. It is cheap enough for every request.
    pub fn look_up(&self, text: &str) -> Result<Option<ImageLookup>> {
        if let Some(recipe) = shipped::find(text.strip_suffix(":latest").unwrap_or(text)) {
            return Ok(Some(match recipe.current(&self.cache)? {
                Some(digest) => ImageLookup::Built(ResolvedImage::shipped(recipe, digest)),
                None => ImageLookup::Unbuilt(recipe),
            }));
        }
        let name = canonical_name(text);
        if let Some(source) = self.stored()?.iter().find(|source| source.name == name) {
            return Ok(Some(ImageLookup::Built(source.clone())));
        }
        let digest = text.rsplit_once('@').map_or(text, |(_, digest)| digest);
        let mut matching = self.built()?.into_iter().filter(|source| source.digest.is_named_by(digest));
        // Two images could share the start of a digest.
        let first = matching.next().filter(|first| matching.all(|other| other.digest == first.digest));
        Ok(first.map(ImageLookup::Built))
    }

    /// Returns what to look up when `owner` writes `text`: its own template of that name if it has one, or else `text`.
    pub fn name_for(&self, owner: &OwnerId, text: &str) -> Result<String> {
        if shipped::find(text).is_some() {
            return Ok(text.into());
        }
        let own = template::qualify(&canonical_name(text), owner);
        Ok(if self.stored()?.iter().any(|source| source.name == own) { own } else { text.into() })
    }

    /// Does what `find` does, but also finds a template by its bare name if only one key has that name.
    ///
    /// It is for the operator to remove templates with, and shows every key's names.
    pub fn find_among_all_keys(&self, text: &str) -> Result<ImageLookup> {
        if let Some(found) = self.look_up(text)? {
            return Ok(found);
        }
        let name = canonical_name(text);
        let stored = self.stored()?;
        let mut matching = stored.iter().filter(|source| template::unqualified(&source.name) == name);
        let first = matching.next().ok_or_else(|| ImageCatalog::unknown(text))?;
        if let Some(second) = matching.next() {
            anyhow::bail!(
                "several keys have a template {name}; write {} or {}, as `flashpan image list` does",
                first.name,
                second.name
            );
        }
        Ok(ImageLookup::Built(first.clone()))
    }

    /// Does what `look_up` does, but fails if there is no such image.
    pub fn find(&self, text: &str) -> Result<ImageLookup> {
        self.look_up(text)?.ok_or_else(|| ImageCatalog::unknown(text).into())
    }

    /// Returns the id of the key that made the image, if a key did. It unpacks nothing, so asking tells another key
    /// nothing.
    pub fn owner(&self, source: &ResolvedImage) -> Result<Option<String>> {
        if shipped::find(&source.name).is_some() {
            return Ok(None);
        } else if let Some(owner) = lock(&self.owners).get(&source.digest) {
            return Ok(owner.clone());
        }
        let contents = self.store.contents(&source.digest);
        let mut config =
            contents.with_context(|| format!("the image {} cannot be used", source.name))?.config.config;
        Ok(lock(&self.owners)
            .entry(source.digest.clone())
            .or_insert(config.labels.remove(oci::OWNER_LABEL))
            .clone())
    }

    /// Returns the error for a name that leads to no image.
    pub fn unknown(text: &str) -> InvalidRequest {
        let message = format!(
            "unknown image {}; use base, polyglot or datascience, or add it with `flashpan image pull`, `import` or `build`",
            quote(text)
        );
        InvalidRequest::new("unknown_image", message)
    }

    /// Resolves a name, first building a shipped image that is missing.
    pub async fn resolve_or_build(&self, name: &str) -> Result<ResolvedImage> {
        Ok(match self.find(name)? {
            ImageLookup::Built(source) => source,
            ImageLookup::Unbuilt(recipe) => {
                ResolvedImage::shipped(recipe, recipe.build_if_missing(&self.cache).await?)
            }
        })
    }

    /// Opens an image, first unpacking it if the cache lacks it.
    pub async fn get(&self, source: &ResolvedImage) -> Result<Image> {
        let open = async {
            if let Some(recipe) = shipped::find(&source.name) {
                return Image::open(source, &recipe.config, self.shipped_tree(source)?);
            }
            let _hold = self.store.hold()?;
            let contents = self.store.contents(&source.digest)?;
            let tree = self.unpack(&source.digest, &contents, UnpackLimit::UNLIMITED).await?;
            let image = Image::open(source, &contents.config, tree)?;
            // An image whose tree has outlived a lost layer can still run.
            if !contents.layers.iter().all(|layer| self.store.has(&layer.blob)) {
                return Ok(image);
            }
            Ok(image.with_layers(self.open_layers(&source.digest, contents)?))
        };
        open.await.with_context(|| format!("the image {} cannot be used", source.name))
    }

    /// Opens an image's layers, unless they are open already.
    fn open_layers(&self, digest: &Digest, contents: ImageContents) -> Result<Arc<OpenLayers>> {
        let mut open = lock(&self.open_layers);
        open.retain(|_, layers| layers.strong_count() > 0);
        if let Some(layers) = open.get(digest).and_then(Weak::upgrade) {
            return Ok(layers);
        }
        let layers = Arc::new(OpenLayers::open(&self.store, contents)?);
        open.insert(digest.clone(), Arc::downgrade(&layers));
        Ok(layers)
    }

    /// Opens an image that may have lost its name and its blobs. `dir` has copies of its layers, named by their
    /// digests.
    pub async fn open_from_copies(
        &self,
        source: &ResolvedImage,
        contents: &ImageContents,
        dir: &Path,
    ) -> Result<Image> {
        let _hold = self.store.hold()?;
        for Layer { blob, .. } in &contents.layers {
            self.store.restore_blob(&dir.join(blob.digest.hex()), &blob.digest)?;
        }
        Image::open(
            source,
            &contents.config,
            self.unpack(&source.digest, contents, UnpackLimit::UNLIMITED).await?,
        )
    }

    fn shipped_tree(&self, source: &ResolvedImage) -> Result<CacheEntry> {
        self.cache.get(TREES, &tree::key(&source.digest)).context("it has just been removed; try again")
    }

    /// Returns the layers that a build on this image starts from. A shipped image is stored as a layer, so that the
    /// result does not depend on the cache.
    pub async fn contents(&self, source: &ResolvedImage) -> Result<ImageContents> {
        let open = lock(&self.open_layers).get(&source.digest).and_then(Weak::upgrade);
        if let Some(layers) = open {
            let store = self.store.clone();
            return spawn_detached(move || layers.restore(&store)).await;
        }
        let Some(recipe) = shipped::find(&source.name) else { return self.store.contents(&source.digest) };
        let layer = match self.store.cached_step(source.digest.hex()) {
            Some(layer) => layer,
            None => {
                let entry = self.shipped_tree(source)?;
                Tree::within(&entry.dir).pack(&self.store).await?
            }
        };
        self.store.remember_step(source.digest.hex(), &layer)?;
        Ok(ImageContents { config: recipe.config.clone(), layers: vec![layer] })
    }

    async fn unpack(
        &self,
        digest: &Digest,
        contents: &ImageContents,
        mut unpack_limit: UnpackLimit,
    ) -> Result<CacheEntry> {
        let staging = match self.cache.claim(TREES, &tree::key(digest)).await? {
            CacheClaim::Ready(entry) => return Ok(entry),
            CacheClaim::Vacant(staging) => staging,
        };
        let tree = Tree::within(&staging.dir);
        tree.unpack(&self.store, &contents.layers, &mut unpack_limit).await?;
        tree.finish(&contents.config).await?;
        staging.commit().await
    }

    /// Returns whether the cache has the image's tree.
    pub fn is_unpacked(&self, digest: &Digest) -> bool {
        self.cache.get(TREES, &tree::key(digest)).is_some()
    }

    /// Moves a build's finished tree from `dir` into the cache, so that it need not be unpacked again.
    pub async fn adopt(&self, digest: &Digest, dir: &Path) -> Result<CacheEntry> {
        match self.cache.claim(TREES, &tree::key(digest)).await? {
            CacheClaim::Ready(entry) => Ok(entry),
            CacheClaim::Vacant(staging) => staging.adopt(dir)?.commit().await,
        }
    }

    /// Fails if `name` is reserved for a shipped image.
    pub fn check_name(name: &Reference) -> Result<()> {
        ensure!(
            shipped::find(&name.to_string()).is_none(),
            "{name} is the name of a shipped image; choose another with --name"
        );
        Ok(())
    }

    /// Gives a stored image its name, once it has been unpacked without fault. The caller holds a `StoreGuard`.
    pub async fn add(
        &self,
        name: &Reference,
        mut manifest: Descriptor,
        is_trusted: bool,
        unpack_limit: UnpackLimit,
    ) -> Result<ResolvedImage> {
        ImageCatalog::check_name(name)?;
        stale::unmark(&self.cache, &manifest.digest);
        let _tree =
            self.unpack(&manifest.digest, &self.store.contents(&manifest.digest)?, unpack_limit).await?;
        let added = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        manifest.annotations =
            [(oci::NAME_ANNOTATION.into(), name.to_string()), (ADDED_ANNOTATION.into(), added)].into();
        if is_trusted {
            manifest.annotations.insert(TRUSTED_ANNOTATION.into(), "true".into());
        }
        let source = ResolvedImage::stored(&manifest);
        self.replace(|other| other.name == source.name, Some(manifest))?;
        Ok(source)
    }

    /// Replaces index entries with another node's entry, whose blobs are stored already. The image is unpacked at its
    /// first use.
    pub fn mirror(&self, is_old: impl Fn(&Descriptor) -> bool, new: Option<Descriptor>) -> Result<()> {
        if let Some(new) = &new {
            stale::unmark(&self.cache, &new.digest);
        }
        self.replace_entries(is_old, new)
    }

    fn replace(&self, is_old: impl Fn(&ResolvedImage) -> bool, new: Option<Descriptor>) -> Result<()> {
        self.replace_entries(|entry| is_old(&ResolvedImage::stored(entry)), new)
    }

    /// Replaces the index entries for which `is_old` holds, and retires the digests that are left with no name.
    fn replace_entries(&self, is_old: impl Fn(&Descriptor) -> bool, new: Option<Descriptor>) -> Result<()> {
        let orphans = self.store.edit(|images| {
            let mut old: Vec<_> = images.extract_if(.., |entry| is_old(entry)).collect();
            images.extend(new);
            old.retain(|old| images.iter().all(|kept| kept.digest != old.digest));
            old
        })?;
        orphans.iter().try_for_each(|old| stale::retire(&self.cache, &old.digest))
    }

    /// Removes a name, or every name of the image if `text` is a digest, and returns the image.
    pub fn remove(&self, text: &str) -> Result<ResolvedImage> {
        let source = match self.find_among_all_keys(text)? {
            ImageLookup::Built(source) => source,
            ImageLookup::Unbuilt(recipe) => {
                anyhow::bail!("{} is not built, so there is nothing to remove", recipe.name)
            }
        };
        match shipped::find(&source.name) {
            Some(recipe) => {
                recipe.forget(&self.cache)?;
                stale::retire(&self.cache, &source.digest)?;
            }
            None => {
                self.replace(|other| other.name == source.name || other.digest.is_named_by(text), None)?
            }
        }
        Ok(source)
    }

    /// Clears the cache of what no name leads to. It returns how many entries went, and how many remain because they
    /// are in use.
    pub fn prune_cache(&self) -> Result<(usize, usize)> {
        let named = self.built()?;
        let trees: Vec<_> = named.iter().map(|source| tree::key(&source.digest)).collect();
        let is_unwanted = |kind, key: &str| match kind {
            SHIPPED => RECIPES.iter().all(|recipe| recipe.key() != key),
            TREES => trees.iter().all(|tree| tree != key),
            _ => named.iter().all(|source| !key.contains(source.digest.short())),
        };
        let mut unwanted = 0;
        let mut busy = 0;
        for kind in [SHIPPED, TREES, DISKS, SNAPSHOTS] {
            unwanted += self.cache.keys(kind)?.iter().filter(|key| is_unwanted(kind, key)).count();
            busy += self.cache.remove_where(kind, |key| is_unwanted(kind, key))?;
        }
        stale::sweep(&self.cache)?;
        Ok((unwanted.saturating_sub(busy), busy))
    }

    /// Returns the size of the image's tree, if the cache has it.
    fn unpacked_bytes(&self, digest: &Digest) -> Option<u64> {
        Some(TreeInfo::read(&self.cache.get(TREES, &tree::key(digest))?).ok()?.bytes)
    }

    /// Leaves in the cache only each key's newest templates that fit `max_bytes`, and those that are in use.
    ///
    /// Templates that share a base take little room in the store, but each has a whole tree. One that has lost its tree is
    /// unpacked again at its next use.
    pub fn trim_unpacked_templates(&self, max_bytes: u64) -> Result<()> {
        let stored = self.stored()?;
        let unpacked = stored.iter().rev().filter_map(|ResolvedImage { name, digest, .. }| {
            Some(UnpackedTemplate {
                key: template::key_of(name)?,
                digest,
                bytes: self.unpacked_bytes(digest)?,
            })
        });
        template::beyond_limit(unpacked, max_bytes)
            .into_iter()
            .try_for_each(|digest| stale::retire(&self.cache, digest))
    }

    /// Lists the shipped images, built or not, and then the stored images.
    pub fn list(&self) -> Result<Vec<ImageListing>> {
        let size = |digest: &Digest| self.unpacked_bytes(digest);
        let shipped = RECIPES.iter().map(|recipe| {
            let digest = recipe.current(&self.cache).ok().flatten();
            let unpacked_bytes = digest.as_ref().and_then(size);
            let memory_mib = recipe.config.memory_mib().ok();
            ImageListing {
                name: recipe.name.into(),
                key: None,
                digest,
                shipped: true,
                trusted: true,
                unpacked_bytes,
                memory_mib,
                added: None,
            }
        });
        let stored = self.store.index()?.manifests.into_iter().map(|mut entry| {
            let ResolvedImage { name, digest, is_trusted } = ResolvedImage::stored(&entry);
            ImageListing {
                name: template::unqualified(&name).into(),
                key: entry.annotations.get(template::OWNER_ANNOTATION).map(|id| id.as_str().into()),
                shipped: false,
                trusted: is_trusted,
                unpacked_bytes: size(&digest),
                memory_mib: self
                    .store
                    .contents(&digest)
                    .and_then(|contents| contents.config.memory_mib())
                    .ok(),
                added: entry.annotations.remove(ADDED_ANNOTATION),
                digest: Some(digest),
            }
        });
        Ok(shipped.chain(stored).collect())
    }
}
