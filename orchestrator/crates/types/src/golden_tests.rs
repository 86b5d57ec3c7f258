//! Pins the JSON of the shared types that keys, jobs, sandboxes and receipts are stored with.

use crate::Status;
use crate::policy::{Denial, FileFlag, Level, RunOptions, Syscalls, Tier};

#[allow(dead_code)]
mod golden {
    include!(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/support/golden.rs"));
}

#[test]
fn run_options_keep_their_json() {
    golden::assert_round_trip::<RunOptions>("run_options");
    golden::assert_every_variant::<Level>("policy_level");
    golden::assert_every_variant::<Syscalls>("syscall_filter");
}

#[test]
fn denials_and_file_flags_keep_their_json() {
    golden::assert_round_trip::<Denial>("denial");
    golden::assert_every_variant::<FileFlag>("file_flag");
}

#[test]
fn a_tier_has_the_same_name_in_json_and_in_metric_labels() {
    golden::assert_every_variant::<Tier>("tier");
    for fixture in golden::fixtures("tier") {
        assert_eq!(golden::decode::<Tier>(&fixture).to_string(), golden::decode::<String>(&fixture));
    }
}

#[test]
fn statuses_keep_their_names() {
    golden::assert_every_variant::<Status>("run_status");
}
