//! One program to run, with its files.

use std::collections::BTreeMap;
use std::sync::Arc;

use flashpan_protocol::{CPU_COUNTS, WorkspacePath};

use super::{InvalidRequest, Limits, Policy, compile, quote, validate};
use crate::language::{Language, Names, Sizes};

pub const MAX_COLLECTED_FILES: usize = 1000;
pub const MAX_COLLECTED_BYTES: u64 = 64 << 20;

const MAX_FILES: usize = 1000;
const MAX_PATTERNS: usize = 64;
/// Linux allows 128 KiB for one string, and for all of them a quarter of the stack limit.
const MAX_STRING: usize = (128 << 10) - 1;
const MAX_STRINGS: usize = 192 << 10;

#[derive(Debug, Clone)]
pub struct RunSpec {
    pub limits: Limits,
    pub policy: Policy,
    pub language: Arc<Language>,
    /// As the caller named it.
    pub image: Option<String>,
    /// The compiler's, if the language has one.
    pub compile: Option<Limits>,
    /// Where the code is written.
    pub file: WorkspacePath,
    names: Names,
    args: Vec<String>,
    env: BTreeMap<String, String>,
    /// The code is one of them.
    files: BTreeMap<WorkspacePath, Vec<u8>>,
    patterns: Vec<String>,
}

/// What to start in a sandbox.
#[derive(Debug, Default)]
pub struct Command {
    pub argv: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub fallback: Option<String>,
    pub memory_error: Option<String>,
}

impl RunSpec {
    pub fn new(
        language: &Arc<Language>,
        code: Vec<u8>,
        limits: Limits,
        policy: Policy,
    ) -> Result<RunSpec, InvalidRequest> {
        let names = language.names(&code);
        let file = parse_path("code", &names.fill(&language.file))?;
        let (files, language) = (BTreeMap::from([(file.clone(), code)]), Arc::clone(language));
        let (image, compile, args, env, patterns) = Default::default();
        Ok(RunSpec { limits, policy, language, image, compile, file, names, args, env, files, patterns })
    }

    pub fn image_name(&self) -> &str {
        self.image.as_deref().unwrap_or(&self.language.image)
    }

    /// Settles the limits that depend on the image's default memory.
    pub fn fit(&mut self, image_mib: u32) {
        if let Some(limits) = &mut self.compile {
            limits.memory_mib =
                limits.memory_mib.or((image_mib < compile::MEMORY_MIB).then_some(compile::MEMORY_MIB));
            limits.hold_default(image_mib);
        }
        self.limits.hold_default(image_mib);
    }

    pub fn with_command(
        mut self,
        args: Vec<String>,
        env: BTreeMap<String, String>,
    ) -> Result<RunSpec, InvalidRequest> {
        check_command(&args, &env)?;
        (self.args, self.env) = (args, env);
        Ok(self)
    }

    pub fn with_files(mut self, files: Vec<(String, Vec<u8>)>) -> Result<RunSpec, InvalidRequest> {
        if files.len() > MAX_FILES {
            let message =
                format!("there are {} files, over the limit of {MAX_FILES}; send an archive", files.len());
            return Err(InvalidRequest::new("too_many_files", message));
        }
        for (text, content) in files {
            let path = parse_path("files", &text)?;
            if path == self.file {
                return Err(path_error("files", &text, "is where `code` is written; choose another name"));
            } else if self.files.insert(path, content).is_some() {
                return Err(path_error("files", &text, "is given twice; keep one"));
            }
        }
        let is_file = |dir: &&str| WorkspacePath::new(dir).is_ok_and(|dir| self.files.contains_key(&dir));
        if let Some(dir) = self.files.keys().flat_map(WorkspacePath::parents).find(is_file) {
            return Err(path_error("files", dir, "is both a file and a directory; rename one"));
        }
        Ok(self)
    }

    pub fn with_patterns(mut self, patterns: &[String]) -> Result<RunSpec, InvalidRequest> {
        if patterns.len() > MAX_PATTERNS {
            let message = format!("`collect` has more than {MAX_PATTERNS} patterns; use wildcards");
            return Err(InvalidRequest::new("invalid_field", message));
        }
        for text in patterns {
            let pattern = parse_path("collect", text.strip_suffix('/').unwrap_or(text))?.as_str().to_owned();
            if let Err(error) = glob::Pattern::new(&pattern) {
                return Err(path_error("collect", text, &format!("is no valid glob: {}", error.msg)));
            }
            self.patterns.push(pattern);
        }
        Ok(self)
    }

    /// Does nothing unless the policy asks for validation.
    pub fn validate(&self, stdin: &[u8]) -> Result<(), InvalidRequest> {
        if !self.policy.validate {
            return Ok(());
        }
        validate::text("`code`", self.code())?;
        validate::text("`stdin`", stdin)?;
        self.args.iter().try_for_each(|word| validate::text("`args`", word.as_bytes()))?;
        self.env.iter().try_for_each(|(name, value)| validate::variable(name, value))?;
        self.files.iter().try_for_each(|(path, content)| validate::file(path.as_str(), content))
    }

    /// The same job with `text`, and the names in it filled in, after its code.
    pub fn followed_by(&self, text: &str) -> RunSpec {
        let mut job = self.clone();
        job.files.entry(self.file.clone()).or_default().extend(self.names.fill(text).into_bytes());
        job
    }

    /// The same job once its compiler has left these files.
    pub fn compiled(mut self, products: Vec<(WorkspacePath, Vec<u8>)>) -> RunSpec {
        self.files.extend(products);
        RunSpec { compile: None, ..self }
    }

    pub fn excuse_waiting(&mut self) {
        self.compile.iter_mut().chain([&mut self.limits]).for_each(Limits::excuse_waiting);
    }

    pub fn code(&self) -> &[u8] {
        &self.files[&self.file]
    }

    /// The caller's variables lie over the language's.
    pub fn run_command(&self, sizes: &Sizes) -> Command {
        let mut command = self.command(&self.language.run, sizes);
        command.argv.extend_from_slice(&self.args);
        command.env.extend(self.env.clone());
        command.fallback.clone_from(&self.language.fallback);
        command
    }

    /// The compiler is free of some restrictions, so it gets no variable of the caller's that could steer it.
    pub fn compile_command(&self, sizes: &Sizes) -> Command {
        self.command(self.language.compile.as_deref().unwrap_or_default(), sizes)
    }

    fn command(&self, words: &[String], sizes: &Sizes) -> Command {
        let fill = |word: &String| sizes.fill(self.names.fill(word));
        let counts = CPU_COUNTS.map(|name| (name.to_owned(), sizes.cpus.ceil().to_string()));
        let own = self.language.env.iter().map(|(name, value)| (name.clone(), fill(value)));
        Command {
            argv: words.iter().map(fill).collect(),
            env: counts.into_iter().chain(own).collect(),
            fallback: None,
            memory_error: self.language.memory_error.as_deref().map(str::to_ascii_lowercase),
        }
    }

    pub fn files(&self) -> &BTreeMap<WorkspacePath, Vec<u8>> {
        &self.files
    }

    pub fn patterns(&self) -> &[String] {
        &self.patterns
    }
}

/// Refuses what no program could be started with.
pub fn check_command(args: &[String], env: &BTreeMap<String, String>) -> Result<(), InvalidRequest> {
    if let Some(name) = env.keys().find(|name| name.is_empty() || name.contains('=')) {
        let message =
            format!("{} in `env` is no name for a variable; a name is not empty and has no `=`", quote(name));
        return Err(InvalidRequest::new("invalid_env", message));
    }
    let pairs: Vec<_> = env.iter().map(|(name, value)| format!("{name}={value}")).collect();
    if let Some(text) = args.iter().chain(&pairs).find(|text| text.contains('\0')) {
        let message = format!("{} in `args` or `env` has a NUL byte; pass it in a file instead", quote(text));
        return Err(InvalidRequest::new("invalid_field", message));
    }
    // Each string also costs a terminator and a pointer.
    let sizes = args.iter().chain(&pairs).map(String::len);
    if sizes.clone().any(|size| size > MAX_STRING) || sizes.map(|size| size + 9).sum::<usize>() > MAX_STRINGS
    {
        let message =
            "`args` and `env` must be under 128 KiB each and 192 KiB in all; use `stdin` or `files`";
        return Err(InvalidRequest::new("invalid_field", message));
    }
    Ok(())
}

fn parse_path(field: &str, text: &str) -> Result<WorkspacePath, InvalidRequest> {
    WorkspacePath::new(text).map_err(|error| path_error(field, text, &error.to_string()))
}

fn path_error(field: &str, text: &str, problem: &str) -> InvalidRequest {
    InvalidRequest::new("invalid_path", format!("{} in `{field}` {problem}", quote(text)))
}
