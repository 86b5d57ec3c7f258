//! The ids of every key that has been this home's operator key, in `operator-ids.json`.
//!
//! Jobs and sandboxes name their owner by id. When the operator replaces the server's key, this list is what shows
//! that the old id is still the operator's, and not that of some key which is no longer known.

use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use flashpan_types::OwnerId;
use serde::{Deserialize, Serialize};

use super::dirs::make_private_dir;
use super::home::{self, Home};
use crate::durable::{self, FileSync};
use crate::file_lock::FileLock;

const VERSION: u32 = 1;
/// The oldest ids are forgotten beyond this number.
const MAX_IDS: usize = 1000;

/// An `OperatorIdFile` is the location of one home's list.
#[derive(Debug, Clone)]
pub struct OperatorIdFile(PathBuf);

#[derive(Debug, Serialize, Deserialize)]
struct OperatorIdsJson {
    version: u32,
    #[serde(default)]
    ids: Vec<OwnerId>,
}

impl OperatorIdFile {
    /// Adds `id` to the home's list, unless it is there already, and returns the list's location.
    pub fn record(home: &Home, id: &OwnerId) -> Result<OperatorIdFile> {
        let file = OperatorIdFile(home.dir().join("operator-ids.json"));
        make_private_dir(home.dir())?;
        let _home_lock = FileLock::wait(home.dir(), File::try_lock)?;
        let mut ids = file.read()?;
        if !ids.contains(id) {
            ids.push(id.clone());
            ids.drain(..ids.len().saturating_sub(MAX_IDS));
            let staged =
                home.stage_line(&serde_json::to_string(&OperatorIdsJson { version: VERSION, ids })?)?;
            durable::commit_file(staged, &file.0, FileSync::ContentAndName)?;
        }
        Ok(file)
    }

    /// Returns the ids, oldest first.
    pub fn read(&self) -> Result<Vec<OwnerId>> {
        let Some(text) = home::read_if_exists(&self.0)? else { return Ok(Vec::new()) };
        let contents: OperatorIdsJson = serde_json::from_str(&text).with_context(|| {
            format!("{} is damaged; restore it from a backup, or delete it", self.0.display())
        })?;
        ensure!(
            contents.version <= VERSION,
            "{} is from a newer Flashpan; upgrade this one",
            self.0.display()
        );
        Ok(contents.ids)
    }
}
