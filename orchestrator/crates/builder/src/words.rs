//! A Dockerfile's words: quotes, escapes and variables.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::str::Chars;

use anyhow::{Context, Result, bail, ensure};

const MAX_WORD: usize = 128 << 10;
const MAX_NESTING: usize = 16;

pub type Variables = BTreeMap<String, String>;

#[derive(Debug, Clone, Copy)]
pub struct Lexer<'a> {
    pub escape: char,
    pub variables: &'a Variables,
}

impl Lexer<'_> {
    /// Splits at spaces that are neither quoted nor escaped, and changes nothing else.
    pub fn split(self, text: &str) -> Vec<String> {
        let (mut words, mut quote, mut is_escaped) = (vec![String::new()], None, false);
        for c in text.chars() {
            match c {
                _ if std::mem::take(&mut is_escaped) => {}
                _ if c == self.escape && quote != Some('\'') => is_escaped = true,
                _ if quote == Some(c) => quote = None,
                '"' | '\'' if quote.is_none() => quote = Some(c),
                _ if c.is_whitespace() && quote.is_none() => {
                    words.push(String::new());
                    continue;
                }
                _ => {}
            }
            words.last_mut().into_iter().for_each(|word| word.push(c));
        }
        words.retain(|word| !word.is_empty());
        words
    }

    pub fn expand(self, word: &str) -> Result<String> {
        self.until(&mut word.chars().peekable(), None, 0)
    }

    /// `NAME=VALUE …`, or the older `NAME VALUE`.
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

    fn until(self, rest: &mut Peekable<Chars>, end: Option<char>, depth: usize) -> Result<String> {
        ensure!(depth <= MAX_NESTING, "its variables are nested more than {MAX_NESTING} deep");
        let (mut out, is_quoted) = (String::new(), end == Some('"'));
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
                Some('"') => out += &self.until(rest, Some('"'), depth + 1)?,
                Some('$') => out += &self.variable(rest, depth)?,
                Some(c) => out.push(c),
            }
            ensure!(out.len() <= MAX_WORD, "a value exceeds {} KiB", MAX_WORD >> 10);
        }
    }

    fn variable(self, rest: &mut Peekable<Chars>, depth: usize) -> Result<String> {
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
        let (operator, word) = (rest.next(), self.until(rest, Some('}'), depth + 1)?);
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
