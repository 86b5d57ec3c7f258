//! Receiving a program's changes to a share. This writes to the disk, so it runs on a thread that may block.
//!
//! Nothing on the host is changed until all changes have arrived, and nothing that the agent says is trusted.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use flashpan_backend::agent::{AgentHandle, ChannelEvent};
use flashpan_host::output_dir::{OutputDir, StagedOutput, link_stays_inside};
use flashpan_protocol::{GuestPath, MAX_SHARED_ENTRIES, Reply, Request, ShareEntry};
use flashpan_types::policy::{Denial, Policy};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use tokio::runtime::Handle;

use super::commit::{self, StagedChange};
use super::opened::{OpenedShare, belongs_to};
use super::version::{ContentHasher, EntryVersion};

/// A page of zeroes becomes a hole.
const PAGE_BYTES: usize = 4096;

/// This many files are flushed to the disk one by one. For more, one flush of the file system is quicker.
const MAX_FILES_FLUSHED: usize = 64;

/// A `WriteBack` collects the changes to one share.
struct WriteBack<'a> {
    opened: &'a OpenedShare,
    policy: &'a Policy,
    request_files: &'a BTreeSet<GuestPath>,
    /// It is opened at the first change, so that a run which changes nothing touches nothing.
    output_dir: Option<OutputDir>,
    changes: Vec<StagedChange>,
    arriving: Option<ArrivingFile>,
    /// The host's disk may take this much more.
    bytes_left: u64,
    files_staged: usize,
    /// If the agent sends the whole share, these are the paths that were copied in and have not been seen since.
    unseen: BTreeSet<&'a GuestPath>,
    /// No change has been lost so far.
    is_complete: bool,
    denials: Vec<Denial>,
}

/// An `ArrivingFile` is a staged file whose content is on its way.
struct ArrivingFile {
    path: GuestPath,
    name: String,
    mode: u32,
    modified: Duration,
    staged: StagedOutput,
    file: File,
    hasher: ContentHasher,
    /// This much of it is not holes.
    stored_bytes: u64,
}

/// Receives the changes to a share, and makes those on the host that fit in `max_bytes`. Returns the conflicts, and the
/// changes that were not made.
pub fn receive(
    opened: &OpenedShare,
    agent: &AgentHandle,
    policy: &Policy,
    request_files: &BTreeSet<GuestPath>,
    max_bytes: u64,
) -> Result<Vec<Denial>> {
    let share = &opened.share.guest;
    let everything = opened.is_restored;
    let mut channel = agent.open(Request::CollectShareChanges { share: share.clone(), everything });
    let mut write_back = WriteBack {
        opened,
        policy,
        request_files,
        output_dir: None,
        changes: Vec::new(),
        arriving: None,
        bytes_left: max_bytes,
        files_staged: 0,
        unseen: if everything { opened.copied_in.keys().collect() } else { BTreeSet::new() },
        is_complete: true,
        denials: Vec::new(),
    };
    let mut entries = 0;
    loop {
        match Handle::current().block_on(channel.next())? {
            ChannelEvent::Reply(Reply::Changed { path, entry }) => {
                entries += 1;
                ensure!(entries <= 4 * MAX_SHARED_ENTRIES, "the agent sent more than a share can hold");
                path.relative_to(share).context("the agent sent a path outside the share")?;
                write_back.finish_file();
                write_back.begin_change(&path, entry);
            }
            ChannelEvent::Data(_, bytes) => write_back.add_content(&bytes),
            ChannelEvent::Reply(Reply::Collected { truncated }) => {
                write_back.finish_file();
                if truncated {
                    let why = "some changes were lost: too many entries, over 2 GiB of holes, or a path that is \
                               unreadable, too long or not UTF-8";
                    write_back.lose(share, why.into());
                }
                return Ok(write_back.commit());
            }
            ChannelEvent::Reply(_) => bail!("the agent answered out of turn"),
        }
    }
}

impl WriteBack<'_> {
    fn deny(&mut self, path: &GuestPath, reason: &str, message: String) {
        Denial::new("share", path.as_str(), reason, message).add_to(&mut self.denials);
    }

    /// Reports a change that cannot be kept. The others still are.
    fn lose(&mut self, path: &GuestPath, message: String) {
        self.is_complete = false;
        self.deny(path, "not_written", message);
    }

    fn begin_change(&mut self, path: &GuestPath, entry: Option<ShareEntry>) {
        let is_dir = matches!(entry, Some(ShareEntry::Dir { .. }));
        // A directory that has replaced a file, or the reverse, is a removal too.
        if self.opened.copied_in.get(path).is_some_and(|base| base.is_dir() == is_dir) {
            self.unseen.remove(path);
        }
        if let Err(error) = self.stage(path.clone(), entry) {
            self.lose(path, format!("this change could not be made on the host: {error}"));
        }
    }

    /// Checks one change, and prepares the file or link that it needs.
    fn stage(&mut self, path: GuestPath, entry: Option<ShareEntry>) -> io::Result<()> {
        let OpenedShare { share, top, real_path, copied_in, .. } = self.opened;
        let mut name = path.relative_to(&share.guest).unwrap_or_default().to_owned();
        let base = copied_in.get(&path);
        let is_dir = top.metadata()?.is_dir();
        // The share itself can be neither removed nor made into something else.
        let is_permitted = if is_dir {
            !name.is_empty()
        } else {
            name.is_empty() && matches!(entry, Some(ShareEntry::File { .. }))
        };
        if !is_permitted || !belongs_to(self.policy, share, &path) || (entry.is_none() && base.is_none()) {
            return Ok(());
        }
        // Where one of the request's files stood in for the host's, the host's stays as it was.
        if base.is_some() && self.request_files.contains(&path) {
            let message = "the code or one of `files` took this file's place in the sandbox; rename one";
            self.deny(&path, "not_written", message.into());
            return Ok(());
        }
        if !is_dir {
            let file_name = real_path.file_name().and_then(|name| name.to_str());
            name = file_name.ok_or(io::ErrorKind::InvalidFilename)?.into();
        }
        let version = match entry {
            Some(ShareEntry::File { mode, modified }) => {
                let mode = mode & 0o777;
                let (staged, file) = self.output_dir()?.stage_file(mode)?;
                let hasher = ContentHasher::default();
                self.arriving =
                    Some(ArrivingFile { path, name, mode, modified, staged, file, hasher, stored_bytes: 0 });
                return Ok(());
            }
            Some(ShareEntry::Link { target }) => Some(EntryVersion::Link { target }),
            Some(ShareEntry::Dir { mode }) => Some(EntryVersion::dir(mode)),
            None => None,
        };
        if version.as_ref() == base {
            return Ok(());
        }
        let staged = match &version {
            Some(EntryVersion::Link { target }) if !link_stays_inside(&name, target) => {
                let message = "a link that may lead out of the share is not written back";
                self.deny(&path, "link_leaves_share", message.into());
                return Ok(());
            }
            Some(EntryVersion::Link { target }) => Some(self.output_dir()?.stage_link(target)?),
            _ => self.output_dir().map(|_| None)?,
        };
        self.changes.push(StagedChange { path, name, version, staged });
        Ok(())
    }

    /// Returns the directory that is written to, which for a share of one file is that file's directory.
    fn output_dir(&mut self) -> io::Result<&mut OutputDir> {
        let OpenedShare { top, real_path, .. } = self.opened;
        Ok(match &mut self.output_dir {
            Some(output_dir) => output_dir,
            vacant if top.metadata()?.is_dir() => vacant.insert(OutputDir::new(top.try_clone()?.into())?),
            vacant => {
                let parent = real_path.parent().unwrap_or(real_path);
                let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
                let dir = rustix::fs::openat2(CWD, parent, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?;
                vacant.insert(OutputDir::new(dir)?)
            }
        })
    }

    fn add_content(&mut self, bytes: &[u8]) {
        let Some(mut arriving) = self.arriving.take() else { return };
        match arriving.append(bytes, self.bytes_left) {
            Ok(()) => self.arriving = Some(arriving),
            Err(error) => self.lose(&arriving.path, format!("it could not be written on the host: {error}")),
        }
    }

    /// Adds the file that has arrived to the changes, unless it is just as it was copied in.
    fn finish_file(&mut self) {
        let Some(ArrivingFile { path, name, mode, modified, staged, file, hasher, stored_bytes }) =
            self.arriving.take()
        else {
            return;
        };
        let version = EntryVersion::File { mode, modified, content: hasher.finish() };
        if self.opened.copied_in.get(&path) == Some(&version) {
            return;
        }
        self.files_staged += 1;
        // The content must be on the disk before it replaces anything, or a power cut could lose both versions.
        let flush = || if self.files_staged <= MAX_FILES_FLUSHED { file.sync_data() } else { Ok(()) };
        if let Err(error) = file.set_len(version.size()).and_then(|()| flush()) {
            return self.lose(&path, format!("it could not be written on the host: {error}"));
        }
        self.bytes_left -= stored_bytes;
        self.changes.push(StagedChange { path, name, version: Some(version), staged: Some(staged) });
    }

    /// Makes the changes on the host, and returns all that there is to report.
    fn commit(mut self) -> Vec<Denial> {
        // What the agent has left out must not be taken for removed.
        if self.is_complete {
            let received = self.changes.len();
            for path in std::mem::take(&mut self.unseen).into_iter().rev() {
                self.begin_change(path, None);
            }
            // Removals come first, as they do from the agent.
            self.changes.rotate_left(received);
        }
        let Some(output_dir) = self.output_dir.take() else { return self.denials };
        let changes = std::mem::take(&mut self.changes);
        if self.files_staged > MAX_FILES_FLUSHED
            && let Err(error) = rustix::fs::syncfs(&self.opened.top)
        {
            self.lose(&self.opened.share.guest, format!("no change was written back: {error}"));
            return self.denials;
        }
        commit::make_changes(self.opened, &output_dir, changes, self.is_complete, &mut self.denials);
        self.denials
    }
}

impl ArrivingFile {
    /// Writes the next bytes, with holes for zeroes. It fails if the file would take more than `max_bytes` of disk.
    fn append(&mut self, bytes: &[u8], max_bytes: u64) -> io::Result<()> {
        // Zeroes that straddle two pages save no room. Were they free, an agent could fill a page for each byte counted.
        let is_aligned = self.hasher.size.is_multiple_of(PAGE_BYTES as u64);
        let holes: Vec<_> =
            bytes.chunks(PAGE_BYTES).map(|page| is_aligned && page == [0; PAGE_BYTES]).collect();
        let mut start = 0;
        for pages in holes.chunk_by(bool::eq) {
            let end = bytes.len().min(start + pages.len() * PAGE_BYTES);
            let is_hole = pages[0];
            if !is_hole {
                self.stored_bytes += (end - start) as u64;
                // Hard links take no room in the sandbox, but would here.
                if self.stored_bytes > max_bytes {
                    return Err(io::Error::other("the changes add up to more than `limits.disk_mib`"));
                }
                self.file.write_all_at(&bytes[start..end], self.hasher.size + start as u64)?;
            }
            start = end;
        }
        self.hasher.add(bytes);
        Ok(())
    }
}
