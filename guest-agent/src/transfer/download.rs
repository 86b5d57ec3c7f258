//! A download sends files to the host, such as those in the workspace that match a caller's patterns.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{Read, Take};
use std::os::fd::AsRawFd;
use std::path::Path;

use anyhow::Result;
use flashpan_protocol::{CHUNK_BYTES, CollectRequest, Frame, MAX_PATH, Reply, Stream, WorkspacePath};
use glob::{MatchOptions, Pattern};
use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use crate::connection::HostConnection;

/// One search looks at no more directory entries than this.
const MAX_SEARCHED_ENTRIES: usize = 200_000;

/// A `FileDownload` is a list of entries that is being sent on one channel.
#[derive(Debug)]
pub struct FileDownload {
    root: File,
    pending: std::vec::IntoIter<DownloadEntry>,
    /// What is left of the file that is being sent.
    current: Option<Take<File>>,
    /// Whether any entry was left out.
    truncated: bool,
}

/// A `DownloadEntry` is one message of a download, and the content that follows that message.
#[derive(Debug)]
pub struct DownloadEntry {
    pub header: Reply,
    pub content: Option<DownloadContent>,
}

/// A `DownloadContent` names a regular file to send.
#[derive(Debug)]
pub struct DownloadContent {
    /// The path from the download's root.
    pub path: String,
    /// No more than this is sent, even if the file has grown.
    pub size: u64,
}

impl FileDownload {
    /// Makes a download of entries below `root`. `truncated` says that some have been left out already.
    pub fn new(root: File, entries: Vec<DownloadEntry>, truncated: bool) -> FileDownload {
        FileDownload { root, pending: entries.into_iter(), current: None, truncated }
    }

    /// Makes a download of the regular files below `dir` that match the request and fit its limits.
    pub fn of_matches(dir: &Path, request: &CollectRequest) -> Result<FileDownload> {
        let patterns = request.patterns.iter().map(|text| Pattern::new(text)).collect::<Result<_, _>>()?;
        // Some of the matches may turn out to be too large, or not to be regular files.
        let mut search = PatternSearch { patterns, max_matches: 4 * request.max_files, ..Default::default() };
        search.descend(dir, "");

        let root = File::open(dir)?;
        let mut truncated = search.truncated;
        let mut entries = Vec::new();
        let mut bytes_left = request.max_bytes;
        for name in search.matches {
            let Some(RegularFile { size, .. }) = open_regular(&root, &name) else { continue };
            match WorkspacePath::new(&name) {
                Ok(path) if size <= bytes_left && entries.len() < request.max_files => {
                    bytes_left -= size;
                    let content = Some(DownloadContent { path: name, size });
                    entries.push(DownloadEntry { header: Reply::File { path }, content });
                }
                _ => truncated = true,
            }
        }
        Ok(FileDownload::new(root, entries, truncated))
    }

    /// Sends as much as the channel has room for, and returns whether everything has been sent.
    pub fn pump(&mut self, connection: &mut HostConnection, channel: u32) -> Result<bool> {
        while connection.has_room(channel) {
            if let Some(file) = &mut self.current {
                let mut bytes = Vec::new();
                match file.take(CHUNK_BYTES as u64).read_to_end(&mut bytes)? {
                    0 => self.current = None,
                    _ => connection.send(channel, &Frame::Data(Stream::Main, bytes)),
                }
            } else if let Some(entry) = self.pending.next() {
                if let Some(content) = entry.content {
                    let Some(opened) = open_regular(&self.root, &content.path) else {
                        self.truncated = true;
                        continue;
                    };
                    self.current = Some(opened.file.take(content.size));
                }
                connection.reply(channel, entry.header);
            } else {
                connection.reply(channel, Reply::Collected { truncated: self.truncated });
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// A `PatternSearch` walks the workspace in bounded time and memory, whatever the program left there.
#[derive(Default)]
struct PatternSearch {
    patterns: Vec<Pattern>,
    max_matches: usize,
    entries_seen: usize,
    /// The first `max_matches` matching paths, in sorted order.
    matches: BTreeSet<String>,
    truncated: bool,
}

impl PatternSearch {
    /// Searches `dir`, which is relative to `top` and is empty or ends with a slash.
    fn descend(&mut self, top: &Path, dir: &str) {
        let entries = match fs::read_dir(top.join(dir)) {
            Ok(entries) if dir.len() < MAX_PATH => entries,
            _ => {
                self.truncated = true;
                return;
            }
        };
        for entry in entries.flatten() {
            self.entries_seen += 1;
            if self.entries_seen > MAX_SEARCHED_ENTRIES {
                self.truncated = true;
                return;
            }
            let path = format!("{dir}{}", entry.file_name().display());
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                self.descend(top, &format!("{path}/"));
            } else if self.is_match(&path) {
                self.truncated |= entry.file_name().to_str().is_none();
                self.matches.insert(path);
                if self.matches.len() > self.max_matches {
                    self.matches.pop_last();
                    self.truncated = true;
                }
            }
        }
    }

    /// A pattern that is just a directory's name matches everything below that directory.
    fn is_match(&self, path: &str) -> bool {
        let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
        self.patterns.iter().any(|pattern| {
            pattern.matches_with(path, options)
                || path.strip_prefix(pattern.as_str()).is_some_and(|rest| rest.starts_with('/'))
        })
    }
}

struct RegularFile {
    file: File,
    size: u64,
}

/// Opens a regular file below `root`. The kernel refuses any link that leads out of `root`.
fn open_regular(root: &File, name: &str) -> Option<RegularFile> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC | OFlags::NOCTTY;
    let beneath = ResolveFlags::BENEATH | ResolveFlags::NO_MAGICLINKS;
    let file = File::from(match rustix::fs::openat2(root, name, flags, Mode::empty(), beneath) {
        // gVisor lacks the call. There the whole file system is the sandbox's, and no process is left
        // to race.
        Err(Errno::NOSYS) => {
            let root = fs::read_link(format!("/proc/self/fd/{}", root.as_raw_fd())).ok()?;
            let path = root.join(name).canonicalize().ok().filter(|path| path.starts_with(root))?;
            rustix::fs::open(path, flags, Mode::empty()).ok()?
        }
        opened => opened.ok()?,
    });
    let size = file.metadata().ok().filter(fs::Metadata::is_file)?.len();
    Some(RegularFile { file, size })
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    /// Returns the paths that would be sent, and whether any was left out.
    fn find(dir: &Path, pattern: &str, max_bytes: u64) -> (Vec<String>, bool) {
        let request = CollectRequest { patterns: vec![pattern.into()], max_files: 10, max_bytes };
        let download = FileDownload::of_matches(dir, &request).unwrap();
        (download.pending.map(|entry| entry.content.unwrap().path).collect(), download.truncated)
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
