//! These functions change a file's owner, replace a file, and walk a directory.

use std::fs::{self, Metadata};
use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use flashpan_protocol::User;
use rustix::fs::{Gid, Uid};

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
