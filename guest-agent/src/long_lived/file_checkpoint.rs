//! A container's files are saved as an image layer, and restored from one.

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Result, ensure};
use flashpan_layer::{MAX_DEPTH, PackEntry, TarPacker, UnpackLimits, select};

use super::file_worker::{self, FileAccess};
use crate::guest::Guest;
use crate::sys::files;

/// The agent writes these paths anew in every container, so they are not saved.
const WRITTEN_BY_AGENT: [&str; 2] = ["etc/resolv.conf", "sys"];

/// In a layer, a name with this prefix is a whiteout: it marks a removal.
const WHITEOUT_PREFIX: &[u8] = b".wh.";
/// A real file whose name looks like a whiteout is saved with this prefix instead.
const ESCAPED_PREFIX: &[u8] = b"\x01wh.";

/// Restoring gets this much extra room, since the saved files may have filled the disk and the agent has
/// some files of its own.
const RESTORE_SLACK_BYTES: u64 = 1 << 20;

/// Starts a file worker that sends all that differs from the image, and returns its socket.
pub fn save(guest: &Guest) -> Result<OwnedFd> {
    file_worker::start(FileAccess::AllFiles, Some(guest.scratch()?.as_fd()), |channel| {
        let changes = select::overlay_changes("upper".as_ref(), &WRITTEN_BY_AGENT)?;
        let escaped = changes.into_iter().map(escape_names).collect::<Result<_>>()?;
        Ok(channel.send_all(TarPacker::new(escaped))?)
    })
}

/// Starts a file worker that unpacks what [`save`] sent, and returns its socket.
pub fn restore(guest: &Guest, disk_bytes: u64) -> Result<OwnedFd> {
    guest.scratch()?.set_limit(disk_bytes + RESTORE_SLACK_BYTES)?;
    file_worker::start(FileAccess::AllFiles, Some(guest.scratch()?.as_fd()), |channel| {
        let mut layer = channel.input();
        flashpan_layer::apply("/".as_ref(), &mut layer, UnpackLimits { bytes: u64::MAX })?;
        io::copy(&mut layer, &mut io::sink())?;
        unescape_names()
    })
}

/// Escapes the real names in an item's path that look like whiteouts. It refuses a path that could not be
/// restored, while the sandbox is still there for the caller to correct that.
fn escape_names(PackEntry { source, name }: PackEntry) -> Result<PackEntry> {
    let mut parts = name.iter();
    // An item with no source is a removal, and the last part of its name is a true whiteout.
    let whiteout = if source.is_none() { parts.next_back() } else { None };
    ensure!(parts.clone().count() < MAX_DEPTH, "a file lies over {MAX_DEPTH} directories deep; remove it");
    let mut escaped = PathBuf::new();
    for part in parts {
        ensure!(!part.as_bytes().starts_with(ESCAPED_PREFIX), "{name:?} cannot be saved; rename it");
        escaped.push(replace_prefix(part, WHITEOUT_PREFIX, ESCAPED_PREFIX).as_deref().unwrap_or(part));
    }
    escaped.extend(whiteout);
    Ok(PackEntry { source, name: escaped })
}

/// Gives the restored files their real names back. They are found in the overlay's upper directory, which is
/// below the working directory, and renamed through the root.
fn unescape_names() -> Result<()> {
    let mut renames = Vec::new();
    files::walk("upper".as_ref(), usize::MAX, |upper_path, _| {
        let name = upper_path.file_name().unwrap_or_default();
        if let Some(real_name) = replace_prefix(name, ESCAPED_PREFIX, WHITEOUT_PREFIX) {
            let path = Path::new("/").join(upper_path.iter().skip(1).collect::<PathBuf>());
            renames.push((path, real_name));
        }
    })?;
    // In reverse order, a directory's content is renamed before the directory.
    for (path, real_name) in renames.iter().rev() {
        fs::rename(path, path.with_file_name(real_name))?;
    }
    Ok(())
}

/// Returns `name` with the prefix `to` in the place of `from`, if it starts with `from`.
fn replace_prefix(name: &OsStr, from: &[u8], to: &[u8]) -> Option<OsString> {
    name.as_bytes().strip_prefix(from).map(|rest| OsString::from_vec([to, rest].concat()))
}
