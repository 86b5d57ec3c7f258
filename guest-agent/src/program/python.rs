//! The agent's side of preloaded Python. `preload.py` is the other.

use std::fs;
use std::io::{Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use flashpan_confine::namespace::{self, Namespaces};
use flashpan_confine::process::{Confinement, Reaped};
use flashpan_confine::seccomp::{self, Filter};
use flashpan_confine::tube::{Tube, send_with_descriptors};
use flashpan_protocol::{GuestConfig, Interpreter, Label, Run, User};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, waitid};

use super::{Seal, mounts, spawn};
use crate::guest::Guest;

const HOOK_DIR: &str = "/run/python";

/// Variables that the loader, the C library, Python or a numerical library read once, at start-up.
const STARTUP_PREFIXES: [&str; 11] =
    ["PYTHON", "LD_", "LC_", "MALLOC_", "GLIBC_", "OMP_", "OPENBLAS_", "MKL_", "NPY_", "NUMPY_", "PANDAS_"];
const STARTUP_NAMES: [&str; 7] = ["LANG", "LANGUAGE", "LOCPATH", "GCONV_PATH", "HOME", "TZ", "TZDIR"];

/// Asks a worker to flush its output and kill itself. Returns whether it was asked: a program that has
/// become another by `exec` no longer catches the signal, and would die of the wrong one.
pub fn last_call(pid: u32) -> bool {
    let status = fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
    let caught = |line: &str| u64::from_str_radix(line.strip_prefix("SigCgt:")?.trim(), 16).ok();
    let caught = String::from_utf8_lossy(&status).lines().find_map(caught).unwrap_or(0);
    caught >> (Signal::POWER.as_raw() - 1) & 1 == 1
        && Pid::from_raw(pid.cast_signed())
            .is_some_and(|pid| rustix::process::kill_process(pid, Signal::POWER).is_ok())
}

/// An interpreter that has started and loaded its modules, and now only forks.
#[derive(Debug)]
pub struct Parent {
    control: Tube,
}

/// A fork of the [`Parent`], inside the sandbox and without privileges, that waits for a program.
#[derive(Debug)]
pub struct Worker {
    pub pid: u32,
    socket: UnixStream,
}

/// What the [`Parent`] is to fork.
#[derive(Debug, Clone, Copy)]
enum Fork {
    Worker = 0,
    Heir = 1,
    CellsWorker = 2,
}

/// The first process of a cell is its agent.
const CELLS_WORKER: u32 = 2;

impl Parent {
    /// Workers must end up under the default filter, so pass it unless the caller is under it already.
    pub fn start(config: &GuestConfig, filter: Option<Filter>) -> Result<Option<Parent>> {
        let Some(interpreter) = config.python.clone() else { return Ok(None) };
        fs::create_dir(HOOK_DIR)?;
        fs::write(format!("{HOOK_DIR}/sitecustomize.py"), include_str!("preload.py"))?;
        let (control, theirs) = Tube::pair()?;
        // Python sets up its streams for what it finds now, so these must be like a program's: no files.
        let (mut complaints, output) = std::io::pipe()?;

        let Some(program) = spawn::find(config, &interpreter.program) else { return Ok(None) };
        let path: Vec<_> =
            [HOOK_DIR].into_iter().chain(config.env.get("PYTHONPATH").map(String::as_str)).collect();
        let mut command = spawn::command(config, &program);
        command.arg(&interpreter.script).env("PYTHONPATH", path.join(":"));
        command.stdin(OwnedFd::from(theirs)).stdout(output.try_clone()?).stderr(output);
        Confinement { filter, rlimits: spawn::rlimits(interpreter.stack_bytes), ..Confinement::default() }
            .apply_to(&mut command);
        command.spawn().context("starting Python")?;
        drop(command);

        if control
            .send(&(&interpreter.harness, &interpreter.modules), &[])
            .and_then(|()| control.receive::<()>())
            .is_err()
        {
            let mut text = String::new();
            complaints.by_ref().take(4096).read_to_string(&mut text)?;
            bail!("Python failed to start: {}", text.trim());
        }
        Ok(Some(Parent { control }))
    }

    fn ask(
        &self,
        fork: Fork,
        namespaces: Namespaces,
        user: User,
        link: OwnedFd,
        entrances: &[OwnedFd],
    ) -> Result<()> {
        let agent = super::own_pidfd()?;
        let descriptors: Vec<_> = [&link, &agent].into_iter().chain(entrances).map(AsFd::as_fd).collect();
        let request = (fork as u8, namespaces.bits(), user.uid, user.gid);
        self.control.send(&request, &descriptors).context("the loaded Python has gone")
    }

    /// Has a worker forked into these `namespaces` of the caller. The caller becomes its parent, unless it is a cell.
    pub fn send_worker(&self, namespaces: Namespaces, guest: &Guest) -> Result<Worker> {
        let (mut socket, theirs) = UnixStream::pair()?;
        let fork = if guest.cell.is_some() { Fork::CellsWorker } else { Fork::Worker };
        self.ask(fork, namespaces, guest.config.user, theirs.into(), guest.entrances())?;

        let mut answer = [0; 512];
        let length = socket.read(&mut answer)?;
        let answer = String::from_utf8_lossy(&answer[..length]);
        let pid = answer.parse().ok().with_context(|| format!("no Python worker arrived: {answer:?}"))?;
        Ok(Worker { pid, socket })
    }

    /// Trades it for a fork of it that lives in the caller's container, and has power over nothing else.
    pub fn send_heir(self) -> Result<Parent> {
        let (control, theirs) = Tube::pair()?;
        self.ask(Fork::Heir, namespace::CONTAINER, User::both(0), theirs.into(), &[])?;
        control.receive::<()>().context("no Python arrived")?;
        Ok(Parent { control })
    }

    /// How a cell's worker ended. Call it when this is readable.
    pub fn reaped(&self) -> Result<Reaped> {
        let ((status, micros, kib), _) =
            self.control.receive::<(i32, u64, u64)>().context("the loaded Python has gone")?;
        let (status, cpu) = (ExitStatus::from_raw(status), Duration::from_micros(micros));
        Ok(Reaped { pid: CELLS_WORKER, status, cpu, peak_resident_bytes: kib << 10 })
    }
}

impl AsFd for Parent {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.control.as_fd()
    }
}

impl Worker {
    /// Given a program, it would sit until the timeout, and that would be taken for the program's doing.
    pub fn is_frozen(&self) -> bool {
        let peek = WaitIdOptions::STOPPED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        Pid::from_raw(self.pid.cast_signed())
            .is_some_and(|pid| matches!(waitid(WaitId::Pid(pid), peek), Ok(Some(_))))
    }

    /// Whether a fork would behave as a fresh interpreter does. It checks for shadowed modules itself.
    pub fn can_serve(config: &GuestConfig, run: &Run) -> bool {
        let Some(Interpreter { program, script, harness, stack_bytes, .. }) = &config.python else {
            return false;
        };
        let read_at_startup = |name: &String| {
            STARTUP_NAMES.contains(&name.as_str())
                || STARTUP_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        };
        let asked = &run.restrictions;
        let mut altered = asked.copied.iter().map(|(share, _)| share).chain(&asked.blocked);
        // The worker's own filter would refuse calls before a trace could hear of them.
        !asked.trace
            && !matches!(config.label, Some(Label::SeLinux(_)))
            && !altered.any(|path| mounts::is_systems(config, path))
            && [script, harness].iter().any(|file| run.argv.iter().take(2).eq([program, file]))
            && run.limits.stack_bytes == *stack_bytes
            && !run
                .env
                .iter()
                .any(|(name, value)| read_at_startup(name) && config.env.get(name) != Some(value))
    }

    /// Sends a length, then NUL-separated fields: the process limit, the AppArmor profile, the number and
    /// flags of the `seccomp` call, the filter in hex, how many words follow, the script and its arguments, and `NAME=value`
    /// pairs. With a filter, the streams are followed by a socket to answer on, then any Landlock ruleset.
    ///
    /// Returns the program's pid, and its filter's listener if it has one.
    pub fn serve(
        mut self,
        guest: &Guest,
        run: &Run,
        seal: &Seal,
        streams: [OwnedFd; 3],
    ) -> Result<(u32, Option<OwnedFd>)> {
        let (arguments, filter) = (&run.argv[1..], seal.filter(true)?);
        let digits = |byte: u8| {
            [byte >> 4, byte & 15].map(|digit| char::from(b"0123456789abcdef"[usize::from(digit)]))
        };
        let mut fields = vec![
            spawn::process_rlimit(guest, &run.limits).unwrap_or(0).to_string(),
            if let Some(Label::AppArmor(profile)) = &guest.config.label {
                profile.clone()
            } else {
                String::new()
            },
            filter
                .as_ref()
                .map(|_| format!("{} {}", seccomp::SYSCALL, seccomp::listening_flags()))
                .unwrap_or_default(),
            filter.iter().flat_map(Filter::to_bytes).flat_map(digits).collect(),
            arguments.len().to_string(),
        ];
        fields.extend_from_slice(arguments);
        fields.extend(run.env.iter().map(|(name, value)| format!("{name}={value}")));
        let fields = fields.join("\0");
        let message = [&u32::try_from(fields.len())?.to_le_bytes(), fields.as_bytes()].concat();

        let (ours, theirs) = filter.as_ref().map(|_| Tube::pair()).transpose()?.unzip();
        let mut descriptors = streams.each_ref().map(AsFd::as_fd).to_vec();
        descriptors.extend(
            theirs.as_ref().map(AsFd::as_fd).into_iter().chain(seal.landlock.as_ref().map(AsFd::as_fd)),
        );
        send_with_descriptors(self.socket.as_fd(), &message, &descriptors)
            .and_then(|sent| self.socket.write_all(&message[sent..]))
            .context("the Python worker has gone")?;
        drop(theirs);
        let sealed =
            ours.map(|tube| tube.receive::<()>()).transpose().context("confining the Python worker")?;
        Ok((self.pid, sealed.and_then(|((), mut listener)| listener.pop())))
    }
}
