//! Runs the target that `FUZZ_TARGET` names under libFuzzer. `scripts/fuzz` builds it.

#![no_main]

use std::sync::LazyLock;

static TARGET: LazyLock<fn(&[u8])> = LazyLock::new(|| {
    let name = std::env::var("FUZZ_TARGET").unwrap_or_default();
    flashpan_fuzz::TARGETS.iter().find(|(own, _)| *own == name).expect("FUZZ_TARGET names a target").1
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| TARGET(bytes));
