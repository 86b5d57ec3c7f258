//! An entry describes a file to the caller, with the metadata that a caller has attached to the file.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::SystemTime;

use flashpan_layer::account;
use flashpan_protocol::long_lived::{FileInfo, MAX_LABEL_BYTES};
use rustix::fs::XattrFlags;

use crate::sys::files;

/// Metadata is kept in extended attributes with this prefix, where E2B keeps it and its programs look for it.
const XATTR_PREFIX: &str = "user.e2b.";

/// An `AccountNames` holds the sandbox's tables of users and groups, to name the owners of files.
#[derive(Debug)]
pub struct AccountNames {
    passwd: String,
    group: String,
}

impl AccountNames {
    /// Reads `/etc/passwd` and `/etc/group`.
    pub fn read() -> AccountNames {
        let root = Path::new("/");
        AccountNames {
            passwd: account::read_text_file(root, "/etc/passwd"),
            group: account::read_text_file(root, "/etc/group"),
        }
    }

    /// Returns the entry for `path`. A link is described itself, with its target.
    pub fn describe(&self, path: &Path) -> io::Result<Box<FileInfo>> {
        let stat = fs::symlink_metadata(path)?;
        let mut target = None;
        if stat.is_symlink() {
            let resolved = path.canonicalize().or_else(|_| fs::read_link(path))?;
            target = Some(resolved.to_string_lossy().into_owned());
        }
        Ok(Box::new(FileInfo {
            path: path.to_string_lossy().into_owned(),
            is_dir: fs::metadata(path).ok().map(|followed| followed.is_dir()),
            size: stat.len(),
            mode: stat.mode(),
            owner: name_or_id(&self.passwd, stat.uid()),
            group: name_or_id(&self.group, stat.gid()),
            modified: stat.modified()?.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default(),
            target,
            metadata: read_metadata(path),
        }))
    }
}

/// Returns the name that `table` gives to `id`, or else the number.
fn name_or_id(table: &str, id: u32) -> String {
    let name = account::find_row(table, &id.to_string()).and_then(|(_, row)| row.first().copied());
    name.map_or(id.to_string(), |name| format!("{name:.256}"))
}

/// Reads as much of a file's metadata as fits the protocol's limit.
fn read_metadata(path: &Path) -> BTreeMap<String, String> {
    let mut names = [0; MAX_LABEL_BYTES];
    let mut value = [0; MAX_LABEL_BYTES];
    let mut bytes_left = MAX_LABEL_BYTES;
    let names_length = rustix::fs::listxattr(path, &mut names[..]).unwrap_or(0);
    let read_pair = |name: &[u8]| {
        let key = str::from_utf8(name).ok()?.strip_prefix(XATTR_PREFIX)?;
        let length = rustix::fs::getxattr(path, name, &mut value[..]).ok()?;
        bytes_left = bytes_left.checked_sub(key.len() + length)?;
        Some((key.to_owned(), String::from_utf8_lossy(&value[..length]).into_owned()))
    };
    names[..names_length].split(|&byte| byte == 0).filter_map(read_pair).collect()
}

/// Replaces all the metadata of `file`.
pub fn replace_metadata(file: &File, metadata: &BTreeMap<String, String>) -> io::Result<()> {
    // The user may be allowed to write the file but not to read its attributes, and has then been shown none.
    for (name, _) in files::read_xattrs(file).unwrap_or_default() {
        if name.starts_with(XATTR_PREFIX.as_bytes()) {
            rustix::fs::fremovexattr(file, &name[..])?;
        }
    }
    for (key, value) in metadata {
        rustix::fs::fsetxattr(file, format!("{XATTR_PREFIX}{key}"), value.as_bytes(), XattrFlags::empty())?;
    }
    Ok(())
}
