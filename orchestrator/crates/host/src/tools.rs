//! The host's programs and files that builds need, each with the Debian package that has it.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use crate::error::{HostError, setup_host_cure};

/// A `HostDependency` is a program or file that a build needs on the host.
#[derive(Debug, Clone, Copy)]
pub struct HostDependency {
    /// This is a program's name or an absolute path.
    file: &'static str,
    /// This is the Debian package that has the file.
    package: &'static str,
}

/// Building a shipped image needs these.
pub const FOR_IMAGES: &[HostDependency] = &[HostDependency { file: "mmdebstrap", package: "mmdebstrap" }];
/// Making a microVM's disk from an image needs these.
pub const FOR_DISKS: &[HostDependency] = &[HostDependency { file: "mke2fs", package: "e2fsprogs" }];
/// Mapping a user's subordinate ids needs these.
pub const FOR_SUBORDINATE_IDS: &[HostDependency] = &[HostDependency { file: "newuidmap", package: "uidmap" }];
/// Building the guest kernel needs these.
pub const FOR_KERNEL: &[HostDependency] = &[
    HostDependency { file: "bc", package: "bc" },
    HostDependency { file: "bison", package: "bison" },
    HostDependency { file: "flex", package: "flex" },
    HostDependency { file: "gcc", package: "gcc" },
    HostDependency { file: "make", package: "make" },
    HostDependency { file: "xz", package: "xz-utils" },
    HostDependency { file: "/usr/include/gelf.h", package: "libelf-dev" },
];

/// Returns `PATH` followed by the `sbin` directories, which an ordinary user's `PATH` often lacks.
pub fn search_path() -> OsString {
    let mut path = std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    path.push(":/usr/sbin:/sbin");
    path
}

/// Returns the path of a program on the search path, or of a file given by its absolute path.
pub fn find(program: impl AsRef<Path>) -> Option<PathBuf> {
    std::env::split_paths(&search_path()).map(|dir| dir.join(&program)).find(|path| path.is_file())
}

/// Returns the packages whose files are not on this host.
pub fn missing_packages(needs: &[HostDependency]) -> Vec<&'static str> {
    needs.iter().filter(|need| find(need.file).is_none()).map(|need| need.package).collect()
}

/// Fails, naming the packages to install, unless the host has all that `purpose` needs.
pub fn require(purpose: &str, needs: &[HostDependency]) -> Result<(), HostError> {
    let packages = missing_packages(needs).join(" ");
    if packages.is_empty() {
        return Ok(());
    }
    Err(HostError::new(
        format!("{purpose} needs packages that are not installed"),
        format!("run `sudo apt-get install {packages}`, or {}", setup_host_cure()),
    ))
}
