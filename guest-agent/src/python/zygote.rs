//! The zygote is started once, and then forks workers on request.

use std::fs;
use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use flashpan_confine::ipc::IpcSocket;
use flashpan_confine::namespace::{self, Namespaces};
use flashpan_confine::process::{Confinement, ReapedChild};
use flashpan_confine::seccomp::SyscallFilter;
use flashpan_protocol::{GuestConfig, User};

use super::worker::PythonWorker;
use crate::spawn::stdio::ChildStdio;
use crate::spawn::{self, ProcessSpec, rlimits};
use crate::sys::signal::own_pidfd;

/// The zygote's code is written to this directory.
const HOOK_DIR: &str = "/run/python";
const HOOK_FILES: [(&str, &str); 3] = [
    ("sitecustomize.py", include_str!("preload.py")),
    ("flashpan_heap.py", include_str!("flashpan_heap.py")),
    ("flashpan_orphan.py", include_str!("flashpan_orphan.py")),
];

/// A cell's worker always has this pid there, since the only process before it is the cell's agent.
pub const CELL_WORKER_PID: u32 = 2;

/// A `PythonZygote` is an interpreter that has started and loaded its modules, and now only forks.
#[derive(Debug)]
pub struct PythonZygote {
    control: IpcSocket,
}

/// A `WorkerPlacement` says which kind of sandbox a worker is forked into.
#[derive(Debug, Clone, Copy)]
pub enum WorkerPlacement {
    /// The worker keeps the zygote's namespaces, and becomes the agent's child.
    Vm,
    /// The worker enters every namespace of the agent's container, and becomes the agent's child.
    Container,
    /// The worker enters the namespaces of the agent's cell, and stays the zygote's child.
    Cell,
    /// The worker enters the namespaces of the agent's cell, and becomes the agent's child. A cell can have several.
    RewindingCell,
}

/// A `ForkKind` is what the zygote is asked to fork. `preload.py` has the same numbers.
#[derive(Debug, Clone, Copy)]
enum ForkKind {
    Worker = 0,
    Zygote = 1,
    CellWorker = 2,
    HarnessZygote = 3,
    OrphanedCellWorker = 4,
}

impl PythonZygote {
    /// Starts the image's Python, and waits until it has loaded its modules and the harness. Returns `None` if the
    /// image has none to preload.
    ///
    /// Workers must end up under the default seccomp filter, so pass it as `filter` unless this process is
    /// under it already.
    pub fn start(config: &GuestConfig, filter: Option<SyscallFilter>) -> Result<Option<PythonZygote>> {
        PythonZygote::spawn(config, filter, true)
    }

    /// Starts a zygote that has no harness, and so is smaller and cheaper to fork. This process must be under the
    /// default seccomp filter.
    pub fn start_without_harness(config: &GuestConfig) -> Result<Option<PythonZygote>> {
        PythonZygote::spawn(config, None, false)
    }

    fn spawn(
        config: &GuestConfig,
        filter: Option<SyscallFilter>,
        loads_harness: bool,
    ) -> Result<Option<PythonZygote>> {
        let Some(interpreter) = &config.python else { return Ok(None) };
        fs::create_dir(HOOK_DIR)?;
        for (name, code) in HOOK_FILES {
            fs::write(format!("{HOOK_DIR}/{name}"), code)?;
        }
        let (control, zygote_end) = IpcSocket::pair()?;
        // Python sets up its streams for what it finds now, so these must be like a program's: no files.
        let (output_reader, output) = std::io::pipe()?;

        let Some(program) = spawn::find_on_image_path(config, &interpreter.program) else { return Ok(None) };
        let module_path: Vec<_> =
            [HOOK_DIR].into_iter().chain(config.env.get("PYTHONPATH").map(String::as_str)).collect();
        let mut command = spawn::image_command(config, &program);
        command.arg(&interpreter.script).env("PYTHONPATH", module_path.join(":"));
        let stdio = ChildStdio {
            stdin: zygote_end.into(),
            stdout: output.try_clone()?.into(),
            stderr: output.into(),
        };
        let confinement = Confinement {
            filter,
            rlimits: rlimits::defaults(interpreter.stack_bytes),
            ..Confinement::default()
        };
        ProcessSpec { command, stdio, confinement }.spawn().context("starting Python")?;

        let loaded = control
            .send(&(&interpreter.harness, loads_harness, &interpreter.modules), &[])
            .and_then(|()| control.receive::<()>());
        if loaded.is_err() {
            let mut text = String::new();
            output_reader.take(4096).read_to_string(&mut text)?;
            bail!("Python failed to start: {}", text.trim());
        }
        Ok(Some(PythonZygote { control }))
    }

    /// Has a worker forked into this process's sandbox, where it joins the cgroup and becomes `user`.
    pub fn fork_worker(
        &self,
        placement: WorkerPlacement,
        user: User,
        cgroup_procs: &[OwnedFd],
    ) -> Result<PythonWorker> {
        let (kind, namespaces) = match placement {
            WorkerPlacement::Vm => (ForkKind::Worker, Namespaces::empty()),
            WorkerPlacement::Container => (ForkKind::Worker, namespace::CONTAINER),
            WorkerPlacement::Cell => (ForkKind::CellWorker, namespace::CELL),
            WorkerPlacement::RewindingCell => (ForkKind::OrphanedCellWorker, namespace::CELL),
        };
        let (socket, worker_end) = UnixStream::pair()?;
        self.request_fork(kind, namespaces, user, worker_end.into(), cgroup_procs)?;
        PythonWorker::wait_until_ready(socket)
    }

    /// Exchanges this zygote for a fork of it that lives in this process's container, and has power over
    /// nothing else.
    pub fn fork_into_container(self) -> Result<PythonZygote> {
        let (control, zygote_end) = IpcSocket::pair()?;
        self.request_fork(
            ForkKind::Zygote,
            namespace::CONTAINER,
            User::with_uid_and_gid(0),
            zygote_end.into(),
            &[],
        )?;
        if let (Some(failure), _) = control.receive::<Option<String>>().context("no Python arrived")? {
            bail!("Python failed to start: {failure}");
        }
        Ok(PythonZygote { control })
    }

    /// Returns a fork of this zygote that loads the harness. It does not wait for that, but the first request does.
    pub fn fork_with_harness(&self) -> Result<PythonZygote> {
        let (control, zygote_end) = IpcSocket::pair()?;
        let root = User::with_uid_and_gid(0);
        self.request_fork(ForkKind::HarnessZygote, Namespaces::NEWPID, root, zygote_end.into(), &[])?;
        Ok(PythonZygote { control })
    }

    /// Reads how a cell's worker ended. Call it when the zygote's descriptor is readable.
    pub fn receive_worker_exit(&self) -> Result<ReapedChild> {
        let ((status, cpu_micros, peak_kib), _) =
            self.control.receive::<(i32, u64, u64)>().context("the loaded Python has gone")?;
        Ok(ReapedChild {
            pid: CELL_WORKER_PID,
            status: ExitStatus::from_raw(status),
            cpu: Duration::from_micros(cpu_micros),
            peak_resident_bytes: peak_kib << 10,
        })
    }

    /// Asks for a fork that enters these `namespaces` of this process, and answers on `socket`.
    fn request_fork(
        &self,
        kind: ForkKind,
        namespaces: Namespaces,
        user: User,
        socket: OwnedFd,
        cgroup_procs: &[OwnedFd],
    ) -> Result<()> {
        let agent = own_pidfd()?;
        let descriptors: Vec<_> =
            [&socket, &agent].into_iter().chain(cgroup_procs).map(AsFd::as_fd).collect();
        let request = (kind as u8, namespaces.bits(), user.uid, user.gid);
        self.control.send(&request, &descriptors).context("the loaded Python has gone")
    }
}

impl AsFd for PythonZygote {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.control.as_fd()
    }
}
