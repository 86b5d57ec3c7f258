//! Pins what nodes send to each other and store in NATS. `tests/test_golden.py` pins the streams and subjects.

use flashpan_host::store::keys::ApiKey;
use serde_json::{Value, json};

use crate::cipher::MessageCipher;
use crate::layout::FormatVersion;
use crate::nodes::LoadReport;
use crate::nodes::membership::NodeRegistration;
use crate::nodes::tunnel::TunnelAddress;
use crate::queries::{NodeQuery, NodeRequirements};
use crate::replication::plan::digest;
use crate::replication::sync_state::SyncState;

#[allow(dead_code)]
mod golden {
    include!(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/support/golden.rs"));
}

#[test]
fn messages_between_nodes_keep_their_json() {
    golden::assert_every_variant::<NodeQuery>("question");
    golden::assert_round_trip::<TunnelAddress>("tunnel_address");
}

#[test]
fn shared_state_keeps_its_json() {
    golden::assert_round_trip::<FormatVersion>("cluster_version");
    golden::assert_round_trip::<NodeRegistration>("node");
    golden::assert_round_trip::<LoadReport>("node_load");
    golden::assert_round_trip::<NodeRequirements>("job_notice");
}

#[test]
fn cluster_json_keeps_its_format() {
    golden::assert_round_trip::<SyncState>("cluster_json");
}

/// `cluster.json` stores this digest. It changes if a dependency turns on `serde_json`'s `preserve_order`.
#[test]
fn the_same_key_keeps_its_digest() {
    let key: ApiKey = golden::decode(&golden::fixtures("key")[0]);
    assert_eq!(digest(&json!(key)), "4c37e413b2bf8d38b4ea2cfbc2f16bf709c2de9bc638d595947a77faaff3b045");
}

#[test]
fn messages_that_the_first_release_encrypted_still_decrypt() {
    for fixture in golden::fixtures("encrypted") {
        let fixture: Value = golden::decode(&fixture);
        let field = |name: &str| fixture[name].as_str().unwrap();
        let ciphertext = hex::decode(field("ciphertext")).unwrap();
        let plaintext =
            MessageCipher::new(field("secret").as_bytes()).decrypt(field("subject"), &ciphertext).unwrap();
        assert_eq!(plaintext, field("plaintext").as_bytes());
    }
}
