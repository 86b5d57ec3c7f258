//! Sending files back, and finding those in the workspace that match a caller's patterns.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{Read, Take};
use std::os::fd::AsRawFd;
use std::path::Path;

use anyhow::Result;
use flashpan_protocol::{CHUNK, Collect, Frame, MAX_PATH, Reply, Stream, WorkspacePath};
use glob::{MatchOptions, Pattern};
use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use crate::link::Link;

/// The most directory entries that one search looks at.
const MAX_ENTRIES: usize = 200_000;

#[derive(Debug)]
pub struct Collection {
    root: File,
    waiting: std::vec::IntoIter<Item>,
    sending: Option<Take<File>>,
    truncated: bool,
}

#[derive(Debug)]
pub struct Item {
    pub heading: Reply,
    /// The file that follows it, by its name below the root, and its size.
    pub content: Option<(String, u64)>,
}

impl Collection {
    pub fn new(root: File, items: Vec<Item>, truncated: bool) -> Collection {
        Collection { root, waiting: items.into_iter(), sending: None, truncated }
    }

    pub fn find(dir: &Path, request: &Collect) -> Result<Collection> {
        let patterns: Vec<_> =
            request.patterns.iter().map(|text| Pattern::new(text)).collect::<Result<_, _>>()?;
        // Some of the matches may turn out too large, or no files.
        let mut search = Search { patterns, keep: 4 * request.max_files, ..Search::default() };
        search.descend(dir, "");
        let Search { matches: names, mut truncated, .. } = search;

        let root = File::open(dir)?;
        let (mut chosen, mut room) = (Vec::new(), request.max_bytes);
        for name in names {
            let Some((_, size)) = open_regular(&root, &name) else { continue };
            match WorkspacePath::new(&name) {
                Ok(path) if size <= room && chosen.len() < request.max_files => {
                    room -= size;
                    chosen.push(Item { heading: Reply::File { path }, content: Some((name, size)) });
                }
                _ => truncated = true,
            }
        }
        Ok(Collection::new(root, chosen, truncated))
    }

    /// Sends as much as the channel has room for. Returns whether all has gone.
    pub fn pump(&mut self, link: &mut Link, channel: u32) -> Result<bool> {
        while link.has_room(channel) {
            if let Some(file) = &mut self.sending {
                let mut bytes = Vec::new();
                match file.take(CHUNK as u64).read_to_end(&mut bytes)? {
                    0 => self.sending = None,
                    _ => link.send(channel, &Frame::Data(Stream::Main, bytes)),
                }
            } else if let Some(Item { heading, content }) = self.waiting.next() {
                if let Some((name, size)) = content {
                    let Some((file, _)) = open_regular(&self.root, &name) else {
                        self.truncated = true;
                        continue;
                    };
                    self.sending = Some(file.take(size));
                }
                link.reply(channel, heading);
            } else {
                link.reply(channel, Reply::Collected { truncated: self.truncated });
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// A walk of the workspace in bounded time and memory, whatever the program left there.
#[derive(Default)]
struct Search {
    patterns: Vec<Pattern>,
    keep: usize,
    seen: usize,
    /// The first `keep` in order.
    matches: BTreeSet<String>,
    truncated: bool,
}

impl Search {
    fn descend(&mut self, top: &Path, dir: &str) {
        let entries = fs::read_dir(top.join(dir)).ok().filter(|_| dir.len() < MAX_PATH);
        self.truncated |= entries.is_none();
        for entry in entries.into_iter().flatten().flatten() {
            self.seen += 1;
            if self.seen > MAX_ENTRIES {
                self.truncated = true;
                return;
            }
            let path = format!("{dir}{}", entry.file_name().display());
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                self.descend(top, &format!("{path}/"));
            } else if self.wants(&path) {
                self.truncated |= entry.file_name().to_str().is_none();
                self.matches.insert(path);
                self.truncated |= self.matches.len() > self.keep && self.matches.pop_last().is_some();
            }
        }
    }

    /// A pattern that is just a directory's name takes everything below it.
    fn wants(&self, path: &str) -> bool {
        let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
        self.patterns.iter().any(|pattern| {
            pattern.matches_with(path, options)
                || path.strip_prefix(pattern.as_str()).is_some_and(|rest| rest.starts_with('/'))
        })
    }
}

/// The file and its size. The kernel refuses any link that leads out of `root`.
fn open_regular(root: &File, name: &str) -> Option<(File, u64)> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC | OFlags::NOCTTY;
    let within = ResolveFlags::BENEATH | ResolveFlags::NO_MAGICLINKS;
    let file = File::from(match rustix::fs::openat2(root, name, flags, Mode::empty(), within) {
        // gVisor lacks the call. There the whole file system is the sandbox's, and no process is left to race.
        Err(Errno::NOSYS) => {
            let root = fs::read_link(format!("/proc/self/fd/{}", root.as_raw_fd())).ok()?;
            let path = root.join(name).canonicalize().ok().filter(|path| path.starts_with(root))?;
            rustix::fs::open(path, flags, Mode::empty()).ok()?
        }
        opened => opened.ok()?,
    });
    let size = file.metadata().ok().filter(fs::Metadata::is_file)?.len();
    Some((file, size))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    fn find(dir: &Path, pattern: &str, max_bytes: u64) -> (Vec<String>, bool) {
        let request = Collect { patterns: vec![pattern.into()], max_files: 10, max_bytes };
        let found = Collection::find(dir, &request).unwrap();
        (found.waiting.map(|item| item.content.unwrap().0).collect(), found.truncated)
    }

    #[test]
    fn only_links_that_stay_inside_are_followed() {
        let outer = tempfile::tempdir().unwrap();
        let inner = outer.path().join("workspace");
        fs::create_dir(&inner).unwrap();
        fs::write(outer.path().join("canary"), "x").unwrap();
        fs::write(inner.join("file"), "x").unwrap();
        symlink("file", inner.join("inside")).unwrap();
        symlink("../canary", inner.join("relative")).unwrap();
        symlink(outer.path().join("canary"), inner.join("absolute")).unwrap();
        symlink("..", inner.join("up")).unwrap();

        assert_eq!(fs::read(inner.join("relative")).unwrap(), b"x");
        assert_eq!(find(&inner, "**/*", 100), (vec!["file".into(), "inside".into()], false));
    }

    #[test]
    fn a_file_that_does_not_fit_is_left_out_and_reported() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("big"), [0; 11]).unwrap();
        fs::write(dir.path().join("small"), [0; 10]).unwrap();
        assert_eq!(find(dir.path(), "*", 10), (vec!["small".into()], true));
    }
}
