//! Copying shares into a sandbox. It reads the disk, so it runs on a thread that may block.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::time::SystemTime;

use anyhow::{Result, bail};
use flashpan_backend::agent::{AgentHandle, Channel};
use flashpan_host::output_dir::{STAGING_PREFIX, remove_if_abandoned};
use flashpan_protocol::{
    CHUNK_BYTES, GuestPath, MAX_SHARED_ENTRIES, Reply, Request, ShareAccess, ShareEntry,
};
use flashpan_types::policy::{Policy, quote};
use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags};
use tokio::runtime::Handle;

use super::opened::{OpenedShare, belongs_to, invalid_share};
use super::version::{ContentHasher, EntryVersion};

/// The most entries that may be on their way to the agent. Waiting for each would cost more than copying it.
const MAX_IN_FLIGHT: usize = 64;

struct ShareSender<'a> {
    agent: &'a AgentHandle,
    policy: &'a Policy,
    unconfirmed: VecDeque<Channel>,
    /// How many entries of the current share have been sent.
    entries: usize,
}

/// Sends every entry of `shares` that `policy` does not block, and waits until the agent has written them.
pub fn send_all(shares: &mut [OpenedShare], agent: &AgentHandle, policy: &Policy) -> Result<()> {
    let mut sender = ShareSender { agent, policy, unconfirmed: VecDeque::new(), entries: 0 };
    for opened in shares.iter_mut().filter(|opened| !opened.is_restored) {
        sender.entries = 0;
        sender.send_tree(opened, opened.top.try_clone()?, opened.share.guest.clone())?;
    }
    sender.wait_for_confirmations(0)
}

fn unreadable(opened: &OpenedShare, path: &GuestPath, error: impl Into<io::Error>) -> anyhow::Error {
    let problem = format!(
        "has {}, which cannot be read ({}); put that in `filesystem.blocked`",
        quote(path.as_str()),
        error.into()
    );
    invalid_share(&opened.share, problem).into()
}

impl ShareSender<'_> {
    fn wait_for_confirmations(&mut self, max_unconfirmed: usize) -> Result<()> {
        while self.unconfirmed.len() > max_unconfirmed
            && let Some(mut channel) = self.unconfirmed.pop_front()
        {
            Handle::current().block_on(channel.expect(&Reply::Done))?;
        }
        Ok(())
    }

    fn send_entry(
        &mut self,
        opened: &mut OpenedShare,
        path: &GuestPath,
        entry: ShareEntry,
        mut content: impl Read,
    ) -> Result<()> {
        self.entries += 1;
        if self.entries > MAX_SHARED_ENTRIES {
            bail!(invalid_share(
                &opened.share,
                format!("has over {MAX_SHARED_ENTRIES} entries; share less, or an archive")
            ));
        }
        let mut channel =
            self.agent.open(Request::WriteShareEntry { path: path.clone(), entry: entry.clone() });
        let is_writable = opened.share.access == ShareAccess::ReadWrite;
        let mut hasher = ContentHasher::default();
        let mut chunk = Vec::new();
        // The sandbox's disk ends an endless file.
        while content
            .by_ref()
            .take(CHUNK_BYTES as u64)
            .read_to_end(&mut chunk)
            .map_err(|error| unreadable(opened, path, error))?
            > 0
        {
            Handle::current().block_on(channel.send(&chunk))?;
            if is_writable {
                hasher.add(&chunk);
            }
            chunk.clear();
        }
        channel.input().end();
        self.unconfirmed.push_back(channel);
        if is_writable {
            let version = match entry {
                ShareEntry::Dir { mode } => EntryVersion::dir(mode),
                ShareEntry::File { mode, modified } => {
                    EntryVersion::File { mode, modified, content: hasher.finish() }
                }
                ShareEntry::Link { target } => EntryVersion::Link { target },
            };
            opened.copied_in.insert(path.clone(), version);
        }
        self.wait_for_confirmations(MAX_IN_FLIGHT)
    }

    /// Sends a file, or a directory and all that is in it. The limit on a path's length bounds the depth.
    fn send_tree(&mut self, opened: &mut OpenedShare, entry: File, path: GuestPath) -> Result<()> {
        let metadata = entry.metadata()?;
        let mode = metadata.mode() & 0o777;
        if metadata.is_file() {
            let modified = metadata.modified()?.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
            return self.send_entry(opened, &path, ShareEntry::File { mode, modified }, entry);
        } else if !metadata.is_dir() {
            return Ok(());
        }
        self.send_entry(opened, &path, ShareEntry::Dir { mode }, io::empty())?;
        for child in Dir::read_from(&entry).map_err(|error| unreadable(opened, &path, error))? {
            let child = child.map_err(|error| unreadable(opened, &path, error))?;
            let bad_name = |problem: String| {
                invalid_share(&opened.share, format!("has a name in {} that {problem}", quote(path.as_str())))
            };
            let name = child.file_name().to_str().map_err(|_| bad_name("is not UTF-8; rename it".into()))?;
            if opened.share.access == ShareAccess::ReadWrite {
                remove_if_abandoned(&entry, name);
            }
            if matches!(name, "." | "..") || name.starts_with(STAGING_PREFIX) {
                continue;
            }
            let below = path.join(name).map_err(|error| bad_name(error.to_string()))?;
            if belongs_to(self.policy, &opened.share, &below) {
                self.send_child(opened, &entry, name, below)?;
            }
        }
        Ok(())
    }

    /// Sends one entry of `dir`. A link is sent as a link, so nothing outside the share is read. Pipes, sockets and
    /// devices are left out.
    fn send_child(
        &mut self,
        opened: &mut OpenedShare,
        dir: &File,
        name: &str,
        path: GuestPath,
    ) -> Result<()> {
        match open_child(dir, name) {
            Ok(Child::Opened(entry)) => self.send_tree(opened, entry, path),
            // The blocked file would be copied under its other name.
            Ok(Child::Link(_))
                if self.policy.blocked.iter().any(|blocked| blocked.relative_to(&path).is_some()) =>
            {
                let problem = format!(
                    "has a link, {}, on the way to a blocked path; block the real path",
                    quote(path.as_str())
                );
                bail!(invalid_share(&opened.share, problem))
            }
            Ok(Child::Link(target)) => {
                self.send_entry(opened, &path, ShareEntry::Link { target }, io::empty())
            }
            // Another run may be writing to the share.
            Ok(Child::Special) | Err(rustix::io::Errno::NOENT) => Ok(()),
            Err(error) => Err(unreadable(opened, &path, error)),
        }
    }
}

/// A `Child` is an entry of a directory.
pub enum Child {
    /// A regular file or a directory.
    Opened(File),
    /// A symbolic link, with its target.
    Link(String),
    /// A pipe, a socket or a device.
    Special,
}

/// Opens an entry of `dir`, and follows no link.
pub fn open_child(dir: &File, name: &str) -> rustix::io::Result<Child> {
    let mode = rustix::fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW)?.st_mode;
    Ok(match FileType::from_raw_mode(mode) {
        FileType::Symlink => {
            Child::Link(rustix::fs::readlinkat(dir, name, Vec::new())?.to_string_lossy().into())
        }
        FileType::Directory | FileType::RegularFile => {
            let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
            Child::Opened(rustix::fs::openat(dir, name, flags, Mode::empty())?.into())
        }
        _ => Child::Special,
    })
}
