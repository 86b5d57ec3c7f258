//! A private root is an overlay of one sandbox's or cell's scratch space on the image.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::Path;

use anyhow::{Context, Result};
use flashpan_confine::mount::{self, MountFlags, NOSUID_NODEV};
use flashpan_layer::prepare::HOSTS;
use flashpan_protocol::GuestConfig;
use rustix::io::Errno;

use super::scratch::SCRATCH_DIR;
use crate::sys::files;

const ONLINE_CPUS: &str = "/sys/devices/system/cpu/online";

/// These files in `/proc` describe the host rather than the container, and anyone may read them.
const MASKED_PROC_FILES: [&str; 3] = ["cmdline", "keys", "key-users"];

/// A `RootKind` says whose kernel a root is built on, which decides what it shows of `/proc` and `/sys`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RootKind {
    /// The kernel is the host's, so the root hides what describes the host.
    Container,
    /// The kernel is the sandbox's own.
    Vm,
}

/// Lays the scratch space, which must be mounted already, over the image, and pivots into the result.
pub fn enter(kind: RootKind, config: &GuestConfig) -> Result<()> {
    mount_overlay(kind)?;
    mount_system_dirs(kind)?;
    mount::pivot("/run/root")?;
    if config.is_build {
        return files::replace("/etc/hosts", HOSTS).context("writing /etc/hosts");
    }
    chown_user_dirs(config)
}

fn mount_overlay(kind: RootKind) -> Result<()> {
    let upper = format!("{SCRATCH_DIR}/upper");
    // A saved disk has these directories already.
    fs::create_dir_all(format!("{SCRATCH_DIR}/work"))?;
    fs::create_dir_all(&upper)?;
    let mut options = format!("lowerdir=/run/image,upperdir={upper},workdir={SCRATCH_DIR}/work");
    if kind == RootKind::Container {
        options.push_str(",userxattr");
        create_online_cpus_file(&upper)?;
    }
    mount::new("overlay", "overlay", "/run/root", NOSUID_NODEV, &options)
}

fn mount_system_dirs(kind: RootKind) -> Result<()> {
    mount::bind_recursive("/dev", "/run/root/dev")?;
    mount::new("tmpfs", "shm", "/run/root/dev/shm", NOSUID_NODEV, "mode=1777,size=64m,nr_inodes=4096")?;
    let terminals = "newinstance,ptmxmode=666,mode=620,max=64";
    mount::new("devpts", "devpts", "/run/root/dev/pts", MountFlags::NOSUID | MountFlags::NOEXEC, terminals)?;
    mount::new("proc", "proc", "/run/root/proc", NOSUID_NODEV | MountFlags::NOEXEC, "hidepid=invisible")?;
    if kind == RootKind::Vm {
        return mount::bind_recursive("/sys", "/run/root/sys");
    }
    for name in MASKED_PROC_FILES {
        match rustix::mount::mount_bind("/dev/null", format!("/run/root/proc/{name}")) {
            // Not every kernel has them all.
            Err(Errno::NOENT) => {}
            masked => masked.with_context(|| format!("masking /proc/{name}"))?,
        }
    }
    Ok(())
}

/// Gives the workspace and the home directory to the sandbox's user, since an image that was built with a
/// single id records no owner but root.
fn chown_user_dirs(config: &GuestConfig) -> Result<()> {
    let user = config.user;
    let chown_to_user = |dir: &Path| {
        chown(dir, Some(user.uid), Some(user.gid)).with_context(|| format!("handing over {}", dir.display()))
    };
    let owns_home = fs::metadata(&config.home).is_ok_and(|home| home.uid() == user.uid);
    // Even where it changes no owner, this has the overlay copy the workspace up ahead of the request.
    chown_to_user(&config.workspace)?;
    if !owns_home {
        chown_to_user(&config.home)?;
    }
    Ok(())
}

/// Puts the file that [`set_online_cpus`] changes into a layer of a container's root. It lists one CPU.
pub fn create_online_cpus_file(layer: &str) -> Result<()> {
    fs::create_dir_all(format!("{layer}/sys/devices/system/cpu"))?;
    Ok(fs::write(format!("{layer}{ONLINE_CPUS}"), "0\n")?)
}

/// Sets the CPU count that a container's C library reports, so that thread pools are sized for the sandbox.
pub fn set_online_cpus(cpus: f64) -> Result<()> {
    if cpus > 1.0 {
        fs::write(ONLINE_CPUS, format!("0-{}\n", cpus.ceil() - 1.0))?;
    }
    Ok(())
}
