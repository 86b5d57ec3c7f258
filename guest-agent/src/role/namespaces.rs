//! Several roles start by entering a user namespace, whose id maps the orchestrator writes.

use std::fs;

use anyhow::{Context, Result};
use flashpan_confine::ipc::IpcSocket;
use flashpan_confine::namespace::{self, ForkSide, Namespaces};
use flashpan_confine::{mount, seccomp};

/// These give a process its own mounts, network, IPC objects and host name.
pub const PRIVATE: Namespaces =
    Namespaces::NEWNS.union(Namespaces::NEWNET).union(Namespaces::NEWIPC).union(Namespaces::NEWUTS);

/// Enters a user namespace and the [`PRIVATE`] namespaces.
pub fn enter_private(host: &IpcSocket) -> Result<()> {
    namespace::enter_mapped(host, PRIVATE)
}

/// Keeps this user namespace's processes from making others. In a user namespace of its own a program would
/// hold capabilities, and reach far more of the kernel.
pub fn forbid_user_namespaces() -> Result<()> {
    fs::write("/proc/sys/user/max_user_namespaces", "0").context("forbidding user namespaces")
}

/// Becomes root of an image's ids, and forks the init of a new PID namespace, which is killed when the host
/// hangs up. It returns in both processes.
pub fn become_image_root(host: &IpcSocket) -> Result<ForkSide> {
    namespace::enter_mapped(host, Namespaces::NEWNS)?;
    namespace::set_ids(0)?;
    if let outside @ ForkSide::Outside(_) = namespace::fork_init(host)? {
        return Ok(outside);
    }
    mount::make_private()?;
    mount::new("proc", "proc", "/proc", mount::NOSUID_NODEV | mount::MountFlags::NOEXEC, "")?;
    // The host's setuid programs, `mount` among them, would otherwise stop being this namespace's root.
    rustix::thread::set_no_new_privs(true)?;
    let has_single_id = fs::read_to_string("/proc/self/uid_map")?.lines().count() == 1;
    if has_single_id {
        seccomp::pretend_to_change_ids()?;
    }
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    Ok(ForkSide::Init)
}
