//! `.dockerignore`.

use std::path::Path;

use anyhow::{Context, Result};
use glob::{MatchOptions, Pattern};

/// Patterns, each with whether it leaves a path out or takes it back in. The last that matches decides.
#[derive(Debug, Default)]
pub struct Ignore(Vec<(Pattern, bool)>);

impl Ignore {
    pub fn parse(text: &str) -> Result<Ignore> {
        let read = |line: &str| {
            let (line, leaves_out) = line.strip_prefix('!').map_or((line, true), |rest| (rest.trim(), false));
            // The matcher takes `**` only as a whole part.
            let tidy = |part: &str| match part.strip_prefix("**") {
                Some("") => part.to_owned(),
                Some(rest) => format!("**/*{}", rest.trim_start_matches('*').replace("**", "*")),
                None => part.replace("**", "*"),
            };
            let parts: Vec<_> = line.split('/').filter(|part| !matches!(*part, "" | ".")).map(tidy).collect();
            let pattern = Pattern::new(&parts.join("/").replace("[^", "[!"));
            Ok((pattern.with_context(|| format!("{line:?} is no valid pattern"))?, leaves_out))
        };
        let lines = text.lines().filter(|line| !line.starts_with('#')).map(str::trim);
        lines.filter(|line| !line.is_empty()).map(read).collect::<Result<_>>().map(Ignore)
    }

    pub fn has(&self, path: &Path) -> bool {
        let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
        let covers = |pattern: &Pattern| {
            path.ancestors()
                .any(|part| !part.as_os_str().is_empty() && pattern.matches_path_with(part, options))
        };
        self.0.iter().rfind(|(pattern, _)| covers(pattern)).is_some_and(|(_, leaves_out)| *leaves_out)
    }

    /// Whether something below a directory that is left out could be taken back in.
    pub fn may_spare_below(&self, dir: &Path) -> bool {
        let leads_there = |pattern: &Pattern| {
            let pairs = pattern.as_str().split('/').take_while(|part| *part != "**").zip(dir);
            pairs
                .into_iter()
                .all(|(part, name)| Pattern::new(part).map_or(true, |part| part.matches_path(name.as_ref())))
        };
        self.0.iter().any(|(pattern, leaves_out)| !leaves_out && leads_there(pattern))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_matching_line_decides() {
        let ignore = Ignore::parse("# note\r\n/build/\n*.md\n**.log\n! README.md\n!build/keep\n").unwrap();
        let paths = ["build/a/b", "a.md", "a/b/c.log", "README.md", "build/keep", "docs/a.md", "src/build"];
        assert_eq!(
            paths.map(|path| ignore.has(path.as_ref())),
            [true, true, true, false, false, false, false]
        );
        assert_eq!(["build", "build/a"].map(|dir| ignore.may_spare_below(dir.as_ref())), [true, false]);
    }
}
