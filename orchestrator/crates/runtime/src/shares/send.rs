//! Copying shares into a sandbox. It reads the disk, so it runs on a thread that may block.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::time::SystemTime;

use anyhow::{Result, bail};
use flashpan_backend::agent::{Channel, Opener};
use flashpan_host::landing::STAGING;
use flashpan_protocol::{Access, CHUNK, GuestPath, MAX_SHARED_ENTRIES, Node, Reply, Request};
use flashpan_types::policy::{RunSpec, quote};
use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags};
use tokio::runtime::Handle;

use super::{Opened, belongs, unusable};

/// How many entries may be on their way. Waiting for each would cost more than copying it.
const IN_FLIGHT: usize = 64;

struct Sender<'a> {
    agent: &'a Opener,
    job: &'a RunSpec,
    unconfirmed: VecDeque<Channel>,
    entries: usize,
}

pub fn all(shares: &mut [Opened], agent: &Opener, job: &RunSpec) -> Result<()> {
    let mut sender = Sender { agent, job, unconfirmed: VecDeque::new(), entries: 0 };
    for opened in shares {
        sender.entries = 0;
        sender.open_entry(opened, opened.top.try_clone()?, opened.share.guest.clone())?;
    }
    sender.confirm(0)
}

fn unreadable(opened: &Opened, path: &GuestPath, error: impl Into<io::Error>) -> anyhow::Error {
    let problem = format!(
        "has {}, which cannot be read ({}); put that in `filesystem.blocked`",
        quote(path.as_str()),
        error.into()
    );
    unusable(&opened.share, problem).into()
}

impl Sender<'_> {
    fn confirm(&mut self, but: usize) -> Result<()> {
        while self.unconfirmed.len() > but
            && let Some(mut channel) = self.unconfirmed.pop_front()
        {
            Handle::current().block_on(channel.expect(&Reply::Done))?;
        }
        Ok(())
    }

    fn place(
        &mut self,
        opened: &mut Opened,
        path: &GuestPath,
        node: Node,
        mut content: impl Read,
    ) -> Result<()> {
        self.entries += 1;
        if self.entries > MAX_SHARED_ENTRIES {
            bail!(unusable(
                &opened.share,
                format!("has over {MAX_SHARED_ENTRIES} entries; share less, or an archive")
            ));
        }
        let mut channel = self.agent.open(Request::Place { path: path.clone(), node });
        let mut chunk = Vec::new();
        // The sandbox's disk ends an endless file.
        while content
            .by_ref()
            .take(CHUNK as u64)
            .read_to_end(&mut chunk)
            .map_err(|error| unreadable(opened, path, error))?
            > 0
        {
            Handle::current().block_on(channel.send(&chunk))?;
            chunk.clear();
        }
        channel.input().end();
        self.unconfirmed.push_back(channel);
        if opened.share.access == Access::ReadWrite {
            opened.sent.insert(path.clone());
        }
        self.confirm(IN_FLIGHT)
    }

    /// Sends a file, or a directory and what is in it. The longest path bounds the depth.
    fn open_entry(&mut self, opened: &mut Opened, entry: File, path: GuestPath) -> Result<()> {
        let metadata = entry.metadata()?;
        let mode = metadata.mode() & 0o777;
        if metadata.is_file() {
            let modified = metadata.modified()?.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
            return self.place(opened, &path, Node::File { mode, modified }, entry);
        } else if !metadata.is_dir() {
            return Ok(());
        }
        self.place(opened, &path, Node::Dir { mode }, io::empty())?;
        for child in Dir::read_from(&entry).map_err(|error| unreadable(opened, &path, error))? {
            let child = child.map_err(|error| unreadable(opened, &path, error))?;
            let unfit = |problem: String| {
                unusable(&opened.share, format!("has a name in {} that {problem}", quote(path.as_str())))
            };
            let name = child.file_name().to_str().map_err(|_| unfit("is not UTF-8; rename it".into()))?;
            if matches!(name, "." | "..") || name.starts_with(STAGING) {
                continue;
            }
            let below = path.join(name).map_err(|error| unfit(error.to_string()))?;
            if belongs(self.job, &opened.share, &below) {
                self.child(opened, &entry, name, below)?;
            }
        }
        Ok(())
    }

    /// A link goes as a link, so nothing outside the share is read. Pipes, sockets and devices stay behind.
    fn child(&mut self, opened: &mut Opened, dir: &File, name: &str, path: GuestPath) -> Result<()> {
        let open = || match FileType::from_raw_mode(
            rustix::fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW)?.st_mode,
        ) {
            FileType::Symlink => {
                rustix::fs::readlinkat(dir, name, Vec::new()).map(|target| (None, Some(target)))
            }
            FileType::Directory | FileType::RegularFile => {
                let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
                rustix::fs::openat(dir, name, flags, Mode::empty()).map(|entry| (Some(entry), None))
            }
            _ => Ok((None, None)),
        };
        match open() {
            Ok((Some(entry), _)) => self.open_entry(opened, entry.into(), path),
            // The file would be copied under its other name.
            Ok((_, Some(_)))
                if self.job.policy.blocked.iter().any(|blocked| blocked.below(&path).is_some()) =>
            {
                let problem = format!(
                    "has a link, {}, on the way to a blocked path; block the real path",
                    quote(path.as_str())
                );
                bail!(unusable(&opened.share, problem))
            }
            Ok((_, Some(target))) => {
                self.place(opened, &path, Node::Link { target: target.to_string_lossy().into() }, io::empty())
            }
            // Another run may be writing to the share.
            Ok(_) | Err(rustix::io::Errno::NOENT) => Ok(()),
            Err(error) => Err(unreadable(opened, &path, error)),
        }
    }
}
