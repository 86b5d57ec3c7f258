//! `commands.allow` limits a program to executing the listed files, and the dynamic loaders that they need.

use std::ffi::CStr;
use std::fs::{self, File};
use std::io::Read;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use flashpan_confine::landlock;
use flashpan_protocol::Restrictions;

use crate::error::GuestError;
use crate::guest::Guest;
use crate::spawn;

/// A 64-bit, little-endian ELF file starts with these bytes.
const ELF_MAGIC: &[u8] = b"\x7fELF\x02\x01";
// These are the offsets of two fields in the file's header, and of one in a program header.
const E_PHOFF: usize = 32;
const E_PHNUM: usize = 56;
const P_OFFSET: usize = 8;
const PROGRAM_HEADER_BYTES: usize = 56;

const PT_INTERP: u32 = 3;
const PT_NOTE: u32 = 4;
const PT_GNU_STACK: u32 = 0x6474_e551;

/// An `AllowedCommands` lists the files that a program may execute, by paths that have no links in them.
#[derive(Debug)]
pub struct AllowedCommands {
    pub files: Vec<PathBuf>,
    /// The dynamic loaders that those files name.
    pub loaders: Vec<PathBuf>,
}

impl AllowedCommands {
    /// Finds the commands that `restrictions` list, and `always_allowed` besides. Returns `None` if the
    /// restrictions allow every command.
    pub fn find(
        guest: &Guest,
        always_allowed: Option<&String>,
        restrictions: &Restrictions,
    ) -> Result<Option<AllowedCommands>> {
        let Some(names) = &restrictions.commands else { return Ok(None) };
        let is_shared = |file: &Path| {
            restrictions.copied_shares.iter().any(|(share, _)| file.starts_with(guest.resolve(share)))
        };
        let mut commands = AllowedCommands { files: Vec::new(), loaders: Vec::new() };
        for name in always_allowed.into_iter().chain(names) {
            let found = if name.contains('/') {
                guest.config.workspace.join(name).canonicalize().ok().filter(|file| file.is_file())
            } else {
                // A bare name means the image's command, whatever a share puts in its place.
                spawn::find_on_image_path(&guest.config, name)
                    .filter(|file| !is_shared(file))
                    .and_then(|file| file.canonicalize().ok())
                    .filter(|file| !is_shared(file))
            };
            let Some(file) = found else {
                bail!(GuestError::policy(format!(
                    "the image has no command {name:?}; take it out of `commands.allow`"
                )));
            };
            if let Some(loader) = loader_of(&file)
                && !commands.loaders.contains(&loader)
            {
                commands.loaders.push(loader);
            }
            commands.files.push(file);
        }
        Ok(Some(commands))
    }

    /// Makes a ruleset under which only these files can be executed. The loaders' patched copies must be
    /// mounted by now, since a Landlock rule is about a file and not a name.
    pub fn landlock_ruleset(&self) -> Result<OwnedFd> {
        landlock::only_execute(&[&self.files[..], &self.loaders].concat())
    }

    /// Returns whether `file` is one of the commands. This is for reporting only: the kernel decides.
    pub fn contains(&self, file: &fs::Metadata) -> bool {
        let is_same = |allowed: fs::Metadata| allowed.dev() == file.dev() && allowed.ino() == file.ino();
        self.files.iter().filter_map(|allowed| fs::metadata(allowed).ok()).any(is_same)
    }
}

/// Returns a copy of a dynamic loader that works as a loader, but cannot be started as a program.
///
/// A loader must be executable, yet started by hand it runs any file. The copy asks for an interpreter with
/// no name, which the kernel refuses in a program and does not look at in a loader.
pub fn patch_loader(loader: &Path) -> Result<Vec<u8>> {
    let mut elf = fs::read(loader)?;
    let spare_header = find_program_header(&elf, PT_NOTE).or_else(|| find_program_header(&elf, PT_GNU_STACK));
    let spare_header = spare_header.with_context(|| {
        GuestError::policy(format!("`commands.allow` cannot hold with the loader {loader:?}; leave it out"))
    })?;
    let header = &mut elf[spare_header];
    header.fill(0);
    header[..4].copy_from_slice(&PT_INTERP.to_le_bytes());
    Ok(elf)
}

/// Returns the dynamic loader that an ELF file names.
fn loader_of(file: &Path) -> Option<PathBuf> {
    let mut head = Vec::new();
    File::open(file).ok()?.take(16 << 10).read_to_end(&mut head).ok()?;
    let header = find_program_header(&head, PT_INTERP)?;
    let name = head.get(read_le::<8>(&head, header.start + P_OFFSET)?..)?;
    Path::new(CStr::from_bytes_until_nul(name).ok()?.to_str().ok()?).canonicalize().ok()
}

/// Returns where a 64-bit, little-endian ELF file has its first program header of this kind.
fn find_program_header(elf: &[u8], kind: u32) -> Option<Range<usize>> {
    if !elf.starts_with(ELF_MAGIC) {
        return None;
    }
    let table = read_le::<8>(elf, E_PHOFF)?;
    (0..read_le::<2>(elf, E_PHNUM)?)
        .map_while(|index| table.checked_add(index * PROGRAM_HEADER_BYTES))
        .map_while(|start| Some(start..start.checked_add(PROGRAM_HEADER_BYTES)?))
        .find(|range| elf.get(range.clone()).is_some_and(|header| header.starts_with(&kind.to_le_bytes())))
}

/// Reads a little-endian number of `N` bytes.
fn read_le<const N: usize>(elf: &[u8], offset: usize) -> Option<usize> {
    let mut bytes = [0; 8];
    bytes[..N].copy_from_slice(elf.get(offset..)?.get(..N)?);
    usize::try_from(u64::from_le_bytes(bytes)).ok()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;
    use std::process::Command;

    use super::*;

    #[test]
    fn a_patched_loader_cannot_be_started_by_hand() {
        let loader = loader_of(Path::new("/bin/sh")).unwrap();
        let dir = tempfile::tempdir().unwrap();
        let copy = dir.path().join("loader");
        fs::write(&copy, patch_loader(&loader).unwrap()).unwrap();
        fs::set_permissions(&copy, fs::Permissions::from_mode(0o755)).unwrap();
        let runs =
            |loader| Command::new(loader).arg("/bin/true").output().is_ok_and(|ran| ran.status.success());
        assert_eq!([loader, copy].map(runs), [true, false]);
    }

    #[test]
    fn a_table_beyond_the_file_holds_no_header() {
        let mut elf = [0xff; 64];
        elf[..6].copy_from_slice(ELF_MAGIC);
        assert_eq!(find_program_header(&elf, PT_INTERP), None);
    }
}
