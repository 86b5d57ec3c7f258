//! The files that a program may execute, and the dynamic loaders that they need.

use std::fs::{self, File};
use std::io::Read;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use flashpan_confine::landlock;
use flashpan_protocol::Restrictions;

use super::spawn;
use crate::fault::misfit;
use crate::guest::Guest;

const PT_INTERP: u32 = 3;
const PT_NOTE: u32 = 4;
const PT_GNU_STACK: u32 = 0x6474_e551;

/// Both hold paths without links.
#[derive(Debug)]
pub struct Commands {
    pub files: Vec<PathBuf>,
    pub loaders: Vec<PathBuf>,
}

impl Commands {
    /// `first` is allowed besides those that are listed.
    pub fn find(guest: &Guest, first: Option<&String>, asked: &Restrictions) -> Result<Option<Commands>> {
        let Some(names) = &asked.commands else { return Ok(None) };
        let is_shared =
            |file: &Path| asked.copied.iter().any(|(share, _)| file.starts_with(guest.locate(share)));
        let mut commands = Commands { files: Vec::new(), loaders: Vec::new() };
        for name in first.into_iter().chain(names) {
            let found = match name.contains('/') {
                true => guest.config.workspace.join(name).canonicalize().ok().filter(|file| file.is_file()),
                // A name means the image's command, whatever a share puts in its place.
                false => spawn::find(&guest.config, name)
                    .filter(|file| !is_shared(file))
                    .and_then(|file| file.canonicalize().ok())
                    .filter(|file| !is_shared(file)),
            };
            let Some(file) = found else {
                bail!(misfit(format!("the image has no command {name:?}; take it out of `commands.allow`")));
            };
            commands.loaders.extend(loader_of(&file).filter(|loader| !commands.loaders.contains(loader)));
            commands.files.push(file);
        }
        Ok(Some(commands))
    }

    /// The loaders must be in place by now, since a rule is about a file and not a name.
    pub fn ruleset(&self) -> Result<OwnedFd> {
        landlock::only_execute(&[&self.files[..], &self.loaders].concat())
    }

    /// For reporting only: the kernel decides.
    pub fn include(&self, file: &fs::Metadata) -> bool {
        let is_same = |allowed: fs::Metadata| (allowed.dev(), allowed.ino()) == (file.dev(), file.ino());
        self.files.iter().filter_map(|allowed| fs::metadata(allowed).ok()).any(is_same)
    }
}

fn number<const N: usize>(elf: &[u8], at: usize) -> Option<usize> {
    let mut bytes = [0; 8];
    bytes[..N].copy_from_slice(elf.get(at..)?.get(..N)?);
    usize::try_from(u64::from_le_bytes(bytes)).ok()
}

/// Where a 64-bit, little-endian ELF file has the program header of this kind.
fn header(elf: &[u8], kind: u32) -> Option<Range<usize>> {
    let table = number::<8>(elf.starts_with(b"\x7fELF\x02\x01").then_some(elf)?, 32)?;
    let places = (0..number::<2>(elf, 56)?).map_while(|index| table.checked_add(index * 56));
    places
        .map_while(|at| Some(at..at.checked_add(56)?))
        .find(|place| elf.get(place.clone()).is_some_and(|header| header.starts_with(&kind.to_le_bytes())))
}

fn loader_of(file: &Path) -> Option<PathBuf> {
    let mut head = Vec::new();
    File::open(file).ok()?.take(16 << 10).read_to_end(&mut head).ok()?;
    let name = head.get(number::<8>(&head, header(&head, PT_INTERP)?.start + 8)?..)?;
    Path::new(std::ffi::CStr::from_bytes_until_nul(name).ok()?.to_str().ok()?).canonicalize().ok()
}

/// A loader must be executable, yet started by hand it runs any file. This copy asks for an interpreter
/// with no name, which the kernel refuses in a program and does not look at in a loader.
pub fn disarm(loader: &Path) -> Result<Vec<u8>> {
    let mut elf = fs::read(loader)?;
    let spare = header(&elf, PT_NOTE).or_else(|| header(&elf, PT_GNU_STACK));
    let spare = spare.with_context(|| {
        misfit(format!("`commands.allow` cannot hold with the loader {loader:?}; leave it out"))
    })?;
    elf[spare.clone()].fill(0);
    elf[spare][..4].copy_from_slice(&PT_INTERP.to_le_bytes());
    Ok(elf)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;
    use std::process::Command;

    use super::*;

    #[test]
    fn a_disarmed_loader_cannot_be_started_by_hand() {
        let loader = loader_of(Path::new("/bin/sh")).unwrap();
        let dir = tempfile::tempdir().unwrap();
        let copy = dir.path().join("loader");
        fs::write(&copy, disarm(&loader).unwrap()).unwrap();
        fs::set_permissions(&copy, fs::Permissions::from_mode(0o755)).unwrap();
        let runs =
            |loader| Command::new(loader).arg("/bin/true").output().is_ok_and(|ran| ran.status.success());
        assert_eq!([loader, copy].map(runs), [true, false]);
    }

    #[test]
    fn a_table_beyond_the_file_holds_no_header() {
        let mut elf = [0xff; 64];
        elf[..6].copy_from_slice(b"\x7fELF\x02\x01");
        assert_eq!(header(&elf, PT_INTERP), None);
    }
}
