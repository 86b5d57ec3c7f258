//! These functions change a file's owner, replace a file, read extended attributes, and walk a directory.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::time::SystemTime;

use flashpan_protocol::User;
use rustix::fs::{Gid, Uid};
use rustix::io::Errno;

/// An `Xattr` is an extended attribute's name and value.
pub type Xattr = (Vec<u8>, Vec<u8>);

/// A `StagedName` is the kind of name that an upload has until it is in place. Such a file is not yet one of the
/// sandbox's, so listings, watches, checkpoints and shares leave it out.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StagedName {
    New,
    /// The upload is about to be renamed over another file.
    Replacement,
}

impl StagedName {
    const ID_DIGITS: usize = 32;

    fn prefix(self) -> &'static str {
        match self {
            StagedName::New => ".flashpan-upload-",
            StagedName::Replacement => ".flashpan-replace-",
        }
    }

    /// Returns a name of this kind that no other upload has.
    pub fn generate(self) -> String {
        let now = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        format!("{}{:08x}{:024x}", self.prefix(), std::process::id(), now.as_nanos())
    }

    /// Returns the kind of the last name in `path`, if that is an upload's.
    pub fn of(path: &Path) -> Option<StagedName> {
        let name = path.file_name()?.to_str()?;
        let is_id =
            |id: &str| id.len() == StagedName::ID_DIGITS && id.bytes().all(|byte| byte.is_ascii_hexdigit());
        [StagedName::New, StagedName::Replacement]
            .into_iter()
            .find(|kind| name.strip_prefix(kind.prefix()).is_some_and(is_id))
    }
}

/// Returns all the extended attributes of an open file.
pub fn read_xattrs(file: &File) -> io::Result<Vec<Xattr>> {
    let mut names = match rustix::fs::flistxattr_query(file) {
        Ok(0) | Err(Errno::OPNOTSUPP) => return Ok(Vec::new()),
        length => vec![0; length?],
    };
    let length = rustix::fs::flistxattr(file, &mut names[..])?;
    let mut xattrs = Vec::new();
    for name in names[..length].split(|&byte| byte == 0).filter(|name| !name.is_empty()) {
        let mut value = match rustix::fs::fgetxattr_query(file, name) {
            // Some file systems list an ACL or a label that they do not have.
            Err(Errno::NODATA | Errno::OPNOTSUPP) => continue,
            length => vec![0; length?],
        };
        let length = rustix::fs::fgetxattr(file, name, &mut value[..])?;
        value.truncate(length);
        xattrs.push((name.to_vec(), value));
    }
    Ok(xattrs)
}

/// Makes `owner` the owner of an open file. With `None` the file stays as it is.
pub fn set_owner(file: impl AsFd, owner: Option<User>) -> rustix::io::Result<()> {
    let Some(owner) = owner else { return Ok(()) };
    rustix::fs::fchown(file, Some(Uid::from_raw(owner.uid)), Some(Gid::from_raw(owner.gid)))
}

/// Writes a new file in the place of whatever the image has at `path`, even a link.
pub fn replace(path: &str, text: &str) -> io::Result<()> {
    // If something stays in the way, the write reports it.
    let _ = fs::remove_file(path);
    if let Some(parent) = Path::new(path).parent() {
        fs::create_dir_all(parent)?;
    }
    fs::write(path, text)
}

/// Visits `top` and everything below it, following no link, so it suits a directory that a program has used.
///
/// The walk continues past what cannot be read, and finds at most `max_entries`. In either case the first
/// error is returned at the end.
pub fn walk(top: &Path, max_entries: usize, mut visit: impl FnMut(&Path, &Metadata)) -> io::Result<()> {
    let mut pending = vec![top.to_owned()];
    let mut found = 1;
    let mut outcome = Ok(());
    while let Some(path) = pending.pop() {
        let mut visit_and_list = || -> io::Result<()> {
            let metadata = fs::symlink_metadata(&path)?;
            visit(&path, &metadata);
            if !metadata.is_dir() {
                return Ok(());
            }
            for entry in fs::read_dir(&path)? {
                found += 1;
                if found > max_entries {
                    return Err(io::Error::other("it has too many entries"));
                }
                pending.push(entry?.path());
            }
            Ok(())
        };
        let visited = visit_and_list();
        outcome = outcome.and(visited);
    }
    outcome
}
