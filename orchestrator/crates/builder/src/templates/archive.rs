//! Turning an uploaded archive into the sources of a `COPY`.
//!
//! It goes from one tar into another, so no name or link in it ever meets the host's file system. What comes out is
//! unpacked as any stranger's layer is.

use std::cell::Cell;
use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use flashpan_image::compression::decompress;
use flashpan_layer::plain;
use flashpan_protocol::User;
use flashpan_types::policy::quote;
use tar::{Archive, Builder, EntryType, Header};

use crate::parcel::{Parcel, add_dir};

const MAX_BYTES: u64 = 4 << 30;
const MAX_ENTRIES: usize = 500_000;
const MAX_PATH: usize = 4096;
/// The names of directories are held in memory.
const MAX_DIR_BYTES: usize = 16 << 20;
/// So are an entry's long name and extended headers.
const MAX_HEADERS: u64 = 64 << 10;

/// Fails once it has read what the cell allows.
struct Metered<'a, R>(R, &'a Cell<u64>);

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        let left = self.1.get().checked_sub(length as u64);
        self.1.set(left.ok_or_else(|| io::Error::other("an entry's headers exceed 64 KiB"))?);
        Ok(length)
    }
}

/// The client has matched the wildcards, and names each file from its context. What counts is the path before them.
fn fixed_part(source: &str) -> PathBuf {
    plain(&source.split('/').take_while(|part| !part.contains(['*', '?', '[', '{'])).collect::<PathBuf>())
}

fn inside(path: &Path) -> Result<PathBuf> {
    let is_plain = path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    let shown = || quote(&path.to_string_lossy());
    ensure!(is_plain, "the path {} in its archive leaves the context", shown());
    ensure!(path.as_os_str().len() <= MAX_PATH, "the path {} in its archive is too long", shown());
    Ok(plain(path))
}

/// As in Docker, a directory gives its content and a file goes by its last name. `out` is an empty file.
pub fn select(upload: impl Read, source: &str, out: File) -> Result<Parcel> {
    let (top, budget) = (fixed_part(source), Cell::new(MAX_HEADERS));
    let mut archive = Archive::new(Metered(decompress(upload)?, &budget));
    let mut parcel = Builder::new(BufWriter::with_capacity(256 << 10, &out));
    let (mut dirs, mut dir_bytes, mut bytes) = (HashSet::new(), 0, 0u64);
    let (mut is_found, mut is_one_file) = (false, false);

    for (count, entry) in archive.entries()?.enumerate() {
        let mut entry = entry.context("its upload is no whole tar archive")?;
        bytes = bytes.saturating_add(entry.size()).saturating_add(MAX_HEADERS - budget.get());
        ensure!(
            bytes <= MAX_BYTES && count < MAX_ENTRIES && dir_bytes <= MAX_DIR_BYTES,
            "its archive unpacks to more than {} GiB or has too many files; copy less in one step",
            MAX_BYTES >> 30
        );
        budget.set(entry.size());
        let (path, kind) = (inside(&entry.path()?)?, entry.header().entry_type());
        let name = path.strip_prefix(&top).ok().filter(|_| kind != EntryType::XGlobalHeader);
        is_found |= name.is_some();
        let name = match name {
            Some(name) if !name.as_os_str().is_empty() => Some(name),
            Some(_) if !kind.is_dir() => {
                is_one_file = true;
                Some(top.file_name().context("the root of its archive is no directory")?.as_ref())
            }
            _ => None,
        };
        if let Some(name) = name {
            // A wildcard may have matched files without their directories, which need an owner too.
            let above: Vec<_> = name.ancestors().skip(1).take_while(|dir| !dirs.contains(*dir)).collect();
            for dir in above.iter().rev().filter(|dir| !dir.as_os_str().is_empty()) {
                add_dir(&mut parcel, dir, User::both(0))?;
            }
            for dir in above.into_iter().chain(kind.is_dir().then_some(name)) {
                dir_bytes += dir.as_os_str().len();
                dirs.insert(dir.to_owned());
            }
            append(&mut parcel, &mut entry, name, &top)?;
        }
        io::copy(&mut entry, &mut io::sink())?;
        budget.set(MAX_HEADERS);
    }
    ensure!(is_found, "its archive has nothing at {}; check the source", quote(&top.to_string_lossy()));
    parcel.into_inner()?.flush()?;
    Parcel::survey(out, is_one_file, false)
}

/// With a new header, which keeps only the type, the mode and the time.
fn append(
    parcel: &mut Builder<impl Write>,
    entry: &mut tar::Entry<'_, impl Read>,
    name: &Path,
    top: &Path,
) -> Result<()> {
    let (kind, mut header) = (entry.header().entry_type(), Header::new_gnu());
    header.set_entry_type(kind);
    header.set_mode(entry.header().mode()? & 0o7777);
    header.set_mtime(entry.header().mtime().unwrap_or(0));
    header.set_uid(0);
    header.set_gid(0);
    header.set_size(0);
    let target = entry.link_name()?.unwrap_or_default().into_owned();
    let shown = quote(&name.to_string_lossy());
    ensure!(target.as_os_str().len() <= MAX_PATH, "the link {shown} is too long");
    match kind {
        EntryType::Regular => {
            let size = entry.size();
            header.set_size(size);
            let mut content = entry.take(size);
            parcel.append_data(&mut header, name, &mut content)?;
            ensure!(content.limit() == 0, "its archive ends inside {shown}");
        }
        EntryType::Directory | EntryType::Fifo => parcel.append_data(&mut header, name, io::empty())?,
        EntryType::Symlink => parcel.append_link(&mut header, name, target)?,
        EntryType::Link => {
            let target = inside(&target)?;
            let target =
                target.strip_prefix(top).ok().with_context(|| format!("{shown} links outside its source"))?;
            parcel.append_link(&mut header, name, target)?;
        }
        _ => bail!("{shown} is no file, directory or link; leave it out"),
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_source_counts_up_to_its_first_wildcard() {
        for (source, part) in
            [("./a/b.txt", "a/b.txt"), ("a/**/b", "a"), ("*.py", ""), (".", ""), ("a/../b/", "b")]
        {
            assert_eq!(fixed_part(source), Path::new(part));
        }
    }

    #[test]
    fn a_name_without_end_is_not_read_into_memory() {
        let mut header = Header::new_gnu();
        header.set_entry_type(EntryType::GNULongName);
        header.set_size(1 << 40);
        header.set_cksum();
        let endless = header.as_bytes().chain(io::repeat(b'a'));
        let error = select(endless, ".", tempfile::tempfile().unwrap()).unwrap_err();
        assert!(format!("{error:#}").contains("headers exceed"), "{error:#}");
    }
}
