//! The host's programs and files that builds need, each with the Debian package that has it.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use super::{HostError, setup_host_cure};

/// A program's name or an absolute path, and its package.
pub type Need = (&'static str, &'static str);

pub const FOR_IMAGES: &[Need] = &[("mmdebstrap", "mmdebstrap")];
pub const FOR_DISKS: &[Need] = &[("mke2fs", "e2fsprogs")];
pub const FOR_SUBORDINATE_IDS: &[Need] = &[("newuidmap", "uidmap")];
pub const FOR_KERNEL: &[Need] = &[
    ("bc", "bc"),
    ("bison", "bison"),
    ("flex", "flex"),
    ("gcc", "gcc"),
    ("make", "make"),
    ("xz", "xz-utils"),
    ("/usr/include/gelf.h", "libelf-dev"),
];

/// `PATH` and the `sbin` directories, which an ordinary user's often lacks.
pub fn search_path() -> OsString {
    let mut path = std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    path.push(":/usr/sbin:/sbin");
    path
}

pub fn find(program: impl AsRef<Path>) -> Option<PathBuf> {
    std::env::split_paths(&search_path()).map(|dir| dir.join(&program)).find(|path| path.is_file())
}

pub fn missing_packages(needs: &[Need]) -> Vec<&'static str> {
    needs.iter().filter(|(file, _)| find(file).is_none()).map(|(_, package)| *package).collect()
}

pub fn require(purpose: &str, needs: &[Need]) -> Result<(), HostError> {
    match missing_packages(needs).join(" ").as_str() {
        "" => Ok(()),
        packages => Err(HostError::new(
            format!("{purpose} needs packages that are not installed"),
            format!("run `sudo apt-get install {packages}`, or {}", setup_host_cure()),
        )),
    }
}
