//! A loaded program has a template, a worker and perhaps tests, and runs one case at a time.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use flashpan_confine::trace::{Stop, Tracee};
use flashpan_protocol::{ExceededLimit, ExitReason, ExitReport, LinkedTests, RunRequest};

use super::calls::CallRules;
use super::checkpoint::{Checkpoint, StartUp};
use super::streams::{AfterInput, Output, Streams};
use super::supervision::{Ending, Supervision, Surroundings};
use super::template::{CASE_CHECKPOINT, Template, TemplateKind};
use super::tests_process::{DirectLink, TestsEnding, TestsProcess};
use super::worker::{Parent, Worker};
use crate::guest::Guest;
use crate::run::meter::SAMPLE_INTERVAL;

/// A `LoadedProgram` is a program whose template has started. Its fields are in the order that they are killed in.
#[derive(Debug)]
pub struct LoadedProgram {
    tests: Option<TestsProcess>,
    /// A worker is here only while it is stopped.
    worker: Option<Worker>,
    /// Where the template is one that prepares programs, this worker of its does that. Once it has the checkpoint of a
    /// prepared program, it is the parent of `worker`.
    preparer: Option<Worker>,
    prepared: Option<Checkpoint>,
    template: Template,
    streams: Streams,
    link: Option<DirectLink>,
    /// The template was started for this run.
    run: RunRequest,
}

/// A `Case` is one run of a loaded program.
#[derive(Debug, Clone, Copy)]
pub struct Case<'a> {
    pub run: &'a RunRequest,
    pub input: &'a [u8],
    /// These are the tests, and their request.
    pub tests: Option<(&'a LinkedTests, &'a [u8])>,
    pub workspace: &'a OwnedFd,
    /// The program may remove this file.
    pub removable_file: Option<&'a str>,
}

/// A `FinishedRun` is what one process did for a case.
#[derive(Debug)]
pub struct FinishedRun {
    pub output: Output,
    pub exit: ExitReport,
}

impl LoadedProgram {
    /// Starts the template for a case's program.
    pub fn load(guest: &Guest, case: Case<'_>, around: &mut Surroundings<'_, '_>) -> Result<LoadedProgram> {
        guest.apply_limits(&case.run.limits)?;
        let (link, link_ends) =
            case.tests.map(|_| DirectLink::open(guest.program_user())).transpose()?.unzip();
        let link_ends = Vec::from_iter(link_ends.into_iter().flatten());
        let (template, streams) = Template::start(guest, case.run, &link_ends, case.workspace, around)?;
        Ok(LoadedProgram {
            tests: None,
            worker: None,
            preparer: None,
            prepared: None,
            template,
            streams,
            link,
            run: case.run.clone(),
        })
    }

    /// Has the template serve another program, whose files are in the workspace, if it can.
    pub fn reuse_for(mut self, run: &RunRequest, has_tests: bool) -> Option<LoadedProgram> {
        let has_same_command = match self.template.kind {
            TemplateKind::Executable => false,
            TemplateKind::Python => self.run.argv == run.argv,
            // These words are the interpreter, the harness and the style.
            TemplateKind::PreparingPython => self.run.argv.iter().take(3).eq(run.argv.iter().take(3)),
        };
        if self.prepared.take().is_some() {
            self.worker = None;
        }
        let has_same_setting = self.run.env == run.env && self.run.limits == run.limits;
        (has_same_command && has_same_setting && self.link.is_some() == has_tests).then_some(self)
    }

    /// Runs a case. Returns the program's run, then that of any tests, and what can serve the next case.
    pub fn run_case(
        mut self,
        guest: &Guest,
        case: Case<'_>,
        around: &mut Surroundings<'_, '_>,
    ) -> (Result<Vec<FinishedRun>>, Option<LoadedProgram>) {
        match self.run_worker(guest, case, around) {
            Ok(run) if self.link.is_none() => (Ok(vec![run.0]), Some(self)),
            Ok((run, Some(ending))) => {
                let tests_run = self.finish_tests(ending);
                (tests_run.map(|tests_run| vec![run, tests_run]), Some(self))
            }
            Ok((run, None)) => (self.let_tests_report(around).map(|tests_run| vec![run, tests_run]), None),
            Err(error) => (Err(error), Some(LoadedProgram { tests: None, ..self })),
        }
    }

    /// Runs the worker on a case. Also returns how any tests have finished, unless the worker ran out of time first.
    fn run_worker(
        &mut self,
        guest: &Guest,
        case: Case<'_>,
        around: &mut Surroundings<'_, '_>,
    ) -> Result<(FinishedRun, Option<TestsEnding>)> {
        let mut worker = self.take_rewound_worker(case, around)?;
        let checkpoint = self.prepared.as_ref().unwrap_or(&self.template.checkpoint);
        let start_up = &checkpoint.start_up;
        self.streams.clear()?;
        self.streams.start(case.input, AfterInput::End, &start_up.output)?;
        if let (Some(link), Some((tests, request))) = (&self.link, case.tests) {
            link.clear()?;
            let process = match self.tests.take() {
                Some(process) => process,
                None => TestsProcess::start(guest, &tests.run, link)?,
            };
            self.tests.insert(process).send(request, &tests.offer)?;
        }

        let rules = CallRules {
            workspace: case.workspace,
            kept_mappings: &checkpoint.map,
            removable_file: case.removable_file,
        };
        let (process, tests) = (&mut worker.process, self.tests.as_mut());
        let mut running =
            Supervision::new(around, process, &mut self.streams, tests, rules, start_up.cpu_time)?;
        let ending = running.run()?;
        let (cpu_time, wall_time) = (running.cpu_time()?, running.wall_time());
        let (reason, tests_ending) = match ending {
            Ending::Exited(code) if case.tests.is_none() => (ExitReason::Code(code), None),
            Ending::TestsFinished(tests_ending) => (ExitReason::Code(0), Some(tests_ending)),
            Ending::OutOfTime => (ExitReport::killed(wall_time).reason, None),
            Ending::Exited(_) => bail!("it has exited before its tests"),
            Ending::Signalled(signal) => bail!("it has got signal {signal}"),
        };
        let is_out_of_time = ending == Ending::OutOfTime || running.is_out_of_time()?;
        if ending == Ending::OutOfTime && self.template.kind != TemplateKind::Executable {
            running.flush_python()?;
        }
        let exit = ExitReport {
            reason,
            exceeded_limit: is_out_of_time.then_some(ExceededLimit::Time),
            excused_time: wall_time.saturating_sub(cpu_time),
            cpu_time,
            peak_memory_bytes: worker.process.changes.peak_memory.max(start_up.memory).resident_bytes(),
            ..ExitReport::killed(wall_time)
        };

        let is_stopped = match ending {
            Ending::TestsFinished(_) => {
                matches!(worker.process.tracee.interrupt()?, Stop::Interrupted | Stop::Call)
            }
            _ => ending != Ending::OutOfTime,
        };
        self.worker = is_stopped.then_some(worker);
        Ok((FinishedRun { output: self.streams.output.clone(), exit }, tests_ending))
    }

    /// Returns a worker that is stopped where a case starts.
    fn take_rewound_worker(&mut self, case: Case<'_>, around: &mut Surroundings<'_, '_>) -> Result<Worker> {
        if self.template.kind == TemplateKind::PreparingPython && self.prepared.is_none() {
            self.prepare(case, around)?;
        }
        match (&mut self.preparer, &mut self.prepared) {
            (Some(preparer), Some(prepared)) => {
                rewind_or_fork(self.worker.take(), &mut preparer.process.tracee, prepared)
            }
            _ => rewind_or_fork(self.worker.take(), &mut self.template.tracee, &mut self.template.checkpoint),
        }
    }

    /// Has the harness compile the program and set the interpreter up for it, with no case's input in reach.
    fn prepare(&mut self, case: Case<'_>, around: &mut Surroundings<'_, '_>) -> Result<()> {
        let mut worker =
            rewind_or_fork(self.preparer.take(), &mut self.template.tracee, &mut self.template.checkpoint)?;
        let base = &self.template.checkpoint;
        // `await_arguments` in `preload.py` reads this.
        let arguments = case.run.argv[1..].join("\0");
        self.streams.clear()?;
        self.streams.start(arguments.as_bytes(), AfterInput::End, &base.start_up.output)?;
        let rules = CallRules { workspace: case.workspace, kept_mappings: &base.map, removable_file: None };
        let mut preparing = Supervision::new(
            around,
            &mut worker.process,
            &mut self.streams,
            None,
            rules,
            base.start_up.cpu_time,
        )?;
        ensure!(preparing.run()? == Ending::Signalled(CASE_CHECKPOINT), "it has not been prepared");
        let start_up = StartUp {
            cpu_time: preparing.cpu_time()?,
            memory: worker.process.changes.peak_memory.max(base.start_up.memory),
            output: self.streams.output.clone(),
        };
        self.prepared = Some(worker.take_checkpoint(base, start_up)?);
        self.preparer = Some(worker);
        Ok(())
    }

    /// Returns the run of tests that have finished with a program.
    fn finish_tests(&mut self, ending: TestsEnding) -> Result<FinishedRun> {
        let mut tests = self.tests.take().context("there are no tests")?;
        let code = match ending {
            TestsEnding::Waiting => 0,
            TestsEnding::Exited(code) => code,
        };
        let run = tests_run(&mut tests, code);
        self.tests = (ending == TestsEnding::Waiting).then_some(tests);
        Ok(run)
    }

    /// Ends the link, and waits for the tests to report how far they got.
    fn let_tests_report(self, around: &mut Surroundings<'_, '_>) -> Result<FinishedRun> {
        let LoadedProgram { tests, template, link, .. } = self;
        drop((template, link));
        let mut tests = tests.context("there are no tests")?;
        let started_at = Instant::now();
        loop {
            if let Some(code) = tests.try_wait()? {
                return Ok(tests_run(&mut tests, code));
            }
            rustix::event::poll(&mut tests.streams.output_poll_fds(), Some(&SAMPLE_INTERVAL.try_into()?))?;
            tests.streams.read_output()?;
            if tests.take_offer() {
                return Ok(tests_run(&mut tests, 0));
            }
            let is_in_budget = tests.streams.output.bytes() <= around.budget.output_bytes
                && started_at.elapsed() < around.budget.cpu_time;
            ensure!(is_in_budget, "its tests have not reported");
        }
    }
}

/// Returns the `used` worker rewound, or a new one if that fails.
fn rewind_or_fork(used: Option<Worker>, tracee: &mut Tracee, checkpoint: &mut Checkpoint) -> Result<Worker> {
    if let Some(mut worker) = used
        && worker.rewind(Parent { tracee, checkpoint }).is_ok()
    {
        return Ok(worker);
    }
    Worker::fork(Parent { tracee, checkpoint }).context("forking a worker")
}

fn tests_run(tests: &mut TestsProcess, code: u8) -> FinishedRun {
    let exit = ExitReport { reason: ExitReason::Code(code), ..ExitReport::killed(Duration::ZERO) };
    FinishedRun { output: tests.streams.output.clone(), exit }
}
