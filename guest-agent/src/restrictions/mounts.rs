//! These mounts hide paths, keep paths from being written, and keep what can be written from being executed.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use flashpan_confine::mount::{self, MountFlags};
use flashpan_protocol::{GuestPath, Restrictions, ShareAccess, ShareEntry};

use super::allowed_commands::{AllowedCommands, patch_loader};
use crate::error::GuestError;
use crate::guest::Guest;
use crate::rootfs::system_paths::{self, SYSTEM_DIRS};
use crate::transfer::upload::FileUpload;

/// A cover is a file or directory that is mounted over another. It is made at this path and removed at once,
/// so that the mount is the only way to it.
const COVER: &str = "/.flashpan-cover";

/// Makes the mounts that `restrictions` call for. Returns, in order, those that a later run must undo.
pub fn apply(
    guest: &Guest,
    restrictions: &Restrictions,
    commands: Option<&AllowedCommands>,
) -> Result<Vec<PathBuf>> {
    if let Some(path) = restrictions.untrusted_paths.iter().find(|path| could_change_compiler(guest, path)) {
        let problem = "could change the compiler, which the policy does not bind; choose another path";
        bail!(GuestError::policy(format!("the file or share at {:?} {problem}", path.as_str())));
    }
    let writable_flags = if commands.is_some() { MountFlags::NOEXEC } else { MountFlags::empty() };
    let root_flags =
        if restrictions.read_only_root { writable_flags | MountFlags::RDONLY } else { writable_flags };

    // All become mounts before any is restricted, since a new mount takes on the flags of the one it is in.
    let submounts = plan_submounts(guest, restrictions, commands, writable_flags, root_flags);
    for path in submounts.keys() {
        mount::bind_to_itself(path)?;
    }
    let mut mounted: Vec<_> = submounts.keys().cloned().collect();

    for loader in commands.iter().flat_map(|commands| &commands.loaders) {
        fs::write(COVER, patch_loader(loader)?)?;
        mount_cover(loader, 0o755)?;
    }
    // An image with a working directory of its own may have files in `/workspace` as well.
    let blocked = restrictions.blocked.iter().flat_map(|path| [guest.resolve(path), path.as_str().into()]);
    let blocked: BTreeSet<_> = blocked.filter_map(|path| find_or_create(guest, &path)).collect();
    for (path, flags) in &submounts {
        mount::restrict(path, *flags)?;
    }
    for path in blocked {
        // What lies in a blocked directory has vanished by the time that its turn comes.
        if path.exists() {
            hide(&path)?;
            mounted.push(path);
        }
    }
    if !root_flags.is_empty() {
        mount::restrict(Path::new("/dev/shm"), root_flags)?;
        mount::restrict(Path::new("/"), root_flags)?;
    }
    Ok(mounted)
}

/// Shows `text` in the place of a file that cannot be written.
pub fn cover_with_text(path: &str, text: &str) -> Result<()> {
    fs::write(COVER, text)?;
    mount_cover(path.as_ref(), 0o444)
}

/// Returns whether a compiler would take what lies at `path` for one of its own programs or settings.
fn could_change_compiler(guest: &Guest, path: &GuestPath) -> bool {
    let config = &guest.config;
    let resolved = guest.resolve(path);
    let search_dirs = system_paths::search_path(config).map(|dir| config.workspace.join(dir));
    let mut dirs = search_dirs.chain([config.home.join(".config")]);
    system_paths::affects_system(config, path) || dirs.any(|dir| system_paths::overlap(&resolved, &dir))
}

/// Returns the paths that must be mounts of their own, each with its flags. `writable_flags` are for what
/// the program may write, and `root_flags` are what the rest of the file system is going to have.
fn plan_submounts(
    guest: &Guest,
    restrictions: &Restrictions,
    commands: Option<&AllowedCommands>,
    writable_flags: MountFlags,
    root_flags: MountFlags,
) -> BTreeMap<PathBuf, MountFlags> {
    let mut submounts = BTreeMap::new();
    // The workspace may lie among the system's files.
    if !root_flags.is_empty() {
        submounts.insert(guest.config.workspace.clone(), writable_flags);
    }
    if commands.is_some() {
        for dir in SYSTEM_DIRS.map(Path::new) {
            if dir.is_dir() && !dir.is_symlink() {
                submounts.insert(dir.to_owned(), MountFlags::RDONLY);
            }
        }
    }
    let has_read_only_share =
        restrictions.copied_shares.iter().any(|(_, access)| *access == ShareAccess::ReadOnly);
    if !root_flags.is_empty() || has_read_only_share {
        for (share, access) in &restrictions.copied_shares {
            let flags = match access {
                ShareAccess::ReadOnly => writable_flags | MountFlags::RDONLY,
                ShareAccess::ReadWrite => writable_flags,
            };
            submounts.insert(guest.resolve(share), flags);
        }
    }
    for file in commands.iter().flat_map(|commands| &commands.files) {
        submounts.insert(file.clone(), MountFlags::RDONLY);
    }
    submounts
}

/// Returns a blocked path without links. A path that does not exist is created, so that the program cannot
/// create it. If the agent cannot create it then neither can the program, and the result is `None`.
fn find_or_create(guest: &Guest, path: &Path) -> Option<PathBuf> {
    let existing = path.ancestors().find(|ancestor| ancestor.exists())?;
    let real = existing.canonicalize().ok()?.join(path.strip_prefix(existing).ok()?);
    let relative = real.strip_prefix("/").ok().filter(|rest| !rest.as_os_str().is_empty())?;
    if existing != path {
        FileUpload::create_relative(guest, relative, &ShareEntry::Dir { mode: 0 }).ok()?;
    }
    Some(real.components().collect())
}

/// Covers `path` with an empty file or directory that nobody may open.
fn hide(path: &Path) -> Result<()> {
    if path.is_dir() {
        fs::create_dir(COVER)?;
    } else {
        fs::write(COVER, "")?;
    }
    mount_cover(path, 0)
}

/// Mounts what has been made at [`COVER`] over `path`, read-only.
fn mount_cover(path: &Path, mode: u32) -> Result<()> {
    fs::set_permissions(COVER, Permissions::from_mode(mode))?;
    mount::bind(COVER, path)?;
    mount::make_read_only(path)?;
    Ok(fs::remove_file(COVER).or_else(|_| fs::remove_dir(COVER))?)
}
