//! Writing a program's changes back to a share. This writes to the disk, so it runs on a thread that may block.
//!
//! Nothing on the host is changed until all changes have arrived, and nothing that the agent says is trusted.

use std::collections::{BTreeSet, HashSet};
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use flashpan_backend::agent::{AgentHandle, ChannelEvent};
use flashpan_host::output_dir::{OutputDir, StagedOutput, link_stays_inside};
use flashpan_protocol::{GuestPath, MAX_SHARED_ENTRIES, Reply, Request, ShareEntry};
use flashpan_types::policy::{Denial, Policy};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use tokio::runtime::Handle;

use super::opened::{OpenedShare, belongs_to};

/// A `StagedChange` is a change that has arrived from the agent, but has not been made on the host.
struct StagedChange {
    path: GuestPath,
    /// The path relative to the directory that is written to.
    name: String,
    /// What the path has become. `None` means that it was removed.
    entry: Option<ShareEntry>,
    staged: Option<StagedOutput>,
}

/// A `WriteBack` collects the changes to one share, and then makes them.
struct WriteBack<'a> {
    opened: &'a OpenedShare,
    policy: &'a Policy,
    request_files: &'a BTreeSet<GuestPath>,
    /// It is opened at the first change, so that a run which changes nothing touches nothing.
    output_dir: Option<OutputDir>,
    changes: Vec<StagedChange>,
    /// The staged file whose content is arriving.
    writing: Option<File>,
    denials: Vec<Denial>,
}

/// Receives up to `max_bytes` of changes to a share and makes them on the host. Returns those that were not made.
pub fn receive(
    opened: &OpenedShare,
    agent: &AgentHandle,
    policy: &Policy,
    request_files: &BTreeSet<GuestPath>,
    max_bytes: u64,
) -> Result<Vec<Denial>> {
    let share = &opened.share.guest;
    let mut channel = agent.open(Request::CollectShareChanges { share: share.clone() });
    let mut write_back = WriteBack {
        opened,
        policy,
        request_files,
        output_dir: None,
        changes: Vec::new(),
        writing: None,
        denials: Vec::new(),
    };
    let mut bytes_left = max_bytes;
    let mut entries = 0;
    loop {
        let result = match Handle::current().block_on(channel.next())? {
            ChannelEvent::Reply(Reply::Changed { path, entry }) => {
                entries += 1;
                ensure!(entries <= 4 * MAX_SHARED_ENTRIES, "the agent sent more than a share can hold");
                let relative =
                    path.relative_to(share).context("the agent sent a path outside the share")?.to_owned();
                write_back.stage(path, relative, entry)
            }
            // Holes and hard links take no room in the sandbox, but would here.
            ChannelEvent::Data(_, bytes) if bytes.len() as u64 > bytes_left => {
                Err(io::Error::other("they add up to more than `limits.disk_mib`"))
            }
            ChannelEvent::Data(_, bytes) => {
                bytes_left -= bytes.len() as u64;
                write_back.writing.as_mut().map_or(Ok(()), |file| file.write_all(&bytes))
            }
            ChannelEvent::Reply(Reply::Collected { truncated }) => {
                if truncated {
                    let why = "some changes were lost: too many entries, or a path that is unreadable, too long or not UTF-8";
                    write_back.deny(share, "not_written", why.into());
                }
                return Ok(write_back.commit(!truncated));
            }
            ChannelEvent::Reply(_) => bail!("the agent answered out of turn"),
        };
        if let Err(error) = result {
            return Ok(vec![Denial::new(
                "share",
                share.as_str(),
                "not_written",
                format!("no change was written back: {error}"),
            )]);
        }
    }
}

impl WriteBack<'_> {
    fn deny(&mut self, path: &GuestPath, reason: &str, message: String) {
        Denial::new("share", path.as_str(), reason, message).add_to(&mut self.denials);
    }

    /// Checks one change, and prepares the file or link that it needs.
    fn stage(&mut self, path: GuestPath, mut name: String, entry: Option<ShareEntry>) -> io::Result<()> {
        self.writing = None;
        let OpenedShare { share, top, real_path, copied_in } = self.opened;
        let is_dir = top.metadata()?.is_dir();
        // Where one of the request's files stood in for the host's, the host's stays as it was.
        let was_covered = copied_in.contains(&path) && self.request_files.contains(&path);
        // The share itself can be neither removed nor made into something else.
        let is_permitted = if is_dir {
            !name.is_empty()
        } else {
            name.is_empty() && matches!(entry, Some(ShareEntry::File { .. }))
        };
        if !is_permitted
            || !belongs_to(self.policy, share, &path)
            || (entry.is_none() && !copied_in.contains(&path))
        {
            return Ok(());
        }
        if was_covered {
            self.deny(
                &path,
                "not_written",
                "the code or one of `files` took this file's place in the sandbox; rename one".into(),
            );
            return Ok(());
        } else if matches!(&entry, Some(ShareEntry::Link { target }) if !link_stays_inside(&name, target)) {
            self.deny(
                &path,
                "link_leaves_share",
                "a link that may lead out of the share is not written back".into(),
            );
            return Ok(());
        }
        let output_dir = match &mut self.output_dir {
            Some(output_dir) => output_dir,
            vacant if is_dir => vacant.insert(OutputDir::new(top.try_clone()?.into())?),
            vacant => {
                let parent = real_path.parent().unwrap_or(real_path);
                let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
                vacant.insert(OutputDir::new(rustix::fs::openat2(
                    CWD,
                    parent,
                    flags,
                    Mode::empty(),
                    ResolveFlags::NO_SYMLINKS,
                )?)?)
            }
        };
        if !is_dir {
            name = real_path
                .file_name()
                .and_then(|name| name.to_str())
                .ok_or(io::ErrorKind::InvalidFilename)?
                .into();
        }
        let staged = match &entry {
            Some(ShareEntry::File { mode, .. }) => {
                let (staged, file) = output_dir.stage_file(*mode)?;
                self.writing = Some(file);
                Some(staged)
            }
            Some(ShareEntry::Link { target }) => Some(output_dir.stage_link(target)?),
            Some(ShareEntry::Dir { .. }) | None => None,
        };
        self.changes.push(StagedChange { path, name, entry, staged });
        Ok(())
    }

    /// Makes the staged changes. `is_complete` says that the agent has reported every change.
    ///
    /// A removal may be half of a move. So unless it makes way for something, it comes last, and only if all other
    /// changes have been made.
    fn commit(mut self, mut is_complete: bool) -> Vec<Denial> {
        let Some(output_dir) = self.output_dir.take() else { return self.denials };
        let mut changes = std::mem::take(&mut self.changes);
        let (removals, additions): (Vec<_>, Vec<_>) =
            changes.iter().partition(|change| change.entry.is_none());
        let names = |changes: Vec<&StagedChange>| -> HashSet<_> {
            changes.into_iter().map(|change| PathBuf::from(&change.name)).collect()
        };
        let replaced = &names(removals) & &names(additions);
        let can_wait = |change: &StagedChange| {
            change.entry.is_none() && !Path::new(&change.name).ancestors().any(|path| replaced.contains(path))
        };
        changes.sort_by_cached_key(can_wait);

        for change in changes {
            if can_wait(&change) && !is_complete {
                self.deny(
                    &change.path,
                    "not_written",
                    "it was not removed, since another change was lost".into(),
                );
                continue;
            }
            let StagedChange { path, name, entry, staged } = change;
            let is_removal = entry.is_none();
            let done = match (entry, &staged) {
                (Some(ShareEntry::File { modified, .. }), Some(staged)) => {
                    output_dir.commit(&name, staged, Some(modified))
                }
                (_, Some(staged)) => output_dir.commit(&name, staged, None),
                (Some(ShareEntry::Dir { mode }), _) => output_dir.make_dir(&name, Some(mode)),
                _ => output_dir.remove(&name),
            };
            if let Err(error) = done {
                is_complete &= is_removal;
                self.deny(
                    &path,
                    "not_written",
                    format!("this change could not be made on the host: {error}"),
                );
            }
        }
        self.denials
    }
}
