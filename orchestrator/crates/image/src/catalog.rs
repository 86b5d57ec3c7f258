//! The images that have names: the shipped ones, and those in the store.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use flashpan_host::lock;
use flashpan_host::store::cache::{self, Cache, Claim, Entry};
use flashpan_host::store::home::Home;
use flashpan_types::policy::{InvalidRequest, quote};
use serde::Serialize;

use super::name::{Digest, Reference};
use super::oci::{self, Descriptor};
use super::shipped::{self, RECIPES, Recipe, SHIPPED};
use super::store::{Contents, Layer, Store};
use super::tree::{self, Allowance, Tree};
use super::{About, DISKS, Image, SNAPSHOTS, TREES, stale};

const TRUSTED: &str = "flashpan.trusted";
const ADDED: &str = "flashpan.added";

/// What a name stands for at one moment.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, serde::Deserialize)]
pub struct Source {
    pub name: String,
    pub digest: Digest,
    pub is_trusted: bool,
}

#[derive(Debug)]
pub enum Found {
    Built(Source),
    Unbuilt(&'static Recipe),
}

#[derive(Debug, Serialize)]
pub struct Listed {
    pub name: String,
    /// Absent for a shipped image that is not built.
    pub digest: Option<Digest>,
    pub shipped: bool,
    pub trusted: bool,
    /// Absent unless it is unpacked in the cache.
    pub unpacked_bytes: Option<u64>,
    pub memory_mib: Option<u32>,
    pub added: Option<String>,
}

#[derive(Debug)]
pub struct Images {
    pub store: Store,
    pub cache: Cache,
    /// The index as last read, and that file's identity.
    known: Mutex<(Option<String>, Arc<[Source]>)>,
    owners: Mutex<HashMap<Digest, Option<String>>>,
}

impl Source {
    fn stored(entry: &Descriptor) -> Source {
        let name = entry.annotations.get(oci::NAME).cloned().unwrap_or_else(|| entry.digest.to_string());
        Source { name, digest: entry.digest.clone(), is_trusted: entry.annotations.contains_key(TRUSTED) }
    }

    fn shipped(recipe: &Recipe, digest: Digest) -> Source {
        Source { name: recipe.name.into(), digest, is_trusted: true }
    }
}

impl Images {
    pub fn new(home: &Home, cache: Cache) -> Arc<Images> {
        Arc::new(Images {
            store: Store::at(home.images_dir()),
            cache,
            known: Mutex::default(),
            owners: Mutex::default(),
        })
    }

    pub fn open() -> Result<Arc<Images>> {
        Ok(Images::new(&Home::open()?, Cache::open()?))
    }

    fn stored(&self) -> Result<Arc<[Source]>> {
        let identity = cache::identity(&self.store.index_path()).ok();
        let mut known = lock(&self.known);
        if known.0 != identity {
            lock(&self.owners).clear();
            *known = (identity, self.store.index()?.manifests.iter().map(Source::stored).collect());
        }
        Ok(Arc::clone(&known.1))
    }

    fn built(&self) -> Result<Vec<Source>> {
        let mut all = Vec::new();
        for recipe in RECIPES.iter() {
            all.extend(recipe.current(&self.cache)?.map(|digest| Source::shipped(recipe, digest)));
        }
        all.extend_from_slice(&self.stored()?);
        Ok(all)
    }

    /// By name, in any of Docker's spellings, or by digest. Cheap enough for every request.
    pub fn look_up(&self, text: &str) -> Result<Option<Found>> {
        if let Some(recipe) = shipped::find(text.strip_suffix(":latest").unwrap_or(text)) {
            let built =
                recipe.current(&self.cache)?.map(|digest| Found::Built(Source::shipped(recipe, digest)));
            return Ok(built.or(Some(Found::Unbuilt(recipe))));
        }
        let name = text.parse::<Reference>().map_or(text.into(), |reference| reference.to_string());
        if let Some(source) = self.stored()?.iter().find(|source| source.name == name) {
            return Ok(Some(Found::Built(source.clone())));
        }
        let digest = text.rsplit_once('@').map_or(text, |(_, digest)| digest);
        let mut matching = self.built()?.into_iter().filter(|source| source.digest.goes_by(digest));
        let first = matching.next().filter(|first| matching.all(|other| other.digest == first.digest));
        Ok(first.map(Found::Built))
    }

    pub fn find(&self, text: &str) -> Result<Found> {
        self.look_up(text)?.ok_or_else(|| Images::unknown(text).into())
    }

    /// The key that made it, if one did. It needs no unpacking, so asking tells another key nothing.
    pub fn owner(&self, source: &Source) -> Result<Option<String>> {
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

    pub fn unknown(text: &str) -> InvalidRequest {
        let message = format!(
            "unknown image {}; use base, polyglot or datascience, or add it with `flashpan image pull`, `import` or `build`",
            quote(text)
        );
        InvalidRequest::new("unknown_image", message)
    }

    /// Builds a shipped image that is missing.
    pub async fn source(&self, name: &str) -> Result<Source> {
        Ok(match self.find(name)? {
            Found::Built(source) => source,
            Found::Unbuilt(recipe) => Source::shipped(recipe, recipe.build_if_missing(&self.cache).await?),
        })
    }

    /// Unpacks it if the cache lacks it.
    pub async fn get(&self, source: &Source) -> Result<Image> {
        let open = async {
            if let Some(recipe) = shipped::find(&source.name) {
                return Image::open(source, &recipe.config, self.shipped_tree(source)?);
            }
            let _hold = self.store.hold()?;
            let contents = self.store.contents(&source.digest)?;
            Image::open(
                source,
                &contents.config,
                self.unpack(&source.digest, &contents, Allowance::ANY).await?,
            )
        };
        open.await.with_context(|| format!("the image {} cannot be used", source.name))
    }

    /// An image that may have lost its name and its blobs, which `dir` has by their digests.
    pub async fn revive(&self, source: &Source, contents: &Contents, dir: &Path) -> Result<Image> {
        let _hold = self.store.hold()?;
        for Layer { blob, .. } in &contents.layers {
            self.store.take_back(&dir.join(blob.digest.hex()), &blob.digest)?;
        }
        Image::open(source, &contents.config, self.unpack(&source.digest, contents, Allowance::ANY).await?)
    }

    fn shipped_tree(&self, source: &Source) -> Result<Entry> {
        self.cache.get(TREES, &tree::key(&source.digest)).context("it has just been removed; try again")
    }

    /// What a build starts from. A shipped image is stored as a layer, so that the result needs no cache.
    pub async fn contents(&self, source: &Source) -> Result<Contents> {
        let Some(recipe) = shipped::find(&source.name) else { return self.store.contents(&source.digest) };
        let layer = match self.store.step(source.digest.hex()) {
            Some(layer) => layer,
            None => {
                let entry = self.shipped_tree(source)?;
                Tree::within(&entry.dir).pack(&self.store).await?
            }
        };
        self.store.remember_step(source.digest.hex(), &layer)?;
        Ok(Contents { config: recipe.config.clone(), layers: vec![layer] })
    }

    async fn unpack(&self, digest: &Digest, contents: &Contents, mut allowance: Allowance) -> Result<Entry> {
        let staging = match self.cache.claim(TREES, &tree::key(digest)).await? {
            Claim::Ready(entry) => return Ok(entry),
            Claim::Vacant(staging) => staging,
        };
        let tree = Tree::within(&staging.dir);
        tree.unpack(&self.store, &contents.layers, &mut allowance).await?;
        tree.finish(&contents.config).await?;
        staging.commit().await
    }

    pub fn is_unpacked(&self, digest: &Digest) -> bool {
        self.cache.get(TREES, &tree::key(digest)).is_some()
    }

    /// Takes a build's finished tree, in `dir`, so that it need not be unpacked again.
    pub async fn adopt(&self, digest: &Digest, dir: &Path) -> Result<Entry> {
        match self.cache.claim(TREES, &tree::key(digest)).await? {
            Claim::Ready(entry) => Ok(entry),
            Claim::Vacant(staging) => staging.adopt(dir)?.commit().await,
        }
    }

    pub fn check_name(name: &Reference) -> Result<()> {
        ensure!(
            shipped::find(&name.to_string()).is_none(),
            "{name} is the name of a shipped image; choose another with --name"
        );
        Ok(())
    }

    /// Gives a stored image its name, once it has proved to unpack. The caller holds the store.
    pub async fn add(
        &self,
        name: &Reference,
        mut manifest: Descriptor,
        is_trusted: bool,
        allowance: Allowance,
    ) -> Result<Source> {
        Images::check_name(name)?;
        stale::spare(&self.cache, &manifest.digest);
        let _tree = self.unpack(&manifest.digest, &self.store.contents(&manifest.digest)?, allowance).await?;
        let added = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        manifest.annotations = [(oci::NAME.into(), name.to_string()), (ADDED.into(), added)].into();
        manifest.annotations.extend(is_trusted.then(|| (TRUSTED.into(), "true".into())));
        let source = Source::stored(&manifest);
        self.replace(|other| other.name == source.name, Some(manifest))?;
        Ok(source)
    }

    /// Takes another node's entry for a name, whose blobs are stored. It is unpacked at its first use.
    pub fn mirror(&self, is_old: impl Fn(&Descriptor) -> bool, new: Option<Descriptor>) -> Result<()> {
        new.as_ref().inspect(|new| stale::spare(&self.cache, &new.digest));
        self.replace_entries(is_old, new)
    }

    fn replace(&self, is_old: impl Fn(&Source) -> bool, new: Option<Descriptor>) -> Result<()> {
        self.replace_entries(|entry| is_old(&Source::stored(entry)), new)
    }

    /// Retires the digests that are left with no name.
    fn replace_entries(&self, is_old: impl Fn(&Descriptor) -> bool, new: Option<Descriptor>) -> Result<()> {
        let orphans = self.store.edit(|images| {
            let mut old: Vec<_> = images.extract_if(.., |entry| is_old(entry)).collect();
            images.extend(new);
            old.retain(|old| images.iter().all(|kept| kept.digest != old.digest));
            old
        })?;
        orphans.iter().try_for_each(|old| stale::retire(&self.cache, &old.digest))
    }

    /// A digest takes every name that it has.
    pub fn remove(&self, text: &str) -> Result<Source> {
        let source = match self.find(text)? {
            Found::Built(source) => source,
            Found::Unbuilt(recipe) => {
                anyhow::bail!("{} is not built, so there is nothing to remove", recipe.name)
            }
        };
        match shipped::find(&source.name) {
            Some(recipe) => {
                recipe.forget(&self.cache).and_then(|()| stale::retire(&self.cache, &source.digest))
            }
            None => self.replace(|other| other.name == source.name || other.digest.goes_by(text), None),
        }?;
        Ok(source)
    }

    /// Clears the cache of what no name leads to. Returns how many entries went, and how many are in use.
    pub fn prune_cache(&self) -> Result<(usize, usize)> {
        let named = self.built()?;
        let trees: Vec<_> = named.iter().map(|source| tree::key(&source.digest)).collect();
        let is_unwanted = |shelf, key: &str| match shelf {
            SHIPPED => RECIPES.iter().all(|recipe| recipe.key() != key),
            TREES => trees.iter().all(|tree| tree != key),
            _ => named.iter().all(|source| !key.contains(source.digest.short())),
        };
        let (mut unwanted, mut busy) = (0, 0);
        for shelf in [SHIPPED, TREES, DISKS, SNAPSHOTS] {
            unwanted += self.cache.keys(shelf)?.iter().filter(|key| is_unwanted(shelf, key)).count();
            busy += self.cache.remove_where(shelf, |key| is_unwanted(shelf, key))?;
        }
        stale::sweep(&self.cache).map(|()| (unwanted.saturating_sub(busy), busy))
    }

    pub fn list(&self) -> Result<Vec<Listed>> {
        let size =
            |digest: &Digest| Some(About::read(&self.cache.get(TREES, &tree::key(digest))?).ok()?.bytes);
        let shipped = RECIPES.iter().map(|recipe| {
            let digest = recipe.current(&self.cache).ok().flatten();
            let (unpacked_bytes, memory_mib) =
                (digest.as_ref().and_then(size), recipe.config.memory_mib().ok());
            Listed {
                name: recipe.name.into(),
                digest,
                shipped: true,
                trusted: true,
                unpacked_bytes,
                memory_mib,
                added: None,
            }
        });
        let stored = self.store.index()?.manifests.into_iter().map(|mut entry| {
            let Source { name, digest, is_trusted } = Source::stored(&entry);
            Listed {
                name,
                shipped: false,
                trusted: is_trusted,
                unpacked_bytes: size(&digest),
                memory_mib: self
                    .store
                    .contents(&digest)
                    .and_then(|contents| contents.config.memory_mib())
                    .ok(),
                added: entry.annotations.remove(ADDED),
                digest: Some(digest),
            }
        });
        Ok(shipped.chain(stored).collect())
    }
}
