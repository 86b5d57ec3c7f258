//! Making a share's staged changes on the host, without overwriting what has changed there meanwhile.
//!
//! In a conflict the host's version keeps its path, and the sandbox's gets a suffix.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use flashpan_host::output_dir::{Expected, OutputDir, StagedOutput};
use flashpan_host::random;
use flashpan_protocol::GuestPath;
use flashpan_types::policy::Denial;
use rustix::io::Errno;

use super::copy_in::{Child, open_child};
use super::opened::OpenedShare;
use super::version::{EntryVersion, Merge, merge};

/// This is the reason in the denial that reports a conflict.
pub const CONFLICT: &str = "conflict";

/// Linux allows this many bytes in one name.
const MAX_NAME_BYTES: usize = 255;

/// A `StagedChange` is a change that has arrived from the agent, but has not been made on the host.
pub struct StagedChange {
    pub path: GuestPath,
    /// The path relative to the directory that is written to.
    pub name: String,
    /// What the path has become. `None` means that it was removed.
    pub version: Option<EntryVersion>,
    pub staged: Option<StagedOutput>,
}

/// A `Commit` makes the changes of one write-back.
struct Commit<'a> {
    output_dir: &'a OutputDir,
    /// This ends the name of each of the sandbox's versions that is in conflict.
    suffix: String,
    /// These are the directories that hold something which the sandbox has removed, but which stays.
    kept_dirs: HashSet<PathBuf>,
    denials: &'a mut Vec<Denial>,
}

/// Makes `changes`, and adds those that were not made as they are to `denials`. `is_complete` says that no other
/// change has been lost.
///
/// A removal may be half of a move. So unless it makes way for something, it comes last, and only if all other
/// changes have been kept.
pub fn make_changes(
    opened: &OpenedShare,
    output_dir: &OutputDir,
    mut changes: Vec<StagedChange>,
    mut is_complete: bool,
    denials: &mut Vec<Denial>,
) {
    let names = |is_removal: bool| -> HashSet<_> {
        let selected = changes.iter().filter(|change| change.version.is_none() == is_removal);
        selected.map(|change| PathBuf::from(&change.name)).collect()
    };
    let replaced = &names(true) & &names(false);
    let can_wait = |change: &StagedChange| {
        change.version.is_none() && !Path::new(&change.name).ancestors().any(|path| replaced.contains(path))
    };
    changes.sort_by_cached_key(can_wait);

    output_dir.wait_for_other_writers();
    let suffix = format!(".conflict-{}", hex::encode(random::<4>()));
    let mut commit = Commit { output_dir, suffix, kept_dirs: HashSet::new(), denials };
    for change in changes {
        if can_wait(&change) && !is_complete {
            commit.deny(
                &change.path,
                "not_written",
                "it was not removed, since another change was lost".into(),
            );
            continue;
        }
        let base = opened.copied_in.get(&change.path);
        let is_replaced = replaced.contains(Path::new(&change.name));
        let done = match &change.version {
            // What was there has been removed by now, unless the host has changed it.
            Some(version) => commit.add(&change, version, base.filter(|_| !is_replaced)),
            None => commit.remove(&change, base, is_replaced),
        };
        if let Err(error) = done {
            is_complete &= change.version.is_none();
            commit.deny(
                &change.path,
                "not_written",
                format!("this change could not be made on the host: {error}"),
            );
        }
    }
}

impl Commit<'_> {
    /// Records a denial. Only its path is scrubbed of secrets, so `message` must not quote the sandbox.
    fn deny(&mut self, path: &GuestPath, reason: &str, message: String) {
        Denial::new("share", path.as_str(), reason, message).add_to(self.denials);
    }

    /// Returns what the host has at `name` now, and the condition that it is still there. Files of over `max_size`
    /// bytes are not told apart.
    fn read_host(&self, name: &str, max_size: u64) -> io::Result<(Option<EntryVersion>, Expected)> {
        let (parent, last) = match self.output_dir.open_parent(name) {
            Err(error) if error.kind() == ErrorKind::NotFound || is_no_dir(&error) => {
                return Ok((None, Expected::Nothing));
            }
            opened => opened?,
        };
        let expected = Expected::as_it_is(&parent, last)?;
        let version = match open_child(&File::from(parent), last) {
            Ok(Child::Opened(entry)) => Some(EntryVersion::read(&entry, max_size)?),
            Ok(Child::Link(target)) => Some(EntryVersion::Link { target }),
            Err(Errno::NOENT) => None,
            Ok(Child::Special) | Err(_) => Some(EntryVersion::Other),
        };
        Ok((version, expected))
    }

    /// Removes a path, unless the host has changed it. If it `is_replaced`, what replaces it reports any conflict.
    fn remove(
        &mut self,
        change: &StagedChange,
        base: Option<&EntryVersion>,
        is_replaced: bool,
    ) -> io::Result<()> {
        let (host, expected) = self.read_host(&change.name, base.map_or(0, EntryVersion::size))?;
        let is_gone = match merge(base, host.as_ref(), None) {
            Merge::KeepHost => true,
            Merge::Conflict => false,
            Merge::TakeSandbox | Merge::TakeSandboxWithMode(_) => {
                self.output_dir.remove(&change.name, expected)?
            }
        };
        if is_gone {
            return Ok(());
        }
        let name = Path::new(&change.name);
        if !is_replaced && !self.kept_dirs.contains(name) {
            let message = "the sandbox removed it, but it has changed on the host meanwhile, so it stays";
            self.deny(&change.path, CONFLICT, message.into());
        }
        self.kept_dirs.extend(name.parent().map(Path::to_owned));
        Ok(())
    }

    /// Creates or replaces a path, or in a conflict puts the sandbox's `version` beside the host's.
    fn add(
        &mut self,
        change: &StagedChange,
        version: &EntryVersion,
        base: Option<&EntryVersion>,
    ) -> io::Result<()> {
        if let Some((blocked_dir, rest)) = self.split_at_blocked_dir(&change.name) {
            let name = format!("{}{rest}", self.conflict_name(blocked_dir));
            // Both paths end with `rest`.
            let dir_path = change.path.as_str().strip_suffix(rest).and_then(|path| GuestPath::new(path).ok());
            return self.keep_beside(change, &name, dir_path.as_ref().unwrap_or(&change.path));
        }
        let (host, expected) =
            self.read_host(&change.name, version.size().max(base.map_or(0, EntryVersion::size)))?;
        let is_merged = match merge(base, host.as_ref(), Some(version)) {
            Merge::KeepHost => true,
            Merge::TakeSandbox => self.place(change, &change.name, expected)?,
            Merge::TakeSandboxWithMode(mode) => {
                if let Some(staged) = &change.staged {
                    staged.set_mode(mode)?;
                }
                self.place(change, &change.name, expected)?
            }
            Merge::Conflict => false,
        };
        if is_merged {
            return Ok(());
        }
        self.keep_beside(change, &self.conflict_name(&change.name), &change.path)
    }

    /// Puts a change at `name`, and reports the conflict at `conflicting`.
    fn keep_beside(&mut self, change: &StagedChange, name: &str, conflicting: &GuestPath) -> io::Result<()> {
        if !self.place(change, name, Expected::Nothing)? {
            return Err(ErrorKind::AlreadyExists.into());
        }
        let message = format!(
            "it has changed on the host meanwhile, and stays so; the sandbox's version has `{}` added to its name",
            self.suffix
        );
        self.deny(conflicting, CONFLICT, message);
        Ok(())
    }

    /// Puts a change at `name`. Returns false, having done nothing, if the host does not have what is `expected`.
    fn place(&self, change: &StagedChange, name: &str, expected: Expected) -> io::Result<bool> {
        match (&change.version, &change.staged) {
            (Some(EntryVersion::File { modified, .. }), Some(staged)) => {
                self.output_dir.commit_if(name, staged, Some(*modified), expected)
            }
            (_, Some(staged)) => self.output_dir.commit_if(name, staged, None, expected),
            (Some(EntryVersion::Dir { mode }), _) => match self.output_dir.make_dir(name, Some(*mode)) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
                made => made.map(|()| true),
            },
            _ => Err(ErrorKind::InvalidInput.into()),
        }
    }

    /// If the host has a file or a link where `name` needs a directory, this splits `name` after that directory.
    fn split_at_blocked_dir<'n>(&self, name: &'n str) -> Option<(&'n str, &'n str)> {
        let is_blocked = |path: &str| self.output_dir.open_parent(path).is_err_and(|error| is_no_dir(&error));
        if !is_blocked(name) {
            return None;
        }
        let mut splits = name.match_indices('/').map(|(slash, _)| name.split_at(slash));
        splits.find(|(dir, _)| is_blocked(&format!("{dir}/-")))
    }

    /// Returns `name` with the suffix, which takes the place of the end of a name that has no room for it.
    fn conflict_name(&self, name: &str) -> String {
        let start_of_last = name.rfind('/').map_or(0, |slash| slash + 1);
        let max_length = start_of_last + MAX_NAME_BYTES - self.suffix.len();
        let kept = (0..=name.len().min(max_length)).rev().find_map(|length| name.get(..length));
        format!("{}{}", kept.unwrap_or_default(), self.suffix)
    }
}

/// Returns whether a path could not be opened because a file or a link is on its way.
fn is_no_dir(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::NOTDIR | Errno::LOOP))
}
