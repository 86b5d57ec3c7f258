//! The keys that `flashpan key create` made, in the home's `keys.json`. Only their hashes are kept.
//!
//! A revoked key stays listed, so that the owner of what it stored is still known. For the same reason `key-ids`
//! has the id of every key that was ever made: a key that a restored `keys.json` lacks counts as revoked.

use std::collections::HashSet;
use std::fs::File;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use flashpan_types::OwnerId;
use flashpan_types::policy::{Constraints, InvalidRequest, RunOptions, check_range};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::dirs::make_private_dir;
use super::home::{self, Home};
pub use super::secret::new_secret;
use crate::durable::{self, FileSync};
use crate::environment::is_root;
use crate::file_lock::FileLock;

const VERSION: u32 = 1;
/// A home may have this many keys that are not revoked.
pub const MAX_ACTIVE: usize = 1000;
const MAX_LISTED: usize = 20_000;

/// A `KeyLimits` says how much of the server one key may have.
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

/// An `ApiKey` is the stored record of one key.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ApiKey {
    pub name: String,
    /// This is the hash of the secret. A secret has 160 random bits, so a slow hash would add nothing.
    pub sha256: String,
    /// This is when the key was made.
    pub created: String,
    /// This is when the key was revoked, if it was.
    pub revoked: Option<String>,
    /// What the key stored is to be removed.
    pub is_purged: bool,
    /// The key may read `/metrics`, and do nothing else.
    pub is_for_metrics: bool,
    pub quota: KeyLimits,
    /// The key's runs may ask for no more than this.
    pub ceilings: RunOptions,
}

/// A `KeysJson` is the content of `keys.json`.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct KeysJson<T> {
    version: u32,
    keys: T,
}

/// Returns the hash under which a key's secret is stored.
pub fn hash(secret: &[u8]) -> String {
    hex::encode(Sha256::digest(secret))
}

impl KeyLimits {
    /// Returns these limits, with each that is unset taken from `under`.
    pub fn or(self, under: KeyLimits) -> KeyLimits {
        KeyLimits {
            max_running: self.max_running.or(under.max_running),
            max_sandboxes: self.max_sandboxes.or(under.max_sandboxes),
            requests_per_minute: self.requests_per_minute.or(under.requests_per_minute),
            share: self.share.or(under.share),
        }
    }
}

impl ApiKey {
    /// Returns the id that receipts and stored things carry for this key.
    pub fn id(&self) -> OwnerId {
        OwnerId::of_key_hash(&self.sha256)
    }

    /// Returns a revoked record for a key that `key-ids` has and `keys.json` lacks.
    fn lost(id: OwnerId) -> Option<ApiKey> {
        Some(ApiKey {
            name: "lost".into(),
            sha256: id.key_hash_prefix()?.into(),
            created: String::new(),
            revoked: Some("unknown".into()),
            is_purged: false,
            is_for_metrics: false,
            quota: KeyLimits::default(),
            ceilings: RunOptions::default(),
        })
    }

    /// Returns whether only the key's id is known.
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
        check_range("--max-running", self.quota.max_running, 1..=4096)?;
        check_range("--max-sandboxes", self.quota.max_sandboxes, 0..=65_535)?;
        check_range("--requests-per-minute", self.quota.requests_per_minute, 1..=100_000_000)?;
        check_range("--share", self.quota.share, 1..=100)?;
        Constraints::new(RunOptions::default(), self.ceilings.clone(), false)?;
        Ok(())
    }
}

/// A `KeyFile` is the location of one home's `keys.json`.
#[derive(Debug, Clone)]
pub struct KeyFile(pub PathBuf);

impl KeyFile {
    /// Returns the location of this home's keys.
    pub fn of(home: &Home) -> KeyFile {
        KeyFile(home.dir().join("keys.json"))
    }

    fn ids_path(&self) -> PathBuf {
        self.0.with_file_name("key-ids")
    }

    /// Returns every key, revoked keys included, oldest first.
    pub fn read(&self) -> Result<Vec<ApiKey>> {
        // `key-ids` is read first and written last, so that it is never ahead of `keys.json`.
        let ids = home::read_if_exists(&self.ids_path())?.unwrap_or_default();
        let Some(text) = home::read_if_exists(&self.0)? else {
            ensure!(ids.is_empty(), "{} has gone; restore it from a backup", self.0.display());
            return Ok(Vec::new());
        };
        let damaged = || format!("{} is damaged; restore it from a backup", self.0.display());
        let KeysJson { version, keys: serde::de::IgnoredAny } =
            serde_json::from_str(&text).with_context(damaged)?;
        ensure!(version <= VERSION, "{} is from a newer Flashpan; upgrade this one", self.0.display());
        let KeysJson::<Vec<ApiKey>> { mut keys, .. } = serde_json::from_str(&text).with_context(damaged)?;
        let listed: HashSet<_> = keys.iter().map(ApiKey::id).collect();
        keys.extend(
            ids.lines().map(OwnerId::from).filter(|id| !listed.contains(id)).filter_map(ApiKey::lost),
        );
        keys.iter().try_for_each(ApiKey::check).with_context(damaged)?;
        Ok(keys)
    }

    /// Applies `change` to the keys under a lock, and stores all of the result or none of it.
    pub fn edit<T>(home: &Home, change: impl FnOnce(&mut Vec<ApiKey>) -> Result<T>) -> Result<T> {
        make_private_dir(home.dir())?;
        let home_lock = FileLock::wait(home.dir(), File::try_lock)?;
        let file = KeyFile::of(home);
        let mut keys = file.read()?;
        let value = change(&mut keys)?;
        keys.iter().try_for_each(ApiKey::check)?;
        let active = keys.iter().filter(|key| key.revoked.is_none()).count();
        ensure!(active <= MAX_ACTIVE, "a home has at most {MAX_ACTIVE} keys in use; revoke one");
        ensure!(keys.len() <= MAX_LISTED, "a home lists at most {MAX_LISTED} keys, revoked ones included");
        let ids = keys.iter().map(|key| key.id().to_string()).collect::<Vec<_>>().join("\n");
        let listing = serde_json::to_string_pretty(&KeysJson { version: VERSION, keys })?;
        // Root may be running this for a server that is not root's.
        let owner = if is_root() { Some(home_lock.metadata()?.uid()) } else { None };
        let stage = |text: &str| {
            let staged = home.stage_line(text)?;
            chown(staged.path(), owner, None)?;
            anyhow::Ok(staged)
        };
        durable::commit_file(stage(&listing)?, &file.0, FileSync::Content)?;
        // The two files share a directory, so this flushes both names.
        durable::commit_file(stage(&ids)?, &file.ids_path(), FileSync::ContentAndName)?;
        Ok(value)
    }
}
