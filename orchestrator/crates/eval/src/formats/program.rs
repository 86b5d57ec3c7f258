//! Putting a problem and a sample together.

use std::sync::{Arc, LazyLock};

use flashpan_image::BASE;
use flashpan_types::RunRules;
use flashpan_types::language::{self, Language, Languages};
use flashpan_types::policy::{InvalidRequest, RunOptions, RunSpec};
use regex::Regex;

use super::{Format, Problem, code, humaneval_x, reply, unit};
use crate::evidence::Proof;
use crate::extract::extract;
use crate::{JobOptions, Row, Trial, close_policy, invalid};

/// Other harnesses have these packages, so a sample that uses one must not fail for want of it.
pub fn with_its_packages(language: &Arc<Language>, code: &str) -> Arc<Language> {
    static IMPORT: LazyLock<Regex> = LazyLock::new(|| {
        let names = "pandas|scipy|sympy|mpmath|sklearn|matplotlib|PIL";
        Regex::new(&format!(
            r"(?m)(?:^|[;:])[ \t]*(?:import|from)[ \t]+(?:[\w. ]+,[ \t]*)*(?:{names})(?-u:\b)"
        ))
        .expect("the pattern is fixed")
    });
    if matches!(&*language.name, "python" | "pytest") && language.image == BASE && IMPORT.is_match(code) {
        return Arc::new(Language { image: "datascience".into(), ..Language::clone(language) });
    }
    Arc::clone(language)
}

impl Problem {
    pub fn trial(
        &self,
        sample: &Row,
        options: &JobOptions,
        rules: &RunRules,
    ) -> Result<Trial, InvalidRequest> {
        let RunRules { constraints: terms, languages } = rules;
        let chosen =
            if matches!(self.format, Format::Plain | Format::Verl) { sample.get("language")? } else { None };
        let name = chosen.as_ref().or(self.language.as_ref()).or(options.language.as_ref());
        let mut language = Language::clone(languages.named(name.map_or(language::DEFAULT, |name| name))?);
        let (mut program, own) = self.answer(sample, &language, options, languages)?;
        // Python also ends a line at a lone carriage return.
        let lines = program.replace("\r\n", "\n").matches(['\n', '\r']).count();
        let (proof, args) = self.harness(&mut language, lines + 2)?;
        if let Some(tests) = &self.tests {
            let joint = if self.format == Format::Plain { unit::joint(&language.name, tests)? } else { "\n" };
            program = [&program, joint, tests].concat();
        }
        let mut imports = program.clone();
        if self.format == Format::HumanevalX {
            program = humaneval_x::complete(&mut language, &self.head, &own, program);
        }
        imports.extend(self.suite.cases.iter().filter_map(|case| case.tests.as_deref()));
        let language = with_its_packages(&Arc::new(language), &imports);

        let (limits, policy) = (options.limits.clone(), options.policy.clone());
        let wishes = RunOptions { timeout: options.timeout, limits, policy, ..RunOptions::default() };
        let (limits, mut policy) = terms.apply(terms.suggest(wishes, self.timeout, self.memory_mib))?;
        close_policy(&mut policy, &options.policy)?;
        let compile = terms.compile_limits(&options.compile, &limits)?;
        let mut job = RunSpec::new(&language, program.into_bytes(), limits, policy)?;
        (job.image, job.compile) = (options.image.clone(), language.compile.is_some().then_some(compile));
        let job = job.with_command(args, Default::default())?.with_files(self.files.clone())?;
        Ok(Trial { job, proof, suite: Arc::clone(&self.suite) })
    }

    /// All that comes before the tests, and the sample's own part of it.
    fn answer(
        &self,
        sample: &Row,
        language: &Language,
        options: &JobOptions,
        languages: &Languages,
    ) -> Result<(String, String), InvalidRequest> {
        let (mut own, is_whole) = code(sample)?;
        let (prompt, tests) =
            (if is_whole { "" } else { &self.prompt }, self.tests.as_deref().unwrap_or_default());
        let is_its = |tag: &str| languages.find(tag).is_some_and(|found| found.name == language.name);
        let mut signs: Vec<_> = self.function.iter().map(|name| format!("def {name}(")).collect();
        signs.extend(self.tests.as_ref().map(|_| "def ".into()));
        let is_fenced = options.extract || self.format == Format::Verl;
        let mut whole = if let Some(block) = is_fenced.then(|| extract(&own, is_its, &signs)).flatten() {
            own = block;
            if language.name == "python" {
                reply::python(prompt, &own)
            } else {
                reply::braced(prompt, &own, tests)
            }
        } else {
            if self.format == Format::HumanevalX && !is_whole {
                own.truncate(humaneval_x::body(&language.name, &own).len());
            }
            [prompt, &own].concat()
        };
        match (self.format, &self.function) {
            (Format::HumanEval, Some(name)) if is_whole => {
                whole += &reply::helpers(&self.prompt, name, tests, &own)
            }
            (Format::HumanevalX, _) if language.name == "go" => whole = reply::without_package(&whole),
            _ => {}
        }
        Ok(([&*self.head, &whole].concat(), own))
    }

    /// Sets the language up to show that the tests ended. Also returns the program's arguments.
    fn harness(
        &self,
        language: &mut Language,
        first_line_of_tests: usize,
    ) -> Result<(Proof, Vec<String>), InvalidRequest> {
        let has_tests = self.tests.is_some() || self.suite.cases.iter().any(|case| case.tests.is_some());
        let (style, detail) = match (self.format, &self.function) {
            (Format::Livecodebench, function) => ("livecodebench", function.clone()),
            (Format::Verl, Some(function)) => ("verl", Some(function.clone())),
            (Format::HumanEval | Format::Mbpp, _) => ("human-eval", None),
            (Format::HumanevalX, _) => ("humaneval-x", None),
            _ if has_tests => ("script", Some(first_line_of_tests.to_string())),
            _ => return Ok((Proof::Exit, Vec::new())),
        };
        if language.name == "python" {
            let python = language.run[0].clone();
            language.run = vec![python, "{support}/harness.py".into(), style.into(), language.file.clone()];
            return Ok((Proof::Harness, detail.into_iter().collect()));
        } else if self.tests.is_none() {
            return Err(invalid(format!(
                "`fn_name` and `assert_case` are for Python, and this sample is in {}",
                language.name
            )));
        } else if language.tests.is_none() {
            let cure = "use `cases` or another language, or give it `tests.end` in the configuration";
            return Err(invalid(format!(
                "{} cannot show that its tests reached their end; {cure}",
                language.name
            )));
        }
        *language = language.for_tests();
        Ok((
            Proof::Mark { is_silent: self.format == Format::HumanevalX && language.name == "javascript" },
            Vec::new(),
        ))
    }
}
