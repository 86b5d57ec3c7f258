//! Compressed streams, told apart by their first bytes, since archives often misname them.

use std::io::{self, BufReader, Cursor, Read, Write};

use anyhow::{Result, bail};

const XZ_MEMORY_KIB: u32 = 256 << 10;

/// A `Compression` is the format of a stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Compression {
    None,
    Gzip,
    Zstd,
    Xz,
}

impl Compression {
    /// Returns the format of the stream that has these first bytes.
    pub fn of(start: &[u8]) -> Result<Compression> {
        Ok(match start {
            [0x1f, 0x8b, ..] => Compression::Gzip,
            // The second pattern is a frame that readers skip.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Compression::Zstd,
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Compression::Xz,
            [b'B', b'Z', b'h', _, b'1', b'A', ..] => {
                bail!("it is compressed with bzip2; decompress it first")
            }
            _ => Compression::None,
        })
    }

    /// Returns what this format adds to a layer's media type.
    pub fn suffix(self) -> &'static str {
        match self {
            Compression::None => "",
            Compression::Gzip => "+gzip",
            Compression::Zstd => "+zstd",
            Compression::Xz => "+xz",
        }
    }
}

/// Returns a stream's format, and a reader of the whole stream from its start.
pub fn sniff(mut stream: impl Read) -> Result<(Compression, impl Read)> {
    let mut start = Vec::new();
    stream.by_ref().take(6).read_to_end(&mut start)?;
    Ok((Compression::of(&start)?, Cursor::new(start).chain(stream)))
}

/// Returns a reader of a stream's decompressed content, whatever its format.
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

/// Copies a stream, stopping just past `max_bytes`, and returns whether the whole stream was within that limit.
pub fn copy_within(from: &mut impl Read, to: impl Write, max_bytes: u64) -> io::Result<bool> {
    let mut to = io::BufWriter::with_capacity(256 << 10, to);
    let copied = io::copy(&mut from.take(max_bytes.saturating_add(1)), &mut to)?;
    to.flush()?;
    Ok(copied <= max_bytes)
}
