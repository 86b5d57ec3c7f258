//! Problems whose tests are code that follows the sample: human-eval's, MBPP's, MultiPL-E's and plain ones.

use flashpan_types::policy::{InvalidRequest, quote};

use super::{Format, Problem};
use crate::{Row, invalid};

pub fn human_eval(row: &Row) -> Result<Problem, InvalidRequest> {
    let (test, function): (String, String) = (row.need("test")?, row.need("entry_point")?);
    let problem = Problem::with_tests(Format::HumanEval, 3.0, format!("{test}\ncheck({function})"))?;
    Ok(Problem {
        language: Some("python".into()),
        prompt: row.need("prompt")?,
        function: Some(function),
        ..problem
    })
}

/// It has no harness of its own. The slowest reference needs several seconds.
pub fn mbpp(row: &Row) -> Result<Problem, InvalidRequest> {
    let asserts: Vec<String> = match row.get("assertion")? {
        Some(text) if !row.has("test_list") => vec![text],
        _ => row.need("test_list")?,
    };
    // The setup may use the sample's classes. MBPP+ has its further tests as code in `test`.
    let (setup, further) = (row.text("test_setup_code")?, row.text("test")?);
    let timeout = if further.is_empty() { 20.0 } else { 60.0 };
    let mut problem = Problem::with_tests(Format::Mbpp, timeout, [asserts.join("\n"), further].join("\n"))?;
    problem.tests = problem.tests.map(|tests| format!("{setup}\n{tests}"));
    let imports: Vec<String> = row.get("test_imports")?.unwrap_or_default();
    Ok(Problem {
        language: Some("python".into()),
        head: imports.iter().map(|line| format!("{line}\n")).collect(),
        ..problem
    })
}

pub fn multipl_e(row: &Row) -> Result<Problem, InvalidRequest> {
    let language: String = row.need("language")?;
    let (language, timeout) = match &*language {
        "go" | "go_test.go" => ("go", 30.0),
        quick @ ("js" | "rs" | "rb" | "r") => (quick, 5.0),
        other => (other, 15.0),
    };
    let problem = Problem::with_tests(Format::MultiplE, timeout, row.need("tests")?)?;
    Ok(Problem { language: Some(language.into()), prompt: row.need("prompt")?, ..problem })
}

/// What goes between a sample and plain tests. Tests that would not run are refused, since any sample would pass.
pub fn joint(language: &str, tests: &str) -> Result<&'static str, InvalidRequest> {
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
        // Otherwise only the last check would count.
        ("bash", _) => return Ok("\n\nset -e\n"),
        // The blank line keeps a final backslash from swallowing the first test.
        _ => return Ok("\n\n"),
    };
    Err(invalid(format!("its `tests` {fault}")))
}
