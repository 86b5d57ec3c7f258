//! Runs the target that `FUZZ_TARGET` names under libFuzzer. `scripts/fuzz` builds it.

#![no_main]

use std::sync::LazyLock;

static TARGET: LazyLock<fn(&[u8])> = LazyLock::new(|| {
    let name = std::env::var("FUZZ_TARGET").unwrap_or_default();
    let found = flashpan_fuzz::TARGETS.into_iter().find(|(target_name, _)| *target_name == name);
    let (_, target) = found.expect("FUZZ_TARGET names a target");
    target
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| TARGET(bytes));
