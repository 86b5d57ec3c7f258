//! Runs a caller's own program to judge outputs, in a sandbox that the program under test never enters.

use std::collections::BTreeMap;
use std::sync::Arc;

use flashpan_protocol::{ExitReason, LinkPlacement};
use flashpan_runtime::{CellPurpose, CellRun, Cells, LinkedRuns, PeerRequest, RuntimeError};
use flashpan_types::policy::{InvalidRequest, RequestedCompile, RequestedPolicy, RunOptions, RunSpec};
use flashpan_types::{RunRules, Status, language};
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, OnceCell};
use utoipa::ToSchema;

use crate::case::TestCase;
use crate::cell_policy::remove_network_and_shares;
use crate::end_check::{EndCheck, EndMarker, describe_exit};
use crate::packages::with_image_for_imports;
use crate::verdict::{Verdict, output_head};

const DEFAULT_TIMEOUT_SECONDS: f64 = 30.0;
const MEMORY_MIB: u32 = 1024;

/// A Kattis checker explains itself in these files of its feedback directory.
const KATTIS_MESSAGES: [&str; 2] = ["case/judgemessage.txt", "case/teammessage.txt"];

/// Most runtimes exit with 1 when a program crashes, which is also how testlib rejects. This output tells them apart.
const CRASH_TEXTS: [&str; 5] = [
    "Traceback (most recent call last)",
    "SyntaxError: ",
    "IndentationError: ",
    "Exception in thread",
    "\n    at ",
];

/// These stand in for the answer of a case that has none. Each is a text, and how often it is repeated.
const STOCK_OUTPUTS: [(&str, usize); 3] = [("", 1), ("0\n", 1), ("1\n", 10_000)];

/// A checker is a program that judges each output, for problems that have more than one right answer.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RequestedChecker {
    pub code: String,
    /// `python` by default
    pub language: Option<String>,
    /// `testlib` by default
    pub convention: Option<Convention>,
    /// Texts by path, such as `testlib.h`
    pub files: Option<BTreeMap<String, String>>,
    pub image: Option<String>,
    /// Seconds for each case (default 30)
    pub timeout: Option<f64>,
    /// The checker runs beside the program, and each reads what the other prints. Only the checker gets the case's input
    #[serde(skip_serializing_if = "Option::is_none")]
    pub interactive: Option<bool>,
}

/// A convention says how a checker is called, and how it answers.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Convention {
    /// Its arguments are the input, the output and the answer. It exits 0 to accept, and 1 or 2 to reject
    #[default]
    Testlib,
    /// Its arguments are the input, the answer and a directory; the output is its stdin. It exits 42 or 43
    Kattis,
}

/// A `Checker` is compiled the first time that it is needed, and then judges every output for its problem.
#[derive(Debug)]
pub struct Checker {
    requested: RequestedChecker,
    compiled: OnceCell<CompiledChecker>,
    /// Workers wait here and not in `compiled`, so that they can yield their slots to the one that compiles.
    turn: Mutex<()>,
}

/// A `CompiledChecker` is the checker's run, or else the message for a checker that does not compile.
type CompiledChecker = Result<RunSpec, String>;

impl Checker {
    /// Returns a checker that has been neither validated nor compiled.
    pub fn new(requested: RequestedChecker) -> Checker {
        Checker { requested, compiled: OnceCell::new(), turn: Mutex::new(()) }
    }

    /// Validates the checker against `rules`, and returns its run, which still lacks the files of a case.
    pub fn run_spec(&self, rules: &RunRules) -> Result<RunSpec, InvalidRequest> {
        build_run_spec(self.requested.clone(), rules).map_err(|error| error.prefixed("in `judge.checker`"))
    }

    /// Says whether the checker talks to the program while that runs.
    pub fn is_interactive(&self) -> bool {
        self.requested.interactive == Some(true)
    }

    fn convention(&self) -> Convention {
        self.requested.convention.unwrap_or_default()
    }

    /// Runs the checker on one case's `output`. Returns the verdict, and what the checker said.
    pub async fn check(
        &self,
        cells: &mut Cells,
        case: &TestCase,
        output: &[u8],
    ) -> Result<(Verdict, String), RuntimeError> {
        let spec = match self.compiled(cells).await? {
            Ok(spec) => spec,
            Err(message) => return Ok((Verdict::CheckerError, message.clone())),
        };
        match self.assess(&self.run_on_output(cells, spec, case, output).await?) {
            (Verdict::CheckerError, message) => self.blame_failure(cells, spec, case, message).await,
            judged => Ok(judged),
        }
    }

    /// Runs the compiled checker on an `output`. An interactive one reads it as all that the program says.
    async fn run_on_output(
        &self,
        cells: &mut Cells,
        spec: &RunSpec,
        case: &TestCase,
        output: &[u8],
    ) -> Result<CellRun, RuntimeError> {
        let (file, stdin) = match self.convention() {
            _ if self.is_interactive() => (Some(&[][..]), output),
            Convention::Testlib => (Some(output), &[][..]),
            Convention::Kattis => (None, output),
        };
        let mut spec = with_case_files(spec, case, file)?;
        // Another worker may have compiled the checker, and then only that one has reserved memory for it.
        cells.prepare(CellPurpose::Judge, &mut spec).await?;
        cells.run(CellPurpose::Judge, &spec, stdin).await
    }

    /// Returns the verdict on an output that the checker has failed on, with this `message`.
    ///
    /// Many a checker crashes on what it cannot parse, and a program must not escape its score in that way. So the
    /// checker is broken only if it also fails on outputs in which the program has no say.
    async fn blame_failure(
        &self,
        cells: &mut Cells,
        spec: &RunSpec,
        case: &TestCase,
        message: String,
    ) -> Result<(Verdict, String), RuntimeError> {
        let answer = case.expected.as_deref().filter(|answer| !answer.trim().is_empty());
        let mut controls = Vec::from_iter(answer.map(String::from));
        // An interactor's answer may be its secret, and nothing that a program would say.
        if answer.is_none() || self.is_interactive() {
            controls.extend(STOCK_OUTPUTS.map(|(text, count)| text.repeat(count)));
        }
        for control in controls {
            let run = self.run_on_output(cells, spec, case, control.as_bytes()).await?;
            if self.assess(&run).0.is_scored() {
                return Ok((
                    Verdict::WrongAnswer,
                    format!("with this output, and not with another, {message}"),
                ));
            }
            if run.status == Status::Timeout {
                break;
            }
        }
        Ok((Verdict::CheckerError, message))
    }

    /// Runs `program` in a dialogue with the checker. Returns the verdict, its message, and the program's run.
    pub async fn interact(
        &self,
        cells: &mut Cells,
        program: &RunSpec,
        case: &TestCase,
    ) -> Result<(Verdict, String, CellRun), RuntimeError> {
        let compiled = match self.compiled(cells).await? {
            Ok(spec) => spec,
            Err(message) => {
                let run = cells.run(CellPurpose::Program, program, b"").await?;
                return Ok((Verdict::CheckerError, message.clone(), run));
            }
        };
        let mut spec = with_case_files(compiled, case, Some(b""))?;
        cells.prepare(CellPurpose::Judge, &mut spec).await?;
        let peer = PeerRequest {
            spec: &Arc::new(spec),
            placement: LinkPlacement::Stdio,
            stdin: b"",
            next_marker: None,
            beside_argument: None,
            // A program that has said all the right things must still end well.
            waits_for_program: |checker| matches!(checker.exit.reason, ExitReason::Code(0 | 42)),
        };
        let LinkedRuns { program: mut run, peer: checker_run, did_program_hang_up } =
            cells.run_linked(program, b"", &peer).await?;
        let by_itself = EndMarker::new(EndCheck::ExitStatus).assess(&program.language, &mut run);
        let (verdict, message) = self.assess(&checker_run);
        let did_fail_first = did_program_hang_up || verdict == Verdict::Accepted;
        let (verdict, message) = if by_itself.verdict != Verdict::Accepted && did_fail_first {
            (by_itself.verdict, by_itself.message)
        } else if checker_run.status == Status::Timeout {
            (Verdict::TimeLimit, "the checker waited in vain; is the output flushed?".into())
        } else if verdict == Verdict::CheckerError && did_program_hang_up {
            // Otherwise a program could avoid being scored by ending early.
            (Verdict::WrongAnswer, format!("it ended before the checker did, and {message}"))
        } else if verdict == Verdict::CheckerError {
            self.blame_failure(cells, compiled, case, message).await?
        } else {
            (verdict, message)
        };
        Ok((verdict, message, run))
    }

    /// Returns the verdict that the checker's run gives, and what the checker said.
    fn assess(&self, run: &CellRun) -> (Verdict, String) {
        let messages = run.files.iter().map(|(_, content)| content).chain([&run.stderr, &run.stdout]);
        let messages = messages.map(|text| text.trim_ascii()).filter(|text| !text.is_empty());
        let printed = output_head(&messages.collect::<Vec<_>>().join(&b'\n'));
        let has_crashed = CRASH_TEXTS.iter().any(|text| printed.contains(text));
        let is_within_limits = matches!(run.status, Status::Ok | Status::Error);
        match (self.convention(), run.exit.reason) {
            (Convention::Testlib, ExitReason::Code(0)) | (Convention::Kattis, ExitReason::Code(42))
                if is_within_limits =>
            {
                (Verdict::Accepted, printed)
            }
            (Convention::Testlib, ExitReason::Code(1 | 2 | 4 | 8)) if is_within_limits && !has_crashed => {
                (Verdict::WrongAnswer, printed)
            }
            // No runtime exits with 43 by itself, so the message may quote anything that the program printed.
            (Convention::Kattis, ExitReason::Code(43)) if is_within_limits => (Verdict::WrongAnswer, printed),
            _ => (Verdict::CheckerError, format!("the checker failed ({}): {printed}", describe_exit(run))),
        }
    }

    /// Compiles the checker unless that has been done.
    async fn compiled(&self, cells: &mut Cells) -> Result<&CompiledChecker, RuntimeError> {
        let _turn = cells.yield_until(self.turn.lock()).await;
        self.compiled.get_or_try_init(|| self.compile(cells)).await
    }

    async fn compile(&self, cells: &mut Cells) -> Result<CompiledChecker, RuntimeError> {
        let mut spec = self.run_spec(cells.rules()?)?;
        cells.prepare(CellPurpose::Judge, &mut spec).await?;
        if spec.compile.is_some() {
            let run = cells.run(CellPurpose::Judge, &spec, b"").await?;
            if run.status != Status::Ok {
                return Ok(Err(format!("the checker does not compile: {}", output_head(&run.stderr))));
            }
            spec = spec.compiled(run.files);
        }
        Ok(Ok(spec))
    }
}

fn build_run_spec(requested: RequestedChecker, rules: &RunRules) -> Result<RunSpec, InvalidRequest> {
    let RequestedChecker { code, language, convention, files, image, timeout, .. } = requested;
    let RunRules { constraints, languages } = rules;
    let language = languages.named(language.as_deref().unwrap_or(language::DEFAULT_LANGUAGE))?;
    let language = with_image_for_imports(language, &code);

    let options = RunOptions { timeout, ..RunOptions::default() };
    let (limits, mut policy) =
        constraints.apply(constraints.with_fallback_limits(options, DEFAULT_TIMEOUT_SECONDS, MEMORY_MIB))?;
    remove_network_and_shares(&mut policy, &RequestedPolicy::default())?;
    let compile_limits = constraints.compile_limits(&RequestedCompile::default(), &limits)?;

    let mut spec = RunSpec::new(&language, code.into_bytes(), limits, policy)?;
    spec.image = image;
    spec.compile = language.compile.is_some().then_some(compile_limits);
    spec.allow_cpu_wait();
    let args = match convention.unwrap_or_default() {
        Convention::Testlib => ["case/input", "case/output", "case/answer"],
        Convention::Kattis => ["case/input", "case/answer", "case/"],
    };
    let files = files.into_iter().flatten().map(|(path, text)| (path, text.into_bytes())).collect();
    let mut spec = spec.with_command(args.map(String::from).into(), BTreeMap::new())?.with_files(files)?;
    if let Some(Convention::Kattis) = convention {
        spec = spec.with_collect_patterns(&KATTIS_MESSAGES.map(String::from))?;
    }
    // This fails now, and not at the first case, if one of the checker's own files is where a case's would go.
    with_case_files(&spec, &TestCase::default(), Some(b""))?;
    Ok(spec)
}

/// Returns the checker's run with a case's input and answer as files, and the program's `output` too if it is given.
fn with_case_files(
    spec: &RunSpec,
    case: &TestCase,
    output: Option<&[u8]>,
) -> Result<RunSpec, InvalidRequest> {
    let answer = case.expected.as_deref().unwrap_or_default();
    let mut files =
        vec![("case/input".into(), case.stdin.as_bytes().into()), ("case/answer".into(), answer.into())];
    if let Some(output) = output {
        files.push(("case/output".into(), output.into()));
    }
    spec.clone().with_files(files)
}
