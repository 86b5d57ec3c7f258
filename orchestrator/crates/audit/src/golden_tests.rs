//! Pins the audit log's format: a log that the first release signed must still verify.

use std::path::Path;

use crate::{PublicKey, verify};

#[test]
fn a_released_log_verifies() {
    let dir = tempfile::tempdir().unwrap();
    let released = Path::new(env!("CARGO_MANIFEST_DIR")).join("golden/log");
    std::fs::copy(released.join("0000000000000001.jsonl"), dir.path().join("0000000000000001.jsonl"))
        .unwrap();
    let key = PublicKey::read(&released.join("public-key")).unwrap();
    let span = verify::verify_log(dir.path(), &key, None).unwrap();
    assert_eq!((span.first, span.last), (1, 15));
}
