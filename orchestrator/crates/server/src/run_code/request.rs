//! The body of `POST /run_code`, and its validation into a [`RunSpec`].

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use flashpan_eval::{repair_python_json, with_image_for_imports};
use flashpan_types::RunRules;
use flashpan_types::policy::{InvalidRequest, RequestedCompile, RunOptions, RunSpec};
use serde::Deserialize;
use utoipa::ToSchema;

use crate::body;
use crate::execute::file::{Encoding, File};

const DEFAULT_TIMEOUT_SECONDS: f64 = 10.0;
const DEFAULT_MEMORY_MIB: u32 = 1024;

/// Other fields are ignored.
#[derive(Debug, Deserialize, ToSchema)]
pub struct RunCodeRequest {
    pub code: String,
    language: String,
    stdin: Option<String>,
    /// Seconds (default 10)
    compile_timeout: Option<f64>,
    /// Seconds (default 10)
    run_timeout: Option<f64>,
    /// 1024 if it is absent or not above 0
    #[serde(rename = "memory_limit_MB")]
    memory_limit: Option<i64>,
    /// Base64 by path, below /workspace
    files: Option<BTreeMap<String, Option<String>>>,
    fetch_files: Option<Vec<String>>,
}

/// A `ValidRunCode` is a request that has passed validation.
#[derive(Debug)]
pub struct ValidRunCode {
    pub spec: RunSpec,
    pub stdin: String,
    /// These are the paths of the files to return, as the client wrote them.
    pub fetch_files: Vec<String>,
    /// The client allows this long for compiling, whether or not the language is compiled.
    pub compile_timeout: Duration,
}

/// Returns a client's path relative to the workspace.
pub fn workspace_relative(path: &str) -> &str {
    path.strip_prefix("/workspace/").unwrap_or(path)
}

impl RunCodeRequest {
    /// Parses a request. Python's clients send half of a surrogate pair as it is, so such text is repaired.
    pub fn parse(bytes: &[u8]) -> Result<RunCodeRequest, InvalidRequest> {
        body::parse(bytes)
            .or_else(|_| body::parse(repair_python_json(&String::from_utf8_lossy(bytes)).as_bytes()))
    }

    /// Validates the request against the caller's defaults and ceilings.
    pub fn validate(self, rules: &RunRules) -> Result<ValidRunCode, InvalidRequest> {
        let RunRules { constraints, languages } = rules;
        let language = match &*self.language {
            "go_test" => Arc::new(languages.named("go")?.for_tests()),
            name => with_image_for_imports(languages.named(name)?, &self.code),
        };

        let mut options = RunOptions { timeout: self.run_timeout, ..RunOptions::default() };
        options.limits.memory_mib =
            self.memory_limit.filter(|mib| *mib > 0).map(|mib| mib.try_into().unwrap_or(u32::MAX));
        let options = constraints.with_fallback_limits(options, DEFAULT_TIMEOUT_SECONDS, DEFAULT_MEMORY_MIB);
        let (limits, policy) = constraints.apply(options)?;
        let mut compile_limits = None;
        if language.compile.is_some() {
            let requested = RequestedCompile { timeout: self.compile_timeout, memory_mib: None };
            compile_limits = Some(constraints.compile_limits(&requested, &limits)?);
        }

        let mut spec = RunSpec::new(&language, self.code.into_bytes(), limits, policy)?;
        spec.compile = compile_limits;
        spec.allow_cpu_wait();

        let mut files = Vec::new();
        for (path, content) in self.files.into_iter().flatten() {
            let Some(content) = content else { continue };
            let path = workspace_relative(&path).into();
            files.push(File { path, content, encoding: Some(Encoding::Base64), flags: Vec::new() }.decode()?);
        }
        let fetch_files = self.fetch_files.unwrap_or_default();
        let patterns: Vec<_> =
            fetch_files.iter().map(|path| glob::Pattern::escape(workspace_relative(path))).collect();
        let spec = spec.with_files(files)?.with_collect_patterns(&patterns)?;

        let stdin = self.stdin.unwrap_or_default();
        spec.validate_input(stdin.as_bytes())?;
        let compile_seconds = self.compile_timeout.unwrap_or(DEFAULT_TIMEOUT_SECONDS).clamp(0.0, 3600.0);
        Ok(ValidRunCode {
            spec,
            stdin,
            fetch_files,
            compile_timeout: Duration::from_secs_f64(compile_seconds),
        })
    }
}
