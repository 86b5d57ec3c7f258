//! Parsing a JSON request body, with errors that name the field and say what it should be.

use flashpan_types::policy::InvalidRequest;
use serde::de::DeserializeOwned;

const EXPECTED_INTEGER: &str = "expected a whole number, not negative and without a decimal point";

/// Serde describes what it expected in Rust's terms. Each pair is such a phrase, and its replacement.
const PLAIN_WORDS: [(&str, &str); 15] = [
    ("expected f64", "expected a number"),
    ("expected u32", EXPECTED_INTEGER),
    ("expected u64", EXPECTED_INTEGER),
    ("expected usize", EXPECTED_INTEGER),
    ("struct RequestedLimits", "an object"),
    ("struct RequestedPolicy", "an object"),
    ("struct RequestedNetwork", "an object"),
    ("struct RequestedCommands", "an object"),
    ("struct RequestedFilesystem", "an object"),
    ("struct File", "an object"),
    ("struct RequestedCase", "an object"),
    ("struct RequestedJudge", "an object"),
    ("struct RequestedChecker", "an object"),
    ("expected a map", "expected an object"),
    ("expected a sequence", "expected an array"),
];

/// Parses a JSON object, which may follow a byte order mark.
pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, InvalidRequest> {
    let bytes = bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes);
    // Serde would take an array as the fields in order.
    if !bytes.trim_ascii_start().starts_with(b"{") {
        return Err(InvalidRequest::new(
            "invalid_json",
            r#"the body must be a JSON object in UTF-8, such as {"code": "print(1)"}"#,
        ));
    }
    let mut reader = serde_json::Deserializer::from_slice(bytes);
    let value = serde_path_to_error::deserialize(&mut reader)
        .map_err(|error| describe(&error.path().to_string(), error.inner()))?;
    reader.end().map_err(|error| describe(".", &error))?;
    Ok(value)
}

/// Turns serde's error at the field `path` into the caller's.
fn describe(path: &str, error: &serde_json::Error) -> InvalidRequest {
    let text = error.to_string();
    if !error.is_data() {
        return InvalidRequest::new("invalid_json", format!("the body is not valid JSON: {text}"));
    }
    // `serde_json::Error` has no kind for these cases. Only its text tells them apart.
    let code = match text.split(" `").next() {
        Some("unknown field") => "unknown_field",
        Some("missing field") => "missing_field",
        // Serde would quote the secret.
        _ if path.starts_with("policy.network.secrets") => {
            let message = "`policy.network.secrets` must be an array of objects with the strings `host`, `header` and `value`";
            return InvalidRequest::new("invalid_field", message);
        }
        _ => "invalid_field",
    };
    let location = if path == "." { String::new() } else { format!("in `{}`: ", shorten(path)) };
    let mut message = shorten(&text);
    for (phrase, replacement) in PLAIN_WORDS {
        message = message.replace(phrase, replacement);
    }
    InvalidRequest::new(code, location + &message)
}

/// Returns the start and the end of a parser's message, with no control characters.
///
/// Serde repeats the caller's text, however long, and ends with what it expected.
pub fn shorten(text: &str) -> String {
    const KEPT: usize = 200;
    let length = text.chars().count();
    let printable = |c: char| if c.is_control() { ' ' } else { c };
    if length <= 2 * KEPT {
        return text.chars().map(printable).collect();
    }
    text.chars().take(KEPT).chain(['…']).chain(text.chars().skip(length - KEPT)).map(printable).collect()
}
