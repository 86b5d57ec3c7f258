//! Pins the JSON of the files in the home and the cache.

use flashpan_confine::cgroup::ControlGroup;

use super::home::HomeState;
use super::keys::{ApiKey, KeysJson};
use super::seal::FileStamp;

#[allow(dead_code)]
mod golden {
    include!(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/support/golden.rs"));
}

#[test]
fn keys_json_keeps_its_format() {
    golden::assert_round_trip::<KeysJson<Vec<ApiKey>>>("keys");
}

#[test]
fn state_json_keeps_its_format() {
    golden::assert_round_trip::<HomeState>("state");
}

#[test]
fn the_record_of_a_cached_file_keeps_its_format() {
    golden::assert_round_trip::<FileStamp>("cache_file_record");
}

#[test]
fn cgroup_json_keeps_its_format() {
    golden::assert_every_variant::<ControlGroup>("cgroup");
}
