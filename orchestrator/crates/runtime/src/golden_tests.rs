//! Pins the JSON of stored traces.

use crate::Trace;

#[allow(dead_code)]
mod golden {
    include!(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/support/golden.rs"));
}

#[test]
fn a_trace_keeps_its_json() {
    golden::assert_round_trip::<Trace>("trace");
}
