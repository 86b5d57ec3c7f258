//! A file worker watches a directory with inotify, and sends the host each change.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::fs::Metadata;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use flashpan_protocol::long_lived::{FileChangeKind, LongLivedReply, MAX_LISTED_ENTRIES};
use flashpan_protocol::{FailureKind, Reply};
use rustix::event::{PollFd, PollFlags};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

use super::file_entry::AccountNames;
use super::file_worker::WorkerChannel;
use crate::error::GuestError;
use crate::sys::files::{self, StagedName};

/// These are the inotify events that are watched for, each with the change that it is reported as.
const EVENT_KINDS: [(ReadFlags, FileChangeKind); 6] = [
    (ReadFlags::CREATE, FileChangeKind::Create),
    (ReadFlags::MOVED_TO, FileChangeKind::Create),
    (ReadFlags::MODIFY, FileChangeKind::Write),
    (ReadFlags::DELETE, FileChangeKind::Remove),
    (ReadFlags::MOVED_FROM, FileChangeKind::Rename),
    (ReadFlags::ATTRIB, FileChangeKind::Chmod),
];

/// By default the kernel queues this many events.
const KERNEL_QUEUE_LENGTH: usize = 16384;

/// A `WatchOptions` says how much a watch reports.
#[derive(Debug, Clone, Copy)]
pub struct WatchOptions<'a> {
    /// Whether the directories below the top one are watched too.
    pub recursive: bool,
    /// If this is set, each change comes with its file's entry.
    pub entry_names: Option<&'a AccountNames>,
}

/// Reports the changes in `top` until the channel closes.
///
/// When the host sends a byte, the byte comes back after every change that happened before it.
pub fn watch(channel: &WorkerChannel, top: &Path, options: WatchOptions<'_>) -> Result<()> {
    let inotify = inotify::init(CreateFlags::NONBLOCK).with_context(too_many_watches)?;
    let mut watcher =
        DirWatcher { channel, top, options, inotify, dirs: HashMap::new(), replacing: HashSet::new() };
    if options.recursive {
        // With a trailing slash, a link at the top is followed.
        watcher.add_tree(&top.join(""), TreeAge::Existing)?;
    } else {
        watcher.add_dir(top)?;
    }
    channel.reply(&Reply::Started)?;
    loop {
        let mut polled = [PollFd::new(channel, PollFlags::IN), PollFd::new(&watcher.inotify, PollFlags::IN)];
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut polled, None))?;
        let host_has_sent = !polled[0].revents().is_empty();
        watcher.report_queued_events()?;
        if host_has_sent {
            let Some(markers) = channel.receive()? else { return Ok(()) };
            for marker in markers {
                channel.reply_long_lived(LongLivedReply::CaughtUp(marker))?;
            }
        }
    }
}

/// Returns whether a change is to a file that has no name yet, such as an upload. Inotify calls that `#INODE`.
fn is_unnamed(path: &Path, kind: FileChangeKind) -> bool {
    let inode = path.file_name().and_then(OsStr::to_str).and_then(|name| name.strip_prefix('#'));
    matches!(kind, FileChangeKind::Write | FileChangeKind::Chmod)
        && inode.is_some_and(|inode| inode.parse::<u64>().is_ok())
        && path.symlink_metadata().is_err()
}

fn too_many_watches() -> GuestError {
    GuestError::new(FailureKind::Busy, "too many directories are watched; watch fewer")
}

struct DirWatcher<'a> {
    channel: &'a WorkerChannel,
    top: &'a Path,
    options: WatchOptions<'a>,
    inotify: OwnedFd,
    /// The watched directories, by inotify's watch descriptor.
    dirs: HashMap<i32, PathBuf>,
    /// These are the cookies of the renames by which uploads are replacing files. To the caller those are writes.
    replacing: HashSet<u32>,
}

/// A `TreeAge` says whether a directory was there when the watch began.
#[derive(Clone, Copy, PartialEq, Eq)]
enum TreeAge {
    Existing,
    /// What a new directory holds already was made before any watch could see it, and is reported as found.
    New,
}

impl DirWatcher<'_> {
    fn add_dir(&mut self, dir: &Path) -> Result<()> {
        let events = EVENT_KINDS.iter().fold(0, |bits, (flag, _)| bits | flag.bits());
        match inotify::add_watch(&self.inotify, dir, WatchFlags::from_bits_retain(events)) {
            Ok(descriptor) => {
                self.dirs.insert(descriptor, dir.to_owned());
            }
            Err(Errno::NOSPC) => bail!(too_many_watches()),
            // The directory has gone again, or is closed to this user.
            Err(_) => {}
        }
        Ok(())
    }

    fn add_tree(&mut self, root: &Path, age: TreeAge) -> Result<()> {
        let mut outcome = Ok(());
        // What cannot be read is left unwatched.
        let _ = files::walk(root, 10 * MAX_LISTED_ENTRIES, |path, metadata| {
            if outcome.is_ok() {
                outcome = self.add_tree_entry(root, age, path, metadata);
            }
        });
        outcome
    }

    fn add_tree_entry(&mut self, root: &Path, age: TreeAge, path: &Path, metadata: &Metadata) -> Result<()> {
        if metadata.is_dir() {
            self.add_dir(path)?;
        }
        if age == TreeAge::New && StagedName::of(path).is_none() {
            if path != root {
                self.report(path, FileChangeKind::Create)?;
            }
            if metadata.is_file() && metadata.len() > 0 {
                self.report(path, FileChangeKind::Write)?;
            }
        }
        Ok(())
    }

    fn report(&self, path: &Path, kind: FileChangeKind) -> Result<()> {
        let name = path.strip_prefix(self.top)?.to_string_lossy().into_owned();
        let entry = match kind {
            FileChangeKind::Remove | FileChangeKind::Rename => None,
            _ => self.options.entry_names.and_then(|names| names.describe(path).ok()),
        };
        self.channel.reply_long_lived(LongLivedReply::Change { name, kind, entry })
    }

    /// Reports no more events than the kernel queues, so that a flood cannot keep the host's byte unanswered.
    fn report_queued_events(&mut self) -> Result<()> {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut events = inotify::Reader::new(self.inotify.try_clone()?, &mut buffer);
        for count in 0.. {
            if count > KERNEL_QUEUE_LENGTH && events.is_buffer_empty() {
                break;
            }
            let Ok(event) = events.next() else { break };
            self.handle_event(&event)?;
        }
        Ok(())
    }

    fn handle_event(&mut self, event: &inotify::Event<'_>) -> Result<()> {
        let flags = event.events();
        if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
            let message = "changes came faster than they were read, and some are lost; list the directory, and watch again";
            bail!(GuestError::new(FailureKind::Busy, message));
        }
        if flags.contains(ReadFlags::IGNORED) {
            self.dirs.remove(&event.wd());
        }
        let Some(dir) = self.dirs.get(&event.wd()) else { return Ok(()) };
        let Some(name) = event.file_name() else { return Ok(()) };
        let Some(&(_, kind)) = EVENT_KINDS.iter().find(|(flag, _)| flags.contains(*flag)) else {
            return Ok(());
        };
        let path = dir.join(OsStr::from_bytes(name.to_bytes()));
        if let Some(staged) = StagedName::of(&path) {
            if staged == StagedName::Replacement && kind == FileChangeKind::Rename {
                self.replacing.insert(event.cookie());
            }
            return Ok(());
        }
        if is_unnamed(&path, kind)
            || (flags.contains(ReadFlags::MOVED_TO) && self.replacing.remove(&event.cookie()))
        {
            return Ok(());
        }
        self.report(&path, kind)?;
        if self.options.recursive && kind == FileChangeKind::Create && flags.contains(ReadFlags::ISDIR) {
            self.add_tree(&path, TreeAge::New)?;
        }
        Ok(())
    }
}
