//! A tar's extended headers. The tar reader splits them at newlines, which loses the records after a binary value.

use anyhow::{Context, Result};
use tar::{EntryType, Header};

pub const BLOCK: usize = 512;
/// For an entry's long names and extended header, which are held in memory.
pub const MAX_BYTES: u64 = 1 << 20;

/// Keys and values, in their order.
#[derive(Debug, Default)]
pub struct Records<'a>(pub(crate) Vec<(&'a [u8], &'a [u8])>);

impl<'a> Records<'a> {
    /// Each is `LENGTH KEY=VALUE` and a newline, where the length counts all of it.
    pub fn parse(mut bytes: &'a [u8]) -> Result<Records<'a>> {
        let mut records = Vec::new();
        let mut take = |bytes: &'a [u8]| {
            let space = bytes.iter().position(|&byte| byte == b' ')?;
            let (record, rest) =
                bytes.split_at_checked(str::from_utf8(&bytes[..space]).ok()?.parse().ok()?)?;
            let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
            let (key, value) = pair.split_at(pair.iter().position(|&byte| byte == b'=')?);
            records.push((key, &value[1..]));
            Some(rest)
        };
        while bytes.first().is_some_and(|&byte| byte != 0) {
            bytes = take(bytes).context("an extended header is malformed")?;
        }
        Ok(Records(records))
    }

    /// From all that lies between one entry's content and the next's.
    pub(crate) fn among(between: &'a [u8]) -> Result<Records<'a>> {
        let mut rest = &between[between.len() % BLOCK..];
        while let Some((block, after)) = rest.split_at_checked(BLOCK) {
            let header = Header::from_byte_slice(block);
            let size = usize::try_from(header.entry_size()?)?.min(after.len());
            match header.entry_type() {
                EntryType::XHeader => return Records::parse(&after[..size]),
                EntryType::GNULongName | EntryType::GNULongLink => {
                    rest = &after[size.next_multiple_of(BLOCK)..]
                }
                _ => break,
            }
        }
        Ok(Records::default())
    }

    pub(crate) fn get(&self, wanted: &str) -> Option<&'a [u8]> {
        self.0.iter().rfind(|(key, _)| *key == wanted.as_bytes()).map(|(_, value)| *value)
    }

    pub fn number(&self, key: &str) -> Option<u64> {
        str::from_utf8(self.get(key)?).ok()?.parse().ok()
    }
}
