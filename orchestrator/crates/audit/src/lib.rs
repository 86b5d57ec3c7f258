//! The audit log: one chain of signed records, in rotating files. docs/audit.md has the format.

#![forbid(unsafe_code)]

mod chain;
mod record;
mod segments;
mod traces;
pub mod verify;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use flashpan_host::random;
use flashpan_host::store::home::Home;
use serde::Deserialize;
use serde_json::Value;

use self::chain::Chain;
use self::record::Signer;
pub use self::record::{PublicKey, digest};
use self::traces::Traces;

pub const PUBLIC_KEY: &str = "public-key";

/// A record survives the process at once, and the machine after this long.
const SYNC_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub enabled: bool,
    pub rotate_kib: u64,
    /// 0 keeps every file.
    pub keep_files: usize,
}

impl Default for Settings {
    fn default() -> Settings {
        Settings { enabled: true, rotate_kib: 64 << 10, keep_files: 64 }
    }
}

/// Several processes may write to one log.
#[derive(Debug, Clone, Default)]
pub struct Log(Option<Arc<Open>>);

#[derive(Debug)]
struct Open {
    dir: PathBuf,
    chain: Mutex<Chain>,
    traces: Traces,
}

#[derive(Debug, Default)]
pub struct Refusal<'a> {
    pub key: Option<&'a str>,
    pub route: Option<&'a str>,
    pub status: Option<u16>,
    pub error_code: &'a str,
    pub message: &'a str,
    /// Earlier refusals of the same kind that have no record of their own.
    pub omitted: u64,
}

/// An id for a run or a refusal. It starts with the time, which says where in the log to look for it.
pub fn new_id() -> String {
    let mut rest = random::<10>();
    MARK.get().inspect(|mark| rest[..4].copy_from_slice(*mark));
    format!("{:012x}{}", flashpan_host::since_epoch().as_millis(), hex::encode(rest))
}

static MARK: std::sync::OnceLock<[u8; 4]> = std::sync::OnceLock::new();

/// From now on each id says that this node made it.
pub fn mark_ids(node: [u8; 4]) {
    MARK.get_or_init(|| node);
}

/// The node that made it, if a node did.
pub fn mark_of(id: &str) -> Option<&str> {
    is_id(id).then(|| &id[12..20])
}

pub fn is_id(text: &str) -> bool {
    text.len() == 32 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

pub fn time_of(id: &str) -> Option<SystemTime> {
    Some(
        SystemTime::UNIX_EPOCH
            + Duration::from_millis(u64::from_str_radix(&is_id(id).then_some(id)?[..12], 16).ok()?),
    )
}

impl Log {
    /// The default log records nothing.
    pub fn open(home: &Home, settings: Settings) -> Result<Log> {
        if !settings.enabled {
            return Ok(Log::default());
        }
        let (dir, signer) = (home.audit_dir(), Signer::new(&home.signing_seed()?)?);
        home.write_once(&dir.join(PUBLIC_KEY), &signer.public_key().to_string())?;
        anyhow::ensure!(
            PublicKey::read(&dir.join(PUBLIC_KEY))? == signer.public_key(),
            "the audit log in {} was signed with another key; restore `audit-key`, or move that directory away to start a new log",
            dir.display()
        );
        let chain = Mutex::new(Chain::open(&dir, signer, settings).with_context(|| context(&dir))?);
        let open = Arc::new(Open { dir, chain, traces: Traces::new(home.traces_dir()) });
        let weak = Arc::downgrade(&open);
        std::thread::spawn(move || keep_syncing(&weak));
        Ok(Log(Some(open)))
    }

    pub fn is_enabled(&self) -> bool {
        self.0.is_some()
    }

    /// `fields` is an object with no fractions in it.
    pub fn append(&self, kind: &str, fields: Value) -> Result<()> {
        self.0
            .as_ref()
            .map_or(Ok(()), |open| open.chain().append(kind, fields).with_context(|| context(&open.dir)))
    }

    /// Returns the record's id. A refusal stands even if it cannot be recorded.
    pub fn refuse(&self, refusal: &Refusal<'_>) -> Option<String> {
        let Refusal { key, route, status, error_code, message, omitted } = *refusal;
        // Other messages may quote the request, and so its code or secrets.
        let message =
            ["ceiling_exceeded", "tier_forbidden", "unenforceable"].contains(&error_code).then_some(message);
        let id = self.is_enabled().then(new_id)?;
        let fields = serde_json::json!({
            "id": id, "key": key, "route": route, "status": status, "error_code": error_code, "message": message, "omitted": omitted,
        });
        self.append("refusal", fields).inspect_err(|error| tracing::error!("{error:#}")).ok().map(|()| id)
    }

    /// Fails if the log cannot be written now, so that no program runs unrecorded.
    pub fn check(&self) -> Result<()> {
        self.0.as_ref().map_or(Ok(()), |open| open.chain().check().with_context(|| context(&open.dir)))
    }

    /// A signed statement of where the log ends.
    pub fn checkpoint(&self) -> Result<String> {
        self.0.as_ref().context("the audit log is turned off")?.chain().checkpoint()
    }

    /// The record of a run or a refusal. It reads files, so it blocks.
    pub fn find(&self, id: &str) -> Result<Option<String>> {
        self.0.as_ref().zip(time_of(id)).map_or(Ok(None), |(open, time)| segments::find(&open.dir, id, time))
    }

    pub fn store_trace(&self, id: &str, trace: &[u8]) -> Result<()> {
        self.0.as_ref().map_or(Ok(()), |open| open.traces.store(id, trace))
    }

    pub fn find_trace(&self, id: &str) -> Option<Vec<u8>> {
        time_of(id).and(self.0.as_ref())?.traces.find(id)
    }
}

impl Open {
    fn chain(&self) -> std::sync::MutexGuard<'_, Chain> {
        self.chain.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn context(dir: &Path) -> String {
    format!("writing the audit log in {}", dir.display())
}

fn keep_syncing(log: &Weak<Open>) {
    while log.strong_count() > 0 {
        std::thread::sleep(SYNC_INTERVAL);
        // The file is synced outside the lock, where no run waits for the disk.
        let unsynced = log.upgrade().and_then(|open| open.chain().take_unsynced());
        if let Some(Err(error)) = unsynced.map(|file| file.sync_data()) {
            tracing::error!("syncing the audit log: {error}");
        }
    }
}
