//! The `container` tier through an OCI runtime of the operator's choosing, such as runc or gVisor.

use std::io::{PipeReader, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use flashpan_confine::idmap::IdMap;
use flashpan_host::cgroups::SandboxCgroup;
use flashpan_host::helper::{Helper, IMAGE_ID_MAP};
use flashpan_host::process::ChildProcess;
use flashpan_host::shortage::FlatError;
use flashpan_host::tenant::TenantResources;
use flashpan_host::{HostError, label, last_lines, scaled_timeout, setup_host_cure, tools};
use flashpan_image::Image;
use flashpan_protocol::{GuestLimits, OCI_AGENT, OciConfig, OciGuestConfig};
use flashpan_types::policy::{Control, Policy};
use serde_json::json;

use crate::agent::AgentClient;
use crate::capabilities::cannot_enforce;
use crate::settings::OciRuntime;
use crate::spec::SandboxSpec;

/// The runtime and the agent share the program's cgroup, so it has room for them and is only a backstop.
const RUNTIME_MEMORY: u64 = 256 << 20;
const RUNTIME_TASKS: u32 = 256;

/// The capabilities that the agent needs to give a program its files, confine it and end it. The program gets none.
const CAPABILITIES: [&str; 9] = [
    "CAP_CHOWN",
    "CAP_DAC_OVERRIDE",
    "CAP_FOWNER",
    "CAP_KILL",
    "CAP_SETGID",
    "CAP_SETUID",
    "CAP_SETPCAP",
    "CAP_SYS_ADMIN",
    "CAP_SYS_PTRACE",
];

/// An `OciBackend` starts the containers of one image through an OCI runtime.
#[derive(Debug)]
pub struct OciBackend {
    pub image: Image,
    runtime: OciRuntime,
    /// The first line of the runtime's `--version`.
    pub version: String,
    is_gvisor: bool,
    pub resources: Arc<TenantResources>,
}

/// An `OciContainer` owns the helper that runs the OCI runtime. Dropping it blocks until all of it has gone; the fields
/// are in the order that they must be dropped in.
#[derive(Debug)]
pub struct OciContainer {
    helper: ChildProcess,
    stderr_reader: PipeReader,
    pub network_namespace: OwnedFd,
    pub cgroup: Option<SandboxCgroup>,
    pub backend: Arc<OciBackend>,
}

impl OciBackend {
    /// Finds the runtime, and checks that it can be used on this host.
    pub fn open(image: Image, runtime: &OciRuntime, resources: Arc<TenantResources>) -> Result<OciBackend> {
        let missing = || {
            HostError::new(
                format!("the OCI runtime {:?} cannot be run", runtime.program),
                "install it, or correct `container.runtime`",
            )
        };
        let program = tools::find(&runtime.program).ok_or_else(missing)?;
        let version = Command::new(&program).arg("--version").output().map_err(|_| missing())?.stdout;
        let version = last_lines(version.split(|&byte| byte == b'\n').next().unwrap_or_default(), 1);
        let is_gvisor = version.starts_with("runsc");
        if *IMAGE_ID_MAP == IdMap::Single {
            return Err(HostError::new("an OCI runtime needs subordinate uids", setup_host_cure()).into());
        } else if is_gvisor && image.guest.label.is_some() {
            return Err(HostError::new(
                "gVisor has neither AppArmor nor SELinux",
                "take the label or the runtime out of the configuration",
            )
            .into());
        }
        let runtime = OciRuntime { program: program.display().to_string(), flags: runtime.flags.clone() };
        Ok(OciBackend { image, runtime, version, is_gvisor, resources })
    }

    /// Returns whether a container that was started with the spec `started` can serve a caller who has `asked`.
    pub fn can_serve(&self, started: &SandboxSpec, asked: &SandboxSpec) -> bool {
        started.limits.disk_mib == asked.limits.disk_mib
            && (!self.is_gvisor || started.network == asked.network)
    }

    /// Refuses a policy that the runtime cannot enforce. gVisor has no Landlock, cannot hand a system call to the
    /// agent, and cannot restrict a mount once it is made.
    pub fn check(&self, policy: &Policy) -> Result<(), HostError> {
        let is_unenforceable = |control: &Control| {
            self.is_gvisor
                && !matches!(control, Control::EgressProxy | Control::NoSpawn | Control::StrictSyscalls)
        };
        let alternative = "tier vm, or tier container without that runtime";
        match policy.controls().find(is_unenforceable) {
            Some(control) => Err(cannot_enforce("gVisor", control.names().1, alternative)),
            None => Ok(()),
        }
    }

    /// Starts a container, and connects to its agent.
    pub async fn create(self: &Arc<Self>, spec: &SandboxSpec) -> Result<(AgentClient, OciContainer)> {
        let backend = Arc::clone(self);
        let spec = spec.clone();
        let (agent, container) = AgentClient::launch(move || backend.launch(&spec)).await?;
        if let Ok(Ok(())) = tokio::time::timeout(scaled_timeout(30), agent.ping()).await {
            return Ok((agent, container));
        }
        let last_error_lines = tokio::task::spawn_blocking(move || {
            drop(container.helper);
            let mut text = Vec::new();
            container.stderr_reader.take(64 << 10).read_to_end(&mut text).map(|_| last_lines(&text, 10))
        });
        let message =
            format!("{} did not start a container: {}", self.runtime.program, last_error_lines.await??);
        Err(FlatError::from_other_process(message).into())
    }

    fn launch(self: Arc<Self>, spec: &SandboxSpec) -> Result<(UnixStream, OciContainer)> {
        let cgroup = self.resources.create_cgroup("container")?;
        let (stderr_reader, stderr) = std::io::pipe()?;
        let mut helper = Helper::new("runtime")?;
        helper.command.stderr(stderr);
        helper.confinement.cgroup =
            cgroup.as_ref().map(|cgroup| cgroup.0.open_join_files()).transpose()?.unwrap_or_default();
        let helper = self.resources.start_container_helper(helper, &self.image.tree())?;
        let network_namespace = helper.network_namespace().context("opening the container's network")?;

        // The cgroup and the network namespace are ours. To gVisor, that namespace is the host's network.
        // Shared access has it write files through, where the disk limit is.
        let own_flags: &[&str] = match (self.is_gvisor, spec.network) {
            (true, true) => &["--ignore-cgroups", "--file-access=shared", "--network=host"],
            (true, false) => &["--ignore-cgroups", "--file-access=shared", "--network=none"],
            (false, _) => &["--rootless=true"],
        };
        let mut command = [std::slice::from_ref(&self.runtime.program), &self.runtime.flags].concat();
        command.extend(own_flags.iter().copied().map(String::from));
        let config = OciConfig {
            tree: self.image.tree(),
            command,
            spec: self.runtime_spec()?,
            disk_bytes: spec.limits.disk_bytes(),
        };
        let (ours, theirs) = UnixStream::pair()?;
        helper.ipc_socket()?.send(&config, &[theirs.as_fd()])?;
        Ok((ours, OciContainer { helper, stderr_reader, network_namespace, cgroup, backend: self }))
    }

    /// Returns the bundle's `config.json`.
    fn runtime_spec(&self) -> Result<String> {
        let guest = serde_json::to_string(&OciGuestConfig {
            is_gvisor: self.is_gvisor,
            guest: self.image.guest.clone(),
        })?;
        let mount = |place: &str, kind: &str, options: &[&str]| json!({"destination": place, "type": kind, "source": kind, "options": options});
        let namespaces = ["pid", "mount", "ipc", "uts"].map(|kind| json!({"type": kind}));
        let spec = json!({
            "ociVersion": "1.0.2",
            "hostname": "sandbox",
            "root": {"path": "rootfs"},
            "process": {
                "args": [OCI_AGENT, "oci", guest], "cwd": "/", "user": {"uid": 0, "gid": 0}, "noNewPrivileges": true,
                "capabilities": {"bounding": CAPABILITIES, "effective": CAPABILITIES, "permitted": CAPABILITIES},
            },
            "mounts": [
                mount("/proc", "proc", &["nosuid", "nodev", "noexec"]),
                mount("/dev", "tmpfs", &["nosuid", "mode=755", "size=64k"]),
                mount("/dev/pts", "devpts", &["nosuid", "noexec", "newinstance", "ptmxmode=0666", "mode=0620"]),
                mount("/dev/shm", "tmpfs", &["nosuid", "nodev", "mode=1777", "size=64m"]),
            ],
            "linux": {"namespaces": namespaces, "maskedPaths": ["/proc/cmdline", "/proc/keys", "/proc/key-users"]},
        });
        Ok(spec.to_string())
    }
}

impl OciContainer {
    /// Returns the names of the controls that the host enforces.
    pub fn enforced(&self) -> Vec<&'static str> {
        let mut controls = vec!["oci_runtime"];
        controls.extend(self.backend.is_gvisor.then_some("gvisor"));
        controls.extend(["namespaces", "seccomp", "no_new_privs", "uid_range"]);
        controls.extend(SandboxCgroup::enforced_controls(None));
        controls.extend(self.cgroup.iter().flat_map(|cgroup| SandboxCgroup::enforced_controls(Some(cgroup))));
        controls.extend(self.backend.image.guest.label.as_ref().map(label::name));
        controls
    }

    /// Sets the cgroup's limits, with room for the runtime and the agent.
    pub fn apply_limits(&self, limits: &GuestLimits) -> Result<()> {
        let memory_bytes = limits.memory_bytes.map(|bytes| bytes + limits.disk_bytes + RUNTIME_MEMORY);
        // gVisor has up to two of the host's tasks for each of the program's.
        let backstop =
            GuestLimits { memory_bytes, processes: 2 * limits.processes + RUNTIME_TASKS, ..*limits };
        match &self.cgroup {
            Some(cgroup) => cgroup.set_limits(&backstop),
            None => Ok(()),
        }
    }

    /// Returns the cgroup's count of CPU time under gVisor, which itself counts waiting for the host's CPUs as use.
    pub fn host_cpu_time(&self) -> Option<Duration> {
        let SandboxCgroup(group) =
            self.cgroup.as_ref().filter(|cgroup| self.backend.is_gvisor && cgroup.0.limits_cpu())?;
        group.open_counters().and_then(|counters| counters.cpu()).ok()
    }

    /// Returns whether the kernel has killed a process in the container for its memory.
    pub fn was_oom_killed(&self) -> bool {
        self.cgroup.as_ref().is_some_and(|cgroup| {
            cgroup.0.open_counters().and_then(|counters| counters.memory_kills()).is_ok_and(|kills| kills > 0)
        })
    }
}
