//! This module packs files into a tar stream that is produced as it is read.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io::{self, Cursor, Read};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use tar::{Builder, EntryType, Header};

use crate::format::{XATTR_KEY_PREFIX, is_preserved_xattr};

const BLOCK_BYTES: u64 = crate::pax::BLOCK_BYTES as u64;

/// Linux allows this many bytes for one extended attribute, and for the list of their names.
const MAX_XATTR_BYTES: usize = 64 << 10;

/// A `PackEntry` is one file, directory or link to put in a tar.
#[derive(Debug)]
pub struct PackEntry {
    /// The entry is read from this path. With `None` it is an empty file, as a whiteout is.
    pub source: Option<PathBuf>,
    /// The entry has this path in the tar.
    pub name: PathBuf,
}

/// A `TarPacker` is a reader that yields a tar of its entries. It opens one file at a time, and skips sockets and
/// devices.
#[derive(Debug)]
pub struct TarPacker {
    remaining_entries: std::vec::IntoIter<PackEntry>,
    /// For each file with several hard links, this has the name under which its content was packed.
    first_names: HashMap<FileId, PathBuf>,
    /// The current entry is read as its headers, then its content, then `padding` zeroes.
    headers: Cursor<Vec<u8>>,
    content: Option<io::Take<File>>,
    padding: u64,
    /// The two empty blocks that end a tar have been queued as `padding`.
    has_queued_end: bool,
    xattr_buffer: Vec<u8>,
}

/// A `FileId` is the same for every hard link to one file.
#[derive(Debug, PartialEq, Eq, Hash)]
struct FileId {
    device: u64,
    inode: u64,
}

impl TarPacker {
    /// Creates a reader that packs `entries` in their order.
    pub fn new(entries: Vec<PackEntry>) -> TarPacker {
        TarPacker {
            remaining_entries: entries.into_iter(),
            first_names: HashMap::new(),
            headers: Cursor::default(),
            content: None,
            padding: 0,
            has_queued_end: false,
            xattr_buffer: vec![0; MAX_XATTR_BYTES],
        }
    }

    /// Makes this entry the current one: encodes its headers, and opens its content.
    fn begin_entry(&mut self, PackEntry { source, name }: &PackEntry) -> io::Result<()> {
        let mut builder = Builder::new(Vec::new());
        let mut header = empty_file_header();
        let mut link_target = None;
        if let Some(source) = source {
            let metadata = fs::symlink_metadata(source)?;
            copy_metadata(&metadata, &mut header);
            let file_type = metadata.file_type();
            let id = FileId { device: metadata.dev(), inode: metadata.ino() };
            if file_type.is_dir() {
                header.set_entry_type(EntryType::Directory);
            } else if file_type.is_symlink() {
                header.set_entry_type(EntryType::Symlink);
                link_target = Some(fs::read_link(source)?);
            } else if file_type.is_fifo() {
                header.set_entry_type(EntryType::Fifo);
            } else if !file_type.is_file() {
                return Ok(());
            } else if let Some(first_name) = self.first_names.get(&id) {
                header.set_entry_type(EntryType::Link);
                link_target = Some(first_name.clone());
            } else {
                if metadata.nlink() > 1 {
                    self.first_names.insert(id, name.clone());
                }
                header.set_size(metadata.len());
                self.content = Some(File::open(source)?.take(metadata.len()));
                self.padding = metadata.len().next_multiple_of(BLOCK_BYTES) - metadata.len();
            }
            let records = self.xattr_records(source);
            builder.append_pax_extensions(records.iter().map(|(key, value)| (key.as_str(), &value[..])))?;
        }
        match link_target {
            Some(target) => builder.append_link(&mut header, name, target)?,
            None => builder.append_data(&mut header, name, io::empty())?,
        }
        self.headers = Cursor::new(std::mem::take(builder.get_mut()));
        Ok(())
    }

    /// Returns the key and value of a PAX record for each extended attribute of `source` that layers keep.
    fn xattr_records(&mut self, source: &Path) -> Vec<(String, Vec<u8>)> {
        let length = rustix::fs::llistxattr(source, &mut self.xattr_buffer[..]).unwrap_or(0);
        let names = String::from_utf8_lossy(&self.xattr_buffer[..length]).into_owned();
        let read = |name| {
            let length = rustix::fs::lgetxattr(source, name, &mut self.xattr_buffer[..]).ok()?;
            Some((format!("{XATTR_KEY_PREFIX}{name}"), self.xattr_buffer[..length].to_vec()))
        };
        names.split('\0').filter(|name| is_preserved_xattr(name.as_bytes())).filter_map(read).collect()
    }
}

fn empty_file_header() -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(EntryType::Regular);
    header.set_size(0);
    header.set_mode(0);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    header
}

fn copy_metadata(metadata: &Metadata, header: &mut Header) {
    header.set_mode(metadata.mode() & 0o7777);
    header.set_uid(metadata.uid().into());
    header.set_gid(metadata.gid().into());
    header.set_mtime(metadata.mtime().try_into().unwrap_or(0));
}

impl Read for TarPacker {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let length = self.headers.read(buffer)?;
            if length > 0 || buffer.is_empty() {
                return Ok(length);
            } else if let Some(content) = &mut self.content {
                match content.read(buffer)? {
                    0 if content.limit() > 0 => {
                        return Err(io::Error::other("a file shrank while it was read"));
                    }
                    0 => self.content = None,
                    length => return Ok(length),
                }
            } else if self.padding > 0 {
                let length = io::repeat(0).take(self.padding).read(buffer)?;
                self.padding -= length as u64;
                return Ok(length);
            } else if let Some(entry) = self.remaining_entries.next() {
                let with_name =
                    |error: io::Error| io::Error::new(error.kind(), format!("{:?}: {error}", entry.name));
                self.begin_entry(&entry).map_err(with_name)?;
            } else if self.has_queued_end {
                return Ok(0);
            } else {
                self.has_queued_end = true;
                self.padding = 2 * BLOCK_BYTES;
            }
        }
    }
}
