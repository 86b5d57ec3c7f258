//! Reads and writes the home's `cluster.json`.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use flashpan_host::store::home::Home;
use serde::{Deserialize, Serialize};

const FILE_NAME: &str = "cluster.json";
/// In version 1, a template's name did not say whose it was.
const FORMAT_VERSION: u32 = 2;

/// `Digests` map the name of each item in the shared state to the digest of its value.
pub type Digests = BTreeMap<String, String>;

/// A `SyncState` records each key and image as it was when the home and the cluster last agreed on it.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct SyncState {
    version: u32,
    pub keys: Digests,
    pub images: Digests,
}

impl SyncState {
    /// Reads the state, or returns `None` if the home is not a node's.
    pub fn read(home: &Home) -> Result<Option<SyncState>> {
        let path = home.dir().join(FILE_NAME);
        let Some(text) = flashpan_host::store::home::read_if_exists(&path)? else { return Ok(None) };
        let state: SyncState = serde_json::from_str(&text)
            .with_context(|| format!("{} is damaged; remove it", path.display()))?;
        ensure!(
            state.version <= FORMAT_VERSION,
            "{} is from a newer Flashpan; upgrade this one",
            path.display()
        );
        Ok(Some(state))
    }

    /// Returns the home's state in the current format, or an empty state if it has none.
    pub fn read_or_new(home: &Home) -> Result<SyncState> {
        Ok(SyncState { version: FORMAT_VERSION, ..SyncState::read(home)?.unwrap_or_default() })
    }

    /// Returns whether the home has a state of an earlier format.
    pub fn is_outdated(home: &Home) -> Result<bool> {
        Ok(SyncState::read(home)?.is_some_and(|state| state.version < FORMAT_VERSION))
    }

    /// Replaces the file atomically. This blocks until the content is on the disk.
    pub fn write(&self, home: &Home) -> Result<()> {
        home.write_line(FILE_NAME, &serde_json::to_string(self)?)
    }

    /// Removes the file, if there is one.
    pub fn remove(home: &Home) {
        // Nearly always there is none.
        let _ = std::fs::remove_file(home.dir().join(FILE_NAME));
    }
}
