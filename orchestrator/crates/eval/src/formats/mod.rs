//! Benchmarks' problems and samples, each made into a trial as its own harness would run it.

mod contest;
mod fields;
mod humaneval_x;
mod program;
mod reply;
mod unit;

use std::sync::Arc;

use flashpan_types::policy::InvalidRequest;
use serde::{Deserialize, Serialize};

pub use self::fields::{code, each_sample, task};
pub use self::program::with_its_packages;
use super::compare::Rule;
use super::suite::Case;
use super::{JobOptions, RequestedJudge, Row, Suite, invalid};

const MEMORY_MIB: u32 = 1024;

/// Tests that some datasets carry beside those that are run, with the format that runs the rest alone.
const UNRUN: [(&str, &str); 3] = [
    ("plus_input", "human-eval or mbpp"),
    ("base_input", "human-eval or mbpp"),
    ("challenge_test_list", "mbpp"),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Format {
    HumanEval,
    Mbpp,
    HumanevalX,
    MultiplE,
    Livecodebench,
    Verl,
    Plain,
}

#[derive(Debug)]
pub struct Problem {
    format: Format,
    language: Option<String>,
    timeout: f64,
    memory_mib: u32,
    /// What a completion continues.
    prompt: String,
    /// What comes before any sample.
    head: String,
    /// Code that follows the sample. Without it, the problem has cases.
    tests: Option<String>,
    /// The function that the sample must define, if that is known.
    function: Option<String>,
    files: Vec<(String, Vec<u8>)>,
    suite: Arc<Suite>,
}

impl Format {
    fn of(row: &Row) -> Result<Format, InvalidRequest> {
        let has_io = row.has("input_output") || (row.has("inputs") && row.has("outputs"));
        Ok(if row.has("test_list") || row.has("assertion") {
            Format::Mbpp
        } else if row.has("test") && row.has("declaration") {
            Format::HumanevalX
        } else if row.has("test") && row.has("entry_point") {
            Format::HumanEval
        } else if row.has("public_test_cases")
            || row.has("private_test_cases")
            || (has_io && row.has("question_id"))
        {
            Format::Livecodebench
        } else if has_io || row.has("reward_model") {
            Format::Verl
        } else if row.has("tests") && row.has("name") && row.has("language") && !row.has("task_id") {
            Format::MultiplE
        } else if row.has("tests") || row.has("cases") {
            Format::Plain
        } else {
            return Err(invalid(format!(
                "this is no problem of a known format, for it has only {}; give it `tests` or `cases`, or see whether the files are swapped",
                fields::listing(row)
            )));
        })
    }
}

impl Problem {
    pub fn parse(row: &Row, options: &JobOptions) -> Result<Problem, InvalidRequest> {
        let is_there = |name: &str| row.raw(name).is_some_and(|value| value != "[]");
        if let (None, Some((name, format))) = (options.format, UNRUN.iter().find(|(name, _)| is_there(name)))
        {
            return Err(invalid(format!(
                "it has the tests `{name}`, which Flashpan does not run; to score without them, name the format: {format}"
            )));
        }
        match options.format.map_or_else(|| Format::of(row), Ok)? {
            Format::HumanEval => unit::human_eval(row),
            Format::Mbpp => unit::mbpp(row),
            Format::MultiplE => unit::multipl_e(row),
            Format::HumanevalX => humaneval_x::parse(row),
            Format::Livecodebench => contest::livecodebench(row, &options.judge),
            Format::Verl => contest::verl(row, &options.judge),
            Format::Plain => plain(row, &options.judge),
        }
    }

    fn new(format: Format, timeout: f64, suite: Suite) -> Problem {
        let (language, prompt, head, tests, function, files) = Default::default();
        Problem {
            format,
            language,
            timeout,
            memory_mib: MEMORY_MIB,
            prompt,
            head,
            tests,
            function,
            files,
            suite: Arc::new(suite),
        }
    }

    fn with_tests(format: Format, timeout: f64, tests: String) -> Result<Problem, InvalidRequest> {
        if tests.trim().is_empty() {
            return Err(invalid(
                "its tests are empty, so any sample would pass; add them, or remove the problem",
            ));
        }
        Ok(Problem {
            tests: Some(tests),
            ..Problem::new(format, timeout, Suite::new(vec![Case::default()], Rule::Verl, true)?)
        })
    }

    /// How many cases it has, unless its tests are code.
    pub fn cases(&self) -> Option<usize> {
        self.tests.is_none().then_some(self.suite.cases.len())
    }

    /// Roughly, in memory.
    pub fn size(&self) -> usize {
        let text = |text: &Option<String>| text.as_ref().map_or(0, String::len);
        let cases = self
            .suite
            .cases
            .iter()
            .map(|case| 72 + case.stdin.len() + text(&case.expected) + text(&case.tests));
        let files = self.files.iter().map(|(_, content)| content.len());
        1024 + self.prompt.len() + text(&self.tests) + cases.chain(files).sum::<usize>()
    }
}

fn plain(row: &Row, judge: &RequestedJudge) -> Result<Problem, InvalidRequest> {
    let timeout = row.get("timeout")?.unwrap_or(10.0);
    let problem = match (row.get("tests")?, row.get("cases")?) {
        (Some(tests), None) => Problem::with_tests(Format::Plain, timeout, tests)?,
        (None, Some(cases)) => {
            let mut own: RequestedJudge = row.get("judge")?.unwrap_or_default();
            own.checker = own.checker.or_else(|| {
                judge.checker.clone().filter(|_| own.compare.is_none() && own.tolerance.is_none())
            });
            Problem::new(Format::Plain, timeout, Suite::requested(cases, &own)?.with(judge)?)
        }
        _ => return Err(invalid("a plain problem has either `tests` or `cases`; give exactly one")),
    };
    let files: std::collections::BTreeMap<String, String> = row.get("files")?.unwrap_or_default();
    Ok(Problem {
        language: row.get("language")?,
        memory_mib: row.get("memory_mib")?.unwrap_or(MEMORY_MIB),
        prompt: row.text("prompt")?,
        files: files.into_iter().map(|(path, text)| (path, text.into_bytes())).collect(),
        ..problem
    })
}
