//! The keys that `flashpan key create` made, in the home's `keys.json`. Only their hashes are kept.
//!
//! A revoked key stays listed, so that what it owned is still known to be its own. For the same reason `key-ids`
//! has the id of every key that was ever made: one that a restored `keys.json` lacks counts as revoked.

use std::collections::HashSet;
use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use flashpan_types::OwnerId;
use flashpan_types::policy::{Constraints, InvalidRequest, RunOptions, within};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::home::{self, Home};
use super::make_private_dir;
use crate::file_lock::FileLock;
use crate::random;

const VERSION: u32 = 1;
pub const MAX_ACTIVE: usize = 1000;
const MAX_LISTED: usize = 20_000;

/// How much of the server one key may have.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, clap::Args)]
pub struct KeyLimits {
    /// Programs and samples running at once; more wait their turn (default: as many as the server runs)
    #[arg(long, value_name = "N")]
    pub max_running: Option<u32>,
    /// Long-lived sandboxes in memory (default: its share)
    #[arg(long, value_name = "N")]
    pub max_sandboxes: Option<u32>,
    /// Requests, those to its sandboxes included; a minute's worth may come at once (default: no limit)
    #[arg(long, value_name = "N")]
    pub requests_per_minute: Option<u32>,
    /// Its share of each of the server's other limits, such as connections, jobs and stored sandboxes (default 50)
    #[arg(long, value_name = "PERCENT")]
    pub share: Option<u32>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Key {
    pub name: String,
    /// A secret has 160 random bits, so a slow hash would add nothing.
    pub sha256: String,
    pub created: String,
    pub revoked: Option<String>,
    /// What it stored is to be removed.
    pub is_purged: bool,
    /// It may read `/metrics`, and do nothing else.
    pub is_for_metrics: bool,
    pub quota: KeyLimits,
    pub ceilings: RunOptions,
}

#[derive(Debug, Serialize, Deserialize)]
struct Listing<T> {
    version: u32,
    keys: T,
}

/// Older E2B clients accept no other shape.
pub fn new_secret() -> String {
    format!("e2b_{}", hex::encode(random::<20>()))
}

pub fn hash(secret: &[u8]) -> String {
    hex::encode(Sha256::digest(secret))
}

impl KeyLimits {
    pub fn over(self, under: KeyLimits) -> KeyLimits {
        KeyLimits {
            max_running: self.max_running.or(under.max_running),
            max_sandboxes: self.max_sandboxes.or(under.max_sandboxes),
            requests_per_minute: self.requests_per_minute.or(under.requests_per_minute),
            share: self.share.or(under.share),
        }
    }
}

impl Key {
    pub fn id(&self) -> OwnerId {
        OwnerId::of_key_hash(&self.sha256)
    }

    fn lost(id: OwnerId) -> Option<Key> {
        let ((created, quota, ceilings), sha256) = (Default::default(), id.key_hash_prefix()?.into());
        let (name, revoked) = ("lost".into(), Some("unknown".into()));
        Some(Key { name, sha256, created, revoked, is_purged: false, is_for_metrics: false, quota, ceilings })
    }

    /// Only its id is known.
    pub fn is_lost(&self) -> bool {
        self.sha256.len() < 64
    }

    fn check(&self) -> Result<(), InvalidRequest> {
        let is_plain = self.name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.@".contains(&byte));
        if !is_plain || !(1..=64).contains(&self.name.len()) {
            return Err(InvalidRequest::new(
                "invalid_name",
                "a key's name must be 1 to 64 letters, digits and `-_.@`",
            ));
        }
        within("--max-running", self.quota.max_running, 1..=4096)?;
        within("--max-sandboxes", self.quota.max_sandboxes, 0..=65_535)?;
        within("--requests-per-minute", self.quota.requests_per_minute, 1..=100_000_000)?;
        within("--share", self.quota.share, 1..=100)?;
        Constraints::new(RunOptions::default(), self.ceilings.clone(), false).map(drop)
    }
}

#[derive(Debug, Clone)]
pub struct KeyFile(pub PathBuf);

impl KeyFile {
    pub fn of(home: &Home) -> KeyFile {
        KeyFile(home.dir().join("keys.json"))
    }

    fn ids(&self) -> PathBuf {
        self.0.with_file_name("key-ids")
    }

    /// Oldest first.
    pub fn read(&self) -> Result<Vec<Key>> {
        // Read first and written last, so that it is never ahead.
        let ids = home::read(&self.ids())?.unwrap_or_default();
        let Some(text) = home::read(&self.0)? else {
            ensure!(ids.is_empty(), "{} has gone; restore it from a backup", self.0.display());
            return Ok(Vec::new());
        };
        let damaged = || format!("{} is damaged; restore it from a backup", self.0.display());
        let Listing { version, keys: serde::de::IgnoredAny } =
            serde_json::from_str(&text).with_context(damaged)?;
        ensure!(version <= VERSION, "{} is from a newer Flashpan; upgrade this one", self.0.display());
        let Listing::<Vec<Key>> { mut keys, .. } = serde_json::from_str(&text).with_context(damaged)?;
        let listed: HashSet<_> = keys.iter().map(Key::id).collect();
        keys.extend(ids.lines().map(OwnerId::from).filter(|id| !listed.contains(id)).filter_map(Key::lost));
        keys.iter().try_for_each(Key::check).with_context(damaged).map(|()| keys)
    }

    /// Under a lock, and all of it or none.
    pub fn edit<T>(home: &Home, change: impl FnOnce(&mut Vec<Key>) -> Result<T>) -> Result<T> {
        make_private_dir(home.dir())?;
        let (file, dir) = (KeyFile::of(home), FileLock::at(home.dir(), File::lock)?);
        let mut keys = file.read()?;
        let value = change(&mut keys)?;
        keys.iter().try_for_each(Key::check)?;
        let active = keys.iter().filter(|key| key.revoked.is_none()).count();
        ensure!(active <= MAX_ACTIVE, "a home has at most {MAX_ACTIVE} keys in use; revoke one");
        ensure!(keys.len() <= MAX_LISTED, "a home lists at most {MAX_LISTED} keys, revoked ones included");
        let ids = keys.iter().map(|key| key.id().to_string()).collect::<Vec<_>>().join("\n");
        let listing = serde_json::to_string_pretty(&Listing { version: VERSION, keys })?;
        // Root may be running this for a server that is not root's.
        let owner = Some(std::os::unix::fs::MetadataExt::uid(&dir.metadata()?)).filter(|_| crate::is_root());
        for (path, text) in [(file.0.clone(), listing), (file.ids(), ids)] {
            let staged = home.stage(&text)?;
            std::os::unix::fs::chown(staged.path(), owner, None)?;
            staged.persist(path)?;
        }
        Ok(dir.sync_all().map(|()| value)?)
    }
}
