//! The store's names as one key sees them.
//!
//! The owner's label decides who sees an image. Only an annotation in the index, which no image can bring with it,
//! lets a key change a name.

use std::collections::BTreeMap;
use std::time::SystemTime;

use flashpan_image::name::Digest;
use flashpan_image::oci::{self, CPUS_LABEL, Config, Descriptor, OWNER_LABEL};
use flashpan_image::{Images, shipped, stale};
use flashpan_types::OwnerId;
use flashpan_types::policy::{DEFAULT_MEMORY_MIB, quote};

use super::name::Name;
use super::{Error, timestamp, uuid};

const MAX_NAMES: usize = 256;
const MAX_STORED_BYTES: u64 = 32 << 30;

const OWNER: &str = "flashpan.template.owner";
const BUILD: &str = "flashpan.template.build";
const ADDED: &str = "flashpan.added";

#[derive(Debug, Clone, Copy)]
pub struct Shelf<'a> {
    pub(super) images: &'a Images,
    pub(super) owner: &'a OwnerId,
}

/// One tag of a template.
#[derive(Debug, Clone)]
pub struct Tagged {
    pub name: Name,
    pub build_id: String,
    pub added: String,
    pub cpus: u32,
    pub memory_mib: u32,
    pub is_own: bool,
}

impl Tagged {
    /// For an image that no build of a template made.
    fn foreign(name: Name, digest: &Digest, config: &Config) -> Tagged {
        Tagged {
            name,
            build_id: uuid(digest.hex()),
            added: timestamp(SystemTime::UNIX_EPOCH),
            cpus: config.config.labels.get(CPUS_LABEL).and_then(|text| text.parse().ok()).unwrap_or(1),
            memory_mib: config.memory_mib().unwrap_or(DEFAULT_MEMORY_MIB),
            is_own: false,
        }
    }
}

fn name_of(entry: &Descriptor) -> Name {
    Name::stored(entry.annotations.get(oci::NAME).map_or("", String::as_str))
}

fn missing(name: &impl ToString) -> Error {
    Error::NotFound(format!(
        "there is no template {}; GET /v2/templates lists them",
        quote(&name.to_string())
    ))
}

impl Shelf<'_> {
    fn owns(&self, entry: &Descriptor) -> bool {
        entry.annotations.get(OWNER).is_some_and(|owner| owner == self.owner.as_str())
    }

    pub(super) fn sees(&self, config: &Config) -> bool {
        config.config.labels.get(OWNER_LABEL).is_none_or(|owner| owner == self.owner.as_str())
    }

    /// The default tag comes first, and then the newest.
    fn select(&self, is_wanted: impl Fn(&Descriptor) -> bool) -> Result<Vec<Tagged>, Error> {
        let _hold = self.images.store.hold()?;
        let mut found = Vec::new();
        for entry in self.images.store.index()?.manifests.iter().rev().filter(|entry| is_wanted(entry)) {
            let config = self.images.store.contents(&entry.digest)?.config;
            let mut tagged = Tagged::foreign(name_of(entry), &entry.digest, &config);
            tagged.is_own = self.owns(entry);
            tagged.build_id = entry.annotations.get(BUILD).cloned().unwrap_or(tagged.build_id);
            tagged.added = entry.annotations.get(ADDED).cloned().unwrap_or(tagged.added);
            found.extend(self.sees(&config).then_some(tagged));
        }
        found.sort_by_key(|tagged| tagged.name.tag.is_some());
        Ok(found)
    }

    /// The key's own templates, by name.
    pub fn all(&self) -> Result<BTreeMap<String, Vec<Tagged>>, Error> {
        let mut templates = BTreeMap::<_, Vec<_>>::new();
        for tagged in self.select(|entry| self.owns(entry))? {
            templates.entry(tagged.name.template.clone()).or_default().push(tagged);
        }
        Ok(templates)
    }

    /// Every tag of the template, whichever one the name has. There is at least one.
    pub fn tags(&self, name: &Name) -> Result<Vec<Tagged>, Error> {
        if let Some(recipe) = shipped::find(name.alias().unwrap_or(&name.template)) {
            let digest = recipe.current(&self.images.cache)?.unwrap_or(Digest::of(recipe.name.as_bytes()));
            return Ok(vec![Tagged::foreign(Name::stored(recipe.name), &digest, &recipe.config)]);
        }
        let found = self.select(|entry| name_of(entry).template == name.template)?;
        if found.is_empty() { Err(missing(&name.template)) } else { Ok(found) }
    }

    /// The tag that the name has, or with none, the default or else the newest.
    pub fn find(&self, name: &Name) -> Result<Tagged, Error> {
        let is_meant = |tagged: &Tagged| name.tag.is_none() || tagged.name.tag == name.tag;
        self.tags(name)?.into_iter().find(is_meant).ok_or_else(|| missing(name))
    }

    /// Refuses names that are not the key's to take, or that it has no room for. They are tags of one template.
    pub(super) fn check(&self, names: &[Name]) -> Result<(), Error> {
        let (store, mut blobs) = (&self.images.store, BTreeMap::new());
        let (_hold, entries) = (store.hold()?, store.index()?.manifests);
        for entry in entries.iter().filter(|entry| self.owns(entry) && !names.contains(&name_of(entry))) {
            blobs.extend(
                store
                    .contents(&entry.digest)?
                    .layers
                    .into_iter()
                    .map(|layer| (layer.blob.digest, layer.blob.size)),
            );
        }
        if blobs.values().sum::<u64>() > MAX_STORED_BYTES {
            return Err(Error::Forbidden(format!(
                "this key's templates take over {} GiB; delete some",
                MAX_STORED_BYTES >> 30
            )));
        }
        self.check_among(&entries, names)
    }

    fn check_among(&self, entries: &[Descriptor], names: &[Name]) -> Result<(), Error> {
        let Some(first) = names.first() else { return Ok(()) };
        let (own, others): (Vec<_>, Vec<_>) = entries.iter().partition(|entry| self.owns(entry));
        if first.is_reserved() || others.iter().any(|entry| name_of(entry).template == first.template) {
            return Err(Error::Taken(format!(
                "the name {} is taken or reserved; choose another",
                quote(&first.template)
            )));
        }
        if own.iter().filter(|entry| !names.contains(&name_of(entry))).count() + names.len() > MAX_NAMES {
            return Err(Error::Forbidden(format!(
                "a key may have {MAX_NAMES} templates and tags; delete some"
            )));
        }
        Ok(())
    }

    /// Checks and changes under the index's lock, and then retires the digests that are left with no name.
    fn change<T>(&self, change: impl FnOnce(&mut Vec<Descriptor>) -> Result<T, Error>) -> Result<T, Error> {
        let _hold = self.images.store.hold()?;
        let (outcome, orphans) = self.images.store.edit(|entries| {
            let (mut before, outcome) = (entries.clone(), change(entries));
            before.retain(|old| self.owns(old) && entries.iter().all(|kept| kept.digest != old.digest));
            (outcome, before)
        })?;
        orphans.iter().try_for_each(|old| stale::retire(&self.images.cache, &old.digest))?;
        outcome
    }

    fn put(
        &self,
        entries: &mut Vec<Descriptor>,
        names: &[Name],
        image: &Descriptor,
        build_id: &str,
    ) -> Result<(), Error> {
        self.check_among(entries, names)?;
        entries.retain(|entry| !names.contains(&name_of(entry)));
        let added = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        entries.extend(names.iter().map(|name| {
            let pairs = [
                (oci::NAME, &*name.to_string()),
                (ADDED, &added),
                (OWNER, self.owner.as_str()),
                (BUILD, build_id),
            ]
            .map(|(key, value)| (key.to_owned(), value.to_owned()));
            Descriptor { annotations: pairs.into(), ..image.clone() }
        }));
        Ok(())
    }

    /// Names a finished build. It is never trusted.
    pub(super) fn add(&self, names: &[Name], image: &Descriptor, build_id: &str) -> Result<(), Error> {
        stale::spare(&self.images.cache, &image.digest);
        self.change(|entries| self.put(entries, names, image, build_id))
    }

    /// Clears the cache of a finished build that could not be named, unless an earlier one was the same.
    pub(super) fn abandon(&self, digest: &Digest) -> anyhow::Result<()> {
        let is_named = self.images.store.index()?.manifests.iter().any(|entry| entry.digest == *digest);
        if is_named { Ok(()) } else { stale::retire(&self.images.cache, digest) }
    }

    /// Gives more tags to the build that `target` names, and returns its id.
    pub fn tag(&self, target: &Name, names: &[Name]) -> Result<String, Error> {
        self.require_own(target)?;
        self.change(|entries| {
            let found = entries.iter().find(|entry| self.owns(entry) && name_of(entry) == *target);
            let image = found.cloned().ok_or_else(|| missing(target))?;
            let build_id = image.annotations.get(BUILD).cloned().unwrap_or_default();
            self.put(entries, names, &image, &build_id).map(|()| build_id)
        })
    }

    /// Returns whether the key's template had any such tag.
    pub(super) fn remove(&self, template: &Name, is_meant: impl Fn(&Name) -> bool) -> Result<bool, Error> {
        self.require_own(template)?;
        let goes = |name: Name| name.template == template.template && is_meant(&name);
        self.change(|entries| {
            Ok(entries.extract_if(.., |entry| self.owns(entry) && goes(name_of(entry))).count() > 0)
        })
    }

    fn require_own(&self, name: &Name) -> Result<(), Error> {
        if self.tags(name)?.iter().any(|tagged| tagged.is_own) {
            return Ok(());
        }
        Err(Error::Forbidden(format!(
            "{} is the operator's image, which only `flashpan image` on the server can change",
            quote(&name.template)
        )))
    }
}
