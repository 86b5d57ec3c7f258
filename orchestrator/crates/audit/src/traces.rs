//! Stored traces. They hold a program's command lines, so they stay out of the log, which has their hashes.

use std::fs;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result};
use flashpan_host::durable::{self, FileSync};
use flashpan_host::store::make_private_dir;

const MAX_BYTES: u64 = 1 << 30;

/// The oldest traces are removed at a process's first trace, and again whenever it has stored this much.
const TRIM_EVERY_BYTES: u64 = MAX_BYTES / 16;
const BLOCK_BYTES: u64 = 4096;

/// A `TraceStore` is a directory with one file for each trace, trimmed to about `MAX_BYTES`.
#[derive(Debug)]
pub struct TraceStore {
    dir: PathBuf,
    bytes_since_trim: AtomicU64,
}

impl TraceStore {
    /// Uses `dir`, which is made when the first trace is stored.
    pub fn new(dir: PathBuf) -> TraceStore {
        TraceStore { dir, bytes_since_trim: TRIM_EVERY_BYTES.into() }
    }

    /// Stores the trace of the run `id`.
    pub fn store(&self, id: &str, trace: &[u8]) -> Result<()> {
        make_private_dir(&self.dir)?;
        let path = self.dir.join(format!("{id}.json"));
        // A run waits for this, so nothing is flushed.
        durable::write_file(&path, trace, FileSync::None).context("storing a trace")?;
        let size = (trace.len() as u64).next_multiple_of(BLOCK_BYTES);
        if self.bytes_since_trim.fetch_add(size, Ordering::Relaxed) >= TRIM_EVERY_BYTES {
            self.bytes_since_trim.store(0, Ordering::Relaxed);
            self.trim(MAX_BYTES)?;
        }
        Ok(())
    }

    /// Returns the trace of the run `id`, if it is still stored.
    pub fn find(&self, id: &str) -> Option<Vec<u8>> {
        fs::read(self.dir.join(format!("{id}.json"))).ok()
    }

    /// Keeps the newest traces that fit in `bytes_left`, and removes the rest.
    fn trim(&self, mut bytes_left: u64) -> Result<()> {
        let mut files: Vec<_> = fs::read_dir(&self.dir)?.flatten().map(|entry| entry.path()).collect();
        files.retain(|path| path.extension().is_some_and(|ending| ending == "json"));
        // Ids start with the time.
        files.sort_unstable();
        for path in files.iter().rev() {
            let size = path.metadata().map_or(0, |file| file.len().next_multiple_of(BLOCK_BYTES));
            if size > bytes_left {
                // Another process may be trimming too.
                let _ = fs::remove_file(path);
            }
            bytes_left = bytes_left.saturating_sub(size);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_traces_go_first() {
        let dir = tempfile::tempdir().unwrap();
        let traces = TraceStore::new(dir.path().into());
        for id in ["2", "1", "3"] {
            traces.store(id, b"{}").unwrap();
        }
        traces.trim(2 * BLOCK_BYTES).unwrap();
        assert_eq!(["1", "2", "3"].map(|id| traces.find(id).is_some()), [false, true, true]);
    }
}
