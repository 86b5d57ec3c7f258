//! Flags files that are programs, or that hide one in an encoding.
//!
//! A flag is only a hint: a determined program can always find an encoding that nobody looks for.

use std::io::Read;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use serde::{Deserialize, Serialize};

/// Only this much of an encoded text is decoded to see what it is.
const HEAD_BYTES: usize = 1024;

/// This many further encodings are looked for inside the first.
const MAX_NESTED_ENCODINGS: u8 = 2;

/// Only this many gzip streams are opened in one file, because each costs far more than the few bytes that start one.
const MAX_GZIP_STREAMS: u8 = 16;

/// A shorter run of base64 or hex cannot hold `#!/bin/sh`.
const MIN_ENCODED_LENGTH: usize = 12;

/// A line of base64 or hex that is at least this long may have been wrapped by its encoder.
const MIN_WRAPPED_LINE: usize = 60;

/// These are the first bytes of ELF, Mach-O, Java, WebAssembly and Dalvik programs.
const EXECUTABLE_MAGIC: [&[u8]; 6] =
    [b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xce\xfa\xed\xfe", b"\xca\xfe\xba\xbe", b"\0asm", b"dex\n0"];
const SCRIPT_EXTENSIONS: [&str; 14] =
    ["sh", "bash", "py", "js", "mjs", "cjs", "pl", "rb", "php", "ps1", "bat", "cmd", "vbs", "command"];

/// A flag says why a file deserves care.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = Flag)]
pub enum FileFlag {
    Executable,
    Script,
    EncodedExecutable,
    EncodedScript,
}

/// Returns the flags that a file earns by its content or by its extension.
pub fn of_file(path: &str, content: &[u8]) -> Vec<FileFlag> {
    let mut flags = of_content(content);
    let extension = path.rsplit_once('.').map(|(_, extension)| extension.to_ascii_lowercase());
    if extension.is_some_and(|extension| SCRIPT_EXTENSIONS.contains(&extension.as_str()))
        && !flags.contains(&FileFlag::Script)
    {
        flags.insert(0, FileFlag::Script);
    }
    flags
}

/// Returns the flags that a file's content earns, whatever its name.
pub(super) fn of_content(content: &[u8]) -> Vec<FileFlag> {
    let flags = program_kind(content).into_iter().collect();
    let mut search = EncodedSearch { flags, gzip_streams_left: MAX_GZIP_STREAMS };
    search.search(content, MAX_NESTED_ENCODINGS);
    search.flags.sort_unstable();
    search.flags
}

/// Says whether bytes that start with `head` are an executable, a script, or neither.
fn program_kind(head: &[u8]) -> Option<FileFlag> {
    let is_windows =
        head.starts_with(b"MZ") && head.get(2..4).is_some_and(|size| size[1] <= 2) && head.len() >= 64;
    if is_windows || EXECUTABLE_MAGIC.iter().any(|magic| head.starts_with(magic) && head.len() >= 8) {
        return Some(FileFlag::Executable);
    }
    let interpreter = head
        .strip_prefix(b"\xef\xbb\xbf")
        .unwrap_or(head)
        .strip_prefix(b"#!")?
        .trim_ascii_start()
        .strip_prefix(b"/")?;
    interpreter.get(..3)?.iter().all(u8::is_ascii_alphanumeric).then_some(FileFlag::Script)
}

/// An `EncodedSearch` looks through one file for programs in gzip, base64 or hex.
struct EncodedSearch {
    flags: Vec<FileFlag>,
    gzip_streams_left: u8,
}

impl EncodedSearch {
    /// Decodes the start of everything in `content` that looks encoded, and inspects it.
    fn search(&mut self, content: &[u8], depth_left: u8) {
        if content.starts_with(b"\x1f\x8b") && self.gzip_streams_left > 0 {
            self.gzip_streams_left -= 1;
            let mut head = Vec::new();
            // A stream that is cut short still shows how it starts.
            let _ = flate2::read::GzDecoder::new(content).take(HEAD_BYTES as u64).read_to_end(&mut head);
            self.inspect(&head, depth_left);
        }
        let mut rest = content;
        while let Some(start) = rest.iter().position(is_base64_digit) {
            rest = &rest[start..];
            let mut length = rest.iter().position(|byte| !is_base64_digit(byte)).unwrap_or(rest.len());
            if length >= MIN_ENCODED_LENGTH {
                self.decode_and_inspect(rest, depth_left);
            }
            if length >= MIN_WRAPPED_LINE {
                // The lines that follow a long line only continue it.
                let is_end = |byte: &u8| !is_base64_digit(byte) && !is_line_break(byte);
                length = rest.iter().position(is_end).unwrap_or(rest.len());
            }
            rest = &rest[length..];
        }
    }

    /// Decodes the digits at the start of `text`, across line breaks, both as hex and as base64.
    fn decode_and_inspect(&mut self, text: &[u8], depth_left: u8) {
        let head = text.iter().copied().take(HEAD_BYTES);
        let digits: Vec<u8> = head.filter(|byte| !is_line_break(byte)).take_while(is_base64_digit).collect();
        if let Ok(decoded) = hex::decode(&digits[..digits.len() / 2 * 2]) {
            self.inspect(&decoded, depth_left);
        }
        if let Ok(decoded) = STANDARD_NO_PAD.decode(&digits[..digits.len() / 4 * 4]) {
            self.inspect(&decoded, depth_left);
        }
    }

    /// Flags `decoded` if it is a program, and searches it for further encodings.
    fn inspect(&mut self, decoded: &[u8], depth_left: u8) {
        if let Some(kind) = program_kind(decoded) {
            let flag =
                if kind == FileFlag::Script { FileFlag::EncodedScript } else { FileFlag::EncodedExecutable };
            if !self.flags.contains(&flag) {
                self.flags.push(flag);
            }
        }
        if depth_left > 0 {
            self.search(decoded, depth_left - 1);
        }
    }
}

fn is_base64_digit(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || b"+/".contains(byte)
}

fn is_line_break(byte: &u8) -> bool {
    b"\r\n".contains(byte)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use base64::engine::general_purpose::STANDARD;

    use super::*;

    const ELF: &[u8] = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0\x02\0\x3e\0";
    const SCRIPT: &[u8] = b"#!/bin/sh\necho hello\n";

    fn gzip(bytes: &[u8]) -> Vec<u8> {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
        encoder.write_all(bytes).unwrap();
        encoder.finish().unwrap()
    }

    #[test]
    fn programs_are_found_plain_and_encoded() {
        for (content, plain, encoded) in [
            (ELF, FileFlag::Executable, FileFlag::EncodedExecutable),
            (SCRIPT, FileFlag::Script, FileFlag::EncodedScript),
        ] {
            assert_eq!(of_content(content), [plain]);
            for text in [
                STANDARD.encode(content),
                hex::encode(content),
                STANDARD.encode(gzip(content)),
                STANDARD.encode(hex::encode(content)),
            ] {
                assert_eq!(of_content(format!("{{\"data\": \"{text}\"}}").as_bytes()), [encoded], "{text}");
            }
            assert_eq!(of_content(&gzip(content)), [encoded]);
        }
    }

    #[test]
    fn ordinary_data_is_not_flagged() {
        let picture = STANDARD.encode([b"\x89PNG\r\n\x1a\n", &[7; 300][..]].concat());
        for text in ["", "MZ,Mozambique\n", "#! note", "a,b\n1,2\n", &picture, &hex::encode([9; 32])] {
            assert_eq!(of_file("data.txt", text.as_bytes()), [], "{text}");
        }
    }

    #[test]
    fn a_scripts_name_is_enough() {
        assert_eq!(of_file("out/Run.BAT", b"echo"), [FileFlag::Script]);
    }
}
