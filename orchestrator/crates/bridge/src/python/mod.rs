//! The bridge for Python. Its code that runs is in every image, and here in `images/flashpan_harness/`.
//!
//! Python can read its own syntax, so the tests' side works out most of what it needs from the problem's text. This
//! module decides what must be known before anything runs: whether the tests can run apart, and who gets which files.

mod files;
mod obstacles;

use std::sync::LazyLock;

use flashpan_types::language::Language;
use regex::Regex;
use serde_json::{Value, json};

use self::files::ProblemFiles;
use crate::answer_files::ANSWER_PATTERN;
use crate::source::mask;
use crate::{Bridge, Case, Harness, Inseparable, Program, Report, Sides, TestCode};

const HARNESS: &str = "{support}/harness.py";

/// The tests appear to be in this file, which pytest needs to find. `tests_side.py` has the same name.
const TESTS_FILE: &str = "flashpan_test.py";

/// Tests may import the sample by any of these names. `styles.py` has the same.
const SOLUTION_MODULES: [&str; 3] = ["solution", "main", "submission"];

/// `PythonTests` is a problem whose test code has been looked through.
struct PythonTests<'a> {
    problem: TestCode<'a>,
    /// This is all the test code, and the next is the same without its comments and the insides of its literals.
    code: String,
    masked: String,
    files: ProblemFiles<'a>,
}

/// Returns the bridge for a problem, unless its tests cannot run apart from a sample.
pub fn bridge(problem: TestCode<'_>) -> Result<Box<dyn Bridge + '_>, Inseparable> {
    let tests = PythonTests::new(problem);
    obstacles::check(&tests.code, &tests.masked)?;
    Ok(Box::new(tests))
}

/// Returns the language and the arguments that run `solution` in one process with the tests that follow it in its file.
pub fn shared_command(problem: TestCode<'_>, solution: &str) -> (Language, Vec<String>) {
    let tests = PythonTests::new(problem);
    let mut settings = tests.settings(problem.cases.iter().any(|case| case.expects_output));
    settings["sample_bytes"] = solution.len().into();
    let file = &problem.language.file;
    (tests.language(file, &["shared", file]), vec![settings.to_string()])
}

/// Returns the function that a prompt leaves for a completion to continue, which is the last at its top level.
pub fn open_function(prompt: &str) -> Option<String> {
    static FUNCTION: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?m)^(?:async +)?def +\w+").expect("the pattern is fixed"));
    FUNCTION.find_iter(&mask("python", prompt)).last()?.as_str().rsplit(' ').next().map(String::from)
}

/// Says whether masked code imports a module or a package by this name.
fn imports(masked: &str, module: &str) -> bool {
    masked.split(['\n', ';']).map(str::trim_start).any(|line| {
        let names = match (line.strip_prefix("from "), line.strip_prefix("import ")) {
            (Some(rest), _) => rest.split_whitespace().next().unwrap_or_default(),
            (_, Some(names)) => names,
            _ => return false,
        };
        names.split(',').any(|name| name.trim().split([' ', '.']).next() == Some(module))
    })
}

impl<'a> PythonTests<'a> {
    fn new(problem: TestCode<'a>) -> PythonTests<'a> {
        let parts: Vec<_> = problem.cases.iter().map(|case| case.tests).chain([problem.tests]).collect();
        let mut code = parts.join("\n");
        let files = ProblemFiles::new(&problem, &code);
        code += &files.test_modules;
        PythonTests { problem, masked: mask("python", &code), code, files }
    }

    /// Returns the configured language, changed to run the harness with these arguments.
    fn language(&self, file: &str, arguments: &[&str]) -> Language {
        let language = self.problem.language;
        let words = [&*language.run[0], HARNESS].into_iter().chain(arguments.iter().copied());
        Language { file: file.into(), run: words.map(String::from).collect(), ..language.clone() }
    }

    /// Returns the name of the way in which the sample's code is run.
    fn style(&self) -> &'static str {
        match self.problem.harness {
            Harness::HumanEval => "human-eval",
            Harness::HumanEvalX => "humaneval-x",
            Harness::Verl if self.problem.entry_point.is_some() => "verl",
            // Code that is imported does not run what is under its main guard.
            _ if self.problem.language.name == "pytest"
                || SOLUTION_MODULES.iter().any(|name| imports(&self.masked, name)) =>
            {
                "module"
            }
            _ => "script",
        }
    }

    /// Returns what the harness is told however the tests run.
    fn settings(&self, expects_output: bool) -> Value {
        let problem = &self.problem;
        let is_mbpp = problem.harness == Harness::HumanEval && problem.entry_point.is_none();
        // verl's harness calls this function after the tests, and prints its result.
        let function = problem.entry_point.filter(|_| problem.harness == Harness::Verl);
        let is_one_run = problem.cases.iter().all(|case| case.tests.is_empty());
        json!({
            "style": self.style(),
            "entry_point": problem.entry_point,
            "open_function": open_function(problem.prompt),
            "function": function,
            "is_mbpp": is_mbpp,
            // Whether each assertion is a test by itself, whose failure stops no other.
            "counts_assertions": is_one_run && (is_mbpp || !problem.stops_at_failure),
            // Whether the sample is judged by more than the tests, which then need have no assertion.
            "expects_output": expects_output || function.is_some(),
            "modules": self.files.modules,
            "has_conftest": problem.files.iter().any(|(path, _)| path == "conftest.py"),
        })
    }

    /// Returns the line from which the tests' side learns all about one case.
    fn request(&self, case: &Case<'_>, common: &Value) -> String {
        let mut request = common.clone();
        let tests = [self.problem.tests, case.tests].concat();
        // A case of verl's may have only an input, on which the sample must not fail.
        let is_judged_outside = case.expects_output || tests.is_empty() || common["function"].is_string();
        request["expects_output"] = is_judged_outside.into();
        if tests.contains("input") || tests.contains("stdin") {
            request["stdin"] = case.stdin.into();
        }
        request["tests"] = tests.into();
        request.to_string()
    }
}

impl Bridge for PythonTests<'_> {
    /// The solution only becomes the sample's code, so a caller may put another in its place.
    fn separate(&self, solution: &str) -> Sides {
        let problem = &self.problem;
        let mut common = self.settings(false);
        for (name, value) in [
            ("preamble", json!(problem.preamble)),
            ("prompt", json!(problem.prompt)),
            ("stdin", Value::Null),
            // Test code that Flashpan writes for a case lends the sample no imports, as the benchmark's would not.
            ("shares_imports", json!(problem.harness == Harness::Verl || !problem.tests.is_empty())),
            ("other_tests", json!(self.files.test_modules)),
            ("common_modules", json!(self.files.common_modules)),
            ("withheld_files", json!(self.files.withheld)),
            ("answer_pattern", json!(ANSWER_PATTERN)),
            ("uses_files", json!(self.files.are_mirrored(&self.masked))),
        ] {
            common[name] = value;
        }
        let file = if problem.language.name == "pytest" { "main.py" } else { &problem.language.file };
        Sides {
            sample: Program {
                language: self.language(file, &["sample", self.style(), file]),
                code: solution.into(),
                args: Vec::new(),
                files: self.files.for_sample(),
            },
            tests: Program {
                language: self.language(TESTS_FILE, &["tests"]),
                code: "# The tests arrive on standard input.\n".into(),
                args: Vec::new(),
                files: problem.files.to_vec(),
            },
            report: Report::Harness {
                requests: problem.cases.iter().map(|case| self.request(case, &common)).collect(),
            },
            do_tests_follow_sample: false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_import_is_told_from_a_mention() {
        for (code, is_imported) in [
            ("from solution import f", true),
            ("import os, solution as s", true),
            ("def test():\n    import solution.part", true),
            ("from unittest import solution", false),
            ("import solutions", false),
        ] {
            assert_eq!(imports(code, "solution"), is_imported, "{code}");
        }
    }

    #[test]
    fn the_open_function_is_the_prompts_last() {
        let prompt = "def helper(): pass\ndef wanted():\n    '''\ndef example(): pass\n'''\n";
        assert_eq!(open_function(prompt).as_deref(), Some("wanted"));
    }
}
