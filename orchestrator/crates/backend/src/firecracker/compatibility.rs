//! The keys that say on which hosts a snapshot can be loaded.

use std::fs;

use anyhow::Result;
use flashpan_host::agent_executable::AgentExecutable;
use flashpan_host::store::cache;
use flashpan_image::{CachedFile, Image};
use flashpan_protocol::VERSION;

use super::boot::BOOT_ARGS;
use super::disk_budget::MAX_BYTES_PER_SECOND;
use super::release::{FirecrackerRelease, FirecrackerVersion, SnapshotFormat};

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
        &MAX_BYTES_PER_SECOND.to_string(),
    ]))
}

/// Returns the key of a checkpoint's memory, which holds a running agent and the processor's state. It depends on the
/// host, on the snapshot's format and on the protocol's version.
pub fn checkpoint_key(format: SnapshotFormat) -> Result<String> {
    Ok(key_by_format(&host_description()?, format))
}

/// Returns whether this host and this Firecracker can load the memory that was saved under `key`.
pub fn can_load(key: &str, firecracker: FirecrackerVersion) -> Result<bool> {
    Ok(can_load_on(&host_description()?, key, firecracker))
}

fn can_load_on(host: &str, key: &str, firecracker: FirecrackerVersion) -> bool {
    let FirecrackerVersion { release: [major, minor, _], snapshot_format: newest } = firecracker;
    let has_format =
        (0..=newest.minor).any(|minor| key == key_by_format(host, SnapshotFormat { minor, ..newest }));
    // Version 1 of a stored sandbox names Firecracker's release instead. Release 1.16 writes format 10.0.
    has_format
        || key == key_by_release(host, [major, minor])
        || (newest.major == 10 && key == key_by_release(host, [1, 16]))
}

fn key_by_format(host: &str, format: SnapshotFormat) -> String {
    cache::key(&[host, &format!("snapshot {}.{} {VERSION}", format.major, format.minor)])
}

fn key_by_release(host: &str, release: [u32; 2]) -> String {
    cache::key(&[host, &format!("{release:?} {VERSION}")])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn firecracker(release_minor: u32, major: u32, minor: u32) -> FirecrackerVersion {
        FirecrackerVersion {
            release: [1, release_minor, 0],
            snapshot_format: SnapshotFormat { major, minor },
        }
    }

    #[test]
    fn memory_loads_on_any_release_with_its_format_or_a_later_minor_one() {
        let key = key_by_format("host", SnapshotFormat { major: 10, minor: 1 });
        assert_eq!(key, "36ce37e09724e99af8d7");
        assert!(can_load_on("host", &key, firecracker(17, 10, 1)));
        assert!(can_load_on("host", &key, firecracker(19, 10, 2)));
        assert!(!can_load_on("host", &key, firecracker(16, 10, 0)));
        assert!(!can_load_on("host", &key, firecracker(17, 11, 1)));
        assert!(!can_load_on("another host", &key, firecracker(17, 10, 1)));
    }

    #[test]
    fn memory_that_was_keyed_on_release_1_16_loads_wherever_its_format_does() {
        let key = "b133e16585adba802648";
        assert!(can_load_on("host", key, firecracker(16, 10, 0)));
        assert!(can_load_on("host", key, firecracker(17, 10, 1)));
        assert!(!can_load_on("host", key, firecracker(17, 11, 0)));
        assert!(!can_load_on("another host", key, firecracker(16, 10, 0)));
    }
}
