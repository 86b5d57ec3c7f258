//! The languages, read from `images/languages.toml`.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::LazyLock;

use flashpan_protocol::WorkspacePath;
use serde::Deserialize;

pub const DEFAULT: &str = "python";

static TABLE: LazyLock<BTreeMap<String, Language>> = LazyLock::new(|| {
    let mut table: BTreeMap<String, Language> =
        toml::from_str(include_str!("../../images/languages.toml")).expect("the table is tested");
    table.iter_mut().for_each(|(name, language)| language.name.clone_from(name));
    table
});

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Language {
    #[serde(skip)]
    pub name: String,
    /// File extensions and interpreters' names are among them.
    aliases: Vec<String>,
    pub file: WorkspacePath,
    pub run: Vec<String>,
}

/// By name or alias, in any case.
pub fn find(name: &str) -> Option<&'static Language> {
    let name = name.to_ascii_lowercase();
    TABLE.values().find(|language| language.name == name || language.aliases.contains(&name))
}

/// The name of a file's language, by its extension or else by its `#!` line.
pub fn of_file(path: &Path, code: &str) -> Option<&'static str> {
    let extension = path.extension().and_then(|extension| extension.to_str());
    let command = code.lines().next().and_then(|line| line.strip_prefix("#!")).unwrap_or_default();
    let mut hints = extension.into_iter().chain(command.split(['/', ' ']));
    hints.find_map(find).map(|language| language.name.as_str())
}

/// For messages.
pub fn names() -> String {
    TABLE.keys().map(String::as_str).collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_alias_finds_its_language() {
        assert_eq!(find("Node").unwrap().file.as_str(), "main.js");
    }

    #[test]
    fn an_extension_or_a_first_line_names_the_language() {
        assert_eq!(of_file(Path::new("dir/job.sh"), ""), Some("bash"));
        assert_eq!(of_file(Path::new("job"), "#!/usr/bin/env node\r\n"), Some("javascript"));
        assert_eq!(of_file(Path::new("notes.txt"), "bash"), None);
    }
}
