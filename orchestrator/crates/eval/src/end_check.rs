//! Decides whether a program ran to the end of its tests.
//!
//! Where the tests follow the sample's code in one program, an exit code of 0 does not show that they ran: the sample
//! may have exited first. So the program must also write a random marker to standard error once its tests are over.

use flashpan_host::{last_lines, random};
use flashpan_protocol::ExitReason;
use flashpan_runtime::CellRun;
use flashpan_types::Status;
use flashpan_types::language::{END_MARK_PLACEHOLDER, Language};
use flashpan_types::policy::RunSpec;
use memchr::memmem;
use serde::Deserialize;

use crate::json;
use crate::test_results::{TestResults, verdict_of_word};
use crate::verdict::{Verdict, output_head};

const MAX_MESSAGE_CHARS: usize = 2000;

/// An `EndCheck` says how a program shows that it ran to its end.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum EndCheck {
    /// Exiting with 0 is enough, because the program holds no tests. Its output is compared outside the sandbox.
    ExitStatus,
    /// `images/harness.py` reads the marker from standard input, runs the Python program, and writes the marker back
    /// with a report.
    HarnessReport,
    /// The harness runs test code in the same way, and its report has a result for each test.
    TestsReport,
    /// The language's `tests.end` code is appended to the program, and writes the marker. If the program
    /// `must_be_silent`, any other output fails it.
    AppendedCode { must_be_silent: bool },
}

/// An `EndMarker` is the text that one program must write after its tests. It is random, so no sample can contain it.
#[derive(Debug)]
pub struct EndMarker {
    check: EndCheck,
    text: String,
}

/// A `RunVerdict` is what a run shows by itself, before its output is compared with the expected output.
#[derive(Debug)]
pub struct RunVerdict {
    pub verdict: Verdict,
    pub message: String,
    /// If the harness called a function, this is what the function returned, in JSON.
    pub return_value: Option<Vec<u8>>,
    /// Whether the harness gave this verdict in its report. Otherwise it follows from how the program ended.
    pub is_reported: bool,
    pub tests: Option<TestResults>,
}

impl RunVerdict {
    /// Returns a verdict that follows from how a program ended.
    pub fn new(verdict: Verdict, message: impl Into<String>) -> RunVerdict {
        RunVerdict { verdict, message: message.into(), return_value: None, is_reported: false, tests: None }
    }

    fn accepted() -> RunVerdict {
        RunVerdict::new(Verdict::Accepted, "")
    }
}

impl EndMarker {
    /// Returns a new random marker, for a program that is checked by `check`.
    pub fn new(check: EndCheck) -> EndMarker {
        EndMarker { check, text: hex::encode(random::<16>()) }
    }

    /// Says whether the program holds tests, so that it does more than answer its input.
    pub fn follows_tests(&self) -> bool {
        matches!(self.check, EndCheck::TestsReport | EndCheck::AppendedCode { .. })
    }

    /// Returns the random text.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// Returns the program with the code that writes the marker appended, if the check works that way.
    pub fn add_to_program(&self, program: &RunSpec) -> RunSpec {
        match (self.check, &program.language.tests) {
            (EndCheck::AppendedCode { .. }, Some(tests)) => {
                let end_code = tests.end.replace(END_MARK_PLACEHOLDER, &self.text);
                program.with_code_appended(&format!("\n{end_code}\n"))
            }
            _ => program.clone(),
        }
    }

    /// Returns a case's standard input, with the marker before it if the harness is to read the marker.
    pub fn add_to_stdin(&self, stdin: &str) -> Vec<u8> {
        let is_read = matches!(self.check, EndCheck::HarnessReport | EndCheck::TestsReport);
        let prefix = if is_read { &self.text } else { "" };
        [prefix, stdin].concat().into_bytes()
    }

    /// Says what a finished run shows, and removes the marker's line from the run's standard error.
    pub fn assess(&self, language: &Language, run: &mut CellRun) -> RunVerdict {
        let marker_line = match self.check {
            EndCheck::ExitStatus => None,
            _ => self.remove_line(&mut run.stderr),
        };
        if !matches!(run.status, Status::Ok | Status::Error) {
            return assess_failure(language, run);
        }
        let exited_ok = run.status == Status::Ok;
        let error_line = last_error_line(&run.stderr);
        match (self.check, marker_line) {
            (EndCheck::ExitStatus, _) if exited_ok => RunVerdict::accepted(),
            (EndCheck::ExitStatus, _)
                if language.name == "python" && is_python_syntax_error(&run.stderr, &error_line) =>
            {
                RunVerdict::new(Verdict::CompileError, error_line)
            }
            (EndCheck::HarnessReport, Some(report)) => match parse_harness_report(&report, exited_ok) {
                Some(verdict) => RunVerdict { is_reported: true, ..verdict },
                None => run_error(run, &error_line),
            },
            (EndCheck::TestsReport, Some(report)) => {
                parse_tests_report(&report, exited_ok).unwrap_or_else(|| run_error(run, &error_line))
            }
            (EndCheck::AppendedCode { .. }, _) if has_failed_assertion(language, run) => {
                RunVerdict::new(Verdict::WrongAnswer, "an assertion failed")
            }
            (EndCheck::AppendedCode { must_be_silent }, Some(_)) if exited_ok => {
                if must_be_silent && !(run.stdout.is_empty() && run.stderr.is_empty()) {
                    let message = "it printed something, which this benchmark counts as a failure";
                    return RunVerdict::new(Verdict::WrongAnswer, message);
                }
                RunVerdict::accepted()
            }
            _ => run_error(run, &error_line),
        }
    }

    /// Removes the last line that starts with the marker from `stderr`, and returns what followed the marker on it.
    fn remove_line(&self, stderr: &mut Vec<u8>) -> Option<Vec<u8>> {
        let newline_before = memmem::rfind(stderr, format!("\n{}", self.text).as_bytes())?;
        let rest_start = newline_before + 1 + self.text.len();
        let newline_after = rest_start + memchr::memchr(b'\n', &stderr[rest_start..])?;
        let rest = stderr[rest_start..newline_after].to_vec();
        stderr.drain(newline_before..=newline_after);
        Some(rest)
    }
}

/// Says what the run of a program shows that has not reached the end of its tests.
pub fn assess_failure(language: &Language, run: &CellRun) -> RunVerdict {
    if !matches!(run.status, Status::Ok | Status::Error) {
        RunVerdict::new(Verdict::of_status(run.status), describe_exit(run))
    } else if has_failed_assertion(language, run) {
        RunVerdict::new(Verdict::WrongAnswer, "an assertion failed")
    } else {
        run_error(run, &last_error_line(&run.stderr))
    }
}

/// Returns the first error among a compiler's messages.
pub fn first_compiler_error(stderr: &[u8]) -> String {
    let diagnostics = output_head(stderr);
    let first_line_with = |text| diagnostics.lines().find(|line| line.contains(text));
    first_line_with("error").or(first_line_with(": ")).unwrap_or("it does not compile").into()
}

/// Says in a few words how a run ended: with which exit code or signal, or at which limit.
pub fn describe_exit(run: &CellRun) -> String {
    match (run.status, run.exit.reason) {
        (Status::Timeout, _) => "time limit".into(),
        (Status::MemoryLimit, _) => "memory limit".into(),
        (Status::OutputLimit, _) => "output limit".into(),
        (Status::DiskLimit, _) => "disk limit".into(),
        (Status::ProcessLimit, _) => "process limit".into(),
        (_, ExitReason::Code(code)) => format!("exit code {code}"),
        (_, ExitReason::Signal(signal)) => format!("signal {signal}"),
    }
}

fn run_error(run: &CellRun, error_line: &str) -> RunVerdict {
    if run.status == Status::Ok {
        return RunVerdict::new(Verdict::RunError, "it exited before its tests had ended");
    }
    let exit = describe_exit(run);
    let message = if error_line.is_empty() { exit } else { format!("{exit}: {error_line}") };
    RunVerdict::new(Verdict::RunError, message)
}

/// Returns the last line that names an error, or else the very last line. Most runtimes print a stack after the error.
fn last_error_line(stderr: &[u8]) -> String {
    let tail = last_lines(&stderr[stderr.len().saturating_sub(2048)..], 20);
    let names_error = |line: &&str| {
        !line.starts_with([' ', '\t'])
            && ["Error", "Exception", "panic"].iter().any(|word| line.contains(word))
    };
    tail.lines().rfind(names_error).or(tail.lines().last()).unwrap_or_default().to_owned()
}

/// Says whether the output has the text by which the language reports a failed assertion.
fn has_failed_assertion(language: &Language, run: &CellRun) -> bool {
    let Some(tests) = &language.tests else { return false };
    let contains = |output: &[u8], text: &Option<String>| {
        text.as_ref().is_some_and(|text| memmem::find(output, text.as_bytes()).is_some())
    };
    contains(&run.stderr, &tests.quiet_failure)
        || (run.status != Status::Ok
            && (contains(&run.stderr, &tests.failure) || contains(&run.stdout, &tests.failure)))
}

/// Says whether Python could not parse the program, in which case it prints no traceback.
fn is_python_syntax_error(stderr: &[u8], error_line: &str) -> bool {
    stderr.starts_with(b"  File \"")
        && ["SyntaxError", "IndentationError", "TabError"].iter().any(|name| error_line.starts_with(name))
}

/// Parses the harness's report, which is a word, a space and a JSON value.
fn parse_harness_report(report: &[u8], exited_ok: bool) -> Option<RunVerdict> {
    let (word, value) = str::from_utf8(report).ok()?.split_once(' ')?;
    let verdict = match word {
        "passed" if exited_ok => return Some(RunVerdict::accepted()),
        "value" if exited_ok => {
            return Some(RunVerdict { return_value: Some(value.into()), ..RunVerdict::accepted() });
        }
        word => verdict_of_word(word).filter(|verdict| *verdict != Verdict::Accepted)?,
    };
    let message: String = json::parse_lenient(value).ok()?;
    Some(RunVerdict::new(verdict, message.chars().take(MAX_MESSAGE_CHARS).collect::<String>()))
}

/// Parses the report on test code, whose value has a message and any results of single tests.
fn parse_tests_report(report: &[u8], exited_ok: bool) -> Option<RunVerdict> {
    #[derive(Deserialize)]
    struct Value {
        message: String,
        #[serde(flatten)]
        tests: Option<TestResults>,
    }
    let (word, value) = str::from_utf8(report).ok()?.split_once(' ')?;
    let verdict = match word {
        // The harness finds the tests to be broken before any of the sample's code runs.
        "broken" => Verdict::CheckerError,
        // The link has ended, and how the sample's own run ended says why.
        "lost" => Verdict::RunError,
        word => verdict_of_word(word).filter(|verdict| exited_ok || *verdict != Verdict::Accepted)?,
    };
    let Value { message, tests } = json::parse_lenient(value).ok()?;
    let message: String = message.chars().take(MAX_MESSAGE_CHARS).collect();
    Some(RunVerdict { is_reported: word != "lost", tests, ..RunVerdict::new(verdict, message) })
}
