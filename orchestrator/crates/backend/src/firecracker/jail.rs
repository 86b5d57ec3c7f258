//! Starting Firecracker confined: by its jailer as root, and by the agent's `jail` role otherwise.

use std::fs::{self, File};
use std::io::{PipeReader, PipeWriter};
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result};
use flashpan_confine::idmap::IdMap;
use flashpan_confine::namespace::Namespaces;
use flashpan_confine::process::{Confinement, kill_on_close};
use flashpan_host::cgroups::Lease;
use flashpan_host::gateway::Gateway;
use flashpan_host::helper::Helper;
use flashpan_host::process::Process;
use flashpan_host::store::run_dir::RunDir;
use flashpan_host::uid::LeasedUid;
use flashpan_host::{is_root, random};
use rustix::process::Resource;
use tempfile::TempDir;

use super::release::Release;
use super::scratch::Disk;
use super::{SCRATCH_DISK, Shape};

pub const API_SOCKET: &str = "api.sock";

/// Firecracker's own memory, the guest's page tables, and some cache for the disks.
const VMM_MEMORY: u64 = 128 << 20;
/// Device emulation runs beside the vCPUs.
const VMM_CPUS: f64 = 0.5;
const VMM_THREADS: u32 = 16;

/// Files that Firecracker may read, by their names in the jail.
pub type Shared = Vec<(&'static str, PathBuf)>;

#[derive(Debug, Clone)]
pub struct Plan {
    pub release: Release,
    pub shape: Shape,
    pub memory_bytes: u64,
    pub run_dir: Arc<RunDir>,
}

/// Dropping it blocks until all of it has gone; the fields are in the order that they must go in.
#[derive(Debug)]
pub struct Jail {
    pub process: Process,
    root: File,
    root_path: PathBuf,
    _dir: TempDir,
    pub cgroup: Option<Lease>,
    /// Present under the real jailer.
    pub jailer: Option<Jailed>,
    pub shape: Shape,
    pub gateway: Option<Gateway>,
    pub release: Release,
    /// Of the program that runs, whatever has since become of its file.
    pub version: [u32; 3],
    _run_dir: Arc<RunDir>,
}

#[derive(Debug)]
pub struct Jailed {
    _lifeline: PipeWriter,
    uid: LeasedUid,
}

impl Plan {
    /// Also returns the pipe that has Firecracker's log and the guest's console.
    pub fn start(self) -> Result<(Jail, PipeReader)> {
        let id = format!("vm-{}", hex::encode(random::<6>()));
        let dir = tempfile::Builder::new().prefix(&id).rand_bytes(0).tempdir_in(&self.run_dir.dir)?;
        // The layout is the jailer's.
        let program = self.release.firecracker.file_name().context("Firecracker's path has no file name")?;
        let root = dir.path().join(program).join(&id).join("root");
        fs::create_dir_all(&root)?;

        let cgroup = self.run_dir.lease_cgroup("vm")?;
        let confinement = self.confinement(cgroup.as_ref())?;
        let (output, log) = std::io::pipe()?;
        let (process, jailer) = match is_root() {
            true => self.start_jailer(&id, dir.path(), confinement, log).map(|(p, held)| (p, Some(held)))?,
            false => (start_rootless(confinement, log)?, None),
        };
        // A rootless Firecracker is the root of its own user namespace.
        let owner = jailer.as_ref().map_or(0, |jailed: &Jailed| jailed.uid.id);
        let gateway = self
            .shape
            .has_network
            .then(|| Gateway::open(process.network_namespace()?.as_fd(), Some(owner)))
            .transpose()?;
        Ok((
            Jail {
                process,
                root: File::open(&root)?,
                root_path: root,
                _dir: dir,
                cgroup,
                jailer,
                shape: self.shape,
                gateway,
                version: self.release.version()?,
                release: self.release,
                _run_dir: self.run_dir,
            },
            output,
        ))
    }

    /// The jailer's own cgroup flags write up to the hierarchy's root, so the group is joined before it runs.
    fn confinement(&self, cgroup: Option<&Lease>) -> Result<Confinement> {
        // The disk's own tables come on top of its size.
        let largest_file = (u64::from(2 * self.shape.disk_mib) << 20).max(self.shape.memory_bytes());
        let rlimits = vec![(Resource::Fsize, largest_file, largest_file), (Resource::Core, 0, 0)];
        let Some(Lease(group)) = cgroup else { return Ok(Confinement { rlimits, ..Confinement::default() }) };
        group.set_memory(with_overhead(self.memory_bytes))?;
        group.set_cpus(f64::from(self.shape.vcpus) + VMM_CPUS)?;
        group.set_processes(self.shape.vcpus + VMM_THREADS)?;
        Ok(Confinement { cgroup: group.entrances()?, rlimits, ..Confinement::default() })
    }

    fn start_jailer(
        &self,
        id: &str,
        base: &Path,
        confinement: Confinement,
        log: PipeWriter,
    ) -> Result<(Process, Jailed)> {
        let leased = LeasedUid::take()?;
        let uid = leased.id;
        let (stdin, lifeline) = std::io::pipe()?;
        let mut command = Command::new(self.release.jailer()?);
        command.args(["--id", id, "--uid", &uid.to_string(), "--gid", &uid.to_string(), "--exec-file"]);
        command.arg(&self.release.firecracker).arg("--chroot-base-dir").arg(base).arg("--").args(arguments());
        command.env_clear().stdin(stdin.try_clone()?).stdout(log.try_clone()?).stderr(log);
        let namespaces = Some(Namespaces::NEWNET | Namespaces::NEWIPC | Namespaces::NEWUTS);
        Confinement { namespaces, ..confinement }.apply_to(&mut command);

        let process = Process::spawn(&mut command, None).context("starting the jailer")?;
        // So that the VM ends with this process, even if this process is killed.
        kill_on_close(stdin.as_fd(), process.id())?;
        Ok((process, Jailed { _lifeline: lifeline, uid: leased }))
    }
}

/// It goes no further until it is furnished.
fn start_rootless(confinement: Confinement, log: PipeWriter) -> Result<Process> {
    let mut helper = Helper::new("jail")?;
    helper.ids = Some(IdMap::Single);
    helper.command.arg("/firecracker").args(arguments()).stdout(log.try_clone()?).stderr(log);
    helper.confinement = confinement;
    helper.start()
}

impl Jail {
    /// Whether it still runs, and is what the plan would start.
    pub fn fits(&mut self, plan: &Plan, version: [u32; 3]) -> bool {
        (self.shape, &self.release.firecracker, self.version)
            == (plan.shape, &plan.release.firecracker, version)
            && self.process.status().is_none()
    }

    pub fn furnish(&self, mut shared: Shared, scratch: &Disk) -> Result<()> {
        scratch.write_to(&self.path(SCRATCH_DISK)).context("making the scratch disk")?;
        let Some(Jailed { uid, .. }) = &self.jailer else {
            shared.push(("firecracker", self.release.firecracker.clone()));
            let mut devices = vec!["dev/kvm", "dev/urandom"];
            devices.extend(self.shape.has_network.then_some("dev/net/tun"));
            return Ok(self.process.tube()?.send(&(&self.root_path, devices, shared), &[])?);
        };
        std::os::unix::fs::lchown(self.path(SCRATCH_DISK), Some(uid.id), Some(uid.id))?;
        shared.iter().try_for_each(|(name, source)| {
            fs::hard_link(source, self.path(name)).with_context(|| format!("linking {}", source.display()))
        })
    }

    /// A path to a file in the jail that is short enough for a socket's address.
    pub fn path(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.root.as_raw_fd()).into()
    }

    /// Gives Firecracker a copy of `source` that shares its blocks. If that fails, an empty file may be left.
    pub fn reflink(&self, source: &File, name: &str) -> std::io::Result<()> {
        let copy = File::create_new(self.path(name))?;
        let owner = self.jailer.as_ref().map(|jailed| jailed.uid.id);
        std::os::unix::fs::fchown(&copy, owner, owner)?;
        Ok(rustix::fs::ioctl_ficlone(&copy, source)?)
    }
}

pub fn with_overhead(memory_bytes: u64) -> u64 {
    memory_bytes + memory_bytes / 64 + VMM_MEMORY
}

fn arguments() -> [&'static str; 4] {
    ["--api-sock", API_SOCKET, "--level", "Warn"]
}
