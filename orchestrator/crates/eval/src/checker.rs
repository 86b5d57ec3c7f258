//! A caller's own program for judging outputs. It runs in a sandbox that the judged program never enters.

use std::collections::BTreeMap;

use flashpan_protocol::Ending;
use flashpan_runtime::{Cells, Error, Role};
use flashpan_types::RunRules;
use flashpan_types::Status;
use flashpan_types::language;
use flashpan_types::policy::{InvalidRequest, RequestedCompile, RequestedPolicy, RunOptions, RunSpec};
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;
use utoipa::ToSchema;

use super::suite::{Case, close_policy};
use super::verdict::head;
use super::{Verdict, with_its_packages};

const TIMEOUT: f64 = 30.0;
const MEMORY_MIB: u32 = 1024;

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RequestedChecker {
    pub code: String,
    /// `python` by default
    pub language: Option<String>,
    /// `testlib` by default
    pub convention: Option<Convention>,
    /// Texts by path, such as `testlib.h`
    pub files: Option<BTreeMap<String, String>>,
    pub image: Option<String>,
    /// Seconds for each case (default 30)
    pub timeout: Option<f64>,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Convention {
    /// Its arguments are the input, the output and the answer. It exits 0 to accept, and 1 or 2 to reject
    #[default]
    Testlib,
    /// Its arguments are the input, the answer and a directory; the output is its stdin. It exits 42 or 43
    Kattis,
}

#[derive(Debug)]
pub struct Checker {
    asked: RequestedChecker,
    /// Or what its compiler said.
    compiled: OnceCell<Result<RunSpec, String>>,
}

impl Checker {
    pub fn new(asked: RequestedChecker) -> Checker {
        Checker { asked, compiled: OnceCell::new() }
    }

    pub fn job(
        &self,
        RunRules { constraints: terms, languages }: &RunRules,
    ) -> Result<RunSpec, InvalidRequest> {
        let RequestedChecker { code, language, convention, files, image, timeout } = self.asked.clone();
        let build = || {
            let language =
                with_its_packages(languages.named(language.as_deref().unwrap_or(language::DEFAULT))?, &code);
            let (limits, mut policy) = terms.apply(terms.suggest(
                RunOptions { timeout, ..RunOptions::default() },
                TIMEOUT,
                MEMORY_MIB,
            ))?;
            close_policy(&mut policy, &RequestedPolicy::default())?;
            let compile = terms.compile_limits(&RequestedCompile::default(), &limits)?;
            let mut job = RunSpec::new(&language, code.into_bytes(), limits, policy)?;
            (job.image, job.compile) = (image, language.compile.is_some().then_some(compile));
            job.excuse_waiting();
            let args = match convention.unwrap_or_default() {
                Convention::Testlib => ["case/input", "case/output", "case/answer"],
                Convention::Kattis => ["case/input", "case/answer", "case/"],
            };
            let files = files.into_iter().flatten().map(|(path, text)| (path, text.into_bytes())).collect();
            let job = job.with_command(args.map(String::from).into(), BTreeMap::new())?.with_files(files)?;
            with_case(&job, &Case::default(), Some(b"")).map(|_| job)
        };
        build().map_err(|error| InvalidRequest::new(error.code, format!("in `judge.checker`: {error}")))
    }

    async fn compile(&self, cells: &mut Cells) -> Result<Result<RunSpec, String>, Error> {
        let mut job = self.job(cells.rules()?)?;
        cells.prepare(Role::Checker, &mut job).await?;
        if job.compile.is_none() {
            return Ok(Ok(job));
        }
        let ran = cells.run(Role::Checker, &job, b"").await?;
        Ok(if ran.status == Status::Ok { Ok(job.compiled(ran.products)) } else { Err(head(&ran.stderr)) })
    }

    pub async fn check(
        &self,
        cells: &mut Cells,
        case: &Case,
        output: &[u8],
    ) -> Result<(Verdict, String), Error> {
        let job = match self.compiled.get_or_try_init(|| self.compile(cells)).await? {
            Ok(job) => job,
            Err(text) => return Ok((Verdict::CheckerError, format!("the checker does not compile: {text}"))),
        };
        let convention = self.asked.convention.unwrap_or_default();
        let ran = match convention {
            Convention::Testlib => {
                cells.run(Role::Checker, &with_case(job, case, Some(output))?, b"").await?
            }
            Convention::Kattis => cells.run(Role::Checker, &with_case(job, case, None)?, output).await?,
        };
        let said = head([&ran.stderr[..], &ran.stdout].concat().trim_ascii());
        // Most runtimes exit 1 when a program crashes, which is also how testlib rejects.
        let has_crashed = [
            "Traceback (most recent call last)",
            "SyntaxError: ",
            "IndentationError: ",
            "Exception in thread",
            "\n    at ",
        ]
        .iter()
        .any(|sign| said.contains(sign));
        let is_whole = matches!(ran.status, Status::Ok | Status::Error);
        Ok(match (convention, ran.exit.ending) {
            (Convention::Testlib, Ending::Code(0)) | (Convention::Kattis, Ending::Code(42)) if is_whole => {
                (Verdict::Accepted, said)
            }
            (Convention::Testlib, Ending::Code(1 | 2 | 4 | 8)) | (Convention::Kattis, Ending::Code(43))
                if is_whole && !has_crashed =>
            {
                (Verdict::WrongAnswer, said)
            }
            _ => (
                Verdict::CheckerError,
                format!("the checker failed ({}): {said}", super::evidence::ending(&ran)),
            ),
        })
    }
}

fn with_case(job: &RunSpec, case: &Case, output: Option<&[u8]>) -> Result<RunSpec, InvalidRequest> {
    let answer = case.expected.as_deref().unwrap_or_default();
    let files = [
        ("case/input", Some(case.stdin.as_bytes())),
        ("case/answer", Some(answer.as_bytes())),
        ("case/output", output),
    ];
    job.clone().with_files(
        files.into_iter().filter_map(|(path, bytes)| Some((path.into(), bytes?.into()))).collect(),
    )
}
