//! Copies large files as cheaply as the file system allows.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Seek};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::fs::{Mode, OFlags, SeekFrom};
use rustix::io::Errno;

use crate::durable::{self, FileSync};

/// Copies a file by a reflink, or else without its holes, and returns its size.
///
/// `from` may belong to a jailed Firecracker, so anything but a regular file is refused.
pub fn copy_sparse(from: &Path, to: &Path) -> Result<u64> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let source = rustix::fs::open(from, flags, Mode::empty())
        .with_context(|| format!("opening {}", from.display()))?;
    let mut source = File::from(source);
    let mut copy = File::create(to)?;
    let metadata = source.metadata()?;
    ensure!(metadata.is_file(), "{} is no regular file", from.display());
    if rustix::fs::ioctl_ficlone(&copy, &source).is_ok() {
        return Ok(metadata.len());
    }
    copy.set_len(metadata.len())?;
    let mut end = 0;
    loop {
        let start = match rustix::fs::seek(&source, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => return Ok(metadata.len()),
            start => start?,
        };
        end = rustix::fs::seek(&source, SeekFrom::Hole(start))?;
        source.seek(io::SeekFrom::Start(start))?;
        copy.seek(io::SeekFrom::Start(start))?;
        io::copy(&mut (&source).take(end - start), &mut copy)
            .with_context(|| format!("writing {}", to.display()))?;
    }
}

/// Hard-links `from` to `to`, or else makes a copy that any jail's uid may read.
///
/// The file must never change and its name must say what it holds, since an existing `to` is taken to be the same.
pub fn link_or_copy(from: &Path, to: &Path) -> Result<()> {
    if to.exists() || fs::hard_link(from, to).is_ok() {
        return Ok(());
    }
    let staged = durable::stage_in(to.parent().context("it has no directory")?)?;
    copy_sparse(from, staged.path())?;
    staged.as_file().set_permissions(Permissions::from_mode(0o444))?;
    Ok(durable::commit_file(staged, to, FileSync::None)?)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{FileExt, MetadataExt};

    use super::*;

    #[test]
    fn a_copy_keeps_the_holes_and_refuses_a_link() {
        let dir = tempfile::tempdir().expect("a directory");
        let [from, to, link] = ["from", "to", "link"].map(|name| dir.path().join(name));
        let file = File::create(&from).expect("a file");
        file.set_len(8 << 20).expect("its size");
        file.write_all_at(b"middle", 4 << 20).expect("its content");
        std::os::unix::fs::symlink(&from, &link).expect("a link");

        assert_eq!(copy_sparse(&from, &to).expect("a copy"), 8 << 20);
        assert!(fs::read(&from).expect("the file") == fs::read(&to).expect("the copy"));
        assert!(to.metadata().expect("the copy").blocks() * 512 < 4 << 20);
        copy_sparse(&link, &to).expect_err("a link is followed");
    }
}
