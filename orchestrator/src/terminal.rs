//! Making a guest's output safe for a terminal, which would otherwise let it set the clipboard or the
//! title, type into the shell, or rewrite what came before.
//!
//! Colours and the redrawing of the current line pass. Every other control is shown as a symbol.

use std::fmt::Write;

use flashpan_server::text::whole_characters;

const ESCAPE: char = '\x1b';
const MAX_PARAMETERS: usize = 64;

#[derive(Debug, Default)]
pub struct Neutraliser {
    /// The start of a character or of a sequence.
    held: Vec<u8>,
    is_coloured: bool,
}

impl Neutraliser {
    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.held.extend_from_slice(bytes);
        let unfinished = self.held.split_off(whole_characters(&self.held));
        let text = String::from_utf8_lossy(&std::mem::take(&mut self.held)).into_owned();
        let (mut safe, mut rest) = (String::new(), text.as_str());
        while let Some((before, after)) = rest.split_once(ESCAPE) {
            show(before, &mut safe);
            let parameters = after.strip_prefix('[').map(|inner| {
                inner.len() - inner.trim_start_matches(|c: char| c.is_ascii_digit() || c == ';').len()
            });
            let sequence =
                parameters.filter(|&length| length <= MAX_PARAMETERS).map(|length| after.get(..length + 2));
            if after.is_empty() || (sequence == Some(None) && after.is_ascii()) {
                self.held = format!("{ESCAPE}{after}").into_bytes();
                rest = "";
            } else if let Some(sequence) = sequence.flatten().filter(|sequence| is_harmless(sequence)) {
                self.is_coloured |= sequence.ends_with('m');
                safe.extend([ESCAPE].into_iter().chain(sequence.chars()));
                rest = &after[sequence.len()..];
            } else {
                show("\x1b", &mut safe);
                rest = after;
            }
        }
        show(rest, &mut safe);
        self.held.extend(unfinished);
        safe
    }

    /// What is left, and then the terminal's own colours again.
    pub fn finish(self) -> String {
        let mut safe = String::new();
        show(&String::from_utf8_lossy(&self.held), &mut safe);
        safe + if self.is_coloured { "\x1b[0m" } else { "" }
    }
}

/// `sequence` runs from `[` to its final letter.
fn is_harmless(sequence: &str) -> bool {
    if let Some(parameters) = sequence[1..].strip_suffix('m') {
        // 8 conceals text, except as part of a colour.
        let mut numbers = parameters.split(';').map(|number| number.trim_start_matches('0'));
        while let Some(number) = numbers.next() {
            match number {
                "8" => return false,
                "38" | "48" | "58" => {
                    let further = if numbers.next() == Some("2") { 2 } else { 0 };
                    numbers.nth(further);
                }
                _ => {}
            }
        }
        return true;
    }
    sequence.ends_with(['K', 'G', 'C', 'D'])
}

fn show(text: &str, safe: &mut String) {
    for c in text.chars() {
        match c {
            '\n' | '\r' | '\t' | '\x08' => safe.push(c),
            '\0'..' ' => safe.extend(char::from_u32(0x2400 + u32::from(c))),
            // Writing to a string cannot fail.
            '\x7f'..='\u{9f}' | '\u{202d}' | '\u{202e}' => drop(write!(safe, "<U+{:04X}>", u32::from(c))),
            _ => safe.push(c),
        }
    }
}

/// A guest's text within one of Flashpan's own lines.
pub fn one_line(text: &str) -> String {
    let mut safe = String::new();
    show(&text.replace(['\n', '\r', '\x08'], " "), &mut safe);
    safe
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
