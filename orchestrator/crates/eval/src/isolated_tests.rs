//! Runs a problem's test code in a sandbox of its own, from which it calls the sample over a link.

use std::sync::{Arc, Mutex, Weak};

use flashpan_bridge::{Inseparable, Report, is_compiled_runtime};
use flashpan_host::{last_lines, lock};
use flashpan_protocol::{ExitReason, ExitReport, LinkPlacement};
use flashpan_runtime::{CellPurpose, CellRun, Cells, LinkedRuns, PeerRequest, RuntimeError};
use flashpan_types::Status;
use flashpan_types::language::Language;
use flashpan_types::policy::RunSpec;
use serde_json::json;
use tokio::sync::OnceCell;

use crate::case::TestCase;
use crate::end_check::{EndCheck, EndMarker, RunVerdict, assess_failure, first_compiler_error};
use crate::verdict::Verdict;

/// Python tests that Flashpan writes end in this way if the problem is at fault. A sample could imitate an exception or
/// a message, but not the exit code of a process in another sandbox.
const TESTS_ARE_BROKEN: ExitReason = ExitReason::Code(70);

/// With this argument, Python's harness runs only tests that can share a cell with the sample.
const ONLY_PURE_TESTS: &str = "pure";

/// `IsolatedTests` is a sample and its tests, as two programs.
#[derive(Debug)]
pub struct IsolatedTests {
    pub sample: RunSpec,
    pub tests: Arc<TestsProgram>,
    pub report: Report,
    /// Whether the tests' program was built from the sample's declarations.
    pub do_tests_follow_sample: bool,
}

/// A `TestsProgram` is compiled when it is first needed, and then serves every sample for which it is the same.
#[derive(Debug)]
pub struct TestsProgram {
    pub source: RunSpec,
    compiled: OnceCell<Result<CompiledTests, Box<CellRun>>>,
    /// Workers wait here and not in `compiled`, so that they can yield their slots to the one that compiles.
    turn: tokio::sync::Mutex<()>,
}

/// `CompiledTests` is a tests' program that is ready to run.
#[derive(Debug)]
pub struct CompiledTests {
    spec: Arc<RunSpec>,
    /// No sample ever sees this, so one marker serves them all.
    marker: EndMarker,
}

/// `LatestTests` remembers a problem's latest tests' program for as long as some worker holds it. So compiled programs
/// take memory for each worker, and not for each problem.
#[derive(Debug, Default)]
pub struct LatestTests(Mutex<Weak<TestsProgram>>);

impl LatestTests {
    /// Returns the latest program if that is the same as `source`, and otherwise a new one.
    pub fn share(&self, source: RunSpec) -> Arc<TestsProgram> {
        let mut latest = lock(&self.0);
        let is_same = |program: &Arc<TestsProgram>| {
            // A change to the owner's key can change the policy while a job runs.
            program.source.is_same_run(&source) && json!(program.source.policy) == json!(source.policy)
        };
        let program = latest.upgrade().filter(is_same);
        let program = program.unwrap_or_else(|| {
            Arc::new(TestsProgram { source, compiled: OnceCell::new(), turn: Default::default() })
        });
        *latest = Arc::downgrade(&program);
        program
    }
}

impl IsolatedTests {
    /// Returns the tests' run if they may be able to share a cell with the sample.
    pub fn to_run_beside<'a>(&self, compiled: &'a CompiledTests) -> Option<&'a RunSpec> {
        matches!(self.report, Report::Harness { .. }).then_some(&compiled.spec)
    }

    /// Reserves room for the tests, and compiles them unless that has been done. The inner error is the run of a
    /// compiler that has failed.
    pub async fn compile_tests(
        &self,
        cells: &mut Cells,
    ) -> Result<Result<&CompiledTests, &CellRun>, RuntimeError> {
        let mut source = self.tests.source.clone();
        source.allow_cpu_wait();
        cells.prepare(CellPurpose::Judge, &mut source).await?;
        if source.compile.is_some() {
            // A slot that had room for the compiler alone would be given up for the sample, with its sandbox.
            cells.prepare(CellPurpose::Program, &mut self.sample.clone()).await?;
        }
        let _turn = cells.yield_until(self.tests.turn.lock()).await;
        let compiled = self.tests.compiled.get_or_try_init(|| self.compile(cells, source)).await?;
        Ok(compiled.as_ref().map_err(Box::as_ref))
    }

    /// Returns why the tests cannot run apart, if their compiler has found fault with a program that has nothing of the
    /// sample's in it. A compiler that only reached a limit shows no such thing.
    pub fn why_inseparable(&self, compiler_run: &CellRun) -> Option<Inseparable> {
        let was_rejected = compiler_run.compilation.as_ref().is_some_and(|step| step.status == Status::Error);
        (was_rejected && !self.do_tests_follow_sample).then(|| {
            let error = first_compiler_error(&compiler_run.stderr);
            Inseparable::from_preparation(&error)
        })
    }

    async fn compile(
        &self,
        cells: &mut Cells,
        source: RunSpec,
    ) -> Result<Result<CompiledTests, Box<CellRun>>, RuntimeError> {
        let marker = EndMarker::new(match self.report {
            Report::EndMarker { must_be_silent } => EndCheck::AppendedCode { must_be_silent },
            Report::Harness { .. } => EndCheck::TestsReport,
        });
        let mut spec = marker.add_to_program(&source);
        if spec.compile.is_some() {
            let run = cells.run(CellPurpose::Judge, &spec, b"").await?;
            if run.status != Status::Ok {
                return Ok(Err(Box::new(run)));
            }
            spec = spec.compiled(run.files);
        }
        Ok(Ok(CompiledTests { spec: Arc::new(spec), marker }))
    }

    /// Runs the compiled `sample` against the tests of the case at `index`.
    ///
    /// The run that is returned has the sample's usage, the output of both programs, and the ending of the one that
    /// decided the verdict.
    pub async fn run_case(
        &self,
        cells: &mut Cells,
        CompiledTests { spec, marker }: &CompiledTests,
        sample: &RunSpec,
        (index, case): (usize, &TestCase),
    ) -> Result<(RunVerdict, CellRun), RuntimeError> {
        let request = match &self.report {
            Report::Harness { requests } => Some(format!("{}\n", requests[index])),
            Report::EndMarker { .. } => None,
        };
        let peer = PeerRequest {
            spec,
            placement: LinkPlacement::Descriptors,
            stdin: &marker.add_to_stdin(request.as_deref().unwrap_or_default()),
            next_marker: request.is_some().then_some(marker.text()),
            beside_argument: request.is_some().then_some(ONLY_PURE_TESTS),
            waits_for_program: |_| false,
        };
        let runtime = spec.files().iter().filter(|(path, _)| is_compiled_runtime(path.as_str()));
        let runtime: Vec<_> = runtime.map(|(path, content)| (path.clone(), content.clone())).collect();
        let with_runtime = (!runtime.is_empty()).then(|| sample.clone().compiled(runtime));
        let sample = with_runtime.as_ref().unwrap_or(sample);
        let LinkedRuns { program: mut run, peer: mut tests_run, did_program_hang_up } =
            cells.run_linked(sample, case.stdin.as_bytes(), &peer).await?;
        if let Report::EndMarker { must_be_silent: true } = self.report {
            tests_run.stdout.splice(..0, run.stdout.drain(..).chain(run.stderr.drain(..)));
        }
        let mut by_tests = marker.assess(&spec.language, &mut tests_run);
        if request.is_some() && tests_run.exit.reason == TESTS_ARE_BROKEN {
            by_tests = RunVerdict::new(Verdict::CheckerError, last_lines(&tests_run.stderr, 1));
        }
        let verdict = match sample_failure(&sample.language, &run, did_program_hang_up, &by_tests) {
            Some(RunVerdict { verdict, message, .. }) => RunVerdict { verdict, message, ..by_tests },
            None => {
                run.status = tests_run.status;
                run.exit = ExitReport { reason: tests_run.exit.reason, ..run.exit };
                by_tests
            }
        };
        if case.expected.is_some() {
            // The bridge has put what the sample printed in its place there.
            run.stdout.clear();
        }
        run.stdout.append(&mut tests_run.stdout);
        run.stderr.append(&mut tests_run.stderr);
        Ok((verdict, run))
    }
}

/// Returns the verdict on the sample's own run, if that explains more than what the tests made of it.
fn sample_failure(
    language: &Language,
    run: &CellRun,
    did_hang_up: bool,
    by_tests: &RunVerdict,
) -> Option<RunVerdict> {
    let reached_limit = matches!(run.status, Status::Timeout | Status::MemoryLimit | Status::OutputLimit);
    // A bridge that loses its link ends the tests with an error.
    let broke_off_tests = did_hang_up && by_tests.verdict == Verdict::RunError && !by_tests.is_reported;
    (reached_limit || broke_off_tests).then(|| assess_failure(language, run))
}
