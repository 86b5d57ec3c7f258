//! The mounts that hide paths, keep them from being written, and keep what can be written from being run.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use flashpan_confine::mount::{self, MountFlags};
use flashpan_protocol::{Access, GuestConfig, GuestPath, Node, Restrictions};

use super::commands::{self, Commands};
use crate::fault::misfit;
use crate::guest::Guest;
use crate::upload::Upload;

/// Where an image keeps programs and libraries.
const SYSTEM: [&str; 6] = ["/usr", "/bin", "/sbin", "/lib", "/lib64", "/opt"];

/// Where a cover is made. It is removed at once, so that the mount is the only way to it.
const COVER: &str = "/.flashpan-cover";

/// Whether a change at this path could alter what an interpreter or a compiler of the image does.
pub fn is_systems(config: &GuestConfig, path: &GuestPath) -> bool {
    let searched = config.env.get("PATH").into_iter().flat_map(|dirs| dirs.split(':'));
    let mut places = SYSTEM
        .into_iter()
        .chain(["/etc", "/var/cache"])
        .chain(searched)
        .map(Path::new)
        .chain([&*config.home]);
    let path: &Path = path.as_ref();
    places.any(|place| path.starts_with(place) || place.starts_with(path))
}

/// Whether a compiler would take what lies at this path for one of its own programs or settings.
fn could_steer(guest: &Guest, path: &GuestPath) -> bool {
    let (config, place) = (&guest.config, guest.locate(path));
    let searched = config.env.get("PATH").into_iter().flat_map(|dirs| dirs.split(':'));
    let mut dirs = searched.map(|dir| config.workspace.join(dir)).chain([config.home.join(".config")]);
    is_systems(config, path) || dirs.any(|dir| place.starts_with(&dir) || dir.starts_with(&place))
}

/// Returns where it mounted, in order.
pub fn restrict(guest: &Guest, asked: &Restrictions, commands: Option<&Commands>) -> Result<Vec<PathBuf>> {
    if let Some(path) = asked.suspects.iter().find(|path| could_steer(guest, path)) {
        let problem = "could change the compiler, which the policy does not bind; choose another path";
        bail!(misfit(format!("the file or share at {:?} {problem}", path.as_str())));
    }
    let writable = if commands.is_some() { MountFlags::NOEXEC } else { MountFlags::empty() };
    let elsewhere = if asked.read_only_root { writable | MountFlags::RDONLY } else { writable };

    // Each is set apart before any is restricted, since a new mount takes on the flags of the one it is in.
    let mut apart = BTreeMap::<PathBuf, MountFlags>::new();
    // The workspace may lie among the system's files.
    if !elsewhere.is_empty() {
        apart.insert(guest.config.workspace.clone(), writable);
    }
    if commands.is_some() {
        let system = SYSTEM.map(Path::new).into_iter().filter(|dir| dir.is_dir() && !dir.is_symlink());
        apart.extend(system.map(|dir| (dir.to_owned(), MountFlags::RDONLY)));
    }
    let is_uniform =
        elsewhere.is_empty() && asked.copied.iter().all(|(_, access)| *access == Access::ReadWrite);
    for (share, access) in asked.copied.iter().filter(|_| !is_uniform) {
        apart.insert(
            guest.locate(share),
            if *access == Access::ReadOnly { writable | MountFlags::RDONLY } else { writable },
        );
    }
    apart.extend(
        commands.iter().flat_map(|commands| &commands.files).map(|file| (file.clone(), MountFlags::RDONLY)),
    );
    apart.keys().try_for_each(|path| mount::set_apart(path))?;
    let mut mounted: Vec<_> = apart.keys().cloned().collect();

    for loader in commands.iter().flat_map(|commands| &commands.loaders) {
        fs::write(COVER, commands::disarm(loader)?)?;
        cover(loader, 0o755)?;
    }
    // An image with a working directory of its own may have files in `/workspace` as well.
    let places = asked.blocked.iter().flat_map(|path| [guest.locate(path), path.as_str().into()]);
    let hidden: BTreeSet<_> = places.filter_map(|place| find_or_make(guest, &place)).collect();
    apart.iter().try_for_each(|(path, flags)| mount::restrict(path, *flags))?;
    // What lies in a hidden directory is gone by the time that its turn comes.
    for path in hidden.iter().filter(|path| path.exists()) {
        if path.is_dir() { fs::create_dir(COVER) } else { fs::write(COVER, "") }?;
        cover(path, 0)?;
        mounted.push(path.clone());
    }
    if !elsewhere.is_empty() {
        ["/dev/shm", "/"].into_iter().try_for_each(|path| mount::restrict(Path::new(path), elsewhere))?;
    }
    Ok(mounted)
}

/// A path that is not there yet is made, so that the program cannot make it. What the agent cannot make,
/// the program cannot either.
fn find_or_make(guest: &Guest, place: &Path) -> Option<PathBuf> {
    let present = place.ancestors().find(|part| part.exists())?;
    let real = present.canonicalize().ok()?.join(place.strip_prefix(present).ok()?);
    let relative = real.strip_prefix("/").ok().filter(|rest| !rest.as_os_str().is_empty())?;
    if present != place {
        Upload::create_at(guest, relative, &Node::Dir { mode: 0 }).ok()?;
    }
    Some(real.components().collect())
}

/// Puts this text in the place of a file that cannot be written.
pub fn show(path: &str, text: &str) -> Result<()> {
    fs::write(COVER, text)?;
    cover(path.as_ref(), 0o444)
}

fn cover(path: &Path, mode: u32) -> Result<()> {
    fs::set_permissions(COVER, Permissions::from_mode(mode))?;
    mount::bind(COVER, path)?;
    mount::make_read_only(path)?;
    Ok(fs::remove_file(COVER).or_else(|_| fs::remove_dir(COVER))?)
}
