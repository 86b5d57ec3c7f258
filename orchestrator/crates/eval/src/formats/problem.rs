//! A problem, in the one form that every format is read into.

use std::sync::Arc;

use flashpan_bridge::Inseparable;
use flashpan_types::policy::InvalidRequest;

use super::chat_reply::{LatestAnalysis, MAX_KEPT_QUESTION_BYTES};
use super::required_modules::RequiredModules;
use super::separation::PythonSides;
use crate::case::TestCase;
use crate::compare::Comparison;
use crate::error::invalid_field;
use crate::isolated_tests::LatestTests;
use crate::options::Format;
use crate::suite::TestSuite;

/// A sample gets this much memory, unless its problem or the job's options say otherwise.
pub(super) const DEFAULT_MEMORY_MIB: u32 = 1024;

/// A `Problem` is one task of a benchmark. Its tests are either code that follows the sample, or test cases.
#[derive(Debug)]
pub struct Problem {
    pub(super) format: Format,
    pub(super) language: Option<String>,
    /// This and the memory limit are the benchmark's own, which the job's options override.
    pub(super) timeout_seconds: f64,
    pub(super) memory_mib: u32,
    /// A sample that is a completion continues this text.
    pub(super) prompt: String,
    /// This code, such as imports, comes before every sample.
    pub(super) preamble: String,
    /// This code comes after every sample, and is on the sample's side if the tests run apart.
    pub(super) postamble: String,
    /// This code follows the sample. A problem without it has test cases.
    pub(super) test_code: Option<String>,
    /// This is the function that the sample must define, if the problem names it.
    pub(super) entry_point: Option<String>,
    /// These are the paths and contents of further files in the workspace.
    pub(super) files: Vec<(String, Vec<u8>)>,
    /// A problem with test code has a suite of one empty case.
    pub(super) suite: Arc<TestSuite>,
    pub(super) latest_tests: LatestTests,
    pub(super) python_sides: PythonSides,
    pub(super) latest_analysis: LatestAnalysis,
    /// The format knows that the tests cannot run apart from the sample, whatever the language's bridge can do.
    pub(super) inseparable: Option<Inseparable>,
    pub(super) required_modules: RequiredModules,
    /// This says why no sample of the problem can be graded.
    pub(super) fault: Option<&'static str>,
}

impl Problem {
    /// Returns a problem that is judged by the cases in `suite`.
    pub(super) fn with_cases(format: Format, timeout_seconds: f64, suite: TestSuite) -> Problem {
        Problem {
            format,
            language: None,
            timeout_seconds,
            memory_mib: DEFAULT_MEMORY_MIB,
            prompt: String::new(),
            preamble: String::new(),
            test_code: None,
            entry_point: None,
            files: Vec::new(),
            suite: Arc::new(suite),
            latest_tests: LatestTests::default(),
            python_sides: PythonSides::default(),
            latest_analysis: LatestAnalysis::default(),
            postamble: String::new(),
            inseparable: None,
            required_modules: RequiredModules::default(),
            fault: None,
        }
    }

    /// Returns a problem that is judged by running `test_code` after the sample.
    pub(super) fn with_test_code(
        format: Format,
        timeout_seconds: f64,
        test_code: String,
    ) -> Result<Problem, InvalidRequest> {
        if test_code.trim().is_empty() {
            return Err(invalid_field(
                "its tests are empty, so any sample would pass; add them, or remove the problem",
            ));
        }
        // The one case expects no output, so the comparison is never used.
        let suite = TestSuite::new(vec![TestCase::default()], Comparison::Verl)?.stopping_at_failure();
        Ok(Problem { test_code: Some(test_code), ..Problem::with_cases(format, timeout_seconds, suite) })
    }

    /// Returns a problem that takes no sample. Some datasets are published with such rows, which must not keep the
    /// others from being used.
    pub(super) fn without_tests(format: Format, fault: &'static str) -> Result<Problem, InvalidRequest> {
        let suite = TestSuite::new(vec![TestCase::default()], Comparison::Verl)?;
        Ok(Problem { fault: Some(fault), ..Problem::with_cases(format, 1.0, suite) })
    }

    /// Says whether the problem, or one of its cases, has test code.
    pub(crate) fn has_test_code(&self) -> bool {
        self.test_code.is_some() || self.suite.cases.iter().any(|case| case.tests.is_some())
    }

    /// Returns how many test cases the problem has, or `None` if its tests are code.
    pub(crate) fn case_count(&self) -> Option<usize> {
        self.test_code.is_none().then_some(self.suite.cases.len())
    }

    /// Returns roughly how much memory the problem takes, once it has had a sample.
    pub(crate) fn approximate_bytes(&self) -> usize {
        const PROBLEM_OVERHEAD: usize = 1024;
        let length = |text: &Option<String>| text.as_ref().map_or(0, String::len);
        let case_bytes = |case: &TestCase| {
            size_of::<TestCase>() + case.stdin.len() + length(&case.expected) + length(&case.tests)
        };
        let cases: usize = self.suite.cases.iter().map(case_bytes).sum();
        let files: usize = self.files.iter().map(|(_, content)| content.len()).sum();
        let shared = PROBLEM_OVERHEAD + self.preamble.len() + self.prompt.len() + length(&self.test_code);
        // Each of `python_sides` has the files, and there is a request for each case.
        let sides =
            if self.has_test_code() { 2 * files + cases + self.suite.cases.len() * shared } else { 0 };
        let analysis = 4 * (self.prompt.len() + length(&self.test_code)).min(MAX_KEPT_QUESTION_BYTES);
        shared + cases + files + sides + analysis
    }
}
