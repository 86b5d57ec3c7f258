//! Letting a guest draw on the whole screen, and do nothing else to the terminal.
//!
//! Control strings (OSC, DCS, APC, PM, SOS) reach the clipboard, the title, files and key bindings, so all are
//! dropped. Any other sequence passes only if it is listed here. It is written out anew from what `vte` parsed, so
//! the terminal never sees half of a sequence, nor reads one differently.

use std::collections::BTreeMap;
use std::fmt::Write;

use vte::{Params, Parser, Perform};

use super::utf8::Utf8Decoder;

const BELL: u8 = 0x07;
const SHIFT_IN: u8 = 0x0f;
const CANCEL: u8 = 0x18;
const SUBSTITUTE: u8 = 0x1a;
const STRING_TERMINATOR: char = '\u{9c}';

/// A guest may set these private modes: for the cursor, wrapping, the keypad, the mouse, focus, the alternate
/// screen, pasting and synchronised drawing.
const ALLOWED_MODES: [u16; 21] =
    [1, 5, 6, 7, 12, 25, 47, 66, 69, 1000, 1002, 1003, 1004, 1005, 1006, 1015, 1047, 1048, 1049, 2004, 2026];
const MODES_SET_BY_DEFAULT: [u16; 2] = [7, 25];

/// These are the final characters of the sequences that move the cursor, edit, scroll and set colours.
const DRAWING_ACTIONS: &str = "@ABCDEFGHIJKLMPSTXZ`abdefgmrsu";

/// This resets the colours, the character set, insertion, the keypad and the scrolling region. The last moves the
/// cursor, which is therefore saved and restored.
const RESET: &str = "\x1b[0m\x1b(B\x0f\x1b[4l\x1b>\x1b7\x1b[r\x1b8";
const RESET_CURSOR_SHAPE: &str = "\x1b[0 q";

/// A `ScreenFilter` stands between a guest's terminal and the user's.
#[derive(Default)]
pub struct ScreenFilter {
    decoder: Utf8Decoder,
    /// Without its `std` feature, the parser holds at most 1 KiB of a control string.
    parser: Parser,
    allowed: AllowedOutput,
}

impl ScreenFilter {
    /// Takes the next piece of output, and returns what is safe to print now.
    pub fn push(&mut self, bytes: &[u8]) -> String {
        // `vte` knows only the 7-bit terminator of a control string, but CAN ends a string too.
        let text = self.decoder.push(bytes).replace(STRING_TERMINATOR, "\x18");
        self.parser.advance(&mut self.allowed, text.as_bytes());
        std::mem::take(&mut self.allowed.text)
    }

    /// Returns the sequences that undo what the guest left set.
    pub fn finish(self) -> String {
        let mut undo = String::new();
        for (mode, is_set) in self.allowed.modes {
            if is_set != MODES_SET_BY_DEFAULT.contains(&mode) {
                // Writing to a string cannot fail.
                let _ = write!(undo, "\x1b[?{mode}{}", if is_set { 'l' } else { 'h' });
            }
        }
        undo.push_str(RESET);
        if self.allowed.has_shaped_cursor {
            undo.push_str(RESET_CURSOR_SHAPE);
        }
        undo
    }
}

/// `AllowedOutput` collects what may pass, and remembers what must be undone at the end.
#[derive(Debug, Default)]
struct AllowedOutput {
    text: String,
    /// For each private mode that the guest changed, this says whether it is set now.
    modes: BTreeMap<u16, bool>,
    has_shaped_cursor: bool,
    /// In screen and tmux, `ESC k` starts a title. `vte` takes the title for text.
    is_in_title: bool,
}

impl Perform for AllowedOutput {
    fn print(&mut self, c: char) {
        if !self.is_in_title && !c.is_control() {
            self.text.push(c);
        }
    }

    fn execute(&mut self, control: u8) {
        if self.is_in_title {
            self.is_in_title = !matches!(control, BELL | CANCEL | SUBSTITUTE);
        } else if (BELL..=SHIFT_IN).contains(&control) {
            self.text.push(control.into());
        }
    }

    fn esc_dispatch(&mut self, intermediates: &[u8], _is_overlong: bool, action: u8) {
        self.is_in_title = intermediates.is_empty() && action == b'k';
        let is_allowed = match intermediates {
            [] => b"78DEHMc=>".contains(&action),
            // These choose between ASCII and the characters for drawing lines.
            [b'(' | b')'] => matches!(action, b'0' | b'B'),
            _ => false,
        };
        if is_allowed {
            self.text.push('\x1b');
            self.text.extend(intermediates.iter().copied().map(char::from));
            self.text.push(action.into());
        }
    }

    fn csi_dispatch(&mut self, params: &Params, intermediates: &[u8], is_overlong: bool, action: char) {
        self.is_in_title = false;
        if is_overlong {
            return;
        }
        let parameters = format_parameters(params);
        // Writing to a string cannot fail.
        let _ = match (intermediates, parameters.as_str(), action) {
            (b"?", _, 'h' | 'l') => self.change_private_modes(params, action),
            // This is insertion mode.
            (b"", "4", 'h' | 'l') => write!(self.text, "\x1b[4{action}"),
            // Programs wait for the answers to these queries, which hold only numbers: the terminal's status, the
            // cursor's place and the terminal's kind.
            (b"", "5" | "6", 'n') | (b"", "", 'c') => write!(self.text, "\x1b[{parameters}{action}"),
            (b">", "", 'c') => write!(self.text, "\x1b[>c"),
            (b" ", shape, 'q') => {
                self.has_shaped_cursor = true;
                write!(self.text, "\x1b[{shape:0>1} q")
            }
            // This is the soft reset.
            (b"!", _, 'p') => write!(self.text, "\x1b[{parameters}!p"),
            (b"", _, _) if DRAWING_ACTIONS.contains(action) => write!(self.text, "\x1b[{parameters}{action}"),
            _ => Ok(()),
        };
    }
}

impl AllowedOutput {
    /// Passes each allowed mode on in a sequence of its own. The action `h` sets a mode, and `l` resets it.
    fn change_private_modes(&mut self, params: &Params, action: char) -> std::fmt::Result {
        for param in params {
            if let &[mode] = param
                && ALLOWED_MODES.contains(&mode)
            {
                self.modes.insert(mode, action == 'h');
                write!(self.text, "\x1b[?{mode}{action}")?;
            }
        }
        Ok(())
    }
}

/// Writes a sequence's parameters out. `vte` reads an omitted parameter as 0, which means the same. A lone 0 is
/// omitted, because terminals know some sequences, such as the one that saves the cursor, only in that form.
fn format_parameters(params: &Params) -> String {
    let mut text = String::new();
    for param in params {
        for (index, number) in param.iter().enumerate() {
            if !text.is_empty() {
                text.push(if index == 0 { ';' } else { ':' });
            }
            // Writing to a string cannot fail.
            let _ = write!(text, "{number}");
        }
    }
    if text == "0" {
        text.clear();
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_shown(text: &[u8], expected: &str) {
        for step in 1..=text.len() {
            let mut screen = ScreenFilter::default();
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
        let long = format!("\x1b[{}m", "1;".repeat(128));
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
        let mut screen = ScreenFilter::default();
        screen.push(b"\x1b[?1049;1000h\x1b[?25l\x1b[?1049l\x1b]52;");
        assert_eq!(screen.finish(), format!("\x1b[?25h\x1b[?1000l{RESET}"));
    }

    #[test]
    fn omitted_parameters_keep_their_meaning() {
        assert_shown(
            b"\x1b[s\x1b[0m\x1b[;5H\x1b[38;5;0m\x1b[0 q",
            "\x1b[s\x1b[m\x1b[0;5H\x1b[38;5;0m\x1b[0 q",
        );
    }

    #[test]
    fn the_parser_cannot_grow_with_a_control_string() {
        // If anything turns on the `std` feature of `vte`, this buffer becomes a `Vec` with no limit.
        assert!(size_of::<Parser>() > 1024);
    }
}
