//! Flags whose value is written `NAME=VALUE`, such as `--env`.

/// Splits a flag's value at its first `=`.
pub fn parse_name_value(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("write it as NAME=VALUE")
}
