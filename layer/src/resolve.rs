//! This module resolves paths inside a tree, without ever leaving the tree's root.

use std::ffi::OsString;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Component, Path, PathBuf};

use rustix::io::Errno;

const MAX_LINKS: usize = 40;

/// Resolves the symbolic links in `path` as if `root` were `/`, and returns the result relative to `root`. The last
/// components need not exist.
pub fn resolve(root: &Path, path: &Path) -> io::Result<PathBuf> {
    let reversed_parts = |path: &Path| -> Vec<OsString> {
        path.components().rev().map(|part| part.as_os_str().to_owned()).collect()
    };
    let mut remaining = reversed_parts(path);
    let mut resolved = PathBuf::new();
    let mut links = 0;
    while let Some(part) = remaining.pop() {
        match Path::new(&part).components().next() {
            Some(Component::RootDir) => resolved.clear(),
            Some(Component::ParentDir) => {
                resolved.pop();
            }
            Some(Component::Normal(name)) => match fs::read_link(root.join(&resolved).join(name)) {
                Ok(_) if links == MAX_LINKS => return Err(Errno::LOOP.into()),
                Ok(target) => {
                    links += 1;
                    remaining.extend(reversed_parts(&target));
                }
                Err(error) if is_absent(&error) || error.kind() == ErrorKind::InvalidInput => {
                    resolved.push(name)
                }
                Err(error) => return Err(error),
            },
            _ => {}
        }
    }
    Ok(resolved)
}

/// Returns `path` relative to the root and without `.` or `..`. It goes by the text alone, and follows no link.
pub fn normalize(path: &Path) -> PathBuf {
    let mut normalized = PathBuf::new();
    for part in path.components() {
        match part {
            Component::Normal(name) => normalized.push(name),
            Component::ParentDir => {
                normalized.pop();
            }
            _ => {}
        }
    }
    normalized
}

/// Returns whether `path` resolves to a directory in the tree.
pub fn is_dir(root: &Path, path: &Path) -> bool {
    resolve(root, path).is_ok_and(|resolved| root.join(resolved).is_dir())
}

fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}

/// Removes whatever is at `full_path`, and follows no link.
pub(crate) fn remove(full_path: &Path) -> io::Result<()> {
    match fs::symlink_metadata(full_path) {
        Ok(metadata) if metadata.is_dir() => fs::remove_dir_all(full_path),
        Ok(_) => fs::remove_file(full_path),
        Err(error) if is_absent(&error) => Ok(()),
        Err(error) => Err(error),
    }
}

/// Returns whether `path`, read from a directory `depth` below the root, would climb above the root.
pub(crate) fn climbs_out(mut depth: usize, path: &Path) -> bool {
    for part in path.components() {
        match part {
            Component::RootDir => depth = 0,
            Component::ParentDir if depth == 0 => return true,
            Component::ParentDir => depth -= 1,
            Component::Normal(_) => depth += 1,
            _ => {}
        }
    }
    false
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
        let resolved = |path: &str| resolve(root.path(), path.as_ref()).ok();
        assert_eq!(resolved("absolute/passwd"), Some("etc/passwd".into()));
        assert_eq!(resolved("/up/absolute/../x"), Some("x".into()));
        assert_eq!(resolved("loop"), None);
    }
}
