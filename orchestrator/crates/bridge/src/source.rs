//! Finds the structure of source code without parsing it.
//!
//! The code is untrusted and may be broken, so everything here takes linear time and accepts any text.

use regex::Regex;

const SLASH_COMMENTS: &str = r"//[^\n]*|(?s:/\*.*?(?:\*/|\z))";
const HASH_COMMENT: &str = r"#[^\n]*";
const DOUBLE_QUOTED: &str = r#"(?s:"(?:\\.|[^"\\])*")"#;
const SINGLE_QUOTED: &str = r"(?s:'(?:\\.|[^'\\])*')";
const SINGLE_QUOTED_LINE: &str = r"'(?:\\.|[^'\\\n])*'";
/// This opens no literal. If it could, each one after an unclosed quote would start a search to the text's end.
const ESCAPED_QUOTE: &str = r#"\\[\\"'`]"#;
/// This leaves out Rust's lifetimes and C++'s digit separators.
const CHARACTER: &str = r"'(?:\\[^\n][0-9A-Fa-f{}]{0,8}|[^'\\\n])'";
const TRIPLE_QUOTED: &str = r#"(?s:"""(?:\\.|[^\\])*?""")"#;
const TRIPLE_SINGLE_QUOTED: &str = r"(?s:'''(?:\\.|[^\\])*?''')";
/// Only what comes before it tells a regular expression from a division.
const JAVASCRIPT_REGEX: &str = r"(?<before>(?:[(\[{,;:=>!&|?]|(?-u:\b)return)\s*)/(?:\\.|\[(?:\\.|[^\]\\\n])*\]?|[^/*\[\\\n])(?:\\.|\[(?:\\.|[^\]\\\n])*\]?|[^/\[\\\n])*/?";
/// A command substitution within these quotes has quotes of its own.
const BASH_DOUBLE_QUOTED: &str = r#"(?s:"(?:\\.|\$\((?:[^()"']|"[^"]*"|'[^']*'|\([^()]*\))*\)|[^"\\])*")"#;
/// A pattern cannot match a delimiter with its repetition, so this knows only the usual ones.
const BASH_HERE_DOCUMENT: &str = r#"(?ms:<<-? *['"]?(?:EOF|EOT|END)(?-u:\b).*?(?:\n\t*(?:EOF|EOT|END)$|\z))"#;

/// Returns the pattern of a language's comments and literals. Its first group is a comment, and its second a literal.
fn comments_and_literals(language: &str) -> &'static Regex {
    fn either(comments: &str, literals: &[&str]) -> String {
        format!("({comments})|({})|{ESCAPED_QUOTE}", literals.join("|"))
    }
    match language {
        "python" | "pytest" => regex!(&either(
            HASH_COMMENT,
            &[TRIPLE_QUOTED, TRIPLE_SINGLE_QUOTED, DOUBLE_QUOTED, SINGLE_QUOTED_LINE]
        )),
        "ruby" | "r" => regex!(&either(HASH_COMMENT, &[DOUBLE_QUOTED, SINGLE_QUOTED])),
        "bash" => regex!(&either(
            r"(?m:(?:^|[ \t;])#[^\n]*)",
            &[
                BASH_DOUBLE_QUOTED,
                BASH_HERE_DOCUMENT,
                r"(?s:\$'(?:\\.|[^'\\])*')",
                r"'[^']*'",
                r"\\[[:punct:]]"
            ]
        )),
        "javascript" | "typescript" => regex!(&either(
            SLASH_COMMENTS,
            &[DOUBLE_QUOTED, SINGLE_QUOTED_LINE, r"(?s:`(?:\\.|[^`\\])*`)", JAVASCRIPT_REGEX]
        )),
        "go" => regex!(&either(SLASH_COMMENTS, &[DOUBLE_QUOTED, CHARACTER, r"`[^`]*`"])),
        "rust" => regex!(&either(
            SLASH_COMMENTS,
            &[r##"(?s:r#".*?(?:"#|\z))"##, r#"(?-u:\b)r"[^"]*""#, DOUBLE_QUOTED, CHARACTER]
        )),
        "java" => regex!(&either(SLASH_COMMENTS, &[TRIPLE_QUOTED, DOUBLE_QUOTED, CHARACTER])),
        _ => regex!(&either(SLASH_COMMENTS, &[r#"(?s:R"\(.*?(?:\)"|\z))"#, DOUBLE_QUOTED, CHARACTER])),
    }
}

/// Returns `code` with spaces in place of its comments and of what is inside its literals.
///
/// Every newline and every other byte stays where it was, so an offset in the result is an offset in `code`.
pub fn mask(language: &str, code: &str) -> String {
    if matches!(language, "python" | "pytest") {
        return mask_python(code);
    }
    let masked = comments_and_literals(language).replace_all(code, |found: &regex::Captures<'_>| {
        let before = found.name("before").map_or("", |before| before.as_str());
        let text = &found[0].as_bytes()[before.len()..];
        match (found.get(1), found.get(2)) {
            (Some(_), _) => blank(text),
            (_, Some(_)) => format!("{before}\"{}\"", blank(&text[1..text.len() - 1])),
            _ => found[0].into(),
        }
    });
    masked.into_owned()
}

/// Tells Python's comments from its literals by their first bytes, because finding groups takes a far slower engine.
fn mask_python(code: &str) -> String {
    let mut masked = String::with_capacity(code.len());
    for found in comments_and_literals("python").find_iter(code) {
        masked += &code[masked.len()..found.start()];
        match found.as_str().as_bytes() {
            comment @ [b'#', ..] => masked += &blank(comment),
            [b'"' | b'\'', inside @ .., _] => masked.extend(["\"", &blank(inside), "\""]),
            _ => masked += found.as_str(),
        }
    }
    masked += &code[masked.len()..];
    masked
}

fn blank(text: &[u8]) -> String {
    text.iter().map(|byte| if *byte == b'\n' { '\n' } else { ' ' }).collect()
}

/// Returns the offset of the bracket that closes the `(`, `[` or `{` at `open` in masked code.
pub fn closing_bracket(masked: &str, open: usize) -> Option<usize> {
    let mut depth = 0_usize;
    for (offset, byte) in masked.bytes().enumerate().skip(open) {
        match byte {
            b'(' | b'[' | b'{' => depth += 1,
            b')' | b']' | b'}' => {
                depth = depth.checked_sub(1)?;
                if depth == 0 {
                    return Some(offset);
                }
            }
            _ => {}
        }
    }
    None
}

/// Returns each word of masked code, with its offset. Keywords and numbers are words too.
pub fn words(masked: &str) -> impl Iterator<Item = (usize, &str)> {
    // Starting a search costs more than scanning a short word does, so the pattern is kept for text that needs Unicode.
    let is_ascii = masked.is_ascii();
    let is_in_word = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'_';
    let mut end = 0;
    std::iter::from_fn(move || {
        let word = if is_ascii {
            let start = end + masked.as_bytes()[end..].iter().position(is_in_word)?;
            start..start + masked.as_bytes()[start..].iter().take_while(|byte| is_in_word(byte)).count()
        } else {
            regex!(r"\w+").find_at(masked, end)?.range()
        };
        end = word.end;
        Some((word.start, &masked[word]))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn comments_and_literals_are_blanked_in_place() {
        for (language, code, masked) in [
            ("cpp", "f('}', \"é{\") /* }\n */ // }", "f(\" \", \"   \")     \n        "),
            ("rust", "fn f<'a>(x: &'a str) { '{' }", "fn f<'a>(x: &'a str) { \" \" }"),
            ("python", "'''a\n\"''' # it's", "\"   \n   \"       "),
            ("python", r#"f('é', "") \' x"#, r#"f("  ", "") \' x"#),
            ("rust", "r#\"a\" é", "\"      \""),
            ("ruby", r#"/\"/ + "a""#, r#"/\"/ + " ""#),
            ("javascript", "f(/['a'\n1", "f(\"   \"\n1"),
            ("bash", "echo ${#a} # }", "echo ${#a}    "),
            ("bash", r#"a "$(b "'")" \{ $'\''"#, r#"a "        " "" "   ""#),
            ("javascript", "f(/[/'(]/, a / b / c) // /", "f(\"     \", a / b / c)     "),
        ] {
            assert_eq!(mask(language, code), masked);
        }
    }

    #[test]
    fn words_have_their_offsets_in_any_script() {
        assert_eq!(Vec::from_iter(words(" a_1.b(2")), [(1, "a_1"), (5, "b"), (7, "2")]);
        assert_eq!(Vec::from_iter(words("né → b ")), [(0, "né"), (8, "b")]);
    }

    #[test]
    fn a_bracket_is_closed_by_its_own_partner() {
        assert_eq!(closing_bracket("f(a[1], {}) + (", 1), Some(10));
        assert_eq!(closing_bracket("f(a[1], {}) + (", 14), None);
    }
}
