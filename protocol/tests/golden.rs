//! Pins the bytes of the agent's protocol.
//!
//! A paused microVM holds the agent of the release that started it, so these bytes must never change. Each line of a
//! file in `golden/` is one JSON value as that agent writes it. Add lines for new variants, and never edit a line. To
//! rename something in Rust, keep its wire name with `#[serde(rename)]`.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use flashpan_protocol::{self as protocol, Frame, FrameDecoder, Reply, Request, Stream, long_lived, network};
use serde::Serialize;
use serde::de::value::StrDeserializer;
use serde::de::{self, DeserializeOwned};
use serde_json::Value;

/// Returns the lines of `golden/NAME.jsonl`.
fn fixtures(name: &str) -> Vec<String> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/golden/{name}.jsonl"));
    let text = std::fs::read_to_string(path).expect("the fixture file exists");
    assert!(!text.is_empty(), "{name} has no fixture");
    text.lines().map(String::from).collect()
}

/// Asserts that each fixture decodes as a `T` and encodes to the same bytes again.
#[track_caller]
fn assert_round_trip<T: Serialize + DeserializeOwned>(name: &str) {
    for line in fixtures(name) {
        let value: T = serde_json::from_str(&line).unwrap_or_else(|error| panic!("{error}: {line}"));
        assert_eq!(serde_json::to_string(&value).expect("a message can be encoded"), line);
    }
}

/// A deserialisation error that keeps the list of variants that serde expected.
#[derive(Debug, thiserror::Error)]
#[error("expected one of {0:?}")]
struct ExpectedVariants(&'static [&'static str]);

impl de::Error for ExpectedVariants {
    fn custom<T: std::fmt::Display>(message: T) -> Self {
        panic!("the type is not an enum: {message}")
    }

    fn unknown_variant(_: &str, expected: &'static [&'static str]) -> Self {
        ExpectedVariants(expected)
    }
}

/// Asserts a round trip of each fixture, and that every variant of the enum `T` has a fixture.
#[track_caller]
fn assert_every_variant<T: Serialize + DeserializeOwned>(name: &str) {
    assert_round_trip::<T>(name);
    let Err(ExpectedVariants(variants)) = T::deserialize(StrDeserializer::new("no such variant")) else {
        panic!("{name} accepts any variant");
    };
    let mut covered = BTreeSet::new();
    for line in fixtures(name) {
        match serde_json::from_str(&line).expect("a fixture is JSON") {
            Value::String(variant) => covered.extend([variant]),
            Value::Object(variant) => covered.extend(variant.keys().cloned()),
            other => panic!("{other} is not a variant"),
        }
    }
    assert_eq!(covered, variants.iter().map(ToString::to_string).collect(), "{name}");
}

/// Asserts that `frame` on channel 0x0403_0201 is exactly `bytes`, in both directions.
#[track_caller]
fn assert_frame(frame: Frame<Request>, bytes: &[u8]) {
    let mut encoded = Vec::new();
    frame.encode(0x0403_0201, &mut encoded);
    assert_eq!(encoded, bytes);

    let mut decoder = FrameDecoder::new(protocol::CHUNK_BYTES);
    decoder.push(bytes);
    assert_eq!(decoder.pop().expect("the frame is valid"), Some((0x0403_0201, frame, bytes.len() - 9)));
}

/// Returns the bytes of a sample frame of this kind. The `match` stops compiling when a kind is added.
fn golden_bytes(frame: &Frame<Request>) -> &'static [u8] {
    match frame {
        Frame::Message(_) => b"\x07\0\0\0\x01\x02\x03\x04\x00\"hello\"",
        Frame::Data(Stream::Main, _) => b"\x02\0\0\0\x01\x02\x03\x04\x01\xff\x00",
        Frame::Data(Stream::Stderr, _) => b"\x02\0\0\0\x01\x02\x03\x04\x02\xff\x00",
        Frame::Credit(_) => b"\x04\0\0\0\x01\x02\x03\x04\x03\x05\x06\x07\x08",
        Frame::End => b"\0\0\0\0\x01\x02\x03\x04\x04",
        Frame::Close => b"\0\0\0\0\x01\x02\x03\x04\x05",
    }
}

#[test]
fn every_kind_of_frame_keeps_its_bytes() {
    for frame in [
        Frame::Message(Request::Hello),
        Frame::Data(Stream::Main, vec![0xff, 0]),
        Frame::Data(Stream::Stderr, vec![0xff, 0]),
        Frame::Credit(0x0807_0605),
        Frame::End,
        Frame::Close,
    ] {
        let bytes = golden_bytes(&frame);
        assert_frame(frame, bytes);
    }
}

#[test]
fn requests_keep_their_bytes() {
    assert_every_variant::<Request>("request");
    assert_every_variant::<protocol::ShareAccess>("share_access");
    assert_every_variant::<protocol::ShareEntry>("share_entry");
}

#[test]
fn replies_keep_their_bytes() {
    assert_every_variant::<Reply>("reply");
    assert_every_variant::<protocol::FailureKind>("failure_kind");
    assert_every_variant::<protocol::ExitReason>("exit_status");
    assert_every_variant::<protocol::ExceededLimit>("exceeded_limit");
    assert_every_variant::<protocol::ObservationKind>("observation_kind");
}

#[test]
fn requests_to_a_long_lived_sandbox_keep_their_bytes() {
    assert_every_variant::<long_lived::LongLivedRequest>("long_lived_request");
    assert_every_variant::<long_lived::StdioMode>("stdio");
    assert_every_variant::<long_lived::CommandSignal>("signal");
    assert_every_variant::<long_lived::FileOperation>("file_operation");
}

#[test]
fn replies_from_a_long_lived_sandbox_keep_their_bytes() {
    assert_every_variant::<long_lived::LongLivedReply>("long_lived_reply");
    assert_every_variant::<long_lived::FileChangeKind>("file_change");
}

#[test]
fn launch_messages_keep_their_bytes() {
    assert_round_trip::<protocol::GuestConfig>("guest_config");
    assert_every_variant::<protocol::SecurityLabel>("security_label");
    assert_round_trip::<protocol::LauncherConfig>("launcher_config");
    assert_round_trip::<protocol::LaunchRequest>("launch_request");
    assert_round_trip::<protocol::LaunchResult>("launch_result");
    assert_round_trip::<protocol::ProcessConfig>("process_config");
    assert_round_trip::<protocol::OciConfig>("oci_config");
    assert_round_trip::<protocol::OciGuestConfig>("oci_guest_config");
    assert_round_trip::<protocol::GatewayConfig>("gateway_config");
}

#[test]
fn optional_fields_may_be_missing_and_unknown_fields_are_ignored() {
    let run = r#"{"argv":[],"env":{},"timeout":{"secs":1,"nanos":0},"cpu_time":{"secs":1,"nanos":0},
        "limits":{"cpus":1.0,"disk_bytes":1,"processes":1,"stack_bytes":1},"from_a_later_release":true}"#;
    let run: protocol::RunRequest = serde_json::from_str(run).unwrap();
    assert_eq!(run.timeout, Duration::from_secs(1));
    assert_eq!(run.restrictions, serde_json::from_str("{}").unwrap());
}

#[test]
fn constants_that_both_sides_rely_on_keep_their_values() {
    assert_eq!(protocol::VERSION, 1);
    assert_eq!(protocol::VSOCK_PORT, 52);
    assert_eq!(protocol::RECONNECT_PORT, 53);
    assert_eq!(protocol::WORKSPACE, "/workspace");
    assert_eq!(protocol::USER_ID, 1000);
    assert_eq!(protocol::CHUNK_BYTES, 65_536);
    assert_eq!(protocol::MAX_REQUEST_BYTES, 4_194_304);
    assert_eq!(protocol::WINDOW_BYTES, 262_144);
    assert_eq!(protocol::window_cost(1), 65);
}

#[test]
fn a_paused_guest_keeps_its_addresses() {
    let describe = |net: network::Subnet| format!("{}/{} via {}", net.guest, net.prefix, net.gateway);
    assert_eq!(describe(network::IPV4), "240.0.0.2/30 via 240.0.0.1");
    assert_eq!(describe(network::IPV6), "fdf1:a5a:a000::2/64 via fdf1:a5a:a000::1");
    assert_eq!(network::FIRST_ALIAS.to_string(), "240.1.0.1");
    assert_eq!(network::TAP, "tap0");
    assert_eq!(network::TAP_MAC, [0x02, 0xf1, 0xa5, 0, 0, 1]);
}

/// The server spells its `EVENT_TYPE_…` values from this text.
#[test]
fn file_changes_keep_their_debug_names() {
    for line in fixtures("file_change") {
        let change: long_lived::FileChangeKind = serde_json::from_str(&line).unwrap();
        assert_eq!(format!("\"{change:?}\"").to_lowercase(), line);
    }
}
