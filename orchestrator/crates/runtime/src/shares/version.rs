//! The versions of a share's entries, and the three-way merge that decides what a change does to the host.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use flashpan_protocol::CHUNK_BYTES;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// An `EntryVersion` is what one path of a share holds at one moment.
///
/// A file is known by its content, since times and inode numbers change where nothing else has, and the reverse.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EntryVersion {
    Dir {
        mode: u32,
    },
    File {
        mode: u32,
        modified: Duration,
        content: Content,
    },
    Link {
        target: String,
    },
    /// The host has a pipe, a socket, a device or something that cannot be read.
    Other,
}

/// A `Content` identifies a file's bytes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Content {
    pub size: u64,
    sha256: String,
}

/// A `ContentHasher` makes a [`Content`] of bytes that arrive in pieces.
#[derive(Debug, Default)]
pub struct ContentHasher {
    pub size: u64,
    hasher: Sha256,
}

impl ContentHasher {
    /// Adds the next bytes.
    pub fn add(&mut self, bytes: &[u8]) {
        self.size += bytes.len() as u64;
        self.hasher.update(bytes);
    }

    /// Returns the identity of all that was added.
    pub fn finish(self) -> Content {
        Content { size: self.size, sha256: hex::encode(self.hasher.finalize()) }
    }
}

impl EntryVersion {
    /// Returns the version of a directory. In a sandbox its owner always has every right, so those bits do not count.
    pub fn dir(mode: u32) -> EntryVersion {
        EntryVersion::Dir { mode: mode & 0o777 | 0o700 }
    }

    /// Reads the version of an open file or directory. A file of over `max_size` bytes is not read to its end, which
    /// is enough to tell it from any of that size.
    pub fn read(entry: &File, max_size: u64) -> io::Result<EntryVersion> {
        let metadata = entry.metadata()?;
        if metadata.is_dir() {
            return Ok(EntryVersion::dir(metadata.mode()));
        }
        let mut hasher = ContentHasher::default();
        let mut rest = entry.take(max_size + 1);
        let mut buffer = vec![0; CHUNK_BYTES];
        while let length @ 1.. = rest.read(&mut buffer)? {
            hasher.add(&buffer[..length]);
        }
        Ok(EntryVersion::File {
            mode: metadata.mode() & 0o777,
            modified: Duration::ZERO,
            content: hasher.finish(),
        })
    }

    /// Returns a file's size, and 0 for anything else.
    pub fn size(&self) -> u64 {
        if let EntryVersion::File { content, .. } = self { content.size } else { 0 }
    }

    /// Returns whether this is a directory.
    pub fn is_dir(&self) -> bool {
        matches!(self, EntryVersion::Dir { .. })
    }

    fn file(&self) -> Option<(u32, &Content)> {
        if let EntryVersion::File { mode, content, .. } = self { Some((*mode, content)) } else { None }
    }
}

/// A `Merge` says what becomes of one change.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Merge {
    /// The host's version stays, and the sandbox has nothing to add to it.
    KeepHost,
    TakeSandbox,
    /// The sandbox has changed a file's content, and the host has changed its mode to this.
    TakeSandboxWithMode(u32),
    /// Each side has changed the path in its own way.
    Conflict,
}

/// Returns whether two versions differ in nothing but their times.
fn is_same(first: Option<&EntryVersion>, second: Option<&EntryVersion>) -> bool {
    first == second
        || first
            .and_then(EntryVersion::file)
            .is_some_and(|file| Some(file) == second.and_then(EntryVersion::file))
}

/// Merges the `host`'s and the `sandbox`'s versions of a path, which was `base` when it was copied in. `None` means
/// that there is nothing at the path.
pub fn merge(
    base: Option<&EntryVersion>,
    host: Option<&EntryVersion>,
    sandbox: Option<&EntryVersion>,
) -> Merge {
    let is_dir = |version: Option<&EntryVersion>| version.is_some_and(EntryVersion::is_dir);
    if is_same(host, base) {
        return Merge::TakeSandbox;
    }
    if is_same(sandbox, base) || is_same(sandbox, host) {
        return Merge::KeepHost;
    }
    // A directory's entries are merged one by one. Its mode is all that is decided here, and is no work to lose.
    if is_dir(sandbox) && (is_dir(host) || (is_dir(base) && host.is_none())) {
        return Merge::KeepHost;
    }
    if sandbox.is_none() && is_dir(base) && is_dir(host) {
        return Merge::TakeSandbox;
    }
    match [base, host, sandbox].map(|version| version.and_then(EntryVersion::file)) {
        [Some((base_mode, base)), Some((host_mode, host)), Some((sandbox_mode, _))]
            if host == base && (sandbox_mode == base_mode || sandbox_mode == host_mode) =>
        {
            Merge::TakeSandboxWithMode(host_mode)
        }
        _ => Merge::Conflict,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_version_keeps_its_form() {
        let json = r#"[{"dir":{"mode":493}},{"file":{"mode":420,"modified":{"secs":1,"nanos":2},"content":{"size":3,"sha256":"ab"}}},{"link":{"target":"a"}}]"#;
        let versions: Vec<EntryVersion> = serde_json::from_str(json).unwrap();
        assert_eq!(serde_json::to_string(&versions).unwrap(), json);
    }
}
