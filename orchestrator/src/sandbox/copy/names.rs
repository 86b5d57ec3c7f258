//! How both directions of a copy name files.

use std::path::Path;

use crate::console::neutraliser::one_line;

/// Returns what a copy of `source` is called inside a directory. `None` means that its contents go there instead.
pub fn name_inside_directory(source: &str) -> Option<&str> {
    source.trim_end_matches('/').rsplit('/').next().filter(|name| !matches!(*name, "" | "." | ".." | "~"))
}

/// Tells the user that `path` was not copied.
pub fn report_skipped(path: impl AsRef<Path>, reason: &str) {
    eprintln!("flashpan: left out {}: {reason}", one_line(&path.as_ref().to_string_lossy()));
}
