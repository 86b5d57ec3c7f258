//! Letting a guest draw on the whole screen, and do nothing else to the terminal.
//!
//! Control strings (OSC, DCS, APC, PM, SOS) reach the clipboard, the title, files and key bindings, so all are
//! dropped. Other sequences pass whole if they are listed here, so the terminal never sees half of one.

use std::collections::BTreeMap;
use std::fmt::Write;

use flashpan_server::text::whole_characters;

const ESCAPE: char = '\x1b';
const MAX_SEQUENCE: usize = 128;

/// The cursor, wrapping, the keypad, the mouse, focus, the other screen, pasting and synchronised drawing.
const MODES: [u16; 21] =
    [1, 5, 6, 7, 12, 25, 47, 66, 69, 1000, 1002, 1003, 1004, 1005, 1006, 1015, 1047, 1048, 1049, 2004, 2026];
const MODES_USUALLY_SET: [u16; 2] = [7, 25];

/// Colours, character set, insertion, keypad and scrolling region; the last moves the cursor, so that is saved.
const PLAIN: &str = "\x1b[0m\x1b(B\x0f\x1b[4l\x1b>\x1b7\x1b[r\x1b8";

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
enum State {
    #[default]
    Text,
    Escape,
    Csi,
    ControlString,
}

#[derive(Debug, Default)]
pub struct Screen {
    /// The start of a character.
    held: Vec<u8>,
    state: State,
    /// What has followed the escape, or its `[`.
    sequence: String,
    modes: BTreeMap<u16, bool>,
    has_shaped_cursor: bool,
}

impl Screen {
    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.held.extend_from_slice(bytes);
        let unfinished = self.held.split_off(whole_characters(&self.held));
        let (whole, mut safe) = (std::mem::replace(&mut self.held, unfinished), String::new());
        for c in String::from_utf8_lossy(&whole).chars() {
            self.state = self.step(c, &mut safe);
        }
        safe
    }

    /// Undoes what the guest left set.
    pub fn finish(self) -> String {
        let mut undo = String::new();
        for (mode, is_set) in self.modes {
            if is_set != MODES_USUALLY_SET.contains(&mode) {
                // Writing to a string cannot fail.
                let _ = write!(undo, "\x1b[?{mode}{}", if is_set { 'l' } else { 'h' });
            }
        }
        undo + PLAIN + if self.has_shaped_cursor { "\x1b[0 q" } else { "" }
    }

    fn step(&mut self, c: char, safe: &mut String) -> State {
        match (self.state, c) {
            (_, ESCAPE) => {
                self.sequence.clear();
                return State::Escape;
            }
            (_, '\x18' | '\x1a') | (State::ControlString, '\x07' | '\u{9c}') => return State::Text,
            (State::ControlString, _) => {}
            (_, '\x07'..='\x0f') => safe.push(c),
            (_, c) if c.is_control() => {}
            (State::Text, _) => safe.push(c),
            (State::Escape, '[') if self.sequence.is_empty() => return State::Csi,
            // `k` starts a title in screen and tmux.
            (State::Escape, ']' | 'P' | '_' | '^' | 'X' | 'k') if self.sequence.is_empty() => {
                return State::ControlString;
            }
            (State::Escape, ' '..='/') | (State::Csi, ' '..='?') => {
                self.sequence.extend((self.sequence.len() < MAX_SEQUENCE).then_some(c));
            }
            (State::Escape, _) => {
                if let ("", '7' | '8' | 'D' | 'E' | 'H' | 'M' | 'c' | '=' | '>') | ("(" | ")", '0' | 'B') =
                    (self.sequence.as_str(), c)
                {
                    safe.extend([ESCAPE].into_iter().chain(self.sequence.chars()).chain([c]));
                }
                return State::Text;
            }
            (State::Csi, _) => {
                if self.sequence.len() < MAX_SEQUENCE {
                    self.pass_csi(c, safe);
                }
                return State::Text;
            }
        }
        self.state
    }

    fn pass_csi(&mut self, last: char, safe: &mut String) {
        let rest = self.sequence.trim_start_matches(['<', '=', '>', '?']);
        let marker = &self.sequence[..self.sequence.len() - rest.len()];
        let suffix = rest.trim_start_matches(|c: char| c.is_ascii_digit() || c == ';' || c == ':');
        let numbers = &rest[..rest.len() - suffix.len()];
        let passes = match (marker, suffix, last) {
            ("?", "", 'h' | 'l') => {
                for mode in numbers.split(';').filter_map(|mode| mode.parse().ok()) {
                    if MODES.contains(&mode) {
                        self.modes.insert(mode, last == 'h');
                        let _ = write!(safe, "\x1b[?{mode}{last}");
                    }
                }
                false
            }
            ("", "", 'h' | 'l') => numbers == "4",
            // Programs wait for these answers, which hold only numbers: the cursor's place, the terminal's kind.
            ("", "", 'n') => matches!(numbers, "5" | "6"),
            ("" | ">", "", 'c') => matches!(numbers, "" | "0"),
            ("", " ", 'q') => {
                self.has_shaped_cursor = true;
                true
            }
            ("", "!", 'p') => true,
            ("", "", _) => "@ABCDEFGHIJKLMPSTXZ`abdefgmrsu".contains(last),
            _ => false,
        };
        if passes {
            let _ = write!(safe, "\x1b[{}{last}", self.sequence);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_shown(text: &[u8], expected: &str) {
        for step in 1..=text.len() {
            let mut screen = Screen::default();
            let shown: String = text.chunks(step).map(|piece| screen.push(piece)).collect();
            assert_eq!(shown, expected, "{} in pieces of {step}", text.escape_ascii());
        }
    }

    #[test]
    fn drawing_passes_however_it_is_cut() {
        let text = "\x1b[?1049h\x1b[2J\x1b[3;4H\x1b[38:5:9mあ\x1b(0q\x1b(B\x1b7\x1b[2;9r\x1bM\x1b[6n\x1b[2 q\r\n\x07";
        assert_shown(text.as_bytes(), text);
    }

    #[test]
    fn what_reaches_beyond_the_screen_is_dropped() {
        let long = format!("\x1b[{}m", "1;".repeat(MAX_SEQUENCE));
        for text in [
            "\x1b]52;c;aGk=\x07",
            "\x1b]0;title\x1b\\",
            "\x1b\0]52;c;?\u{9c}",
            "\x1bPtmux;\x1b\x1b]52;c;aGk=\x07\x1b\\",
            "\x1b_Gf=100;AAAA\x1b\\",
            "\x1b^private\x18",
            "\x1bktitle\x1b\\",
            "\x1b[21t",
            "\x1b[5i",
            "\x1b[1;1;1;1;9;9*y",
            "\x1b[>4;2m",
            "\x1b[?5522h",
            "\x1b[2h",
            "\x1b%@",
            "\x1b G",
            "\x05",
            "\u{9d}",
            &long,
        ] {
            assert_shown(format!("a{text}b").as_bytes(), "ab");
        }
        assert_shown(b"\x9d52", "\u{fffd}52");
    }

    #[test]
    fn only_the_modes_left_changed_are_undone() {
        let mut screen = Screen::default();
        screen.push(b"\x1b[?1049;1000h\x1b[?25l\x1b[?1049l\x1b]52;");
        assert_eq!(screen.finish(), format!("\x1b[?25h\x1b[?1000l{PLAIN}"));
    }
}
