//! Stored traces. They hold a program's command lines, so they stay out of the log, which has their hashes.
//!
//! A trace is `ID.json`, and the empty file `ID.OWNER.owner` beside it says whose it is. Traces without such a file count
//! as those of one more owner.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result};
use flashpan_host::durable::{self, FileSync};
use flashpan_host::run_blocking;
use flashpan_host::store::make_private_dir;

use crate::fair_trim::{BLOCK_BYTES, excess_files, owner_tag};

const MAX_BYTES: u64 = 1 << 30;

/// Traces are trimmed at a process's first trace, and again whenever it has stored this much.
const TRIM_EVERY_BYTES: u64 = MAX_BYTES / 16;

/// A `TraceStore` is a directory of traces, trimmed to about `MAX_BYTES`.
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

    fn trace_path(&self, id: &str) -> PathBuf {
        self.dir.join(format!("{id}.json"))
    }

    fn owner_path(&self, id: &str, tag: &str) -> PathBuf {
        self.dir.join(format!("{id}.{tag}.owner"))
    }

    /// Stores the trace of the run `id`, which belongs to `key`.
    pub fn store(&self, id: &str, key: &str, trace: &[u8]) -> Result<()> {
        make_private_dir(&self.dir)?;
        // A run waits for this, so nothing is flushed.
        durable::write_file(&self.trace_path(id), trace, FileSync::None).context("storing a trace")?;
        File::create(self.owner_path(id, &owner_tag(key))).context("storing a trace")?;
        let size = (trace.len() as u64).next_multiple_of(BLOCK_BYTES);
        if self.bytes_since_trim.fetch_add(size, Ordering::Relaxed) >= TRIM_EVERY_BYTES {
            self.bytes_since_trim.store(0, Ordering::Relaxed);
            run_blocking(|| self.trim(MAX_BYTES))?;
        }
        Ok(())
    }

    /// Returns the trace of the run `id`, if it is still stored.
    pub fn find(&self, id: &str) -> Option<Vec<u8>> {
        fs::read(self.trace_path(id)).ok()
    }

    /// Removes the oldest traces of those who hold the most, until the rest fit in `max_bytes`.
    fn trim(&self, max_bytes: u64) -> Result<()> {
        let names: Vec<_> = fs::read_dir(&self.dir)?
            .flatten()
            .filter_map(|file| file.file_name().into_string().ok())
            .collect();
        let owners: HashMap<_, _> =
            names.iter().filter_map(|name| name.strip_suffix(".owner")?.split_once('.')).collect();
        // Ids start with the time, so the paths sort by age.
        let traces = names.iter().filter_map(|name| name.strip_suffix(".json"));
        let traces =
            traces.map(|id| (owners.get(id).copied().unwrap_or_default().into(), self.trace_path(id)));
        // Another process may be trimming too, so a file may have gone already.
        for path in excess_files(traces, max_bytes) {
            let _ = fs::remove_file(path);
        }
        for (id, tag) in owners {
            if !self.trace_path(id).exists() {
                let _ = fs::remove_file(self.owner_path(id, tag));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_key_that_holds_the_most_loses_its_oldest_traces() {
        let dir = tempfile::tempdir().unwrap();
        let traces = TraceStore::new(dir.path().into());
        fs::write(dir.path().join("0.json"), "{}").unwrap();
        for (id, key) in [("1", "quiet"), ("3", "busy"), ("2", "busy"), ("5", "busy"), ("4", "busy")] {
            traces.store(id, key, b"{}").unwrap();
        }
        traces.trim(4 * BLOCK_BYTES).unwrap();
        let kept = ["0", "1", "2", "3", "4", "5"].map(|id| traces.find(id).is_some());
        assert_eq!(kept, [true, true, false, false, true, true]);
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 4 + 3);
    }
}
