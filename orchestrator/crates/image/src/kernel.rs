//! The guest kernel: the operator's, or one built from `kernel-config/`.

use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result};
use flashpan_host::store::cache::{self, Cache, Claim};
use flashpan_host::{setting, tools};

use super::CachedFile;
use super::script::{self, Script};

pub const KERNELS: &str = "kernels";

const NAME: &str = "kernel";
const BUILD: &str = include_str!("../../../../kernel-config/build.sh");
const COMMON: &str = include_str!("../../../../kernel-config/common.config");
#[cfg(target_arch = "x86_64")]
const ARCHITECTURE: &str = include_str!("../../../../kernel-config/x86_64.config");
#[cfg(target_arch = "aarch64")]
const ARCHITECTURE: &str = include_str!("../../../../kernel-config/aarch64.config");

pub fn supplied() -> Option<PathBuf> {
    setting("FLASHPAN_KERNEL").map(PathBuf::from)
}

/// Tells kernels apart without building one.
pub fn key() -> Result<String> {
    match supplied() {
        Some(path) => {
            Ok(cache::key(&[&cache::identity(&path).context("FLASHPAN_KERNEL must name a kernel file")?]))
        }
        None => Ok(cache::key(&[BUILD, COMMON, ARCHITECTURE])),
    }
}

pub fn is_ready(cache: &Cache) -> bool {
    supplied().is_some() || key().is_ok_and(|key| cache.get(KERNELS, &key).is_some())
}

pub async fn get(cache: &Cache) -> Result<CachedFile> {
    let staging = match cache.claim(KERNELS, &key()?).await? {
        Claim::Ready(entry) => return Ok(CachedFile::new(entry, NAME)),
        Claim::Vacant(staging) => staging,
    };
    script::create_output(&staging.dir, NAME)?;
    if let Some(path) = supplied() {
        // A jail can link only to a file on its own file system.
        let mut copy = File::create(staging.dir.join(NAME))?;
        File::open(&path)
            .and_then(|mut kernel| std::io::copy(&mut kernel, &mut copy))
            .with_context(|| format!("reading FLASHPAN_KERNEL, {}", path.display()))?;
    } else {
        std::fs::write(staging.dir.join("config"), [COMMON, ARCHITECTURE].concat())?;
        tools::require("building the guest kernel", tools::FOR_IMAGES)?;
        let takes = "about ten minutes on two cores";
        Script { what: "the guest kernel", takes, needs: tools::FOR_KERNEL, text: BUILD }
            .run(&staging.dir, &[])
            .await?;
    }
    Ok(CachedFile::new(staging.commit().await?, NAME))
}
