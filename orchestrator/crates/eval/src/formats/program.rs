//! Builds the program for one sample, as the benchmark's own harness would: preamble, prompt, sample, tests.

use std::collections::BTreeMap;
use std::sync::Arc;

use flashpan_bridge::python;
use flashpan_bridge::source::mask;
use flashpan_types::RunRules;
use flashpan_types::language::{self, Language, Languages};
use flashpan_types::policy::{Constraints, InvalidRequest, RunOptions, RunSpec};

use super::fields::{SampleCode, sample_code};
use super::problem::Problem;
use super::{chat_reply, humaneval_x, plain};
use crate::cell_policy::remove_network_and_shares;
use crate::end_check::EndCheck;
use crate::error::invalid_field;
use crate::judge::{JudgeSpec, Method, SingleProgram};
use crate::options::{Format, JobOptions};
use crate::packages::with_image_for_imports;
use crate::row::Row;

/// A `Solution` is the part of a program that comes before its tests.
struct Solution {
    /// This has the problem's preamble and prompt as well as the sample's code.
    source: String,
    /// This is the part of the source that the sample supplied.
    sample_code: String,
}

/// A `Harness` says how a program is started and how it shows that it ran to its end.
struct Harness {
    end_check: EndCheck,
    args: Vec<String>,
}

impl Problem {
    /// Joins `sample` to this problem, and returns the program with what is needed to judge it.
    pub(crate) fn judge_spec(
        &self,
        sample: &Row,
        options: &JobOptions,
        rules: &RunRules,
    ) -> Result<JudgeSpec, InvalidRequest> {
        if let Some(fault) = self.fault {
            return Err(invalid_field(format!("{fault}; remove its samples, or give it tests")));
        }
        let language = self.language_of(sample, options, &rules.languages)?;
        let solution = self.solution(sample, language, options, &rules.languages)?;
        let Solution { source, sample_code } = &solution;
        let single =
            || self.single_program(Language::clone(language), &solution, options, &rules.constraints);
        let method = if self.has_test_code() {
            match self.separate(language, source, sample_code, options, &rules.constraints)? {
                Err(reason) => Method::Shared(single()?, reason),
                // No compiler can reject Python's tests, and its samples are so cheap that a spare program would show.
                Ok(programs) if is_python(language) => {
                    self.check_tests_would_run(language, self.test_code.as_deref())?;
                    Method::Isolated { programs: Box::new(programs), fallback: None }
                }
                Ok(programs) => Method::Isolated { programs: Box::new(programs), fallback: Some(single()?) },
            }
        } else {
            Method::Outputs(single()?)
        };
        Ok(JudgeSpec { suite: Arc::clone(&self.suite), method })
    }

    /// Returns the solution, with any test code after it.
    fn single_program(
        &self,
        mut language: Language,
        Solution { source, sample_code }: &Solution,
        options: &JobOptions,
        constraints: &Constraints,
    ) -> Result<SingleProgram, InvalidRequest> {
        let mut source = source.clone();
        let harness = self.set_up_harness(&mut language, &source, options)?;
        self.append_test_code(&mut source, &mut language)?;

        let mut all_code = source.clone();
        all_code.extend(self.suite.cases.iter().filter_map(|case| case.tests.as_deref()));
        if self.format == Format::HumanevalX {
            source = humaneval_x::adapt_program(&mut language, &self.preamble, sample_code, source);
        }
        let language = with_image_for_imports(&Arc::new(language), &all_code);

        let spec = self
            .run_spec(&language, source, options, constraints)?
            .with_command(harness.args, BTreeMap::new())?
            .with_files(self.files.clone())?;
        Ok(SingleProgram { spec, end_check: harness.end_check })
    }

    /// Returns the language that the sample names if its format allows that, else the problem's, else the job's.
    fn language_of<'a>(
        &self,
        sample: &Row,
        options: &JobOptions,
        languages: &'a Languages,
    ) -> Result<&'a Arc<Language>, InvalidRequest> {
        let named_by_sample: Option<String> = match self.format {
            Format::Plain | Format::Verl | Format::Apps | Format::CodeContests => sample.get("language")?,
            _ => None,
        };
        let name = named_by_sample.as_deref().or(self.language.as_deref()).or(options.language.as_deref());
        Ok(languages.named(name.unwrap_or(language::DEFAULT_LANGUAGE))?)
    }

    /// Puts the preamble, the prompt and the sample's code together.
    fn solution(
        &self,
        sample: &Row,
        language: &Language,
        options: &JobOptions,
        languages: &Languages,
    ) -> Result<Solution, InvalidRequest> {
        let SampleCode { text: mut code, is_whole_program, is_chat_reply } = sample_code(sample)?;
        let prompt = if is_whole_program { "" } else { &self.prompt };
        let tests = self.test_code.as_deref().unwrap_or_default();

        let extracts = options.extract || is_chat_reply;
        let mut source = if (extracts || matches!(self.format, Format::Verl | Format::Apps))
            && let Some(source) = self.joined_reply(&code, is_whole_program, extracts, language, languages)
        {
            // HumanEval-X imports each Go package that the code seems to name, which a comment may do by chance.
            code = if language.name == "go" { mask("go", &source) } else { source.clone() };
            source
        } else {
            if self.format == Format::HumanevalX && !is_whole_program {
                code.truncate(humaneval_x::function_body(&language.name, &code).len());
            }
            [prompt, &code].concat()
        };

        match (self.format, &self.entry_point) {
            (Format::HumanEval, Some(entry_point)) if is_whole_program => {
                source += &chat_reply::missing_helpers(&self.prompt, entry_point, tests, &code);
            }
            (Format::HumanevalX, _) if language.name == "go" => source = chat_reply::without_package(&source),
            _ => {}
        }
        Ok(Solution { source: [&*self.preamble, &source, &self.postamble].concat(), sample_code: code })
    }

    /// Joins the code in a chat model's reply to the prompt, unless the reply is to be used as it is.
    fn joined_reply(
        &self,
        reply: &str,
        is_whole_program: bool,
        accepts_bare_code: bool,
        language: &Language,
        languages: &Languages,
    ) -> Option<String> {
        let cases = &self.suite.cases;
        let case_tests = cases.iter().filter_map(|case| case.tests.as_deref());
        let tests = self.test_code.as_deref().into_iter().chain(case_tests).collect::<Vec<_>>().join("\n");
        let has_input_or_output = cases.iter().any(|case| case.expected.is_some() || !case.stdin.is_empty());
        let is_called = self.entry_point.is_some() || (self.has_test_code() && !has_input_or_output);
        let question = chat_reply::Question {
            language: &language.name,
            preamble: &self.preamble,
            prompt: &self.prompt,
            tests: is_called.then_some(&tests),
            entry_point: self.entry_point.as_deref(),
            is_whole_program,
            accepts_bare_code,
        };
        let is_language = |tag: &str| languages.find(tag).is_some_and(|found| found.name == language.name);
        chat_reply::join_reply(question, &self.latest_analysis, reply, is_language)
    }

    /// Changes the language's commands so that the program shows whether its tests ran to their end.
    fn set_up_harness(
        &self,
        language: &mut Language,
        solution: &str,
        options: &JobOptions,
    ) -> Result<Harness, InvalidRequest> {
        if self.has_test_code() && is_python(language) {
            let cases = self.bridge_cases();
            let (shared, args) = python::shared_command(self.for_bridge(language, &cases, options), solution);
            *language = shared;
            return Ok(Harness { end_check: EndCheck::TestsReport, args });
        }
        // This is the first argument of `images/harness.py`, and any function is the last.
        let contest_style = match (self.format, &self.entry_point) {
            (Format::Livecodebench, _) => Some("livecodebench"),
            (Format::Verl, Some(_)) => Some("verl"),
            (Format::Apps, function) if function.is_some() || language.name == "python" => Some("apps"),
            _ if self.has_test_code() => None,
            _ => return Ok(Harness { end_check: EndCheck::ExitStatus, args: Vec::new() }),
        };
        if let Some(style) = contest_style.filter(|_| language.name == "python") {
            let python = language.run[0].clone();
            language.run = vec![python, "{support}/harness.py".into(), style.into(), language.file.clone()];
            let args = self.entry_point.iter().cloned().collect();
            return Ok(Harness { end_check: EndCheck::HarnessReport, args });
        }
        if self.test_code.is_none() {
            return Err(invalid_field(format!(
                "`fn_name` and `assert_case` are for Python, and this sample is in {}",
                language.name
            )));
        }
        if language.tests.is_none() {
            let advice = "use `cases` or another language, or give it `tests.end` in the configuration";
            return Err(invalid_field(format!(
                "{} cannot show that its tests reached their end; {advice}",
                language.name
            )));
        }
        *language = language.for_tests();
        let must_be_silent = self.format == Format::HumanevalX && language.name == "javascript";
        Ok(Harness { end_check: EndCheck::AppendedCode { must_be_silent }, args: Vec::new() })
    }

    fn append_test_code(&self, source: &mut String, language: &mut Language) -> Result<(), InvalidRequest> {
        let Some(tests) = &self.test_code else { return Ok(()) };
        let (solution, tests) = &flashpan_bridge::prepare_shared(language, &self.prompt, source, tests)
            .map_err(|fault| invalid_field(format!("its tests {fault}")))?;
        source.clone_from(solution);
        self.check_tests_would_run(language, Some(tests))?;
        if self.format == Format::Plain {
            source.push_str(plain::separator_before_tests(&language.name));
        } else {
            source.push('\n');
        }
        source.push_str(tests);
        Ok(())
    }

    /// Refuses tests of a user's own that nothing would run.
    fn check_tests_would_run(&self, language: &Language, tests: Option<&str>) -> Result<(), InvalidRequest> {
        match (self.format, tests) {
            (Format::Plain, Some(tests)) => plain::check_tests_would_run(self, &language.name, tests),
            _ => Ok(()),
        }
    }

    /// Returns the run of `source`, with the job's limits and policy, and the benchmark's where the job names none.
    pub(super) fn run_spec(
        &self,
        language: &Arc<Language>,
        source: String,
        options: &JobOptions,
        constraints: &Constraints,
    ) -> Result<RunSpec, InvalidRequest> {
        let requested = RunOptions {
            timeout: options.timeout,
            limits: options.limits.clone(),
            policy: options.policy.clone(),
            ..RunOptions::default()
        };
        let requested = constraints.with_fallback_limits(requested, self.timeout_seconds, self.memory_mib);
        let (limits, mut policy) = constraints.apply(requested)?;
        remove_network_and_shares(&mut policy, &options.policy)?;
        let compile_limits = constraints.compile_limits(&options.compile, &limits)?;
        let mut spec = RunSpec::new(language, source.into_bytes(), limits, policy)?;
        spec.image.clone_from(&options.image);
        spec.compile = language.compile.is_some().then_some(compile_limits);
        Ok(spec)
    }
}

pub(super) fn is_python(language: &Language) -> bool {
    matches!(&*language.name, "python" | "pytest")
}
