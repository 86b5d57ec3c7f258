//! This module parses and matches `.dockerignore` files.

use std::path::Path;

use anyhow::{Context, Result};
use glob::{MatchOptions, Pattern};

/// A `DockerIgnore` holds the patterns of a `.dockerignore` file. The last pattern that matches a path decides.
#[derive(Debug, Default)]
pub struct DockerIgnore {
    rules: Vec<IgnoreRule>,
}

/// An `IgnoreRule` is one line of the file.
#[derive(Debug)]
struct IgnoreRule {
    pattern: Pattern,
    /// The line starts with `!`, so it includes what earlier lines ignore.
    is_exception: bool,
}

impl DockerIgnore {
    /// Parses the text of a `.dockerignore` file.
    pub fn parse(text: &str) -> Result<DockerIgnore> {
        let lines = text.lines().filter(|line| !line.starts_with('#')).map(str::trim);
        let rules = lines.filter(|line| !line.is_empty()).map(IgnoreRule::parse).collect::<Result<_>>()?;
        Ok(DockerIgnore { rules })
    }

    /// Returns whether `path` is ignored, by its own name or by that of a directory above it.
    pub fn is_ignored(&self, path: &Path) -> bool {
        self.rules.iter().rfind(|rule| rule.covers(path)).is_some_and(|rule| !rule.is_exception)
    }

    /// Returns whether an exception could include something below the ignored directory `dir`.
    pub(crate) fn may_include_below(&self, dir: &Path) -> bool {
        self.rules.iter().any(|rule| rule.is_exception && rule.may_match_below(dir))
    }
}

impl IgnoreRule {
    fn parse(line: &str) -> Result<IgnoreRule> {
        let is_exception = line.starts_with('!');
        let line = line.strip_prefix('!').map_or(line, str::trim);
        // The matcher takes `**` only as a whole component.
        let to_glob = |part: &str| match part.strip_prefix("**") {
            Some("") => part.to_owned(),
            Some(rest) => format!("**/*{}", rest.trim_start_matches('*').replace("**", "*")),
            None => part.replace("**", "*"),
        };
        let parts: Vec<_> = line.split('/').filter(|part| !matches!(*part, "" | ".")).map(to_glob).collect();
        let pattern = Pattern::new(&parts.join("/").replace("[^", "[!"))
            .with_context(|| format!("{line:?} is no valid pattern"))?;
        Ok(IgnoreRule { pattern, is_exception })
    }

    /// Returns whether the pattern matches `path` or a directory above it.
    fn covers(&self, path: &Path) -> bool {
        let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
        path.ancestors()
            .any(|part| !part.as_os_str().is_empty() && self.pattern.matches_path_with(part, options))
    }

    fn may_match_below(&self, dir: &Path) -> bool {
        let leading_parts = self.pattern.as_str().split('/').take_while(|part| *part != "**");
        leading_parts
            .zip(dir)
            .all(|(part, name)| Pattern::new(part).map_or(true, |part| part.matches_path(name.as_ref())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_matching_line_decides() {
        let ignore =
            DockerIgnore::parse("# note\r\n/build/\n*.md\n**.log\n! README.md\n!build/keep\n").unwrap();
        let paths = ["build/a/b", "a.md", "a/b/c.log", "README.md", "build/keep", "docs/a.md", "src/build"];
        assert_eq!(
            paths.map(|path| ignore.is_ignored(path.as_ref())),
            [true, true, true, false, false, false, false]
        );
        assert_eq!(["build", "build/a"].map(|dir| ignore.may_include_below(dir.as_ref())), [true, false]);
    }
}
