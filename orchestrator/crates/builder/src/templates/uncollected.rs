//! Counts the layers that each owner has had since the image store last removed its unused blobs.
//!
//! The store removes nothing while any build runs. Without this count, one key could replace its layers without end
//! behind another key's long build.

use std::collections::{BTreeMap, HashMap};
use std::sync::Mutex;

use flashpan_host::lock;
use flashpan_image::name::Digest;
use flashpan_types::OwnerId;

/// `UncollectedLayers` holds the size of each such layer, by its owner.
#[derive(Debug, Default)]
pub struct UncollectedLayers(Mutex<HashMap<OwnerId, BTreeMap<Digest, u64>>>);

impl UncollectedLayers {
    /// Adds layers, and returns the size of all the owner's.
    pub fn add(&self, owner: &OwnerId, sizes: BTreeMap<Digest, u64>) -> u64 {
        let mut by_owner = lock(&self.0);
        let own = by_owner.entry(owner.clone()).or_default();
        own.extend(sizes);
        own.values().sum()
    }

    /// Starts the count again, after a collection.
    pub fn clear(&self) {
        lock(&self.0).clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replaced_layer_counts_against_its_owner_until_a_collection() {
        let layers = UncollectedLayers::default();
        let add = |owner: &str, layer: &[u8]| layers.add(&owner.into(), [(Digest::of(layer), 5)].into());
        assert_eq!([add("a", b"old"), add("a", b"old"), add("a", b"new"), add("b", b"own")], [5, 5, 10, 5]);
        layers.clear();
        assert_eq!(add("a", b"new"), 5);
    }
}
