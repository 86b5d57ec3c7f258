//! A long-lived sandbox at one moment, from which other instances can start.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use flashpan_backend::{CheckpointInfo, SandboxImage};
use flashpan_egress::ResolvedNames;
use flashpan_host::store::copy::link_or_copy;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use crate::shares::ShareBaselines;

/// A checkpoint of a sandbox with writable shares has this file, which says what they held when they were copied in. It
/// can be large, and so is not part of the manifest.
const SHARES_FILE: &str = "shares.json";

/// A `Checkpoint` is a sandbox's saved state, in a temporary directory in the cache. Storing it makes it durable.
#[derive(Debug)]
pub struct Checkpoint {
    pub dir: TempDir,
    pub manifest: CheckpointManifest,
    pub image: SandboxImage,
}

/// A `CheckpointManifest` describes a checkpoint's directory.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CheckpointManifest {
    #[serde(flatten)]
    pub info: CheckpointInfo,
    /// The host names that the egress proxy had resolved, whose addresses the sandbox's programs may remember.
    #[serde(rename = "names")]
    pub resolved_names: ResolvedNames,
    files: Vec<String>,
    /// Whether the sandbox's files include copies of shares.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_shares: bool,
}

impl Checkpoint {
    /// Returns what the sandbox's writable shares held when they were copied in. It blocks.
    pub fn share_baselines(&self) -> Result<ShareBaselines> {
        if !self.manifest.has_writable_shares() {
            return Ok(ShareBaselines::default());
        }
        let json = fs::read(self.dir.path().join(SHARES_FILE))?;
        serde_json::from_slice(&json).context("its stored list of shared files is damaged")
    }

    /// Returns the size of the checkpoint's files together.
    pub fn size_mib(&self) -> u32 {
        let sizes = self.manifest.files.iter().filter_map(|name| self.dir.path().join(name).metadata().ok());
        u32::try_from(sizes.map(|metadata| metadata.len()).sum::<u64>() >> 20).unwrap_or(u32::MAX)
    }
}

impl CheckpointManifest {
    /// Returns the manifest of the checkpoint that a backend has just written to `dir`, after adding the baselines of
    /// the sandbox's shares if it has any. It blocks.
    pub fn new(
        dir: &Path,
        info: CheckpointInfo,
        resolved_names: ResolvedNames,
        shares: Option<ShareBaselines>,
    ) -> Result<CheckpointManifest> {
        if let Some(baselines) = shares.as_ref().filter(|baselines| !baselines.is_empty()) {
            fs::write(dir.join(SHARES_FILE), serde_json::to_vec(baselines)?)?;
        }
        let files =
            fs::read_dir(dir)?.flatten().filter_map(|file| file.file_name().into_string().ok()).collect();
        Ok(CheckpointManifest { info, resolved_names, files, has_shares: shares.is_some() })
    }

    /// Returns whether the sandbox has writable shares, whose changes are yet to be written back.
    pub fn has_writable_shares(&self) -> bool {
        self.files.iter().any(|name| name == SHARES_FILE)
    }

    /// Links or copies the checkpoint's files from one directory to another. It may block for a long time.
    pub fn copy_files(&self, from: &Path, to: &Path) -> Result<()> {
        for name in &self.files {
            link_or_copy(&from.join(name), &to.join(name))?;
        }
        Ok(())
    }
}
