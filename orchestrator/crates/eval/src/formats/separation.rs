//! Decides whether a problem's tests can run apart from a sample, and builds the two programs if they can.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use flashpan_bridge::{Case, Harness, Inseparable, Program, Sides, TestCode, bridge_for};
use flashpan_host::lock;
use flashpan_types::language::Language;
use flashpan_types::policy::{Constraints, InvalidRequest};

use super::humaneval_x;
use super::problem::Problem;
use super::program::is_python;
use crate::isolated_tests::IsolatedTests;
use crate::options::{Format, JobOptions};
use crate::packages::choose_image_for_imports;

/// `PythonSides` keeps a problem's two programs, with no sample in them. Python's bridge does not read the sample, and
/// reading the problem again would be a large part of what a short sample costs.
#[derive(Debug, Default)]
pub struct PythonSides(Mutex<Option<KeptSides>>);

/// `KeptSides` are a bridge's answer, with all that it was told besides the problem.
#[derive(Debug)]
struct KeptSides {
    language: Arc<Language>,
    stop_at_failure: Option<bool>,
    sides: Result<Sides, Inseparable>,
}

impl Problem {
    /// Returns a sample and the problem's test code as two programs, or why they must be one. `solution` is all that
    /// precedes the tests, and has `sample_code` in it.
    pub(super) fn separate(
        &self,
        language: &Arc<Language>,
        solution: &str,
        sample_code: &str,
        options: &JobOptions,
        constraints: &Constraints,
    ) -> Result<Result<IsolatedTests, Inseparable>, InvalidRequest> {
        if let Some(reason) = &self.inseparable {
            return Ok(Err(reason.clone()));
        }
        let sides = if is_python(language) {
            self.python_sides(language, solution, options)
        } else {
            self.sides(language, solution, options)
        };
        let Sides { sample, tests, report, do_tests_follow_sample } = match sides {
            Ok(sides) => sides,
            Err(reason) => return Ok(Err(reason)),
        };

        let run_spec = |Program { mut language, mut code, args, files }, own_code: &str| {
            if self.format == Format::HumanevalX {
                code = humaneval_x::adapt_program(&mut language, &self.preamble, own_code, code);
            }
            let spec = self.run_spec(&Arc::new(language), code, options, constraints)?;
            spec.with_command(args, BTreeMap::new())?.with_files(files)
        };
        let sample = run_spec(sample, sample_code)?;
        let tests = self.latest_tests.share(run_spec(tests, "")?);
        Ok(Ok(IsolatedTests { sample, tests, report, do_tests_follow_sample }))
    }

    /// Has the language's bridge read the problem, and separate `solution` from its tests.
    fn sides(&self, language: &Language, solution: &str, options: &JobOptions) -> Result<Sides, Inseparable> {
        let cases = self.bridge_cases();
        Ok(bridge_for(self.for_bridge(language, &cases, options))?.separate(solution))
    }

    /// Does as [`Problem::sides`], but reads the problem only once, and chooses each side's image.
    fn python_sides(
        &self,
        language: &Arc<Language>,
        solution: &str,
        options: &JobOptions,
    ) -> Result<Sides, Inseparable> {
        let stop_at_failure = options.judge.stop_at_failure;
        let mut kept = lock(&self.python_sides.0);
        kept.take_if(|kept| {
            !Arc::ptr_eq(&kept.language, language) || kept.stop_at_failure != stop_at_failure
        });
        let read_problem = || {
            let sides = self.sides(language, "", options).map(|sides| self.with_images_for_problem(sides));
            KeptSides { language: Arc::clone(language), stop_at_failure, sides }
        };
        let mut sides = kept.get_or_insert_with(read_problem).sides.clone()?;
        drop(kept);
        sides.sample.code = solution.into();
        choose_image_for_imports(&mut sides.sample.language, solution);
        Ok(sides)
    }

    /// Gives both sides the image for the problem's imports. The tests may hand the sample a value of any package that
    /// they import.
    fn with_images_for_problem(&self, mut sides: Sides) -> Sides {
        let case_tests = self.suite.cases.iter().filter_map(|case| case.tests.as_deref());
        for code in
            [&*self.preamble, &self.prompt].into_iter().chain(self.test_code.as_deref()).chain(case_tests)
        {
            choose_image_for_imports(&mut sides.sample.language, code);
            choose_image_for_imports(&mut sides.tests.language, code);
        }
        sides
    }

    /// Returns the cases as a bridge sees them.
    pub(super) fn bridge_cases(&self) -> Vec<Case<'_>> {
        let cases = self.suite.cases.iter().map(|case| Case {
            tests: case.tests.as_deref().unwrap_or_default(),
            stdin: &case.stdin,
            expects_output: case.expected.is_some(),
        });
        cases.collect()
    }

    /// Returns the problem as a bridge sees it.
    pub(super) fn for_bridge<'a>(
        &'a self,
        language: &'a Language,
        cases: &'a [Case<'a>],
        options: &JobOptions,
    ) -> TestCode<'a> {
        TestCode {
            language,
            harness: self.harness(),
            preamble: &self.preamble,
            prompt: &self.prompt,
            tests: self.test_code.as_deref().unwrap_or_default(),
            entry_point: self.entry_point.as_deref(),
            files: &self.files,
            cases,
            stops_at_failure: options.judge.stop_at_failure.unwrap_or(true),
        }
    }

    fn harness(&self) -> Harness {
        match self.format {
            Format::HumanEval | Format::Mbpp | Format::Evalplus => Harness::HumanEval,
            Format::HumanevalX => Harness::HumanEvalX,
            Format::MultiplE => Harness::MultiplE,
            Format::Verl | Format::Livecodebench | Format::Apps => Harness::Verl,
            Format::Plain | Format::CodeContests | Format::Bigcodebench => Harness::Plain,
        }
    }
}
