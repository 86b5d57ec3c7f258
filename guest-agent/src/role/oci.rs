//! A container that an OCI runtime builds takes two roles: one runs the runtime, and one is the agent inside.
//!
//! The runtime is root of a user namespace and no more, and ends with its PID namespace.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use flashpan_confine::ipc::IpcSocket;
use flashpan_confine::mount::{self, MountFlags, NOSUID_NODEV};
use flashpan_confine::namespace::{self, ForkSide};
use flashpan_confine::net::route::Interface;
use flashpan_confine::process::Reaper;
use flashpan_protocol::{OCI_AGENT, OciConfig, OciGuestConfig, inode_limit};

use super::tenant;
use crate::guest::{Guest, GuestIsolation};
use crate::rootfs::scratch::ScratchSpace;
use crate::rootfs::{private, shared};
use crate::server;

const BUNDLE: &str = "/run/bundle";

/// Makes a bundle of the image, has the runtime start a container from it, and waits until that has ended.
pub fn run_runtime() -> Result<u8> {
    let host = IpcSocket::from_stdin()?;
    let image_mount = tenant::enter(&host)?;
    let (config, mut descriptors) = host.receive::<OciConfig>()?;
    let agent_socket = descriptors.pop().context("the agent's socket is missing")?;
    shared::enter_image(&config.tree, image_mount)?;
    if let ForkSide::Outside(code) = namespace::fork_init(&host)? {
        return Ok(code);
    }
    Interface::LOOPBACK.up()?;
    make_bundle(&config)?;

    let (program, flags) = config.command.split_first().context("no runtime is named")?;
    // Only a detached container gets these very streams, rather than pipes to the runtime.
    let status = Command::new(program)
        .args(["--root", "/run/state"])
        .args(flags)
        .args(["run", "--detach", "--bundle", BUNDLE, "sandbox"])
        .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
        .current_dir(BUNDLE)
        .stdin(agent_socket)
        .status()
        .with_context(|| format!("running {program}"))?;
    ensure!(status.success(), "{program} failed ({status})");
    let reaper = Reaper::new()?;
    while reaper.next_to_end().is_some() {}
    Ok(0)
}

/// Mounts the bundle's root: scratch space, over a layer that holds the agent, over the image.
fn make_bundle(config: &OciConfig) -> Result<()> {
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    mount::new("proc", "proc", "/proc", NOSUID_NODEV | MountFlags::NOEXEC, "")?;
    mount::new("tmpfs", "tmpfs", "/run", NOSUID_NODEV, "mode=755,size=64m")?;
    mount::bind(".", "/run/image")?;

    private::create_online_cpus_file("/run/agent")?;
    let agent = format!("/run/agent{OCI_AGENT}");
    fs::copy("/proc/self/exe", &agent).context("copying the agent")?;
    fs::set_permissions(&agent, Permissions::from_mode(0o500))?;

    let scratch_options =
        format!("mode=755,nr_inodes={},size={}", inode_limit(config.disk_bytes), config.disk_bytes);
    mount::new("tmpfs", "tmpfs", "/run/scratch", NOSUID_NODEV, &scratch_options)?;
    fs::create_dir("/run/scratch/upper")?;
    fs::create_dir("/run/scratch/work")?;

    let layers =
        "lowerdir=/run/agent:/run/image,upperdir=/run/scratch/upper,workdir=/run/scratch/work,userxattr";
    mount::new("overlay", "overlay", &format!("{BUNDLE}/rootfs"), NOSUID_NODEV, layers)?;
    Ok(fs::write(format!("{BUNDLE}/config.json"), &config.spec)?)
}

/// Runs as the container's PID 1, and serves the host on standard input. `config` is an [`OciGuestConfig`] as JSON.
pub fn init(config: &OsStr) -> Result<u8> {
    let config: OciGuestConfig = serde_json::from_slice(config.as_encoded_bytes())?;
    let host_socket = IpcSocket::from_stdin()?.into();
    let mut guest = Guest::new(config.guest, GuestIsolation::Oci { is_gvisor: config.is_gvisor }, None);
    guest.scratch = Some(ScratchSpace::presized(Path::new("/"))?);
    server::serve_socket(guest, host_socket)?;
    Ok(0)
}
