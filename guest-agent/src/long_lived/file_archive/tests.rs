//! These tests pin the archive's bytes. `tests/conformance/test_stored_files.py` stores real containers.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, symlink};

use rustix::fs::Timespec;

use super::record::{Attributes, Record};
use super::{restore_tree, save_tree};

fn numbers(values: &[i64]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

#[test]
fn every_record_keeps_its_bytes() {
    let attributes = || Attributes {
        mode: 1,
        uid: 2,
        gid: 3,
        accessed: Timespec { tv_sec: -4, tv_nsec: 5 },
        modified: Timespec { tv_sec: 6, tv_nsec: 7 },
        xattrs: vec![(b"k".into(), b"v".into())],
    };
    let name = || b"a".to_vec();
    let string = |text: &[u8]| [&numbers(&[1]), text].concat();
    let inode = [string(b"a"), numbers(&[1, 2, 3, -4, 5, 6, 7, 1]), string(b"k"), string(b"v")].concat();
    let golden: [(Record, &[&[u8]]); 8] = [
        (
            Record::Dir { name: name(), attributes: attributes(), is_opaque: true },
            &[b"d", &inode, &numbers(&[1])],
        ),
        (Record::File { name: name(), attributes: attributes(), size: 8 }, &[b"f", &inode, &numbers(&[8])]),
        (Record::Extent { offset: 8, length: 9 }, &[b"x", &numbers(&[8, 9])]),
        (
            Record::Symlink { name: name(), attributes: attributes(), target: b"t".into() },
            &[b"s", &inode, &string(b"t")],
        ),
        (Record::Node { name: name(), attributes: attributes() }, &[b"n", &inode]),
        (Record::HardLink { name: name(), number: 8 }, &[b"h", &string(b"a"), &numbers(&[8])]),
        (Record::Removed { name: name() }, &[b"r", &string(b"a")]),
        (Record::End, &[b"e"]),
    ];
    for (record, pieces) in golden {
        let mut written = Vec::new();
        record.write(&mut written).unwrap();
        assert_eq!(written, pieces.concat());
        assert_eq!(Record::read(&mut &written[..]).unwrap(), record);
    }
}

#[test]
fn a_whole_archive_is_restored_and_one_that_is_cut_anywhere_is_refused() {
    let source = tempfile::tempdir().unwrap();
    fs::create_dir(source.path().join("dir")).unwrap();
    fs::write(source.path().join("dir/file"), "content").unwrap();
    fs::hard_link(source.path().join("dir/file"), source.path().join("other")).unwrap();
    symlink("../..", source.path().join("link")).unwrap();
    let mut archive = Vec::new();
    save_tree(&File::open(source.path()).unwrap(), &[], &mut archive).unwrap();

    let copy = tempfile::tempdir().unwrap();
    let top = File::open(copy.path()).unwrap();
    for length in 0..archive.len() {
        restore_tree(&top, &mut &archive[..length]).unwrap_err();
    }
    restore_tree(&top, &mut &archive[..]).unwrap();
    assert_eq!(fs::read(copy.path().join("other")).unwrap(), b"content");
    assert_eq!(fs::metadata(copy.path().join("other")).unwrap().nlink(), 2);
}
