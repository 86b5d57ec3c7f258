//! Works out which of a Dockerfile's stages a build has to execute.

use anyhow::{Context, Result};

use crate::dockerfile::{Instruction, Line};
use crate::lexer::Lexer;

/// A `StageDependency` is one stage's use of another stage or an image, by `FROM` or `COPY --from`.
struct StageDependency {
    stage: usize,
    /// This names what is used. It is `None` if the name depends on the stage's own variables.
    source: Option<String>,
}

/// Returns a flag for each stage up to the target, which says whether the target needs that stage.
///
/// The target is the last stage by default. `lexer` has the global `ARG`s.
pub fn required_stages(lines: &[Line], target: Option<&str>, lexer: Lexer<'_>) -> Result<Vec<bool>> {
    let mut aliases = Vec::new();
    let mut dependencies = Vec::new();
    for line in lines {
        let source = match &line.instruction {
            Instruction::From { image, alias, .. } => {
                aliases.push(alias.as_deref());
                lexer.expand(image).ok()
            }
            Instruction::Copy(copy) => match &copy.from {
                Some(name) => lexer.expand(name).ok().filter(|_| !name.contains('$')),
                None => continue,
            },
            _ => continue,
        };
        if let Some(stage) = aliases.len().checked_sub(1) {
            dependencies.push(StageDependency { stage, source });
        }
    }
    let find_alias = |name: &str, before: usize| {
        aliases[..before].iter().rposition(|alias| *alias == Some(&name.to_lowercase()))
    };
    let last = match target {
        Some(name) => find_alias(name, aliases.len())
            .with_context(|| format!("no stage is called {name:?}; correct --target"))?,
        None => aliases.len().saturating_sub(1),
    };
    let mut required: Vec<_> = (0..=last).map(|stage| stage == last).collect();
    for StageDependency { stage, source } in dependencies.into_iter().rev() {
        if required.get(stage) != Some(&true) {
            continue;
        }
        let Some(name) = source else {
            required[..stage].fill(true);
            continue;
        };
        if let Some(earlier) = find_alias(&name, stage).or(name.parse().ok())
            && earlier < stage
        {
            required[earlier] = true;
        }
    }
    Ok(required)
}
