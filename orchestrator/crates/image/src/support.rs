//! The files that Flashpan adds to every image.

/// This directory in an image holds Flashpan's own files.
pub const SUPPORT_DIR: &str = "/usr/local/lib/flashpan";

/// This is the name of the Python harness in that directory.
pub const HARNESS: &str = "harness.py";

/// Lists the files with these paths, which are the same in `images/` and in that directory.
macro_rules! support_files {
    ($($path:literal,)+) => { [$(($path, include_str!(concat!("../../../../images/", $path)))),+] };
}

/// These are the path and the content of each file in that directory.
pub const SUPPORT_FILES: [(&str, &str); 46] = support_files![
    "blocking-output.js",
    "es2023.d.ts",
    "harness.py",
    "flashpan_harness/arguments.py",
    "flashpan_harness/array_values.py",
    "flashpan_harness/codec.py",
    "flashpan_harness/comparands.py",
    "flashpan_harness/contest.py",
    "flashpan_harness/coroutines.py",
    "flashpan_harness/declarations.py",
    "flashpan_harness/eval_guard.py",
    "flashpan_harness/exceptions.py",
    "flashpan_harness/files.py",
    "flashpan_harness/flow.py",
    "flashpan_harness/guards.py",
    "flashpan_harness/handles.py",
    "flashpan_harness/ledger.py",
    "flashpan_harness/library_values.py",
    "flashpan_harness/line_up.py",
    "flashpan_harness/link.py",
    "flashpan_harness/livecodebench.py",
    "flashpan_harness/mirrors.py",
    "flashpan_harness/objects.py",
    "flashpan_harness/offers.py",
    "flashpan_harness/operations.py",
    "flashpan_harness/operators.py",
    "flashpan_harness/ownership.py",
    "flashpan_harness/peer.py",
    "flashpan_harness/permissions.py",
    "flashpan_harness/plan.py",
    "flashpan_harness/purity.py",
    "flashpan_harness/pytest_results.py",
    "flashpan_harness/rehearsal.py",
    "flashpan_harness/report.py",
    "flashpan_harness/rewriting.py",
    "flashpan_harness/runner.py",
    "flashpan_harness/sample_side.py",
    "flashpan_harness/shared.py",
    "flashpan_harness/solution_module.py",
    "flashpan_harness/standard_names.py",
    "flashpan_harness/styles.py",
    "flashpan_harness/surroundings.py",
    "flashpan_harness/tests_side.py",
    "flashpan_harness/unittest_results.py",
    "flashpan_harness/usage.py",
    "flashpan_harness/values.py",
];
