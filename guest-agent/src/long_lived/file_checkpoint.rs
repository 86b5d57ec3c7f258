//! A container's files are saved as a file archive, and restored from one.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use flashpan_layer::UnpackLimits;

use super::file_archive::{self, MAGIC};
use super::file_worker::{self, FileAccess};
use crate::guest::Guest;
use crate::sys::files;

/// The agent writes these paths anew in every container, so they are not saved.
const WRITTEN_BY_AGENT: [&str; 2] = ["etc/resolv.conf", "sys"];

const SHARED_MEMORY_DIR: &str = "/dev/shm";

/// In version 1, a name that starts with `.wh.` marks a removal. A real file with such a name has this prefix instead.
const ESCAPED_PREFIX: &[u8] = b"\x01wh.";

/// Starts a file worker that sends all that differs from the image, and returns its socket.
pub fn save(guest: &Guest) -> Result<OwnedFd> {
    file_worker::start(FileAccess::AllFiles, Some(guest.scratch()?.as_fd()), None, |channel| {
        let mut archive = channel.output();
        archive.write_all(MAGIC)?;
        file_archive::save_tree(&File::open("upper")?, &WRITTEN_BY_AGENT, &mut archive)?;
        // A policy may have hidden the directory.
        if let Ok(shared_memory) = File::open(SHARED_MEMORY_DIR) {
            archive.write_all(&[1])?;
            file_archive::save_tree(&shared_memory, &[], &mut archive)?;
        } else {
            archive.write_all(&[0])?;
        }
        Ok(archive.flush()?)
    })
}

/// Starts a file worker that unpacks what [`save`] sent, in this release or an earlier one, and returns its socket.
pub fn restore(guest: &Guest, disk_bytes: u64) -> Result<OwnedFd> {
    guest.scratch()?.make_room_to_restore(disk_bytes)?;
    file_worker::start(FileAccess::AllFiles, Some(guest.scratch()?.as_fd()), None, |channel| {
        let mut archive = channel.input();
        let mut start = Vec::new();
        archive.by_ref().take(MAGIC.len() as u64).read_to_end(&mut start)?;
        if start != MAGIC {
            return restore_layer(start.as_slice().chain(archive));
        }
        file_archive::restore_tree(&File::open("/")?, &mut archive)?;
        let mut has_shared_memory = [0];
        archive.read_exact(&mut has_shared_memory).context("reading the stored files")?;
        if has_shared_memory != [0] {
            file_archive::restore_tree(&File::open(SHARED_MEMORY_DIR)?, &mut archive)?;
        }
        io::copy(&mut archive, &mut io::sink())?;
        Ok(())
    })
}

/// Restores files that were stored in version 1, as an image layer.
fn restore_layer(mut layer: impl Read) -> Result<()> {
    flashpan_layer::apply("/".as_ref(), &mut layer, UnpackLimits { bytes: u64::MAX })?;
    io::copy(&mut layer, &mut io::sink())?;
    unescape_names()
}

/// Gives the restored files their real names back. They are found in the overlay's upper directory, which is
/// below the working directory, and renamed through the root.
fn unescape_names() -> Result<()> {
    let mut renames = Vec::new();
    files::walk("upper".as_ref(), usize::MAX, |upper_path, _| {
        let name = upper_path.file_name().unwrap_or_default();
        if let Some(rest) = name.as_bytes().strip_prefix(ESCAPED_PREFIX) {
            let path = Path::new("/").join(upper_path.iter().skip(1).collect::<PathBuf>());
            renames.push((path, [b".wh.", rest].concat()));
        }
    })?;
    // In reverse order, a directory's content is renamed before the directory.
    for (path, real_name) in renames.iter().rev() {
        fs::rename(path, path.with_file_name(OsStr::from_bytes(real_name)))?;
    }
    Ok(())
}
