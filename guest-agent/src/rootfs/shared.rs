//! The shared root is the read-only image with `/dev`, `/proc` and `/run` mounted on it.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::Result;
use flashpan_confine::mount::{self, MountFlags, NOSUID_NODEV};
use flashpan_confine::namespace;
use rustix::process::{DumpableBehavior, set_dumpable_behavior};

const DEVICES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];

/// These are the links in `/dev`, each with its target.
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];

/// Mounts the image's tree read-only and enters it, then becomes root of the user namespace. The order
/// matters, because the path to the image is open only to the ids that this process started with.
///
/// `id_mapped` is a detached mount of the tree, for a namespace whose ids are not those of the tree's files.
pub fn enter_image(tree: &Path, id_mapped: Option<OwnedFd>) -> Result<()> {
    mount::make_private()?;
    match id_mapped {
        Some(detached) => mount::attach(&detached, tree)?,
        None => mount::bind(tree, tree)?,
    }
    mount::make_read_only(tree)?;
    std::env::set_current_dir(tree)?;
    namespace::set_ids(0)?;
    // Changing ids cleared this, and writing a child's id maps needs it.
    Ok(set_dumpable_behavior(DumpableBehavior::Dumpable)?)
}

/// Adds `/dev`, `/proc` and `/run` to the image that is mounted at the working directory.
pub fn mount_system_dirs() -> Result<()> {
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    mount::new("tmpfs", "tmpfs", "run", NOSUID_NODEV, "mode=755,size=1m")?;
    for dir in ["run/image", "run/scratch", "run/root"] {
        fs::create_dir(dir)?;
    }
    // An overlay's lower layer may have no mounts below it.
    mount::bind(".", "run/image")?;

    mount::new("tmpfs", "tmpfs", "dev", NOSUID_NODEV, "mode=755,size=64k")?;
    for name in DEVICES {
        mount::bind(format!("/dev/{name}"), format!("dev/{name}"))?;
    }
    for (name, target) in DEVICE_LINKS {
        symlink(target, format!("dev/{name}"))?;
    }
    fs::create_dir("dev/pts")?;
    fs::create_dir("dev/shm")?;
    mount::make_read_only("dev")?;
    mount::new("proc", "proc", "proc", NOSUID_NODEV | MountFlags::NOEXEC, "")
}
