//! JSON kept as text, so that a row's fields, their order and their long numbers come back as they went in.

use std::borrow::Cow;
use std::fmt;
use std::sync::LazyLock;

use flashpan_types::policy::InvalidRequest;
use regex::{Captures, Regex};
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::invalid;

/// Follows the nesting of JSON text, a byte at a time.
#[derive(Debug, Default)]
pub struct Nesting {
    pub depth: usize,
    pub in_string: bool,
    escaped: bool,
}

impl Nesting {
    pub fn step(&mut self, byte: u8) {
        match (self.in_string, byte) {
            (true, _) if self.escaped => self.escaped = false,
            (true, b'\\') => self.escaped = true,
            (_, b'"') => self.in_string = !self.in_string,
            (false, b'{' | b'[') => self.depth += 1,
            (false, b'}' | b']') => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
    }
}

/// The items of a valid array, or the names and values of a valid object in turn.
pub fn parts(text: &str) -> Vec<&str> {
    let (mut nesting, mut parts, mut start) = (Nesting::default(), Vec::new(), 1);
    let text = text.trim();
    for (place, byte) in text.bytes().enumerate() {
        nesting.step(byte);
        if !nesting.in_string && matches!((nesting.depth, byte), (1, b',' | b':') | (0, b']' | b'}')) {
            parts.extend(Some(text[start..place].trim()).filter(|part| !part.is_empty()));
            start = place + 1;
        }
    }
    parts
}

/// Python writes these, and JSON has none of them: numbers that are not finite, and half of a surrogate pair.
pub fn mend(text: &str) -> Cow<'_, str> {
    static ODD: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#""(?:[^"\\]|\\.)*"|-?Infinity|NaN"#).expect("the pattern is fixed"));
    static ESCAPE: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})|(\\u(?i:d[89a-f][0-9a-f]{2}))|\\.")
            .expect("the pattern is fixed")
    });
    let whole = |escape: &Captures| escape.get(1).map_or(&escape[0], |_| r"\ufffd").to_owned();
    ODD.replace_all(text, |found: &Captures| match &found[0] {
        string if string.starts_with('"') => ESCAPE.replace_all(string, whole).into_owned(),
        number => format!("{:1$}", 0, number.len()),
    })
}

pub fn read<T: DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    serde_json::from_str(text).or_else(|_| serde_json::from_str(&mend(text)))
}

/// Serde's complaint, short and without its place, which is seldom the place in the file.
pub fn complaint(error: &serde_json::Error) -> String {
    let text = error.to_string();
    let said: Vec<_> = text.rsplit_once(" at line ").map_or(&*text, |(said, _)| said).chars().collect();
    let kept =
        if said.len() > 300 { [&said[..100], &['…'], &said[said.len() - 200..]].concat() } else { said };
    kept.into_iter().map(|c| if c.is_control() { ' ' } else { c }).collect()
}

/// One object: its names, each with the text of its value.
#[derive(Debug, Clone, Default)]
pub struct Row(Vec<(String, String)>);

impl Row {
    pub fn parse(text: &str) -> serde_json::Result<Row> {
        read::<IgnoredAny>(text)?;
        if !text.trim_start().starts_with('{') {
            return Err(serde::de::Error::custom("it is no object"));
        }
        // No string holds a raw line end.
        let member =
            |pair: &[&str]| Ok((read(pair[0])?, pair[1].split(['\n', '\r']).map(str::trim_ascii).collect()));
        parts(text).chunks_exact(2).map(member).collect::<Result<_, _>>().map(Row)
    }

    /// A field that is null counts as absent.
    pub fn raw(&self, name: &str) -> Option<&str> {
        self.0
            .iter()
            .rfind(|(own, _)| own == name)
            .map(|(_, value)| &**value)
            .filter(|value| *value != "null")
    }

    /// About as long as its text is.
    pub fn size(&self) -> usize {
        self.0.iter().map(|(name, value)| name.len() + value.len()).sum()
    }

    pub fn has(&self, name: &str) -> bool {
        self.raw(name).is_some()
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(name, _)| &**name)
    }

    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, InvalidRequest> {
        self.raw(name)
            .map(read)
            .transpose()
            .map_err(|error| invalid(format!("in `{name}`: {}", complaint(&error))))
    }

    pub fn need<T: DeserializeOwned>(&self, name: &str) -> Result<T, InvalidRequest> {
        self.get(name)?.ok_or_else(|| invalid(format!("`{name}` is missing or null; add it")))
    }

    pub fn text(&self, name: &str) -> Result<String, InvalidRequest> {
        self.get(name).map(Option::unwrap_or_default)
    }

    /// An object, or a string that holds one, as datasets often have it.
    pub fn object(&self, name: &str) -> Result<Option<Row>, InvalidRequest> {
        let Some(raw) = self.raw(name) else { return Ok(None) };
        let text = if raw.starts_with('"') { Cow::Owned(self.text(name)?) } else { Cow::Borrowed(raw) };
        Row::parse(&text).map(Some).map_err(|error| invalid(format!("in `{name}`: {}", complaint(&error))))
    }

    pub fn remove(&mut self, name: &str) {
        self.0.retain(|(own, _)| own != name);
    }

    pub fn set(&mut self, name: &str, value: impl Serialize) {
        self.remove(name);
        self.0.push((name.into(), serde_json::to_string(&value).expect("results hold only plain data")));
    }

    /// The other's fields come last, and replace any of the same name.
    pub fn merge(&mut self, other: Row) {
        other.names().for_each(|name| self.remove(name));
        self.0.extend(other.0);
    }
}

/// On one line.
impl fmt::Display for Row {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("{")?;
        for (index, (name, value)) in self.0.iter().enumerate() {
            write!(
                out,
                "{}{}: {value}",
                if index == 0 { "" } else { ", " },
                serde_json::Value::from(&**name)
            )?;
        }
        out.write_str("}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_keeps_its_order_its_long_numbers_and_what_only_python_writes() {
        let text = r#"{"z": 100000000000000000001, "a": [NaN, -Infinity], "s": "\ud83d, \\ud83d: \ud83d\ude00 NaN"}"#;
        let row = Row::parse(text).unwrap();
        assert_eq!(row.to_string(), text);
        assert_eq!(row.text("s").unwrap(), "\u{fffd}, \\ud83d: 😀 NaN");
    }

    #[test]
    fn a_surrogate_without_its_digits_is_not_mended() {
        Row::parse(r#"{"a": "\uD8zz"}"#).unwrap_err();
        assert_eq!(Row::parse(r#"{"a": "\uD8aB"}"#).unwrap().text("a").unwrap(), "\u{fffd}");
    }

    #[test]
    fn parts_are_split_outside_strings_only() {
        assert_eq!(parts(r#" [ "a,\"]", {"b": [1, 2]}, [] ] "#), [r#""a,\"]""#, r#"{"b": [1, 2]}"#, "[]"]);
        assert!(parts("[ ]").is_empty() && parts("{}").is_empty());
    }
}
