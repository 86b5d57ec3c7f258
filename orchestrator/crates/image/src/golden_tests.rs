//! Pins the JSON of the image store and of unpacked images.

use crate::oci::{self, ImageConfig, Index, Manifest};
use crate::store::Layer;
use crate::tree::TreeInfo;

#[allow(dead_code)]
mod golden {
    include!(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/support/golden.rs"));
}

#[test]
fn the_index_and_cached_steps_keep_their_json() {
    golden::assert_round_trip::<Index>("index");
    golden::assert_round_trip::<Layer>("cached_step");
}

#[test]
fn the_same_image_keeps_its_digest() {
    golden::assert_same_bytes::<Manifest>("manifest");
    golden::assert_same_bytes::<ImageConfig>("config");
}

#[test]
fn the_description_of_an_unpacked_image_keeps_its_json() {
    golden::assert_round_trip::<TreeInfo>("unpacked_image");
}

#[test]
fn labels_keep_their_names() {
    assert_eq!(oci::MEMORY_LABEL, "flashpan.memory_mib");
    assert_eq!(oci::PRELOAD_LABEL, "flashpan.preload");
    assert_eq!(oci::CPUS_LABEL, "flashpan.cpus");
    assert_eq!(oci::START_LABEL, "flashpan.start");
    assert_eq!(oci::READY_LABEL, "flashpan.ready");
    assert_eq!(oci::OWNER_LABEL, "flashpan.owner");
}
