//! Judges one program: it is compiled once, and each test case runs in a fresh cell.

use std::sync::Arc;
use std::time::Duration;

use flashpan_host::{block_in_place_if_large, milliseconds};
use flashpan_runtime::{CellPurpose, CellRun, Cells, Receipt, RuntimeError, Scrubber};
use flashpan_types::policy::{InvalidRequest, RunSpec};
use flashpan_types::{RunRules, Status};
use futures_util::future::BoxFuture;
use serde_json::json;

use crate::case::TestCase;
use crate::end_check::{EndCheck, EndMarker, RunVerdict, describe_exit};
use crate::suite::TestSuite;
use crate::verdict::{CaseResult, Judgement, Verdict, output_head, output_tail};

const MAX_ATTEMPTS: u32 = 3;

/// A `JudgeSpec` is a program with everything that is needed to judge it.
#[derive(Debug)]
pub struct JudgeSpec {
    pub(crate) program: RunSpec,
    pub(crate) end_check: EndCheck,
    pub(crate) suite: Arc<TestSuite>,
}

impl JudgeSpec {
    /// Returns the validated spec for a program that reads each case's input and prints its answer.
    pub fn new(program: RunSpec, suite: TestSuite, rules: &RunRules) -> Result<JudgeSpec, InvalidRequest> {
        let spec = JudgeSpec { program, end_check: EndCheck::ExitStatus, suite: Arc::new(suite) };
        spec.validated_runs(rules)?;
        Ok(spec)
    }

    /// Returns what judging will run: the program, and the checker if there is one. Fails if either would be refused.
    pub(crate) fn validated_runs(&self, rules: &RunRules) -> Result<Vec<RunSpec>, InvalidRequest> {
        for case in &self.suite.cases {
            self.program.validate_input(case.stdin.as_bytes())?;
        }
        let mut runs = vec![self.program.clone()];
        if let Some(checker) = &self.suite.checker {
            runs.push(checker.run_spec(rules)?);
        }
        Ok(runs)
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
    let mut program = spec.program.clone();
    program.allow_cpu_wait();
    cells.prepare(CellPurpose::Program, &mut program).await?;
    let program = Arc::new(program);
    let mut receipt = cells.open_receipt(&program).await?;
    let judged = compile_and_run_cases(cells, spec, &program, &mut receipt).await;
    let judgement = judged.inspect_err(|error| receipt.write_failure(error.code()))?;
    receipt.judgement = Some(json!({
        "verdict": judgement.verdict, "cases": spec.suite.cases.len(), "passed": judgement.cases_passed(),
    }));
    receipt.write_outcome(&judgement.outcome, 0).map_err(RuntimeError::AuditLogFailed)?;
    Ok(judgement)
}

async fn compile_and_run_cases(
    cells: &mut Cells,
    spec: &JudgeSpec,
    program: &RunSpec,
    receipt: &mut Receipt,
) -> Result<Judgement, RuntimeError> {
    let marker = EndMarker::new(spec.end_check);
    let mut program = marker.add_to_program(program);
    let mut compilation = None;
    if program.compile.is_some() {
        let compiler_run = cells.run(CellPurpose::Program, &program, b"").await?;
        if compiler_run.status != Status::Ok {
            return Ok(compile_error(cells, receipt, compiler_run));
        }
        program = program.compiled(compiler_run.compiled_files);
        compilation = compiler_run.compilation;
    }

    let mut cases: Vec<CaseResult> = Vec::new();
    // The first case that fails decides the verdict. If none fails, the last one does.
    let mut deciding: Option<(usize, CellRun)> = None;
    for (index, case) in spec.suite.cases.iter().enumerate() {
        let (result, run) = run_case(cells, &spec.suite, &program, &marker, case).await?;
        let verdict = result.verdict;
        cases.push(result);
        if deciding.as_ref().is_none_or(|(earlier, _)| cases[*earlier].verdict == Verdict::Accepted) {
            deciding = Some((index, run));
        }
        if verdict == Verdict::CompileError || (verdict != Verdict::Accepted && spec.suite.stops_at_failure) {
            break;
        }
    }

    let (index, run) = deciding.expect("a suite has a case");
    let verdict = cases[index].verdict;
    let mut message = cases[index].message.clone();
    if verdict != Verdict::Accepted && spec.suite.cases.len() > 1 {
        let reason = if message.is_empty() { describe_exit(&run) } else { message };
        message = format!("case {}: {reason}", index + 1);
    }
    let (outcome, stdout, stderr) = cells.outcome(receipt, CellRun { compilation, ..run });
    Ok(Judgement { verdict, message, cases, outcome, stdout, stderr })
}

/// Returns the judgement for a program that did not compile. Its message is the compiler's first error.
fn compile_error(cells: &Cells, receipt: &mut Receipt, compiler_run: CellRun) -> Judgement {
    let (outcome, stdout, stderr) = cells.outcome(receipt, compiler_run);
    let diagnostics = output_head(&stderr);
    let first_line_with = |text| diagnostics.lines().find(|line| line.contains(text));
    let message = first_line_with("error").or(first_line_with(": ")).unwrap_or("it does not compile").into();
    Judgement { verdict: Verdict::CompileError, message, cases: Vec::new(), outcome, stdout, stderr }
}

/// Runs the compiled program on one case in a fresh cell. Returns the scrubbed result, and the raw run.
async fn run_case(
    cells: &mut Cells,
    suite: &TestSuite,
    program: &RunSpec,
    marker: &EndMarker,
    case: &TestCase,
) -> Result<(CaseResult, CellRun), RuntimeError> {
    let with_case_tests = case.tests.as_ref().map(|tests| program.with_code_appended(tests));
    let stdin = marker.add_to_stdin(&case.stdin);
    let mut run =
        cells.run(CellPurpose::Program, with_case_tests.as_ref().unwrap_or(program), &stdin).await?;
    let run_verdict = marker.assess(&program.language, &mut run);
    let (verdict, mut message) = check_output(cells, suite, case, run_verdict, &run).await?;

    let scrubber = Scrubber(&program.policy);
    scrubber.clean_text(&mut message);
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
    };
    Ok((result, run))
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
