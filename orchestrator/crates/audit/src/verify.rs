//! Verifies a log or a receipt, with nothing but the public key.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::LazyLock;

use anyhow::{Context, Result, bail, ensure};
use flashpan_host::file_lock::FileLock;
use regex::bytes::Regex;
use serde_json::Value;

use crate::chain::GENESIS_HASH;
use crate::record::{PublicKey, canonical, sha256_hex};
use crate::segments::{self, Segment};

/// An `IntegrityError` says that the log or a receipt was altered, as opposed to being unreadable.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct IntegrityError(String);

/// A `VerifiedRange` holds the numbers of the first and last records that were found intact.
#[derive(Debug, PartialEq, Eq)]
pub struct VerifiedRange {
    pub first: u64,
    pub last: u64,
}

/// Verifies and returns one signed record that is in a file of its own, laid out in any way.
pub fn verify_record(path: &Path, key: &PublicKey) -> Result<Value> {
    let mut bytes = Vec::new();
    let read =
        File::open(path).and_then(|file| file.take(4 * segments::MAX_RECORD_BYTES).read_to_end(&mut bytes));
    read.with_context(|| format!("reading {}", path.display()))?;
    let mut record = serde_json::from_slice(bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes))
        .with_context(|| {
            format!("{} is not one JSON record in UTF-8; for a log, name its directory", path.display())
        })?;
    let repeats = format!("{} was changed: it has a field twice", path.display());
    ensure!(count_fields(&bytes) == count_fields(canonical(&mut record).as_bytes()), IntegrityError(repeats));
    key.verify(&record).map_err(|why| IntegrityError(format!("{} was changed: {why}", path.display())))?;
    Ok(record)
}

/// Counts the fields in valid JSON. A parser keeps only the last of two fields with one name, and a reader may see the
/// first.
fn count_fields(json: &[u8]) -> usize {
    static STRINGS: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#""([^"\\]|\\.)*""#).expect("the pattern is fixed"));
    memchr::memchr_iter(b':', &STRINGS.replace_all(json, b"")).count()
}

/// Verifies the whole log. With a `checkpoint`, it also finds out whether the end was cut off.
pub fn verify_log(dir: &Path, key: &PublicKey, checkpoint: Option<&Value>) -> Result<VerifiedRange> {
    let checkpoint = checkpoint.map(SignedEnd::parse).transpose()?;
    let mut range = VerifiedRange { first: 1, last: 0 };
    let mut last_hash = GENESIS_HASH.to_owned();
    // The log may start as late as the records of pruning say.
    let mut first_kept = 1;
    for line in read_lines(dir)? {
        let LogLine { place, bytes } = line?;
        let expected = range.last + 1;
        let record = verify_line(&bytes, key)
            .map_err(|why| IntegrityError(format!("record {expected} ({place}) was changed: {why}")))?;
        let seq = record["seq"].as_u64().unwrap_or(0);
        if seq > expected {
            check_gap(dir, range.last, seq, &place)?;
            range.first = seq;
        } else {
            ensure!(
                seq == expected,
                IntegrityError(format!(
                    "record {seq} was reordered or repeated: it follows record {} ({place})",
                    range.last
                ))
            );
            ensure!(
                record["prev"] == *last_hash,
                IntegrityError(format!(
                    "record {seq} ({place}) does not follow the one before: one is from another log"
                ))
            );
        }
        range.last = seq;
        last_hash = sha256_hex(bytes.trim_ascii_end());
        if record["kind"] == "prune" {
            first_kept = first_kept.max(record["first_kept"].as_u64().unwrap_or(0));
        }
        ensure!(
            checkpoint.is_none_or(|end| end.seq != seq || end.hash == last_hash),
            IntegrityError(format!(
                "record {seq} ({place}) is not the one in the checkpoint: the log was rewritten"
            ))
        );
    }
    ensure!(
        range.first <= first_kept,
        IntegrityError(format!("record {first_kept} was removed: the log starts at record {}", range.first))
    );
    if let Some(end) = checkpoint {
        end.check_within(&range)?;
    }
    Ok(range)
}

/// A `SignedEnd` is the record that was last in the log when a checkpoint was signed.
#[derive(Clone, Copy)]
struct SignedEnd<'a> {
    seq: u64,
    hash: &'a str,
}

impl SignedEnd<'_> {
    fn parse(checkpoint: &Value) -> Result<SignedEnd<'_>> {
        match (checkpoint["last_seq"].as_u64(), checkpoint["last_hash"].as_str()) {
            (Some(seq), Some(hash)) => Ok(SignedEnd { seq, hash }),
            _ => bail!("that is no checkpoint"),
        }
    }

    /// Fails unless the log still has this record.
    fn check_within(self, range: &VerifiedRange) -> Result<()> {
        let seq = self.seq;
        ensure!(
            seq <= range.last,
            IntegrityError(format!(
                "record {} was removed: the log ends before the checkpoint's record {seq}",
                range.last + 1
            ))
        );
        ensure!(
            seq >= range.first || range.first == 1,
            "the checkpoint's record {seq} has been pruned; use a newer checkpoint"
        );
        Ok(())
    }
}

/// Fails unless the records missing between `last` and `seq` could have been pruned, which only a log's first can be.
fn check_gap(dir: &Path, last: u64, seq: u64, place: &str) -> Result<()> {
    let expected = last + 1;
    let is_elsewhere = read_lines(dir)?.flatten().any(|line| parse(&line.bytes)["seq"] == expected);
    ensure!(
        !is_elsewhere,
        IntegrityError(format!("record {expected} was reordered: record {seq} is in its place ({place})"))
    );
    ensure!(
        last == 0,
        IntegrityError(format!(
            "record {expected} was removed: record {seq} follows record {last} ({place})"
        ))
    );
    Ok(())
}

fn parse(line: &[u8]) -> Value {
    serde_json::from_slice(line).unwrap_or_default()
}

/// Returns the record on a line of the log, if the line is exactly what Flashpan wrote and signed.
fn verify_line(line: &[u8], key: &PublicKey) -> Result<Value> {
    let line = line.strip_suffix(b"\n").context("it is cut short")?;
    let mut record = parse(line);
    // This also rules out a second field of one name, which readers would disagree about.
    ensure!(canonical(&mut record).as_bytes() == line, "it is not JSON as Flashpan writes it");
    key.verify(&record)?;
    Ok(record)
}

/// A `LogLine` is one line of the log, with its newline.
struct LogLine {
    /// This names the file and the line's number.
    place: String,
    bytes: Vec<u8>,
}

/// Returns every line that the log has now. A server may go on writing meanwhile.
fn read_lines(dir: &Path) -> Result<impl Iterator<Item = Result<LogLine>> + use<>> {
    dir.metadata().with_context(|| format!("there is no audit log in {}", dir.display()))?;
    let _lock = FileLock::wait(dir, File::try_lock_shared)?;
    let mut files = Vec::new();
    for Segment { path, .. } in segments::list(dir)? {
        let file = File::open(&path).with_context(|| format!("reading {}", path.display()))?;
        let size = file.metadata()?.len();
        files.push((path.file_name().unwrap_or_default().display().to_string(), file.take(size)));
    }
    ensure!(!files.is_empty(), "{} has no .jsonl files; name the directory that has the log", dir.display());
    Ok(files.into_iter().flat_map(|(name, file)| {
        segments::lines(file).zip(1..).map(move |(line, number): (_, u64)| {
            Ok(LogLine { place: format!("{name}, line {number}"), bytes: line? })
        })
    }))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use serde_json::json;

    use super::*;
    use crate::chain::Chain;
    use crate::record::Signer;
    use crate::settings::AuditSettings;

    fn signer() -> Signer {
        Signer::new(&[7; 32]).unwrap()
    }

    fn fill(dir: &Path, settings: AuditSettings, count: u64) -> Chain {
        let mut chain = Chain::for_tests(dir, settings);
        for number in 0..count {
            chain.append("run", json!({"number": number})).unwrap();
        }
        chain
    }

    fn check(dir: &Path) -> Result<VerifiedRange> {
        verify_log(dir, &signer().public_key(), None)
    }

    const SMALL: AuditSettings = AuditSettings { enabled: true, rotate_kib: 1, keep_files: 0 };

    #[test]
    fn a_change_to_any_byte_is_found() {
        let dir = tempfile::tempdir().unwrap();
        fill(dir.path(), AuditSettings::default(), 2);
        let path = segments::path(dir.path(), 1);
        let original = fs::read(&path).unwrap();
        assert_eq!(check(dir.path()).unwrap(), VerifiedRange { first: 1, last: 2 });
        for (place, bit) in (0..original.len()).flat_map(|place| [(place, 1), (place, 0x20)]) {
            let mut bytes = original.clone();
            bytes[place] ^= bit;
            fs::write(&path, bytes).unwrap();
            let record = 1 + original[..place].iter().filter(|&&byte| byte == b'\n').count();
            assert!(
                check(dir.path()).unwrap_err().to_string().starts_with(&format!("record {record} (")),
                "{place}"
            );
        }
    }

    #[test]
    fn writers_with_different_settings_keep_one_chain() {
        let dir = tempfile::tempdir().unwrap();
        let mut chains = [fill(dir.path(), SMALL, 0), fill(dir.path(), AuditSettings::default(), 0)];
        for turn in 0..60 {
            chains[turn / 3 % 2].append("run", json!({})).unwrap();
        }
        let files = segments::list(dir.path()).unwrap().len() as u64;
        assert!(files > 5);
        assert_eq!(check(dir.path()).unwrap(), VerifiedRange { first: 1, last: 60 + files - 1 });
    }

    #[test]
    fn pruning_is_told_from_removal() {
        let dir = tempfile::tempdir().unwrap();
        fill(dir.path(), AuditSettings { keep_files: 3, ..SMALL }, 40);
        let files = segments::list(dir.path()).unwrap();
        assert_eq!((files.len(), check(dir.path()).unwrap().first), (3, files[0].first_seq));
        fs::remove_file(&files[0].path).unwrap();
        assert!(
            check(dir.path())
                .unwrap_err()
                .to_string()
                .starts_with(&format!("record {} was removed", files[0].first_seq))
        );
    }

    #[test]
    fn half_a_record_is_dropped_with_a_note() {
        let dir = tempfile::tempdir().unwrap();
        fill(dir.path(), AuditSettings::default(), 2);
        let path = segments::path(dir.path(), 1);
        fs::write(&path, fs::read_to_string(&path).unwrap() + "{\"ki").unwrap();
        assert!(check(dir.path()).unwrap_err().to_string().ends_with("cut short"));
        fill(dir.path(), AuditSettings::default(), 1);
        assert_eq!(check(dir.path()).unwrap().last, 4);
        assert!(fs::read_to_string(&path).unwrap().contains("\"dropped_bytes\":4"));
    }

    #[test]
    fn a_tail_that_was_cut_off_and_written_again_fails_its_checkpoint() {
        let dir = tempfile::tempdir().unwrap();
        let checkpoint =
            parse(fill(dir.path(), AuditSettings::default(), 2).checkpoint().unwrap().as_bytes());
        fs::write(segments::path(dir.path(), 1), "").unwrap();
        fill(dir.path(), AuditSettings::default(), 0).append("other", json!({})).unwrap();
        fill(dir.path(), AuditSettings::default(), 2);
        check(dir.path()).unwrap();
        assert!(
            verify_log(dir.path(), &signer().public_key(), Some(&checkpoint))
                .unwrap_err()
                .to_string()
                .ends_with("rewritten")
        );
    }
}
