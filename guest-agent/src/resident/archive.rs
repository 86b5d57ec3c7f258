//! A container's files as an image layer, and back.

use std::ffi::{OsStr, OsString};
use std::os::fd::AsFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Result, ensure};
use flashpan_layer::{Bounds, Item, MAX_DEPTH, Packer, select};

use super::conduit::Conduit;
use super::errand;
use crate::guest::Guest;
use crate::{export, tree};

/// In a layer a name that starts so is a removal. A real one travels with the other start.
const REMOVAL: &[u8] = b".wh.";
const ESCAPED: &[u8] = b"\x01wh.";
/// The saved files may have filled the disk, and the agent has some of its own.
const SLACK: u64 = 1 << 20;

fn swap(name: &OsStr, from: &[u8], to: &[u8]) -> Option<OsString> {
    name.as_bytes().strip_prefix(from).map(|rest| OsString::from_vec([to, rest].concat()))
}

/// Refuses what could not be restored, while the sandbox is still there to mend it.
fn escape(Item { source, name }: Item) -> Result<Item> {
    let (mut parts, mut escaped) = (name.iter(), PathBuf::new());
    let mark = source.is_none().then(|| parts.next_back()).flatten();
    ensure!(parts.clone().count() < MAX_DEPTH, "a file lies over {MAX_DEPTH} directories deep; remove it");
    for part in parts {
        ensure!(!part.as_bytes().starts_with(ESCAPED), "{name:?} cannot be saved; rename it");
        escaped.push(swap(part, REMOVAL, ESCAPED).as_deref().unwrap_or(part));
    }
    escaped.extend(mark);
    Ok(Item { source, name: escaped })
}

pub fn save(guest: &Guest) -> Result<Conduit> {
    errand::start(None, Some(guest.scratch()?.as_fd()), |errand| {
        let items = select::changes("upper".as_ref(), &export::OWN[1..])?;
        Ok(errand.send_all(Packer::new(items.into_iter().map(escape).collect::<Result<_>>()?))?)
    })
}

pub fn restore(guest: &Guest, disk_bytes: u64) -> Result<Conduit> {
    guest.scratch()?.limit(disk_bytes + SLACK)?;
    errand::start(None, Some(guest.scratch()?.as_fd()), |errand| {
        let (mut layer, mut escaped) = (errand.input(), Vec::new());
        flashpan_layer::apply("/".as_ref(), &mut layer, Bounds { bytes: u64::MAX })?;
        io::copy(&mut layer, &mut io::sink())?;
        tree::walk("upper".as_ref(), usize::MAX, |path, _| {
            let real = path.file_name().and_then(|name| swap(name, ESCAPED, REMOVAL));
            escaped.extend(
                real.map(|real| (Path::new("/").join(path.iter().skip(1).collect::<PathBuf>()), real)),
            );
        })?;
        // What is in a directory comes before it.
        Ok(escaped.iter().rev().try_for_each(|(path, real)| fs::rename(path, path.with_file_name(real)))?)
    })
}
