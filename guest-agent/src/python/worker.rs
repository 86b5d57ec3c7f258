//! A worker takes the place of a fresh interpreter, for the runs that could not tell the two apart.

use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result};
use flashpan_confine::ipc::{IpcSocket, send_with_descriptors};
use flashpan_confine::seccomp::{self, SyscallFilter};
use flashpan_protocol::{GuestConfig, RunRequest, SecurityLabel};
use rustix::process::{Signal, WaitId, WaitIdOptions, waitid};

use crate::rootfs::system_paths::affects_system;
use crate::spawn::SpawnedProcess;
use crate::spawn::stdio::ChildStdio;
use crate::sys::{procfs, signal};

/// The loader, the C library, Python or a numerical library read variables with these prefixes only at
/// start-up.
const STARTUP_PREFIXES: [&str; 11] =
    ["PYTHON", "LD_", "LC_", "MALLOC_", "GLIBC_", "OMP_", "OPENBLAS_", "MKL_", "NPY_", "NUMPY_", "PANDAS_"];
/// These variables too are read only at start-up.
const STARTUP_NAMES: [&str; 7] = ["LANG", "LANGUAGE", "LOCPATH", "GCONV_PATH", "HOME", "TZ", "TZDIR"];

/// A `PythonWorker` is a fork of the zygote, inside the sandbox and without privileges, that waits for
/// a program.
#[derive(Debug)]
pub struct PythonWorker {
    pub pid: u32,
    socket: UnixStream,
}

/// A `WorkerConfinement` holds the restrictions of one run, which a worker applies to itself.
#[derive(Debug, Default)]
pub struct WorkerConfinement<'a> {
    /// The value for `RLIMIT_NPROC`, where no cgroup limits the processes.
    pub process_limit: Option<u64>,
    pub label: Option<&'a SecurityLabel>,
    /// A filter to install on top of the default one, which the worker has inherited.
    pub filter: Option<SyscallFilter>,
    pub landlock_ruleset: Option<&'a OwnedFd>,
    /// The agent traces the worker, which announces its checkpoints.
    pub is_rewound: bool,
}

impl PythonWorker {
    /// Waits for the worker at the other end of `socket` to send its pid. A worker that could not enter the
    /// sandbox sends the reason instead.
    pub(super) fn wait_until_ready(mut socket: UnixStream) -> Result<PythonWorker> {
        let mut answer = [0; 512];
        let length = socket.read(&mut answer)?;
        let answer = String::from_utf8_lossy(&answer[..length]);
        let pid = answer.parse().ok().with_context(|| format!("no Python worker arrived: {answer:?}"))?;
        Ok(PythonWorker { pid, socket })
    }

    /// Returns whether a signal has stopped the worker. Given a program, it would then sit until the timeout,
    /// and the program would be blamed.
    pub fn is_stopped(&self) -> bool {
        let peek = WaitIdOptions::STOPPED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        signal::to_pid(self.pid).is_some_and(|pid| matches!(waitid(WaitId::Pid(pid), peek), Ok(Some(_))))
    }

    /// Returns whether a worker would behave in this run as a fresh interpreter does. The worker itself
    /// checks for files that shadow a loaded module.
    pub fn can_serve(config: &GuestConfig, run: &RunRequest) -> bool {
        let Some(interpreter) = &config.python else { return false };
        let restrictions = &run.restrictions;
        let mut altered_paths =
            restrictions.copied_shares.iter().map(|(share, _)| share).chain(&restrictions.blocked);
        let runs_file = |file: &String| run.argv.iter().take(2).eq([&interpreter.program, file]);
        let changes_startup = |(name, value): (&String, &String)| {
            is_read_at_startup(name) && config.env.get(name) != Some(value)
        };
        // The worker's inherited filter would refuse calls before a trace could record them.
        !restrictions.trace
            && !matches!(config.label, Some(SecurityLabel::SeLinux(_)))
            && !altered_paths.any(|path| affects_system(config, path))
            && (runs_file(&interpreter.script) || runs_file(&interpreter.harness))
            && run.limits.stack_bytes == interpreter.stack_bytes
            && !run.env.iter().any(changes_startup)
    }

    /// Hands the worker its program, and with a filter waits until the worker has installed it.
    ///
    /// The message's descriptors are the three streams and any `link_ends`. With a filter, a socket to answer
    /// on follows them, and then any Landlock ruleset.
    pub fn start_program(
        mut self,
        run: &RunRequest,
        stdio: ChildStdio,
        link_ends: &[OwnedFd],
        confinement: &WorkerConfinement<'_>,
    ) -> Result<SpawnedProcess> {
        let message = encode_program(run, link_ends.len(), confinement)?;
        let answer_sockets = if confinement.filter.is_some() { Some(IpcSocket::pair()?) } else { None };
        let (agent_end, worker_end) = answer_sockets.unzip();
        let mut descriptors = stdio.in_order().map(AsFd::as_fd).to_vec();
        descriptors.extend(link_ends.iter().map(AsFd::as_fd));
        descriptors.extend(worker_end.as_ref().map(AsFd::as_fd));
        descriptors.extend(confinement.landlock_ruleset.map(AsFd::as_fd));
        send_with_descriptors(self.socket.as_fd(), &message, &descriptors)
            .and_then(|sent| self.socket.write_all(&message[sent..]))
            .context("the Python worker has gone")?;
        drop(worker_end);

        let mut seccomp_listener = None;
        if let Some(agent_end) = agent_end {
            let ((), mut descriptors) = agent_end.receive::<()>().context("confining the Python worker")?;
            seccomp_listener = descriptors.pop();
        }
        Ok(SpawnedProcess { pid: self.pid, seccomp_listener })
    }
}

/// Asks a worker to flush its output and kill itself, and returns whether it was asked.
///
/// A worker that has executed another program no longer catches the signal. It is not asked, since it would
/// die of the wrong signal.
pub fn ask_to_flush_and_die(pid: u32) -> bool {
    procfs::catches_signal(pid, Signal::POWER) && signal::send(pid, Signal::POWER)
}

fn is_read_at_startup(variable: &str) -> bool {
    STARTUP_NAMES.contains(&variable) || STARTUP_PREFIXES.iter().any(|prefix| variable.starts_with(prefix))
}

/// Returns the message that `await_program` in `preload.py` reads: a length, then fields that NULs separate.
///
/// The fields are the process limit, the AppArmor profile, the number and flags of the `seccomp` call, the
/// filter in hex, whether the run is graded, whether it is rewound, how many descriptors its link has, how many words
/// the command has, those words from the script on, and `NAME=value` pairs.
fn encode_program(
    run: &RunRequest,
    link_ends: usize,
    confinement: &WorkerConfinement<'_>,
) -> Result<Vec<u8>> {
    let apparmor_profile = match confinement.label {
        Some(SecurityLabel::AppArmor(profile)) => profile.clone(),
        _ => String::new(),
    };
    let mut seccomp_call = String::new();
    let mut filter_hex = String::new();
    if let Some(filter) = &confinement.filter {
        seccomp_call = format!("{} {}", seccomp::SYSCALL, seccomp::listening_flags());
        filter_hex = to_hex(&filter.to_bytes());
    }
    let arguments = &run.argv[1..];
    let mut fields = vec![
        confinement.process_limit.unwrap_or(0).to_string(),
        apparmor_profile,
        seccomp_call,
        filter_hex,
        u8::from(crate::run::is_graded(run)).to_string(),
        u8::from(confinement.is_rewound).to_string(),
        link_ends.to_string(),
        arguments.len().to_string(),
    ];
    fields.extend_from_slice(arguments);
    fields.extend(run.env.iter().map(|(name, value)| format!("{name}={value}")));
    let fields = fields.join("\0");
    Ok([&u32::try_from(fields.len())?.to_le_bytes(), fields.as_bytes()].concat())
}

fn to_hex(bytes: &[u8]) -> String {
    let nibbles = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    nibbles.map(|nibble| char::from(b"0123456789abcdef"[usize::from(nibble)])).collect()
}
