//! Adding to the chain. A lock on the directory orders the processes that share it.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::record::{Signer, digest};
use super::{Settings, segments};

/// What the first record has for the one before it.
pub const NOTHING: &str = "0000000000000000000000000000000000000000000000000000000000000000";

#[derive(Debug)]
pub struct Chain {
    dir: PathBuf,
    lock: File,
    signer: Signer,
    settings: Settings,
    /// `None` after a failure, until the files have been read again.
    head: Option<Head>,
    is_synced: bool,
}

#[derive(Debug)]
struct Head {
    file: Arc<File>,
    size: u64,
    seq: u64,
    hash: String,
}

fn open_segment(path: &Path) -> Result<Arc<File>> {
    Ok(Arc::new(File::options().read(true).append(true).create(true).mode(0o600).open(path)?))
}

impl Chain {
    pub fn open(dir: &Path, signer: Signer, settings: Settings) -> Result<Chain> {
        let mut chain =
            Chain { dir: dir.into(), lock: File::open(dir)?, signer, settings, head: None, is_synced: true };
        chain.at_head(|_, _| Ok(()))?;
        Ok(chain)
    }

    pub fn append(&mut self, kind: &str, fields: Value) -> Result<()> {
        self.is_synced = false;
        self.at_head(|chain, head| {
            if head.size >= chain.settings.rotate_kib << 10 {
                chain.rotate(head)?;
            }
            chain.write(head, kind, fields)
        })
    }

    /// After a failure, only a record that could be written shows that the trouble is over.
    pub fn check(&mut self) -> Result<()> {
        if self.head.is_some() { Ok(()) } else { self.append("resume", json!({})) }
    }

    pub fn checkpoint(&mut self) -> Result<String> {
        self.at_head(|chain, head| {
            head.file.sync_data()?;
            Ok(chain.signer.sign("checkpoint", json!({"last_seq": head.seq, "last_hash": head.hash})))
        })
    }

    pub fn take_unsynced(&mut self) -> Option<Arc<File>> {
        let was_synced = std::mem::replace(&mut self.is_synced, true);
        self.head.as_ref().filter(|_| !was_synced).map(|head| Arc::clone(&head.file))
    }

    fn at_head<T>(&mut self, work: impl FnOnce(&Chain, &mut Head) -> Result<T>) -> Result<T> {
        self.lock.lock()?;
        // Another process's records, its note of a rotation among them, change the size.
        let is_current =
            |head: &Head| head.file.metadata().is_ok_and(|file| file.len() == head.size && file.nlink() > 0);
        let outcome =
            self.head.take().filter(is_current).map_or_else(|| self.read_head(), Ok).and_then(|mut head| {
                let value = work(self, &mut head)?;
                self.head = Some(head);
                Ok(value)
            });
        self.lock.unlock()?;
        outcome
    }

    fn read_head(&self) -> Result<Head> {
        let files = segments::list(&self.dir)?;
        let newest = files.last().map_or(segments::path(&self.dir, 1), |(_, path)| path.clone());
        let file = open_segment(&newest)?;
        let (mut line, size) = segments::last_line(&file)?;
        if let (0, [.., (_, earlier), _]) = (size, &files[..]) {
            line = segments::last_line(&File::open(earlier)?)?.0;
        }
        let mut head = Head { file, size, seq: 0, hash: NOTHING.into() };
        if !line.is_empty() {
            let seq = serde_json::from_slice::<Value>(&line).ok().and_then(|record| record["seq"].as_u64());
            let cure = "`flashpan audit verify` says where; move the directory away to start a new log";
            (head.seq, head.hash) =
                (seq.with_context(|| format!("its last record is damaged: {cure}"))?, digest(&line));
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
        (fields["seq"], fields["prev"]) = (json!(head.seq + 1), json!(head.hash));
        let mut line = self.signer.sign(kind, fields);
        let hash = digest(&line);
        line.push('\n');
        anyhow::ensure!(line.len() as u64 <= segments::MAX_RECORD, "a record is too large");
        (&*head.file).write_all(line.as_bytes())?;
        (head.size, head.seq, head.hash) = (head.size + line.len() as u64, head.seq + 1, hash);
        Ok(())
    }

    fn rotate(&self, head: &mut Head) -> Result<()> {
        self.write(head, "rotate", json!({}))?;
        head.file.sync_data()?;
        (head.file, head.size) = (open_segment(&segments::path(&self.dir, head.seq + 1))?, 0);
        self.lock.sync_all()?;

        let files = segments::list(&self.dir)?;
        let excess = files.len().saturating_sub(self.settings.keep_files);
        if self.settings.keep_files > 0 && excess > 0 {
            // Said first, and signed, so that pruning can be told from tampering.
            self.write(head, "prune", json!({"first_kept": files[excess].0}))?;
            head.file.sync_data()?;
            files[..excess].iter().try_for_each(|(_, path)| fs::remove_file(path))?;
        }
        Ok(())
    }
}

impl Drop for Chain {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.take_unsynced().map(|file| file.sync_data()) {
            tracing::error!("syncing the audit log: {error}");
        }
    }
}
