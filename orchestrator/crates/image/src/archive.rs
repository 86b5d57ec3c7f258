//! The files that an image is imported from: a directory, or a tar that is read in place.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use flashpan_layer::{pax, plain};
use tar::EntryType;

use super::compression::{self, Compression};
use super::name::Hashed;
use super::oci::MAX_DOCUMENT;
use super::store::Store;
use super::tree::Allowance;

/// An image's archive has a few for each layer. A root tarball's are not needed.
const MAX_MEMBERS: usize = 100_000;
const MAX_LINKS: usize = 8;

#[derive(Debug)]
pub enum Archive {
    Dir(PathBuf),
    Tar { file: File, members: HashMap<PathBuf, Member> },
}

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

/// Reads headers alone, up to the first that is none. An image's archive has no long names.
fn survey(file: &File) -> Result<HashMap<PathBuf, Member>> {
    let (mut members, mut offset, mut block, mut long_size) = (HashMap::new(), 0, [0; pax::BLOCK], None);
    for _ in 0..MAX_MEMBERS {
        let is_read = file.read_exact_at(&mut block, offset).is_ok();
        let mut header = tar::Header::from_byte_slice(&block).clone();
        let stated = header.cksum().ok();
        header.set_cksum();
        let Some(size) = header.entry_size().ok().filter(|_| is_read && stated == header.cksum().ok()) else {
            break;
        };
        let (size, name) = (long_size.take().unwrap_or(size), plain(&header.path()?));
        let target = header.link_name()?.unwrap_or_default();
        offset += pax::BLOCK as u64;
        let member = match header.entry_type() {
            EntryType::Regular => Member::File { offset, size },
            EntryType::Symlink => Member::Link(plain(&name.with_file_name("").join(target))),
            EntryType::Link => Member::Link(plain(&target)),
            // A size of 8 GiB or more stands here.
            EntryType::XHeader => {
                let mut bytes = vec![0; size.min(pax::MAX_BYTES).try_into()?];
                let is_whole = file.read_exact_at(&mut bytes, offset).is_ok();
                long_size = pax::Records::parse(&bytes)
                    .ok()
                    .filter(|_| is_whole)
                    .and_then(|records| records.number("size"));
                Member::Other
            }
            _ => Member::Other,
        };
        members.insert(name, member);
        offset = offset.saturating_add(size.div_ceil(pax::BLOCK as u64).saturating_mul(pax::BLOCK as u64));
    }
    Ok(members)
}

impl Archive {
    /// `-` is standard input.
    pub fn open(path: &Path, store: &Store, allowance: Allowance) -> Result<Archive> {
        if path.is_dir() {
            return Ok(Archive::Dir(path.into()));
        }
        let mut file = File::open(if path == Path::new("-") { Path::new("/dev/stdin") } else { path })?;
        if !file.metadata()?.is_file() || compression::sniff(&file)?.0 != Compression::None {
            // Only a regular file was read from, and only that can be wound back.
            let _ = file.rewind();
            file = Archive::spool(file, store, allowance)?;
        }
        let members = survey(&file)?;
        ensure!(
            !members.is_empty(),
            "it is no tar archive; give an OCI layout, the output of `docker save`, or a root tarball"
        );
        Ok(Archive::Tar { file, members })
    }

    fn spool(input: File, store: &Store, allowance: Allowance) -> Result<File> {
        let (mut packed, mut whole) = (store.stage()?.into_file(), store.stage()?.into_file());
        let size = if input.metadata()?.is_file() {
            packed = input;
            packed.metadata()?.len()
        } else {
            let mut input = Hashed::new(input);
            ensure!(
                compression::copy_within(&mut input, &packed, allowance.total())?,
                Allowance::exceeded(allowance.total())
            );
            packed.rewind().map(|()| input.bytes)?
        };
        let most = allowance.for_compressed(size);
        let fits = compression::copy_within(&mut compression::decompress(packed)?, &mut whole, most);
        ensure!(fits.context("it cannot be decompressed")?, Allowance::exceeded(most));
        Ok(whole)
    }

    pub fn has(&self, name: &str) -> bool {
        self.member(name).is_ok()
    }

    pub fn member(&self, name: &str) -> Result<io::Take<File>> {
        let missing = || format!("it lacks the file {name:?}, so it is incomplete; make it again");
        match self {
            Archive::Dir(dir) => {
                let place = dir.join(flashpan_layer::resolve(dir, name.as_ref())?);
                let size = place.metadata().ok().filter(|found| found.is_file()).with_context(missing)?.len();
                Ok(File::open(place)?.take(size))
            }
            Archive::Tar { file, members } => {
                let follow = |member: &&Member| {
                    if let Member::Link(target) = member { members.get(target) } else { None }
                };
                let last =
                    std::iter::successors(members.get(&plain(name.as_ref())), follow).take(MAX_LINKS).last();
                let Some(&Member::File { offset, size }) = last else { anyhow::bail!(missing()) };
                let mut file = file.try_clone()?;
                Ok(file.seek(SeekFrom::Start(offset)).map(|_| file.take(size))?)
            }
        }
    }

    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        let (mut member, mut bytes) = (self.member(name)?, Vec::new());
        ensure!(member.limit() <= MAX_DOCUMENT, "its file {name:?} exceeds 4 MiB");
        Ok(member.read_to_end(&mut bytes).map(|_| bytes)?)
    }
}
