//! Writing a program's bytes as JSON text.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

/// `JsonText` carries arbitrary bytes in JSON strings.
#[derive(Debug)]
pub(crate) struct JsonText {
    /// The text has U+FFFD in place of whatever is not UTF-8.
    pub text: String,
    /// The exact bytes are present only if they are not UTF-8.
    pub exact_base64: Option<String>,
}

impl JsonText {
    /// Returns the text of `bytes`.
    pub fn new(bytes: Vec<u8>) -> JsonText {
        match String::from_utf8(bytes) {
            Ok(text) => JsonText { text, exact_base64: None },
            Err(error) => JsonText {
                text: String::from_utf8_lossy(error.as_bytes()).into_owned(),
                exact_base64: Some(STANDARD.encode(error.as_bytes())),
            },
        }
    }
}

/// Returns the length of `bytes` without a last character that more bytes could complete.
pub fn complete_utf8_len(bytes: &[u8]) -> usize {
    let is_unfinished = |start: &usize| {
        str::from_utf8(&bytes[*start..])
            .is_err_and(|error| error.valid_up_to() == 0 && error.error_len().is_none())
    };
    (bytes.len().saturating_sub(3)..bytes.len()).find(is_unfinished).unwrap_or(bytes.len())
}

/// Returns `value` as one line of JSON, with its newline.
pub fn json_line(value: &impl serde::Serialize) -> String {
    escape_line(&serde_json::to_string(value).expect("answers hold only plain data"))
}

/// Returns the JSON `text` as one line, with its newline.
///
/// Control characters and Unicode's line separators are escaped, because some clients split lines at them and some
/// terminals obey them. A raw tab is left alone, because in JSON it can only be outside a string.
pub fn escape_line(text: &str) -> String {
    let is_special = |c: char| (c.is_control() && c != '\t') || matches!(c, '\u{2028}' | '\u{2029}');
    let mut line = String::with_capacity(text.len() + 1);
    for piece in text.split_inclusive(is_special) {
        line.push_str(piece.trim_end_matches(is_special));
        if let Some(special) = piece.chars().next_back().filter(|&c| is_special(c)) {
            line.push_str(&format!("\\u{:04x}", u32::from(special)));
        }
    }
    line + "\n"
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn decoding_piece_by_piece_gives_the_same_text(
            parts in vec(prop_oneof![any::<char>().prop_map(|c| c.to_string().into_bytes()), vec(any::<u8>(), 1)], 0..20),
            step in 1..5usize,
        ) {
            let bytes = parts.concat();
            let mut text = String::new();
            let mut held = Vec::new();
            for piece in bytes.chunks(step) {
                held.extend_from_slice(piece);
                let complete = complete_utf8_len(&held);
                text += &JsonText::new(held.drain(..complete).collect()).text;
            }
            prop_assert_eq!(text + &JsonText::new(held).text, JsonText::new(bytes).text);
        }
    }
}
