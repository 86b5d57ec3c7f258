//! The languages, read from `images/languages.toml`.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::LazyLock;

use flashpan_protocol::WorkspacePath;
use serde::Deserialize;

pub const DEFAULT: &str = "python";

static TABLE: LazyLock<BTreeMap<String, Language>> = LazyLock::new(|| {
    toml::from_str(include_str!("../../images/languages.toml")).expect("the table is tested")
});

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Language {
    aliases: Vec<String>,
    pub file: WorkspacePath,
    pub run: Vec<String>,
}

/// By name or alias, in any case.
pub fn find(name: &str) -> Option<&'static Language> {
    let name = name.to_ascii_lowercase();
    TABLE.get(&name).or_else(|| TABLE.values().find(|language| language.aliases.contains(&name)))
}

/// The name of the language whose files end as `path` does.
pub fn of_file(path: &Path) -> Option<&'static str> {
    let extension = path.extension()?;
    let matches = |language: &Language| {
        Path::new(language.file.as_str()).extension().is_some_and(|own| own.eq_ignore_ascii_case(extension))
    };
    TABLE.iter().find(|(_, language)| matches(language)).map(|(name, _)| name.as_str())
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
    fn an_extension_names_its_language() {
        assert_eq!(of_file(Path::new("dir/job.sh")), Some("bash"));
        assert_eq!(of_file(Path::new("notes.txt")), None);
    }
}
