//! The files that Flashpan adds to every image.

/// This directory in an image holds Flashpan's own files.
pub const SUPPORT_DIR: &str = "/usr/local/lib/flashpan";

/// This is the name of the Python harness in that directory.
pub const HARNESS: &str = "harness.py";

/// These are the name and the content of each file in that directory.
pub const SUPPORT_FILES: [(&str, &str); 3] = [
    (HARNESS, include_str!("../../../../images/harness.py")),
    ("blocking-output.js", include_str!("../../../../images/blocking-output.js")),
    ("es2023.d.ts", include_str!("../../../../images/es2023.d.ts")),
];
