//! Helpers: the embedded agent, run on the host for the steps that need a process without threads, such as entering
//! a user namespace.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use anyhow::{Context, Result};
use flashpan_confine::idmap::IdMap;
use flashpan_confine::ipc::IpcSocket;
use flashpan_confine::process::Confinement;
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::net::sockopt::{Timeout, set_socket_timeout};

use crate::agent_executable::AgentExecutable;
use crate::environment::is_root;
use crate::error::{HostError, setup_host_cure};
use crate::process::ChildProcess;
use crate::shortage::FlatError;
use crate::text::last_lines;
use crate::time::scaled_timeout;
use crate::tools;

/// This maps the user and group ids in images to ids on the host.
pub static IMAGE_ID_MAP: LazyLock<IdMap> = LazyLock::new(IdMap::detect);

/// This is the agent as a memfd. It is sealed, so that nothing which runs from it can alter what runs next.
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

/// A `Helper` is the command that starts the agent on the host in one of its roles.
#[derive(Debug)]
pub struct Helper {
    pub command: Command,
    /// This is applied to the process before the agent runs.
    pub confinement: Confinement,
    /// A role that makes a user namespace gets these ids in it.
    pub ids: Option<IdMap>,
    /// This user's own ids are mapped too, so that the helper can reach this user's files.
    maps_own_ids: bool,
}

impl Helper {
    /// Prepares the agent in `role`, with an empty environment.
    pub fn new(role: &str) -> Result<Helper> {
        let file = EXECUTABLE.as_ref().map_err(FlatError::new).context("loading the agent")?;
        let mut command = Command::new(format!("/proc/self/fd/{}", file.as_raw_fd()));
        command.arg0("flashpan-agent").arg(role).env_clear().stdout(Stdio::null());
        Ok(Helper { command, confinement: Confinement::default(), ids: None, maps_own_ids: false })
    }

    /// Prepares a role that becomes root over the images' ids, with this user's files still in reach.
    pub fn as_image_root(role: &str) -> Result<Helper> {
        Ok(Helper { ids: Some(*IMAGE_ID_MAP), maps_own_ids: true, ..Helper::new(role)? })
    }

    /// Prepares a helper that runs the host's `program` as root over the images' ids.
    pub fn program_as_image_root(program: &str) -> Result<Helper> {
        let mut helper = Helper::as_image_root("build")?;
        // Make's variables would steer the kernel's build; proxies and the mirror must get through.
        let is_passed_on =
            |name: &str| name.starts_with("FLASHPAN_") || name.to_ascii_lowercase().ends_with("_proxy");
        let env = std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_passed_on));
        helper.command.arg(program).envs(env).env("PATH", tools::search_path()).env("LC_ALL", "C.UTF-8");
        Ok(helper)
    }

    /// Starts the helper, and writes the id maps if it makes a user namespace. It blocks for a few milliseconds.
    pub fn start(mut self) -> Result<ChildProcess> {
        let (ours, theirs) = IpcSocket::pair()?;
        set_socket_timeout(&ours, Timeout::Recv, Some(scaled_timeout(30)))?;
        self.confinement.apply_to(&mut self.command);
        self.command.stdin(OwnedFd::from(theirs));
        let process = ChildProcess::spawn(&mut self.command, Some(ours)).context("starting the agent")?;
        // The command holds the helper's end of the socket pair, which would hide the helper's exit.
        drop(self.command);
        let Some(ids) = self.ids else { return Ok(process) };

        wait_for_user_namespace(&process)?;
        ids.apply(process.id(), self.maps_own_ids).map_err(|error| user_namespace_error(&error))?;
        process.ipc_socket()?.send(&(), &[])?;
        Ok(process)
    }

    /// Runs a command that writes little to standard error. A failure quotes the end of that output.
    pub fn run_blocking(mut self) -> Result<()> {
        let (mut stderr_reader, stderr_writer) = std::io::pipe()?;
        self.command.stderr(stderr_writer);
        let mut process = self.start()?;
        let mut stderr = Vec::new();
        stderr_reader.read_to_end(&mut stderr)?;
        if !process.wait_blocking()?.success() {
            return Err(FlatError::from_other_process(last_lines(&stderr, 5)).into());
        }
        Ok(())
    }
}

/// Waits until a helper reports that it has entered a new user namespace.
pub(crate) fn wait_for_user_namespace(helper: &ChildProcess) -> Result<()> {
    let (entered, _) = helper.ipc_socket()?.receive::<Result<(), String>>().context("starting the agent")?;
    Ok(entered.map_err(|message| user_namespace_error(&FlatError::from_other_process(message).into()))?)
}

/// Fails unless this user can make a user namespace and mount in it. Ubuntu allows only the first by default.
pub fn check_namespaces() -> Result<()> {
    Helper::program_as_image_root("true")?.run_blocking().map_err(|error| {
        match error.downcast::<HostError>() {
            Ok(host_error) => host_error.into(),
            Err(error) => user_namespace_error(&error).into(),
        }
    })
}

fn sysctl_is(name: &str, value: &str) -> bool {
    std::fs::read_to_string(format!("/proc/sys/{name}")).is_ok_and(|text| text.trim() == value)
}

/// Returns whether AppArmor keeps programs without a profile from using user namespaces.
pub fn apparmor_restricts_namespaces() -> bool {
    sysctl_is("kernel/apparmor_restrict_unprivileged_userns", "1")
}

/// Explains a failure to use a user namespace, with the cure that fits this host.
pub(crate) fn user_namespace_error(error: &anyhow::Error) -> HostError {
    let cure = if sysctl_is("user/max_user_namespaces", "0") {
        "run `sudo sysctl user.max_user_namespaces=65536`".into()
    } else if !is_root() && sysctl_is("kernel/unprivileged_userns_clone", "0") {
        "run `sudo sysctl kernel.unprivileged_userns_clone=1`".into()
    } else if !is_root() && apparmor_restricts_namespaces() {
        format!("{}, which adds an AppArmor profile", setup_host_cure())
    } else {
        "run Flashpan on the host, or in a container started with `--privileged`".into()
    };
    HostError::new(format!("user namespaces cannot be used here ({error:#})"), cure).caused_by(error.as_ref())
}
