//! Bringing a program's changes back to a share. It writes to the disk, so it runs on a thread that may block.
//!
//! Nothing is changed until all has arrived, and nothing that the agent says is trusted.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use flashpan_backend::agent::{Event, Opener};
use flashpan_host::landing::{Landing, Staged, link_stays_inside};
use flashpan_protocol::{GuestPath, MAX_SHARED_ENTRIES, Node, Reply, Request};
use flashpan_types::policy::{Denial, RunSpec};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use tokio::runtime::Handle;

use super::{Opened, belongs};

struct Change {
    path: GuestPath,
    /// Below the landing's directory.
    name: String,
    node: Option<Node>,
    staged: Option<Staged>,
}

struct Return<'a> {
    opened: &'a Opened,
    job: &'a RunSpec,
    /// Made at the first change, so that a run which changes nothing touches nothing.
    landing: Option<Landing>,
    changes: Vec<Change>,
    writing: Option<File>,
    denials: Vec<Denial>,
}

pub fn changes(opened: &Opened, agent: &Opener, job: &RunSpec) -> Result<Vec<Denial>> {
    let share = &opened.share.guest;
    let mut channel = agent.open(Request::Changes { share: share.clone() });
    let mut back =
        Return { opened, job, landing: None, changes: Vec::new(), writing: None, denials: Vec::new() };
    let (mut room, mut entries) = (job.limits.disk_bytes(), 0);
    loop {
        let step = match Handle::current().block_on(channel.next())? {
            Event::Reply(Reply::Changed { path, node }) => {
                entries += 1;
                ensure!(entries <= 4 * MAX_SHARED_ENTRIES, "the agent sent more than a share can hold");
                let rest = path.below(share).context("the agent sent a path outside the share")?.to_owned();
                back.stage(path, rest, node)
            }
            // Holes and hard links take no room in the sandbox, but would here.
            Event::Data(_, bytes) if bytes.len() as u64 > room => {
                Err(io::Error::other("they add up to more than `limits.disk_mib`"))
            }
            Event::Data(_, bytes) => {
                room -= bytes.len() as u64;
                back.writing.as_mut().map_or(Ok(()), |file| file.write_all(&bytes))
            }
            Event::Reply(Reply::Collected { truncated }) => {
                if truncated {
                    let why = "some changes were lost: too many entries, or a path that is unreadable, too long or not UTF-8";
                    back.deny(share, "not_written", why.into());
                }
                return Ok(back.commit(!truncated));
            }
            Event::Reply(_) => bail!("the agent answered out of turn"),
        };
        if let Err(error) = step {
            return Ok(vec![Denial::new(
                "share",
                share.as_str(),
                "not_written",
                format!("no change was written back: {error}"),
            )]);
        }
    }
}

impl Return<'_> {
    fn deny(&mut self, path: &GuestPath, reason: &str, message: String) {
        Denial::new("share", path.as_str(), reason, message).add_to(&mut self.denials);
    }

    fn stage(&mut self, path: GuestPath, mut name: String, node: Option<Node>) -> io::Result<()> {
        self.writing = None;
        let Opened { share, top, real, sent } = self.opened;
        let is_dir = top.metadata()?.is_dir();
        // Where one of the request's files stood in for the host's, the host's stays as it was.
        let was_covered =
            sent.contains(&path) && self.job.files().keys().any(|file| GuestPath::from(file) == path);
        // The share itself can be neither removed nor made into something else.
        let fits = if is_dir {
            !name.is_empty()
        } else {
            name.is_empty() && matches!(node, Some(Node::File { .. }))
        };
        if !fits || !belongs(self.job, share, &path) || (node.is_none() && !sent.contains(&path)) {
            return Ok(());
        }
        if was_covered {
            self.deny(
                &path,
                "not_written",
                "the code or one of `files` took this file's place in the sandbox; rename one".into(),
            );
            return Ok(());
        } else if matches!(&node, Some(Node::Link { target }) if !link_stays_inside(&name, target)) {
            self.deny(
                &path,
                "link_leaves_share",
                "a link that may lead out of the share is not written back".into(),
            );
            return Ok(());
        }
        let landing = match &mut self.landing {
            Some(landing) => landing,
            vacant if is_dir => vacant.insert(Landing::new(top.try_clone()?.into())?),
            vacant => {
                let (parent, flags) = (real.parent().unwrap_or(real), OFlags::DIRECTORY | OFlags::CLOEXEC);
                vacant.insert(Landing::new(rustix::fs::openat2(
                    CWD,
                    parent,
                    flags,
                    Mode::empty(),
                    ResolveFlags::NO_SYMLINKS,
                )?)?)
            }
        };
        if !is_dir {
            name =
                real.file_name().and_then(|name| name.to_str()).ok_or(io::ErrorKind::InvalidFilename)?.into();
        }
        let staged = match &node {
            Some(Node::File { mode, .. }) => {
                let (staged, file) = landing.stage_file(*mode)?;
                self.writing = Some(file);
                Some(staged)
            }
            Some(Node::Link { target }) => Some(landing.stage_link(target)?),
            Some(Node::Dir { .. }) | None => None,
        };
        self.changes.push(Change { path, name, node, staged });
        Ok(())
    }

    /// A removal may be half of a move. So unless it makes way for something, it comes last, and only if all
    /// else has landed.
    fn commit(mut self, mut is_whole: bool) -> Vec<Denial> {
        let Some(landing) = self.landing.take() else { return self.denials };
        let mut changes = std::mem::take(&mut self.changes);
        let names = |removed: bool| {
            changes
                .iter()
                .filter(move |change| change.node.is_none() == removed)
                .map(|change| PathBuf::from(&change.name))
        };
        let replaced = &names(true).collect::<HashSet<_>>() & &names(false).collect();
        let can_wait = |change: &Change| {
            change.node.is_none() && !Path::new(&change.name).ancestors().any(|path| replaced.contains(path))
        };
        changes.sort_by_cached_key(can_wait);

        for change in changes {
            if can_wait(&change) && !is_whole {
                self.deny(
                    &change.path,
                    "not_written",
                    "it was not removed, since another change was lost".into(),
                );
                continue;
            }
            let Change { path, name, node, staged } = change;
            let is_removal = node.is_none();
            let done = match (node, &staged) {
                (Some(Node::File { modified, .. }), Some(staged)) => {
                    landing.put(&name, staged, Some(modified))
                }
                (_, Some(staged)) => landing.put(&name, staged, None),
                (Some(Node::Dir { mode }), _) => landing.make_dir(&name, Some(mode)),
                _ => landing.remove(&name),
            };
            if let Err(error) = done {
                is_whole &= is_removal;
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
