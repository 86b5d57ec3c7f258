//! Input validation, for a caller who passes on text that it has not read.

use super::{InvalidRequest, quote};

/// These have a loader or an interpreter run code that is not the request's.
const LOADING: [&str; 10] = [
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

/// A character that a reader would not see, or that changes how its neighbours look. Joiners are not
/// among them, since several scripts and emoji need those.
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

pub fn text(field: &str, bytes: &[u8]) -> Result<(), InvalidRequest> {
    let Ok(text) = str::from_utf8(bytes) else {
        return refuse(format!("{field} has bytes that are not UTF-8"));
    };
    let Some((place, c)) =
        text.char_indices().find(|&(place, c)| is_hidden(c) && (place, c) != (0, '\u{feff}'))
    else {
        return Ok(());
    };
    let line = text[..place].matches('\n').count() + 1;
    refuse(format!("{field} has the hidden character U+{:04X} on line {line}", u32::from(c)))
}

pub fn variable(name: &str, value: &str) -> Result<(), InvalidRequest> {
    if LOADING.iter().any(|prefix| name.starts_with(prefix)) {
        return refuse(format!("`env` has {}, a variable that loads other code", quote(name)));
    }
    text("`env`", format!("{name}={value}").as_bytes())
}

/// Data may be binary, but not a program.
pub fn file(path: &str, content: &[u8]) -> Result<(), InvalidRequest> {
    text("a path in `files`", path.as_bytes())?;
    match super::flags::of(content).first() {
        Some(flag) if *flag != super::Flag::Script => {
            refuse(format!("the file {} is or holds a program", quote(path)))
        }
        _ if str::from_utf8(content).is_ok() => text(&format!("the file {}", quote(path)), content),
        _ => Ok(()),
    }
}
