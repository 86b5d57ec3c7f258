//! Watching a directory for changes.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io::Read;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use flashpan_protocol::resident::{Change, MAX_LISTED, Tell};
use flashpan_protocol::{Blame, Reply};
use rustix::event::{PollFd, PollFlags};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

use super::entry::Names;
use super::errand::Errand;
use crate::fault::Fault;
use crate::tree;

const KINDS: [(ReadFlags, Change); 6] = [
    (ReadFlags::CREATE, Change::Create),
    (ReadFlags::MOVED_TO, Change::Create),
    (ReadFlags::MODIFY, Change::Write),
    (ReadFlags::DELETE, Change::Remove),
    (ReadFlags::MOVED_FROM, Change::Rename),
    (ReadFlags::ATTRIB, Change::Chmod),
];

struct Watch<'a> {
    errand: &'a Errand,
    top: &'a Path,
    names: Option<&'a Names>,
    inotify: OwnedFd,
    dirs: HashMap<i32, PathBuf>,
}

fn too_many() -> Fault {
    Fault(Blame::Busy, "too many directories are watched; watch fewer".into())
}

/// Returns when the channel closes. With `names`, each change comes with its entry.
pub fn watch(errand: &Errand, top: &Path, recursive: bool, names: Option<&Names>) -> Result<()> {
    let inotify = inotify::init(CreateFlags::NONBLOCK).with_context(too_many)?;
    let mut watch = Watch { errand, top, names, inotify, dirs: HashMap::new() };
    // The slash has a link at the top followed.
    if recursive { watch.add_tree(&top.join(""), false) } else { watch.add(top) }?;
    errand.reply(&Reply::Started)?;
    loop {
        let mut watched = [PollFd::new(errand, PollFlags::IN), PollFd::new(&watch.inotify, PollFlags::IN)];
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, None))?;
        let is_asked = !watched[0].revents().is_empty();
        watch.pass_on(recursive)?;
        let mut mark = [0];
        if is_asked && { errand }.read(&mut mark)? == 0 {
            return Ok(());
        }
        is_asked.then(|| errand.tell(Tell::CaughtUp(mark[0]))).transpose()?;
    }
}

impl Watch<'_> {
    fn add(&mut self, dir: &Path) -> Result<()> {
        let wanted = KINDS.iter().fold(0, |bits, (flag, _)| bits | flag.bits());
        match inotify::add_watch(&self.inotify, dir, WatchFlags::from_bits_retain(wanted)) {
            Ok(number) => drop(self.dirs.insert(number, dir.to_owned())),
            Err(Errno::NOSPC) => return Err(too_many().into()),
            // It has gone again, or is closed.
            Err(_) => {}
        }
        Ok(())
    }

    /// What a new directory holds already was made before any watch could see it, and is reported as found.
    fn add_tree(&mut self, dir: &Path, is_new: bool) -> Result<()> {
        let mut outcome = Ok(());
        let _ = tree::walk(dir, 10 * MAX_LISTED, |path, found| {
            let mut visit = || {
                found.is_dir().then(|| self.add(path)).transpose()?;
                (is_new && path != dir).then(|| self.tell(path, Change::Create)).transpose()?;
                (is_new && found.is_file() && found.len() > 0)
                    .then(|| self.tell(path, Change::Write))
                    .transpose()
            };
            outcome = std::mem::replace(&mut outcome, Ok(())).and_then(|()| visit().map(drop));
        });
        outcome
    }

    fn tell(&self, path: &Path, kind: Change) -> Result<()> {
        let name = path.strip_prefix(self.top)?.to_string_lossy().into_owned();
        let is_there = !matches!(kind, Change::Remove | Change::Rename);
        let entry = self.names.filter(|_| is_there).and_then(|names| names.describe(path).ok());
        self.errand.tell(Tell::Change { name, kind, entry })
    }

    /// Only as many as the kernel queues, so that a flood does not keep a poll from its answer.
    fn pass_on(&mut self, recursive: bool) -> Result<()> {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut events = inotify::Reader::new(self.inotify.try_clone()?, &mut buffer);
        for count in 0.. {
            if count > 16384 && events.is_buffer_empty() {
                break;
            }
            let Ok(event) = events.next() else { break };
            let lost = "changes came faster than they were read, and some are lost; list the directory, and watch again";
            ensure!(!event.events().contains(ReadFlags::QUEUE_OVERFLOW), Fault(Blame::Busy, lost.into()));
            if event.events().contains(ReadFlags::IGNORED) {
                self.dirs.remove(&event.wd());
            }
            let kind = KINDS.iter().find(|(flag, _)| event.events().contains(*flag));
            let (Some(dir), Some(name), Some(&(_, kind))) =
                (self.dirs.get(&event.wd()), event.file_name(), kind)
            else {
                continue;
            };
            let path = dir.join(OsStr::from_bytes(name.to_bytes()));
            self.tell(&path, kind)?;
            if recursive && kind == Change::Create && event.events().contains(ReadFlags::ISDIR) {
                self.add_tree(&path, true)?;
            }
        }
        Ok(())
    }
}
