//! Detects that a cached file has been cut short, removed or written to, from the metadata in its entry's `seal.json`.
//!
//! Reading each file in full would cost more than the restore that the file is for.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Result;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

const SEAL: &str = "seal.json";

/// A `FileStamp` is a file's metadata at the time that its entry was committed.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct FileStamp {
    bytes: u64,
    inode: u64,
    /// These are the seconds and nanoseconds of the modification time.
    modified: (i64, i64),
}

impl FileStamp {
    fn of(file: &Metadata) -> FileStamp {
        FileStamp { bytes: file.len(), inode: file.ino(), modified: (file.mtime(), file.mtime_nsec()) }
    }

    /// Returns whether the file seems unchanged. A copy of the cache has other inodes and times, so there only the size
    /// counts.
    fn matches(&self, now: &FileStamp) -> bool {
        self.bytes == now.bytes && (self.inode != now.inode || self.modified == now.modified)
    }
}

/// Records the metadata of the files that are directly in `dir`.
pub fn write(dir: &Path) -> Result<()> {
    let mut stamps = BTreeMap::new();
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        let metadata = entry.metadata()?;
        if metadata.is_file()
            && let Ok(name) = entry.file_name().into_string()
        {
            stamps.insert(name, FileStamp::of(&metadata));
        }
    }
    Ok(fs::write(dir.join(SEAL), serde_json::to_vec(&stamps)?)?)
}

/// Empties the seal of the open directory `dir`, which works on a full disk too.
pub fn void(dir: &File) -> Result<()> {
    match rustix::fs::openat(dir, SEAL, OFlags::WRONLY | OFlags::TRUNC | OFlags::CLOEXEC, Mode::empty()) {
        Ok(_) | Err(Errno::NOENT) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// Returns the name of a file that is known to be damaged. A seal that cannot be read just now proves nothing.
pub fn find_damaged_file(dir: &Path) -> Option<String> {
    let Ok(stamps) = serde_json::from_slice::<BTreeMap<String, FileStamp>>(&fs::read(dir.join(SEAL)).ok()?)
    else {
        return Some(SEAL.into());
    };
    let is_broken = |(name, stamp): &(String, FileStamp)| match fs::metadata(dir.join(name)) {
        Ok(file) => !stamp.matches(&FileStamp::of(&file)),
        Err(error) => error.kind() == ErrorKind::NotFound,
    };
    stamps.into_iter().find(is_broken).map(|(name, _)| name)
}
