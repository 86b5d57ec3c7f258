//! `FLASHPAN_HOME`: what cannot be made again.
//!
//! `state.json` holds the version of the whole layout; `api-key` holds the key that local clients use, and
//! `keys.json` the hashes of the others;
//! `operator-ids.json` lists the ids that the server's own key has had; `audit-key` signs the log in `audit`; `traces` holds traces; `images` holds the images that were pulled, imported or built;
//! `jobs` holds a server's jobs, and `evals` those of `flashpan eval` that are unfinished; `sandboxes` holds paused
//! sandboxes, and `snapshots` their snapshots.

use std::fs;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use flashpan_types::policy::Tier;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use super::keys::new_secret;
use super::{locate, make_private_dir};
use crate::random;

const VERSION: u32 = 1;

#[derive(Debug)]
pub struct Home {
    dir: PathBuf,
    state: State,
}

#[derive(Debug, Serialize, Deserialize)]
struct State {
    version: u32,
    /// The strongest tier that a server has started on.
    #[serde(default)]
    tier: Option<Tier>,
}

impl Home {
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
        let Some(text) = read(&path)? else {
            return Ok(Home { dir, state: State { version: VERSION, tier: None } });
        };
        let damaged = || format!("{} is damaged; restore it, or remove it to start afresh", path.display());
        let Versioned { version } = serde_json::from_str(&text).with_context(damaged)?;
        ensure!(version <= VERSION, "{} is from a newer Flashpan; upgrade this one", path.display());
        Ok(Home { state: serde_json::from_str(&text).with_context(damaged)?, dir })
    }

    pub fn strongest_tier(&self) -> Option<Tier> {
        self.state.tier
    }

    pub fn record_tier(&mut self, tier: Tier) -> Result<()> {
        if self.state.tier < Some(tier) {
            self.state.tier = Some(tier);
            self.stage(&serde_json::to_string(&self.state)?)?.persist(self.dir.join("state.json"))?;
        }
        Ok(())
    }

    pub fn key_path(&self) -> PathBuf {
        self.dir.join("api-key")
    }

    pub fn key(&self) -> Result<Option<String>> {
        match read(&self.key_path())?.as_deref().map(str::trim) {
            Some("") => bail!("{} is empty; remove it and a new key is made", self.key_path().display()),
            key => Ok(key.map(str::to_owned)),
        }
    }

    pub fn key_or_create(&self) -> Result<String> {
        if self.key()?.is_none() {
            self.write_once(&self.key_path(), &new_secret())?;
        }
        self.key()?.context("the new key has vanished")
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn audit_dir(&self) -> PathBuf {
        self.dir.join("audit")
    }

    pub fn images_dir(&self) -> PathBuf {
        self.dir.join("images")
    }

    pub fn traces_dir(&self) -> PathBuf {
        self.dir.join("traces")
    }

    /// It lies outside the log's directory, so that all of that can be handed to an auditor.
    pub fn signing_seed(&self) -> Result<[u8; 32]> {
        let (path, mut seed) = (self.dir.join("audit-key"), [0; 32]);
        self.write_once(&path, &hex::encode(random::<32>()))?;
        hex::decode_to_slice(read(&path)?.unwrap_or_default().trim(), &mut seed).ok().with_context(|| {
            format!("{} is damaged; restore it, or move it and `audit` away", path.display())
        })?;
        Ok(seed)
    }

    /// Does nothing if the file is there. Of two processes starting at once, the first wins.
    pub fn write_once(&self, path: &Path, line: &str) -> Result<()> {
        if !path.exists() {
            let staged = self.stage(line)?;
            path.parent().map(make_private_dir).transpose()?;
            if let Err(failure) = staged.persist_noclobber(path) {
                ensure!(failure.error.kind() == ErrorKind::AlreadyExists, failure.error);
            }
        }
        Ok(())
    }

    /// A file that only this user can read, whole on disk before it gets its name.
    pub fn stage(&self, line: &str) -> Result<NamedTempFile> {
        let advice = "FLASHPAN_HOME must be a directory that you can write to";
        make_private_dir(&self.dir).context(advice)?;
        let mut file = NamedTempFile::new_in(&self.dir).context(advice)?;
        writeln!(file, "{line}")?;
        file.as_file().sync_all()?;
        Ok(file)
    }
}

pub fn read(path: &Path) -> Result<Option<String>> {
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
