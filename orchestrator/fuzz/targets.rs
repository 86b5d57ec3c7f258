//! Defines a fuzz target for each kind of input that Flashpan parses itself. `scripts/fuzz` runs them, and a panic is a
//! finding.
//!
//! `orchestrator/fuzz/TARGET` holds each target's seeds and past findings, which every test run replays.

use std::fs;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::sync::LazyLock;

use flashpan_image::compression::decompress;
use flashpan_layer::{DockerIgnore, UnpackLimits};
use flashpan_protocol::{Frame, FrameDecoder, Reply, Request};
use flashpan_server::wire::ExecuteRequest;
use flashpan_types::RunRules;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// A `Target` feeds one input to a parser, and panics if the parser misbehaves.
type Target = fn(&[u8]);

/// This lists every target with its name, which is also the name of its directory of seeds.
pub const TARGETS: [(&str, Target); 7] = [
    ("frames", frames),
    ("connect", flashpan_server::fuzz_connect),
    ("proxy", flashpan_egress::fuzz),
    ("layers", layers),
    ("eval", eval),
    ("dockerfile", dockerfile),
    ("request", request),
];

static RULES: LazyLock<RunRules> = LazyLock::new(RunRules::default);

/// A `DecodedStream` is what a `FrameDecoder` made of a stream of bytes.
struct DecodedStream<M> {
    /// These are the frames before any error, each with its channel.
    frames: Vec<(u32, Frame<M>)>,
    is_refused: bool,
}

/// Decodes `bytes`, which the decoder gets in pieces of `piece_bytes`.
fn decode<M: DeserializeOwned>(bytes: &[u8], piece_bytes: usize) -> DecodedStream<M> {
    let mut decoder = FrameDecoder::new(4096);
    let mut frames = Vec::new();
    for piece in bytes.chunks(piece_bytes) {
        decoder.push(piece);
        loop {
            match decoder.pop() {
                Ok(Some((channel, frame, _))) => frames.push((channel, frame)),
                Ok(None) => break,
                Err(_) => return DecodedStream { frames, is_refused: true },
            }
        }
    }
    DecodedStream { frames, is_refused: false }
}

/// Checks that a stream decodes to the same frames whether it arrives whole or in pieces.
fn frames(bytes: &[u8]) {
    fn read<M: DeserializeOwned + Serialize>(bytes: &[u8]) {
        let written = |stream: DecodedStream<M>| {
            let mut wire = Vec::new();
            for (channel, frame) in &stream.frames {
                let _ = frame.encode(*channel, &mut wire);
            }
            (wire, stream.is_refused)
        };
        assert_eq!(
            written(decode(bytes, usize::MAX)),
            written(decode(bytes, 7)),
            "the split changed the frames"
        );
    }
    read::<Reply>(bytes);
    read::<Request>(bytes);
}

/// Returns the tar with correct header checksums, without which nearly every mutation would be refused at once.
fn with_checksums(bytes: &[u8]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for block in bytes.chunks_exact_mut(512).filter(|block| block[257..262] == *b"ustar") {
        block[148..156].fill(b' ');
        let sum: u32 = block.iter().copied().map(u32::from).sum();
        block[148..155].copy_from_slice(format!("{sum:06o}\0").as_bytes());
    }
    bytes
}

/// Checks that unpacking a layer changes nothing outside its root.
///
/// The layer is applied twice, so that the second pass meets the links that the first made.
fn layers(bytes: &[u8]) {
    let top = tempfile::tempdir().expect("a directory");
    let tar = with_checksums(bytes);
    let root = top.path().join("root");
    let canary = top.path().join("canary");
    fs::create_dir(&root).and(fs::write(&canary, "x")).expect("a root and a canary");
    let state = || {
        canary.symlink_metadata().map(|file| (file.mode(), file.nlink(), file.len(), file.mtime_nsec())).ok()
    };
    let before = state();
    for _ in 0..2 {
        let _ = decompress(&tar[..])
            .and_then(|tar| flashpan_layer::apply(&root, tar.take(1 << 20), UnpackLimits { bytes: 1 << 20 }));
    }
    let beside = fs::read_dir(top.path()).expect("the directory").count();
    assert_eq!((state(), beside), (before, 2), "the layer reached outside its root");
}

/// Feeds the input to the parsers of evaluation jobs.
fn eval(bytes: &[u8]) {
    flashpan_eval::fuzz(bytes, &RULES);
}

/// Parses the input as a Dockerfile, as a `.dockerignore` file and as an image reference.
fn dockerfile(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    flashpan_builder::fuzz(&text);
    if let Ok(ignore) = DockerIgnore::parse(&text) {
        let _ = ignore.is_ignored("a/b.c".as_ref());
    }
    let _ = text.parse::<flashpan_image::name::Reference>();
}

/// Parses and validates the input as the body of a request to execute code.
fn request(bytes: &[u8]) {
    match flashpan_server::parse_body::<ExecuteRequest>(bytes) {
        Ok(request) if request.cases.is_some() => drop(request.into_judge_spec(&RULES)),
        Ok(request) => drop(request.into_run_spec(&RULES)),
        Err(invalid) => assert!(invalid.message.len() < 4096, "the error repeats too much of the request"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_seed_and_finding_passes_whole_and_cut_short() {
        for (name, target) in TARGETS {
            let files: Vec<_> =
                fs::read_dir(format!("{}/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap().collect();
            assert!(!files.is_empty(), "{name} has no seeds");
            for bytes in files.into_iter().map(|file| fs::read(file.unwrap().path()).unwrap()) {
                for sixteenths in 1..=16 {
                    target(&bytes[..bytes.len() * sixteenths / 16]);
                }
            }
        }
    }
}
