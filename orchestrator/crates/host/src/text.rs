//! Reading text that comes from a user's file or from another program.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

const MAX_LINE_CHARS: usize = 300;

/// Reads a UTF-8 file of at most `max_mib`. It drops a byte-order mark, which Bash would take for part of a command.
pub fn read_text(path: &Path, max_mib: u64) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take((max_mib << 20) + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= max_mib << 20, "it exceeds the limit of {max_mib} MiB");
    let text = String::from_utf8(bytes).ok().context("it is not UTF-8; save it in that encoding")?;
    Ok(text.strip_prefix('\u{feff}').map(str::to_owned).unwrap_or(text))
}

/// Returns the last `count` lines of another program's output, made safe to show on a terminal.
pub fn last_lines(output: &[u8], count: usize) -> String {
    let text = String::from_utf8_lossy(output);
    let lines: Vec<_> = text.lines().map(str::trim_end).filter(|line| !line.is_empty()).collect();
    let last = &lines[lines.len().saturating_sub(count)..];
    last.iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n")
}

fn printable(line: &str) -> String {
    line.chars().take(MAX_LINE_CHARS).map(|c| if c.is_control() { ' ' } else { c }).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn last_lines_carry_no_terminal_escapes() {
        assert_eq!(super::last_lines(b"old\none\r\n\n\x1b[2Jtwo\x07\n", 2), "one\n [2Jtwo ");
    }
}
