//! Reading a TOML file that may hold secrets.

use std::path::Path;
use std::sync::LazyLock;

use anyhow::{Context, Result, anyhow};
use flashpan_audit::sha256_hex;
use flashpan_host::read_text;
use regex::Regex;
use serde::de::DeserializeOwned;

/// A configuration, and each file that it names, may have this many MiB.
pub const MAX_FILE_MIB: u64 = 1;

/// This matches the part of serde's message that repeats a value of the wrong type.
static QUOTED_VALUE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#"(string|integer|point) (".*"|`[^`]*`)"#).expect("the pattern is valid"));

/// Reads and parses a TOML file. An error gives the line's number and none of its values.
pub fn read_toml<T: DeserializeOwned>(path: &Path) -> Result<T> {
    read_text(path, MAX_FILE_MIB)
        .and_then(|text| parse(&text))
        .with_context(|| format!("in {}", path.display()))
}

/// Does as [`read_toml`], and also returns a digest of the file's values, which its comments and layout do not change.
pub fn read_toml_with_digest<T: DeserializeOwned>(path: &Path) -> Result<(T, String)> {
    read_text(path, MAX_FILE_MIB)
        .and_then(|text| {
            Ok((parse(&text)?, sha256_hex(serde_json::to_string(&parse::<toml::Table>(&text)?)?)))
        })
        .with_context(|| format!("in {}", path.display()))
}

fn parse<T: DeserializeOwned>(text: &str) -> Result<T> {
    toml::from_str(text).map_err(|error| {
        // The parser's own report would show the line, and the line may hold a secret.
        let before_error = &text[..error.span().map_or(0, |span| span.start)];
        let line = before_error.matches('\n').count() + 1;
        anyhow!("line {line}: {}", QUOTED_VALUE.replace_all(error.message(), "$1"))
    })
}
