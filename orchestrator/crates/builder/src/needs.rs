//! Which stages a build needs.

use anyhow::{Context, Result};

use super::dockerfile::{Instruction, Line};
use super::words::Lexer;

/// For each stage up to the last or the target, whether that one draws on it. `lexer` has the global `ARG`s.
pub fn stages(lines: &[Line], target: Option<&str>, lexer: Lexer<'_>) -> Result<Vec<bool>> {
    // A source is `None` where only the stage's own variables can tell.
    let (mut aliases, mut sources) = (Vec::new(), Vec::new());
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
        sources.extend(aliases.len().checked_sub(1).map(|stage| (stage, source)));
    }
    let called = |name: &str, before: usize| {
        aliases[..before].iter().rposition(|alias| *alias == Some(&name.to_lowercase()))
    };
    let last = match target {
        Some(name) => called(name, aliases.len())
            .with_context(|| format!("no stage is called {name:?}; correct --target"))?,
        None => aliases.len().saturating_sub(1),
    };
    let mut needed: Vec<_> = (0..=last).map(|stage| stage == last).collect();
    for (stage, source) in sources.into_iter().rev() {
        match source {
            _ if needed.get(stage) != Some(&true) => {}
            Some(name) => {
                let earlier = called(&name, stage).or(name.parse().ok()).filter(|earlier| *earlier < stage);
                earlier.into_iter().for_each(|earlier| needed[earlier] = true);
            }
            None => needed[..stage].fill(true),
        }
    }
    Ok(needed)
}
