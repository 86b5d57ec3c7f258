//! What a program is judged by.

use std::sync::Arc;

use flashpan_types::RunRules;
use flashpan_types::policy::{InvalidRequest, Policy, RequestedPolicy, RunSpec};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::checker::{Checker, RequestedChecker};
use super::compare::{Compare, Rule};
use super::evidence::Proof;
use super::invalid;

const MAX_CASES: usize = 10_000;

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RequestedCase {
    pub stdin: Option<String>,
    /// Needed unless there is a checker
    pub expected_stdout: Option<String>,
}

/// How `cases` are judged.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema, clap::Args)]
#[serde(deny_unknown_fields)]
pub struct RequestedJudge {
    /// How output is compared (default: lines, or the benchmark's own way)
    #[arg(long, value_name = "HOW")]
    pub compare: Option<Compare>,
    /// For `float`: the absolute or relative error allowed (default 1e-6)
    #[arg(long, value_name = "N")]
    #[schema(minimum = 0, maximum = 1)]
    pub tolerance: Option<f64>,
    /// Run no case after the first that fails
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub stop_at_failure: Option<bool>,
    /// A program that judges each output, in place of `compare`
    #[arg(skip)]
    pub checker: Option<RequestedChecker>,
}

#[derive(Debug, Default)]
pub struct Case {
    pub stdin: String,
    /// Without it, ending well is enough.
    pub expected: Option<String>,
    /// Code that follows the program, for this case alone.
    pub tests: Option<String>,
}

#[derive(Debug)]
pub struct Suite {
    pub(super) cases: Vec<Case>,
    pub(super) rule: Rule,
    pub(super) checker: Option<Checker>,
    pub(super) stops_at_failure: bool,
}

#[derive(Debug)]
pub struct Trial {
    pub(super) job: RunSpec,
    pub(super) proof: Proof,
    pub(super) suite: Arc<Suite>,
}

impl Suite {
    pub(super) fn new(cases: Vec<Case>, rule: Rule, stops_at_failure: bool) -> Result<Suite, InvalidRequest> {
        if !(1..=MAX_CASES).contains(&cases.len()) {
            return Err(invalid(format!("there are {} test cases; give from 1 to {MAX_CASES}", cases.len())));
        }
        Ok(Suite { cases, rule, checker: None, stops_at_failure })
    }

    pub fn requested(cases: Vec<RequestedCase>, judge: &RequestedJudge) -> Result<Suite, InvalidRequest> {
        if let Some(index) =
            cases.iter().position(|case| case.expected_stdout.is_none() && judge.checker.is_none())
        {
            return Err(invalid(format!(
                "`cases[{index}]` has no `expected_stdout`; add it, or give `judge.checker`"
            )));
        }
        let case = |case: RequestedCase| Case {
            stdin: case.stdin.unwrap_or_default(),
            expected: case.expected_stdout.or(Some(String::new())),
            tests: None,
        };
        Suite::new(cases.into_iter().map(case).collect(), Rule::Plain(Compare::default(), 0.0), false)?
            .with(judge)
    }

    /// With whatever `judge` names in place of its own.
    pub(super) fn with(mut self, judge: &RequestedJudge) -> Result<Suite, InvalidRequest> {
        let compare = judge.compare.or(judge.tolerance.map(|_| Compare::Float));
        if judge
            .tolerance
            .is_some_and(|tolerance| !(0.0..=1.0).contains(&tolerance) || compare != Some(Compare::Float))
        {
            return Err(invalid(
                "`judge.tolerance` must be from 0 to 1, and goes only with `compare` of `float`",
            ));
        } else if compare.is_some() && judge.checker.is_some() {
            return Err(invalid("`judge` has both a comparison and a checker; keep one"));
        }
        if let Some(compare) = compare {
            (self.rule, self.checker) = (Rule::Plain(compare, judge.tolerance.unwrap_or(1e-6)), None);
        }
        self.checker = judge.checker.clone().map(Checker::new).or(self.checker);
        self.stops_at_failure = judge.stop_at_failure.unwrap_or(self.stops_at_failure);
        Ok(self)
    }
}

impl Trial {
    /// For a program that reads its input and prints its answer.
    pub fn new(job: RunSpec, suite: Suite, rules: &RunRules) -> Result<Trial, InvalidRequest> {
        let trial = Trial { job, proof: Proof::Exit, suite: Arc::new(suite) };
        trial.jobs(rules).map(|_| trial)
    }

    /// All that it will run. It fails if any of that would be refused.
    pub(super) fn jobs(&self, rules: &RunRules) -> Result<Vec<RunSpec>, InvalidRequest> {
        self.suite.cases.iter().try_for_each(|case| self.job.validate(case.stdin.as_bytes()))?;
        let checker = self.suite.checker.as_ref().map(|checker| checker.job(rules)).transpose()?;
        Ok([self.job.clone()].into_iter().chain(checker).collect())
    }
}

/// A cell has neither network nor shares. The server's defaults for them lapse, and a caller's wish is refused.
pub fn close_policy(policy: &mut Policy, asked: &RequestedPolicy) -> Result<(), InvalidRequest> {
    let asked = asked.clone().expanded();
    let lists = [asked.network.allow, asked.filesystem.read_only, asked.filesystem.read_write];
    if lists.iter().flatten().any(|list| !list.is_empty())
        || asked.network.secrets.is_some_and(|list| !list.is_empty())
    {
        return Err(InvalidRequest::policy(
            "a program that is being judged has no network and no shares; take them out of the policy",
        ));
    }
    policy.network.allow.clear();
    policy.network.secrets.clear();
    policy.shares.clear();
    Ok(())
}
