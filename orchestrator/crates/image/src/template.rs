//! The names of templates, which are the images that API keys build.
//!
//! Each key has names of its own. The store's index spells a template `NAME[:TAG]@key-ID`, which no reference can spell,
//! so it never meets the name of one of the operator's images.

use std::collections::{HashMap, HashSet};

use flashpan_types::OwnerId;

use crate::name::Digest;
use crate::oci::{self, Descriptor};

/// This annotation in the index has the id of the key that may change the name.
pub const OWNER_ANNOTATION: &str = "flashpan.template.owner";
const SEPARATOR: &str = "@key-";

/// Returns the name under which the index has the owner's template `name`.
pub fn qualify(name: &str, owner: &OwnerId) -> String {
    format!("{name}{SEPARATOR}{}", owner.key_hash_prefix().unwrap_or(owner.as_str()))
}

/// Returns a name from the index as its owner writes it.
pub fn unqualified(name: &str) -> &str {
    name.split_once(SEPARATOR).map_or(name, |(name, _)| name)
}

/// Returns the digits that identify the key in a template's name, or `None` for any other name.
pub fn key_of(name: &str) -> Option<&str> {
    name.split_once(SEPARATOR).map(|(_, key)| key)
}

/// Gives an index entry of version 1, in which all keys shared their names, the name that it has now.
pub fn upgrade_entry(entry: &mut Descriptor) {
    let Some(owner) = entry.annotations.get(OWNER_ANNOTATION).map(|id| OwnerId::from(id.as_str())) else {
        return;
    };
    if let Some(name) = entry.annotations.get_mut(oci::NAME_ANNOTATION) {
        *name = qualify(unqualified(name), &owner);
    }
}

/// An `UnpackedTemplate` is a template whose tree is in the cache.
#[derive(Debug)]
pub(crate) struct UnpackedTemplate<'a> {
    pub key: &'a str,
    pub digest: &'a Digest,
    pub bytes: u64,
}

/// Returns the templates that do not fit if each key may have `max_bytes`, and earlier ones come first.
pub(crate) fn beyond_limit<'a>(
    templates: impl IntoIterator<Item = UnpackedTemplate<'a>>,
    max_bytes: u64,
) -> Vec<&'a Digest> {
    let mut bytes_by_key = HashMap::<&str, u64>::new();
    let mut seen = HashSet::new();
    let mut beyond = Vec::new();
    for UnpackedTemplate { key, digest, bytes } in templates {
        let total = bytes_by_key.entry(key).or_default();
        if seen.insert(digest) {
            *total += bytes;
            beyond.extend((*total > max_bytes).then_some(digest));
        }
    }
    beyond
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::name::Reference;

    #[test]
    fn a_qualified_name_gives_its_parts_back_and_is_no_reference() {
        let name = qualify("team/app:v1", &"sha256:6d2531256abb".into());
        assert_eq!(name, "team/app:v1@key-6d2531256abb");
        assert_eq!((unqualified(&name), key_of(&name)), ("team/app:v1", Some("6d2531256abb")));
        name.parse::<Reference>().unwrap_err();
    }

    #[test]
    fn only_the_key_that_is_over_its_limit_loses_trees_and_tags_count_once() {
        let digests = [b"0", b"1", b"2", b"3"].map(|text| Digest::of(text));
        let templates = [("a", 0), ("a", 0), ("b", 1), ("a", 2), ("a", 3)]
            .map(|(key, index)| UnpackedTemplate { key, digest: &digests[index], bytes: 5 });
        assert_eq!(beyond_limit(templates, 10), [&digests[3]]);
    }
}
