//! The handle through which the rest of Flashpan writes and reads the audit log.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use flashpan_host::lock;
use flashpan_host::store::home::Home;
use serde_json::{Value, json};

use crate::chain::Chain;
use crate::id::{is_id, new_id, time_of};
use crate::record::{PublicKey, Signer};
use crate::segments;
use crate::settings::AuditSettings;
use crate::traces::TraceStore;

/// This file, in the log's directory, holds the key that verifies the records.
pub const PUBLIC_KEY_FILE: &str = "public-key";

/// A record survives the death of the process at once, and a power cut after this long.
const SYNC_INTERVAL: Duration = Duration::from_secs(1);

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
    chain: Mutex<Chain>,
    traces: TraceStore,
}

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
    /// Opens the home's log, making it and its signing key at the first call. It starts a thread that flushes the log.
    pub fn open(home: &Home, settings: AuditSettings) -> Result<AuditLog> {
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
        let chain = Mutex::new(Chain::open(&dir, signer, settings).with_context(|| write_context(&dir))?);
        let log = Arc::new(OpenLog { dir, chain, traces: TraceStore::new(home.traces_dir()) });
        let weak = Arc::downgrade(&log);
        std::thread::spawn(move || sync_periodically(&weak));
        Ok(AuditLog(Some(log)))
    }

    /// Returns whether this log records anything.
    pub fn is_enabled(&self) -> bool {
        self.0.is_some()
    }

    /// Signs and appends a record. `fields` must be a JSON object with no fractions in it.
    pub fn append(&self, kind: &str, fields: Value) -> Result<()> {
        let Some(log) = &self.0 else { return Ok(()) };
        lock(&log.chain).append(kind, fields).with_context(|| write_context(&log.dir))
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
        lock(&log.chain).check_writable().with_context(|| write_context(&log.dir))
    }

    /// Flushes the log, and returns a signed statement of where it ends.
    pub fn checkpoint(&self) -> Result<String> {
        let log = self.0.as_ref().context("the audit log is turned off")?;
        lock(&log.chain).checkpoint()
    }

    /// Returns the record of the run or refusal that has this id. It reads files, so it blocks.
    pub fn find(&self, id: &str) -> Result<Option<String>> {
        self.find_by_fields(id, &[("id", id)])
    }

    /// Returns the first record of this `event` in the life of a long-lived sandbox. It blocks too.
    pub fn find_event(&self, sandbox_id: &str, event: &str) -> Result<Option<String>> {
        self.find_by_fields(sandbox_id, &[("sandbox", sandbox_id), ("event", event)])
    }

    fn find_by_fields(&self, id: &str, fields: &[(&str, &str)]) -> Result<Option<String>> {
        match (&self.0, time_of(id)) {
            (Some(log), Some(made)) => segments::find_record(&log.dir, fields, made),
            _ => Ok(None),
        }
    }

    /// Stores a run's trace beside the log.
    pub fn store_trace(&self, id: &str, trace: &[u8]) -> Result<()> {
        let Some(log) = &self.0 else { return Ok(()) };
        log.traces.store(id, trace)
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

fn write_context(dir: &Path) -> String {
    format!("writing the audit log in {}", dir.display())
}

/// Flushes new records in each `SYNC_INTERVAL`, until the log is dropped.
fn sync_periodically(log: &Weak<OpenLog>) {
    while log.strong_count() > 0 {
        std::thread::sleep(SYNC_INTERVAL);
        let unsynced = log.upgrade().and_then(|log| lock(&log.chain).take_unsynced());
        // The file is flushed outside the lock, so that no run waits for the disk.
        if let Some(file) = unsynced
            && let Err(error) = file.sync_data()
        {
            tracing::error!("syncing the audit log: {error}");
        }
    }
}
