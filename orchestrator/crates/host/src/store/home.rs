//! The home, `FLASHPAN_HOME`, holds what cannot be made again.
//!
//! | Path | Content |
//! |---|---|
//! | `state.json` | The version of the whole layout, and the strongest tier so far |
//! | `api-key` | The operator's key, which local clients use |
//! | `keys.json` | The hashes of the other keys |
//! | `operator-ids.json` | The ids that the operator's key has had |
//! | `audit`, `audit-key` | The audit log, and the key that signs it |
//! | `in-progress` | A journal of the work in progress, for each process |
//! | `receipts` | Receipts that have been pruned from the audit log |
//! | `traces` | The traces of runs |
//! | `images` | The images that were pulled, imported or built |
//! | `jobs`, `evals` | A server's jobs, and the unfinished jobs of `flashpan eval` |
//! | `sandboxes`, `snapshots` | Paused sandboxes, and their snapshots |

use std::fs;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use flashpan_types::policy::Tier;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use super::dirs::{locate, make_private_dir};
use super::secret::new_secret;
use crate::durable::{self, FileSync};
use crate::random::random;

const VERSION: u32 = 1;

/// A `Home` is the home directory, whose layout this version of Flashpan is known to understand.
#[derive(Debug)]
pub struct Home {
    dir: PathBuf,
    state: HomeState,
}

/// A `HomeState` is the content of `state.json`.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct HomeState {
    version: u32,
    /// This is the strongest tier that a server has started on.
    #[serde(default)]
    tier: Option<Tier>,
}

impl Home {
    /// Opens the home that the environment names, or the default home. Nothing is made until something is written.
    pub fn open() -> Result<Home> {
        Home::at(locate("FLASHPAN_HOME", "XDG_DATA_HOME", ".local/share")?)
    }

    /// Opens the home in `dir`, which need not exist yet.
    pub fn at(dir: PathBuf) -> Result<Home> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let path = dir.join("state.json");
        let Some(text) = read_if_exists(&path)? else {
            return Ok(Home { dir, state: HomeState { version: VERSION, tier: None } });
        };
        let damaged = || format!("{} is damaged; restore it, or remove it to start afresh", path.display());
        let Versioned { version } = serde_json::from_str(&text).with_context(damaged)?;
        ensure!(version <= VERSION, "{} is from a newer Flashpan; upgrade this one", path.display());
        Ok(Home { state: serde_json::from_str(&text).with_context(damaged)?, dir })
    }

    /// Returns the strongest tier that a server has started on with this home.
    pub fn strongest_tier(&self) -> Option<Tier> {
        self.state.tier
    }

    /// Records that a server has started on `tier`, unless a stronger tier is recorded.
    pub fn record_tier(&mut self, tier: Tier) -> Result<()> {
        if self.state.tier < Some(tier) {
            self.state.tier = Some(tier);
            self.write_line("state.json", &serde_json::to_string(&self.state)?)?;
        }
        Ok(())
    }

    /// Returns the path of the operator's API key.
    pub fn key_path(&self) -> PathBuf {
        self.dir.join("api-key")
    }

    /// Returns the operator's API key, if one has been made.
    pub fn key(&self) -> Result<Option<String>> {
        match read_if_exists(&self.key_path())?.as_deref().map(str::trim) {
            Some("") => bail!("{} is empty; remove it and a new key is made", self.key_path().display()),
            key => Ok(key.map(str::to_owned)),
        }
    }

    /// Returns the operator's API key, making it at the first call.
    pub fn key_or_create(&self) -> Result<String> {
        if self.key()?.is_none() {
            self.write_once(&self.key_path(), &new_secret())?;
        }
        self.key()?.context("the new key has vanished")
    }

    /// Returns the home's path.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Returns the audit log's directory.
    pub fn audit_dir(&self) -> PathBuf {
        self.dir.join("audit")
    }

    /// Returns the directory of the journals of work in progress.
    pub fn journal_dir(&self) -> PathBuf {
        self.dir.join("in-progress")
    }

    /// Returns the directory of the receipts that have been pruned from the audit log.
    pub fn receipts_dir(&self) -> PathBuf {
        self.dir.join("receipts")
    }

    /// Returns the image store's directory.
    pub fn images_dir(&self) -> PathBuf {
        self.dir.join("images")
    }

    /// Returns the directory of stored traces.
    pub fn traces_dir(&self) -> PathBuf {
        self.dir.join("traces")
    }

    /// Returns the seed of the key that signs the audit log, making it at the first call.
    ///
    /// The seed lies outside the log's directory, so that all of that directory can be handed to an auditor.
    pub fn signing_seed(&self) -> Result<[u8; 32]> {
        let path = self.dir.join("audit-key");
        let mut seed = [0; 32];
        self.write_once(&path, &hex::encode(random::<32>()))?;
        hex::decode_to_slice(read_if_exists(&path)?.unwrap_or_default().trim(), &mut seed)
            .ok()
            .with_context(|| {
                format!("{} is damaged; restore it, or move it and `audit` away", path.display())
            })?;
        Ok(seed)
    }

    /// Writes `line` to `path` unless that file exists. Of two processes starting at once, the first wins.
    pub fn write_once(&self, path: &Path, line: &str) -> Result<()> {
        if path.exists() {
            return Ok(());
        }
        let staged = self.stage_line(line)?;
        if let Some(parent) = path.parent() {
            make_private_dir(parent)?;
        }
        Ok(durable::commit_file_if_absent(staged, path, FileSync::Content)?)
    }

    /// Replaces the file `name` in the home with one that holds `line`, and that only this user can read.
    pub fn write_line(&self, name: &str, line: &str) -> Result<()> {
        Ok(durable::commit_file(self.stage_line(line)?, &self.dir.join(name), FileSync::Content)?)
    }

    /// Returns a staged file in the home that holds `line`, for [`durable::commit_file`].
    pub(super) fn stage_line(&self, line: &str) -> Result<NamedTempFile> {
        let advice = "FLASHPAN_HOME must be a directory that you can write to";
        make_private_dir(&self.dir).context(advice)?;
        let mut file = durable::stage_in(&self.dir).context(advice)?;
        writeln!(file, "{line}")?;
        Ok(file)
    }
}

/// Reads a text file, or returns `None` if it does not exist.
pub fn read_if_exists(path: &Path) -> Result<Option<String>> {
    match fs::read_to_string(path) {
        // An editor may have added a byte-order mark.
        Ok(text) => Ok(Some(text.trim_start_matches('\u{feff}').to_owned())),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error).with_context(|| format!("reading {}", path.display())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_state(text: &str) -> (tempfile::TempDir, Result<Home>) {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("state.json"), text).unwrap();
        let home = Home::at(dir.path().into());
        (dir, home)
    }

    #[test]
    fn a_weaker_tier_does_not_replace_a_stronger_one() {
        let (dir, home) = with_state(r#"{"version":1,"tier":"vm"}"#);
        home.unwrap().record_tier(Tier::Container).unwrap();
        assert_eq!(Home::at(dir.path().into()).unwrap().strongest_tier(), Some(Tier::Vm));
    }

    #[test]
    fn a_newer_layout_is_refused() {
        let (_dir, home) = with_state(r#"{"version":2,"tier":{"new":"shape"}}"#);
        assert!(home.unwrap_err().to_string().contains("newer Flashpan"));
    }
}
