//! The init of a microVM. It starts from an initramfs, so an image need not contain it.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use flashpan_confine::cgroup::Group;
use flashpan_confine::entropy;
use flashpan_confine::mount::{self, MountFlags};
use flashpan_confine::net::route::Interface;
use flashpan_confine::process::Reaper;
use flashpan_confine::seccomp::Filter;
use flashpan_protocol::{GuestConfig, GuestLimits, VSOCK_PORT, network};
use rustix::system::RebootCommand;
use rustix::time::ClockId;
use vsock::{VMADDR_CID_ANY, VsockListener};

use crate::guest::{Cgroup, Guest, Wall};
use crate::program::python::Parent;
use crate::root;
use crate::scratch::Scratch;
use crate::server::Server;

/// Kept from the program for the kernel's own needs, the agent and the loaded interpreter.
const RESERVE: u64 = 32 << 20;

const SYSCTLS: [(&str, &str); 3] = [
    // A large allocation then meets the memory limit, as in a container, rather than failing early.
    ("vm/overcommit_memory", "1"),
    ("fs/protected_hardlinks", "1"),
    ("fs/protected_symlinks", "1"),
];

/// What the agent controls in a microVM, and the host controls in a container.
#[derive(Debug)]
pub struct Machine {
    pub group: Group,
    pub python: Option<Parent>,
    pub spare_memory: u64,
}

pub fn init() -> Result<u8> {
    if let Err(error) = boot() {
        eprintln!("flashpan-agent: {error:#}");
    }
    // Returning would panic the kernel, whose dump would bury the reason.
    rustix::termios::tcdrain(std::io::stderr())?;
    rustix::system::reboot(RebootCommand::Restart)?;
    Ok(1)
}

fn boot() -> Result<()> {
    let config: GuestConfig = serde_json::from_slice(&fs::read("/config.json")?)?;
    mount::new("devtmpfs", "devtmpfs", "/dev", MountFlags::NOSUID, "")?;
    mount::new("ext4", "/dev/vda", "/image", MountFlags::RDONLY, "")?;
    std::env::set_current_dir("/image")?;
    root::furnish_image()?;
    mount::bind("/dev/vdb", "run/disk")?;
    // An initramfs cannot be pivoted away from, only covered.
    rustix::mount::mount_move(".", "/").context("moving the image to the root")?;
    rustix::process::chroot(".")?;
    mount::new("sysfs", "sysfs", "/sys", mount::INERT, "")?;
    mount::new("cgroup2", "cgroup2", "/sys/fs/cgroup", mount::INERT, "favordynmods")?;

    for (name, value) in SYSCTLS {
        fs::write(format!("/proc/sys/{name}"), value).with_context(|| format!("setting {name}"))?;
    }
    rustix::system::sethostname(root::HOSTNAME.as_bytes())?;
    Interface::LOOPBACK.up().context("starting the loopback interface")?;
    if let Ok(interface) = Interface::find("eth0") {
        connect(interface).context("setting up the network interface")?;
    }

    let top = Group::own()?;
    top.delegate()?;
    let group = top.child("program");
    group.create()?;
    let cgroup = Cgroup { gauges: group.gauges()?, entrances: group.entrances()? };
    let memory = rustix::system::sysinfo();
    let spare_memory = (memory.totalram * u64::from(memory.mem_unit)).saturating_sub(RESERVE);
    let python = Parent::start(&config, Some(Filter::inherited()?))?;
    let mut guest = Guest::new(config, Wall::Vm(Machine { group, python, spare_memory }), Some(cgroup));

    guest.pristine = Some(mount::keep_copy()?);
    // The worker is forked before the snapshot; the later pivot carries it into the private root.
    guest.preload()?;

    let listener =
        VsockListener::bind_with_cid_port(VMADDR_CID_ANY, VSOCK_PORT).context("listening on vsock")?;
    Server::new(guest, Reaper::new()?).serve_forever(listener)
}

fn connect(interface: Interface) -> std::io::Result<()> {
    interface.up()?;
    for subnet in [network::IPV4, network::IPV6] {
        interface.add_address(subnet.guest, subnet.prefix)?;
        interface.add_default_route(subnet.gateway)?;
    }
    Ok(())
}

impl Machine {
    /// Everything that must differ between the clones of one snapshot.
    pub fn wake(&self, entropy: &[u8; 32], since_epoch: Duration) -> Result<()> {
        rustix::time::clock_settime(ClockId::Realtime, since_epoch.try_into()?)
            .context("setting the clock")?;
        entropy::reseed(entropy).context("reseeding the kernel")
    }

    pub fn enter(&self, config: &GuestConfig) -> Result<Scratch> {
        let scratch = Scratch::on_disk("/run/disk")?;
        root::enter_private(root::Wall::Vm, config)?;
        Ok(scratch)
    }

    pub fn limit(&self, limits: &GuestLimits) -> Result<()> {
        let (spare, memory) = (self.spare_memory, limits.memory_bytes.unwrap_or(self.spare_memory));
        ensure!(memory <= spare, "this kernel leaves a program only {} MiB of the VM's memory", spare >> 20);
        self.group.set_memory(memory)?;
        self.group.set_processes(limits.processes)?;
        self.group.set_cpus(limits.cpus)
    }
}
