//! The files that an image is imported from: a directory, or a tar that is read in place.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use flashpan_layer::{normalize, pax};
use tar::EntryType;

use crate::compression::{self, Compression};
use crate::oci::MAX_DOCUMENT_BYTES;
use crate::store::ImageStore;
use crate::unpack_limit::UnpackLimit;

/// At most this many members are listed. An image's archive has a few for each layer, and a root tarball's list is not
/// needed.
const MAX_MEMBERS: usize = 100_000;
const MAX_LINKS: usize = 8;

/// An `ImageArchive` is a directory or an uncompressed tar whose files can be read by name.
#[derive(Debug)]
pub enum ImageArchive {
    Dir(PathBuf),
    Tar { file: File, members: HashMap<PathBuf, Member> },
}

/// A `Member` is one entry of a tar.
#[derive(Debug)]
pub enum Member {
    File {
        offset: u64,
        size: u64,
    },
    /// `docker save` links a layer that it has written before.
    Link(PathBuf),
    Other,
}

/// Lists a tar's members from its headers, up to the first block that is no header. An image's archive has no long
/// names.
fn list_members(file: &File) -> Result<HashMap<PathBuf, Member>> {
    let mut members = HashMap::new();
    let mut offset = 0;
    let mut block = [0; pax::BLOCK_BYTES];
    let mut long_size = None;
    for _ in 0..MAX_MEMBERS {
        if file.read_exact_at(&mut block, offset).is_err() {
            break;
        }
        let mut header = tar::Header::from_byte_slice(&block).clone();
        let stated_checksum = header.cksum().ok();
        header.set_cksum();
        if stated_checksum != header.cksum().ok() {
            break;
        }
        let Ok(size) = header.entry_size() else { break };
        let size = long_size.take().unwrap_or(size);
        let name = normalize(&header.path()?);
        let target = header.link_name()?.unwrap_or_default();
        offset += pax::BLOCK_BYTES as u64;
        let member = match header.entry_type() {
            EntryType::Regular => Member::File { offset, size },
            EntryType::Symlink => Member::Link(normalize(&name.with_file_name("").join(target))),
            EntryType::Link => Member::Link(normalize(&target)),
            // The next member's size stands here if it is 8 GiB or more.
            EntryType::XHeader => {
                let mut bytes = vec![0; size.min(pax::MAX_HEADER_BYTES).try_into()?];
                let is_complete = file.read_exact_at(&mut bytes, offset).is_ok();
                long_size = pax::PaxRecords::parse(&bytes)
                    .ok()
                    .filter(|_| is_complete)
                    .and_then(|records| records.number("size"));
                Member::Other
            }
            _ => Member::Other,
        };
        members.insert(name, member);
        offset = offset
            .saturating_add(size.div_ceil(pax::BLOCK_BYTES as u64).saturating_mul(pax::BLOCK_BYTES as u64));
    }
    Ok(members)
}

impl ImageArchive {
    /// Opens a directory or a tar, which may be compressed. The path `-` is standard input.
    pub fn open(path: &Path, store: &ImageStore, unpack_limit: UnpackLimit) -> Result<ImageArchive> {
        if path.is_dir() {
            return Ok(ImageArchive::Dir(path.into()));
        }
        let mut file = File::open(if path == Path::new("-") { Path::new("/dev/stdin") } else { path })?;
        if !file.metadata()?.is_file() || compression::sniff(&file)?.0 != Compression::None {
            // Only a regular file was read from, and only that can be wound back.
            let _ = file.rewind();
            file = ImageArchive::spool(file, store, unpack_limit)?;
        }
        let members = list_members(&file)?;
        ensure!(
            !members.is_empty(),
            "it is no tar archive; give an OCI layout, the output of `docker save`, or a root tarball"
        );
        Ok(ImageArchive::Tar { file, members })
    }

    /// Decompresses a file or a stream into an unnamed file in the store, within the limit.
    fn spool(mut input: File, store: &ImageStore, unpack_limit: UnpackLimit) -> Result<File> {
        let compressed = if input.metadata()?.is_file() {
            input
        } else {
            let mut copy = store.stage()?.into_file();
            let fits = compression::copy_within(&mut input, &copy, unpack_limit.total())?;
            ensure!(fits, UnpackLimit::exceeded(unpack_limit.total()));
            copy.rewind()?;
            copy
        };
        let size = compressed.metadata()?.len();
        let mut tar = store.stage()?.into_file();
        let max_bytes = unpack_limit.for_compressed(size);
        let fits = compression::copy_within(&mut compression::decompress(compressed)?, &mut tar, max_bytes);
        ensure!(fits.context("it cannot be decompressed")?, UnpackLimit::exceeded(max_bytes));
        Ok(tar)
    }

    /// Returns whether the archive has a regular file of this name.
    pub fn has(&self, name: &str) -> bool {
        self.member(name).is_ok()
    }

    /// Opens a regular file in the archive, following links inside the archive.
    pub fn member(&self, name: &str) -> Result<io::Take<File>> {
        let missing = || format!("it lacks the file {name:?}, so it is incomplete; make it again");
        match self {
            ImageArchive::Dir(dir) => {
                let path = dir.join(flashpan_layer::resolve(dir, name.as_ref())?);
                let size = path.metadata().ok().filter(|found| found.is_file()).with_context(missing)?.len();
                Ok(File::open(path)?.take(size))
            }
            ImageArchive::Tar { file, members } => {
                let follow = |member: &&Member| {
                    if let Member::Link(target) = member { members.get(target) } else { None }
                };
                let last = std::iter::successors(members.get(&normalize(name.as_ref())), follow)
                    .take(MAX_LINKS)
                    .last();
                let Some(&Member::File { offset, size }) = last else { anyhow::bail!(missing()) };
                let mut file = file.try_clone()?;
                file.seek(SeekFrom::Start(offset))?;
                Ok(file.take(size))
            }
        }
    }

    /// Reads a JSON document of the archive into memory.
    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        let mut member = self.member(name)?;
        ensure!(member.limit() <= MAX_DOCUMENT_BYTES, "its file {name:?} exceeds 4 MiB");
        let mut bytes = Vec::new();
        member.read_to_end(&mut bytes)?;
        Ok(bytes)
    }
}
