//! The checks of `policy.validate`, which is for a caller who passes on input that nobody has read.

use super::error::{InvalidRequest, quote};
use super::flags::{self, FileFlag};

/// A variable whose name starts with one of these makes a loader or an interpreter run code that is not the request's.
const CODE_LOADING_VARIABLES: [&str; 10] = [
    "LD_",
    "BASH_ENV",
    "BASH_FUNC_",
    "NODE_OPTIONS",
    "NODE_PATH",
    "PYTHONPATH",
    "PYTHONHOME",
    "PYTHONSTARTUP",
    "PYTHONUSERBASE",
    "GCONV_PATH",
];

/// Says whether a reader would not see this character, or whether it changes how its neighbours look.
///
/// Joiners do not count, because several scripts and emoji need them.
pub fn is_hidden(c: char) -> bool {
    (c.is_control() && !matches!(c, '\t' | '\n' | '\r'))
        || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2060}'..='\u{2069}' | '\u{200e}' | '\u{200f}' | '\u{61c}')
        || matches!(c, '\u{ad}' | '\u{200b}' | '\u{feff}' | '\u{e0000}'..='\u{e007f}')
}

fn refuse(problem: String) -> Result<(), InvalidRequest> {
    Err(InvalidRequest::new(
        "invalid_input",
        format!("{problem}, which input validation refuses; remove it, or set `policy.validate` to false"),
    ))
}

/// Refuses bytes that are not UTF-8 or that have a hidden character, other than a leading byte-order mark.
pub(super) fn check_text(field: &str, bytes: &[u8]) -> Result<(), InvalidRequest> {
    let Ok(text) = str::from_utf8(bytes) else {
        return refuse(format!("{field} has bytes that are not UTF-8"));
    };
    let Some((offset, c)) =
        text.char_indices().find(|&(offset, c)| is_hidden(c) && (offset, c) != (0, '\u{feff}'))
    else {
        return Ok(());
    };
    let line = text[..offset].matches('\n').count() + 1;
    refuse(format!("{field} has the hidden character U+{:04X} on line {line}", u32::from(c)))
}

/// Refuses an environment variable that loads other code or has hidden text.
pub(super) fn check_variable(name: &str, value: &str) -> Result<(), InvalidRequest> {
    if CODE_LOADING_VARIABLES.iter().any(|prefix| name.starts_with(prefix)) {
        return refuse(format!("`env` has {}, a variable that loads other code", quote(name)));
    }
    check_text("`env`", format!("{name}={value}").as_bytes())
}

/// Refuses a file that is an executable, holds an encoded program, or has hidden text. Other binary data is allowed.
pub(super) fn check_file(path: &str, content: &[u8]) -> Result<(), InvalidRequest> {
    check_text("a path in `files`", path.as_bytes())?;
    match flags::of_content(content).first() {
        Some(flag) if *flag != FileFlag::Script => {
            refuse(format!("the file {} is or holds a program", quote(path)))
        }
        _ if str::from_utf8(content).is_ok() => check_text(&format!("the file {}", quote(path)), content),
        _ => Ok(()),
    }
}
