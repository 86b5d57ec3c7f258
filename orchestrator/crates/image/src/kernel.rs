//! The guest kernel: the operator's, or one built from `kernel-config/`.

use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result};
use flashpan_host::store::cache::{self, Cache, CacheClaim};
use flashpan_host::{env_var, tools};

use crate::cached_file::CachedFile;
use crate::script::{self, BuildScript};

/// Cache entries of this kind are guest kernels.
pub const KERNELS: &str = "kernels";

const KERNEL_FILE: &str = "kernel";
const BUILD_SCRIPT: &str = include_str!("../../../../kernel-config/build.sh");
const COMMON_CONFIG: &str = include_str!("../../../../kernel-config/common.config");
#[cfg(target_arch = "x86_64")]
const ARCHITECTURE_CONFIG: &str = include_str!("../../../../kernel-config/x86_64.config");
#[cfg(target_arch = "aarch64")]
const ARCHITECTURE_CONFIG: &str = include_str!("../../../../kernel-config/aarch64.config");

/// Returns the path of the operator's own kernel, if `FLASHPAN_KERNEL` names one.
pub fn supplied() -> Option<PathBuf> {
    env_var("FLASHPAN_KERNEL").map(PathBuf::from)
}

/// Returns the cache key of the kernel, which tells kernels apart without building one.
pub fn key() -> Result<String> {
    match supplied() {
        Some(path) => {
            Ok(cache::key(
                &[&cache::file_identity(&path).context("FLASHPAN_KERNEL must name a kernel file")?],
            ))
        }
        None => Ok(cache::key(&[BUILD_SCRIPT, COMMON_CONFIG, ARCHITECTURE_CONFIG])),
    }
}

/// Returns whether a kernel can be had without a build.
pub fn is_ready(cache: &Cache) -> bool {
    supplied().is_some() || key().is_ok_and(|key| cache.get(KERNELS, &key).is_some())
}

/// Returns the kernel in the cache, first copying the operator's or building one if it is missing.
pub async fn get(cache: &Cache) -> Result<CachedFile> {
    let staging = match cache.claim(KERNELS, &key()?).await? {
        CacheClaim::Ready(entry) => return Ok(CachedFile::new(entry, KERNEL_FILE)),
        CacheClaim::Vacant(staging) => staging,
    };
    script::create_output(&staging.dir, KERNEL_FILE)?;
    if let Some(path) = supplied() {
        // A jail can link only to a file on its own file system.
        let mut copy = File::create(staging.dir.join(KERNEL_FILE))?;
        File::open(&path)
            .and_then(|mut kernel| std::io::copy(&mut kernel, &mut copy))
            .with_context(|| format!("reading FLASHPAN_KERNEL, {}", path.display()))?;
    } else {
        std::fs::write(staging.dir.join("config"), [COMMON_CONFIG, ARCHITECTURE_CONFIG].concat())?;
        tools::require("building the guest kernel", tools::FOR_IMAGES)?;
        let takes = "about ten minutes on two cores";
        BuildScript { what: "the guest kernel", takes, needs: tools::FOR_KERNEL, text: BUILD_SCRIPT }
            .run(&staging.dir, &[])
            .await?;
    }
    Ok(CachedFile::new(staging.commit().await?, KERNEL_FILE))
}
