//! The log's files. Each is named for the number of its first record.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};

/// Above any record that a request can lead to.
pub const MAX_RECORD: u64 = 4 << 20;

pub fn path(dir: &Path, first: u64) -> PathBuf {
    dir.join(format!("{first:016}.jsonl"))
}

/// Oldest first, each with its number.
pub fn list(dir: &Path) -> Result<Vec<(u64, PathBuf)>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(dir).with_context(|| format!("reading {}", dir.display()))? {
        let path = entry?.path();
        let first = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".jsonl")?.parse().ok());
        found.extend(first.map(|first| (first, path)));
    }
    found.sort();
    Ok(found)
}

/// Each with its end, if it has one. A line over the limit comes in pieces.
pub fn lines(file: impl Read) -> impl Iterator<Item = io::Result<Vec<u8>>> {
    let mut reader = BufReader::with_capacity(64 << 10, file);
    std::iter::from_fn(move || {
        let mut line = Vec::new();
        let read = reader.by_ref().take(MAX_RECORD).read_until(b'\n', &mut line);
        read.map(|length| (length > 0).then_some(line)).transpose()
    })
}

/// The last whole line without its end, and the length of the file up to and including it.
pub fn last_line(file: &File) -> io::Result<(Vec<u8>, u64)> {
    let size = file.metadata()?.len();
    for reach in [16 << 10, 2 * MAX_RECORD] {
        let start = size.saturating_sub(reach);
        let mut tail = vec![0; usize::try_from(size - start).map_err(io::Error::other)?];
        file.read_exact_at(&mut tail, start)?;
        let mut ends = memchr::memrchr_iter(b'\n', &tail);
        match (ends.next(), ends.next().map(|end| end + 1).or((start == 0).then_some(0))) {
            (Some(end), Some(from)) => return Ok((tail[from..end].into(), start + end as u64 + 1)),
            (None, Some(_)) => return Ok((Vec::new(), 0)),
            _ => {}
        }
    }
    Err(io::Error::other("its last line is too long to be a record"))
}

pub fn find(dir: &Path, id: &str, made: SystemTime) -> Result<Option<String>> {
    // Inside a string the quotes would be escaped, so only the field itself matches.
    let needle = format!("\"id\":\"{id}\"");
    let finder = memchr::memmem::Finder::new(&needle);
    for (_, path) in list(dir)? {
        // It may have been pruned since.
        let Ok(file) = File::open(path) else { continue };
        let closed = file.metadata()?.modified()?;
        if closed + Duration::from_secs(60) < made {
            continue;
        }
        for line in lines(file) {
            let line = line?;
            if line.ends_with(b"\n") && finder.find(&line).is_some() {
                return Ok(Some(String::from_utf8(line)?));
            }
        }
    }
    Ok(None)
}
