//! The keys that say on which hosts a snapshot can be loaded.

use std::fs;

use anyhow::Result;
use flashpan_host::agent_executable::AgentExecutable;
use flashpan_host::store::cache;
use flashpan_image::{CachedFile, Image};
use flashpan_protocol::VERSION;

use super::boot::BOOT_ARGS;
use super::release::FirecrackerRelease;

/// Returns the lines of `/proc/cpuinfo` for the first processor that start with one of `fields`.
fn cpuinfo(fields: &[&str]) -> Result<String> {
    let text = fs::read_to_string("/proc/cpuinfo")?;
    let is_wanted = |line: &&str| fields.iter().any(|name| line.starts_with(name));
    Ok(text.lines().take_while(|line| !line.is_empty()).filter(is_wanted).collect())
}

/// Returns the processor's model and features, and the host kernel's release.
fn host_description() -> Result<String> {
    let processor = cpuinfo(&["model", "flags", "Features", "CPU "])?;
    Ok(processor + &rustix::system::uname().release().to_string_lossy())
}

/// Returns the key of a base snapshot, which is used only with the very processor, kernels, Firecracker, disk and agent
/// that made it.
pub fn base_snapshot_key(
    release: &FirecrackerRelease,
    image: &Image,
    root_disk: &CachedFile,
    kernel: &CachedFile,
) -> Result<String> {
    Ok(cache::key(&[
        &host_description()?,
        // A guest chooses its mitigations as it boots. A checkpoint is worth more than that choice, so only this key
        // has the microcode.
        &cpuinfo(&["microcode"])?,
        &cache::file_identity(&release.firecracker)?,
        &cache::file_identity(&root_disk.path)?,
        &cache::file_identity(&kernel.path)?,
        &serde_json::to_string(&image.guest)?,
        AgentExecutable::get()?.digest,
        BOOT_ARGS,
    ]))
}

/// Returns the key of a checkpoint's memory, which holds a running agent and the processor's state. It depends on the
/// host, on Firecracker's minor version and on the protocol's version.
pub fn checkpoint_key(firecracker_version: [u32; 3]) -> Result<String> {
    Ok(cache::key(&[&host_description()?, &format!("{:?} {VERSION}", &firecracker_version[..2])]))
}
