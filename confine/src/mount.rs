//! This module wraps the mount calls, with errors that say what was being mounted.

use std::ffi::CString;
use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::{CWD, StatVfsMountFlags};
use rustix::io::Errno;
pub use rustix::mount::MountFlags;
use rustix::mount::{MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags};
use rustix::thread::LinkNameSpaceType;

use crate::errno::check;
use crate::namespace::{Namespaces, unshare};

/// These flags make a mount ignore setuid bits and device nodes.
pub const NOSUID_NODEV: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);

/// Mounts a new file system, making the directory if it is missing.
pub fn new(kind: &str, source: &str, target: &str, flags: MountFlags, options: &str) -> Result<()> {
    let context = || format!("mounting {kind} on {target}");
    let options = CString::new(options)?;
    let mount = || rustix::mount::mount(source, target, kind, flags, options.as_c_str());
    match mount() {
        Err(Errno::NOENT) => fs::create_dir_all(target).and_then(|()| Ok(mount()?)).with_context(context),
        mounted => mounted.with_context(context),
    }
}

/// Bind-mounts `source`, without the mounts below it, at `target`, which is made if it is missing.
pub fn bind(source: impl AsRef<Path>, target: impl AsRef<Path>) -> Result<()> {
    let source = source.as_ref();
    let target = target.as_ref();
    let context = || format!("binding {} to {}", source.display(), target.display());
    if source.is_dir() {
        fs::create_dir_all(target).with_context(context)?;
    } else if !target.exists() {
        File::create(target).with_context(context)?;
    }
    rustix::mount::mount_bind(source, target).with_context(context)
}

/// Bind-mounts `source` and the mounts below it at `target`.
pub fn bind_recursive(source: &str, target: &str) -> Result<()> {
    rustix::mount::mount_bind_recursive(source, target)
        .with_context(|| format!("binding {source} to {target}"))
}

/// Bind-mounts `path` and the mounts below it onto itself, so that it can be given flags of its own.
pub fn bind_to_itself(path: &Path) -> Result<()> {
    rustix::mount::mount_bind_recursive(path, path).with_context(|| format!("binding {}", path.display()))
}

/// Returns a detached mount of `dir`, in which the files' owners are translated by the id maps of `user_namespace`.
/// This takes the host's root, and a file system that supports it.
pub fn id_mapped(dir: &Path, user_namespace: BorrowedFd<'_>) -> std::io::Result<OwnedFd> {
    const MOUNT_ATTR_IDMAP: u64 = 0x0010_0000;
    let mount = rustix::mount::open_tree(
        CWD,
        dir,
        OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC,
    )?;
    // This is a `mount_attr`: flags to set, flags to clear, the propagation and the namespace. The copy of a shared
    // mount would otherwise pass whatever is mounted on it back to the host.
    let attributes: [u64; 4] = [
        MOUNT_ATTR_IDMAP,
        0,
        MountPropagationFlags::PRIVATE.bits().into(),
        user_namespace.as_raw_fd().unsigned_abs().into(),
    ];
    // SAFETY: the kernel only reads the path and the attributes, which outlive the call. It has no safe binding.
    check(unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            mount.as_raw_fd(),
            c"".as_ptr(),
            libc::AT_EMPTY_PATH,
            attributes.as_ptr(),
            size_of_val(&attributes),
        )
    })?;
    Ok(mount)
}

/// Attaches a detached mount at `target`.
pub fn attach(mount: &OwnedFd, target: &Path) -> Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
    rustix::mount::move_mount(mount, "", CWD, target, flags)
        .with_context(|| format!("attaching a mount at {}", target.display()))
}

/// Unmounts `target` lazily.
pub fn detach(target: &Path) -> Result<()> {
    rustix::mount::unmount(target, UnmountFlags::DETACH)
        .with_context(|| format!("unmounting {}", target.display()))
}

/// Makes the mount at `target` read-only.
pub fn make_read_only(target: impl AsRef<Path>) -> Result<()> {
    restrict(target.as_ref(), MountFlags::RDONLY)
}

/// Adds `RDONLY` or `NOEXEC` to the mount at `target`, along with `NOSUID` and `NODEV`.
pub fn restrict(target: &Path, added: MountFlags) -> Result<()> {
    let context = || format!("restricting the mount at {}", target.display());
    // A user namespace may not clear the flags that a mount came with.
    let current = rustix::fs::statvfs(target).with_context(context)?.f_flag;
    let mut flags = MountFlags::BIND | NOSUID_NODEV;
    flags.set(MountFlags::NOEXEC, current.contains(StatVfsMountFlags::NOEXEC));
    flags.set(MountFlags::RDONLY, current.contains(StatVfsMountFlags::RDONLY));
    rustix::mount::mount_remount(target, flags | added, "").with_context(context)
}

/// Remounts `target` so that its setuid programs work.
pub fn allow_setuid(target: &str) -> Result<()> {
    rustix::mount::mount_remount(target, MountFlags::BIND | MountFlags::NODEV, "")
        .with_context(|| format!("allowing setuid programs in {target}"))
}

/// Freezes or thaws the file system that the open file `inside` is on. While a file system is frozen it is
/// consistent on its disk, and writers wait.
pub fn set_frozen(inside: BorrowedFd<'_>, is_frozen: bool) -> std::io::Result<()> {
    const FIFREEZE: libc::Ioctl = 0xc004_5877;
    const FITHAW: libc::Ioctl = 0xc004_5878;
    let request = if is_frozen { FIFREEZE } else { FITHAW };
    // SAFETY: neither request reads its argument. They have no safe binding.
    check(unsafe { libc::ioctl(inside.as_raw_fd(), request, 0) })?;
    Ok(())
}

/// Returns a copy of the mount namespace as it is now. The caller stays in the original, so its later mounts leave
/// the copy alone.
pub fn copy_namespace() -> Result<OwnedFd> {
    let open = || File::open("/proc/self/ns/mnt").map(OwnedFd::from);
    let own = open()?;
    unshare(Namespaces::NEWNS)?;
    let copy = open()?;
    enter_namespace(&own)?;
    Ok(copy)
}

/// Moves the caller into a mount namespace.
pub fn enter_namespace(namespace: &OwnedFd) -> Result<()> {
    rustix::thread::move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Mount))
        .context("entering a mount namespace")
}

/// Stops this namespace's mounts from reaching its parent's, and the reverse.
pub fn make_private() -> Result<()> {
    rustix::mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
        .context("making mounts private")
}

/// Makes the mount at `root` the root of every process in this namespace, and detaches the old one.
pub fn pivot(root: impl AsRef<Path>) -> Result<()> {
    std::env::set_current_dir(root).context("entering the new root")?;
    // Stacking the old root on the new one needs no directory to put it in.
    rustix::process::pivot_root(".", ".").context("pivoting to the new root")?;
    rustix::mount::unmount(".", UnmountFlags::DETACH).context("detaching the old root")?;
    Ok(std::env::set_current_dir("/")?)
}
