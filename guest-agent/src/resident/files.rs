//! What a caller can do to a long-lived sandbox's files.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{OpenOptionsExt, lchown};
use std::path::Path;

use anyhow::{Result, ensure};
use flashpan_protocol::resident::{FileTask, MAX_LISTED, Tell};
use flashpan_protocol::{Blame, User};
use rustix::fs::OFlags;

use super::conduit::Conduit;
use super::entry::{self, Names};
use super::errand::{self, Errand};
use super::house::{House, Tenant};
use super::watch;
use crate::fault::{Fault, at};
use crate::guest::Guest;
use crate::upload::give;

/// Where the user could have root anyway, nothing is out of reach, and the user only owns what is made.
pub fn start(
    guest: &Guest,
    house: &House,
    user: Option<&str>,
    path: &str,
    task: FileTask,
) -> Result<Conduit> {
    let tenant = house.tenant(guest, user)?;
    let acting = Some(tenant.user).filter(|_| !house.settings.root);
    errand::start(acting, None, |errand| perform(errand, &tenant, &tenant.locate(path), task))
}

fn perform(errand: &Errand, tenant: &Tenant, path: &Path, task: FileTask) -> Result<()> {
    let (names, blame) = (Names::read(), |error: io::Error| at(path, error));
    let describe =
        |path: &Path| errand.tell(Tell::Entry(names.describe(path).map_err(|error| at(path, error))?));
    match task {
        FileTask::Stat => describe(path),
        FileTask::List { depth } => {
            require_dir(path)?;
            list(errand, &names, path, depth, &mut 0)
        }
        FileTask::MakeDir if path.exists() => {
            require_dir(path)?;
            Err(blame(rustix::io::Errno::EXIST.into()).into())
        }
        FileTask::MakeDir => make_dirs(path, tenant.user).and_then(|()| describe(path)),
        FileTask::Move { to } => {
            let to = tenant.locate(&to);
            fs::symlink_metadata(path).map_err(blame)?;
            make_dirs(to.parent().unwrap_or(&to), tenant.user)?;
            fs::rename(path, &to).map_err(blame)?;
            describe(&to)
        }
        FileTask::Remove => {
            let is_dir = fs::symlink_metadata(path).is_ok_and(|found| found.is_dir());
            match if is_dir { fs::remove_dir_all(path) } else { fs::remove_file(path) } {
                Err(error) if error.kind() != ErrorKind::NotFound => Err(blame(error).into()),
                _ => Ok(()),
            }
        }
        FileTask::Read => {
            let file = open(File::options().read(true), path)?;
            describe(path)?;
            Ok(errand.send_all(file).map_err(blame)?)
        }
        FileTask::Write { metadata } => {
            make_dirs(path.parent().unwrap_or(path), tenant.user)?;
            let file = open(File::options().write(true).create(true).truncate(true), path)?;
            // One that the user may write to, and does not own, stays its owner's.
            let _ = give(Some(tenant.user), &file);
            errand.receive_all(&file).map_err(blame)?;
            entry::set_metadata(&file, path, &metadata).map_err(|error| at(path, error))?;
            describe(path)
        }
        FileTask::Watch { recursive, entries } => {
            require_dir(path)?;
            watch::watch(errand, path, recursive, entries.then_some(&names))
        }
    }
}

fn require_dir(path: &Path) -> Result<(), Fault> {
    let is_dir = fs::metadata(path).map_err(|error| at(path, error))?.is_dir();
    is_dir.then_some(()).ok_or_else(|| at(path, rustix::io::Errno::NOTDIR))
}

/// A pipe or a device could block for ever, or never end.
fn open(options: &mut fs::OpenOptions, path: &Path) -> Result<File> {
    let flags = (OFlags::NONBLOCK | OFlags::NOCTTY).bits().cast_signed();
    let file = options.custom_flags(flags).open(path).map_err(|error| at(path, error))?;
    let kind = file.metadata()?.file_type();
    let what = if kind.is_dir() { "a directory" } else { "no regular file" };
    ensure!(kind.is_file(), Fault(Blame::Invalid, format!("{} is {what}; name a file", path.display())));
    Ok(file)
}

fn make_dirs(dir: &Path, user: User) -> Result<()> {
    let missing: Vec<_> = dir.ancestors().take_while(|part| !part.exists()).collect();
    for part in missing.into_iter().rev() {
        match fs::create_dir(part).and_then(|()| lchown(part, Some(user.uid), Some(user.gid))) {
            // Another request may have been quicker.
            Err(error) if !part.is_dir() => return Err(at(part, error).into()),
            _ => {}
        }
    }
    Ok(())
}

fn list(errand: &Errand, names: &Names, dir: &Path, depth: u32, count: &mut usize) -> Result<()> {
    let mut paths: Vec<_> = match fs::read_dir(dir) {
        Ok(entries) => entries.flatten().take(MAX_LISTED + 1).map(|entry| entry.path()).collect(),
        Err(error) if *count == 0 => return Err(at(dir, error).into()),
        // One directory that is closed or gone does not spoil the rest.
        Err(_) => return Ok(()),
    };
    *count += paths.len();
    let too_many = format!("there are over {MAX_LISTED} entries; list less deeply, or use a command");
    ensure!(*count <= MAX_LISTED, Fault(Blame::Invalid, too_many));
    paths.sort_unstable();
    for path in paths {
        let Ok(entry) = names.describe(&path) else { continue };
        let descends = depth > 1 && entry.is_dir == Some(true) && entry.target.is_none();
        errand.tell(Tell::Entry(entry))?;
        descends.then(|| list(errand, names, &path, depth - 1, count)).transpose()?;
    }
    Ok(())
}
