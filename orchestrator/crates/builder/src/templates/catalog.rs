//! Lists, tags and removes the templates of one owner, in the image store's index.
//!
//! The owner's label decides who sees an image. Only an annotation in the index, which no image can bring with it,
//! lets a key change a name. Another key's entries are never looked at, so its names neither block nor show.

use std::collections::{BTreeMap, HashSet};
use std::time::SystemTime;

use flashpan_image::name::Digest;
use flashpan_image::oci::{self, CPUS_LABEL, Descriptor, ImageConfig, OWNER_LABEL};
use flashpan_image::template::{self, OWNER_ANNOTATION};
use flashpan_image::{ImageCatalog, shipped, stale};
use flashpan_types::OwnerId;
use flashpan_types::policy::{DEFAULT_MEMORY_MIB, quote};

use super::error::TemplateError;
use super::format::{timestamp, uuid};
use super::name::TemplateName;

/// These bound each owner's templates.
const MAX_NAMES: usize = 256;
const MAX_STORED_BYTES: u64 = 32 << 30;

const BUILD_ANNOTATION: &str = "flashpan.template.build";
const ADDED_ANNOTATION: &str = "flashpan.added";

/// A `TemplateCatalog` is the image store as one owner sees it. Its methods read and write files, so they block.
#[derive(Debug, Clone, Copy)]
pub struct TemplateCatalog<'a> {
    pub(super) images: &'a ImageCatalog,
    pub(super) owner: &'a OwnerId,
}

/// A `TemplateTag` is one tag of a template, with the build that the tag names.
#[derive(Debug, Clone)]
pub struct TemplateTag {
    pub name: TemplateName,
    pub build_id: String,
    /// This is when the tag was given, in RFC 3339.
    pub added: String,
    pub cpus: u32,
    pub memory_mib: u32,
    /// This is set for the owner's own template, and clear for the operator's image.
    pub is_own: bool,
}

impl TemplateTag {
    /// Describes an image as if no template build had made it: its build id comes from its digest.
    fn from_image(name: TemplateName, digest: &Digest, config: &ImageConfig) -> TemplateTag {
        TemplateTag {
            name,
            build_id: uuid(digest.hex()),
            added: timestamp(SystemTime::UNIX_EPOCH),
            cpus: config.config.labels.get(CPUS_LABEL).and_then(|text| text.parse().ok()).unwrap_or(1),
            memory_mib: config.memory_mib().unwrap_or(DEFAULT_MEMORY_MIB),
            is_own: false,
        }
    }
}

fn name_of(entry: &Descriptor) -> TemplateName {
    let name = entry.annotations.get(oci::NAME_ANNOTATION).map_or("", String::as_str);
    TemplateName::from_stored(template::unqualified(name))
}

fn is_the_operators(entry: &Descriptor) -> bool {
    !entry.annotations.contains_key(OWNER_ANNOTATION)
}

fn not_found(name: &impl ToString) -> TemplateError {
    TemplateError::NotFound(format!(
        "there is no template {}; GET /v2/templates lists them",
        quote(&name.to_string())
    ))
}

impl TemplateCatalog<'_> {
    fn owns(&self, entry: &Descriptor) -> bool {
        entry.annotations.get(OWNER_ANNOTATION).is_some_and(|owner| owner == self.owner.as_str())
    }

    /// Returns whether the image is the operator's or this owner's.
    pub(super) fn can_see(&self, config: &ImageConfig) -> bool {
        config.config.labels.get(OWNER_LABEL).is_none_or(|owner| owner == self.owner.as_str())
    }

    /// Returns the visible tags among the wanted entries: the owner's first, then the default tag, then the newest.
    ///
    /// If the operator has since given an image the name of one of the owner's tags, the owner keeps its own.
    fn select(&self, is_wanted: impl Fn(&Descriptor) -> bool) -> Result<Vec<TemplateTag>, TemplateError> {
        let _hold = self.images.store.hold()?;
        let mut found = Vec::new();
        for entry in self.images.store.index()?.manifests.iter().rev().filter(|entry| is_wanted(entry)) {
            let config = self.images.store.contents(&entry.digest)?.config;
            let mut template_tag = TemplateTag::from_image(name_of(entry), &entry.digest, &config);
            template_tag.is_own = self.owns(entry);
            template_tag.build_id =
                entry.annotations.get(BUILD_ANNOTATION).cloned().unwrap_or(template_tag.build_id);
            template_tag.added =
                entry.annotations.get(ADDED_ANNOTATION).cloned().unwrap_or(template_tag.added);
            if self.can_see(&config) {
                found.push(template_tag);
            }
        }
        found.sort_by_key(|template_tag| (!template_tag.is_own, template_tag.name.tag.is_some()));
        let mut names = HashSet::new();
        found.retain(|template_tag| names.insert(template_tag.name.to_string()));
        Ok(found)
    }

    /// Returns the tags of each of the owner's templates, by the template's name.
    pub fn list_own(&self) -> Result<BTreeMap<String, Vec<TemplateTag>>, TemplateError> {
        let mut templates = BTreeMap::<_, Vec<_>>::new();
        for template_tag in self.select(|entry| self.owns(entry))? {
            templates.entry(template_tag.name.template.clone()).or_default().push(template_tag);
        }
        Ok(templates)
    }

    /// Returns every tag of the template, whichever tag `name` has. The list is never empty.
    pub fn tags(&self, name: &TemplateName) -> Result<Vec<TemplateTag>, TemplateError> {
        if let Some(recipe) = shipped::find(name.alias().unwrap_or(&name.template)) {
            let digest = recipe.current(&self.images.cache)?.unwrap_or(Digest::of(recipe.name.as_bytes()));
            return Ok(vec![TemplateTag::from_image(
                TemplateName::from_stored(recipe.name),
                &digest,
                &recipe.config,
            )]);
        }
        let found = self.select(|entry| {
            (self.owns(entry) || is_the_operators(entry)) && name_of(entry).template == name.template
        })?;
        if found.is_empty() { Err(not_found(&name.template)) } else { Ok(found) }
    }

    /// Returns the tag that `name` has. For a name without a tag, returns the default tag or else the newest.
    pub fn find(&self, name: &TemplateName) -> Result<TemplateTag, TemplateError> {
        let is_selected =
            |template_tag: &TemplateTag| name.tag.is_none() || template_tag.name.tag == name.tag;
        self.tags(name)?.into_iter().find(is_selected).ok_or_else(|| not_found(name))
    }

    /// Returns the size of each layer of the owner's templates, leaving out the tags in `except`.
    pub(super) fn layer_sizes(&self, except: &[TemplateName]) -> anyhow::Result<BTreeMap<Digest, u64>> {
        let store = &self.images.store;
        let _hold = store.hold()?;
        let mut sizes = BTreeMap::new();
        for entry in store.index()?.manifests {
            if self.owns(&entry) && !except.contains(&name_of(&entry)) {
                sizes.extend(
                    store.manifest(&entry.digest)?.layers.into_iter().map(|blob| (blob.digest, blob.size)),
                );
            }
        }
        Ok(sizes)
    }

    /// Refuses names that the owner may not take, or has no room for. The names are tags of one template.
    pub(super) fn check_available(&self, names: &[TemplateName]) -> Result<(), TemplateError> {
        if self.layer_sizes(names)?.values().sum::<u64>() > MAX_STORED_BYTES {
            return Err(TemplateError::Forbidden(format!(
                "this key's templates take over {} GiB; delete some",
                MAX_STORED_BYTES >> 30
            )));
        }
        self.check_names(&self.images.store.index()?.manifests, names)
    }

    fn check_names(&self, entries: &[Descriptor], names: &[TemplateName]) -> Result<(), TemplateError> {
        let Some(first) = names.first() else { return Ok(()) };
        let own: Vec<_> = entries.iter().filter(|entry| self.owns(entry)).collect();
        let has_this_name = |entry: &Descriptor| name_of(entry).template == first.template;
        let is_taken = entries.iter().any(|entry| is_the_operators(entry) && has_this_name(entry))
            && !own.iter().any(|entry| has_this_name(entry));
        if first.is_reserved() || is_taken {
            return Err(TemplateError::NameTaken(format!(
                "the name {} is taken or reserved; choose another",
                quote(&first.template)
            )));
        }
        if own.iter().filter(|entry| !names.contains(&name_of(entry))).count() + names.len() > MAX_NAMES {
            return Err(TemplateError::Forbidden(format!(
                "a key may have {MAX_NAMES} templates and tags; delete some"
            )));
        }
        Ok(())
    }

    /// Applies `change` under the index's lock, and then retires the digests that are left with no name.
    fn edit_index<T>(
        &self,
        change: impl FnOnce(&mut Vec<Descriptor>) -> Result<T, TemplateError>,
    ) -> Result<T, TemplateError> {
        let _hold = self.images.store.hold()?;
        let (outcome, orphans) = self.images.store.edit(|entries| {
            let mut before = entries.clone();
            let outcome = change(entries);
            before.retain(|old| self.owns(old) && entries.iter().all(|kept| kept.digest != old.digest));
            (outcome, before)
        })?;
        for orphan in &orphans {
            stale::retire(&self.images.cache, &orphan.digest)?;
        }
        outcome
    }

    fn insert_tags(
        &self,
        entries: &mut Vec<Descriptor>,
        names: &[TemplateName],
        image: &Descriptor,
        build_id: &str,
    ) -> Result<(), TemplateError> {
        self.check_names(entries, names)?;
        entries.retain(|entry| !(self.owns(entry) && names.contains(&name_of(entry))));
        let added = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        entries.extend(names.iter().map(|name| {
            let pairs = [
                (oci::NAME_ANNOTATION, &*template::qualify(&name.to_string(), self.owner)),
                (ADDED_ANNOTATION, &added),
                (OWNER_ANNOTATION, self.owner.as_str()),
                (BUILD_ANNOTATION, build_id),
            ]
            .map(|(key, value)| (key.to_owned(), value.to_owned()));
            Descriptor { annotations: pairs.into(), ..image.clone() }
        }));
        Ok(())
    }

    /// Gives a finished build its names. The image is never marked as trusted.
    pub(super) fn add_build(
        &self,
        names: &[TemplateName],
        image: &Descriptor,
        build_id: &str,
    ) -> Result<(), TemplateError> {
        stale::unmark(&self.images.cache, &image.digest);
        self.edit_index(|entries| self.insert_tags(entries, names, image, build_id))
    }

    /// Removes from the cache a finished build that could not be named, unless an earlier build has the same digest.
    pub(super) fn discard_unnamed(&self, digest: &Digest) -> anyhow::Result<()> {
        let is_named = self.images.store.index()?.manifests.iter().any(|entry| entry.digest == *digest);
        if is_named { Ok(()) } else { stale::retire(&self.images.cache, digest) }
    }

    /// Gives more tags to the build that `target` names, and returns the build's id.
    pub fn add_tags(&self, target: &TemplateName, names: &[TemplateName]) -> Result<String, TemplateError> {
        self.require_own(target)?;
        self.edit_index(|entries| {
            let found = entries.iter().find(|entry| self.owns(entry) && name_of(entry) == *target);
            let image = found.cloned().ok_or_else(|| not_found(target))?;
            let build_id = image.annotations.get(BUILD_ANNOTATION).cloned().unwrap_or_default();
            self.insert_tags(entries, names, &image, &build_id).map(|()| build_id)
        })
    }

    /// Removes the selected tags of the owner's template, and returns whether there were any.
    pub(super) fn remove(
        &self,
        template: &TemplateName,
        is_selected: impl Fn(&TemplateName) -> bool,
    ) -> Result<bool, TemplateError> {
        self.require_own(template)?;
        let is_removed = |name: TemplateName| name.template == template.template && is_selected(&name);
        self.edit_index(|entries| {
            Ok(entries.extract_if(.., |entry| self.owns(entry) && is_removed(name_of(entry))).count() > 0)
        })
    }

    fn require_own(&self, name: &TemplateName) -> Result<(), TemplateError> {
        if self.tags(name)?.iter().any(|template_tag| template_tag.is_own) {
            return Ok(());
        }
        Err(TemplateError::Forbidden(format!(
            "{} is the operator's image, which only `flashpan image` on the server can change",
            quote(&name.template)
        )))
    }
}
