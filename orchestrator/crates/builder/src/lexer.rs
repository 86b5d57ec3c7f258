//! Splits and expands a Dockerfile's words by Docker's rules for quotes, escapes and variables.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::str::Chars;

use anyhow::{Context, Result, bail, ensure};

const MAX_WORD_BYTES: usize = 128 << 10;
const MAX_NESTING: usize = 16;

/// `Variables` maps the names of `ARG`s and `ENV`s to their values.
pub type Variables = BTreeMap<String, String>;

/// A `Lexer` reads an instruction's arguments with the variables that are in scope.
#[derive(Debug, Clone, Copy)]
pub struct Lexer<'a> {
    /// This is the Dockerfile's escape character, which is a backslash by default.
    pub escape: char,
    pub variables: &'a Variables,
}

impl Lexer<'_> {
    /// Splits at spaces that are neither quoted nor escaped, and changes nothing else.
    pub fn split(self, text: &str) -> Vec<String> {
        let mut words = Vec::new();
        let mut word = String::new();
        let mut quote = None;
        let mut is_escaped = false;
        for c in text.chars() {
            match c {
                _ if is_escaped => is_escaped = false,
                _ if c == self.escape && quote != Some('\'') => is_escaped = true,
                _ if quote == Some(c) => quote = None,
                '"' | '\'' if quote.is_none() => quote = Some(c),
                _ if c.is_whitespace() && quote.is_none() => {
                    words.push(std::mem::take(&mut word));
                    continue;
                }
                _ => {}
            }
            word.push(c);
        }
        words.push(word);
        words.retain(|word| !word.is_empty());
        words
    }

    /// Removes the quotes and escapes from `word`, and substitutes its variables.
    pub fn expand(self, word: &str) -> Result<String> {
        self.expand_until(&mut word.chars().peekable(), None, 0)
    }

    /// Parses and expands `NAME=VALUE …`, or the older `NAME VALUE`.
    pub fn pairs(self, text: &str) -> Result<Vec<(String, String)>> {
        let words = self.split(text);
        let pair = |(name, value): (&str, &str)| {
            let name = self.expand(name)?;
            ensure!(!name.is_empty() && !name.contains('='), "{name:?} is no name");
            Ok((name, self.expand(value)?))
        };
        if words.first().is_none_or(|first| !first.contains('=')) {
            let (name, value) =
                text.trim().split_once(char::is_whitespace).context("write it as NAME=VALUE")?;
            return Ok(vec![pair((name, value.trim_start()))?]);
        }
        words
            .iter()
            .map(|word| {
                pair(
                    word.split_once('=')
                        .with_context(|| format!("{word:?} has no `=`; quote a value that has spaces"))?,
                )
            })
            .collect()
    }

    /// Expands `rest` up to the closing character `end`, or to the end of the text if there is none.
    fn expand_until(self, rest: &mut Peekable<Chars>, end: Option<char>, depth: usize) -> Result<String> {
        ensure!(depth <= MAX_NESTING, "its variables are nested more than {MAX_NESTING} deep");
        let mut out = String::new();
        let is_quoted = end == Some('"');
        loop {
            match rest.next() {
                next if next == end => return Ok(out),
                None => bail!("a closing {} is missing", end.unwrap_or_default()),
                Some(c) if c == self.escape && is_quoted => {
                    out.push(rest.next_if(|next| ['"', '$', self.escape].contains(next)).unwrap_or(c));
                }
                Some(c) if c == self.escape => out.extend(rest.next()),
                Some('\'') if !is_quoted => {
                    out.extend(std::iter::from_fn(|| rest.next_if(|c| *c != '\'')));
                    rest.next().context("a closing ' is missing")?;
                }
                Some('"') => out += &self.expand_until(rest, Some('"'), depth + 1)?,
                Some('$') => out += &self.expand_variable(rest, depth)?,
                Some(c) => out.push(c),
            }
            ensure!(out.len() <= MAX_WORD_BYTES, "a value exceeds {} KiB", MAX_WORD_BYTES >> 10);
        }
    }

    /// Expands the variable that follows a `$`.
    fn expand_variable(self, rest: &mut Peekable<Chars>, depth: usize) -> Result<String> {
        let is_braced = rest.next_if_eq(&'{').is_some();
        let name: String =
            std::iter::from_fn(|| rest.next_if(|c| c.is_alphanumeric() || *c == '_')).collect();
        let mut value = self.variables.get(&name).cloned();
        if !is_braced {
            return Ok(if name.is_empty() { "$".into() } else { value.unwrap_or_default() });
        } else if rest.next_if_eq(&'}').is_some() {
            return Ok(value.unwrap_or_default());
        } else if rest.next_if_eq(&':').is_some() {
            value = value.filter(|value| !value.is_empty());
        }
        let operator = rest.next();
        let word = self.expand_until(rest, Some('}'), depth + 1)?;
        match operator {
            Some('-') => Ok(value.unwrap_or(word)),
            Some('+') => Ok(value.map(|_| word).unwrap_or_default()),
            Some('?') => value.with_context(|| {
                format!("{name} is not set; pass it with --build-arg. {}", word.escape_debug())
            }),
            _ => bail!("${{{name}…}} has an operator other than `-`, `+` and `?`; do that in a RUN"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pairs(text: &str) -> Result<Vec<String>> {
        let variables = [("A", "a b"), ("E", "")].map(|(name, value)| (name.into(), value.into())).into();
        let pairs = Lexer { escape: '\\', variables: &variables }.pairs(text)?;
        Ok(pairs.into_iter().map(|(name, value)| format!("{name}={value}")).collect())
    }

    #[test]
    fn quotes_escapes_and_variables_mean_what_they_do_in_docker() {
        assert_eq!(
            pairs(r#"x=$A y='$A' z="\$A \n $A" w=1\ 2$"#).unwrap(),
            ["x=a b", "y=$A", r"z=$A \n a b", "w=1 2$"]
        );
        assert_eq!(pairs("x=${E:-${A}} y=${E-d} z=${A:+p}${U+q}").unwrap(), ["x=a b", "y=", "z=p"]);
        assert_eq!(pairs("x  one  $A").unwrap(), ["x=one  a b"]);
    }

    #[test]
    fn what_cannot_be_read_is_refused() {
        for text in [
            "x",
            "x=1 y",
            "x='1",
            "x=${A",
            "x=${A%b}",
            "x=${U:?}",
            "=1",
            &format!("x={}", "${U:-".repeat(9999)),
        ] {
            pairs(text).unwrap_err();
        }
    }
}
