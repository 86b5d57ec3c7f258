//! These tests show that whatever a layer holds, it changes nothing outside its tree.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use flashpan_layer::{UnpackLimits, apply, select};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tar::{EntryType, Header};

/// Encodes one tar entry without the builder's checks, as an attacker would.
fn entry(kind: EntryType, name: &str, target: &str) -> Vec<u8> {
    let mut header = Header::new_old();
    header.set_entry_type(kind);
    header.set_mode(0o700);
    header.set_size(0);
    header.set_uid(rustix::process::geteuid().as_raw().into());
    header.set_gid(rustix::process::getegid().as_raw().into());
    header.set_mtime(7);
    header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
    header.as_old_mut().linkname[..target.len()].copy_from_slice(target.as_bytes());
    header.set_cksum();
    header.as_bytes().to_vec()
}

/// Describes `dir` and everything below it, in enough detail to show any change.
fn state(dir: &Path) -> Vec<String> {
    let describe = |path: &Path| {
        let metadata = path.symlink_metadata().expect("it was just listed");
        format!("{path:?} {} {} {}", metadata.mode(), metadata.nlink(), metadata.mtime())
    };
    let below = select::all_files(dir).expect("it is ours").into_iter().filter_map(|item| item.source);
    below.chain([dir.into()]).map(|path| describe(&path)).collect()
}

fn path() -> impl Strategy<Value = String> {
    let part = prop::sample::select(
        &["a", "b", "a", "b", "..", ".", "outside", "canary", ".wh.a", ".wh.canary", ".wh..wh..opq"][..],
    );
    (prop::sample::select(&["", "", "/", "HERE/"][..]), prop::collection::vec(part, 1..4))
        .prop_map(|(start, parts)| start.to_owned() + &parts.join("/"))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 400, rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn no_layers_reach_outside_the_root(entries in prop::collection::vec((0..4usize, path(), path()), 1..24)) {
        let top = tempfile::tempdir()?;
        let root = top.path().join("root");
        let outside = top.path().join("outside");
        fs::create_dir(&root)?;
        fs::create_dir(&outside)?;
        fs::write(outside.join("canary"), "x")?;
        let before = state(&outside);
        let here = outside.to_string_lossy();
        // A refused layer does not end the case, so that later ones meet whatever it left.
        for layer in entries.chunks(3) {
            let tar = layer.iter().flat_map(|(kind, name, target)| {
                let kinds = [EntryType::Regular, EntryType::Directory, EntryType::Symlink, EntryType::Link];
                entry(kinds[*kind], &name.replace("HERE", &here), &target.replace("HERE", &here))
            });
            let _ = apply(&root, &tar.collect::<Vec<_>>()[..], UnpackLimits { bytes: 1 << 20 });
        }
        prop_assert_eq!(state(&outside), before);
        prop_assert_eq!(fs::read_dir(top.path())?.count(), 2);
    }
}

#[test]
fn a_name_that_would_fill_the_memory_is_refused() -> anyhow::Result<()> {
    let mut builder = tar::Builder::new(Vec::new());
    let mut header = Header::new_gnu();
    header.set_size(0);
    builder.append_data(&mut header, "a".repeat(2 << 20), std::io::empty())?;
    let error =
        apply(tempfile::tempdir()?.path(), &builder.into_inner()?[..], UnpackLimits { bytes: u64::MAX })
            .unwrap_err();
    assert!(format!("{error:#}").contains("headers exceed"), "{error:#}");
    Ok(())
}
