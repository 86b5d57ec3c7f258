//! Checking a log or a receipt, with nothing but the public key.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use flashpan_host::file_lock::FileLock;
use regex::bytes::Regex;
use serde_json::Value;

use super::chain::NOTHING;
use super::record::{PublicKey, canonical, digest};
use super::segments;

/// What was found wrong, as opposed to what could not be read.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Fault(String);

/// The numbers of the records that were found whole.
#[derive(Debug, PartialEq, Eq)]
pub struct Span {
    pub first: u64,
    pub last: u64,
}

/// One signed record in a file of its own, laid out in any way.
pub fn single(path: &Path, key: &PublicKey) -> Result<Value> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(4 * segments::MAX_RECORD).read_to_end(&mut bytes));
    read.with_context(|| format!("reading {}", path.display()))?;
    let mut record = serde_json::from_slice(bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes))
        .with_context(|| {
            format!("{} is not one JSON record in UTF-8; for a log, name its directory", path.display())
        })?;
    let repeats = format!("{} was changed: it has a field twice", path.display());
    ensure!(count_fields(&bytes) == count_fields(canonical(&mut record).as_bytes()), Fault(repeats));
    key.verify(&record).map_err(|why| Fault(format!("{} was changed: {why}", path.display())))?;
    Ok(record)
}

/// Of valid JSON. A parser keeps only the last of two fields with one name, and a reader may see the first.
fn count_fields(json: &[u8]) -> usize {
    static STRINGS: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#""([^"\\]|\\.)*""#).expect("the pattern is fixed"));
    memchr::memchr_iter(b':', &STRINGS.replace_all(json, b"")).count()
}

/// The whole log. With a `checkpoint`, a tail that was cut off shows too.
pub fn log(dir: &Path, key: &PublicKey, checkpoint: Option<&Value>) -> Result<Span> {
    let pinned = checkpoint.map(|signed| {
        signed["last_seq"].as_u64().zip(signed["last_hash"].as_str()).context("that is no checkpoint")
    });
    let pinned = pinned.transpose()?;
    let mut lines = snapshot(dir)?;
    let (mut first, mut last, mut hash, mut first_kept) = (1, 0, NOTHING.to_owned(), 1);
    while let Some((place, line)) = lines.next().transpose()? {
        let expected = last + 1;
        let record = read(&line, key)
            .map_err(|why| Fault(format!("record {expected} ({place}) was changed: {why}")))?;
        let seq = record["seq"].as_u64().unwrap_or(0);
        if seq > expected {
            // A log that starts late may have been pruned; a signed note further on must say so.
            let is_elsewhere = snapshot(dir)?.flatten().any(|(_, line)| parse(&line)["seq"] == expected);
            ensure!(
                !is_elsewhere,
                Fault(format!("record {expected} was reordered: record {seq} is in its place ({place})"))
            );
            ensure!(
                last == 0,
                Fault(format!("record {expected} was removed: record {seq} follows record {last} ({place})"))
            );
            first = seq;
        } else {
            ensure!(
                seq == expected,
                Fault(format!("record {seq} was reordered or repeated: it follows record {last} ({place})"))
            );
            ensure!(
                record["prev"] == *hash,
                Fault(format!(
                    "record {seq} ({place}) does not follow the one before: one is from another log"
                ))
            );
        }
        (last, hash) = (seq, digest(line.trim_ascii_end()));
        first_kept =
            first_kept.max(record["first_kept"].as_u64().filter(|_| record["kind"] == "prune").unwrap_or(0));
        ensure!(
            pinned.is_none_or(|(pinned_seq, pinned_hash)| pinned_seq != seq || pinned_hash == hash),
            Fault(format!("record {seq} ({place}) is not the one in the checkpoint: the log was rewritten"))
        );
    }
    ensure!(
        first <= first_kept,
        Fault(format!("record {first_kept} was removed: the log starts at record {first}"))
    );
    if let Some((pinned_seq, _)) = pinned {
        let cut = format!(
            "record {} was removed: the log ends before the checkpoint's record {pinned_seq}",
            last + 1
        );
        ensure!(pinned_seq <= last, Fault(cut));
        ensure!(
            pinned_seq >= first || first == 1,
            "the checkpoint's record {pinned_seq} has been pruned; use a newer checkpoint"
        );
    }
    Ok(Span { first, last })
}

fn parse(line: &[u8]) -> Value {
    serde_json::from_slice(line).unwrap_or_default()
}

fn read(line: &[u8], key: &PublicKey) -> Result<Value> {
    let line = line.strip_suffix(b"\n").context("it is cut short")?;
    let mut record = parse(line);
    // This also rules out a second field of one name, which readers would disagree about.
    ensure!(canonical(&mut record).as_bytes() == line, "it is not JSON as Flashpan writes it");
    key.verify(&record).map(|()| record)
}

/// Every line that the log has now, with its place. A server may go on writing meanwhile.
fn snapshot(dir: &Path) -> Result<impl Iterator<Item = Result<(String, Vec<u8>)>> + use<>> {
    let file = File::open(dir).with_context(|| format!("there is no audit log in {}", dir.display()))?;
    let _lock = FileLock::on(file, File::lock_shared)?;
    let mut files = Vec::new();
    for (_, path) in segments::list(dir)? {
        let file = File::open(&path).with_context(|| format!("reading {}", path.display()))?;
        let size = file.metadata()?.len();
        files.push((path.file_name().unwrap_or_default().display().to_string(), file.take(size)));
    }
    ensure!(!files.is_empty(), "{} has no .jsonl files; name the directory that has the log", dir.display());
    Ok(files.into_iter().flat_map(|(name, file)| {
        segments::lines(file)
            .zip(1..)
            .map(move |(line, number): (_, u64)| Ok((format!("{name}, line {number}"), line?)))
    }))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use serde_json::json;

    use super::super::Settings;
    use super::super::chain::Chain;
    use super::super::record::Signer;
    use super::*;

    fn signer() -> Signer {
        Signer::new(&[7; 32]).unwrap()
    }

    fn fill(dir: &Path, settings: Settings, count: u64) -> Chain {
        let mut chain = Chain::open(dir, signer(), settings).unwrap();
        (0..count).for_each(|number| chain.append("run", json!({"number": number})).unwrap());
        chain
    }

    fn check(dir: &Path) -> Result<Span> {
        log(dir, &signer().public_key(), None)
    }

    const SMALL: Settings = Settings { enabled: true, rotate_kib: 1, keep_files: 0 };

    #[test]
    fn a_change_to_any_byte_is_found() {
        let dir = tempfile::tempdir().unwrap();
        fill(dir.path(), Settings::default(), 2);
        let path = segments::path(dir.path(), 1);
        let whole = fs::read(&path).unwrap();
        assert_eq!(check(dir.path()).unwrap(), Span { first: 1, last: 2 });
        for (place, bit) in (0..whole.len()).flat_map(|place| [(place, 1), (place, 0x20)]) {
            let mut bytes = whole.clone();
            bytes[place] ^= bit;
            fs::write(&path, bytes).unwrap();
            let record = 1 + whole[..place].iter().filter(|&&byte| byte == b'\n').count();
            assert!(
                check(dir.path()).unwrap_err().to_string().starts_with(&format!("record {record} (")),
                "{place}"
            );
        }
    }

    #[test]
    fn writers_with_different_settings_keep_one_chain() {
        let dir = tempfile::tempdir().unwrap();
        let mut chains = [fill(dir.path(), SMALL, 0), fill(dir.path(), Settings::default(), 0)];
        (0..60).for_each(|turn| chains[turn / 3 % 2].append("run", json!({})).unwrap());
        let files = segments::list(dir.path()).unwrap().len() as u64;
        assert!(files > 5);
        assert_eq!(check(dir.path()).unwrap(), Span { first: 1, last: 60 + files - 1 });
    }

    #[test]
    fn pruning_is_told_from_removal() {
        let dir = tempfile::tempdir().unwrap();
        fill(dir.path(), Settings { keep_files: 3, ..SMALL }, 40);
        let files = segments::list(dir.path()).unwrap();
        assert_eq!((files.len(), check(dir.path()).unwrap().first), (3, files[0].0));
        fs::remove_file(&files[0].1).unwrap();
        assert!(
            check(dir.path())
                .unwrap_err()
                .to_string()
                .starts_with(&format!("record {} was removed", files[0].0))
        );
    }

    #[test]
    fn half_a_record_is_dropped_with_a_note() {
        let dir = tempfile::tempdir().unwrap();
        fill(dir.path(), Settings::default(), 2);
        let path = segments::path(dir.path(), 1);
        fs::write(&path, fs::read_to_string(&path).unwrap() + "{\"ki").unwrap();
        assert!(check(dir.path()).unwrap_err().to_string().ends_with("cut short"));
        fill(dir.path(), Settings::default(), 1);
        assert_eq!(check(dir.path()).unwrap().last, 4);
        assert!(fs::read_to_string(&path).unwrap().contains("\"dropped_bytes\":4"));
    }

    #[test]
    fn a_tail_that_was_cut_off_and_written_again_fails_its_checkpoint() {
        let dir = tempfile::tempdir().unwrap();
        let checkpoint = parse(fill(dir.path(), Settings::default(), 2).checkpoint().unwrap().as_bytes());
        fs::write(segments::path(dir.path(), 1), "").unwrap();
        fill(dir.path(), Settings::default(), 0).append("other", json!({})).unwrap();
        fill(dir.path(), Settings::default(), 2);
        check(dir.path()).unwrap();
        assert!(
            log(dir.path(), &signer().public_key(), Some(&checkpoint))
                .unwrap_err()
                .to_string()
                .ends_with("rewritten")
        );
    }
}
