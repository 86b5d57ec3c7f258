//! Starting Firecracker confined: by its jailer as root, and by the agent's `jail` role otherwise.

use std::fs::{self, File, Permissions};
use std::io::{PipeReader, PipeWriter};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result};
use flashpan_confine::idmap::IdMap;
use flashpan_confine::namespace::Namespaces;
use flashpan_confine::process::{Confinement, kill_on_close};
use flashpan_host::cgroups::SandboxCgroup;
use flashpan_host::gateway::Gateway;
use flashpan_host::helper::Helper;
use flashpan_host::process::ChildProcess;
use flashpan_host::tenant::TenantResources;
use flashpan_host::uid::LeasedUid;
use flashpan_host::{is_root, random};
use rustix::process::{Resource, getegid, geteuid};
use tempfile::TempDir;

use super::machine::MachineConfig;
use super::release::{FirecrackerRelease, FirecrackerVersion};
use super::scratch_disk::ScratchDisk;

/// The name of Firecracker's API socket in a jail.
pub const API_SOCKET: &str = "api.sock";
/// The name of the socket that leads to the guest's vsock ports.
pub const VSOCK: &str = "vsock.sock";
/// The name of the image's read-only disk. A snapshot reopens its drives by their names.
pub const ROOT_DISK: &str = "root.ext4";
/// The name of the disk that holds all that the guest writes.
pub const SCRATCH_DISK: &str = "scratch.ext4";
/// The name of a snapshot's file of vCPU and device state.
pub const STATE: &str = "state";
/// The name of a snapshot's file of guest memory.
pub const MEMORY: &str = "memory";

/// Firecracker's own memory, the guest's page tables, and some cache for the disks.
const VMM_MEMORY: u64 = 128 << 20;
/// Device emulation runs beside the vCPUs.
const VMM_CPUS: f64 = 0.5;
const VMM_THREADS: u32 = 16;

/// A `JailFile` is a file of the host's that Firecracker may read.
#[derive(Debug)]
pub struct JailFile {
    /// The file's name in the jail.
    pub name: &'static str,
    pub source: PathBuf,
}

/// A `Lifetime` says whether a microVM can come to hold a long-lived sandbox, which decides how its memory is mapped.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Lifetime {
    /// It serves one run, one job or one step of a build, and may have huge pages.
    Short,
    /// Its writes are tracked for diff snapshots. It has no huge pages, since the host would fill in the free pages
    /// that the guest had given back to make them.
    MayBeLong,
}

/// A `JailSpec` describes a Firecracker to be started.
#[derive(Debug, Clone)]
pub struct JailSpec {
    pub release: FirecrackerRelease,
    pub machine: MachineConfig,
    /// The memory that its cgroup allows, besides Firecracker's own overhead.
    pub memory_bytes: u64,
    pub lifetime: Lifetime,
    pub resources: Arc<TenantResources>,
}

/// A `Jail` is a running Firecracker with its root directory and cgroup. Dropping it blocks until all of it has gone;
/// the fields are in the order that they must be dropped in.
#[derive(Debug)]
pub struct Jail {
    pub process: ChildProcess,
    root: File,
    root_path: PathBuf,
    _dir: TempDir,
    pub cgroup: Option<SandboxCgroup>,
    /// It is present if Firecracker's own jailer made the jail.
    pub jailer: Option<JailerLease>,
    pub machine: MachineConfig,
    pub lifetime: Lifetime,
    pub gateway: Option<Gateway>,
    pub release: FirecrackerRelease,
    /// The version of the Firecracker that runs, whatever has since become of its file.
    pub version: FirecrackerVersion,
    _resources: Arc<TenantResources>,
}

/// A `JailerLease` holds the uid that the jailer gave Firecracker, and the pipe whose closing kills it.
#[derive(Debug)]
pub struct JailerLease {
    _lifeline: PipeWriter,
    uid: LeasedUid,
}

impl JailSpec {
    /// Starts Firecracker. Also returns the pipe that carries its log and the guest's console.
    pub fn start(self) -> Result<(Jail, PipeReader)> {
        let id = format!("vm-{}", hex::encode(random::<6>()));
        let dir =
            tempfile::Builder::new().prefix(&id).rand_bytes(0).tempdir_in(&self.resources.process_dir.dir)?;
        // The layout is the jailer's.
        let program = self.release.firecracker.file_name().context("Firecracker's path has no file name")?;
        let root = dir.path().join(program).join(&id).join("root");
        fs::create_dir_all(&root)?;

        let cgroup = self.resources.create_cgroup("vm")?;
        let confinement = self.confinement(cgroup.as_ref())?;
        let (output, log) = std::io::pipe()?;
        let (process, jailer) = if is_root() {
            let (process, jailer) = self.start_jailer(&id, dir.path(), confinement, log)?;
            (process, Some(jailer))
        } else {
            (start_rootless(confinement, log)?, None)
        };
        // A rootless Firecracker is the root of its own user namespace.
        let owner = jailer.as_ref().map_or(0, |jailer: &JailerLease| jailer.uid.id);
        let gateway = if self.machine.has_network {
            Some(Gateway::open(process.network_namespace()?.as_fd(), Some(owner))?)
        } else {
            None
        };
        Ok((
            Jail {
                process,
                root: File::open(&root)?,
                root_path: root,
                _dir: dir,
                cgroup,
                jailer,
                machine: self.machine,
                lifetime: self.lifetime,
                gateway,
                version: self.release.version()?,
                release: self.release,
                _resources: self.resources,
            },
            output,
        ))
    }

    /// Returns the cgroup and rlimits to start under. The jailer's own cgroup flags write up to the hierarchy's root,
    /// so the group is joined before the jailer runs.
    fn confinement(&self, cgroup: Option<&SandboxCgroup>) -> Result<Confinement> {
        // The disk's own tables come on top of its size.
        let largest_file = (u64::from(2 * self.machine.disk_mib) << 20).max(self.machine.memory_bytes());
        let rlimits = vec![(Resource::Fsize, largest_file, largest_file), (Resource::Core, 0, 0)];
        let disables_huge_pages = self.lifetime == Lifetime::MayBeLong;
        let confinement = Confinement { rlimits, disables_huge_pages, ..Confinement::default() };
        let Some(SandboxCgroup(group)) = cgroup else { return Ok(confinement) };
        group.set_memory(with_vmm_overhead(self.memory_bytes))?;
        group.set_cpus(f64::from(self.machine.vcpus) + VMM_CPUS)?;
        group.set_processes(self.machine.vcpus + VMM_THREADS)?;
        Ok(Confinement { cgroup: group.open_join_files()?, ..confinement })
    }

    fn start_jailer(
        &self,
        id: &str,
        base: &Path,
        confinement: Confinement,
        log: PipeWriter,
    ) -> Result<(ChildProcess, JailerLease)> {
        let leased = LeasedUid::take()?;
        let uid = leased.id;
        let (stdin, lifeline) = std::io::pipe()?;
        let mut command = Command::new(self.release.jailer()?);
        command.args(["--id", id, "--uid", &uid.to_string(), "--gid", &uid.to_string(), "--exec-file"]);
        command.arg(&self.release.firecracker).arg("--chroot-base-dir").arg(base).arg("--").args(arguments());
        command.env_clear().stdin(stdin.try_clone()?).stdout(log.try_clone()?).stderr(log);
        let namespaces = Some(Namespaces::NEWNET | Namespaces::NEWIPC | Namespaces::NEWUTS);
        Confinement { namespaces, ..confinement }.apply_to(&mut command);

        let process = ChildProcess::spawn(&mut command, None).context("starting the jailer")?;
        // So that the VM ends with this process, even if this process is killed.
        kill_on_close(stdin.as_fd(), process.id())?;
        Ok((process, JailerLease { _lifeline: lifeline, uid: leased }))
    }
}

/// Starts the helper that jails Firecracker without root. The helper waits for [`Jail::provide_files`].
fn start_rootless(confinement: Confinement, log: PipeWriter) -> Result<ChildProcess> {
    let mut helper = Helper::new("jail")?;
    helper.ids = Some(IdMap::Single);
    helper.command.arg("/firecracker").args(arguments()).stdout(log.try_clone()?).stderr(log);
    helper.confinement = confinement;
    helper.start()
}

impl Jail {
    /// Returns whether this Firecracker still runs, and is the one that `spec` would start, of that `version`.
    pub fn matches(&mut self, spec: &JailSpec, version: FirecrackerVersion) -> bool {
        self.machine == spec.machine
            && self.lifetime == spec.lifetime
            && self.release.firecracker == spec.release.firecracker
            && self.version == version
            && self.process.status().is_none()
    }

    /// Puts `files` and the scratch disk in the jail.
    pub fn provide_files(&self, files: Vec<JailFile>, scratch: &ScratchDisk) -> Result<()> {
        scratch.write_to(&self.path(SCRATCH_DISK)).context("making the scratch disk")?;
        let Some(JailerLease { uid, .. }) = &self.jailer else {
            let mut mounts: Vec<_> = files.into_iter().map(|file| (file.name, file.source)).collect();
            mounts.push(("firecracker", self.release.firecracker.clone()));
            let mut devices = vec!["dev/kvm", "dev/urandom"];
            devices.extend(self.machine.has_network.then_some("dev/net/tun"));
            return Ok(self.process.ipc_socket()?.send(&(&self.root_path, devices, mounts), &[])?);
        };
        std::os::unix::fs::lchown(self.path(SCRATCH_DISK), Some(uid.id), Some(uid.id))?;
        for JailFile { name, source } in &files {
            fs::hard_link(source, self.path(name))
                .with_context(|| format!("linking {}", source.display()))?;
        }
        Ok(())
    }

    /// Limits Firecracker's cgroup to `memory_bytes`, plus Firecracker's own overhead.
    pub fn set_memory_limit(&self, memory_bytes: u64) -> Result<()> {
        match &self.cgroup {
            Some(SandboxCgroup(group)) => group.set_memory(with_vmm_overhead(memory_bytes)),
            None => Ok(()),
        }
    }

    /// Returns a path to a file in the jail, which is short enough for a socket's address.
    pub fn path(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.root.as_raw_fd()).into()
    }

    /// Gives Firecracker a copy of `source` that shares its blocks. If that fails, an empty file may be left.
    pub fn reflink(&self, source: &File, name: &str) -> std::io::Result<()> {
        let copy = File::create_new(self.path(name))?;
        let owner = self.jailer.as_ref().map(|jailer| jailer.uid.id);
        std::os::unix::fs::fchown(&copy, owner, owner)?;
        Ok(rustix::fs::ioctl_ficlone(&copy, source)?)
    }
}

/// Returns the files of the snapshot in `dir`.
pub fn snapshot_files(dir: &Path) -> Vec<JailFile> {
    [STATE, MEMORY].into_iter().map(|name| JailFile { name, source: dir.join(name) }).collect()
}

/// Makes a file this process's own, and readable by the uid of any jail that it is linked into.
pub fn make_readable_by_jails(path: &Path) -> Result<()> {
    rustix::fs::chown(path, Some(geteuid()), Some(getegid()))?;
    Ok(fs::set_permissions(path, Permissions::from_mode(0o444))?)
}

fn with_vmm_overhead(memory_bytes: u64) -> u64 {
    memory_bytes + memory_bytes / 64 + VMM_MEMORY
}

fn arguments() -> [&'static str; 4] {
    ["--api-sock", API_SOCKET, "--level", "Warn"]
}
