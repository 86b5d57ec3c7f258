//! Tests of lost work, of a lock that is held for good, and of pruning.

use std::fs::{self, File};
use std::path::PathBuf;
use std::time::Duration;

use flashpan_host::file_lock::{FileLock, LockHeld};
use flashpan_host::store::home::Home;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::journal::{Entry, Journal};
use crate::segments::{self, RecordPlace};
use crate::{AuditLog, AuditSettings, PUBLIC_KEY_FILE, PublicKey, new_id, sha256_hex, verify};

struct Fixture {
    home: Home,
    _dir: TempDir,
}

impl Fixture {
    fn new() -> Fixture {
        let dir = tempfile::tempdir().unwrap();
        Fixture { home: Home::at(dir.path().join("home")).unwrap(), _dir: dir }
    }

    fn open_with(&self, settings: AuditSettings) -> AuditLog {
        AuditLog::open_unattended(&self.home, settings, Duration::from_millis(20)).unwrap()
    }

    fn open(&self) -> AuditLog {
        self.open_with(AuditSettings::default())
    }

    fn journals(&self) -> Vec<(PathBuf, Vec<u8>)> {
        let paths = fs::read_dir(self.home.journal_dir()).unwrap().map(|file| file.unwrap().path());
        paths.map(|path| (path.clone(), fs::read(path).unwrap())).collect()
    }

    fn key(&self) -> PublicKey {
        PublicKey::read(&self.home.audit_dir().join(PUBLIC_KEY_FILE)).unwrap()
    }

    /// Verifies the log, and returns the `status` of each record that has one.
    fn statuses(&self) -> Vec<String> {
        verify::verify_log(&self.home.audit_dir(), &self.key(), None).unwrap();
        let text = fs::read_to_string(segments::path(&self.home.audit_dir(), 1)).unwrap();
        let records = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        records.filter_map(|record| Some(record["status"].as_str()?.into())).collect()
    }

    fn hold_lock(&self) -> FileLock {
        FileLock::at(&self.home.audit_dir(), File::lock).unwrap()
    }

    /// Leaves the journal of a process that was killed with one run in progress.
    fn abandon_run(&self, last_record: Option<RecordPlace>) {
        let slot = Journal::new(self.home.journal_dir()).add(&Entry::new("run", status("lost"))).unwrap();
        if let Some(place) = last_record {
            slot.note_last_record(&place);
        }
    }

    fn place_of_first_record(&self) -> RecordPlace {
        let text = fs::read_to_string(segments::path(&self.home.audit_dir(), 1)).unwrap();
        RecordPlace { file: 1, offset: 0, sha256: sha256_hex(text.lines().next().unwrap()) }
    }
}

fn status(status: &str) -> Value {
    json!({"status": status})
}

#[test]
fn abandoned_work_is_recorded_once_and_live_work_is_left_alone() {
    let fixture = Fixture::new();
    let live = fixture.open().begin("run", status("wrongly lost"));
    fixture.abandon_run(None);
    fixture.open();
    fixture.open();
    live.finish(status("ok")).unwrap();
    assert_eq!(fixture.statuses(), ["lost", "ok"]);
    assert_eq!(fixture.journals(), []);
}

#[test]
fn a_kill_just_after_the_last_record_adds_no_second_one() {
    let fixture = Fixture::new();
    fixture.open().append("run", status("ok")).unwrap();
    fixture.abandon_run(Some(fixture.place_of_first_record()));
    fixture.open();
    assert_eq!(fixture.statuses(), ["ok"]);
    assert_eq!(fixture.journals(), []);
}

#[test]
fn a_kill_just_before_the_last_record_loses_the_work_though_another_record_took_its_place() {
    let fixture = Fixture::new();
    fixture.open().append("run", status("another")).unwrap();
    fixture.abandon_run(Some(RecordPlace {
        sha256: sha256_hex("unwritten"),
        ..fixture.place_of_first_record()
    }));
    fixture.open();
    assert_eq!(fixture.statuses(), ["another", "lost"]);
}

#[test]
fn the_place_that_is_announced_is_where_the_record_lands() {
    let fixture = Fixture::new();
    let settings = AuditSettings { rotate_kib: 1, keep_files: 0, enabled: true };
    let dir = fixture.home.audit_dir();
    fixture.open_with(settings);
    let mut chain = crate::chain::Chain::for_tests(&dir, settings);
    for _ in 0..10 {
        let mut announced = None;
        let announce = |place: &RecordPlace| {
            assert!(!place.is_written(&dir).unwrap());
            announced = Some(place.clone());
        };
        chain.append_and_announce("run", &mut json!({}), announce).unwrap();
        assert!(announced.unwrap().is_written(&dir).unwrap());
    }
    assert!(segments::list(&dir).unwrap().len() > 2);
}

#[test]
fn the_journal_grows_with_the_work_at_once_and_not_with_the_work_done() {
    let fixture = Fixture::new();
    let log = fixture.open();
    for _ in 0..20 {
        for work in [log.begin("run", status("lost")), log.begin("run", status("lost"))] {
            work.finish(status("ok")).unwrap();
        }
    }
    assert_eq!(fixture.journals()[0].1, [b' '; 2048]);
}

#[test]
fn a_journal_of_version_1_is_read_and_a_newer_slot_is_left() {
    let fixture = Fixture::new();
    let slots = [r#"{"version":1,"kind":"run","fields":{"status":"lost"}}"#, "damage", r#"{"version":2}"#];
    fs::create_dir_all(fixture.home.journal_dir()).unwrap();
    fs::write(fixture.home.journal_dir().join(new_id()), slots.map(|slot| format!("{slot:1024}")).concat())
        .unwrap();
    fixture.open();
    fixture.open();
    assert_eq!(fixture.statuses(), ["lost"]);
    assert_eq!(fixture.journals().len(), 1);
}

#[test]
fn work_goes_on_without_a_journal() {
    let fixture = Fixture::new();
    let log = fixture.open();
    fs::write(fixture.home.journal_dir(), "in the way").unwrap();
    log.begin("run", status("lost")).finish(status("ok")).unwrap();
    assert_eq!(fixture.statuses(), ["ok"]);
}

#[test]
fn a_held_lock_fails_writes_and_the_end_of_work_is_recorded_after_its_release() {
    let fixture = Fixture::new();
    let log = fixture.open();
    let work = log.begin("run", status("lost"));
    let held = fixture.hold_lock();
    assert!(log.check_writable().unwrap_err().is::<LockHeld>());
    assert!(log.append("run", status("refused")).unwrap_err().is::<LockHeld>());
    assert!(work.finish(status("ok")).unwrap_err().is::<LockHeld>());
    drop(held);
    log.check_writable().unwrap();
    assert_eq!(fixture.statuses(), ["ok"]);
}

#[test]
fn work_whose_end_could_not_be_recorded_before_the_exit_is_lost() {
    let fixture = Fixture::new();
    let work = fixture.open().begin("run", status("lost"));
    let held = fixture.hold_lock();
    work.finish(status("ok")).unwrap_err();
    drop(held);
    fixture.open();
    assert_eq!(fixture.statuses(), ["lost"]);
}

#[test]
fn a_record_that_is_too_large_holds_up_no_other() {
    let fixture = Fixture::new();
    let log = fixture.open();
    log.begin("run", status("lost")).finish(status(&"x".repeat(4 << 20))).unwrap_err();
    log.append("run", status("ok")).unwrap();
    assert_eq!(fixture.statuses(), ["ok"]);
}

#[test]
fn one_keys_flood_prunes_its_own_receipts_and_not_anothers() {
    let fixture = Fixture::new();
    let log = fixture.open_with(AuditSettings { enabled: true, rotate_kib: 16, keep_files: 4 });
    let run = |key| {
        let id = new_id();
        log.append("run", json!({"id": id, "key": key, "padding": "x".repeat(2000)})).unwrap();
        id
    };
    let quiet = run("quiet");
    let receipt = log.find(&quiet).unwrap().unwrap();
    let flood: Vec<_> = (0..80).map(|_| run("busy")).collect();
    assert!(verify::verify_log(&fixture.home.audit_dir(), &fixture.key(), None).unwrap().first > 1);
    assert_eq!(log.find(&quiet).unwrap().as_ref(), Some(&receipt));

    log.tidy();
    assert_eq!(log.find(&quiet).unwrap(), Some(receipt));
    assert_eq!(log.find(&flood[0]).unwrap(), None);
    let files = fs::read_dir(fixture.home.receipts_dir()).unwrap();
    assert!(files.map(|file| file.unwrap().metadata().unwrap().len()).sum::<u64>() <= 16 << 10);
}
