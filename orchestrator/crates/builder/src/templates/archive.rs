//! Turns an uploaded archive into the sources of a `COPY`.
//!
//! Entries go from one tar into another, so no name or link in the upload ever meets the host's file system. The
//! result is unpacked like any untrusted layer.

use std::cell::Cell;
use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use flashpan_image::compression::decompress;
use flashpan_layer::normalize;
use flashpan_protocol::User;
use flashpan_types::policy::quote;
use tar::{Archive, Builder, EntryType, Header};

use crate::copy_sources::{CopySources, SourceOwners, add_dir};

const MAX_BYTES: u64 = 4 << 30;
const MAX_ENTRIES: usize = 500_000;
const MAX_PATH: usize = 4096;
/// This bounds the names of all directories together, which are held in memory.
const MAX_DIR_BYTES: usize = 16 << 20;
/// This bounds an entry's long name and extended headers, which are held in memory.
const MAX_HEADERS: u64 = 64 << 10;

/// A `BudgetedReader` fails once it has read more bytes than `budget` allows.
struct BudgetedReader<'a, R> {
    inner: R,
    budget: &'a Cell<u64>,
}

impl<R: Read> Read for BudgetedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.inner.read(buffer)?;
        let left = self.budget.get().checked_sub(length as u64);
        self.budget.set(left.ok_or_else(|| io::Error::other("an entry's headers exceed 64 KiB"))?);
        Ok(length)
    }
}

/// Returns the part of `source` before its first wildcard. The client has matched the wildcards already, and names
/// each file from the root of its build context.
fn path_before_wildcards(source: &str) -> PathBuf {
    normalize(&source.split('/').take_while(|part| !part.contains(['*', '?', '[', '{'])).collect::<PathBuf>())
}

/// Normalizes a path from the archive, and refuses a path that is too long or leaves the build context.
fn checked_path(path: &Path) -> Result<PathBuf> {
    let is_plain = path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    let shown = || quote(&path.to_string_lossy());
    ensure!(is_plain, "the path {} in its archive leaves the context", shown());
    ensure!(path.as_os_str().len() <= MAX_PATH, "the path {} in its archive is too long", shown());
    Ok(normalize(path))
}

/// Copies the entries of `upload` that are under `source` into the empty file `out`. As in Docker, a directory gives
/// its content, and a file goes by its base name.
pub fn extract_sources(upload: impl Read, source: &str, out: File) -> Result<CopySources> {
    let source_root = path_before_wildcards(source);
    let budget = Cell::new(MAX_HEADERS);
    let mut archive = Archive::new(BudgetedReader { inner: decompress(upload)?, budget: &budget });
    let mut sources = Builder::new(BufWriter::with_capacity(256 << 10, &out));
    let mut dirs = HashSet::new();
    let mut dir_bytes = 0;
    let mut bytes = 0u64;
    let mut is_found = false;
    let mut is_one_file = false;

    for (count, entry) in archive.entries()?.enumerate() {
        let mut entry = entry.context("its upload is no whole tar archive")?;
        bytes = bytes.saturating_add(entry.size()).saturating_add(MAX_HEADERS - budget.get());
        ensure!(
            bytes <= MAX_BYTES && count < MAX_ENTRIES && dir_bytes <= MAX_DIR_BYTES,
            "its archive unpacks to more than {} GiB or has too many files; copy less in one step",
            MAX_BYTES >> 30
        );
        budget.set(entry.size());
        let path = checked_path(&entry.path()?)?;
        let kind = entry.header().entry_type();
        let name = path.strip_prefix(&source_root).ok().filter(|_| kind != EntryType::XGlobalHeader);
        is_found |= name.is_some();
        let name = match name {
            Some(name) if !name.as_os_str().is_empty() => Some(name),
            Some(_) if !kind.is_dir() => {
                is_one_file = true;
                Some(source_root.file_name().context("the root of its archive is no directory")?.as_ref())
            }
            _ => None,
        };
        if let Some(name) = name {
            // A wildcard may have matched files without their directories, which need an owner too.
            let new_ancestors: Vec<_> =
                name.ancestors().skip(1).take_while(|dir| !dirs.contains(*dir)).collect();
            for dir in new_ancestors.iter().rev().filter(|dir| !dir.as_os_str().is_empty()) {
                add_dir(&mut sources, dir, User::with_uid_and_gid(0))?;
            }
            for dir in new_ancestors.into_iter().chain(kind.is_dir().then_some(name)) {
                dir_bytes += dir.as_os_str().len();
                dirs.insert(dir.to_owned());
            }
            append_entry(&mut sources, &mut entry, name, &source_root)?;
        }
        io::copy(&mut entry, &mut io::sink())?;
        budget.set(MAX_HEADERS);
    }
    ensure!(
        is_found,
        "its archive has nothing at {}; check the source",
        quote(&source_root.to_string_lossy())
    );
    sources.into_inner()?.flush()?;
    CopySources::from_tar(out, is_one_file, SourceOwners::Ignored)
}

/// Appends an entry under a new header, which keeps only the type, the mode and the time.
fn append_entry(
    sources: &mut Builder<impl Write>,
    entry: &mut tar::Entry<'_, impl Read>,
    name: &Path,
    source_root: &Path,
) -> Result<()> {
    let kind = entry.header().entry_type();
    let mut header = Header::new_gnu();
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
            sources.append_data(&mut header, name, &mut content)?;
            ensure!(content.limit() == 0, "its archive ends inside {shown}");
        }
        EntryType::Directory | EntryType::Fifo => sources.append_data(&mut header, name, io::empty())?,
        EntryType::Symlink => sources.append_link(&mut header, name, target)?,
        EntryType::Link => {
            let target = checked_path(&target)?;
            let target = target
                .strip_prefix(source_root)
                .ok()
                .with_context(|| format!("{shown} links outside its source"))?;
            sources.append_link(&mut header, name, target)?;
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
            assert_eq!(path_before_wildcards(source), Path::new(part));
        }
    }

    #[test]
    fn a_name_without_end_is_not_read_into_memory() {
        let mut header = Header::new_gnu();
        header.set_entry_type(EntryType::GNULongName);
        header.set_size(1 << 40);
        header.set_cksum();
        let endless = header.as_bytes().chain(io::repeat(b'a'));
        let error = extract_sources(endless, ".", tempfile::tempfile().unwrap()).unwrap_err();
        assert!(format!("{error:#}").contains("headers exceed"), "{error:#}");
    }
}
