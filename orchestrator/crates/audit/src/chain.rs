//! Appends records to the chain, in which each record holds the hash of the record before it.
//!
//! The caller holds the lock on the directory, which orders the processes that share it.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::archive::Archive;
use crate::record::{Signer, sha256_hex};
use crate::segments::{self, LastLine, RecordPlace};
use crate::settings::AuditSettings;

/// The first record has this in place of the hash of a record before it.
pub const GENESIS_HASH: &str = "0000000000000000000000000000000000000000000000000000000000000000";

/// `RecordTooLarge` says that a record can never be written.
#[derive(Debug, thiserror::Error)]
#[error("a record is too large for the audit log")]
pub struct RecordTooLarge;

/// A `Chain` is this process's writer of the log.
#[derive(Debug)]
pub struct Chain {
    dir: PathBuf,
    archive: Archive,
    signer: Signer,
    settings: AuditSettings,
    /// This is `None` after a failure, until the files have been read again.
    head: Option<Head>,
    is_synced: bool,
}

/// A `Head` is the end of the chain: the newest file with its size, and the last record's number and hash.
#[derive(Debug)]
struct Head {
    file: Arc<File>,
    /// This is the number in the file's name.
    first_seq: u64,
    size: u64,
    seq: u64,
    hash: String,
}

impl Head {
    /// Returns whether the file is as this process left it. Another process's records change its size, and so does
    /// that process's note of a rotation.
    fn is_current(&self) -> bool {
        self.file.metadata().is_ok_and(|file| file.len() == self.size && file.nlink() > 0)
    }
}

fn open_segment(path: &Path) -> Result<Arc<File>> {
    Ok(Arc::new(File::options().read(true).append(true).create(true).mode(0o600).open(path)?))
}

impl Chain {
    /// Returns the writer of the log in `dir`, whose pruned files go to `archive`.
    pub fn new(dir: &Path, archive: Archive, signer: Signer, settings: AuditSettings) -> Chain {
        Chain { dir: dir.into(), archive, signer, settings, head: None, is_synced: true }
    }

    /// Returns a writer with a fixed key.
    #[cfg(test)]
    pub fn for_tests(dir: &Path, settings: AuditSettings) -> Chain {
        let signer = Signer::new(&[7; 32]).unwrap();
        let mut chain = Chain::new(dir, Archive::new(dir.join("receipts"), settings), signer, settings);
        chain.find_end().unwrap();
        chain
    }

    /// Finds the end of the chain, and repairs it if a crash has left half a record.
    pub fn find_end(&mut self) -> Result<()> {
        self.with_head(|_, _| Ok(()))
    }

    /// Appends a record, first starting a new file if the present one is full.
    pub fn append(&mut self, kind: &str, mut fields: Value) -> Result<()> {
        self.append_and_announce(kind, &mut fields, |_| {})
    }

    /// Does as [`Chain::append`], and tells `announce` the record's place just before writing it.
    pub fn append_and_announce(
        &mut self,
        kind: &str,
        fields: &mut Value,
        announce: impl FnOnce(&RecordPlace),
    ) -> Result<()> {
        self.is_synced = false;
        self.with_head(|chain, head| {
            if head.size >= chain.settings.rotate_kib << 10 {
                chain.rotate(head)?;
            }
            chain.announce_and_write(head, kind, fields, announce)
        })
    }

    /// Fails if the log cannot be written. After a failure, only a new record shows that the trouble is over.
    pub fn check_writable(&mut self) -> Result<()> {
        if self.head.is_some() { Ok(()) } else { self.append("resume", json!({})) }
    }

    /// Flushes the log, and returns a signed statement of its last record.
    pub fn checkpoint(&mut self) -> Result<String> {
        self.with_head(|chain, head| {
            head.file.sync_data()?;
            Ok(chain.signer.sign("checkpoint", &mut json!({"last_seq": head.seq, "last_hash": head.hash})))
        })
    }

    /// Returns the newest file if it has records that are not flushed. The caller must then flush it.
    pub fn take_unsynced(&mut self) -> Option<Arc<File>> {
        let was_synced = std::mem::replace(&mut self.is_synced, true);
        self.head.as_ref().filter(|_| !was_synced).map(|head| Arc::clone(&head.file))
    }

    /// Runs `work` at the true end of the chain.
    fn with_head<T>(&mut self, work: impl FnOnce(&Chain, &mut Head) -> Result<T>) -> Result<T> {
        let mut head = match self.head.take() {
            Some(head) if head.is_current() => head,
            _ => self.read_head()?,
        };
        let value = work(self, &mut head)?;
        self.head = Some(head);
        Ok(value)
    }

    /// Finds the end of the chain in the files, and repairs a record that was left half written.
    fn read_head(&self) -> Result<Head> {
        let files = segments::list(&self.dir)?;
        let first_seq = files.last().map_or(1, |segment| segment.first_seq);
        let newest = files.last().map_or(segments::path(&self.dir, 1), |segment| segment.path.clone());
        let file = open_segment(&newest)?;
        let LastLine { mut line, end: size } = segments::last_line(&file)?;
        // Just after a rotation the newest file is empty.
        if size == 0
            && let [.., previous, _] = &files[..]
        {
            line = segments::last_line(&File::open(&previous.path)?)?.line;
        }
        let mut head = Head { file, first_seq, size, seq: 0, hash: GENESIS_HASH.into() };
        if !line.is_empty() {
            let seq = serde_json::from_slice::<Value>(&line).ok().and_then(|record| record["seq"].as_u64());
            let cure = "`flashpan audit verify` says where; move the directory away to start a new log";
            head.seq = seq.with_context(|| format!("its last record is damaged: {cure}"))?;
            head.hash = sha256_hex(&line);
        }
        // A crash or a full disk can leave half a record.
        let torn = head.file.metadata()?.len() - size;
        if torn > 0 {
            head.file.set_len(size)?;
            self.write(&mut head, "repair", json!({"dropped_bytes": torn}))?;
        }
        Ok(head)
    }

    fn write(&self, head: &mut Head, kind: &str, mut fields: Value) -> Result<()> {
        self.announce_and_write(head, kind, &mut fields, |_| {})
    }

    fn announce_and_write(
        &self,
        head: &mut Head,
        kind: &str,
        fields: &mut Value,
        announce: impl FnOnce(&RecordPlace),
    ) -> Result<()> {
        fields["seq"] = json!(head.seq + 1);
        fields["prev"] = json!(head.hash);
        let mut line = self.signer.sign(kind, fields);
        let place = RecordPlace { file: head.first_seq, offset: head.size, sha256: sha256_hex(&line) };
        line.push('\n');
        anyhow::ensure!(line.len() as u64 <= segments::MAX_RECORD_BYTES, RecordTooLarge);
        announce(&place);
        (&*head.file).write_all(line.as_bytes())?;
        head.size += line.len() as u64;
        head.seq += 1;
        head.hash = place.sha256;
        Ok(())
    }

    /// Starts a new file, and prunes the oldest beyond `keep_files`.
    fn rotate(&self, head: &mut Head) -> Result<()> {
        self.write(head, "rotate", json!({}))?;
        head.file.sync_data()?;
        head.file = open_segment(&segments::path(&self.dir, head.seq + 1))?;
        head.first_seq = head.seq + 1;
        head.size = 0;
        File::open(&self.dir)?.sync_all()?;

        let files = segments::list(&self.dir)?;
        let excess = files.len().saturating_sub(self.settings.keep_files);
        if self.settings.keep_files > 0 && excess > 0 {
            // The removal is recorded and signed first, so that pruning can be told from tampering.
            self.write(head, "prune", json!({"first_kept": files[excess].first_seq}))?;
            head.file.sync_data()?;
            for segment in &files[..excess] {
                self.archive.take(segment)?;
            }
        }
        Ok(())
    }
}

impl Drop for Chain {
    fn drop(&mut self) {
        if let Some(file) = self.take_unsynced()
            && let Err(error) = file.sync_data()
        {
            tracing::error!("syncing the audit log: {error}");
        }
    }
}
