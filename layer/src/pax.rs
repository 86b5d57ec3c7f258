//! This module parses a tar's PAX extended headers.
//!
//! The `tar` crate splits them at newlines, which loses the records that follow a binary value.

use anyhow::{Context, Result};
use tar::{EntryType, Header};

/// A tar is made of blocks of this size.
pub const BLOCK_BYTES: usize = 512;

/// An entry's long names and extended header are held in memory, and may take this many bytes.
pub const MAX_HEADER_BYTES: u64 = 1 << 20;

/// `PaxRecords` holds the keys and values of one extended header, in their order.
#[derive(Debug, Default)]
pub struct PaxRecords<'a>(Vec<(&'a [u8], &'a [u8])>);

impl<'a> PaxRecords<'a> {
    /// Parses an extended header. Each record is `LENGTH KEY=VALUE` and a newline, where the length counts all of that.
    pub fn parse(mut bytes: &'a [u8]) -> Result<PaxRecords<'a>> {
        let mut records = Vec::new();
        let mut take_record = |bytes: &'a [u8]| {
            let space = bytes.iter().position(|&byte| byte == b' ')?;
            let (record, rest) =
                bytes.split_at_checked(str::from_utf8(&bytes[..space]).ok()?.parse().ok()?)?;
            let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
            let (key, value) = pair.split_at(pair.iter().position(|&byte| byte == b'=')?);
            records.push((key, &value[1..]));
            Some(rest)
        };
        while bytes.first().is_some_and(|&byte| byte != 0) {
            bytes = take_record(bytes).context("an extended header is malformed")?;
        }
        Ok(PaxRecords(records))
    }

    /// Finds and parses the extended header in the bytes between one entry's content and the next entry's.
    pub(crate) fn find_in_headers(headers: &'a [u8]) -> Result<PaxRecords<'a>> {
        let mut rest = &headers[headers.len() % BLOCK_BYTES..];
        while let Some((block, after)) = rest.split_at_checked(BLOCK_BYTES) {
            let header = Header::from_byte_slice(block);
            let size = usize::try_from(header.entry_size()?)?.min(after.len());
            match header.entry_type() {
                EntryType::XHeader => return PaxRecords::parse(&after[..size]),
                EntryType::GNULongName | EntryType::GNULongLink => {
                    rest = &after[size.next_multiple_of(BLOCK_BYTES)..]
                }
                _ => break,
            }
        }
        Ok(PaxRecords::default())
    }

    /// Returns each record's key and value.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (&'a [u8], &'a [u8])> {
        self.0.iter().copied()
    }

    /// Returns the value of the last record with this key.
    pub(crate) fn get(&self, wanted: &str) -> Option<&'a [u8]> {
        self.0.iter().rfind(|(key, _)| *key == wanted.as_bytes()).map(|(_, value)| *value)
    }

    /// Returns the value for `key`, if it is a decimal number.
    pub fn number(&self, key: &str) -> Option<u64> {
        str::from_utf8(self.get(key)?).ok()?.parse().ok()
    }
}
