//! This module flushes one tree to the disk, and nothing else that is on its file system.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::{panic, thread};

use anyhow::{Context, Result};

use crate::select::walk;

/// Each flush mostly waits, and a file system serves those that wait together with one commit of its journal.
const THREADS: usize = 16;

/// Flushes `root`, and every file and directory below it. A link or a special file is all in its directory's entry.
pub fn flush(root: &Path) -> Result<()> {
    let paths = &flushable_paths(root)?;
    let flush_from = |first| {
        paths.iter().skip(first).step_by(THREADS).try_for_each(|path| {
            File::open(path).and_then(|file| file.sync_all()).with_context(|| format!("flushing {path:?}"))
        })
    };
    thread::scope(|scope| {
        let spawn = |first| thread::Builder::new().spawn_scoped(scope, move || flush_from(first));
        let threads = (0..THREADS).map(spawn).collect::<Result<Vec<_>, _>>()?;
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause)))
    })
}

fn flushable_paths(root: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = vec![root.to_owned()];
    walk(root, |name, metadata| {
        if metadata.is_file() || metadata.is_dir() {
            paths.push(root.join(name));
        }
        true
    })?;
    Ok(paths)
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;
    use std::os::unix::net::UnixListener;

    use super::*;

    #[test]
    fn files_and_directories_are_flushed_and_nothing_else_is_opened() {
        let dir = tempfile::tempdir().unwrap();
        let root = dir.path();
        fs::create_dir(root.join("dir")).unwrap();
        fs::write(root.join("dir/file"), "content").unwrap();
        symlink("missing", root.join("link")).unwrap();
        UnixListener::bind(root.join("socket")).unwrap();

        assert_eq!(
            flushable_paths(root).unwrap(),
            [root.to_owned(), root.join("dir"), root.join("dir/file")]
        );
        flush(root).unwrap();
    }
}
