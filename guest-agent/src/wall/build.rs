//! Runs a build step as the root of an image's ids, so that files get the owners that sandboxes will see.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};
use flashpan_confine::namespace::{self, Namespaces, Side};
use flashpan_confine::tube::Tube;
use flashpan_confine::{mount, seccomp};

pub fn exec(command: &[OsString]) -> Result<u8> {
    let (program, arguments) = command.split_first().context("no command to run")?;
    if let Side::Outside(code) = become_root(&Tube::from_stdin()?)? {
        return Ok(code);
    }
    Err(Command::new(program).args(arguments).exec())
        .with_context(|| format!("running {}", program.display()))
}

/// The init that this forks is killed when the host hangs up.
pub fn become_root(host: &Tube) -> Result<Side> {
    namespace::enter_mapped(host, Namespaces::NEWNS)?;
    namespace::take_ids(0)?;
    if let outside @ Side::Outside(_) = namespace::fork_init(host)? {
        return Ok(outside);
    }
    mount::make_private()?;
    mount::new("proc", "proc", "/proc", mount::INERT | mount::MountFlags::NOEXEC, "")?;
    // The host's setuid programs, `mount` among them, would otherwise stop being this namespace's root.
    rustix::thread::set_no_new_privs(true)?;
    if std::fs::read_to_string("/proc/self/uid_map")?.lines().count() == 1 {
        seccomp::pretend_to_change_ids()?;
    }
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    Ok(Side::Init)
}
