//! Whether an output is the expected one.

use serde::{Deserialize, Serialize};

use super::json;

const MAX_DEPTH: usize = 200;

/// How standard output is compared with what is expected.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema, clap::ValueEnum,
)]
#[serde(rename_all = "lowercase")]
pub enum Compare {
    /// Byte for byte
    Exact,
    /// Ignoring white space at the end of each line, and blank lines at the end
    #[default]
    Lines,
    /// Ignoring how words are spaced
    Tokens,
    /// As tokens, but numbers that are not integers may differ by the tolerance
    Float,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Rule {
    Plain(Compare, f64),
    /// Only line ends at the very end are ignored.
    Verl,
    /// Lines are trimmed, and lines of numbers compare by exact value.
    LiveCodeBench,
    /// Two JSON values, as Python's `==` sees them.
    Value,
}

fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(|&byte| byte == b'\n')
}

fn tokens(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(u8::is_ascii_whitespace).filter(|token| !token.is_empty())
}

fn without_last_newlines(text: &[u8]) -> &[u8] {
    &text[..text.iter().rposition(|&byte| byte != b'\n').map_or(0, |last| last + 1)]
}

impl Rule {
    /// Says where the two first differ. It shows nothing of what was expected, which may be secret.
    pub fn difference(self, got: &[u8], expected: &[u8]) -> Option<String> {
        let equal = |one: &[u8], other: &[u8]| one == other;
        match self {
            Rule::Plain(Compare::Exact, _) => first("line", lines(got), lines(expected), equal),
            Rule::Plain(Compare::Lines, _) => {
                let trimmed = |text| lines(<[u8]>::trim_ascii_end(text)).map(<[u8]>::trim_ascii_end);
                first("line", trimmed(got), trimmed(expected), equal)
            }
            Rule::Plain(Compare::Tokens, _) => first("token", tokens(got), tokens(expected), equal),
            Rule::Plain(Compare::Float, tolerance) => {
                first("token", tokens(got), tokens(expected), |got, expected| {
                    is_near(got, expected, tolerance)
                })
            }
            Rule::Verl => first(
                "line",
                lines(without_last_newlines(got)),
                lines(without_last_newlines(expected)),
                equal,
            ),
            Rule::LiveCodeBench => {
                let trimmed = |text| lines(<[u8]>::trim_ascii(text)).map(<[u8]>::trim_ascii);
                let numbers = |line: &[u8]| tokens(line).map(decimal).collect::<Option<Vec<_>>>();
                first("line", trimmed(got), trimmed(expected), |got, expected| {
                    got == expected
                        || numbers(expected).is_some_and(|expected| numbers(got) == Some(expected))
                })
            }
            Rule::Value => {
                let (got, expected) = (String::from_utf8_lossy(got), String::from_utf8_lossy(expected));
                let is_json = |text: &str| json::read::<serde::de::IgnoredAny>(text).is_ok();
                let is_same =
                    is_json(&got) && is_json(&expected) && is_same_value(got.trim(), expected.trim(), 0);
                (!is_same).then(|| "the function returned another value".into())
            }
        }
    }
}

fn first<'a>(
    unit: &str,
    mut got: impl Iterator<Item = &'a [u8]>,
    mut expected: impl Iterator<Item = &'a [u8]>,
    is_same: impl Fn(&[u8], &[u8]) -> bool,
) -> Option<String> {
    for number in 1u64.. {
        return match (got.next(), expected.next()) {
            (Some(got), Some(expected)) if is_same(got, expected) => continue,
            (None, None) => None,
            (Some(_), Some(_)) => Some(format!("{unit} {number} of the output differs")),
            (None, Some(_)) => Some(format!("the output ends before {unit} {number}")),
            (Some(_), None) => Some(format!("the output has more {unit}s than the expected {}", number - 1)),
        };
    }
    None
}

fn is_integer(token: &[u8]) -> bool {
    token.strip_prefix(b"-").or(token.strip_prefix(b"+")).unwrap_or(token).iter().all(u8::is_ascii_digit)
}

/// Two long integers can be one double, so an integer is held to its exact value.
fn is_near(got: &[u8], expected: &[u8], tolerance: f64) -> bool {
    let number = |token| str::from_utf8(token).ok()?.parse::<f64>().ok().filter(|number| number.is_finite());
    match (number(got), number(expected)) {
        (Some(one), Some(other)) if !(is_integer(got) && is_integer(expected)) => {
            // Otherwise 1e9 + 100.0 would do for the integer 1e9.
            let scale = if is_integer(expected) { 1.0 } else { other.abs().max(1.0) };
            let is_blurred = is_integer(expected) && other.abs() >= 2f64.powi(53);
            if is_blurred {
                decimal(got) == decimal(expected)
            } else {
                (one - other).abs() <= tolerance * scale * (1.0 + 1e-9)
            }
        }
        _ => got == expected,
    }
}

/// The sign, the digits without zeros at either end, and the power of ten.
fn decimal(token: &[u8]) -> Option<(bool, String, i64)> {
    let token = str::from_utf8(token).ok()?;
    let (number, power) = token.split_once(['e', 'E']).unwrap_or((token, "0"));
    let unsigned = number.strip_prefix(['-', '+']).unwrap_or(number);
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let digits = [whole, fraction].concat();
    if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let kept = digits.trim_end_matches('0');
    let power = power
        .parse::<i64>()
        .ok()?
        .checked_add(i64::try_from(whole.len()).ok()? - i64::try_from(kept.len()).ok()?)?;
    let kept = kept.trim_start_matches('0');
    Some(if kept.is_empty() { Default::default() } else { (number.starts_with('-'), kept.into(), power) })
}

fn is_same_value(one: &str, other: &str, depth: usize) -> bool {
    let text = |value| json::read::<String>(value).ok();
    let members = |value| {
        let pairs = json::parts(value);
        pairs
            .chunks_exact(2)
            .map(|pair| (text(pair[0]), pair[1]))
            .collect::<std::collections::BTreeMap<_, _>>()
    };
    match (one.as_bytes().first(), other.as_bytes().first()) {
        _ if one == other => true,
        _ if depth > MAX_DEPTH => false,
        (Some(b'"'), Some(b'"')) => text(one) == text(other),
        (Some(b'['), Some(b'[')) => {
            let (one, other) = (json::parts(one), json::parts(other));
            one.len() == other.len()
                && one.iter().zip(other).all(|(one, other)| is_same_value(one, other, depth + 1))
        }
        (Some(b'{'), Some(b'{')) => {
            let (one, other) = (members(one), members(other));
            one.keys().eq(other.keys())
                && one.values().zip(other.values()).all(|(one, other)| is_same_value(one, other, depth + 1))
        }
        _ => {
            let [one, other] = [one, other].map(|word| match word {
                "true" => "1",
                "false" => "0",
                word => word,
            });
            match (is_integer(one.as_bytes()), is_integer(other.as_bytes())) {
                (true, true) => decimal(one.as_bytes()) == decimal(other.as_bytes()),
                _ => one.parse::<f64>().is_ok_and(|one| other.parse() == Ok(one)),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_rule_forgives_what_it_says_and_no_more() {
        let [exact, lines, tokens, float] = [Compare::Exact, Compare::Lines, Compare::Tokens, Compare::Float]
            .map(|compare| Rule::Plain(compare, 1e-6));
        for (rule, got, expected, is_accepted) in [
            (exact, "1\n", "1\n", true),
            (exact, "1\n", "1", false),
            (lines, "1 \r\n2\n\n", "1\n2", true),
            (lines, " 1\n2", "1\n2", false),
            (lines, "1\n\n2", "1\n2", false),
            (tokens, " 1\n\n2", "1 2", true),
            (tokens, "1.0", "1", false),
            (tokens, "1 2 3", "1 2", false),
            (float, "0.333333", "0.333333333333", true),
            (float, "0.33333", "0.333333333333", false),
            (float, "1000000.5 a", "1000000.0 a", true),
            (float, "2.0000001", "2", true),
            (float, "2", "2.0", true),
            (float, "1000000100.0", "1000000000", false),
            (float, "50000000000000001", "50000000000000000", false),
            (float, "50000000000000001.0", "50000000000000000", false),
            (float, "nan", "1.0", false),
            (float, "1.0", "inf", false),
            (Rule::Verl, "1\n\n", "1", true),
            (Rule::Verl, "1 \n", "1", false),
            (Rule::LiveCodeBench, " 1.0 20\n a \n", "1  2e1\na", true),
            (Rule::LiveCodeBench, "0.30000000000000001", "0.3", false),
            (Rule::LiveCodeBench, "a  b", "a b", false),
            (Rule::Value, r#"{"b": [1.0, true], "a": "\u00e9"}"#, r#"{"a":"é","b":[1,1]}"#, true),
            (Rule::Value, "[100000000000000000001]", "[100000000000000000000]", false),
            (Rule::Value, "\"1\"", "1", false),
            (Rule::Value, "[1", "[1]", false),
        ] {
            let difference = rule.difference(got.as_bytes(), expected.as_bytes());
            assert_eq!(difference.is_none(), is_accepted, "{rule:?} {got:?} {expected:?}");
        }
    }
}
