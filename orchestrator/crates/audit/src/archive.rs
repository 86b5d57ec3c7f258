//! The receipts of the log's pruned files, kept by key, so that one key's flood of records cannot cost another key its
//! receipts.
//!
//! The chain can lose only whole files, from its start. A file that is pruned moves here as `N.pruned`. Away from the
//! log's lock, its receipts are then copied to one `N.OWNER.jsonl` for each key. They are the same signed lines, so each
//! still verifies by itself.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::Result;
use flashpan_host::file_lock::FileLock;
use flashpan_host::store::make_private_dir;
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::fair_trim::{excess_files, owner_tag};
use crate::segments::{self, Segment};
use crate::settings::AuditSettings;

const PRUNED: &str = "pruned";
const SIFTED: &str = "jsonl";

/// An `Archive` is the directory of receipts that have left the log.
#[derive(Debug, Clone)]
pub struct Archive {
    dir: PathBuf,
    /// It is 0 in a process that does not prune, which leaves the archive alone.
    max_bytes: u64,
}

/// `RecordSummary` has the fields that say whether a key can ask for a record.
#[derive(Deserialize)]
struct RecordSummary {
    key: String,
    id: Option<IgnoredAny>,
    event: Option<String>,
}

impl Archive {
    /// Uses `dir`, which may grow to a quarter of the log's size.
    pub fn new(dir: PathBuf, settings: AuditSettings) -> Archive {
        Archive { dir, max_bytes: (settings.rotate_kib << 10).saturating_mul(settings.keep_files as u64) / 4 }
    }

    /// Takes a file out of the log. If the file cannot be moved here, it is removed all the same.
    pub fn take(&self, segment: &Segment) -> Result<()> {
        let pruned = segments::path(&self.dir, segment.first_seq).with_extension(PRUNED);
        if let Err(error) = make_private_dir(&self.dir).and_then(|()| Ok(fs::rename(&segment.path, pruned)?))
        {
            tracing::error!("the receipts in {} cannot be kept: {error:#}", segment.path.display());
            fs::remove_file(&segment.path)?;
        }
        Ok(())
    }

    /// Returns the pruned files that have yet to be sifted, oldest first.
    pub fn unsifted_files(&self) -> Vec<PathBuf> {
        self.files(PRUNED)
    }

    /// Returns the keys' files, oldest first.
    pub fn sifted_files(&self) -> Vec<PathBuf> {
        self.files(SIFTED)
    }

    fn files(&self, extension: &str) -> Vec<PathBuf> {
        let paths = fs::read_dir(&self.dir).into_iter().flatten().flatten().map(|entry| entry.path());
        let mut paths: Vec<_> =
            paths.filter(|path| path.extension().is_some_and(|own| own == extension)).collect();
        paths.sort_unstable();
        paths
    }

    /// Replaces each pruned file with its receipts, and trims the archive to its size.
    pub fn sift(&self) {
        if self.max_bytes == 0 {
            return;
        }
        for path in self.unsifted_files() {
            // Another process may be sifting it, or may just have done so.
            let Ok(file) = FileLock::at(&path, File::try_lock) else { continue };
            if file.metadata().is_ok_and(|file| file.nlink() == 0) {
                continue;
            }
            if let Err(error) = copy_receipts(&file, &path) {
                tracing::error!("some receipts in {} cannot be kept: {error:#}", path.display());
            }
            let owned = self.sifted_files().into_iter().map(|path| {
                (path.with_extension("").extension().unwrap_or_default().display().to_string(), path)
            });
            // The pruned file goes even after a failure, or a full disk would never get its room back.
            for excess in excess_files(owned, self.max_bytes).into_iter().chain([path]) {
                // Another process may be trimming too.
                let _ = fs::remove_file(excess);
            }
        }
    }
}

/// Copies the receipts in the pruned `file` to their keys' files. After a crash it can simply be done again.
fn copy_receipts(file: &File, path: &Path) -> Result<()> {
    let mut copies = HashMap::new();
    for line in segments::lines(file) {
        let line = line?;
        let Ok(RecordSummary { key, id, event }) = serde_json::from_slice(&line) else { continue };
        if id.is_none() && !matches!(event.as_deref(), Some("lost" | "write_back")) {
            continue;
        }
        let copy = match copies.entry(key) {
            Entry::Occupied(open) => open.into_mut(),
            Entry::Vacant(unopened) => {
                let path = path.with_extension(format!("{}.{SIFTED}", owner_tag(unopened.key())));
                let copy = File::options().write(true).create(true).truncate(true).mode(0o600).open(path)?;
                unopened.insert(BufWriter::new(copy))
            }
        };
        copy.write_all(&line)?;
    }
    // A search skips files by their times.
    let last_written = file.metadata()?.modified()?;
    for copy in copies.into_values() {
        let copy = copy.into_inner().map_err(|error| error.into_error())?;
        copy.set_modified(last_written)?;
        copy.sync_all()?;
    }
    Ok(())
}
