//! Files as a tar stream that is made as it is read.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Cursor, Read};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use tar::{Builder, EntryType, Header};

use crate::{XATTR_KEY, is_carried};

const BLOCK: u64 = crate::pax::BLOCK as u64;
/// The most that Linux allows for one attribute, and for the list of their names.
const MAX_XATTR: usize = 64 << 10;

#[derive(Debug)]
pub struct Item {
    /// `None` is an empty file, as whiteouts are.
    pub source: Option<PathBuf>,
    pub name: PathBuf,
}

#[derive(Debug)]
pub struct Packer {
    waiting: std::vec::IntoIter<Item>,
    /// The files that have several names, by the first of them.
    linked: HashMap<(u64, u64), PathBuf>,
    head: Cursor<Vec<u8>>,
    content: Option<io::Take<File>>,
    padding: u64,
    is_closed: bool,
    buffer: Vec<u8>,
}

impl Packer {
    pub fn new(items: Vec<Item>) -> Packer {
        let (linked, head, content, padding, is_closed) = Default::default();
        Packer {
            waiting: items.into_iter(),
            linked,
            head,
            content,
            padding,
            is_closed,
            buffer: vec![0; MAX_XATTR],
        }
    }

    fn begin(&mut self, Item { source, name }: &Item) -> io::Result<()> {
        let (mut builder, mut header, mut target) = (Builder::new(Vec::new()), Header::new_gnu(), None);
        header.set_size(0);
        header.set_entry_type(EntryType::Regular);
        let found = source.as_ref().map(fs::symlink_metadata).transpose()?;
        let about = |read: fn(&fs::Metadata) -> u32| found.as_ref().map_or(0, read);
        header.set_mode(about(MetadataExt::mode) & 0o7777);
        header.set_uid(about(MetadataExt::uid).into());
        header.set_gid(about(MetadataExt::gid).into());
        header.set_mtime(found.as_ref().and_then(|found| found.mtime().try_into().ok()).unwrap_or(0));

        if let Some((source, found)) = source.as_ref().zip(found) {
            let (kind, identity) = (found.file_type(), (found.dev(), found.ino()));
            if kind.is_dir() {
                header.set_entry_type(EntryType::Directory);
            } else if kind.is_symlink() {
                header.set_entry_type(EntryType::Symlink);
                target = Some(fs::read_link(source)?);
            } else if kind.is_fifo() {
                header.set_entry_type(EntryType::Fifo);
            } else if !kind.is_file() {
                return Ok(());
            } else if let Some(first) = self.linked.get(&identity) {
                header.set_entry_type(EntryType::Link);
                target = Some(first.clone());
            } else {
                self.linked.extend((found.nlink() > 1).then(|| (identity, name.clone())));
                header.set_size(found.len());
                self.content = Some(File::open(source)?.take(found.len()));
                self.padding = found.len().next_multiple_of(BLOCK) - found.len();
            }
            let attributes = self.attributes(source);
            builder
                .append_pax_extensions(attributes.iter().map(|(key, value)| (key.as_str(), &value[..])))?;
        }
        match target {
            Some(target) => builder.append_link(&mut header, name, target)?,
            None => builder.append_data(&mut header, name, io::empty())?,
        }
        self.head = Cursor::new(std::mem::take(builder.get_mut()));
        Ok(())
    }

    fn attributes(&mut self, source: &Path) -> Vec<(String, Vec<u8>)> {
        let length = rustix::fs::llistxattr(source, &mut self.buffer[..]).unwrap_or(0);
        let names = String::from_utf8_lossy(&self.buffer[..length]).into_owned();
        let read = |name| {
            let length = rustix::fs::lgetxattr(source, name, &mut self.buffer[..]).ok()?;
            Some((format!("{XATTR_KEY}{name}"), self.buffer[..length].to_vec()))
        };
        names.split('\0').filter(|name| is_carried(name.as_bytes())).filter_map(read).collect()
    }
}

impl Read for Packer {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let length = self.head.read(buffer)?;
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
            } else if let Some(item) = self.waiting.next() {
                let named =
                    |error: io::Error| io::Error::new(error.kind(), format!("{:?}: {error}", item.name));
                self.begin(&item).map_err(named)?;
            } else if std::mem::replace(&mut self.is_closed, true) {
                return Ok(0);
            } else {
                self.padding = 2 * BLOCK;
            }
        }
    }
}
