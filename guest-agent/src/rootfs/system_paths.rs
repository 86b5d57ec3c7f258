//! System paths are where an image keeps its programs, its libraries and their settings.

use std::path::Path;

use flashpan_protocol::{GuestConfig, GuestPath};

/// These directories hold an image's programs and libraries.
pub const SYSTEM_DIRS: [&str; 6] = ["/usr", "/bin", "/sbin", "/lib", "/lib64", "/opt"];

/// Returns whether a change at `path` could alter what an interpreter or a compiler of the image does.
pub fn affects_system(config: &GuestConfig, path: &GuestPath) -> bool {
    let path: &Path = path.as_ref();
    SYSTEM_DIRS
        .into_iter()
        .chain(["/etc", "/var/cache"])
        .chain(search_path(config))
        .map(Path::new)
        .chain([&*config.home])
        .any(|dir| overlap(path, dir))
}

/// Lists the directories on the image's `PATH`.
pub fn search_path(config: &GuestConfig) -> impl Iterator<Item = &str> {
    config.env.get("PATH").into_iter().flat_map(|dirs| dirs.split(':'))
}

/// Returns whether either path is at or below the other.
pub fn overlap(first: &Path, second: &Path) -> bool {
    first.starts_with(second) || second.starts_with(first)
}
