//! A container that an OCI runtime builds: the helper that runs the runtime, and the agent inside.
//!
//! The runtime is the root of a user namespace and no more, and ends with its PID namespace.

use std::ffi::OsStr;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use flashpan_confine::mount::{self, INERT, MountFlags};
use flashpan_confine::namespace::{self, Namespaces, Side};
use flashpan_confine::net::route::Interface;
use flashpan_confine::process::Reaper;
use flashpan_confine::tube::Tube;
use flashpan_protocol::{OCI_AGENT, OciConfig, OciGuest};

use crate::guest::{Guest, Wall};
use crate::root;
use crate::scratch::Scratch;
use crate::server::Server;

const BUNDLE: &str = "/run/bundle";

pub fn run_runtime() -> Result<u8> {
    let host = Tube::from_stdin()?;
    let private = Namespaces::NEWNS | Namespaces::NEWNET | Namespaces::NEWIPC | Namespaces::NEWUTS;
    namespace::enter_mapped(&host, private)?;
    let (config, mut descriptors) = host.receive::<OciConfig>()?;
    let socket = descriptors.pop().context("the agent's socket is missing")?;
    root::enter_image(&config.tree)?;
    if let Side::Outside(code) = namespace::fork_init(&host)? {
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
        .stdin(socket)
        .status()
        .with_context(|| format!("running {program}"))?;
    ensure!(status.success(), "{program} failed ({status})");
    let reaper = Reaper::new()?;
    while reaper.next_to_end().is_some() {}
    Ok(0)
}

fn make_bundle(config: &OciConfig) -> Result<()> {
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    mount::new("proc", "proc", "/proc", INERT | MountFlags::NOEXEC, "")?;
    mount::new("tmpfs", "tmpfs", "/run", INERT, "mode=755,size=64m")?;
    mount::bind(".", "/run/image")?;
    root::show_one_cpu("/run/agent")?;
    fs::copy("/proc/self/exe", format!("/run/agent{OCI_AGENT}")).context("copying the agent")?;
    fs::set_permissions(
        format!("/run/agent{OCI_AGENT}"),
        std::os::unix::fs::PermissionsExt::from_mode(0o500),
    )?;

    mount::new(
        "tmpfs",
        "tmpfs",
        "/run/scratch",
        INERT,
        &format!(
            "mode=755,nr_inodes={},size={}",
            flashpan_protocol::inodes(config.disk_bytes),
            config.disk_bytes
        ),
    )?;
    ["upper", "work"].iter().try_for_each(|dir| fs::create_dir(format!("/run/scratch/{dir}")))?;
    let layers =
        "lowerdir=/run/agent:/run/image,upperdir=/run/scratch/upper,workdir=/run/scratch/work,userxattr";
    mount::new("overlay", "overlay", &format!("{BUNDLE}/rootfs"), INERT, layers)?;
    Ok(fs::write(format!("{BUNDLE}/config.json"), &config.spec)?)
}

pub fn init(config: &OsStr) -> Result<u8> {
    let OciGuest { is_gvisor, guest } = serde_json::from_slice(config.as_encoded_bytes())?;
    let socket = Tube::from_stdin()?.into();
    let mut guest = Guest::new(guest, Wall::Oci { is_gvisor }, None);
    guest.scratch = Some(Scratch::sized_already(Path::new("/"))?);
    Server::new(guest, Reaper::new()?).serve_one(socket).map(|_| 0)
}
