//! The `process` and `none` tiers: the host's own interpreters, under an agent in a temporary directory.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use flashpan_confine::landlock;
use flashpan_host::cgroups::Lease;
use flashpan_host::helper::Helper;
use flashpan_host::process::Process;
use flashpan_host::store::run_dir::RunDir;
use flashpan_host::uid::LeasedUid;
use flashpan_host::{HostError, is_root, label, setting};
use flashpan_image::{BASE, SUPPORT_FILES};
use flashpan_protocol::{Access, GuestConfig, GuestPath, ProcessConfig, USER_ID, User, WORKSPACE};
use flashpan_types::policy::{Control, RunSpec, Share, Tier};
use tempfile::TempDir;

use super::agent::Agent;
use super::{Settings, cannot_enforce};

const SYSTEM_PATH: &str = "/usr/local/bin:/usr/bin:/bin";
const STRONGER: &str = "tier container or vm";

#[derive(Debug)]
pub struct Processes {
    tier: Tier,
    guest: GuestConfig,
    private: Vec<PathBuf>,
    pub run_dir: Arc<RunDir>,
}

/// Dropping it blocks until all of it has gone; the fields are in the order that they must go in.
#[derive(Debug)]
pub struct Supervised {
    socket: UnixStream,
    _agent: Process,
    pub cgroup: Option<Lease>,
    dir: TempDir,
    uid: Option<LeasedUid>,
    backend: Arc<Processes>,
}

impl Processes {
    pub fn open(tier: Tier, run_dir: Arc<RunDir>, settings: &Settings) -> Result<Processes, HostError> {
        let is_confined = tier == Tier::Process;
        if is_confined && landlock::version() == 0 {
            return Err(HostError::new(
                "this kernel does not run Landlock",
                "add `landlock` to its `lsm=` boot parameter",
            ));
        }
        let path = setting("PATH").filter(|_| !is_confined).unwrap_or(SYSTEM_PATH.into());
        let env = BTreeMap::from([("PATH".into(), path), ("LANG".into(), "C.UTF-8".into())]);
        let guest = GuestConfig {
            env,
            python: None,
            label: settings.label.clone().filter(|_| is_confined),
            user: User::both(USER_ID),
            workspace: WORKSPACE.into(),
            home: "/home".into(),
            is_build: false,
        };
        let private = settings.private.iter().cloned().chain(std::env::home_dir()).collect();
        Ok(Processes { tier, guest, private, run_dir })
    }

    pub fn check(&self, job: &RunSpec) -> Result<(), HostError> {
        let (policy, wall) = (&job.policy, format!("tier {}", self.tier));
        let is_beyond = |control: &Control| {
            self.tier == Tier::None || matches!(control, Control::Proxy | Control::Commands)
        };
        if let Some(control) = policy.controls().find(is_beyond) {
            return Err(cannot_enforce(&wall, control.names().1, STRONGER));
        } else if self.tier == Tier::None && policy.counts_on_wall {
            return Err(cannot_enforce(&wall, "level` or `network.allow", "any other tier"));
        } else if self.tier == Tier::None && job.limits.cpus_requested {
            return Err(cannot_enforce(&wall, "limits.cpus", "any other tier"));
        } else if job.image.as_ref().is_some_and(|image| image != BASE) {
            let cause = format!("{wall} runs the host's own programs, and has no images");
            return Err(HostError::new(cause, format!("leave `image` out, or use {STRONGER}")));
        }
        let needs_mount = |problem: String| {
            Err(HostError::new(
                format!("{wall} has no mounts, so {problem}"),
                format!("change that, or use {STRONGER}"),
            ))
        };
        for share in &policy.shares {
            let is_nested = |outer: &Share| {
                outer != share
                    && is_lent(outer)
                    && (share.guest.below(&outer.guest).is_some() || share.host.starts_with(&outer.host))
            };
            if !share.is_in_workspace() && !share.is_in_place() {
                return needs_mount("a share must keep its own path or lie below /workspace".into());
            } else if is_lent(share) && share.guest == GuestPath::workspace() {
                return needs_mount("/workspace itself cannot be read-only".into());
            } else if policy.shares.iter().any(is_nested) {
                return needs_mount("one share cannot lie in another".into());
            } else if self.tier == Tier::Process && is_root() && is_lent(share) && !is_open_to_all(share) {
                let cause = format!(
                    "as root, {wall} runs programs under a uid of their own, which may not use {:?}",
                    share.host
                );
                return Err(HostError::new(
                    cause,
                    format!("open it and the directories above it to all users, or use {STRONGER}"),
                ));
            }
        }
        let is_shared =
            |path: &GuestPath| policy.shares.iter().any(|share| path.below(&share.guest).is_some());
        if policy.blocked.iter().any(|path| path.below(&GuestPath::workspace()).is_some() && !is_shared(path))
        {
            return needs_mount("it cannot block a path in /workspace that is in no share".into());
        }
        self.check_interpreter(job)
    }

    fn check_interpreter(&self, job: &RunSpec) -> Result<(), HostError> {
        let program = &job.language.compile.as_ref().unwrap_or(&job.language.run)[0];
        let path = &self.guest.env["PATH"];
        let found = std::env::split_paths(path).map(|dir| dir.join(program)).find(|file| file.is_file());
        let is_readable = |file: PathBuf| {
            let shares = job.policy.shares.iter().map(|share| &*share.host);
            self.tier == Tier::None
                || shares.chain(["/usr", "/bin"].map(Path::new)).any(|dir| file.starts_with(dir))
        };
        if found.and_then(|file| file.canonicalize().ok()).is_some_and(is_readable) {
            return Ok(());
        }
        let cause = format!("tier {} runs the host's own {program}, and there is none in {path}", self.tier);
        Err(HostError::new(cause, format!("install it there, or use {STRONGER}")))
    }

    pub async fn create(self: &Arc<Self>) -> Result<(Agent, Supervised)> {
        let backend = Arc::clone(self);
        let (agent, supervised) = Agent::launch(move || backend.launch()).await?;
        agent.greet().await.context("the supervisor did not start")?;
        Ok((agent, supervised))
    }

    fn launch(self: Arc<Self>) -> Result<(UnixStream, Supervised)> {
        let is_confined = self.tier == Tier::Process;
        let uid = (is_confined && is_root()).then(LeasedUid::take).transpose()?;
        // Not in the cache, which a leased uid could not reach.
        let dir =
            tempfile::Builder::new().prefix("flashpan-process-").tempdir().context("making a workspace")?;
        let support = dir.path().join("support");
        fs::create_dir(&support)?;
        for (name, text) in SUPPORT_FILES {
            fs::write(support.join(name), text)?;
            fs::set_permissions(support.join(name), Permissions::from_mode(0o644))?;
        }
        for passage in [dir.path(), &support] {
            fs::set_permissions(passage, Permissions::from_mode(0o711))?;
        }

        let cgroup = self.run_dir.lease_cgroup("process")?;
        let gauges = cgroup.as_ref().map(|lease| lease.0.gauges()).transpose()?;
        let entrances = cgroup.as_ref().map(|lease| lease.0.entrances()).transpose()?.unwrap_or_default();
        let (ours, theirs) = UnixStream::pair()?;
        let mut descriptors = vec![theirs.as_fd()];
        descriptors.extend(
            gauges.iter().flat_map(|gauges| gauges.descriptors()).chain(entrances.iter().map(AsFd::as_fd)),
        );
        let config = ProcessConfig {
            dir: dir.path().canonicalize()?,
            confined: is_confined,
            hidden: self.private.clone(),
            user: uid.as_ref().map(|uid| uid.id),
            cgroup: cgroup.is_some(),
            guest: self.guest.clone(),
        };
        let socket = ours.try_clone()?;
        let agent = Helper::new("process")?.start()?;
        agent.tube()?.send(&config, &descriptors)?;
        Ok((ours, Supervised { socket, _agent: agent, cgroup, dir, uid, backend: self }))
    }
}

/// Whether a program on the host uses the share in place. A writable one in the workspace is copied, as on
/// the other tiers.
pub fn is_lent(share: &Share) -> bool {
    share.access == Access::ReadOnly || !share.is_in_workspace()
}

fn is_open_to_all(share: &Share) -> bool {
    // A path that is not there gets a better error later.
    let allows = |path: &Path, bits: u32| {
        path.metadata().ok().is_none_or(|file| file.permissions().mode() & bits == bits)
    };
    let real = share.host.canonicalize().unwrap_or_else(|_| share.host.clone());
    allows(&real, if share.access == Access::ReadOnly { 0o4 } else { 0o6 })
        && real.ancestors().skip(1).all(|dir| allows(dir, 0o1))
}

impl Supervised {
    pub fn tier(&self) -> Tier {
        self.backend.tier
    }

    pub fn support_dir(&self) -> PathBuf {
        self.dir.path().join("support")
    }

    /// A program with no wall could lift its limits, so none is claimed for it.
    pub fn enforced(&self) -> Vec<&'static str> {
        if self.tier() == Tier::None {
            return Vec::new();
        }
        let mut controls = vec![
            "landlock",
            "seccomp",
            "no_new_privs",
            if self.uid.is_some() { "own_uid" } else { "single_uid" },
        ];
        controls.extend(Lease::controls(self.cgroup.as_ref()));
        controls.push("disk_watchdog");
        controls.extend(self.backend.guest.label.as_ref().map(label::name));
        controls
    }
}

impl Drop for Supervised {
    fn drop(&mut self) {
        // The agent then kills the program, clears up and ends. It may have done so already.
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}
