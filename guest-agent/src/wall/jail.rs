//! Confines Firecracker without root, as its jailer would with it.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use flashpan_confine::namespace::{self, Namespaces, Side};
use flashpan_confine::tube::Tube;
use flashpan_confine::{mount, process};

/// The host sends the jail's directory, the devices that it needs, and the files to show in it read-only, each
/// with its name there.
pub fn exec(command: &[OsString]) -> Result<u8> {
    let (program, arguments) = command.split_first().context("no command to run")?;
    let host = Tube::from_stdin()?;
    let private = Namespaces::NEWNS | Namespaces::NEWNET | Namespaces::NEWIPC | Namespaces::NEWUTS;
    namespace::enter_mapped(&host, private)?;
    let ((root, devices, shared), _) = host.receive::<(PathBuf, Vec<String>, Vec<(String, PathBuf)>)>()?;
    if let Side::Outside(code) = namespace::fork_init(&host)? {
        return Ok(code);
    }
    mount::make_private()?;
    mount::bind(&root, &root)?;
    std::fs::create_dir_all(root.join("dev/net"))?;
    for device in devices {
        mount::bind(format!("/{device}"), root.join(device))?;
    }
    // Firecracker keeps the uid that owns these files, so only the mount stops it changing them.
    for (name, source) in shared {
        mount::bind(source, root.join(&name))?;
        mount::make_read_only(root.join(name))?;
    }
    std::fs::write("/proc/sys/user/max_user_namespaces", "0").context("forbidding user namespaces")?;
    mount::pivot(&root)?;
    process::drop_privileges(0).context("dropping capabilities")?;
    Err(Command::new(program).args(arguments).exec()).context("running Firecracker")
}
