//! Telling a file that is a program, or hides one, from one that is data. It is a hint: a determined
//! program can always find an encoding that nobody looks for.

use std::io::Read;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use serde::{Deserialize, Serialize};

/// How much is decoded to see what something is, and how many encodings deep.
const HEAD: usize = 1024;
const DEPTH: u8 = 2;

/// How many are opened in one file. Each costs far more than the few bytes that can start one.
const GZIP_STREAMS: u8 = 16;

/// A shorter run of base64 or hex cannot hold `#!/bin/sh`.
const SHORTEST: usize = 12;

const MAGIC: [&[u8]; 6] =
    [b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xce\xfa\xed\xfe", b"\xca\xfe\xba\xbe", b"\0asm", b"dex\n0"];
const SCRIPT_ENDINGS: [&str; 14] =
    ["sh", "bash", "py", "js", "mjs", "cjs", "pl", "rb", "php", "ps1", "bat", "cmd", "vbs", "command"];

/// Why a file deserves care.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Flag {
    Executable,
    Script,
    EncodedExecutable,
    EncodedScript,
}

/// By its name as well as its content.
pub fn of_file(path: &str, content: &[u8]) -> Vec<Flag> {
    let mut flags = of(content);
    let ending = path.rsplit_once('.').map(|(_, ending)| ending.to_ascii_lowercase());
    if ending.is_some_and(|ending| SCRIPT_ENDINGS.contains(&ending.as_str()))
        && !flags.contains(&Flag::Script)
    {
        flags.insert(0, Flag::Script);
    }
    flags
}

pub fn of(content: &[u8]) -> Vec<Flag> {
    let mut flags: Vec<_> = kind(content).into_iter().collect();
    find_encoded(content, DEPTH, &mut { GZIP_STREAMS }, &mut flags);
    flags.sort_unstable();
    flags
}

fn kind(head: &[u8]) -> Option<Flag> {
    let is_windows =
        head.starts_with(b"MZ") && head.get(2..4).is_some_and(|size| size[1] <= 2) && head.len() >= 64;
    if is_windows || MAGIC.iter().any(|magic| head.starts_with(magic) && head.len() >= 8) {
        return Some(Flag::Executable);
    }
    let interpreter = head
        .strip_prefix(b"\xef\xbb\xbf")
        .unwrap_or(head)
        .strip_prefix(b"#!")?
        .trim_ascii_start()
        .strip_prefix(b"/")?;
    interpreter.get(..3)?.iter().all(u8::is_ascii_alphanumeric).then_some(Flag::Script)
}

fn find_encoded(content: &[u8], depth: u8, streams: &mut u8, flags: &mut Vec<Flag>) {
    let is_gzip = content.starts_with(b"\x1f\x8b") && *streams > 0;
    *streams -= u8::from(is_gzip);
    let mut look = |decoded: &[u8]| {
        let flag = kind(decoded)
            .map(|flag| if flag == Flag::Script { Flag::EncodedScript } else { Flag::EncodedExecutable });
        flags.extend(flag.filter(|flag| !flags.contains(flag)));
        if depth > 0 {
            find_encoded(decoded, depth - 1, streams, flags);
        }
    };
    if is_gzip {
        let mut head = Vec::new();
        // A stream that is cut short still shows how it starts.
        let _ = flate2::read::GzDecoder::new(content).take(HEAD as u64).read_to_end(&mut head);
        look(&head);
    }
    let is_digit = |byte: &u8| byte.is_ascii_alphanumeric() || b"+/".contains(byte);
    let mut rest = content;
    while let Some(start) = rest.iter().position(is_digit) {
        rest = &rest[start..];
        let length = rest.iter().position(|byte| !is_digit(byte)).unwrap_or(rest.len());
        if length >= SHORTEST {
            // Encoders wrap their lines.
            let digits = rest
                .iter()
                .take(HEAD)
                .filter(|byte| !b"\r\n".contains(byte))
                .take_while(|byte| is_digit(byte));
            let digits: Vec<u8> = digits.copied().collect();
            hex::decode(&digits[..digits.len() & !1]).iter().for_each(|decoded| look(decoded));
            STANDARD_NO_PAD.decode(&digits[..digits.len() & !3]).iter().for_each(|decoded| look(decoded));
        }
        // The lines that follow a long one only continue it.
        let is_wrapped = |byte: &u8| is_digit(byte) || b"\r\n".contains(byte);
        let block = if length >= 60 {
            rest.iter().position(|byte| !is_wrapped(byte)).unwrap_or(rest.len())
        } else {
            length
        };
        rest = &rest[block..];
    }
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
        for (content, plain, encoded) in
            [(ELF, Flag::Executable, Flag::EncodedExecutable), (SCRIPT, Flag::Script, Flag::EncodedScript)]
        {
            assert_eq!(of(content), [plain]);
            for text in [
                STANDARD.encode(content),
                hex::encode(content),
                STANDARD.encode(gzip(content)),
                STANDARD.encode(hex::encode(content)),
            ] {
                assert_eq!(of(format!("{{\"data\": \"{text}\"}}").as_bytes()), [encoded], "{text}");
            }
            assert_eq!(of(&gzip(content)), [encoded]);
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
        assert_eq!(of_file("out/Run.BAT", b"echo"), [Flag::Script]);
    }
}
