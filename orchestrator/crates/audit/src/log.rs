//! The handle through which the rest of Flashpan writes and reads the audit log.

use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use flashpan_host::scaled_timeout;
use flashpan_host::store::home::Home;
use serde_json::{Value, json};

use crate::archive::Archive;
use crate::chain::Chain;
use crate::id::{is_id, new_id, time_of};
use crate::journal::{AbandonedSlot, Entry, Journal};
use crate::record::{PublicKey, Signer};
use crate::segments::{self, Match};
use crate::settings::AuditSettings;
use crate::traces::TraceStore;
use crate::writer::{PendingRecord, Writer};

/// This file, in the log's directory, holds the key that verifies the records.
pub const PUBLIC_KEY_FILE: &str = "public-key";

/// A record survives the death of the process at once, and a power cut after this long.
const SYNC_INTERVAL: Duration = Duration::from_secs(1);

/// The backlog, abandoned journals and pruned files are looked at this often.
const TIDY_INTERVAL: Duration = Duration::from_secs(1);

/// A write fails once another process has held the log's lock for this long. An honest hold is one write, or one flush.
const LOCK_TIMEOUT_SECONDS: u32 = 5;

/// Only these errors' messages are recorded. Others may quote the request, and so its code or secrets.
const CODES_WITH_SAFE_MESSAGES: [&str; 3] = ["ceiling_exceeded", "tier_forbidden", "unenforceable"];

/// An `AuditLog` is a cloneable handle to a home's audit log, to which several processes may write.
///
/// The default is a log that is turned off, and records nothing.
#[derive(Debug, Clone, Default)]
pub struct AuditLog(Option<Arc<OpenLog>>);

#[derive(Debug)]
struct OpenLog {
    dir: PathBuf,
    writer: Writer,
    journal: Journal,
    archive: Archive,
    traces: TraceStore,
}

/// An `InProgress` is work that is owed exactly one more record. If it is dropped unfinished, or its process is killed,
/// that is the record given to [`AuditLog::begin`].
#[derive(Debug)]
pub struct InProgress(Option<(Arc<OpenLog>, PendingRecord)>);

/// A `RefusalRecord` is what the log keeps of a request that was refused.
#[derive(Debug, Default)]
pub struct RefusalRecord<'a> {
    /// This is the caller's `OwnerId`, if the caller is known.
    pub key: Option<&'a str>,
    pub route: Option<&'a str>,
    /// This is the HTTP status.
    pub status: Option<u16>,
    pub error_code: &'a str,
    pub message: &'a str,
    /// This counts earlier refusals of the same kind that have no record of their own.
    pub omitted: u64,
}

impl AuditLog {
    /// Opens the home's log, making it and its signing key at the first call. It records the work that killed
    /// processes have lost, and starts threads that go on doing so, and that flush the log.
    pub fn open(home: &Home, settings: AuditSettings) -> Result<AuditLog> {
        let log = AuditLog::open_unattended(home, settings, scaled_timeout(LOCK_TIMEOUT_SECONDS))?;
        if let Some(open) = &log.0 {
            let (to_sync, to_tidy) = (Arc::downgrade(open), Arc::downgrade(open));
            std::thread::spawn(move || sync_periodically(&to_sync));
            std::thread::spawn(move || tidy_periodically(&to_tidy));
        }
        Ok(log)
    }

    /// Does as [`AuditLog::open`], but starts no thread.
    pub(crate) fn open_unattended(
        home: &Home,
        settings: AuditSettings,
        lock_timeout: Duration,
    ) -> Result<AuditLog> {
        if !settings.enabled {
            return Ok(AuditLog::default());
        }
        let dir = home.audit_dir();
        let signer = Signer::new(&home.signing_seed()?)?;
        home.write_once(&dir.join(PUBLIC_KEY_FILE), &signer.public_key().to_string())?;
        ensure!(
            PublicKey::read(&dir.join(PUBLIC_KEY_FILE))? == signer.public_key(),
            "the audit log in {} was signed with another key; restore `audit-key`, or move that directory away to start a new log",
            dir.display()
        );
        let archive = Archive::new(home.receipts_dir(), settings);
        let writer = Writer::open(&dir, Chain::new(&dir, archive.clone(), signer, settings), lock_timeout)?;
        let journal = Journal::new(home.journal_dir());
        let traces = TraceStore::new(home.traces_dir());
        let log = AuditLog(Some(Arc::new(OpenLog { dir, writer, journal, archive, traces })));
        log.tidy();
        Ok(log)
    }

    /// Returns whether this log records anything.
    pub fn is_enabled(&self) -> bool {
        self.0.is_some()
    }

    /// Signs and appends a record. `fields` must be a JSON object with no fractions in it.
    pub fn append(&self, kind: &str, fields: Value) -> Result<()> {
        let Some(log) = &self.0 else { return Ok(()) };
        log.writer.with_chain(|chain| chain.append(kind, fields))
    }

    /// Appends a record of something that has happened already. If that fails, it is written once the log can be.
    pub fn append_or_defer(&self, kind: &str, fields: Value) -> Result<()> {
        let Some(log) = &self.0 else { return Ok(()) };
        log.writer.write_or_defer(PendingRecord { kind: kind.into(), fields, slot: None })
    }

    /// Notes in the journal that work has begun. `fields_if_lost` are those of its record should it never finish, and may
    /// take about 750 bytes. Work that cannot be noted, as on a full disk, goes ahead all the same.
    pub fn begin(&self, kind: &str, fields_if_lost: Value) -> InProgress {
        InProgress(self.0.clone().map(|log| {
            let entry = Entry::new(kind, fields_if_lost);
            let slot = log.journal.add(&entry);
            let slot = slot
                .inspect_err(|error| tracing::warn!("a crash would leave a {kind} unrecorded: {error:#}"));
            (log, PendingRecord { kind: entry.kind, fields: entry.fields, slot: slot.ok() })
        }))
    }

    /// Does what is otherwise done in each `TIDY_INTERVAL`.
    pub(crate) fn tidy(&self) {
        if let Some(log) = &self.0 {
            log.record_lost_work();
            log.archive.sift();
        }
    }

    /// Records a refusal and returns the record's id. A failure is only logged, since the refusal stands in any case.
    pub fn record_refusal(&self, refusal: &RefusalRecord<'_>) -> Option<String> {
        if !self.is_enabled() {
            return None;
        }
        let RefusalRecord { key, route, status, error_code, message, omitted } = *refusal;
        let id = new_id();
        let fields = json!({
            "id": id,
            "key": key,
            "route": route,
            "status": status,
            "error_code": error_code,
            "message": CODES_WITH_SAFE_MESSAGES.contains(&error_code).then_some(message),
            "omitted": omitted,
        });
        if let Err(error) = self.append("refusal", fields) {
            tracing::error!("{error:#}");
            return None;
        }
        Some(id)
    }

    /// Fails if the log cannot be written now, so that no program runs unrecorded.
    pub fn check_writable(&self) -> Result<()> {
        let Some(log) = &self.0 else { return Ok(()) };
        log.writer.with_chain(Chain::check_writable)
    }

    /// Flushes the log, and returns a signed statement of where it ends.
    pub fn checkpoint(&self) -> Result<String> {
        let log = self.0.as_ref().context("the audit log is turned off")?;
        log.writer.with_chain(Chain::checkpoint)
    }

    /// Returns the record of the run, build or refusal that has this id. For a long-lived sandbox it is the record of its
    /// latest loss, or else of its creation. It reads files, so it blocks.
    pub fn find(&self, id: &str) -> Result<Option<String>> {
        let found = self.find_by_fields(id, &[("id", id)], Match::First)?;
        if !found.as_ref().is_some_and(|record| record.contains(r#""kind":"sandbox""#)) {
            return Ok(found);
        }
        Ok(self.find_by_fields(id, &[("sandbox", id), ("event", "lost")], Match::Last)?.or(found))
    }

    /// Returns a record of this `event` in the life of a long-lived sandbox. It blocks too.
    pub fn find_event(&self, sandbox_id: &str, event: &str) -> Result<Option<String>> {
        self.find_by_fields(sandbox_id, &[("sandbox", sandbox_id), ("event", event)], Match::First)
    }

    fn find_by_fields(&self, id: &str, fields: &[(&str, &str)], wanted: Match) -> Result<Option<String>> {
        let (Some(log), Some(made)) = (&self.0, time_of(id)) else { return Ok(None) };
        let search = |paths| segments::find_record(paths, fields, made, wanted);
        // Records move through these places in this order, so none is missed while it moves.
        let mut found = search(segments::list(&log.dir)?.into_iter().map(|segment| segment.path).collect())?;
        if found.is_none() {
            found = search(log.archive.unsifted_files())?;
        }
        if found.is_none() {
            found = search(log.archive.sifted_files())?;
        }
        Ok(found)
    }

    /// Stores the trace of one of `key`'s runs beside the log.
    pub fn store_trace(&self, id: &str, key: &str, trace: &[u8]) -> Result<()> {
        let Some(log) = &self.0 else { return Ok(()) };
        log.traces.store(id, key, trace)
    }

    /// Returns a run's trace, if it is still stored.
    pub fn find_trace(&self, id: &str) -> Option<Vec<u8>> {
        // The id becomes part of a path.
        if !is_id(id) {
            return None;
        }
        self.0.as_ref()?.traces.find(id)
    }
}

impl OpenLog {
    /// Records the work in the journals of processes that have gone, and whatever else is in the backlog.
    fn record_lost_work(&self) {
        for AbandonedSlot { slot, entry, last_record } in self.journal.take_abandoned() {
            match last_record.map_or(Ok(false), |place| place.is_written(&self.dir)) {
                Ok(true) => slot.clear(),
                Ok(false) => {
                    self.writer.defer(PendingRecord {
                        kind: entry.kind,
                        fields: entry.fields,
                        slot: Some(slot),
                    });
                }
                // The slot stays in its file for the next attempt.
                Err(error) => tracing::warn!("reading the audit log: {error}"),
            }
        }
        // Those whom a failure concerns report it, and this is tried again.
        let _ = self.writer.catch_up();
    }
}

impl InProgress {
    /// Writes the work's last record. If that fails, it is written once the log can be.
    pub fn finish(mut self, fields: Value) -> Result<()> {
        let Some((log, record)) = self.0.take() else { return Ok(()) };
        log.writer.write_or_defer(PendingRecord { fields, ..record })
    }

    /// Forgets work that did not start after all.
    pub fn withdraw(mut self) {
        if let Some(slot) = self.0.take().and_then(|(_, record)| record.slot) {
            slot.clear();
        }
    }
}

impl Drop for InProgress {
    fn drop(&mut self) {
        if let Some((log, record)) = self.0.take()
            && let Err(error) = log.writer.write_or_defer(record)
        {
            tracing::error!("{error:#}");
        }
    }
}

/// Flushes new records and the journal in each `SYNC_INTERVAL`, until the log is dropped.
fn sync_periodically(log: &Weak<OpenLog>) {
    loop {
        std::thread::sleep(SYNC_INTERVAL);
        let Some(log) = log.upgrade() else { return };
        let records = log.writer.take_unsynced();
        let journal = log.journal.take_unsynced();
        drop(log);
        // The files are flushed outside the lock, so that no run waits for the disk.
        let synced = [records.map(|file| file.sync_data()), journal.map(|file| file.sync())];
        for error in synced.into_iter().flatten().filter_map(Result::err) {
            tracing::error!("syncing the audit log: {error}");
        }
    }
}

/// Tidies up in each `TIDY_INTERVAL`, until the log is dropped.
fn tidy_periodically(log: &Weak<OpenLog>) {
    loop {
        std::thread::sleep(TIDY_INTERVAL);
        let Some(log) = log.upgrade() else { return };
        AuditLog(Some(log)).tidy();
    }
}
