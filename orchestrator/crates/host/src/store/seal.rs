//! Noticing that a cached file has been cut short, removed or written to. Reading each in full would cost more than
//! the restore that it is for.

use std::collections::BTreeMap;
use std::fs::{self, Metadata};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};

const SEAL: &str = "seal.json";

#[derive(Debug, Serialize, Deserialize)]
struct Mark {
    bytes: u64,
    inode: u64,
    modified: (i64, i64),
}

impl Mark {
    fn of(file: &Metadata) -> Mark {
        Mark { bytes: file.len(), inode: file.ino(), modified: (file.mtime(), file.mtime_nsec()) }
    }

    /// A copy of the cache has times of its own.
    fn admits(&self, now: &Mark) -> bool {
        self.bytes == now.bytes && (self.inode != now.inode || self.modified == now.modified)
    }
}

/// Covers the files in `dir` itself.
pub fn write(dir: &Path) -> Result<()> {
    let mut marks = BTreeMap::new();
    for entry in fs::read_dir(dir)? {
        let (name, file) = entry.and_then(|entry| Ok((entry.file_name(), entry.metadata()?)))?;
        marks.extend(name.into_string().ok().filter(|_| file.is_file()).map(|name| (name, Mark::of(&file))));
    }
    Ok(fs::write(dir.join(SEAL), serde_json::to_vec(&marks)?)?)
}

/// What is wrong, if anything is known to be. A seal that cannot be read just now proves nothing.
pub fn damage(dir: &Path) -> Option<String> {
    let Ok(marks) = serde_json::from_slice::<BTreeMap<String, Mark>>(&fs::read(dir.join(SEAL)).ok()?) else {
        return Some(SEAL.into());
    };
    let is_broken = |(name, mark): &(String, Mark)| match fs::metadata(dir.join(name)) {
        Ok(file) => !mark.admits(&Mark::of(&file)),
        Err(error) => error.kind() == ErrorKind::NotFound,
    };
    marks.into_iter().find(is_broken).map(|(name, _)| name)
}
