//! Splits a sample and its test code into two programs, so that the tests run out of the sample's reach.
//!
//! The two programs are compiled and run in separate sandboxes. All that joins them is a *link*: each reads the other's
//! bytes from descriptor 3, and writes its own to descriptor 4. A *bridge* is the code, one for each language, that
//! carries the tests' calls over the link and the sample's answers back. Every bridge keeps these rules:
//!
//! - The sample's program holds nothing of the tests.
//! - The tests' program holds none of the sample's code, and treats what the link brings as hostile data.
//! - The tests write first, and the sides then take turns, because a side's clock stops while it awaits an answer.
//! - If the link ends or brings nonsense, the tests' program fails at once, in a way that test code cannot catch.
//! - The sample's program flushes its output before each answer, and exits when the link ends.
//!
//! This crate only turns text into text. `flashpan-eval` runs the programs.

#![forbid(unsafe_code)]

/// Returns a regular expression that is compiled when it is first used.
#[macro_export]
macro_rules! regex {
    ($pattern:expr) => {{
        static PATTERN: std::sync::LazyLock<::regex::Regex> =
            std::sync::LazyLock::new(|| ::regex::Regex::new($pattern).expect("the pattern is fixed"));
        &*PATTERN
    }};
}

mod answer_files;
mod bash;
mod c;
mod go;
mod inputs;
mod java;
mod javascript;
mod naming;
mod nan;
mod native;
mod preloaded;
pub mod python;
mod r;
mod ruby;
mod rust;
pub mod source;
mod token_list;
mod tokens;

use std::sync::Arc;

use flashpan_types::language::Language;

/// A `TestCode` is what a problem says about its tests. It holds nothing of any sample.
#[derive(Debug, Clone, Copy)]
pub struct TestCode<'a> {
    /// This is the language as it is configured, without the overrides of its `tests` table.
    pub language: &'a Language,
    pub harness: Harness,
    /// This code, such as imports, comes before every sample.
    pub preamble: &'a str,
    /// A completion continues this text. It may declare the function, and define helpers that the tests call.
    pub prompt: &'a str,
    /// This code would follow the sample, were they one program.
    pub tests: &'a str,
    /// This is the function that the sample must define, if the problem names it.
    pub entry_point: Option<&'a str>,
    /// These are the paths and contents of the problem's further files. Each side gets those that its `Program` lists.
    pub files: &'a [(String, Vec<u8>)],
    /// The tests run once for each of these. Only in Python can there be more than one.
    pub cases: &'a [Case<'a>],
    /// Whether the tests end at the first assertion that fails.
    pub stops_at_failure: bool,
}

#[cfg(test)]
impl<'a> TestCode<'a> {
    /// Returns a problem that has nothing but a prompt and tests.
    fn plain(language: &'a Language, prompt: &'a str, tests: &'a str) -> TestCode<'a> {
        TestCode {
            language,
            harness: Harness::Plain,
            preamble: "",
            prompt,
            tests,
            entry_point: None,
            files: &[],
            cases: &[],
            stops_at_failure: true,
        }
    }
}

/// A `Case` is one run of the tests.
#[derive(Debug, Clone, Copy, Default)]
pub struct Case<'a> {
    /// This code follows the problem's tests for this case alone.
    pub tests: &'a str,
    /// The sample's program gets this as its standard input.
    pub stdin: &'a str,
    /// Whether the standard output of the tests' program is compared. It must then have what the sample printed too.
    pub expects_output: bool,
}

/// A `Harness` names the benchmark whose own harness is imitated.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Harness {
    HumanEval,
    HumanEvalX,
    MultiplE,
    Verl,
    /// There is no harness, and the code runs as a script.
    Plain,
}

/// A `Program` is what one side of the link compiles and runs.
#[derive(Debug, Clone)]
pub struct Program {
    /// This has the side's own file name and commands.
    pub language: Language,
    pub code: String,
    pub args: Vec<String>,
    pub files: Vec<(String, Vec<u8>)>,
}

/// A `Report` says how the tests' program shows how the tests went.
#[derive(Debug, Clone)]
pub enum Report {
    /// The language's `tests.end` is appended to the code, and writes the end marker. The tests have passed if it does,
    /// and the program exits with 0. If they `must_be_silent`, other output from either side fails them.
    EndMarker { must_be_silent: bool },
    /// The Python harness reads the end marker and a request from its standard input, and writes the marker back with a
    /// report. There is a request for each case, and each is one line.
    Harness { requests: Arc<[String]> },
}

/// `Sides` are the two programs for one sample.
#[derive(Debug, Clone)]
pub struct Sides {
    pub sample: Program,
    pub tests: Program,
    pub report: Report,
    /// Whether the tests' program was built from the sample's declarations, so that it may be the sample's fault if that
    /// program does not compile.
    pub do_tests_follow_sample: bool,
}

/// A `Bridge` has accepted one problem, and can then separate any sample from that problem's tests.
pub trait Bridge {
    /// Returns the two programs. `solution` is all that would precede the tests: preamble, prompt and the sample's code.
    ///
    /// This cannot fail, so no sample can choose to run with its tests. A sample that makes no sense gets programs that
    /// fail.
    fn separate(&self, solution: &str) -> Sides;
}

/// `Inseparable` says why a problem's tests must run in the sample's own process, as a clause about "its tests".
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Inseparable(pub String);

impl Inseparable {
    /// A bridge checks the image before its tests first run. If that lacks something, the check prints this and the reason.
    const IMAGE_ERROR: &str = "error in the image: ";

    /// Returns the reason for tests whose program could not be prepared, given the first error.
    pub fn from_preparation(error: &str) -> Inseparable {
        Inseparable(match error.strip_prefix(Inseparable::IMAGE_ERROR) {
            Some(reason) => reason.into(),
            None => format!("its tests do not compile without a sample: {error}"),
        })
    }
}

/// Returns the bridge for a problem, unless its tests cannot run apart from a sample.
pub fn bridge_for(problem: TestCode<'_>) -> Result<Box<dyn Bridge + '_>, Inseparable> {
    match &*problem.language.name {
        "python" | "pytest" => python::bridge(problem),
        "javascript" | "typescript" => javascript::bridge(problem),
        "ruby" => ruby::bridge(problem),
        "r" => r::bridge(problem),
        "bash" => bash::bridge(problem),
        "c" | "cpp" => c::bridge(problem),
        "go" => go::bridge(problem),
        "rust" => rust::bridge(problem),
        "java" => java::bridge(problem),
        other => Err(Inseparable(format!("its tests are in {other}, for which Flashpan has no bridge"))),
    }
}

/// Changes a solution and its tests that are to run as one program, and their language's commands, so that no entry point
/// of the sample's takes the place of the tests'. Fails with a clause about "its tests" if nothing would run them.
pub fn prepare_shared(
    language: &mut Language,
    prompt: &str,
    solution: &str,
    tests: &str,
) -> Result<(String, String), String> {
    match &*language.name {
        name @ ("c" | "cpp" | "rust") => {
            Ok((native::without_demonstration(name, solution, tests), tests.into()))
        }
        "go" => Ok(go::prepare_shared(language, solution, tests)),
        "java" => java::prepare_shared(language, prompt, solution, tests),
        _ => Ok((solution.into(), tests.into())),
    }
}

/// Says whether a file that the tests' compiler wrote is a part of the bridge itself, which the sample's program needs to
/// run. Such a file holds nothing of the tests, and sharing it saves compiling it again for each sample.
pub fn is_compiled_runtime(path: &str) -> bool {
    java::is_compiled_runtime(path)
}

/// Returns `count` texts that each join twelve of the `pieces`. They are the same in every run.
#[cfg(test)]
fn random_texts(pieces: &[&str], count: usize) -> Vec<String> {
    let mut seed = 1_usize;
    let mut next = || {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        pieces[(seed >> 33) % pieces.len()]
    };
    (0..count).map(|_| (0..12).map(|_| next()).collect()).collect()
}
