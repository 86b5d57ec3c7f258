//! The embedded agent, run on the host for the steps that need a process without threads.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use anyhow::{Context, Result, anyhow};
use flashpan_confine::idmap::IdMap;
use flashpan_confine::process::Confinement;
use flashpan_confine::tube::Tube;
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::net::sockopt::{Timeout, set_socket_timeout};

use super::agent_executable::AgentExecutable;
use super::process::Process;
use super::{HostError, is_root, last_lines, scaled_timeout, setup_host_cure, tools};

pub static IDS: LazyLock<IdMap> = LazyLock::new(IdMap::detect);

/// Sealed, so that nothing which runs from it can alter what runs next.
static EXECUTABLE: LazyLock<Result<File>> = LazyLock::new(|| {
    let create = |more| {
        rustix::fs::memfd_create("flashpan-agent", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING | more)
    };
    // Kernels before 6.3 do not know the flag that later ones may insist on.
    let mut file = File::from(create(MemfdFlags::EXEC).or_else(|_| create(MemfdFlags::empty()))?);
    file.write_all(AgentExecutable::get()?.bytes)?;
    rustix::fs::fcntl_add_seals(
        &file,
        SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL,
    )?;
    Ok(file)
});

#[derive(Debug)]
pub struct Helper {
    pub command: Command,
    pub confinement: Confinement,
    /// For a role that makes a user namespace.
    pub ids: Option<IdMap>,
    with_own_ids: bool,
}

impl Helper {
    /// The agent in one of its roles, with an empty environment.
    pub fn new(role: &str) -> Result<Helper> {
        let file = EXECUTABLE.as_ref().map_err(|error| anyhow!("loading the agent: {error}"))?;
        let mut command = Command::new(format!("/proc/self/fd/{}", file.as_raw_fd()));
        command.arg0("flashpan-agent").arg(role).env_clear().stdout(Stdio::null());
        Ok(Helper { command, confinement: Confinement::default(), ids: None, with_own_ids: false })
    }

    /// For a role that becomes the root of images' ids, with the caller's files still in reach.
    pub fn with_images_ids(role: &str) -> Result<Helper> {
        Ok(Helper { ids: Some(*IDS), with_own_ids: true, ..Helper::new(role)? })
    }

    /// Runs `program` as that root.
    pub fn build(program: &str) -> Result<Helper> {
        let mut helper = Helper::with_images_ids("build")?;
        // Make's variables would steer the kernel's build; proxies and the mirror must get through.
        let wanted =
            |name: &str| name.starts_with("FLASHPAN_") || name.to_ascii_lowercase().ends_with("_proxy");
        let env = std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(wanted));
        helper.command.arg(program).envs(env).env("PATH", tools::search_path()).env("LC_ALL", "C.UTF-8");

        Ok(helper)
    }

    /// Starts it and gives its user namespace, if it makes one, the ids. Blocks for a few milliseconds.
    pub fn start(mut self) -> Result<Process> {
        let (ours, theirs) = Tube::pair()?;
        set_socket_timeout(&ours, Timeout::Recv, Some(scaled_timeout(30)))?;
        self.confinement.apply_to(&mut self.command);
        self.command.stdin(OwnedFd::from(theirs));
        let process = Process::spawn(&mut self.command, Some(ours)).context("starting the agent")?;
        drop(self.command);
        let Some(ids) = self.ids else { return Ok(process) };

        let (entered, _) = process.tube()?.receive::<Result<(), String>>().context("starting the agent")?;
        entered.map_err(|error| namespaces_obstacle(&error))?;
        ids.apply(process.id(), self.with_own_ids)
            .map_err(|error| namespaces_obstacle(&format!("{error:#}")))?;
        process.tube()?.send(&(), &[])?;
        Ok(process)
    }

    /// Runs a command that says little, and fails with what it said.
    pub fn run_blocking(mut self) -> Result<()> {
        let (mut complaints, stderr) = std::io::pipe()?;
        self.command.stderr(stderr);
        let mut process = self.start()?;
        let mut text = Vec::new();
        std::io::Read::read_to_end(&mut complaints, &mut text)?;
        if process.wait_blocking()?.success() { Ok(()) } else { Err(anyhow!(last_lines(&text, 5))) }
    }
}

/// Whether this user can make a user namespace and mount in it. Ubuntu allows the first alone.
pub fn check_namespaces() -> Result<()> {
    Helper::build("true")?.run_blocking().map_err(|error| match error.downcast::<HostError>() {
        Ok(obstacle) => obstacle.into(),
        Err(error) => namespaces_obstacle(&format!("{error:#}")).into(),
    })
}

fn sysctl_is(name: &str, value: &str) -> bool {
    std::fs::read_to_string(format!("/proc/sys/{name}")).is_ok_and(|text| text.trim() == value)
}

pub fn apparmor_restricts_namespaces() -> bool {
    sysctl_is("kernel/apparmor_restrict_unprivileged_userns", "1")
}

fn namespaces_obstacle(error: &str) -> HostError {
    let cure = if sysctl_is("user/max_user_namespaces", "0") {
        "run `sudo sysctl user.max_user_namespaces=65536`".into()
    } else if !is_root() && sysctl_is("kernel/unprivileged_userns_clone", "0") {
        "run `sudo sysctl kernel.unprivileged_userns_clone=1`".into()
    } else if !is_root() && apparmor_restricts_namespaces() {
        format!("{}, which adds an AppArmor profile", setup_host_cure())
    } else {
        "run Flashpan on the host, or in a container started with `--privileged`".into()
    };
    HostError::new(format!("user namespaces cannot be used here ({error})"), cure)
}
