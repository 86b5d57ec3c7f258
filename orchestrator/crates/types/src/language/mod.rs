//! The languages: those in `images/languages.toml`, and the operator's.

mod java;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result, bail, ensure};
use flashpan_protocol::WorkspacePath;
use regex::Regex;
use serde::Deserialize;

pub const DEFAULT: &str = "python";

/// Those that follow from the limits and the tier. The others are [`Names`].
const SIZES: [&str; 5] = ["{heap_mib}", "{stack_kib}", "{thread_stack_kib}", "{cpus}", "{support}"];
const CLASSES: [&str; 2] = ["{public_class}", "{main_class}"];

pub const END_MARK: &str = "{end_mark}";

static BUILT_IN: LazyLock<Languages> = LazyLock::new(|| {
    let table =
        toml::from_str(include_str!("../../../../../images/languages.toml")).expect("the table is tested");
    Languages(BTreeMap::new()).with(table).expect("the table is tested")
});

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Language {
    #[serde(skip)]
    pub name: String,
    /// File extensions and interpreters' names are among them.
    #[serde(default)]
    pub aliases: Vec<String>,
    #[serde(default = "base")]
    pub image: String,
    pub file: String,
    pub compile: Option<Vec<String>>,
    pub run: Vec<String>,
    pub fallback: Option<String>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    pub memory_error: Option<String>,
    pub version: Option<Vec<String>>,
    pub tests: Option<Tests>,
}

/// How a program that ends in its own tests is run, where that differs.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tests {
    /// Put after the tests. It writes [`END_MARK`] to standard error, on a line of its own.
    pub end: String,
    /// In the output of a run that failed, it says that an assertion did.
    pub failure: Option<String>,
    /// On standard error it says so too, whatever the exit code.
    pub quiet_failure: Option<String>,
    file: Option<String>,
    compile: Option<Vec<String>>,
    run: Option<Vec<String>>,
    #[serde(default)]
    env: BTreeMap<String, String>,
}

fn base() -> String {
    "base".into()
}

/// The values of the placeholders that depend on the code.
#[derive(Debug, Clone, Default)]
pub struct Names(Option<[String; 2]>);

/// The values of the others.
#[derive(Debug)]
pub struct Sizes<'a> {
    pub memory_mib: u32,
    pub stack_mib: u32,
    pub cpus: f64,
    /// Where the sandbox has Flashpan's own files.
    pub support: &'a str,
}

impl Names {
    pub fn fill(&self, word: &str) -> String {
        let values = CLASSES.iter().zip(self.0.iter().flatten());
        values.fold(word.into(), |word, (placeholder, value)| word.replace(placeholder, value))
    }
}

impl Sizes<'_> {
    pub fn fill(&self, word: String) -> String {
        if !word.contains('{') {
            return word;
        }
        // A runtime needs some of each for itself.
        let (heap_mib, stack_kib) = (self.memory_mib - (self.memory_mib / 4).min(96), self.stack_mib * 896);
        // The JVM refuses a stack above 1 GiB, and takes many times a stack's size to report its overflow.
        let most_kib = if self.stack_mib > 64 { 1 << 20 } else { self.memory_mib * 32 };
        let [heap, stack, thread_stack] =
            [heap_mib, stack_kib, stack_kib.min(most_kib)].map(|size| size.to_string());
        let values = [heap, stack, thread_stack, self.cpus.ceil().to_string(), self.support.into()];
        SIZES.iter().zip(values).fold(word, |word, (placeholder, value)| word.replace(placeholder, &value))
    }
}

impl Language {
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

    fn words(&self) -> impl Iterator<Item = &String> {
        self.compile.iter().flatten().chain(&self.run).chain(self.env.values()).chain([&self.file])
    }

    pub fn names(&self, code: &[u8]) -> Names {
        let is_needed = self.words().any(|word| CLASSES.iter().any(|placeholder| word.contains(placeholder)));
        Names(is_needed.then(|| java::classes(&String::from_utf8_lossy(code))))
    }

    fn check(&self) -> Result<()> {
        static PLACEHOLDER: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r"(?:^|[^$])(\{[a-z]+_[a-z_]+\})").expect("the pattern is fixed"));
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
            self.tests.as_ref().is_none_or(|tests| tests.end.contains(END_MARK)),
            "`tests.end` must write {END_MARK}"
        );
        for word in self.words() {
            ensure!(!word.contains('\0'), "{word:?} has a NUL byte; remove it");
            let mut used = PLACEHOLDER.captures_iter(word).map(|found| found.extract::<1>().1[0]);
            if let Some(unknown) = used.find(|used| !SIZES.contains(used) && !CLASSES.contains(used)) {
                bail!("{unknown} is no placeholder; use one of {}, {}", SIZES.join(", "), CLASSES.join(", "));
            }
        }
        Ok(())
    }
}

#[derive(Debug, Clone)]
pub struct Languages(BTreeMap<String, Arc<Language>>);

#[derive(Debug)]
pub struct Unknown {
    pub name: String,
    pub known: String,
}

impl Default for Languages {
    fn default() -> Languages {
        BUILT_IN.clone()
    }
}

impl Languages {
    /// One that has the name of an existing language replaces it, and takes over any alias that it names.
    pub fn with(mut self, more: BTreeMap<String, Language>) -> Result<Languages> {
        let mut claimed = BTreeMap::new();
        for (name, mut language) in more {
            language.name.clone_from(&name);
            language
                .check()
                .and_then(|()| language.for_tests().check())
                .with_context(|| format!("in `languages.{}`", name.escape_debug()))?;
            for word in language.aliases.iter().chain([&name]) {
                if let Some(other) = claimed.insert(word.clone(), name.clone()).filter(|other| *other != name)
                {
                    bail!("the languages {other} and {name} both go by {word:?}; take it from one");
                }
            }
            self.0.insert(name, Arc::new(language));
        }
        if let Some((word, owner)) =
            claimed.iter().find(|(word, owner)| word != owner && self.0.contains_key(*word))
        {
            bail!(
                "the alias {word:?} of {owner} is a language's name; replace that language, or drop the alias"
            );
        }
        for language in self.0.values_mut() {
            let name = language.name.clone();
            Arc::make_mut(language)
                .aliases
                .retain(|alias| claimed.get(alias).is_none_or(|owner| *owner == name));
        }
        Ok(self)
    }

    /// By name or alias, in any case.
    pub fn find(&self, name: &str) -> Option<&Arc<Language>> {
        let name = name.to_ascii_lowercase();
        self.0.get(&name).or_else(|| self.all().find(|language| language.aliases.contains(&name)))
    }

    /// A file's language, by its extension or else by its `#!` line.
    pub fn of_file(&self, path: &Path, code: &str) -> Option<&str> {
        let extension = path.extension().and_then(|extension| extension.to_str());
        let command = code.lines().next().and_then(|line| line.strip_prefix("#!")).unwrap_or_default();
        let writes_such = |language: &&Arc<Language>| {
            extension.is_some() && Path::new(&language.file).extension() == path.extension()
        };
        let mut hints = extension.into_iter().chain(command.split(['/', ' ']));
        let language = hints.find_map(|hint| self.find(hint)).or_else(|| self.all().find(writes_such));
        language.map(|language| language.name.as_str())
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<Language>> {
        self.0.values()
    }

    pub fn named(&self, name: &str) -> Result<&Arc<Language>, Unknown> {
        self.find(name).ok_or_else(|| Unknown { name: name.into(), known: self.names() })
    }

    /// For messages.
    pub fn names(&self) -> String {
        self.0.keys().map(String::as_str).collect::<Vec<_>>().join(", ")
    }
}

/// The built-in one, which is what images preload.
pub fn python() -> &'static Arc<Language> {
    &BUILT_IN.0[DEFAULT]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(text: &str) -> Result<Languages> {
        Languages::default().with(toml::from_str(text).unwrap())
    }

    #[test]
    fn an_extension_or_a_first_line_names_the_language() {
        let languages = with("lua5 = { file = 'main.lua', run = ['lua'] }").unwrap();
        let of = |path: &str, code| languages.of_file(path.as_ref(), code);
        assert_eq!([of("dir/job.sh", ""), of("a.R", ""), of("a.lua", "")], ["bash", "r", "lua5"].map(Some));
        assert_eq!(of("job", "#!/usr/bin/env node\r\n"), Some("javascript"));
        assert_eq!(of("notes.txt", "bash"), None);
    }

    #[test]
    fn an_operators_language_takes_over_the_aliases_that_it_names() {
        let languages = with("dash = { aliases = ['sh'], file = 'a', run = ['dash'] }").unwrap();
        assert_eq!(["SH", "shell"].map(|name| &languages.find(name).unwrap().name), ["dash", "bash"]);
    }

    #[test]
    fn a_mistake_in_a_language_is_named() {
        for (fields, problem) in [
            ("file = '../a', run = ['a']", "`file` leaves"),
            ("file = 'a', run = []", "`run` is empty"),
            ("file = 'a', run = ['a', '{heap_mb}']", "{heap_mb} is no placeholder"),
            ("file = 'a', run = ['a'], aliases = ['go']", "a language's name"),
            ("file = 'a', run = ['a'], aliases = ['A b']", "is no name"),
        ] {
            let error = format!("{:#}", with(&format!("x = {{ {fields} }}")).unwrap_err());
            assert!(error.contains(problem), "{error}");
        }
    }
}
