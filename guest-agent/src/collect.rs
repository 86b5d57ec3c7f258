//! Sending back the workspace files that match a caller's patterns.

use std::fs::{self, File};
use std::io::{Read, Take};
use std::path::Path;

use anyhow::Result;
use flashpan_protocol::{CHUNK, Collect, Frame, Reply, Stream, WorkspacePath};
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
        let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
        let (mut names, mut truncated) = list(dir);
        names.retain(|name| patterns.iter().any(|pattern| pattern.matches_with(name, options)));
        names.sort();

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

/// Everything below `top` but directories, and whether something had to be passed over.
fn list(top: &Path) -> (Vec<String>, bool) {
    let (mut names, mut truncated, mut seen) = (Vec::new(), false, 0);
    let mut dirs = std::collections::VecDeque::from([String::new()]);
    while let Some(dir) = dirs.pop_front() {
        let Ok(entries) = fs::read_dir(top.join(&dir)) else {
            truncated = true;
            continue;
        };
        for entry in entries.flatten() {
            seen += 1;
            if seen > MAX_ENTRIES {
                return (names, true);
            }
            match entry.file_name().to_str() {
                Some(name) if entry.file_type().is_ok_and(|kind| kind.is_dir()) => {
                    dirs.push_back(format!("{dir}{name}/"));
                }
                Some(name) => names.push(format!("{dir}{name}")),
                None => truncated = true,
            }
        }
    }
    (names, truncated)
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
