//! What `scripts/fuzz` feeds: one target for each kind of input that Flashpan parses itself. A panic is a finding.
//!
//! `orchestrator/fuzz/TARGET` has each one's seeds and past findings, which every test run replays.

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

type Target = fn(&[u8]);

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

/// With whether the stream was refused.
fn decode<M: DeserializeOwned>(bytes: &[u8], step: usize) -> (Vec<(u32, Frame<M>)>, bool) {
    let (mut decoder, mut frames) = (FrameDecoder::new(4096), Vec::new());
    for piece in bytes.chunks(step) {
        decoder.push(piece);
        loop {
            match decoder.pop() {
                Ok(Some((channel, frame, _))) => frames.push((channel, frame)),
                Ok(None) => break,
                Err(_) => return (frames, true),
            }
        }
    }
    (frames, false)
}

fn frames(bytes: &[u8]) {
    fn read<M: DeserializeOwned + Serialize>(bytes: &[u8]) {
        let written = |(frames, is_refused): (Vec<(u32, Frame<M>)>, bool)| {
            let mut wire = Vec::new();
            frames.iter().for_each(|(channel, frame)| _ = frame.encode(*channel, &mut wire));
            (wire, is_refused)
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

/// Otherwise nearly every mutation would be refused at its header's checksum.
fn with_checksums(bytes: &[u8]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for block in bytes.chunks_exact_mut(512).filter(|block| block[257..262] == *b"ustar") {
        block[148..156].fill(b' ');
        let sum: u32 = block.iter().copied().map(u32::from).sum();
        block[148..155].copy_from_slice(format!("{sum:06o}\0").as_bytes());
    }
    bytes
}

/// It is applied twice, so that the second meets the links of the first.
fn layers(bytes: &[u8]) {
    let (top, tar) = (tempfile::tempdir().expect("a directory"), with_checksums(bytes));
    let (root, canary) = (top.path().join("root"), top.path().join("canary"));
    fs::create_dir(&root).and(fs::write(&canary, "x")).expect("a root and a canary");
    let state = || {
        canary.symlink_metadata().map(|file| (file.mode(), file.nlink(), file.len(), file.mtime_nsec())).ok()
    };
    let before = state();
    for _ in 0..2 {
        drop(decompress(&tar[..]).and_then(|tar| {
            flashpan_layer::apply(&root, tar.take(1 << 20), UnpackLimits { bytes: 1 << 20 })
        }));
    }
    let beside = fs::read_dir(top.path()).expect("the directory").count();
    assert_eq!((state(), beside), (before, 2), "the layer reached outside its root");
}

fn eval(bytes: &[u8]) {
    flashpan_eval::fuzz(bytes, &RULES);
}

fn dockerfile(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    flashpan_builder::fuzz(&text);
    drop(DockerIgnore::parse(&text).map(|ignore| ignore.is_ignored("a/b.c".as_ref())));
    drop(text.parse::<flashpan_image::name::Reference>());
}

fn request(bytes: &[u8]) {
    match flashpan_server::parse_body::<ExecuteRequest>(bytes) {
        Ok(request) if request.cases.is_some() => drop(request.into_trial(&RULES)),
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
                (1..=16).for_each(|part| target(&bytes[..bytes.len() * part / 16]));
            }
        }
    }
}
