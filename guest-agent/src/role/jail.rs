//! This role confines Firecracker without root, as its jailer would with root.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use flashpan_confine::ipc::IpcSocket;
use flashpan_confine::namespace::{self, ForkSide};
use flashpan_confine::{mount, process};
use serde::Deserialize;

use super::namespaces;

/// A `JailLayout` is the host's message, which arrives as a JSON array of these fields in this order.
#[derive(Debug, Deserialize)]
struct JailLayout {
    /// The directory that becomes Firecracker's root.
    root: PathBuf,
    /// The devices that Firecracker needs, as paths without the leading slash.
    devices: Vec<String>,
    read_only_files: Vec<ReadOnlyFile>,
}

/// A `ReadOnlyFile` is a file of the host's to show in the jail. It too arrives as an array.
#[derive(Debug, Deserialize)]
struct ReadOnlyFile {
    name_in_jail: String,
    source: PathBuf,
}

/// Executes `command` in a jail, and returns its exit code.
pub fn exec(command: &[OsString]) -> Result<u8> {
    let (program, arguments) = command.split_first().context("no command to run")?;
    let host = IpcSocket::from_stdin()?;
    namespaces::enter_private(&host)?;
    let (JailLayout { root, devices, read_only_files }, _) = host.receive()?;
    if let ForkSide::Outside(code) = namespace::fork_init(&host)? {
        return Ok(code);
    }
    mount::make_private()?;
    mount::bind(&root, &root)?;
    std::fs::create_dir_all(root.join("dev/net"))?;
    for device in devices {
        mount::bind(format!("/{device}"), root.join(device))?;
    }
    // Firecracker keeps the uid that owns these files, so only the mount stops it changing them.
    for file in read_only_files {
        let target = root.join(file.name_in_jail);
        mount::bind(file.source, &target)?;
        mount::make_read_only(target)?;
    }
    namespaces::forbid_user_namespaces()?;
    mount::pivot(&root)?;
    process::drop_privileges(0).context("dropping capabilities")?;
    let error = Command::new(program).args(arguments).exec();
    Err(error).context("running Firecracker")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_layout_is_read_from_arrays() {
        let layout: JailLayout =
            serde_json::from_str(r#"["/jail",["dev/kvm"],[["kernel","/vmlinux"]]]"#).unwrap();
        assert_eq!(layout.root, PathBuf::from("/jail"));
        assert_eq!(layout.devices, ["dev/kvm"]);
        assert_eq!(layout.read_only_files[0].name_in_jail, "kernel");
        assert_eq!(layout.read_only_files[0].source, PathBuf::from("/vmlinux"));
    }
}
