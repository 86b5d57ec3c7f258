//! The file system that a program sees, built in two stages.
//!
//! The first is shared: the read-only image with a few mounts on it, where the loaded interpreter lives.
//! The second is private to one sandbox: its scratch space laid over the image.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown, symlink};
use std::path::Path;

use anyhow::{Context, Result};
use flashpan_confine::mount::{self, INERT, MountFlags};
use flashpan_confine::namespace;
use flashpan_layer::furnish::HOSTS;
use flashpan_protocol::{GuestConfig, User};
use rustix::io::Errno;
use rustix::process::{DumpableBehavior, set_dumpable_behavior};

pub const HOSTNAME: &str = "sandbox";

/// Where the scratch file system must be mounted before [`enter_private`].
pub const SCRATCH: &str = "/run/scratch";

const ONLINE_CPUS: &str = "/sys/devices/system/cpu/online";
const DEVICES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];

/// Files that describe the host rather than the container, and that anyone may read.
const MASKED: [&str; 3] = ["cmdline", "keys", "key-users"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Wall {
    Container,
    Vm,
}

/// Makes the image read-only and the working directory, then becomes the root of its ids. The path to the
/// image is open only to the ids that the caller came with.
pub fn enter_image(tree: &Path) -> Result<()> {
    mount::make_private()?;
    mount::bind(tree, tree)?;
    mount::make_read_only(tree)?;
    std::env::set_current_dir(tree)?;
    namespace::take_ids(0)?;
    // Changing ids cleared this, and writing a child's id maps needs it.
    Ok(set_dumpable_behavior(DumpableBehavior::Dumpable)?)
}

/// Adds `/dev`, `/proc` and `/run` to the image that is mounted at the working directory.
pub fn furnish_image() -> Result<()> {
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    mount::new("tmpfs", "tmpfs", "run", INERT, "mode=755,size=1m")?;
    for dir in ["run/image", "run/scratch", "run/root"] {
        fs::create_dir(dir)?;
    }
    // An overlay's lower layer may have no mounts below it.
    mount::bind(".", "run/image")?;

    mount::new("tmpfs", "tmpfs", "dev", INERT, "mode=755,size=64k")?;
    for name in DEVICES {
        mount::bind(format!("/dev/{name}"), format!("dev/{name}"))?;
    }
    for (name, target) in DEVICE_LINKS {
        symlink(target, format!("dev/{name}"))?;
    }
    fs::create_dir("dev/pts")?;
    fs::create_dir("dev/shm")?;
    mount::make_read_only("dev")?;
    mount::new("proc", "proc", "proc", INERT | MountFlags::NOEXEC, "")
}

/// Lays the scratch space over the image and makes the result the root.
pub fn enter_private(wall: Wall, config: &GuestConfig) -> Result<()> {
    let upper = format!("{SCRATCH}/upper");
    // A saved disk has them already.
    fs::create_dir_all(format!("{SCRATCH}/work"))?;
    fs::create_dir_all(&upper)?;
    let mut options = format!("lowerdir=/run/image,upperdir={upper},workdir={SCRATCH}/work");
    if wall == Wall::Container {
        options.push_str(",userxattr");
        show_one_cpu(&upper)?;
    }
    mount::new("overlay", "overlay", "/run/root", INERT, &options)?;

    mount::bind_tree("/dev", "/run/root/dev")?;
    mount::new("tmpfs", "shm", "/run/root/dev/shm", INERT, "mode=1777,size=64m,nr_inodes=4096")?;
    let terminals = "newinstance,ptmxmode=666,mode=620,max=64";
    mount::new("devpts", "devpts", "/run/root/dev/pts", MountFlags::NOSUID | MountFlags::NOEXEC, terminals)?;
    mount::new("proc", "proc", "/run/root/proc", INERT | MountFlags::NOEXEC, "hidepid=invisible")?;
    match wall {
        Wall::Vm => mount::bind_tree("/sys", "/run/root/sys")?,
        Wall::Container => {
            for name in MASKED {
                match rustix::mount::mount_bind("/dev/null", format!("/run/root/proc/{name}")) {
                    // Not every kernel has them all.
                    Err(Errno::NOENT) => {}
                    masked => masked.with_context(|| format!("masking /proc/{name}"))?,
                }
            }
        }
    }
    mount::pivot("/run/root")?;

    if config.is_build {
        return crate::upload::replace("/etc/hosts", HOSTS).context("writing /etc/hosts");
    }
    // An image built with a single id records no owner but root. Changing the workspace's also copies it up
    // ahead of the request.
    let User { uid, gid } = config.user;
    let is_own = |dir: &Path| fs::metadata(dir).is_ok_and(|found| found.uid() == uid);
    for dir in [&config.workspace].into_iter().chain(Some(&config.home).filter(|home| !is_own(home))) {
        chown(dir, Some(uid), Some(gid)).with_context(|| format!("handing over {}", dir.display()))?;
    }
    Ok(())
}

/// Puts the file that [`show_cpus`] changes into a layer of a container's root.
pub fn show_one_cpu(layer: &str) -> Result<()> {
    fs::create_dir_all(format!("{layer}/sys/devices/system/cpu"))?;
    Ok(fs::write(format!("{layer}{ONLINE_CPUS}"), "0\n")?)
}

/// Sets the CPU count that a container's C library reports, so that pools are sized for the sandbox.
pub fn show_cpus(cpus: f64) -> Result<()> {
    if cpus > 1.0 {
        fs::write(ONLINE_CPUS, format!("0-{}\n", cpus.ceil() - 1.0))?;
    }
    Ok(())
}
