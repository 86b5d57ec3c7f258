//! This is the handler for a request to run cases. It receives the whole request, writes the program's files, and then
//! runs one case after another until one needs a fresh cell or the host wants no more.

use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use flashpan_confine::mount::{MountFlags, NOSUID_NODEV};
use flashpan_confine::process::Reaper;
use flashpan_confine::trace;
use flashpan_protocol::{CasesRequest, ExitReason, Frame, Request, ShareEntry, WorkspacePath};
use rustix::fs::{Mode, OFlags};

use super::host::HostLine;
use super::program::{Case, FinishedRun, LoadedProgram};
use super::supervision::{Budget, Surroundings};
use crate::connection::HostConnection;
use crate::guest::Guest;
use crate::run::meter::SAMPLE_INTERVAL;
use crate::transfer::upload::FileUpload;

/// Output is left to gather for at least this long.
const MIN_OUTPUT_DELAY: Duration = Duration::from_millis(2);

/// An `IncomingCases` is a request whose data is arriving.
#[derive(Debug)]
pub struct IncomingCases {
    pub channel: u32,
    pub request: CasesRequest,
    pub data: Vec<u8>,
    pub is_complete: bool,
}

/// A `RewindingCell` is a cell that runs only rewound cases. None of them can change it, so it serves one program after
/// another.
#[derive(Debug)]
pub struct RewindingCell {
    workspace: OwnedFd,
    /// These are the paths of every program's files.
    paths: Vec<WorkspacePath>,
    program: Option<LoadedProgram>,
    /// This is about as long as the last case took. A case that takes less is not woken for its output.
    output_delay: Duration,
}

impl RewindingCell {
    /// Runs a request's cases in `cell`, which it makes if this is the first request. Returns the frames that have
    /// arrived meanwhile.
    pub fn serve(
        cell: &mut Option<RewindingCell>,
        guest: &Guest,
        reaper: &Reaper,
        connection: &mut HostConnection,
        incoming: &IncomingCases,
    ) -> Vec<(u32, Frame<Request>)> {
        let mut host = HostLine::new(connection, incoming.channel);
        let made = cell.take().map_or_else(|| RewindingCell::new(guest), Ok);
        if let Err(reason) =
            made.and_then(|made| cell.insert(made).run_cases(guest, reaper, &mut host, incoming))
        {
            host.give_up(&reason);
        }
        host.arrived
    }

    fn new(guest: &Guest) -> Result<RewindingCell> {
        ensure!(trace::IS_SUPPORTED, "processes cannot be rewound on this processor");
        ensure!(guest.config.label.is_none(), "programs have a security label");
        // A file's access time would tell one case what the last had read.
        rustix::mount::mount_remount("/", MountFlags::BIND | MountFlags::NOATIME | NOSUID_NODEV, "")?;
        let workspace = rustix::fs::open(guest.workspace(), OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        Ok(RewindingCell { workspace, paths: Vec::new(), program: None, output_delay: MIN_OUTPUT_DELAY })
    }

    fn run_cases(
        &mut self,
        guest: &Guest,
        reaper: &Reaper,
        host: &mut HostLine<'_>,
        IncomingCases { request, data, .. }: &IncomingCases,
    ) -> Result<()> {
        let run = &request.run;
        let mut data = data.as_slice();
        let mut next_part =
            |length: usize| data.split_off(..length).context("the request's data is cut short");
        if let Some(files) = &request.files {
            self.program =
                self.program.take().and_then(|program| program.reuse_for(run, request.tests.is_some()));
            self.check_paths(files)?;
            for (path, length) in files {
                write_file(guest, path, next_part(*length)?)?;
            }
        }
        let inputs =
            request.input_bytes.iter().map(|length| next_part(*length)).collect::<Result<Vec<_>>>()?;
        let tests =
            request.tests.as_ref().map(|tests| next_part(tests.request_bytes).map(|data| (tests, data)));
        let tests = tests.transpose()?;
        // Some benchmarks' harnesses remove the program's file, and a program with tests has one case.
        let removable_file = self.paths.first().filter(|_| tests.is_some()).map(WorkspacePath::as_str);

        let mut time_left = request.total_timeout;
        for (index, &input) in inputs.iter().enumerate() {
            if index > 0 && (time_left.is_zero() || !host.is_wanted()) {
                break;
            }
            let budget = Budget {
                cpu_time: run.cpu_time.min(run.timeout).min(time_left),
                wall_time: run.timeout + run.max_cpu_wait,
                memory_bytes: guest.memory_limit(&run.limits) / 2,
                output_bytes: request.max_output_bytes,
                output_delay: self.output_delay,
            };
            let mut around = Surroundings { reaper, host, budget };
            let case = Case { run, input, tests, workspace: &self.workspace, removable_file };
            let program = match self.program.take() {
                Some(program) => program,
                None => LoadedProgram::load(guest, case, &mut around)?,
            };
            let runs;
            (runs, self.program) = program.run_case(guest, case, &mut around);
            let runs = runs?;
            ensure!(
                runs.iter().all(|run| run.output.bytes() <= request.max_output_bytes),
                "it prints too much"
            );
            let FinishedRun { exit, output } = &runs[0];
            let has_failed = exit.reason != ExitReason::Code(0) || exit.exceeded_limit.is_some();
            if has_failed && let Some(text) = &run.memory_error {
                let stderr = String::from_utf8_lossy(&output.stderr).to_ascii_lowercase();
                ensure!(!stderr.contains(text), "it may have run out of memory");
            }
            time_left = time_left.saturating_sub(exit.cpu_time);
            self.output_delay = (2 * exit.wall_time).clamp(MIN_OUTPUT_DELAY, SAMPLE_INTERVAL);
            for FinishedRun { output, exit } in runs {
                host.send_run(&output, exit)?;
            }
            if index + 1 < inputs.len() {
                host.end_case(has_failed);
            }
        }
        ensure!(!time_left.is_zero(), "its time has run out");
        Ok(())
    }

    /// Fails if writing these files would leave any of an earlier program's.
    fn check_paths(&mut self, files: &[(WorkspacePath, usize)]) -> Result<()> {
        let paths = files.iter().map(|(path, _)| path);
        if self.paths.is_empty() {
            self.paths.extend(paths.clone().cloned());
        }
        ensure!(paths.eq(&self.paths), "it has other files than the last program");
        Ok(())
    }
}

fn write_file(guest: &Guest, path: &WorkspacePath, content: &[u8]) -> Result<()> {
    let mode = if flashpan_protocol::is_executable(content) { 0o755 } else { 0o644 };
    FileUpload::create(guest, &path.into(), &ShareEntry::File { mode, modified: Duration::ZERO })?
        .write(content)
}
