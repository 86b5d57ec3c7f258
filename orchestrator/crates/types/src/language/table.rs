//! The table of languages, and how a name, an alias or a file is looked up in it.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result, bail};

use super::definition::Language;

/// This is the language of a request that names none.
pub const DEFAULT_LANGUAGE: &str = "python";

static BUILT_IN: LazyLock<Languages> = LazyLock::new(|| {
    let table =
        toml::from_str(include_str!("../../../../../images/languages.toml")).expect("the table is tested");
    Languages(BTreeMap::new()).extended_with(table).expect("the table is tested")
});

/// `Languages` holds every language that a server knows, by name. The default holds the built-in languages.
#[derive(Debug, Clone)]
pub struct Languages(BTreeMap<String, Arc<Language>>);

/// An `UnknownLanguage` is the error for a name that is neither a language nor an alias.
#[derive(Debug)]
pub struct UnknownLanguage {
    pub name: String,
    /// This lists the languages that there are, separated by commas.
    pub known: String,
}

impl Default for Languages {
    fn default() -> Languages {
        BUILT_IN.clone()
    }
}

impl Languages {
    /// Returns the table with the operator's languages added.
    ///
    /// An added language replaces an existing one of the same name, and takes over every alias that it lists.
    pub fn extended_with(mut self, added: BTreeMap<String, Language>) -> Result<Languages> {
        let mut language_by_word = BTreeMap::new();
        for (name, mut language) in added {
            language.name.clone_from(&name);
            language
                .check()
                .and_then(|()| language.for_tests().check())
                .with_context(|| format!("in `languages.{}`", name.escape_debug()))?;
            for word in language.aliases.iter().chain([&name]) {
                if let Some(other) =
                    language_by_word.insert(word.clone(), name.clone()).filter(|other| *other != name)
                {
                    bail!("the languages {other} and {name} both go by {word:?}; take it from one");
                }
            }
            self.0.insert(name, Arc::new(language));
        }
        if let Some((word, owner)) =
            language_by_word.iter().find(|(word, owner)| word != owner && self.0.contains_key(*word))
        {
            bail!(
                "the alias {word:?} of {owner} is a language's name; replace that language, or drop the alias"
            );
        }
        for language in self.0.values_mut() {
            let name = language.name.clone();
            Arc::make_mut(language)
                .aliases
                .retain(|alias| language_by_word.get(alias).is_none_or(|owner| *owner == name));
        }
        Ok(self)
    }

    /// Looks a language up by its name or an alias, ignoring case.
    pub fn find(&self, name: &str) -> Option<&Arc<Language>> {
        let name = name.to_ascii_lowercase();
        self.0.get(&name).or_else(|| self.all().find(|language| language.aliases.contains(&name)))
    }

    /// Returns the name of a file's language, judging by its extension or else by its `#!` line.
    pub fn of_file(&self, path: &Path, code: &str) -> Option<&str> {
        let extension = path.extension().and_then(|extension| extension.to_str());
        let shebang = code.lines().next().and_then(|line| line.strip_prefix("#!")).unwrap_or_default();
        let has_same_extension = |language: &&Arc<Language>| {
            extension.is_some() && Path::new(&language.file).extension() == path.extension()
        };
        let mut hints = extension.into_iter().chain(shebang.split(['/', ' ']));
        let language = hints.find_map(|hint| self.find(hint)).or_else(|| self.all().find(has_same_extension));
        language.map(|language| language.name.as_str())
    }

    /// Returns every language, in order of name.
    pub fn all(&self) -> impl Iterator<Item = &Arc<Language>> {
        self.0.values()
    }

    /// Looks a language up as [`Self::find`] does, and fails if there is none.
    pub fn named(&self, name: &str) -> Result<&Arc<Language>, UnknownLanguage> {
        self.find(name).ok_or_else(|| UnknownLanguage { name: name.into(), known: self.names() })
    }

    /// Returns the languages' names separated by commas, for a message.
    pub fn names(&self) -> String {
        self.0.keys().map(String::as_str).collect::<Vec<_>>().join(", ")
    }
}

/// Returns the built-in definition of Python, which is the interpreter that images preload.
pub fn python() -> &'static Arc<Language> {
    &BUILT_IN.0[DEFAULT_LANGUAGE]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(text: &str) -> Result<Languages> {
        Languages::default().extended_with(toml::from_str(text).unwrap())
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
