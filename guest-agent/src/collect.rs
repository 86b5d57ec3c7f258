//! Sending back the workspace files that match a caller's patterns.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{Read, Take};
use std::path::Path;

use anyhow::Result;
use flashpan_protocol::{CHUNK, Collect, Frame, MAX_PATH, Reply, Stream, WorkspacePath};
use glob::{MatchOptions, Pattern};
use rustix::fs::{Mode, OFlags, ResolveFlags};

use crate::link::Link;

/// The most directory entries that one search looks at.
const MAX_ENTRIES: usize = 200_000;

#[derive(Debug)]
pub struct Collection {
    root: File,
    waiting: std::vec::IntoIter<(WorkspacePath, u64)>,
    sending: Option<Take<File>>,
    truncated: bool,
}

impl Collection {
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
                    chosen.push((path, size));
                }
                _ => truncated = true,
            }
        }
        Ok(Collection { root, waiting: chosen.into_iter(), sending: None, truncated })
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
            } else if let Some((path, size)) = self.waiting.next() {
                if let Some((file, _)) = open_regular(&self.root, path.as_str()) {
                    self.sending = Some(file.take(size));
                    link.reply(channel, Reply::File { path });
                }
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
    let file = File::from(rustix::fs::openat2(root, name, flags, Mode::empty(), within).ok()?);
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
        (found.waiting.map(|(path, _)| path.as_str().to_owned()).collect(), found.truncated)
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
