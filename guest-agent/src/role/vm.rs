//! This role is the init of a microVM. It starts from an initramfs, so an image need not contain the agent.

use std::fs;

use anyhow::{Context, Result};
use flashpan_confine::cgroup::ControlGroup;
use flashpan_confine::mount::{self, MountFlags};
use flashpan_confine::net::route::Interface;
use flashpan_confine::seccomp::SyscallFilter;
use flashpan_protocol::{GuestConfig, VSOCK_PORT, network};
use rustix::system::RebootCommand;
use vsock::{VMADDR_CID_ANY, VsockListener};

use crate::cell_spawner::CellSpawner;
use crate::guest::{Guest, GuestIsolation, ProgramCgroup, VmGuest};
use crate::python::zygote::PythonZygote;
use crate::rootfs::{etc, shared};
use crate::server::{self, CellHandover};
use crate::sys::steal::StealCounters;

/// This much memory is kept from programs, for the kernel's own needs, the agent and the preloaded Python.
const RESERVED_MEMORY_BYTES: u64 = 32 << 20;

const SYSCTLS: [(&str, &str); 3] = [
    // A large allocation then meets the memory limit, as in a container, rather than failing early.
    ("vm/overcommit_memory", "1"),
    ("fs/protected_hardlinks", "1"),
    ("fs/protected_symlinks", "1"),
];

/// Boots the microVM and serves it. At the end it reboots, which makes Firecracker exit.
pub fn init() -> Result<u8> {
    if let Err(error) = boot_and_serve() {
        eprintln!("flashpan-agent: {error:#}");
    }
    // Returning would panic the kernel, whose dump would bury the reason.
    rustix::termios::tcdrain(std::io::stderr())?;
    rustix::system::reboot(RebootCommand::Restart)?;
    Ok(1)
}

fn boot_and_serve() -> Result<()> {
    let config: GuestConfig = serde_json::from_slice(&fs::read("/config.json")?)?;
    mount_shared_root()?;
    for (name, value) in SYSCTLS {
        fs::write(format!("/proc/sys/{name}"), value).with_context(|| format!("setting {name}"))?;
    }
    rustix::system::sethostname(etc::HOSTNAME.as_bytes())?;
    Interface::LOOPBACK.up().context("starting the loopback interface")?;
    if let Ok(interface) = Interface::find("eth0") {
        configure_interface(interface).context("setting up the network interface")?;
    }
    let guest = prepare_guest(config)?;

    let listener =
        VsockListener::bind_with_cid_port(VMADDR_CID_ANY, VSOCK_PORT).context("listening on vsock")?;
    let handover = server::serve_vsock(guest, listener)?;
    serve_from_cells(handover)
}

/// Makes the image, on the first drive, the root. The second drive is left at `/run/disk` as scratch space.
fn mount_shared_root() -> Result<()> {
    mount::new("devtmpfs", "devtmpfs", "/dev", MountFlags::NOSUID, "")?;
    mount::new("ext4", "/dev/vda", "/image", MountFlags::RDONLY, "")?;
    std::env::set_current_dir("/image")?;
    shared::mount_system_dirs()?;
    mount::bind("/dev/vdb", "run/disk")?;
    // An initramfs cannot be pivoted away from, only covered.
    rustix::mount::mount_move(".", "/").context("moving the image to the root")?;
    rustix::process::chroot(".")?;
    mount::new("sysfs", "sysfs", "/sys", mount::NOSUID_NODEV, "")?;
    mount::new("cgroup2", "cgroup2", "/sys/fs/cgroup", mount::NOSUID_NODEV, "favordynmods")
}

fn configure_interface(interface: Interface) -> std::io::Result<()> {
    interface.up()?;
    for subnet in [network::IPV4, network::IPV6] {
        interface.add_address(subnet.guest, subnet.prefix)?;
        interface.add_default_route(subnet.gateway)?;
    }
    Ok(())
}

/// Creates the programs' cgroup, and starts the preloaded Python with one idle worker.
fn prepare_guest(config: GuestConfig) -> Result<Guest> {
    let root_cgroup = ControlGroup::current()?;
    root_cgroup.delegate()?;
    let cgroup = root_cgroup.child("program");
    cgroup.create()?;
    let cgroup_files =
        ProgramCgroup { gauges: cgroup.open_counters()?, procs_files: cgroup.open_join_files()? };
    let system = rustix::system::sysinfo();
    let spare_memory_bytes =
        (system.totalram * u64::from(system.mem_unit)).saturating_sub(RESERVED_MEMORY_BYTES);
    let zygote = PythonZygote::start(&config, Some(SyscallFilter::inherited()?))?;

    let steal = StealCounters::open().context("opening /proc/stat")?;
    let isolation = GuestIsolation::Vm(VmGuest { cgroup, zygote, spare_memory_bytes, steal });
    let mut guest = Guest::new(config, isolation, Some(cgroup_files));
    guest.shared_root_mounts = Some(mount::copy_namespace()?);
    // The worker is forked before the snapshot. The later pivot carries it into the private root.
    guest.ensure_idle_worker()?;
    Ok(guest)
}

/// Goes back to the shared root, and from there forks cells until the host hangs up.
fn serve_from_cells(handover: CellHandover) -> Result<()> {
    let CellHandover { mut guest, host_socket } = handover;
    let zygote = match &mut guest.isolation {
        GuestIsolation::Vm(vm) => vm.zygote.take(),
        _ => None,
    };
    mount::enter_namespace(&guest.shared_root_mounts.take().context("this microVM has no cells")?)?;
    CellSpawner { sandbox: guest, zygote, host_socket }.run()
}
