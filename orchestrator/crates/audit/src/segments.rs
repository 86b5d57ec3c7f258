//! The log's files. Each is named for the number of its first record.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::record::sha256_hex;

/// This limit is above the size of any record that a request can lead to.
pub const MAX_RECORD_BYTES: u64 = 4 << 20;

/// A `Segment` is one of the log's files.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Segment {
    /// This is the number of the file's first record.
    pub first_seq: u64,
    pub path: PathBuf,
}

/// A `LastLine` is the last complete line of a file. It is empty if the file has no complete line.
#[derive(Debug, Default)]
pub struct LastLine {
    /// This is the line without its newline.
    pub line: Vec<u8>,
    /// This is the offset just past that newline.
    pub end: u64,
}

/// A `RecordPlace` says where a record is in the log, or would have been.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RecordPlace {
    /// This is the number in the file's name.
    pub file: u64,
    pub offset: u64,
    /// This is the hash of the record's line, without its newline.
    pub sha256: String,
}

impl RecordPlace {
    /// Returns whether the log in `dir` has that very record, whole, in this place. A pruned file is taken to have had it.
    pub fn is_written(&self, dir: &Path) -> io::Result<bool> {
        let mut file = match File::open(path(dir, self.file)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(true),
            file => file?,
        };
        file.seek(SeekFrom::Start(self.offset))?;
        let line = lines(file).next().transpose()?.unwrap_or_default();
        Ok(line.strip_suffix(b"\n").is_some_and(|line| sha256_hex(line) == self.sha256))
    }
}

/// A `Match` says which record a search returns if several fit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Match {
    First,
    Last,
}

/// Returns the path of the file whose first record has this number.
pub fn path(dir: &Path, first_seq: u64) -> PathBuf {
    dir.join(format!("{first_seq:016}.jsonl"))
}

/// Returns the log's files, oldest first.
pub fn list(dir: &Path) -> Result<Vec<Segment>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(dir).with_context(|| format!("reading {}", dir.display()))? {
        let path = entry?.path();
        let number = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".jsonl")?.parse().ok());
        if let Some(first_seq) = number {
            found.push(Segment { first_seq, path });
        }
    }
    found.sort();
    Ok(found)
}

/// Returns the lines of a file, each with its newline if it has one. A line over the limit comes in pieces.
pub fn lines(file: impl Read) -> impl Iterator<Item = io::Result<Vec<u8>>> {
    let mut reader = BufReader::with_capacity(64 << 10, file);
    std::iter::from_fn(move || {
        let mut line = Vec::new();
        match reader.by_ref().take(MAX_RECORD_BYTES).read_until(b'\n', &mut line) {
            Ok(0) => None,
            Ok(_) => Some(Ok(line)),
            Err(error) => Some(Err(error)),
        }
    })
}

/// Returns the last complete line of a file.
pub fn last_line(file: &File) -> io::Result<LastLine> {
    let size = file.metadata()?.len();
    // A short tail nearly always holds the line.
    for tail_bytes in [16 << 10, 2 * MAX_RECORD_BYTES] {
        let start = size.saturating_sub(tail_bytes);
        let mut tail = vec![0; usize::try_from(size - start).map_err(io::Error::other)?];
        file.read_exact_at(&mut tail, start)?;
        let mut newlines = memchr::memrchr_iter(b'\n', &tail);
        let line_end = newlines.next();
        let line_start = newlines.next().map(|newline| newline + 1).or((start == 0).then_some(0));
        match (line_start, line_end) {
            (Some(from), Some(to)) => {
                return Ok(LastLine { line: tail[from..to].into(), end: start + to as u64 + 1 });
            }
            (Some(_), None) => return Ok(LastLine::default()),
            _ => {}
        }
    }
    Err(io::Error::other("its last line is too long to be a record"))
}

/// Returns a record in the files at `paths` that has all of `fields`, each a name and a plain string. It skips files that
/// were last written well before the id among them was `made`.
pub fn find_record(
    paths: Vec<PathBuf>,
    fields: &[(&str, &str)],
    made: SystemTime,
    wanted: Match,
) -> Result<Option<String>> {
    // Inside a string the quotes would be escaped, so only the field itself matches.
    let needles: Vec<_> = fields.iter().map(|(name, value)| format!("\"{name}\":\"{value}\"")).collect();
    let finders: Vec<_> = needles.iter().map(memchr::memmem::Finder::new).collect();
    let mut found = None;
    for path in paths {
        // The file may have been pruned since.
        let Ok(file) = File::open(path) else { continue };
        let last_written = file.metadata()?.modified()?;
        if last_written + Duration::from_secs(60) < made {
            continue;
        }
        for line in lines(file) {
            let line = line?;
            if line.ends_with(b"\n") && finders.iter().all(|finder| finder.find(&line).is_some()) {
                found = Some(String::from_utf8(line)?);
                if wanted == Match::First {
                    return Ok(found);
                }
            }
        }
    }
    Ok(found)
}
