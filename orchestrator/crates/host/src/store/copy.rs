//! Copying large files as cheaply as the file system allows.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Seek};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::fs::{Mode, OFlags, SeekFrom};
use rustix::io::Errno;

/// By a reflink, or else leaving out the holes. `from` may be a jailed Firecracker's, and is taken only if it is a
/// regular file. Returns its size.
pub fn copy_sparse(from: &Path, to: &Path) -> Result<u64> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let source = rustix::fs::open(from, flags, Mode::empty())
        .with_context(|| format!("opening {}", from.display()))?;
    let (mut source, mut copy) = (File::from(source), File::create(to)?);
    let about = source.metadata()?;
    ensure!(about.is_file(), "{} is no regular file", from.display());
    if rustix::fs::ioctl_ficlone(&copy, &source).is_ok() {
        return Ok(about.len());
    }
    copy.set_len(about.len())?;
    let mut end = 0;
    loop {
        let start = match rustix::fs::seek(&source, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => return Ok(about.len()),
            start => start?,
        };
        end = rustix::fs::seek(&source, SeekFrom::Hole(start))?;
        source.seek(io::SeekFrom::Start(start)).and(copy.seek(io::SeekFrom::Start(start)))?;
        io::copy(&mut (&source).take(end - start), &mut copy)
            .with_context(|| format!("writing {}", to.display()))?;
    }
}

/// For a file that never changes, and whose name says what it holds: if `to` is there, it is the same. Any jail's uid
/// may read the copy.
pub fn link_or_copy(from: &Path, to: &Path) -> Result<()> {
    if to.exists() || fs::hard_link(from, to).is_ok() {
        return Ok(());
    }
    let staged = tempfile::NamedTempFile::new_in(to.parent().context("it has no directory")?)?;
    copy_sparse(from, staged.path())?;
    staged.as_file().set_permissions(Permissions::from_mode(0o444))?;
    Ok(staged.persist(to).map(drop)?)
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
        file.set_len(8 << 20).and(file.write_all_at(b"middle", 4 << 20)).expect("its content");
        std::os::unix::fs::symlink(&from, &link).expect("a link");

        assert_eq!(copy_sparse(&from, &to).expect("a copy"), 8 << 20);
        assert!(fs::read(&from).expect("the file") == fs::read(&to).expect("the copy"));
        assert!(to.metadata().expect("the copy").blocks() * 512 < 4 << 20);
        copy_sparse(&link, &to).expect_err("a link is followed");
    }
}
