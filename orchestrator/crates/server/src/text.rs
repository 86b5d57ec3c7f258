//! Bytes as JSON text.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

/// The text, with U+FFFD for what is not UTF-8, and in that case the exact bytes in base64.
pub fn lossless(bytes: Vec<u8>) -> (String, Option<String>) {
    match String::from_utf8(bytes) {
        Ok(text) => (text, None),
        Err(error) => {
            (String::from_utf8_lossy(error.as_bytes()).into_owned(), Some(STANDARD.encode(error.as_bytes())))
        }
    }
}

/// The length of `bytes` without a last character that more bytes could complete.
pub fn whole_characters(bytes: &[u8]) -> usize {
    let is_unfinished = |start: &usize| {
        str::from_utf8(&bytes[*start..])
            .is_err_and(|error| error.valid_up_to() == 0 && error.error_len().is_none())
    };
    (bytes.len().saturating_sub(3)..bytes.len()).find(is_unfinished).unwrap_or(bytes.len())
}

pub fn json_line(value: &impl serde::Serialize) -> String {
    escape_line(&serde_json::to_string(value).expect("answers hold only plain data"))
}

/// Ends a line of JSON. Some clients split lines at these characters too, and some terminals obey them, so
/// they are escaped. A raw tab lies outside any string.
pub fn escape_line(text: &str) -> String {
    let is_special = |c: char| (c.is_control() && c != '\t') || matches!(c, '\u{2028}' | '\u{2029}');
    let mut line = String::with_capacity(text.len() + 1);
    for piece in text.split_inclusive(is_special) {
        line.push_str(piece.trim_end_matches(is_special));
        line.extend(
            piece.chars().next_back().filter(|&c| is_special(c)).map(|c| format!("\\u{:04x}", u32::from(c))),
        );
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
            let (mut text, mut held) = (String::new(), Vec::new());
            for piece in bytes.chunks(step) {
                held.extend_from_slice(piece);
                let whole = whole_characters(&held);
                text += &lossless(held.drain(..whole).collect()).0;
            }
            prop_assert_eq!(text + &lossless(held).0, lossless(bytes).0);
        }
    }
}
