//! Making a guest's output safe for a terminal, which would otherwise let the guest set the clipboard or the
//! title, type into the shell, or rewrite what came before.
//!
//! Colours and the redrawing of the current line pass. Every other control is shown as a symbol, followed by the
//! rest of its sequence as plain text. That needs the sequence's own bytes, which `vte` does not keep.

use std::fmt::Write;

use super::utf8::Utf8Decoder;

const ESCAPE: char = '\x1b';
const MAX_PARAMETER_BYTES: usize = 64;

/// Unicode's pictures of the C0 controls, such as ␛, start here.
const CONTROL_PICTURES: u32 = 0x2400;

/// A `Neutraliser` filters one stream of a guest's output.
#[derive(Debug, Default)]
pub struct Neutraliser {
    decoder: Utf8Decoder,
    /// The start of a sequence that the next piece may complete.
    incomplete: String,
    has_set_colours: bool,
}

/// An `EscapeKind` says what the text after an ESC is.
enum EscapeKind<'a> {
    /// A sequence that may pass, from its `[` to its final letter.
    Harmless(&'a str),
    /// More text could still make a harmless sequence.
    Incomplete,
    Other,
}

impl Neutraliser {
    /// Takes the next piece of output, and returns what is safe to print now.
    pub fn push(&mut self, bytes: &[u8]) -> String {
        let text = std::mem::take(&mut self.incomplete) + &self.decoder.push(bytes);
        let mut safe = String::new();
        let mut rest = text.as_str();
        while let Some((before, after)) = rest.split_once(ESCAPE) {
            push_visible(before, &mut safe);
            rest = match classify(after) {
                EscapeKind::Harmless(sequence) => {
                    self.has_set_colours |= sequence.ends_with('m');
                    safe.push(ESCAPE);
                    safe.push_str(sequence);
                    &after[sequence.len()..]
                }
                EscapeKind::Incomplete => {
                    self.incomplete = format!("{ESCAPE}{after}");
                    ""
                }
                EscapeKind::Other => {
                    push_visible("\x1b", &mut safe);
                    after
                }
            };
        }
        push_visible(rest, &mut safe);
        safe
    }

    /// Returns what was held back, and then the sequence that restores the terminal's own colours.
    pub fn finish(self) -> String {
        let mut safe = String::new();
        push_visible(&(self.incomplete + &self.decoder.finish()), &mut safe);
        if self.has_set_colours {
            safe.push_str("\x1b[0m");
        }
        safe
    }
}

/// Returns a guest's text in a form that is safe within one of Flashpan's own lines.
pub fn one_line(text: &str) -> String {
    let mut safe = String::new();
    push_visible(&text.replace(['\n', '\r', '\x08'], " "), &mut safe);
    safe
}

fn classify(after_escape: &str) -> EscapeKind<'_> {
    let Some(after_bracket) = after_escape.strip_prefix('[') else {
        return if after_escape.is_empty() { EscapeKind::Incomplete } else { EscapeKind::Other };
    };
    let after_parameters = after_bracket.trim_start_matches(|c: char| c.is_ascii_digit() || c == ';');
    let parameters = &after_bracket[..after_bracket.len() - after_parameters.len()];
    if parameters.len() > MAX_PARAMETER_BYTES {
        return EscapeKind::Other;
    }
    let is_harmless = match after_parameters.chars().next() {
        None => return EscapeKind::Incomplete,
        Some('m') => !conceals_text(parameters),
        // These erase the current line, or move within it.
        Some(action) => matches!(action, 'K' | 'G' | 'C' | 'D'),
    };
    if is_harmless { EscapeKind::Harmless(&after_escape[..parameters.len() + 2]) } else { EscapeKind::Other }
}

/// Returns whether the parameters of a colour sequence include 8, "conceal", other than as part of a colour.
fn conceals_text(parameters: &str) -> bool {
    let mut numbers = parameters.split(';').map(|number| number.trim_start_matches('0'));
    while let Some(number) = numbers.next() {
        match number {
            "8" => return true,
            // A colour follows: 2 and then red, green and blue, or 5 and then an index.
            "38" | "48" | "58" => {
                let components = if numbers.next() == Some("2") { 3 } else { 1 };
                numbers.nth(components - 1);
            }
            _ => {}
        }
    }
    false
}

/// Appends `text` to `safe`, with a visible symbol for each control that does more than lay text out.
fn push_visible(text: &str, safe: &mut String) {
    for c in text.chars() {
        match c {
            '\n' | '\r' | '\t' | '\x08' => safe.push(c),
            '\0'..' ' => safe.extend(char::from_u32(CONTROL_PICTURES + u32::from(c))),
            '\x7f'..='\u{9f}' | '\u{202d}' | '\u{202e}' => {
                // Writing to a string cannot fail.
                let _ = write!(safe, "<U+{:04X}>", u32::from(c));
            }
            _ => safe.push(c),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn neutralised(text: &[u8], step: usize) -> String {
        let mut neutraliser = Neutraliser::default();
        text.chunks(step).map(|piece| neutraliser.push(piece)).collect::<String>() + &neutraliser.finish()
    }

    #[test]
    fn colours_and_progress_bars_pass_however_they_are_cut() {
        let text = "\x1b[1;38;5;8mあ\x1b[38;2;8;8;8m\x1b[m\r\x1b[2K50%\x08\n";
        for step in 1..text.len() {
            assert_eq!(neutralised(text.as_bytes(), step), format!("{text}\x1b[0m"));
        }
    }

    #[test]
    fn nothing_else_reaches_the_terminal_however_it_is_cut() {
        let sequences = [
            "\x1b]52;c;aGk=\x07",
            "\x1b]0;title\x1b\\",
            "\x1b]8;;http://a.test\x07",
            "\x1bP$q\x1b\\",
            "\x1b[6n",
            "\x1b[21t",
            "\x1b[2J",
            "\x1b[1A",
            "\x1b[?1049h",
            "\x1b[>4;2m",
            "\x1b[0;08m",
            "\x1bc",
            "\x1b(0",
            "\x0e",
            "\x05",
            "\u{9b}2J",
            "\u{9d}52;",
            "\x1b[1",
            "\x1b[é",
        ];
        for (text, step) in sequences.iter().flat_map(|text| (1..=text.len()).map(move |step| (text, step))) {
            let shown = neutralised(text.as_bytes(), step);
            assert!(!shown.is_empty() && !shown.contains(char::is_control), "{text:?} became {shown:?}");
        }
        assert_eq!(neutralised(b"\x9b2J", 1), "\u{fffd}2J");
    }
}
