//! Whether a program reached its end. An exit code of 0 does not show that, where tests follow the code.

use flashpan_host::{last_lines, random};
use flashpan_protocol::Ending;
use flashpan_runtime::CellRun;
use flashpan_types::Status;
use flashpan_types::language::{END_MARK, Language};
use flashpan_types::policy::RunSpec;
use memchr::memmem;

use super::Verdict;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Proof {
    /// Its output is what counts, and is compared outside.
    Exit,
    /// The report of `images/harness.py`.
    Harness,
    /// The language's `tests.end`. Where it must be silent, any output fails it.
    Mark { is_silent: bool },
}

/// New for each sample, so that no sample can have it by heart.
#[derive(Debug)]
pub struct Mark(String);

#[derive(Debug)]
pub struct Finding {
    pub verdict: Verdict,
    pub message: String,
    /// What a function returned, in JSON.
    pub value: Option<Vec<u8>>,
}

impl Finding {
    fn new(verdict: Verdict, message: impl Into<String>) -> Finding {
        Finding { verdict, message: message.into(), value: None }
    }
}

pub fn ending(ran: &CellRun) -> String {
    match (ran.status, ran.exit.ending) {
        (Status::Timeout, _) => "time limit".into(),
        (Status::MemoryLimit, _) => "memory limit".into(),
        (Status::OutputLimit, _) => "output limit".into(),
        (Status::DiskLimit, _) => "disk limit".into(),
        (Status::ProcessLimit, _) => "process limit".into(),
        (_, Ending::Code(code)) => format!("exit code {code}"),
        (_, Ending::Signal(signal)) => format!("signal {signal}"),
    }
}

fn has(text: &[u8], sign: &Option<String>) -> bool {
    sign.as_ref().is_some_and(|sign| memmem::find(text, sign.as_bytes()).is_some())
}

impl Mark {
    pub fn new() -> Mark {
        Mark(hex::encode(random::<16>()))
    }

    pub fn plant(&self, proof: Proof, job: &RunSpec) -> RunSpec {
        match (proof, &job.language.tests) {
            (Proof::Mark { .. }, Some(tests)) => {
                job.followed_by(&format!("\n{}\n", tests.end.replace(END_MARK, &self.0)))
            }
            _ => job.clone(),
        }
    }

    pub fn stdin(&self, proof: Proof, given: &str) -> Vec<u8> {
        [if proof == Proof::Harness { &self.0 } else { "" }, given].concat().into_bytes()
    }

    /// Takes the mark's line out of `stderr`, and returns the rest of that line.
    fn take(&self, stderr: &mut Vec<u8>) -> Option<Vec<u8>> {
        let start = memmem::rfind(stderr, format!("\n{}", self.0).as_bytes())?;
        let length = memchr::memchr(b'\n', &stderr[start + 1..])?;
        Some(stderr.drain(start..start + length + 2).take(length + 1).skip(self.0.len() + 1).collect())
    }

    pub fn read(&self, proof: Proof, language: &Language, ran: &mut CellRun) -> Finding {
        let report = if proof == Proof::Exit { None } else { self.take(&mut ran.stderr) };
        if !matches!(ran.status, Status::Ok | Status::Error) {
            return Finding::new(Verdict::of(ran.status), ending(ran));
        }
        let is_ok = ran.status == Status::Ok;
        let lines = last_lines(&ran.stderr[ran.stderr.len().saturating_sub(2048)..], 20);
        // Most runtimes print a stack after the error.
        let is_error = |line: &&str| {
            !line.starts_with([' ', '\t'])
                && ["Error", "Exception", "panic"].iter().any(|word| line.contains(word))
        };
        let said = lines.lines().rfind(is_error).or(lines.lines().last()).unwrap_or_default().to_owned();
        let failure = if said.is_empty() { ending(ran) } else { format!("{}: {said}", ending(ran)) };
        match (proof, report, &language.tests) {
            (Proof::Exit, ..) if is_ok => Finding::new(Verdict::Accepted, ""),
            (Proof::Exit, ..) if language.name == "python" && is_unparsed(&ran.stderr, &said) => {
                Finding::new(Verdict::CompileError, said)
            }
            (Proof::Harness, Some(report), _) => {
                from_harness(&report, is_ok).unwrap_or(Finding::new(Verdict::RunError, failure))
            }
            (Proof::Mark { .. }, _, Some(tests))
                if has(&ran.stderr, &tests.quiet_failure)
                    || (!is_ok && (has(&ran.stderr, &tests.failure) || has(&ran.stdout, &tests.failure))) =>
            {
                Finding::new(Verdict::WrongAnswer, "an assertion failed")
            }
            (Proof::Mark { is_silent: true }, Some(_), _)
                if is_ok && !(ran.stdout.is_empty() && ran.stderr.is_empty()) =>
            {
                Finding::new(
                    Verdict::WrongAnswer,
                    "it printed something, which this benchmark counts as a failure",
                )
            }
            (Proof::Mark { .. }, Some(_), _) if is_ok => Finding::new(Verdict::Accepted, ""),
            _ if is_ok => Finding::new(Verdict::RunError, "it exited before its tests had ended"),
            _ => Finding::new(Verdict::RunError, failure),
        }
    }
}

/// Python prints no traceback for a file that it could not parse.
fn is_unparsed(stderr: &[u8], last_line: &str) -> bool {
    stderr.starts_with(b"  File \"")
        && ["SyntaxError", "IndentationError", "TabError"].iter().any(|name| last_line.starts_with(name))
}

fn from_harness(report: &[u8], is_ok: bool) -> Option<Finding> {
    let (word, value) = str::from_utf8(report).ok()?.split_once(' ')?;
    let verdict = match word {
        "passed" | "value" if is_ok => {
            return Some(Finding {
                value: (word == "value").then(|| value.into()),
                ..Finding::new(Verdict::Accepted, "")
            });
        }
        "assertion" => Verdict::WrongAnswer,
        "syntax" => Verdict::CompileError,
        "memory" => Verdict::MemoryLimit,
        "error" => Verdict::RunError,
        _ => return None,
    };
    Some(Finding::new(
        verdict,
        super::json::read::<String>(value).ok()?.chars().take(2000).collect::<String>(),
    ))
}
