//! This role runs a build tool as root of an image's ids, so that files get the owners that sandboxes
//! will see.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};
use flashpan_confine::ipc::IpcSocket;
use flashpan_confine::namespace::ForkSide;

use super::namespaces;

/// Executes `command` in new namespaces, and returns its exit code.
pub fn exec(command: &[OsString]) -> Result<u8> {
    let (program, arguments) = command.split_first().context("no command to run")?;
    if let ForkSide::Outside(code) = namespaces::become_image_root(&IpcSocket::from_stdin()?)? {
        return Ok(code);
    }
    let error = Command::new(program).args(arguments).exec();
    Err(error).with_context(|| format!("running {}", program.display()))
}
