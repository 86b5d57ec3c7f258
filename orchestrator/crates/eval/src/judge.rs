//! Judges one program: it is compiled once, and each test case starts afresh, in a new cell or a rewound process.

use std::sync::Arc;
use std::time::Duration;

use flashpan_bridge::Inseparable;
use flashpan_host::{block_in_place_if_large, milliseconds};
use flashpan_runtime::{CellPurpose, CellRun, Cells, Receipt, RuntimeError, Scrubber, UpcomingCases};
use flashpan_types::policy::{InvalidRequest, RunSpec};
use flashpan_types::{RunRules, Status};
use futures_util::future::BoxFuture;
use serde_json::json;

use crate::case::TestCase;
use crate::end_check::{EndCheck, EndMarker, RunVerdict, describe_exit, first_compiler_error};
use crate::error::invalid_field;
use crate::evidence::Evidence;
use crate::isolated_tests::{CompiledTests, IsolatedTests};
use crate::suite::TestSuite;
use crate::verdict::{CaseResult, Judgement, Verdict, output_head, output_tail};

const MAX_ATTEMPTS: u32 = 3;

/// A `JudgeSpec` is a program with everything that is needed to judge it.
#[derive(Debug)]
pub struct JudgeSpec {
    pub(crate) suite: Arc<TestSuite>,
    pub(crate) method: Method,
}

/// A `Method` says how a program is to be judged.
#[derive(Debug)]
pub(crate) enum Method {
    Outputs(SingleProgram),
    /// The `fallback` runs if the tests' compiler rejects them.
    Isolated {
        programs: Box<IsolatedTests>,
        fallback: Option<SingleProgram>,
    },
    Shared(SingleProgram, Inseparable),
}

/// A `SingleProgram` runs with no tests beside it. If the problem has test code, that follows the sample's.
#[derive(Debug)]
pub(crate) struct SingleProgram {
    pub spec: RunSpec,
    pub end_check: EndCheck,
}

/// A `Plan` is what is left to do once any tests have been compiled.
struct Plan<'a> {
    program: &'a RunSpec,
    evidence: Evidence,
    /// The error is the run of the tests' compiler, if that has failed.
    runner: Result<CaseRunner<'a>, &'a CellRun>,
}

/// A `CaseRunner` runs one compiled program on each of its cases.
struct CaseRunner<'a> {
    suite: &'a TestSuite,
    marker: EndMarker,
    tests: Option<(&'a IsolatedTests, &'a CompiledTests)>,
}

impl JudgeSpec {
    /// Returns the validated spec for a program that reads each case's input and prints its answer.
    pub fn new(program: RunSpec, suite: TestSuite, rules: &RunRules) -> Result<JudgeSpec, InvalidRequest> {
        let suite = Arc::new(suite);
        let program = SingleProgram { spec: program, end_check: EndCheck::ExitStatus };
        let spec = JudgeSpec { suite, method: Method::Outputs(program) };
        spec.validated_runs(rules)?;
        Ok(spec)
    }

    /// Returns what judging will run: the program, and any tests and checker. Fails if one of them would be refused.
    pub(crate) fn validated_runs(&self, rules: &RunRules) -> Result<Vec<RunSpec>, InvalidRequest> {
        let (program, tests, is_plain) = match &self.method {
            Method::Outputs(single) | Method::Shared(single, _) => {
                (&single.spec, None, single.end_check == EndCheck::ExitStatus)
            }
            Method::Isolated { programs, .. } => (&programs.sample, Some(&programs.tests.source), false),
        };
        for case in &self.suite.cases {
            program.validate_input(case.stdin.as_bytes())?;
        }
        let mut runs: Vec<_> = [program].into_iter().chain(tests).cloned().collect();
        if let Some(checker) = &self.suite.checker {
            if checker.is_interactive() && !is_plain {
                return Err(invalid_field("an interactive checker goes only with plain `cases`; remove it"));
            }
            runs.push(checker.run_spec(rules)?);
        }
        Ok(runs)
    }

    /// Returns the evidence that a verdict will have, unless the tests' compiler rejects them.
    pub(crate) fn evidence(&self) -> Evidence {
        match &self.method {
            Method::Outputs(_) => Evidence::Outputs,
            Method::Isolated { .. } => Evidence::Isolated,
            Method::Shared(_, reason) => Evidence::Shared(reason.clone()),
        }
    }

    /// Compiles any tests that are to run apart, and returns how the sample is then to be run.
    async fn plan<'a>(&'a self, cells: &mut Cells) -> Result<Plan<'a>, RuntimeError> {
        let runner = |check, tests| CaseRunner { suite: &self.suite, marker: EndMarker::new(check), tests };
        let alone = |single: &'a SingleProgram, evidence| Plan {
            program: &single.spec,
            evidence,
            runner: Ok(runner(single.end_check, None)),
        };
        let (programs, fallback) = match &self.method {
            Method::Outputs(single) | Method::Shared(single, _) => return Ok(alone(single, self.evidence())),
            Method::Isolated { programs, fallback } => (&**programs, fallback),
        };
        let compiled = programs.compile_tests(cells).await?;
        if let (Err(run), Some(single)) = (compiled, fallback)
            && let Some(reason) = programs.why_inseparable(run)
        {
            return Ok(alone(single, Evidence::Shared(reason)));
        }
        let runner = compiled.map(|tests| runner(EndCheck::ExitStatus, Some((programs, tests))));
        Ok(Plan { program: &programs.sample, evidence: Evidence::Isolated, runner })
    }
}

/// Judges a program, and writes one receipt for all of its cases.
///
/// A sandbox that breaks is not the program's fault, so judging then starts again in a new one.
pub fn judge<'a>(
    cells: &'a mut Cells,
    spec: &'a JudgeSpec,
) -> BoxFuture<'a, Result<Judgement, RuntimeError>> {
    Box::pin(async move {
        let mut attempt = 1;
        loop {
            match judge_once(cells, spec).await {
                Err(RuntimeError::SandboxFailed(error)) if attempt < MAX_ATTEMPTS => {
                    tracing::warn!("trying again in a new sandbox: {error:#}")
                }
                judged => return judged,
            }
            cells.discard_sandboxes();
            tokio::time::sleep(Duration::from_millis(100) * attempt * attempt).await;
            attempt += 1;
        }
    })
}

async fn judge_once(cells: &mut Cells, spec: &JudgeSpec) -> Result<Judgement, RuntimeError> {
    let Plan { program, evidence, runner } = spec.plan(cells).await?;
    let mut program = program.clone();
    program.allow_cpu_wait();
    cells.prepare(CellPurpose::Program, &mut program).await?;
    let program = Arc::new(program);
    let tests = runner.as_ref().ok().and_then(|runner| runner.tests);
    let tests_beside = tests.and_then(|(isolated, compiled)| isolated.to_run_beside(compiled));
    let mut receipt = cells.open_receipt(&program, tests_beside).await?;
    let judged = match runner {
        Err(run) => Ok(compile_error(cells, &mut receipt, run.clone(), evidence)),
        Ok(runner) => compile_and_run_cases(cells, &runner, &program, &mut receipt, evidence).await,
    };
    let judgement = judged.inspect_err(|error| receipt.write_failure(error.code()))?;
    receipt.judgement = Some(json!({
        "verdict": judgement.verdict, "evidence": judgement.evidence.name(),
        "cases": spec.suite.cases.len(), "passed": judgement.cases_passed(), "rewound": cells.rewound_cases(),
    }));
    receipt.write_outcome(&judgement.outcome, 0).map_err(RuntimeError::AuditLogFailed)?;
    Ok(judgement)
}

async fn compile_and_run_cases(
    cells: &mut Cells,
    runner: &CaseRunner<'_>,
    program: &RunSpec,
    receipt: &mut Receipt,
    evidence: Evidence,
) -> Result<Judgement, RuntimeError> {
    let suite = runner.suite;
    let mut program = runner.marker.add_to_program(program);
    let mut compilation = None;
    if program.compile.is_some() {
        let compiler_run = cells.run(CellPurpose::Program, &program, b"").await?;
        if compiler_run.status != Status::Ok {
            return Ok(compile_error(cells, receipt, compiler_run, evidence));
        }
        program = program.compiled(compiler_run.files);
        compilation = compiler_run.compilation;
    }

    let mut cases: Vec<CaseResult> = Vec::new();
    // The first case that fails decides the verdict. If none fails, the last one does.
    let mut deciding: Option<(usize, CellRun)> = None;
    let mut time_left = suite.total_timeout.unwrap_or(Duration::MAX);
    for (index, case) in suite.cases.iter().enumerate() {
        program.limits.timeout = program.limits.timeout.min(time_left);
        let (mut result, run) = runner.run_case(cells, &program, (index, case), time_left).await?;
        time_left = time_left.saturating_sub(time_charged(&program, &run, result.verdict));
        if time_left.is_zero() && result.verdict == Verdict::Accepted {
            result.verdict = Verdict::TimeLimit;
            result.message = "time limit".into();
        }
        let verdict = result.verdict;
        cases.push(result);
        if deciding.as_ref().is_none_or(|(earlier, _)| cases[*earlier].verdict == Verdict::Accepted) {
            deciding = Some((index, run));
        }
        let is_last = suite.stops_at_failure || time_left.is_zero() || verdict == Verdict::CompileError;
        if verdict != Verdict::Accepted && is_last {
            break;
        }
    }

    cells.end_cases(receipt);

    let (index, run) = deciding.expect("a suite has a case");
    let verdict = cases[index].verdict;
    let mut message = cases[index].message.clone();
    if verdict != Verdict::Accepted && suite.cases.len() > 1 {
        let reason = if message.is_empty() { describe_exit(&run) } else { message };
        message = format!("case {}: {reason}", index + 1);
    }
    let (outcome, stdout, stderr) = cells.outcome(receipt, CellRun { compilation, ..run });
    Ok(Judgement { verdict, message, evidence, cases, outcome, stdout, stderr })
}

/// Returns how much of the total timeout a case has used.
///
/// A linked program can stop its own clock by writing before it has its answer. So it is charged at least for its CPU
/// time, and in full if it has run its peer's clock out.
fn time_charged(program: &RunSpec, run: &CellRun, verdict: Verdict) -> Duration {
    if verdict == Verdict::TimeLimit {
        return program.limits.timeout;
    }
    let on_its_clock = run.exit.wall_time.saturating_sub(run.exit.excused_time);
    on_its_clock.max(run.exit.cpu_time.min(run.exit.wall_time).div_f64(program.limits.cpus.max(1.0)))
}

/// Returns the judgement for a program that did not compile. Its message is the compiler's first error.
fn compile_error(
    cells: &Cells,
    receipt: &mut Receipt,
    compiler_run: CellRun,
    evidence: Evidence,
) -> Judgement {
    let (outcome, stdout, stderr) = cells.outcome(receipt, compiler_run);
    let message = first_compiler_error(&stderr);
    Judgement {
        verdict: Verdict::CompileError,
        message,
        evidence,
        cases: Vec::new(),
        outcome,
        stdout,
        stderr,
    }
}

impl CaseRunner<'_> {
    /// Runs the compiled program on one case, with `time_left` for it and all later ones. Returns the scrubbed result, and the raw run.
    async fn run_case(
        &self,
        cells: &mut Cells,
        program: &RunSpec,
        (index, case): (usize, &TestCase),
        time_left: Duration,
    ) -> Result<(CaseResult, CellRun), RuntimeError> {
        let interactor = self.suite.checker.as_ref().filter(|checker| checker.is_interactive());
        let mut tests = None;
        let (verdict, mut message, run) = if let Some(interactor) = interactor {
            interactor.interact(cells, program, case).await?
        } else {
            let (mut run_verdict, run) = match self.tests {
                Some((isolated, tests)) => isolated.run_case(cells, tests, program, (index, case)).await?,
                None => self.run_alone(cells, program, &self.suite.cases[index..], time_left).await?,
            };
            tests = run_verdict.tests.take();
            let (verdict, message) = check_output(cells, self.suite, case, run_verdict, &run).await?;
            (verdict, message, run)
        };

        let scrubber = Scrubber(&program.policy);
        scrubber.clean_text(&mut message);
        for name in tests.iter_mut().flat_map(|tests| &mut tests.names).flatten() {
            scrubber.clean_text(name);
        }
        let (exit_code, signal) = run.exit.reason.code_and_signal();
        let result = CaseResult {
            verdict,
            message,
            exit_code,
            signal,
            // Output is scrubbed before it is cut short, so that no half of a secret is left.
            stdout: output_head(&scrubber.clean(run.stdout.clone())),
            stderr: output_tail(&scrubber.clean(run.stderr.clone())),
            wall_ms: milliseconds(run.exit.wall_time),
            cpu_ms: milliseconds(run.exit.cpu_time),
            peak_memory_bytes: run.exit.peak_memory_bytes,
            tests,
        };
        Ok((result, run))
    }

    /// Runs a program that has no link on the first of these cases, with that case's own tests after its code.
    async fn run_alone(
        &self,
        cells: &mut Cells,
        program: &RunSpec,
        cases: &[TestCase],
        total_timeout: Duration,
    ) -> Result<(RunVerdict, CellRun), RuntimeError> {
        let input = |index: usize| self.marker.add_to_stdin(&cases[index].stdin);
        let case_files = &self.suite.case_files;
        let mut run = match &cases[0].tests {
            Some(tests) => case_files.run(cells, &program.with_code_appended(tests), &input(0)).await?,
            None if self.marker.follows_tests() || !case_files.are_unused() => {
                case_files.run(cells, program, &input(0)).await?
            }
            None => {
                cells
                    .run_case(program, UpcomingCases { count: cases.len(), input: &input, total_timeout })
                    .await?
            }
        };
        Ok((self.marker.assess(&program.language, &mut run), run))
    }
}

/// Checks the output of a run that ended well, if its case expects any. Returns the case's verdict and message.
async fn check_output(
    cells: &mut Cells,
    suite: &TestSuite,
    case: &TestCase,
    run_verdict: RunVerdict,
    run: &CellRun,
) -> Result<(Verdict, String), RuntimeError> {
    let (Verdict::Accepted, Some(expected)) = (run_verdict.verdict, &case.expected) else {
        return Ok((run_verdict.verdict, run_verdict.message));
    };
    let output = run_verdict.return_value.as_ref().unwrap_or(&run.stdout);
    if let Some(checker) = &suite.checker {
        return checker.check(cells, case, output).await;
    }
    Ok(
        match block_in_place_if_large(output.len(), || {
            suite.comparison.first_difference(output, expected.as_bytes())
        }) {
            Some(difference) => (Verdict::WrongAnswer, difference),
            None => (Verdict::Accepted, String::new()),
        },
    )
}
