//! Judging one program: it is compiled once, and each case runs in a fresh cell.

use std::sync::Arc;
use std::time::Duration;

use flashpan_host::{milliseconds, sized};
use flashpan_runtime::{CellRun, Cells, Error, Receipt, Role, Scrubber};
use flashpan_types::Status;
use flashpan_types::policy::RunSpec;
use serde_json::json;

use super::evidence::{Finding, Mark, ending};
use super::suite::Case;
use super::verdict::{head, tail};
use super::{CaseResult, Judgement, Trial, Verdict};

const ATTEMPTS: u32 = 3;

/// A sandbox that fails is no fault of the program's, so it gets another.
pub async fn judge(cells: &mut Cells, trial: &Trial) -> Result<Judgement, Error> {
    let mut attempt = 1;
    loop {
        match judge_once(cells, trial).await {
            Err(Error::Broken(error)) if attempt < ATTEMPTS => {
                tracing::warn!("trying again in a new sandbox: {error:#}")
            }
            judged => return judged,
        }
        cells.discard_sandboxes();
        tokio::time::sleep(Duration::from_millis(100) * attempt * attempt).await;
        attempt += 1;
    }
}

async fn judge_once(cells: &mut Cells, trial: &Trial) -> Result<Judgement, Error> {
    let mut job = trial.job.clone();
    job.excuse_waiting();
    cells.prepare(Role::Program, &mut job).await?;
    let job = Arc::new(job);
    let mut receipt = cells.open_receipt(&job).await?;
    let judged = run_cases(cells, trial, &job, &mut receipt).await;
    let judgement = judged.inspect_err(|error| receipt.abandon(error.code()))?;
    receipt.judgement = Some(json!({
        "verdict": judgement.verdict, "cases": trial.suite.cases.len(), "passed": judgement.cases_passed(),
    }));
    receipt.conclude(&judgement.outcome, 0).map_err(Error::Unrecorded)?;
    Ok(judgement)
}

async fn run_cases(
    cells: &mut Cells,
    trial: &Trial,
    job: &RunSpec,
    receipt: &mut Receipt,
) -> Result<Judgement, Error> {
    let (mark, scrubber) = (Mark::new(), Scrubber(&job.policy));
    let (mut job, mut compilation) = (mark.plant(trial.proof, job), None);
    if job.compile.is_some() {
        let ran = cells.run(Role::Program, &job, b"").await?;
        if ran.status != Status::Ok {
            let (outcome, stdout, stderr) = cells.outcome(receipt, ran);
            let text = head(&stderr);
            let first = text
                .lines()
                .find(|line| line.contains("error"))
                .or(text.lines().find(|line| line.contains(": ")));
            let message = first.unwrap_or("it does not compile").into();
            return Ok(Judgement {
                verdict: Verdict::CompileError,
                message,
                cases: Vec::new(),
                outcome,
                stdout,
                stderr,
            });
        }
        (job, compilation) = (job.compiled(ran.products), ran.compilation);
    }

    let (mut cases, mut deciding) = (Vec::<CaseResult>::new(), None::<(usize, CellRun)>);
    for case in &trial.suite.cases {
        let own = case.tests.as_ref().map(|tests| job.followed_by(tests));
        let mut ran = cells
            .run(Role::Program, own.as_ref().unwrap_or(&job), &mark.stdin(trial.proof, &case.stdin))
            .await?;
        let finding = mark.read(trial.proof, &job.language, &mut ran);
        let (verdict, mut message) = assess(cells, trial, case, finding, &ran).await?;
        scrubber.clean_text(&mut message);
        // Scrubbed before it is cut, so that no half of a secret is left.
        let [stdout, stderr] = [&ran.stdout, &ran.stderr].map(|bytes| scrubber.clean(bytes.clone()));
        let (exit_code, signal) = ran.exit.ending.parts();
        cases.push(CaseResult {
            verdict,
            message,
            exit_code,
            signal,
            stdout: head(&stdout),
            stderr: tail(&stderr),
            wall_ms: milliseconds(ran.exit.wall),
            cpu_ms: milliseconds(ran.exit.cpu),
            peak_memory_bytes: ran.exit.peak_memory_bytes,
        });
        if deciding.as_ref().is_none_or(|(index, _)| cases[*index].verdict == Verdict::Accepted) {
            deciding = Some((cases.len() - 1, ran));
        }
        if verdict != Verdict::Accepted && (trial.suite.stops_at_failure || verdict == Verdict::CompileError)
        {
            break;
        }
    }
    let (index, ran) = deciding.expect("a suite has a case");
    let CaseResult { verdict, mut message, .. } = cases[index].clone();
    if verdict != Verdict::Accepted && trial.suite.cases.len() > 1 {
        message = format!("case {}: {}", index + 1, if message.is_empty() { ending(&ran) } else { message });
    }
    let (outcome, stdout, stderr) = cells.outcome(receipt, CellRun { compilation, ..ran });
    Ok(Judgement { verdict, message, cases, outcome, stdout, stderr })
}

async fn assess(
    cells: &mut Cells,
    trial: &Trial,
    case: &Case,
    finding: Finding,
    ran: &CellRun,
) -> Result<(Verdict, String), Error> {
    let output = finding.value.as_ref().unwrap_or(&ran.stdout);
    Ok(match (finding.verdict, &trial.suite.checker, &case.expected) {
        (Verdict::Accepted, Some(checker), Some(_)) => checker.check(cells, case, output).await?,
        (Verdict::Accepted, None, Some(expected)) => {
            let difference = sized(output.len(), || trial.suite.rule.difference(output, expected.as_bytes()));
            difference.map_or((Verdict::Accepted, String::new()), |message| (Verdict::WrongAnswer, message))
        }
        _ => (finding.verdict, finding.message),
    })
}
