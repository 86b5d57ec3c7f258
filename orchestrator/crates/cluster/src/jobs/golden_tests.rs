//! Pins the JSON of a cluster's jobs in NATS.

use super::Stored;
use super::attempts::Attempts;
use super::vault::{Cargo, Graded, Work};

#[allow(dead_code)]
mod golden {
    include!(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/support/golden.rs"));
}

#[test]
fn a_job_keeps_its_json() {
    golden::assert_round_trip::<Stored>("job");
}

#[test]
fn samples_and_results_keep_their_json() {
    golden::assert_round_trip::<Work>("queued_sample");
    golden::assert_round_trip::<Graded>("sample_result");
    golden::assert_round_trip::<Attempts>("attempts");
    golden::assert_every_variant::<Cargo>("payload");
}
