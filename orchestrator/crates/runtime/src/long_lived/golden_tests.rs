//! Pins `sandbox.json`, which describes a paused sandbox or a snapshot.

use super::interpreter_context::InterpreterLanguage;
use super::store::{StoredSandbox, Versioned};

#[allow(dead_code)]
mod golden {
    include!(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/support/golden.rs"));
}

#[test]
fn sandbox_json_keeps_its_format() {
    golden::assert_round_trip::<Versioned<StoredSandbox>>("sandbox");
    golden::assert_every_variant::<InterpreterLanguage>("interpreter_language");
}
