//! Pins the JSON of a cluster's jobs in NATS.

use super::attempts::SampleAttempts;
use super::messages::{QueuedSample, SampleResult, TextPayload};
use super::record::StoredJob;

#[allow(dead_code)]
mod golden {
    include!(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/support/golden.rs"));
}

#[test]
fn a_job_keeps_its_json() {
    golden::assert_round_trip::<StoredJob>("job");
}

#[test]
fn samples_and_results_keep_their_json() {
    golden::assert_round_trip::<QueuedSample>("queued_sample");
    golden::assert_round_trip::<SampleResult>("sample_result");
    golden::assert_round_trip::<SampleAttempts>("attempts");
    golden::assert_every_variant::<TextPayload>("payload");
}
