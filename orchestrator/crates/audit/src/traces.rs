//! Stored traces. They hold a program's command lines, so they stay out of the log, which has their hashes.

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result};
use flashpan_host::store::make_private_dir;

const MAX_BYTES: u64 = 1 << 30;

/// The oldest are removed at a process's first trace, and again whenever it has stored this much.
const TRIM_EVERY: u64 = MAX_BYTES / 16;
const BLOCK: u64 = 4096;

#[derive(Debug)]
pub struct Traces {
    dir: PathBuf,
    since_trim: AtomicU64,
}

impl Traces {
    pub fn new(dir: PathBuf) -> Traces {
        Traces { dir, since_trim: TRIM_EVERY.into() }
    }

    pub fn store(&self, id: &str, trace: &[u8]) -> Result<()> {
        make_private_dir(&self.dir)?;
        let mut file = tempfile::NamedTempFile::new_in(&self.dir).context("storing a trace")?;
        file.write_all(trace).context("storing a trace")?;
        file.persist(self.dir.join(format!("{id}.json")))?;
        if self.since_trim.fetch_add((trace.len() as u64).next_multiple_of(BLOCK), Ordering::Relaxed)
            >= TRIM_EVERY
        {
            self.since_trim.store(0, Ordering::Relaxed);
            self.trim(MAX_BYTES)?;
        }
        Ok(())
    }

    pub fn find(&self, id: &str) -> Option<Vec<u8>> {
        fs::read(self.dir.join(format!("{id}.json"))).ok()
    }

    fn trim(&self, mut room: u64) -> Result<()> {
        let mut files: Vec<_> = fs::read_dir(&self.dir)?.flatten().map(|entry| entry.path()).collect();
        files.retain(|path| path.extension().is_some_and(|ending| ending == "json"));
        // Ids start with the time.
        files.sort_unstable();
        for path in files.iter().rev() {
            let size = path.metadata().map_or(0, |file| file.len().next_multiple_of(BLOCK));
            // Another process may be trimming too.
            let _ = (size > room).then(|| fs::remove_file(path));
            room = room.saturating_sub(size);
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
        let traces = Traces::new(dir.path().into());
        for id in ["2", "1", "3"] {
            traces.store(id, b"{}").unwrap();
        }
        traces.trim(2 * BLOCK).unwrap();
        assert_eq!(["1", "2", "3"].map(|id| traces.find(id).is_some()), [false, true, true]);
    }
}
