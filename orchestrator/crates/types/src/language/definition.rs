//! One language's entry in `images/languages.toml` or in the operator's configuration.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use anyhow::{Result, bail, ensure};
use flashpan_protocol::WorkspacePath;
use regex::Regex;
use serde::Deserialize;

use super::java;
use super::placeholders::{
    CLASS_PLACEHOLDERS, ClassPlaceholders, END_MARK_PLACEHOLDER, SANDBOX_PLACEHOLDERS,
};

/// A `Language` says how programs in one language are stored, compiled and run.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Language {
    #[serde(skip)]
    pub name: String,
    /// These are the language's other names, among them file extensions and the names of interpreters.
    #[serde(default)]
    pub aliases: Vec<String>,
    /// Programs run in this image, unless a request names another.
    #[serde(default = "base_image")]
    pub image: String,
    /// The code is written to this path in the workspace.
    pub file: String,
    /// This and `run` are each a program followed by its arguments.
    pub compile: Option<Vec<String>>,
    pub run: Vec<String>,
    /// This program is started if the one that `run` names is not found.
    pub fallback: Option<String>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// A failed program whose standard error has this text is reported as having reached its memory limit.
    pub memory_error: Option<String>,
    /// This command prints the toolchain's version.
    pub version: Option<Vec<String>>,
    pub tests: Option<Tests>,
}

/// `Tests` is a language's `tests` table, which says how to run a program that ends in its own tests.
///
/// Its `file`, `compile`, `run` and `env` override the language's.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tests {
    /// This code is put after the tests. It writes [`END_MARK_PLACEHOLDER`] to standard error, on a line of its own.
    pub end: String,
    /// This text, in the output of a run that failed, shows that an assertion failed.
    pub failure: Option<String>,
    /// This text, on standard error, shows that an assertion failed, whatever the exit code.
    pub quiet_failure: Option<String>,
    file: Option<String>,
    compile: Option<Vec<String>>,
    run: Option<Vec<String>>,
    #[serde(default)]
    env: BTreeMap<String, String>,
}

fn base_image() -> String {
    "base".into()
}

impl Language {
    /// Returns the language with the overrides of its `tests` table applied.
    pub fn for_tests(&self) -> Language {
        let mut language = self.clone();
        if let Some(Tests { file, compile, run, env, .. }) = self.tests.clone() {
            language.file = file.unwrap_or(language.file);
            language.compile = compile.or(language.compile);
            language.run = run.unwrap_or(language.run);
            language.env.extend(env);
        }
        language
    }

    fn texts_with_placeholders(&self) -> impl Iterator<Item = &String> {
        self.compile.iter().flatten().chain(&self.run).chain(self.env.values()).chain([&self.file])
    }

    /// Finds the names of the classes in `code`, if this language's commands need them.
    pub fn class_placeholders(&self, code: &[u8]) -> ClassPlaceholders {
        let is_needed = self
            .texts_with_placeholders()
            .any(|word| CLASS_PLACEHOLDERS.iter().any(|placeholder| word.contains(placeholder)));
        ClassPlaceholders(is_needed.then(|| java::find_classes(&String::from_utf8_lossy(code))))
    }

    /// Refuses a definition that no program could be run with.
    pub(super) fn check(&self) -> Result<()> {
        let is_name = |name: &String| {
            (1..=64).contains(&name.len())
                && name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || "+#-_.".contains(c))
        };
        if let Some(name) = self.aliases.iter().chain([&self.name]).find(|name| !is_name(name)) {
            bail!("{name:?} is no name; use up to 64 lower-case letters, digits and `+#-_.`");
        }
        WorkspacePath::new(&self.file).map_err(|error| anyhow::anyhow!("`file` {error}"))?;
        for (key, command) in
            [("compile", self.compile.as_ref()), ("run", Some(&self.run)), ("version", self.version.as_ref())]
        {
            let has_program = command.is_none_or(|words| words.first().is_some_and(|word| !word.is_empty()));
            ensure!(has_program, "`{key}` is empty; give a program and its arguments");
        }
        ensure!(
            self.env.keys().all(|name| !name.is_empty() && !name.contains(['=', '\0'])),
            "a name in `env` is empty or has `=`"
        );
        ensure!(
            self.memory_error.as_ref().is_none_or(|text| !text.is_empty()),
            "`memory_error` is empty; leave it out"
        );
        ensure!(
            self.tests.as_ref().is_none_or(|tests| tests.end.contains(END_MARK_PLACEHOLDER)),
            "`tests.end` must write {END_MARK_PLACEHOLDER}"
        );
        self.check_placeholders()
    }

    fn check_placeholders(&self) -> Result<()> {
        static PLACEHOLDER: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r"(?:^|[^$])(\{[a-z]+_[a-z_]+\})").expect("the pattern is fixed"));
        for word in self.texts_with_placeholders() {
            ensure!(!word.contains('\0'), "{word:?} has a NUL byte; remove it");
            let mut used = PLACEHOLDER.captures_iter(word).map(|found| found.extract::<1>().1[0]);
            if let Some(unknown) =
                used.find(|used| !SANDBOX_PLACEHOLDERS.contains(used) && !CLASS_PLACEHOLDERS.contains(used))
            {
                bail!(
                    "{unknown} is no placeholder; use one of {}, {}",
                    SANDBOX_PLACEHOLDERS.join(", "),
                    CLASS_PLACEHOLDERS.join(", ")
                );
            }
        }
        Ok(())
    }
}
