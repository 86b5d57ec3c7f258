//! Flashpan's own format, in which a problem has either `tests` or `cases`.

use std::collections::BTreeMap;

use flashpan_types::policy::{InvalidRequest, quote};

use super::problem::{DEFAULT_MEMORY_MIB, Problem};
use crate::error::invalid_field;
use crate::options::Format;
use crate::row::Row;
use crate::suite::{RequestedJudge, TestSuite};

const DEFAULT_TIMEOUT_SECONDS: f64 = 10.0;

/// Parses a plain problem. The settings in `job_judge` override the problem's own `judge`.
pub fn parse(row: &Row, job_judge: &RequestedJudge) -> Result<Problem, InvalidRequest> {
    let timeout = row.get("timeout")?.unwrap_or(DEFAULT_TIMEOUT_SECONDS);
    let problem = match (row.get("tests")?, row.get("cases")?) {
        (Some(tests), None) => Problem::with_test_code(Format::Plain, timeout, tests)?,
        (None, Some(cases)) => {
            let mut judge: RequestedJudge = row.get("judge")?.unwrap_or_default();
            // The job's checker is applied early too, so that the cases may leave out `expected_stdout`.
            if judge.checker.is_none() && judge.compare.is_none() && judge.tolerance.is_none() {
                judge.checker.clone_from(&job_judge.checker);
            }
            let suite = TestSuite::from_request(cases, &judge)?.overridden_by(job_judge)?;
            Problem::with_cases(Format::Plain, timeout, suite)
        }
        _ => return Err(invalid_field("a plain problem has either `tests` or `cases`; give exactly one")),
    };
    let files: BTreeMap<String, String> = row.get("files")?.unwrap_or_default();
    Ok(Problem {
        language: row.get("language")?,
        memory_mib: row.get("memory_mib")?.unwrap_or(DEFAULT_MEMORY_MIB),
        prompt: row.text("prompt")?,
        files: files.into_iter().map(|(path, text)| (path, text.into_bytes())).collect(),
        ..problem
    })
}

/// Refuses test code that defines tests and would never run them, because any sample would pass it.
pub fn check_tests_would_run(language: &str, tests: &str) -> Result<(), InvalidRequest> {
    let has = |text| tests.contains(text);
    let is_uncalled =
        |name: &&str| (name.starts_with("test") || *name == "check") && tests.matches(name).count() == 1;
    let uncalled =
        tests.lines().filter_map(|line| line.strip_prefix("def ")?.split('(').next()).find(is_uncalled);
    let fault = match (language, uncalled) {
        ("python", Some(name)) if !has("globals()") => format!("never call {}; call it", quote(name)),
        ("python", _) if has("TestCase") && !has("main(") && !has(".run(") => {
            "never run their `TestCase`; end them with `unittest.main()`".into()
        }
        ("go", _) if !has("func Test") => "have no `func TestName(t *testing.T)`; put them in one".into(),
        _ => return Ok(()),
    };
    Err(invalid_field(format!("its `tests` {fault}")))
}

/// Returns the text that goes between a sample and its test code.
///
/// The blank line keeps a final backslash in the sample from swallowing the first test. Without `set -e`, only the last
/// check of a shell script would count.
pub fn separator_before_tests(language: &str) -> &'static str {
    if language == "bash" { "\n\nset -e\n" } else { "\n\n" }
}
