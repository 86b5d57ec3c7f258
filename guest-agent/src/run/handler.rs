//! This is the handler for a run request. Its steps are below in the order in which they happen.
//!
//! 1. [`RunningProgram::start`] finds the program, applies the limits and restrictions, and starts it.
//! 2. [`RunningProgram::supervise`] samples its usage and kills it at a limit. When the first process ends,
//!    it kills the rest.
//! 3. [`RunningProgram::pump`] moves input and output, and reports the exit after the last output.
//!
//! The event loop calls the last two on every turn.

use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use flashpan_confine::namespace::Namespaces;
use flashpan_confine::process::{Confinement, ReapedChild, Reaper};
use flashpan_protocol::{ExceededLimit, ExitReason, ExitReport, Reply, RunRequest};
use rustix::event::PollFd;
use rustix::io::Errno;
use rustix::process::{DumpableBehavior, set_dumpable_behavior};

use super::link::{ExcusedTime, Link};
use super::meter::{self, UsageMeter};
use super::pipes::ProgramPipes;
use super::syscall_supervisor::SyscallSupervisor;
use super::time_limits::TimeLimits;
use crate::connection::HostConnection;
use crate::error::GuestError;
use crate::guest::{Guest, GuestIsolation};
use crate::python::worker::{self, PythonWorker, WorkerConfinement};
use crate::python::zygote::WorkerPlacement;
use crate::restrictions::confinement;
use crate::restrictions::prepared::PreparedRestrictions;
use crate::spawn::stdio::ChildStdio;
use crate::spawn::{self, ProcessSpec, SpawnedProcess};
use crate::sys::procfs;
use crate::transfer::share_changes::ShareBaselines;

/// Output that is already on its way is waited for this long. It may be in Python's buffer at a limit, or
/// in a filter such as `tee` that outlives the first process.
pub const OUTPUT_GRACE: Duration = Duration::from_millis(100);
const OUTPUT_GRACE_STEP: Duration = Duration::from_millis(2);

const KILLED_BY_SIGABRT: ExitReason = ExitReason::Signal(6);
const KILLED_BY_SIGXFSZ: ExitReason = ExitReason::Signal(25);

/// A `RunningProgram` is a run's program, from its start until its exit has been reported.
#[derive(Debug)]
pub struct RunningProgram {
    run: RunRequest,
    /// The pid of the first process.
    pid: u32,
    /// Whether a Python worker runs the program, rather than a fresh process.
    is_preloaded: bool,
    state: ProgramState,
    started_at: Instant,
    sampled_at: Instant,
    time_limits: TimeLimits,
    /// What the program's link had excused by the last turn of the event loop.
    excused_by_link: ExcusedTime,
    /// How long the first process had waited in this kernel's run queues when it was last seen.
    run_queue_wait: Duration,
    /// The limit that the program is being stopped for.
    exceeded_limit: Option<ExceededLimit>,
    pipes: ProgramPipes,
    meter: UsageMeter,
    /// This is set if the program's seccomp filter passes calls to the agent.
    syscalls: Option<SyscallSupervisor>,
}

/// A `ProgramState` is a stage in a program's life. A program that keeps to its limits skips the second and
/// the third.
#[derive(Debug)]
enum ProgramState {
    Running,
    /// The program has exceeded a limit.
    Stopping {
        kill_at: Instant,
    },
    /// The program has been killed, and its first process has not been reaped yet.
    Killed,
    /// The first process has ended, though others may not have.
    FirstProcessEnded {
        exit_reason: ExitReason,
        ended_at: Instant,
    },
    /// No process is left, and only output remains to be sent.
    Finished(ExitReport),
}

// Step 1: starting the program.

impl RunningProgram {
    /// Starts the run's program.
    ///
    /// `policy_mounts` and `shares` outlive the program. The first lists the mounts that the sandbox's next
    /// run must undo, and the second is what the host's later requests for changes are compared with.
    pub fn start(
        guest: &mut Guest,
        reaper: &Reaper,
        mut run: RunRequest,
        policy_mounts: &mut Vec<PathBuf>,
        shares: &mut ShareBaselines,
        link: Option<&mut Link>,
    ) -> Result<RunningProgram> {
        choose_program(guest, &mut run)?;
        guest.apply_limits(&run.limits)?;
        let mut restrictions = PreparedRestrictions::prepare(guest, &run, policy_mounts)?;
        *shares = ShareBaselines::record(guest, &run.restrictions)?;

        let worker = take_python_worker(guest, reaper, &run)?;
        if guest.cell.is_some() {
            // This cannot be done sooner: a worker can enter the namespaces only of a process that it
            // could trace.
            set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        }
        let meter = UsageMeter::start(guest, &run)?;
        let (pipes, mut stdio) = ProgramPipes::open(guest.program_user())?;

        let started_at = Instant::now();
        let link_ends = Vec::from_iter(link.and_then(|link| link.attach(&mut stdio)).into_iter().flatten());
        let is_preloaded = worker.is_some();
        let process = match worker {
            Some(worker) => start_in_worker(guest, &run, &restrictions, stdio, &link_ends, worker)?,
            None => start_by_exec(guest, &run, &mut restrictions, stdio, link_ends)?,
        };
        let syscalls = process.seccomp_listener.map(|listener| {
            let first_exec = if is_preloaded { None } else { Some(run.argv.join(" ")) };
            SyscallSupervisor::new(listener, restrictions, started_at, first_exec)
        });
        Ok(RunningProgram {
            time_limits: TimeLimits::of(&run),
            run,
            pid: process.pid,
            is_preloaded,
            state: ProgramState::Running,
            started_at,
            sampled_at: started_at,
            excused_by_link: ExcusedTime::default(),
            run_queue_wait: Duration::ZERO,
            exceeded_limit: None,
            pipes,
            meter,
            syscalls,
        })
    }
}

/// Puts the run's fallback in the place of a program that the image lacks, or fails if it lacks both.
fn choose_program(guest: &Guest, run: &mut RunRequest) -> Result<()> {
    let program = run.argv.first_mut().context("the command is empty")?;
    let is_preloaded = (guest.idle_worker.is_some() || guest.cell_zygote().is_some())
        && guest.config.python.as_ref().is_some_and(|python| python.program == *program);
    if is_preloaded || find_program(guest, program).is_some() {
        return Ok(());
    }
    let fallback = run.fallback.take().filter(|fallback| find_program(guest, fallback).is_some());
    *program = fallback.with_context(|| GuestError::image(format!("there is no {program}")))?;
    Ok(())
}

/// Finds a program by its path from the workspace, or by its bare name on the image's `PATH`.
fn find_program(guest: &Guest, program: &str) -> Option<PathBuf> {
    if !program.contains('/') {
        return spawn::find_on_image_path(&guest.config, program);
    }
    let file: PathBuf = guest.workspace().join(program).components().collect();
    file.is_file().then_some(file)
}

/// Returns a worker of the preloaded Python, if the sandbox has one that can serve this run.
fn take_python_worker(guest: &mut Guest, reaper: &Reaper, run: &RunRequest) -> Result<Option<PythonWorker>> {
    let can_serve = PythonWorker::can_serve(&guest.config, run);
    if guest.idle_worker.as_ref().is_some_and(|worker| !can_serve || worker.is_stopped()) {
        // Left alive, the worker would take up one of the program's processes.
        guest.idle_worker = None;
        guest.kill_and_reap_all(reaper, |_| {})?;
    }
    if can_serve && let Some(zygote) = guest.cell_zygote() {
        return Ok(Some(guest.fork_worker(zygote, WorkerPlacement::Cell)?));
    }
    Ok(guest.idle_worker.take())
}

/// Has a worker, which is in the cgroup and has no privileges already, restrict itself and run the script.
fn start_in_worker(
    guest: &Guest,
    run: &RunRequest,
    restrictions: &PreparedRestrictions,
    stdio: ChildStdio,
    link_ends: &[OwnedFd],
    worker: PythonWorker,
) -> Result<SpawnedProcess> {
    let confinement = WorkerConfinement {
        filter: restrictions.filter_beyond_default()?,
        process_limit: confinement::process_rlimit(guest, &run.limits),
        label: guest.config.label.as_ref(),
        landlock_ruleset: restrictions.landlock_ruleset.as_ref(),
        is_rewound: false,
    };
    worker.start_program(run, stdio, link_ends, &confinement)
}

/// Starts the program as a fresh process.
fn start_by_exec(
    guest: &Guest,
    run: &RunRequest,
    restrictions: &mut PreparedRestrictions,
    stdio: ChildStdio,
    link_ends: Vec<OwnedFd>,
) -> Result<SpawnedProcess> {
    let spec = process_spec(guest, run, restrictions, stdio, link_ends)?;
    spec.spawn().map_err(|error| explain_start_failure(run, &run.argv[0], error))
}

/// Returns how to start the run's program as a fresh process.
pub fn process_spec(
    guest: &Guest,
    run: &RunRequest,
    restrictions: &mut PreparedRestrictions,
    stdio: ChildStdio,
    link_ends: Vec<OwnedFd>,
) -> Result<ProcessSpec> {
    let (program, arguments) = run.argv.split_first().context("the command is empty")?;
    let missing = || explain_start_failure(run, program, Errno::NOENT.into());
    let file = find_program(guest, program).ok_or_else(missing)?;
    let mut command = spawn::image_command(&guest.config, &file);
    // A graded case's time decides its verdict, and a cold Python could not start to buffer as a worker does.
    if guest.cell.is_some() && !guest.config.env.contains_key(spawn::PYTHON_UNBUFFERED) {
        command.env_remove(spawn::PYTHON_UNBUFFERED);
    }
    command.args(arguments).envs(&run.env).current_dir(guest.workspace());

    let base = confinement::base(guest, &run.limits, guest.program_user())?;
    let confinement = Confinement {
        namespaces: match guest.isolation {
            GuestIsolation::Container { .. } | GuestIsolation::Vm(_) => Some(Namespaces::NEWCGROUP),
            GuestIsolation::Oci { .. } | GuestIsolation::Host(_) => None,
        },
        keeps_install_capabilities: guest.config.is_build && guest.config.user.uid == 0,
        allows_setuid: guest.build_allows_setuid(),
        landlock: restrictions.landlock_ruleset.take(),
        filter: match guest.isolation {
            GuestIsolation::Container { has_default_filter: true, .. } => {
                restrictions.filter_beyond_default()?
            }
            _ => restrictions.filter()?,
        },
        inherited: link_ends,
        ..base
    };
    Ok(ProcessSpec { command, stdio, confinement })
}

/// Attributes a failure to start to the policy, the image or the sandbox.
fn explain_start_failure(run: &RunRequest, program: &str, error: io::Error) -> anyhow::Error {
    if !run.restrictions.blocked.is_empty() || !run.restrictions.copied_shares.is_empty() {
        let message =
            format!("starting {program}: {error}; a share or `blocked` may be hiding what it needs");
        return GuestError::policy(message).into();
    }
    match Errno::from_io_error(&error) {
        Some(Errno::NOENT | Errno::ACCESS | Errno::NOEXEC | Errno::NOTDIR | Errno::LOOP | Errno::LIBBAD) => {
            GuestError::image(format!("{program} cannot be started ({error})")).into()
        }
        _ => anyhow::Error::new(error).context(format!("starting {program}")),
    }
}

// Step 2: holding the program to its limits.

impl RunningProgram {
    /// Returns what the event loop must poll for. `has_room` says whether the run's channel can take output.
    pub fn poll_fds(&self, has_room: bool) -> impl Iterator<Item = PollFd<'_>> {
        self.pipes.poll_fds(has_room).chain(self.syscalls.iter().filter_map(SyscallSupervisor::poll_fd))
    }

    /// Returns how long the event loop may sleep, or `None` if only an event can change anything.
    pub fn poll_timeout(&self) -> Option<Duration> {
        let next_step = match self.state {
            ProgramState::Running => self.next_check(),
            ProgramState::Stopping { kill_at } => kill_at,
            ProgramState::FirstProcessEnded { .. } => return Some(OUTPUT_GRACE_STEP),
            ProgramState::Killed | ProgramState::Finished(_) => return None,
        };
        let next = self.pipes.batcher.timer().map_or(next_step, |due| due.min(next_step));
        Some(next.saturating_duration_since(Instant::now()))
    }

    /// Returns when the limits are next checked.
    fn next_check(&self) -> Instant {
        (self.sampled_at + meter::SAMPLE_INTERVAL).min(self.started_at + self.time_limits.timeout())
    }

    /// Stops charging the program for the time that it has used so far, because it is about to get a new request.
    pub fn renew_time_limits(&mut self) {
        self.time_limits.renew(self.started_at.elapsed(), self.meter.cpu_time());
        self.pipes.batcher.expect_answer();
    }

    /// Kills the program for the host, which has found it over a limit or no longer wants it.
    pub fn kill(&mut self, guest: &Guest) -> Result<()> {
        match self.state {
            // Only a graded run's worker buffers its output unasked.
            ProgramState::Running if super::is_graded(&self.run) => self.stop(true),
            _ => guest.kill_all()?,
        }
        Ok(())
    }

    /// Has the program killed, after a worker has had a moment to flush its output if it `may_flush`.
    fn stop(&mut self, may_flush: bool) {
        let is_flushing = may_flush && self.is_preloaded && worker::ask_to_flush_and_die(self.pid);
        let grace = if is_flushing { OUTPUT_GRACE } else { Duration::ZERO };
        self.state = ProgramState::Stopping { kill_at: Instant::now() + grace };
    }

    /// Counts the usage of a process that has ended, and notes whether it was the first process.
    pub fn record_reaped(&mut self, child: ReapedChild) {
        self.meter.add_reaped(&child);
        let has_ended =
            matches!(self.state, ProgramState::FirstProcessEnded { .. } | ProgramState::Finished(_));
        if child.pid == self.pid && !has_ended {
            let exit_reason = spawn::exit_reason_of(child.status);
            self.state = ProgramState::FirstProcessEnded { exit_reason, ended_at: Instant::now() };
        }
    }

    /// Answers a system call if one is waiting, and takes the program to its next state if that is due.
    pub fn supervise(&mut self, guest: &Guest, reaper: &Reaper, link: Option<&Link>) -> Result<()> {
        if let (Some(link), ProgramState::Running) = (link, &self.state) {
            self.excused_by_link = link.excused_time();
        }
        if let Some(syscalls) = &mut self.syscalls {
            syscalls.answer_one()?;
        }
        self.pipes.batcher.check_timer();
        match self.state {
            ProgramState::Running if self.next_check() <= Instant::now() => self.check_limits(guest)?,
            ProgramState::Stopping { kill_at } if kill_at <= Instant::now() => {
                guest.kill_all()?;
                self.state = ProgramState::Killed;
            }
            ProgramState::FirstProcessEnded { exit_reason, ended_at } => {
                self.finish(guest, reaper, exit_reason, ended_at)?
            }
            _ => {}
        }
        Ok(())
    }

    fn check_limits(&mut self, guest: &Guest) -> Result<()> {
        // The time is read first, so that any wait that it includes is in the sample too.
        self.sampled_at = Instant::now();
        self.meter.sample(guest, &self.run.limits, meter::FirstProcess::Running)?;
        self.extend_time_limits();
        self.exceeded_limit = self.meter.exceeded_limit(&self.time_limits, self.sampled_at - self.started_at);
        if let Some(limit) = self.exceeded_limit {
            // Without a cgroup, nothing would bound what a program takes in the meantime.
            self.stop(limit != ExceededLimit::Memory || guest.cgroup.is_some());
        }
        Ok(())
    }

    /// Adds to the timeout the time that its peer and other work on the host have taken from the program
    /// since the last sample. This cannot wait for the deadline: the program may end just after it, and the
    /// kernel's count is gone once the program is reaped.
    fn extend_time_limits(&mut self) {
        if self.run.max_cpu_wait.is_zero() {
            return;
        }
        if matches!(self.state, ProgramState::Running) {
            self.run_queue_wait = procfs::run_queue_wait(self.pid);
        }
        self.time_limits.excuse(self.run_queue_wait + self.meter.host_cpu_wait(), self.excused_by_link);
    }

    /// Kills the remaining processes, unless they may still have output to write, and totals the usage.
    fn finish(
        &mut self,
        guest: &Guest,
        reaper: &Reaper,
        exit_reason: ExitReason,
        ended_at: Instant,
    ) -> Result<()> {
        self.meter.sample(guest, &self.run.limits, meter::FirstProcess::Ended)?;
        self.extend_time_limits();
        if self.exceeded_limit.is_none() && ended_at.elapsed() < OUTPUT_GRACE && self.pipes.have_writers()? {
            return Ok(());
        }
        guest.kill_and_reap_all(reaper, |child| self.meter.add_reaped(&child))?;
        let exit = self.meter.to_exit(
            &self.time_limits,
            exit_reason,
            ended_at - self.started_at,
            self.exceeded_limit,
        );
        self.state = ProgramState::Finished(exit);
        Ok(())
    }
}

// Step 3: moving input and output, and reporting the exit.

impl RunningProgram {
    /// Queues bytes from the host for the program's standard input.
    pub fn queue_input(&mut self, bytes: Vec<u8>) {
        self.pipes.queue_input(bytes);
    }

    /// Closes the program's standard input once the queued bytes have been written.
    pub fn end_input(&mut self) {
        self.pipes.end_input();
    }

    /// Moves input and output as far as the channel's window allows. Returns whether the exit has been
    /// reported, which happens after the last output. `has_event` says whether any of the program's descriptors was
    /// ready.
    pub fn pump(
        &mut self,
        guest: &Guest,
        connection: &mut HostConnection,
        channel: u32,
        has_event: bool,
    ) -> Result<bool> {
        let observations_sent =
            self.syscalls.as_mut().is_none_or(|syscalls| syscalls.send_observations(connection, channel));
        self.pipes.write_input(connection, channel)?;
        let ProgramState::Finished(exit) = &self.state else {
            if has_event {
                self.pipes.send_output(connection, channel)?;
            }
            return Ok(false);
        };
        let output_sent = self.pipes.send_last_output(connection, channel)?;
        if !(observations_sent && output_sent) {
            return Ok(false);
        }
        let mut exit = exit.clone();
        exit.dropped_observations = self.syscalls.as_ref().map_or(0, SyscallSupervisor::unreported_count);
        exit.met_disk_limit |= self.ran_out_of_disk_unseen(guest, &exit);
        if self.ran_out_of_heap_unseen(guest, &exit) {
            exit.exceeded_limit.get_or_insert(ExceededLimit::Memory);
        }
        connection.reply(channel, Reply::Exited(exit));
        Ok(true)
    }

    /// A temporary file can fill the disk and vanish between two samples. The program's own complaint counts
    /// only if the kernel's count of written bytes bears it out.
    fn ran_out_of_disk_unseen(&self, guest: &Guest, exit: &ExitReport) -> bool {
        let complained = exit.reason == KILLED_BY_SIGXFSZ
            || self.pipes.stderr_mentions("file too large")
            || self.pipes.stderr_mentions("no space left on device");
        complained && guest.bytes_written().is_some_and(|written| written >= self.run.limits.disk_bytes / 2)
    }

    /// Some runtimes give up short of the memory limit. V8's complaint counts only if the peak memory bears
    /// it out.
    fn ran_out_of_heap_unseen(&self, guest: &Guest, exit: &ExitReport) -> bool {
        let v8_gave_up = exit.reason == KILLED_BY_SIGABRT
            && self.pipes.stderr_mentions("javascript heap out of memory")
            && exit.peak_memory_bytes >= guest.memory_limit(&self.run.limits) / 2;
        // One array that is too large is refused before any memory is touched, so nothing can bear this out.
        let heap_is_full = exit.reason != ExitReason::Code(0)
            && self.run.memory_error.as_ref().is_some_and(|text| self.pipes.stderr_mentions(text));
        v8_gave_up || heap_is_full
    }
}
