//! Describing a file, with the metadata that a caller has given it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::SystemTime;

use flashpan_layer::account;
use flashpan_protocol::resident::{Entry, MAX_LABEL};
use rustix::fs::XattrFlags;

/// Where E2B keeps it, and where programs written for that look.
const PREFIX: &str = "user.e2b.";

/// The sandbox's users and groups.
#[derive(Debug)]
pub struct Names([String; 2]);

impl Names {
    pub fn read() -> Names {
        Names(["/etc/passwd", "/etc/group"].map(|table| account::read("/".as_ref(), table)))
    }

    fn of(&self, table: usize, id: u32) -> String {
        let name = account::row(&self.0[table], &id.to_string()).and_then(|(_, row)| row.first().copied());
        name.map_or(id.to_string(), |name| format!("{name:.256}"))
    }

    pub fn describe(&self, path: &Path) -> io::Result<Box<Entry>> {
        let own = fs::symlink_metadata(path)?;
        let target =
            own.is_symlink().then(|| path.canonicalize().or_else(|_| fs::read_link(path))).transpose()?;
        Ok(Box::new(Entry {
            path: path.to_string_lossy().into_owned(),
            is_dir: fs::metadata(path).ok().map(|real| real.is_dir()),
            size: own.len(),
            mode: own.mode(),
            owner: self.of(0, own.uid()),
            group: self.of(1, own.gid()),
            modified: own.modified()?.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default(),
            target: target.map(|target| target.to_string_lossy().into_owned()),
            metadata: metadata(path),
        }))
    }
}

fn metadata(path: &Path) -> BTreeMap<String, String> {
    let (mut names, mut value, mut room) = ([0; MAX_LABEL], [0; MAX_LABEL], MAX_LABEL);
    let length = rustix::fs::listxattr(path, &mut names[..]).unwrap_or(0);
    let pair = |name: &[u8]| {
        let key = str::from_utf8(name).ok()?.strip_prefix(PREFIX)?;
        let length = rustix::fs::getxattr(path, name, &mut value[..]).ok()?;
        room = room.checked_sub(key.len() + length)?;
        Some((key.to_owned(), String::from_utf8_lossy(&value[..length]).into_owned()))
    };
    names[..length].split(|&byte| byte == 0).filter_map(pair).collect()
}

/// Replaces what the file had.
pub fn set_metadata(file: &File, path: &Path, wanted: &BTreeMap<String, String>) -> rustix::io::Result<()> {
    for key in metadata(path).keys() {
        rustix::fs::fremovexattr(file, format!("{PREFIX}{key}"))?;
    }
    wanted.iter().try_for_each(|(key, value)| {
        rustix::fs::fsetxattr(file, format!("{PREFIX}{key}"), value.as_bytes(), XattrFlags::empty())
    })
}
