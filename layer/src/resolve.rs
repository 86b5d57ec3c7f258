//! Paths within a root.

use std::ffi::OsString;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Component, Path, PathBuf};

use rustix::io::Errno;

const MAX_LINKS: usize = 40;

/// `path` without links and relative to `root`, which nothing leads out of. Its end need not exist.
pub fn resolve(root: &Path, path: &Path) -> io::Result<PathBuf> {
    let parts = |path: &Path| -> Vec<OsString> {
        path.components().rev().map(|part| part.as_os_str().to_owned()).collect()
    };
    let (mut waiting, mut real, mut links) = (parts(path), PathBuf::new(), 0);
    while let Some(part) = waiting.pop() {
        match Path::new(&part).components().next() {
            Some(Component::RootDir) => real.clear(),
            Some(Component::ParentDir) => drop(real.pop()),
            Some(Component::Normal(name)) => match fs::read_link(root.join(&real).join(name)) {
                Ok(_) if links == MAX_LINKS => return Err(Errno::LOOP.into()),
                Ok(target) => {
                    links += 1;
                    waiting.extend(parts(&target));
                }
                Err(error) if is_absent(&error) || error.kind() == ErrorKind::InvalidInput => real.push(name),
                Err(error) => return Err(error),
            },
            _ => {}
        }
    }
    Ok(real)
}

/// From the root and without `.` or `..`, by its text alone.
pub fn plain(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut plain, part| {
        match part {
            Component::Normal(name) => plain.push(name),
            Component::ParentDir => drop(plain.pop()),
            _ => {}
        }
        plain
    })
}

pub fn is_dir(root: &Path, path: &Path) -> bool {
    resolve(root, path).is_ok_and(|real| root.join(real).is_dir())
}

pub(crate) fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}

/// Removes whatever is at `place`, following no link.
pub(crate) fn remove(place: &Path) -> io::Result<()> {
    match fs::symlink_metadata(place) {
        Ok(found) if found.is_dir() => fs::remove_dir_all(place),
        Ok(_) => fs::remove_file(place),
        Err(error) if is_absent(&error) => Ok(()),
        Err(error) => Err(error),
    }
}

/// Whether `path`, read from a directory `depth` below the root, would climb above the root.
pub(crate) fn climbs_out(mut depth: usize, path: &Path) -> bool {
    path.components().any(|part| {
        let next = match part {
            Component::RootDir => Some(0),
            Component::ParentDir => depth.checked_sub(1),
            Component::Normal(_) => Some(depth + 1),
            _ => Some(depth),
        };
        depth = next.unwrap_or(0);
        next.is_none()
    })
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn no_link_leads_out_of_the_root() {
        let root = tempfile::tempdir().unwrap();
        for (name, target) in [("absolute", "/etc"), ("up", "../../.."), ("loop", "loop")] {
            symlink(target, root.path().join(name)).unwrap();
        }
        let real = |path: &str| resolve(root.path(), path.as_ref()).ok();
        assert_eq!(real("absolute/passwd"), Some("etc/passwd".into()));
        assert_eq!(real("/up/absolute/../x"), Some("x".into()));
        assert_eq!(real("loop"), None);
    }
}
