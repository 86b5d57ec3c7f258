//! These are the things that a caller can do to a long-lived sandbox's files. Each runs in a file worker.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::os::unix::fs::lchown;
use std::path::Path;

use anyhow::{Result, bail};
use flashpan_protocol::FailureKind;
use flashpan_protocol::long_lived::{FileOperation, LongLivedReply, MAX_LISTED_ENTRIES};
use rustix::io::Errno;

use super::acting_user::ActingUser;
use super::change_lock::ChangeLock;
use super::dir_watch::{self, WatchOptions};
use super::file_entry::{self, AccountNames};
use super::file_worker::{self, FileAccess, WorkerChannel};
use super::setup::LongLivedSetup;
use super::staged_file::{StagedFile, open_without_blocking};
use crate::error::GuestError;
use crate::guest::Guest;
use crate::sys::files::StagedName;

/// Starts a file worker for `operation`, and returns its socket.
///
/// In a sandbox that has root, the user could become root anyway. So nothing is out of the worker's reach,
/// and `user` only decides who owns what is created.
pub fn start(
    guest: &Guest,
    setup: &LongLivedSetup,
    user: Option<&str>,
    path: &str,
    operation: FileOperation,
) -> Result<OwnedFd> {
    let user = ActingUser::find(&guest.config, &setup.settings, user)?;
    let access = if setup.settings.root { FileAccess::AllFiles } else { FileAccess::AsUser(user.ids) };
    let change_lock = &setup.change_lock;
    file_worker::start(access, None, Some(change_lock), |channel| {
        let workspace = &guest.config.workspace;
        let runner =
            FileTaskRunner { channel, user: &user, names: AccountNames::read(), change_lock, workspace };
        runner.run(&user.resolve(path), operation)
    })
}

/// A `FileTaskRunner` holds what every operation needs, inside the worker.
struct FileTaskRunner<'a> {
    channel: &'a WorkerChannel,
    user: &'a ActingUser,
    names: AccountNames,
    change_lock: &'a ChangeLock,
    workspace: &'a Path,
}

impl FileTaskRunner<'_> {
    fn run(&self, path: &Path, operation: FileOperation) -> Result<()> {
        match operation {
            FileOperation::Stat => self.send_entry(path),
            FileOperation::List { depth } => {
                require_dir(path)?;
                self.list(path, depth, &mut 0)
            }
            FileOperation::MakeDir => self.make_dir(path),
            FileOperation::Move { to } => self.rename(path, &self.user.resolve(&to)),
            FileOperation::Remove => self.change_lock.during(|| remove(path)),
            FileOperation::Read => self.read(path),
            FileOperation::Write { metadata } => self.write(path, &metadata),
            FileOperation::Watch { recursive, entries } => {
                require_dir(path)?;
                let options = WatchOptions { recursive, entry_names: entries.then_some(&self.names) };
                dir_watch::watch(self.channel, path, options)
            }
        }
    }

    fn send_entry(&self, path: &Path) -> Result<()> {
        let entry = self.names.describe(path).map_err(|error| GuestError::at_path(path, error))?;
        self.channel.reply_long_lived(LongLivedReply::Entry(entry))
    }

    /// Sends the entries of `dir`, depth first. `count` is how many the whole listing has found so far.
    fn list(&self, dir: &Path, depth: u32, count: &mut usize) -> Result<()> {
        let mut paths: Vec<_> = match fs::read_dir(dir) {
            Ok(entries) => entries.flatten().take(MAX_LISTED_ENTRIES + 1).map(|entry| entry.path()).collect(),
            Err(error) if *count == 0 => bail!(GuestError::at_path(dir, error)),
            // A subdirectory that is closed or gone does not spoil the rest.
            Err(_) => return Ok(()),
        };
        *count += paths.len();
        if *count > MAX_LISTED_ENTRIES {
            let message =
                format!("there are over {MAX_LISTED_ENTRIES} entries; list less deeply, or use a command");
            bail!(GuestError::new(FailureKind::Invalid, message));
        }
        paths.retain(|path| StagedName::of(path).is_none());
        paths.sort_unstable();
        for path in paths {
            let Ok(entry) = self.names.describe(&path) else { continue };
            let is_real_dir = entry.is_dir == Some(true) && entry.target.is_none();
            self.channel.reply_long_lived(LongLivedReply::Entry(entry))?;
            if is_real_dir && depth > 1 {
                self.list(&path, depth - 1, count)?;
            }
        }
        Ok(())
    }

    fn make_dir(&self, path: &Path) -> Result<()> {
        if path.exists() {
            require_dir(path)?;
            bail!(GuestError::at_path(path, Errno::EXIST));
        }
        self.create_missing_dirs(path)?;
        self.send_entry(path)
    }

    fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        fs::symlink_metadata(from).map_err(|error| GuestError::at_path(from, error))?;
        self.create_missing_dirs(to.parent().unwrap_or(to))?;
        self.change_lock
            .during(|| Ok(fs::rename(from, to).map_err(|error| GuestError::at_path(from, error))?))?;
        self.send_entry(to)
    }

    fn read(&self, path: &Path) -> Result<()> {
        let file = open_without_blocking(File::options().read(true), path)
            .map_err(|error| GuestError::at_path(path, error))?;
        require_regular(path, &file.metadata()?)?;
        self.send_entry(path)?;
        Ok(self.channel.send_all(file).map_err(|error| GuestError::at_path(path, error))?)
    }

    /// Replaces or creates a file once all of its content has arrived.
    fn write(&self, path: &Path, metadata: &BTreeMap<String, String>) -> Result<()> {
        let at_path = |error| GuestError::at_path(path, error);
        self.create_missing_dirs(path.parent().unwrap_or(path))?;
        match fs::metadata(path) {
            Ok(old) => require_regular(path, &old)?,
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => bail!(at_path(error)),
        }
        let staged = StagedFile::create(path, &["/tmp".as_ref(), self.workspace]).map_err(at_path)?;
        self.channel.receive_all(staged.file()).map_err(at_path)?;
        let label = |file: &File| file_entry::replace_metadata(file, metadata);
        self.change_lock.during(|| Ok(staged.commit(self.user.ids, label).map_err(at_path)?))?;
        self.send_entry(path)
    }

    /// Creates `dir` and its missing parents, owned by the user.
    fn create_missing_dirs(&self, dir: &Path) -> Result<()> {
        let owner = self.user.ids;
        let missing: Vec<_> = dir.ancestors().take_while(|ancestor| !ancestor.exists()).collect();
        for dir in missing.into_iter().rev() {
            let create = || fs::create_dir(dir).and_then(|()| lchown(dir, Some(owner.uid), Some(owner.gid)));
            let created = self.change_lock.during(|| Ok(create()))?;
            // Another request may have created the directory first.
            if let Err(error) = created
                && !dir.is_dir()
            {
                bail!(GuestError::at_path(dir, error));
            }
        }
        Ok(())
    }
}

/// Removes a file, a link or a whole directory. A path that does not exist is no failure.
fn remove(path: &Path) -> Result<()> {
    let is_dir = fs::symlink_metadata(path).is_ok_and(|metadata| metadata.is_dir());
    let removed = if is_dir { fs::remove_dir_all(path) } else { fs::remove_file(path) };
    match removed {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(GuestError::at_path(path, error).into()),
        _ => Ok(()),
    }
}

fn require_dir(path: &Path) -> Result<(), GuestError> {
    let metadata = fs::metadata(path).map_err(|error| GuestError::at_path(path, error))?;
    if metadata.is_dir() { Ok(()) } else { Err(GuestError::at_path(path, Errno::NOTDIR)) }
}

/// Refuses any but a regular file, since a pipe or a device could block for ever or never end.
fn require_regular(path: &Path, metadata: &Metadata) -> Result<(), GuestError> {
    if metadata.is_file() {
        return Ok(());
    }
    let what = if metadata.is_dir() { "a directory" } else { "no regular file" };
    Err(GuestError::new(FailureKind::Invalid, format!("{} is {what}; name a file", path.display())))
}
