//! Compressed streams, told apart by their first bytes, since archives often misname them.

use std::io::{self, BufReader, Cursor, Read};

use anyhow::{Result, bail};

const XZ_MEMORY_KIB: u32 = 256 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Compression {
    None,
    Gzip,
    Zstd,
    Xz,
}

impl Compression {
    pub fn of(start: &[u8]) -> Result<Compression> {
        Ok(match start {
            [0x1f, 0x8b, ..] => Compression::Gzip,
            // The second is a frame that readers skip.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Compression::Zstd,
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Compression::Xz,
            [b'B', b'Z', b'h', _, b'1', b'A', ..] => {
                bail!("it is compressed with bzip2; decompress it first")
            }
            _ => Compression::None,
        })
    }

    /// What follows a layer's media type.
    pub fn suffix(self) -> &'static str {
        match self {
            Compression::None => "",
            Compression::Gzip => "+gzip",
            Compression::Zstd => "+zstd",
            Compression::Xz => "+xz",
        }
    }
}

/// Also returns the whole stream again.
pub fn sniff(mut stream: impl Read) -> Result<(Compression, impl Read)> {
    let mut start = Vec::new();
    stream.by_ref().take(6).read_to_end(&mut start)?;
    Ok((Compression::of(&start)?, Cursor::new(start).chain(stream)))
}

pub fn decompress<'a>(stream: impl Read + 'a) -> Result<Box<dyn Read + 'a>> {
    let (compression, stream) = sniff(stream)?;
    let stream = BufReader::with_capacity(128 << 10, stream);
    Ok(match compression {
        Compression::None => Box::new(stream),
        Compression::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(stream)),
        Compression::Zstd => Box::new(zstd::Decoder::with_buffer(stream)?),
        Compression::Xz => Box::new(lzma_rust2::XzReader::new_mem_limit(stream, true, XZ_MEMORY_KIB)),
    })
}

/// Copies up to `most` bytes. Returns whether that was all.
pub fn copy_within(from: &mut impl Read, to: impl io::Write, most: u64) -> io::Result<bool> {
    let mut to = io::BufWriter::with_capacity(256 << 10, to);
    let copied = io::copy(&mut from.take(most.saturating_add(1)), &mut to)?;
    io::Write::flush(&mut to).map(|()| copied <= most)
}
