//! The body of `POST /execute`, and its validation into a [`RunSpec`].

use std::collections::BTreeMap;

use flashpan_eval::{JudgeSpec, RequestedCase, RequestedJudge, TestSuite, remove_network_and_shares};
use flashpan_types::policy::{
    InvalidRequest, RequestedCompile, RequestedLimits, RequestedPolicy, RunOptions, RunSpec, Tier,
};
use flashpan_types::{RunRules, language};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::file::File;

const MAX_CASES: usize = 1000;

/// One program to run in a fresh sandbox. A field that is null counts as absent.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ExecuteRequest {
    #[schema(example = "print(6*7)")]
    pub code: String,
    /// A name or an alias from `GET /languages`; `python` by default
    pub language: Option<String>,
    pub stdin: Option<String>,
    pub args: Option<Vec<String>>,
    /// Laid over the image's environment
    pub env: Option<BTreeMap<String, String>>,
    /// Written below /workspace before the program starts
    pub files: Option<Vec<File>>,
    /// Globs below /workspace; the files that match are returned
    pub collect: Option<Vec<String>>,
    /// Seconds, from the program's start (default 30)
    #[schema(minimum = 0.001, maximum = 3600)]
    pub timeout: Option<f64>,
    /// The server's by default
    pub tier: Option<Tier>,
    /// A name or a digest; the language's by default
    pub image: Option<String>,
    pub limits: Option<RequestedLimits>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compile: Option<RequestedCompile>,
    pub policy: Option<RequestedPolicy>,
    /// Inputs with expected outputs. The code is compiled once, and each case runs in a fresh cell
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cases: Option<Vec<RequestedCase>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub judge: Option<RequestedJudge>,
    /// In a cluster: if the node that runs it is lost, run it again though it has network access
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rerun: Option<bool>,
}

impl ExecuteRequest {
    /// Validates the request against `rules`, and returns the run that it asks for, with the program's standard input.
    ///
    /// The `tier` is not part of a [`RunSpec`], so the caller reads it first.
    pub fn into_run_spec(self, rules: &RunRules) -> Result<(RunSpec, Vec<u8>), InvalidRequest> {
        let language =
            rules.languages.named(self.language.as_deref().unwrap_or(language::DEFAULT_LANGUAGE))?;

        // Fill in the defaults, and refuse whatever exceeds a ceiling.
        let (limits, policy) = rules.constraints.apply(RunOptions {
            timeout: self.timeout,
            limits: self.limits.unwrap_or_default(),
            policy: self.policy.unwrap_or_default(),
            ..RunOptions::default()
        })?;
        let compile_limits = rules.constraints.compile_limits(&self.compile.unwrap_or_default(), &limits)?;
        let files = self.files.into_iter().flatten().map(File::decode).collect::<Result<_, _>>()?;

        let mut spec = RunSpec::new(language, self.code.into_bytes(), limits, policy)?;
        spec.image = self.image;
        spec.compile = language.compile.is_some().then_some(compile_limits);
        let spec = spec
            .with_command(self.args.unwrap_or_default(), self.env.unwrap_or_default())?
            .with_files(files)?
            .with_collect_patterns(&self.collect.unwrap_or_default())?;

        let stdin = self.stdin.unwrap_or_default().into_bytes();
        spec.validate_input(&stdin)?;
        Ok((spec, stdin))
    }

    /// Validates a request that has `cases`, and returns the program with the cases to grade it on.
    pub fn into_judge_spec(mut self, rules: &RunRules) -> Result<JudgeSpec, InvalidRequest> {
        let refuse = |message| Err(InvalidRequest::new("invalid_field", message));
        let Some(cases) = self.cases.take() else {
            return refuse("`judge` needs `cases`; add them, or leave it out");
        };
        if self.stdin.is_some() || self.collect.as_ref().is_some_and(|patterns| !patterns.is_empty()) {
            return refuse(
                "with `cases`, each has its own `stdin` and no file comes back; leave out `stdin` and `collect`",
            );
        }
        if cases.len() > MAX_CASES {
            return refuse("there are more than 1000 `cases`; send the rest apart, or use a job");
        }
        let suite = TestSuite::from_request(cases, &self.judge.take().unwrap_or_default())?;
        let requested_policy = self.policy.clone().unwrap_or_default();
        let (mut spec, _) = self.into_run_spec(rules)?;
        remove_network_and_shares(&mut spec.policy, &requested_policy)?;
        JudgeSpec::new(spec, suite, rules)
    }
}
