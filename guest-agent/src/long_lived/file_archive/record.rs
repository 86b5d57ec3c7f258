//! These are an archive's records, and their bytes.
//!
//! A record is a tag and its fields in order. A number is eight bytes, little-endian, and a string is its length and
//! its bytes.

use std::io::{self, Read, Write};

use rustix::fs::{Timespec, Timestamps};

use crate::sys::files::Xattr;

/// No name, link or extended attribute is longer.
const MAX_STRING_BYTES: u64 = 64 << 10;

/// A `Record` describes one entry of the current directory, or a part of one.
#[derive(Debug, PartialEq)]
pub enum Record {
    /// The directory's entries follow, and then `End`. An opaque one replaces what the image has in its place.
    Dir {
        name: Vec<u8>,
        attributes: Attributes,
        is_opaque: bool,
    },
    /// The file's `Extent`s follow, and then `End`. The rest of it is holes.
    File {
        name: Vec<u8>,
        attributes: Attributes,
        size: u64,
    },
    /// This many bytes of content follow.
    Extent {
        offset: u64,
        length: u64,
    },
    Symlink {
        name: Vec<u8>,
        attributes: Attributes,
        target: Vec<u8>,
    },
    /// This is a FIFO or a socket, as its mode says.
    Node {
        name: Vec<u8>,
        attributes: Attributes,
    },
    /// This is another name for the tree's `File`, `Symlink` or `Node` with this number, counted from 0.
    HardLink {
        name: Vec<u8>,
        number: u64,
    },
    /// The image's entry of this name has been removed.
    Removed {
        name: Vec<u8>,
    },
    End,
}

/// `Attributes` are all of an inode's metadata that can be set.
#[derive(Debug, PartialEq)]
pub struct Attributes {
    /// The mode includes the bits for the file's type.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub accessed: Timespec,
    pub modified: Timespec,
    pub xattrs: Vec<Xattr>,
}

impl Attributes {
    /// Returns the times as `utimensat` takes them.
    pub fn times(&self) -> Timestamps {
        Timestamps { last_access: self.accessed, last_modification: self.modified }
    }
}

impl Record {
    /// Writes the record to `archive`.
    pub fn write(&self, archive: &mut impl Write) -> io::Result<()> {
        let mut encoder = Encoder(Vec::new());
        match self {
            Record::Dir { name, attributes, is_opaque } => {
                encoder.tag(b'd').string(name).attributes(attributes).number(u64::from(*is_opaque))
            }
            Record::File { name, attributes, size } => {
                encoder.tag(b'f').string(name).attributes(attributes).number(*size)
            }
            Record::Extent { offset, length } => encoder.tag(b'x').number(*offset).number(*length),
            Record::Symlink { name, attributes, target } => {
                encoder.tag(b's').string(name).attributes(attributes).string(target)
            }
            Record::Node { name, attributes } => encoder.tag(b'n').string(name).attributes(attributes),
            Record::HardLink { name, number } => encoder.tag(b'h').string(name).number(*number),
            Record::Removed { name } => encoder.tag(b'r').string(name),
            Record::End => encoder.tag(b'e'),
        };
        archive.write_all(&encoder.0)
    }

    /// Reads the next record of `archive`.
    pub fn read(archive: &mut impl Read) -> io::Result<Record> {
        let mut tag = [0];
        archive.read_exact(&mut tag)?;
        let mut next = Decoder(archive);
        Ok(match tag[0] {
            b'd' => Record::Dir {
                name: next.string()?,
                attributes: next.attributes()?,
                is_opaque: next.number()? != 0,
            },
            b'f' => {
                Record::File { name: next.string()?, attributes: next.attributes()?, size: next.number()? }
            }
            b'x' => Record::Extent { offset: next.number()?, length: next.number()? },
            b's' => Record::Symlink {
                name: next.string()?,
                attributes: next.attributes()?,
                target: next.string()?,
            },
            b'n' => Record::Node { name: next.string()?, attributes: next.attributes()? },
            b'h' => Record::HardLink { name: next.string()?, number: next.number()? },
            b'r' => Record::Removed { name: next.string()? },
            b'e' => Record::End,
            _ => return Err(damaged()),
        })
    }
}

/// Returns the error for an archive that does not follow the format.
pub fn damaged() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the stored files are damaged")
}

struct Encoder(Vec<u8>);

impl Encoder {
    fn tag(&mut self, tag: u8) -> &mut Encoder {
        self.0.push(tag);
        self
    }

    fn number(&mut self, number: u64) -> &mut Encoder {
        self.0.extend(number.to_le_bytes());
        self
    }

    fn string(&mut self, bytes: &[u8]) -> &mut Encoder {
        self.number(bytes.len() as u64).0.extend(bytes);
        self
    }

    fn attributes(&mut self, attributes: &Attributes) -> &mut Encoder {
        let Attributes { mode, uid, gid, accessed, modified, xattrs } = attributes;
        self.number((*mode).into()).number((*uid).into()).number((*gid).into());
        for time in [accessed, modified] {
            self.number(time.tv_sec.cast_unsigned()).number(time.tv_nsec.cast_unsigned());
        }
        self.number(xattrs.len() as u64);
        for (name, value) in xattrs {
            self.string(name).string(value);
        }
        self
    }
}

struct Decoder<R>(R);

impl<R: Read> Decoder<R> {
    fn number(&mut self) -> io::Result<u64> {
        let mut bytes = [0; 8];
        self.0.read_exact(&mut bytes)?;
        Ok(u64::from_le_bytes(bytes))
    }

    fn small_number(&mut self) -> io::Result<u32> {
        self.number()?.try_into().map_err(|_| damaged())
    }

    fn string(&mut self) -> io::Result<Vec<u8>> {
        let length = self.small_number()?;
        if u64::from(length) > MAX_STRING_BYTES {
            return Err(damaged());
        }
        let mut bytes = vec![0; length as usize];
        self.0.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    fn time(&mut self) -> io::Result<Timespec> {
        Ok(Timespec { tv_sec: self.number()?.cast_signed(), tv_nsec: self.number()?.cast_signed() })
    }

    fn attributes(&mut self) -> io::Result<Attributes> {
        Ok(Attributes {
            mode: self.small_number()?,
            uid: self.small_number()?,
            gid: self.small_number()?,
            accessed: self.time()?,
            modified: self.time()?,
            xattrs: (0..self.number()?)
                .map(|_| Ok((self.string()?, self.string()?)))
                .collect::<io::Result<_>>()?,
        })
    }
}
